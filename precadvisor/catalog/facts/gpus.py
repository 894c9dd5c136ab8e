"""The GPU products of all makers, and the stand-ins for NVIDIA GPUs that are not listed."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from precadvisor.catalog.facts.other_gpus import architectures
from precadvisor.core.devices import NVIDIA_KIND
from precadvisor.core.resources import DATABASE, read_toml

_FAMILIES = DATABASE / "gpu_families.toml"


class Product(NamedTuple):
    """A GPU of any maker: one row of gpus.jsonl. tests/catalog/facts/schemas/gpus.py explains each field."""

    name: str
    units: int
    clock_mhz: float
    bandwidth_gb_per_second: float
    source: str
    confirmed: bool
    unconfirmed: Sequence[str] = ()
    aliases: Sequence[str] = ()
    # An NVIDIA GPU has a compute capability, and any other has the name of its architecture.
    compute_capability: str = ""
    architecture: str = ""
    gfx_target: str | None = None
    pci_ids: Sequence[str] = ()
    memory_gb: float = 0
    other_memory_gb: Sequence[float] = ()
    l2_mib: float = 0
    laptop: bool = False
    integrated: bool = False
    cpu: str | None = None
    chips: str | None = None
    leads: bool = False
    tensor_clock_mhz: float | None = None
    mig_slices: int = 7
    vector: Mapping[str, float] = {}
    matrix: Mapping[str, float] = {}

    @property
    def kind(self) -> str:
        """The `kind` of the device, which names its maker."""
        return NVIDIA_KIND if self.compute_capability else architectures()[self.architecture].kind

    @property
    def memory_sizes_gb(self) -> tuple[float, ...]:
        """Every memory size that is sold under this name."""
        return (self.memory_gb, *self.other_memory_gb) if self.memory_gb else ()


class Family(NamedTuple):
    """A family of NVIDIA GPUs, and the product that stands in for its unlisted members."""

    name: str
    like: Product


@cache
def products(kind: str | None = None) -> dict[str, Product]:
    """Return the database's GPU models by name: all, or those of one `kind`, such as "amd-gpu".

    They are in the file's order. Where a user's name for a GPU fits several, the first is assumed.
    """
    if kind == NVIDIA_KIND:  # This saves reading the other makers' architectures.
        return {name: product for name, product in products().items() if product.compute_capability}
    if kind:
        return {name: product for name, product in products().items() if product.kind == kind}
    lines = (DATABASE / "gpus.jsonl").read_text(encoding="utf-8").splitlines()
    return {row["name"]: Product(**row) for row in map(json.loads, lines)}


def without_memory_size(name: str) -> str:
    """Remove a size such as "16GB" from a product's name."""
    return re.sub(r"[ -]\d+GB\b", "", name)


def editions_of(product: Product) -> list[Product]:
    """Return the products whose names differ from this one's only by a memory size, itself included."""
    name = without_memory_size(product.name)
    return [each for each in products().values() if without_memory_size(each.name) == name]


def is_too_old(spelling: str) -> bool:
    """Return whether a normalised name is that of an NVIDIA GPU from before Kepler."""
    return re.search(read_toml(_FAMILIES)["too_old"], spelling) is not None


def family_of_name(spelling: str) -> Family | None:
    """Return the NVIDIA family that a normalised name belongs to, or None."""
    for row in read_toml(_FAMILIES)["families"]:
        if re.search(row["pattern"], spelling):
            return Family(row["name"], products()[row["like"]])
    return None


def family_of_chip(pci_device_id: int) -> Family | None:
    """Return the NVIDIA family that a PCI device id belongs to, or None."""
    for row in read_toml(_FAMILIES)["chips"]:
        if row["first"] <= pci_device_id <= row["last"]:
            return Family(row["name"], products()[row["like"]])
    return None


def typical_product(known_capability: str) -> Product:
    """Return the GPU to assume when only a compute capability, such as "8.6", is known."""
    return products()[read_toml(_FAMILIES)["typical"][known_capability]]
