"""The values that numeric and patterned fields may have when they are read from JSON.

The bounds keep every time and ratio that is computed from these fields finite.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from precadvisor.core.devices import Device, Peak
from precadvisor.core.results import Candidate
from precadvisor.core.trial import Trial


class Bound(NamedTuple):
    """A condition on a value that already has the right type."""

    holds: Callable[[Any], object]
    description: str  # Completes the sentence "It must be ...".


SECONDS = Bound(lambda seconds: 1e-12 <= seconds <= 1e12, "from 1e-12 to 1e12")
_AMOUNT = Bound(lambda amount: 1 <= amount <= 1e24, "from 1 to 1e24")
_NOT_NEGATIVE = Bound(lambda value: value >= 0, "0 or more")
_BOUNDS: dict[type, dict[str, Bound]] = {
    Device: {
        "memory_bytes": _AMOUNT,
        "memory_sizes_bytes": Bound(
            lambda sizes: len(sizes) <= 16 and all(map(_AMOUNT.holds, sizes)),
            "a list of at most 16 sizes from 1 to 1e24",
        ),
        "usable_memory_bytes": _AMOUNT,
        "bandwidth_bytes_per_second": _AMOUNT,
        "one_thread_bandwidth_bytes_per_second": _AMOUNT,
        "peaks": Bound(lambda peaks: len(peaks) <= 1000, "a list of at most 1,000"),
        "cores": _AMOUNT,
        "threads": _AMOUNT,
        "sm_count": _AMOUNT,
        "compute_units": _AMOUNT,
        "launch_seconds": SECONDS,
        "compute_capability": Bound(
            lambda text: re.fullmatch(r"[1-9][0-9]?\.[0-9]", text), "of the form 8.6"
        ),
        # It is written into snippets, so it must not be able to hold code.
        "torch_device": Bound(lambda text: re.fullmatch(r"[a-z]+(:[0-9]+)?", text), "of the form xpu:0"),
    },
    Peak: {
        "ops_per_second": _AMOUNT,
        "evidence": Bound(
            lambda grade: grade in ("measured", "recorded", "estimated"), "measured, recorded or estimated"
        ),
    },
    Trial: {"seconds": SECONDS, "error": _NOT_NEGATIVE, "spread": _NOT_NEGATIVE},
    Candidate: {"speedup": Bound(lambda speedup: speedup > 0, "above 0")},
}


def bounds_of(cls: type) -> dict[str, Bound]:
    """Return the bounds on a class's fields, by field name. Those of `Device` apply to its subclasses."""
    return _BOUNDS.get(Device if issubclass(cls, Device) else cls, {})
