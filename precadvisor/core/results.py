"""The results that callers get. `to_dict` gives the JSON that the command line prints."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from precadvisor.core.devices import Device
from precadvisor.core.plain import Document, Plain
from precadvisor.core.setting import Setting

DISTURBED = "device-disturbed"  # The finding that keeps a measurement out of the store.


@dataclass(frozen=True, eq=False, repr=False)
class Finding(Plain):
    """A reason or a warning, and what to do about it."""

    rule: str
    severity: str  # "info", "warning" or "error"
    message: str
    fix: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Candidate(Plain):
    """One way to run the workload: a library, a precision and perhaps a variant."""

    library: str
    precision: str
    variant: str | None = None
    overrides: Mapping[str, str] = field(default_factory=dict, hash=False)  # Steps in another precision.
    installed: bool | None = True  # None where we cannot know.
    status: str = "ok"  # or "unsupported", "inaccurate", "failed"
    evidence: str = "estimated"  # or "measured", "recorded"
    source: str | None = None
    seconds: float | None = None
    seconds_range: tuple[float, float] | None = None  # Of an estimate: meant to hold four times in five.
    spread: float | None = None
    first_call_seconds: float | None = None
    build_seconds: float | None = None
    memory_bytes: int | None = None
    speedup: float | None = None
    speedup_range: tuple[float, float] | None = None
    error: float | None = None
    error_evidence: str | None = None
    error_data: str | None = None  # "synthetic" or "sample"
    noise_floor_db: float | None = None
    safe_max_abs: float | None = None
    scale: float | None = None
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class OnArrays(Plain):
    """The answer for arrays of one type, with every cast and scaling counted."""

    tolerance: float
    best: Candidate | None
    baseline: Candidate | None  # The plain call in that type.
    candidates: tuple[Candidate, ...]  # Those that `Advice.function` may choose from.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Step(Plain):
    """A statement of a tuned function, a module of a torch model, or a node of an ONNX file."""

    name: str
    file: str | None = None
    line: int | None = None
    precision: str
    max_abs: float
    # "overflow", "underflow", "absorption", "cancellation", "rounding" or "failed".
    problem: str | None = None
    phase: str = "forward"  # Where a training step's problem shows: "forward", "loss" or "backward".


def setting_of(candidate: Candidate) -> Setting:
    """Return a candidate's library, precision and options as a `Setting`, without its time or error."""
    setting = Setting.parse(candidate.library, candidate.precision, candidate.variant)
    return setting._replace(overrides=tuple(candidate.overrides.items())) if candidate.overrides else setting


def find_candidate(candidates: Iterable[Candidate], setting: Setting) -> Candidate | None:
    """Return the candidate with the library, precision and options of `setting`, or None."""
    return next((candidate for candidate in candidates if setting_of(candidate) == setting), None)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Profile(Document):
    """A machine's devices, its software and the trials run on it. Nothing in it identifies its owner."""

    devices: tuple[Device, ...]
    versions: Mapping[str, str] = field(default_factory=dict)  # Ours, Python's and the system's.
    libraries: Mapping[str, Mapping[str, Any] | None] = field(default_factory=dict)
    trials: tuple[Mapping[str, Any], ...] = ()
    findings: tuple[Finding, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON, without the GPUs' UUIDs."""
        document = super().to_dict()
        for device in document["devices"]:
            device.pop("uuid", None)
        return document
