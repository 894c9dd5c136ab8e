"""What the search needs of a target, be it a function, a torch module or an ONNX file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from precadvisor.core.devices import has_fast
from precadvisor.core.results import Finding
from precadvisor.core.setting import Setting
from precadvisor.tuning.diagnosis import Symptoms
from precadvisor.tuning.report import FunctionGlobals, ModelSource, StepDetail
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.samples import SampleCall

# A precision for each part. A part is the smallest unit that the search lowers, and a step has one or more.
PrecisionMix = tuple[str, ...]
Outputs = Sequence[NDArray[Any]]
WATCHED_SAMPLES = 8  # The ranges come from this many samples.


class Runnable(NamedTuple):
    """A precision mix in the form that the user would get."""

    run: Callable[[SampleCall], Any]
    source: str | None = None
    # For a target that may change its arguments, or takes others than the samples':
    outputs: Callable[[int], Outputs] | None = None  # Runs a sample, and returns what is to be judged.
    timed_call: Callable[[], SampleCall] | None = None
    reset: Callable[[], None] | None = None  # Undoes a timed call.


class Tunable(ABC):
    """A target whose parts can each run in a precision of their own. A `sample` is an index into `calls`."""

    kind: str
    name: str
    library: str
    calls: Sequence[SampleCall]
    original: PrecisionMix  # As the user wrote it.
    widest: PrecisionMix  # As the reference runs.
    most_trials: int  # In one search. It would need more only where many parts must stay wide.
    rounds_results = False  # Whether even the widest mix returns a narrower type than the reference's.

    def __init__(self, request: TuningRequest) -> None:
        self.request = request
        self.findings: list[Finding] = []

    def gains_from(self, precision: str) -> bool:
        """Return whether the precision may save time on the device."""
        return precision == "fp64" or bool(has_fast(self.request.device, precision))

    def is_timed(self, precision: str) -> bool:
        """Return whether the precision is worth running for real, and not only in emulation."""
        return self.request.is_local and (precision in self.request.precisions or self.gains_from(precision))

    def synchronize(self) -> None:
        """Wait for the work that has been launched on the device."""
        return

    @abstractmethod
    def reference(self, sample: int) -> Outputs:
        """Return the reference's outputs for a sample."""

    @abstractmethod
    def outputs(self, mix: PrecisionMix, sample: int) -> Outputs:
        """Return a sample's outputs in the mix's true arithmetic, which is emulated if need be."""

    @abstractmethod
    def lowerable(self, precision: str) -> list[int]:
        """Return the parts that can run in the precision."""

    @abstractmethod
    def symptoms(self, mix: PrecisionMix | None, sample: int = 0) -> Mapping[int, Symptoms]:
        """Return each part's range and error under the mix, in running order, on that sample if it can.

        Without a mix, nothing runs and only the ranges are filled in.
        """

    @abstractmethod
    def suspicion(self, symptoms: Mapping[int, Symptoms], precision: str) -> Mapping[int, float]:
        """Return a score for each part. The higher it is, the likelier the part needs a wider precision."""

    def blamed(self, needed: frozenset[int], symptoms: Mapping[int, Symptoms]) -> frozenset[int]:
        """Return the parts that have a problem, given those that must stay wide."""
        return needed

    def absorbing(self, symptoms: Mapping[int, Symptoms], precision: str) -> frozenset[int]:
        """Return the parts that must be wider than the precision, or else a small update would be lost."""
        return frozenset()

    def absorbs_in_a_loop(self) -> bool:
        """Return whether the original itself keeps losing an update."""
        return False

    def result_part(self) -> tuple[int, str] | None:
        """Return the part that computes the result, and the precision that the result is rounded to."""
        return None

    def by_hand(self, mix: PrecisionMix, precision: str) -> list[PrecisionMix]:
        """Return other mixes worth timing, which a person would try."""
        return []

    def on_fp32_arguments(self) -> tuple[Runnable, int] | None:
        """Return the original on arguments that are kept in FP32, and the number of such samples."""
        return None

    def with_fewer_casts(self, mix: PrecisionMix, wide: PrecisionMix) -> list[PrecisionMix]:
        """Return other mixes worth timing, which leave more parts as in `wide` to save casts."""
        return []

    def with_more_range(self, mix: PrecisionMix, kept: frozenset[int]) -> list[PrecisionMix]:
        """Return other mixes worth timing, in which the `kept` parts that overflow FP16 run in BF16."""
        return []

    def build(self, mix: PrecisionMix) -> Runnable | None:
        """Build the mix as the user would get it. Return None if the race of runtimes builds and times it."""
        return None

    @abstractmethod
    def setting(self, mix: PrecisionMix) -> Setting:
        """Return the mix as a setting: its lowest precision, with the wider steps as overrides."""

    @abstractmethod
    def steps(self, mix: PrecisionMix, problems: Mapping[int, str]) -> tuple[StepDetail, ...]:
        """Return the steps in running order. A step's problem is the first of its parts' in `problems`."""

    @abstractmethod
    def context(self) -> FunctionGlobals | ModelSource:
        """Return what the caller's process needs in order to build the result."""
