"""What one source reports about a GPU, and how several sources' reports are merged."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

AMD, INTEL, APPLE, NVIDIA = 0x1002, 0x8086, 0x106B, 0x10DE  # Their PCI vendor ids.
_DECORATION = re.compile(r"\(.*?\)|\bgraphics\b|\W")  # Such as "(RADV NAVI31)" and "(TM)".


class AdapterInfo(NamedTuple):
    """What the system, WebGPU or PyTorch reports about one GPU. A field that it omits is None."""

    vendor_id: int
    name: str | None = None
    device_id: int | None = None
    pci_address: str | None = None  # As "0000:03:00".
    target: str | None = None  # AMD's name for the instruction set, such as "gfx1100".
    compute_units: int | None = None
    memory_bytes: int | None = None
    shared_bytes: int | None = None  # How much of the system's memory its driver lets it use.
    max_clock_hz: float | None = None
    integrated: bool | None = None
    software: bool | None = None
    driver_version: str | None = None
    api: str | None = None  # Through which WebGPU reaches it.
    adapter: int | None = None  # Its place among WebGPU's adapters.
    has_fp64: bool | None = None
    torch_device: str | None = None


def join(first: Sequence[AdapterInfo], second: Sequence[AdapterInfo]) -> list[AdapterInfo]:
    """Merge the lists of GPUs from two sources, such as WebGPU and PyTorch, so that each appears once.

    Where both give a value for a field, the first list's is kept. Identical GPUs are paired in order.
    """
    joined, unpaired, waiting = list(first), list(range(len(first))), list(second)

    def pair(alike: Callable[[AdapterInfo, AdapterInfo], object]) -> None:
        """Merge each unpaired GPU of `second` into the first unpaired one of `first` that `alike` accepts."""
        for other in list(waiting):
            fitting = (i for i in unpaired if _may_be_same_gpu(first[i], other) and alike(first[i], other))
            if (index := next(fitting, None)) is not None:
                fields = zip(first[index], other, strict=True)
                both = AdapterInfo._make(theirs if own is None else own for own, theirs in fields)
                # Intel's Vulkan driver emulates FP64 where its compute runtime refuses it.
                joined[index] = both._replace(has_fp64=False) if other.has_fp64 is False else both
                unpaired.remove(index)
                waiting.remove(other)

    pair(lambda one, other: one.pci_address and other.pci_address)
    pair(lambda one, other: one.device_id and other.device_id)
    pair(lambda one, other: one.target and one.target == other.target)
    pair(lambda one, other: one.name and other.name and _bare(one.name) == _bare(other.name))
    # Drivers disagree on names. Of what is left, a discrete GPU is likelier to be the one that is used.
    pair(lambda one, other: not one.integrated)
    pair(lambda one, other: True)
    return joined + waiting


def _may_be_same_gpu(one: AdapterInfo, other: AdapterInfo) -> bool:
    """Return whether no id shows the two reports to be of different GPUs."""
    pairs = ((getattr(one, key), getattr(other, key)) for key in ("vendor_id", "pci_address", "device_id"))
    return all(own is None or theirs is None or own == theirs for own, theirs in pairs)


def _bare(name: str) -> str:
    """Strip a GPU's name of case, punctuation and driver suffixes, for comparison."""
    return _DECORATION.sub("", name.lower())
