"""A trial: one library running one workload in one precision, timed and checked."""

from collections.abc import Sequence
from typing import NamedTuple

from precadvisor.core.setting import Setting
from precadvisor.core.units import describe_exception

OUT_OF_MEMORY = "there was not enough free memory"
EXPORT_FAILED = "the model could not be exported to ONNX"
# As a share of the noise between batches. An error of this size adds a quarter to its variance.
GRADIENT_TOLERANCE = 0.5


class Installation(NamedTuple):
    """A library as it was found on a machine."""

    version: str
    path: str | None = None
    kinds: tuple[str, ...] = ("cpu", "gpu")  # A CPU build of torch is no use on a GPU.
    # Each accelerator's kind, name and description, where the library has names of its own for them.
    accelerators: Sequence[Sequence[str]] = ()
    too_old: bool = False  # It works, but lacks what a trial needs.


class PlannedTrial(NamedTuple):
    """A trial to run, with its expected time so that a huge one can start with a part of the workload."""

    setting: Setting
    expected_seconds: float


class Trial(NamedTuple):
    """The time and error that were measured for one setting, or why there are none."""

    seconds: float | None = None  # For the whole workload, scaled up where only a part ran.
    spread: float | None = None
    first_call_seconds: float | None = None  # Planning, loading and one call.
    copy_seconds: float | None = None  # The share of `seconds` spent on copies to and from the GPU.
    part: str | None = None  # What ran, if not the whole workload.
    part_reason: str | None = None  # "memory" or "time"
    error: float | None = None
    finite: bool = True
    # With a sample in FP16: a factor for the first operand, and the error once it is applied.
    scale: float | None = None
    scaled_error: float | None = None
    overflow_layer: str | None = None  # In a network, the first one whose output is not finite.
    failure: str | None = None
    untried: str | None = None  # Why a network did not run, through no fault of the setting.
    disturbance: str | None = None  # Why the time may mislead: a busy or throttled device.
    provisional: bool = False  # A preliminary result, in case the worker stops early.
    thorough: bool = False
    timeout: float | None = None
    build_seconds: float | None = None  # Exporting, converting and compiling, when they were done.
    memory_bytes: int | None = None  # The most that a model added while it was loaded and first run.
    gradient_error: float | None = None  # A training step's worst, as a share of the noise between batches.
    remark: str | None = None  # What the library says that it really ran.
    likely_error: float | None = None  # The `top1` error expected on new inputs, if few rows were counted.
    gradient_note: str | None = None  # Which gradient that is, and what is wrong with it.

    def meets(self, tolerance: float) -> bool:
        """Return whether the result was finite and its error within the tolerance."""
        trains = (self.gradient_error or 0) <= GRADIENT_TOLERANCE
        return self.finite and trains and max(self.error or 0, self.likely_error or 0) <= tolerance


def failed_trial(error: Exception) -> Trial:
    """Return a benchmark result that has no measurements, and gives the exception as why it failed."""
    no_memory = isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__
    return Trial(failure=OUT_OF_MEMORY if no_memory else describe_exception(error))
