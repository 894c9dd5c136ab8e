"""AMD's, Intel's and Apple's GPUs: their architectures and products."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from precadvisor.core.devices import OTHER_GPU_KINDS, Device
from precadvisor.core.resources import DATABASE, read_toml

_PATH = DATABASE / "other_architectures.toml"


class Architecture(NamedTuple):
    """A row of other_architectures.toml, whose head says what each field means."""

    name: str
    kind: str
    like: str
    vector: Mapping[str, float]
    attainable: float
    source: str
    matrix: Mapping[str, float] = {}
    gfx: str | None = None
    names: str | None = None
    fp8_fnuz: bool = False
    torch: str | None = None
    confirmed: bool = True
    unconfirmed: Sequence[str] = ()

    def has(self, precision: str) -> bool:
        return precision in self.vector or precision in self.matrix


class OtherProduct(NamedTuple):
    """A row of other_gpus.jsonl. tests/catalog/facts/schemas/other_gpus.py says what each field means."""

    name: str
    architecture: str
    units: int
    clock_mhz: float
    bandwidth_gb_per_second: float
    source: str
    confirmed: bool
    unconfirmed: Sequence[str] = ()
    memory_gb: float | None = None
    larger_memory_gb: Sequence[float] = ()
    gfx_target: str | None = None
    aliases: Sequence[str] = ()
    pci_ids: Sequence[str] = ()
    integrated: bool = False
    chips: str | None = None
    cpu: str | None = None
    leads: bool = False
    vector: Mapping[str, float] = {}

    @property
    def kind(self) -> str:
        return architectures()[self.architecture].kind

    @property
    def memory_sizes_gb(self) -> tuple[float, ...]:
        return (self.memory_gb, *self.larger_memory_gb) if self.memory_gb else ()


class SharedMemory(NamedTuple):
    """The default limit on the system memory that an integrated GPU may use, and how to raise it."""

    kind: str
    share: float
    who: str
    fix: str
    source: str
    up_to_gib: float = float("inf")


def shared_memory_limit(device: Device) -> SharedMemory | None:
    """Return the default limit for an integrated GPU whose driver has not stated one."""
    if not device.integrated or device.usable_memory_bytes:
        return None
    limits = (SharedMemory(**row) for row in read_toml(_PATH)["shared_memory"] if row["kind"] == device.kind)
    return next((each for each in limits if (device.memory_bytes or 0) <= each.up_to_gib * 2**30), None)


def usable_memory(device: Device) -> int | None:
    """Return how many bytes the device can use. An integrated GPU gets only part of the system's memory."""
    if device.memory_bytes and (limit := shared_memory_limit(device)):
        return round(device.memory_bytes * limit.share)
    stated: int | None = device.usable_memory_bytes
    return stated or device.memory_bytes


@cache
def architectures() -> dict[str, Architecture]:
    return {row["name"]: Architecture(**row) for row in read_toml(_PATH)["architecture"]}


def architecture_of(device: Device) -> Architecture | None:
    """None for a CPU, even where its cores have the same name."""
    if device.kind not in OTHER_GPU_KINDS:  # Every answer asks, and most need not read the file.
        return None
    found = architectures().get(device.architecture or "")
    return found if found and found.kind == device.kind else None


@cache
def other_products() -> dict[str, OtherProduct]:
    """By name, in the file's order: where several fit, the first is assumed."""
    lines = (DATABASE / "other_gpus.jsonl").read_text(encoding="utf-8").splitlines()
    return {row["name"]: OtherProduct(**row) for row in map(json.loads, lines)}


def kind_by_brand(spelling: str) -> str | None:
    return next(
        (kind for kind, words in read_toml(_PATH)["brands"].items() if re.search(words, spelling)), None
    )


def gfx_by_code_name(spelling: str) -> str | None:
    known = read_toml(_PATH)["code_names"].items()
    return next((gfx for pattern, gfx in known if re.search(rf"\b({pattern})", spelling)), None)
