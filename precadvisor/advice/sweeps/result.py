"""What a sweep gives back. `to_dict` gives the JSON that the command line prints."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from precadvisor.advice.answer import Advice
from precadvisor.core.devices import Device
from precadvisor.core.plain import Headlined, Plain
from precadvisor.core.results import Finding

GRADES = ("measured", "recorded", "estimated")


def weakest(*grades: str) -> str:
    """Return the least reliable of these labels, in the order "measured", "recorded", "estimated"."""
    return max(grades, key=GRADES.index)


@dataclass(frozen=True, kw_only=True)
class Point:
    """The best that one precision does at one size."""

    precision: str
    library: str
    variant: str | None
    status: str  # "ok" or "inaccurate"
    picked: bool
    seconds: float
    ops_per_second: float
    ops_per_byte: float
    evidence: str
    speedup: float | None
    speedup_evidence: str | None  # The weaker of this time's grade and the baseline's.
    seconds_range: tuple[float, float] | None = None
    speedup_range: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Rung(Plain):
    """One size of a sweep, with its answer and the best result in each precision."""

    label: str  # "512×512", or "batch 8"
    size: int  # The longest side that grows, or the batch.
    given: bool  # The size that was asked about, or else the workload's default.
    out_of_time: bool  # No time was left for trials.
    points: tuple[Point, ...]
    advice: Advice


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """Neighbouring rungs that have the same pick."""

    first: int  # Indices into the rungs, both included.
    last: int
    sizes: str
    answer: str
    library: str | None  # None where nothing meets the request.
    precision: str | None
    variant: str | None
    evidence: Mapping[str, int]  # How many of its rungs have each grade.
    safe_max_abs: float | None  # For FP16: the input magnitude that is safe on all its rungs.
    flip: bool  # Whether the answer flips at its first rung. It does not at a near tie.
    near_tie: str | None  # The answer from before, if that is about as fast on all its rungs.


@dataclass(frozen=True, kw_only=True)
class Ceiling:
    """One precision's peak arithmetic rate: the flat part of a roofline."""

    precision: str
    unit: str
    ops_per_second: float
    lower_bound: bool
    evidence: str


@dataclass(frozen=True, kw_only=True)
class Roofline(Plain):
    """The device's limits: its memory bandwidth and its peak rates."""

    bandwidth_bytes_per_second: float
    bandwidth_evidence: str
    ceilings: tuple[Ceiling, ...]


@dataclass(frozen=True, kw_only=True, repr=False)
class Sweep(Headlined):
    """The answers to one question at a ladder of sizes."""

    headline: str
    subject: str  # The workload, without what varies, and the device.
    workload: Mapping[str, Any]  # As it was asked about.
    varies: str  # "shape" or "batch"
    device: Device
    tolerance: float
    complete: bool
    rungs: tuple[Rung, ...]
    stretches: tuple[Stretch, ...]
    roofline: Roofline | None
    findings: tuple[Finding, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, apart from `subject`."""
        return {name: value for name, value in super().to_dict().items() if name != "subject"}
