"""GPU products, and what stands in for those that are not listed."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from precadvisor.core.resources import DATABASE, read_toml

_FAMILIES = DATABASE / "gpu_families.toml"


class Product(NamedTuple):
    """A row of gpus.jsonl. tests/catalog/facts/schemas/gpus.py says what each field means."""

    name: str
    compute_capability: str
    sms: int
    clock_mhz: float
    memory_gb: float
    bandwidth_gb_per_second: float
    l2_mib: float
    source: str
    confirmed: bool
    unconfirmed: Sequence[str] = ()
    aliases: Sequence[str] = ()
    other_memory_gb: Sequence[float] = ()
    laptop: bool = False
    integrated: bool = False
    cpu: str | None = None
    tensor_clock_mhz: float | None = None
    mig_slices: int = 7
    vector: Mapping[str, float] = {}
    matrix: Mapping[str, float] = {}


class Family(NamedTuple):
    name: str
    like: Product


@cache
def products() -> dict[str, Product]:
    """By name, in the file's order: where a name fits several, the first is assumed."""
    lines = (DATABASE / "gpus.jsonl").read_text(encoding="utf-8").splitlines()
    return {row["name"]: Product(**row) for row in map(json.loads, lines)}


def without_memory_size(name: str) -> str:
    return re.sub(r"[ -]\d+GB\b", "", name)


def editions_of(product: Product) -> list[Product]:
    """Return the products whose names differ from this one's only by a memory size, itself included."""
    name = without_memory_size(product.name)
    return [each for each in products().values() if without_memory_size(each.name) == name]


def is_too_old(spelling: str) -> bool:
    return re.search(read_toml(_FAMILIES)["too_old"], spelling) is not None


def family_of_name(spelling: str) -> Family | None:
    for row in read_toml(_FAMILIES)["families"]:
        if re.search(row["pattern"], spelling):
            return Family(row["name"], products()[row["like"]])
    return None


def family_of_chip(pci_device_id: int) -> Family | None:
    for row in read_toml(_FAMILIES)["chips"]:
        if row["first"] <= pci_device_id <= row["last"]:
            return Family(row["name"], products()[row["like"]])
    return None


def typical_product(known_capability: str) -> Product:
    return products()[read_toml(_FAMILIES)["typical"][known_capability]]
