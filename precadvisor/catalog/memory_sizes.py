"""A device's memory size: stated by the user, or assumed from the sizes that the device is sold with."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from precadvisor.core.devices import Device
from precadvisor.core.results import Finding
from precadvisor.core.units import join_words

GIB = 2**30
_Device = TypeVar("_Device", bound=Device)
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
# Each gives a number and its unit: /proc/meminfo, `free -h` and Ollama's log.
_SYSTEM_MEMORY = (
    r"MemTotal: *(\d{1,12}) (k)B",
    r"\bMem: +(\d{1,6}(?:[.,]\d{1,2})?)([MGT])i?\s",
    r'msg="system memory" total="(\d{1,6}(?:\.\d{1,2})?) ([MGT])iB',
)


def bytes_of(number: str, unit: str) -> int:
    """Convert a number and the first letter of a binary unit to bytes."""
    return round(float(number.replace(",", ".")) * _UNITS[unit.upper()])


def system_memory_bytes(text: str) -> int | None:
    """Return the size of the machine's RAM, if a pasted text states it."""
    found = next(filter(None, (re.search(pattern, text) for pattern in _SYSTEM_MEMORY)), None)
    return bytes_of(*found.groups()) or None if found else None


def with_stated_memory(device: _Device, size: int) -> _Device:
    """Return the device with `size` bytes of memory, and its list of other possible sizes cleared."""
    return replace(device, memory_bytes=size, memory_sizes_bytes=())


def with_assumed_memory(device: _Device, sizes_gb: Iterable[float], usual_gb: float | None = None) -> _Device:
    """Return the device with an assumed memory size: `usual_gb`, or else the smallest of `sizes_gb`.

    `sizes_gb` are the sizes that it is sold with. If there are several, they are kept as alternatives.
    """
    sizes = sorted({round(size * GIB) for size in sizes_gb})
    if not sizes:
        return device
    assumed = round(usual_gb * GIB) if usual_gb else sizes[0]
    return replace(device, memory_bytes=assumed, memory_sizes_bytes=tuple(sizes) if len(sizes) > 1 else ())


def memory_findings(devices: Iterable[Device]) -> tuple[Finding, ...]:
    """Return a finding for the first device that is sold with several memory sizes, saying which we assume.

    Only the first is reported, as a CPU on the same chip as a GPU would repeat its size.
    """
    for device in devices:
        if device.memory_bytes and len(device.memory_sizes_bytes) > 1:
            sizes = join_words((f"{size / GIB:g}" for size in device.memory_sizes_bytes), "or")
            message = (
                f"The {device.name} is sold with {sizes} GiB, and is taken to have "
                f"{device.memory_bytes / GIB:g}."
            )
            fix = f'Add its size to the name, such as "{device.memory_sizes_bytes[-1] / GIB:g}GB".'
            return (Finding("memory-assumed", "info", message, fix),)
    return ()
