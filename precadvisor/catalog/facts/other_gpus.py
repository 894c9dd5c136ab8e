"""The architectures of AMD's, Intel's and Apple's GPUs, and the limits on their shared memory."""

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
        """Return whether the architecture has an instruction for the precision."""
        return precision in self.vector or precision in self.matrix


class SharedMemory(NamedTuple):
    """The default limit on the system memory that an integrated GPU may use, and how to raise it."""

    kind: str
    share: float
    who: str
    fix: str
    source: str
    up_to_gib: float = float("inf")


def shared_memory_limit(device: Device) -> SharedMemory | None:
    """Return how much system RAM an integrated GPU may use by default, or None if that does not apply."""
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
    """Return AMD's, Intel's and Apple's GPU architectures by name."""
    return {row["name"]: Architecture(**row) for row in read_toml(_PATH)["architecture"]}


def architecture_of(device: Device) -> Architecture | None:
    """Return the architecture of an AMD, Intel or Apple GPU, or None for any other device."""
    if device.kind not in OTHER_GPU_KINDS:  # Every answer asks, and most need not read the file.
        return None
    found = architectures().get(device.architecture or "")
    return found if found and found.kind == device.kind else None


def kind_by_brand(spelling: str) -> str | None:
    """Return the kind of GPU that a brand word in a normalised name shows, or None."""
    return next(
        (kind for kind, words in read_toml(_PATH)["brands"].items() if re.search(words, spelling)), None
    )


def gfx_by_code_name(spelling: str) -> str | None:
    """Return the gfx target for an AMD code name, such as "navi 31", in a normalised name."""
    known = read_toml(_PATH)["code_names"].items()
    return next((gfx for pattern, gfx in known if re.search(rf"\b({pattern})", spelling)), None)
