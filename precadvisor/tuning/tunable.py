"""What the search needs of a target, be it a function, a torch module or an ONNX file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from precadvisor.core.devices import has_fast
from precadvisor.core.results import Finding
from precadvisor.core.setting import Setting
from precadvisor.runners.gradients import GradientVerdict
from precadvisor.tuning.diagnosis import Symptoms
from precadvisor.tuning.report import FunctionGlobals, ModelSource, StepDetail
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.samples import SampleCall

# A precision for each part. A part is the smallest unit that the search lowers, and a step has one or more.
PrecisionMix = tuple[str, ...]
Outputs = Sequence[NDArray[Any]]
WATCHED_SAMPLES = 8  # The ranges come from this many samples.


class StepOutputs(list[NDArray[Any]]):
    """The outputs of a model in a training step, with the verdict on that step's gradients."""

    verdict: GradientVerdict

    @property
    def finite(self) -> bool:
        """Whether the loss and all the gradients are finite."""
        return self.verdict.problem != "overflow"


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
    trains = False  # Whether it is a training step, whose outputs are `StepOutputs`.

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
        """Return a sample's outputs in the highest precision, which errors are measured against."""

    @abstractmethod
    def outputs(self, mix: PrecisionMix, sample: int) -> Outputs:
        """Run a sample with each operation or layer in its precision in `mix`, and return the outputs.

        A precision that the device would not really compute in is emulated.
        """

    @abstractmethod
    def lowerable(self, precision: str) -> list[int]:
        """Return the indices of the operations or layers that can run in the precision."""

    @abstractmethod
    def symptoms(self, mix: PrecisionMix | None, sample: int = 0) -> Mapping[int, Symptoms]:
        """Return each operation's or layer's range of values, and its error in the precisions of `mix`.

        They are in running order, and from that sample if possible. Without a mix, nothing runs and only the
        ranges are filled in.
        """

    @abstractmethod
    def suspicion(self, symptoms: Mapping[int, Symptoms], precision: str) -> Mapping[int, float]:
        """Score each operation or layer. The higher it is, the likelier it needs more than `precision`."""

    def blamed(self, needed: frozenset[int], symptoms: Mapping[int, Symptoms]) -> frozenset[int]:
        """Return the indices of the operations to report as the cause of the error.

        By default they are `needed`: those that the search had to keep in high precision.
        """
        return needed

    def absorbing(self, symptoms: Mapping[int, Symptoms], precision: str) -> frozenset[int]:
        """Return the operations that must stay wider, or else a small `x += dx` would be lost to rounding."""
        return frozenset()

    def absorbs_in_a_loop(self) -> bool:
        """Return whether the user's unchanged code keeps losing a small `x += dx` to rounding."""
        return False

    def result_part(self) -> tuple[int, str] | None:
        """Return the index of the operation that computes the result, and the result's precision, or None."""
        return None

    def by_hand(self, mix: PrecisionMix, precision: str) -> list[PrecisionMix]:
        """Return more precision assignments to time, such as casting only the arguments. By default none."""
        return []

    def at_full_accuracy(self, mix: PrecisionMix) -> list[PrecisionMix]:
        """Return variants of the per-operation precisions `mix` that should be faster and just as accurate.

        They use iterative refinement for FP64 solves, or split FP32 products into FP16 ones. By default none.
        """
        return []

    def on_fp32_arguments(self) -> tuple[Runnable, int] | None:
        """Return the unchanged code set up on FP32 copies of its FP64 samples, and their number, or None."""
        return None

    def with_fewer_casts(self, mix: PrecisionMix, wide: PrecisionMix) -> list[PrecisionMix]:
        """Return more precision assignments to time, which lower fewer operations than `mix` to save casts.

        `wide` has each operation's precision before it was lowered. By default there are none.
        """
        return []

    def with_more_range(self, mix: PrecisionMix, kept: frozenset[int]) -> list[PrecisionMix]:
        """Return variants of `mix` to time, in which the `kept` layers, which overflow FP16, run in BF16."""
        return []

    def build(self, mix: PrecisionMix) -> Runnable | None:
        """Return a callable version in these precisions, or None if it is built later, in each runtime."""
        return None

    @abstractmethod
    def setting(self, mix: PrecisionMix) -> Setting:
        """Summarise per-operation precisions as a `Setting`: the lowest, with the wider ones as overrides."""

    @abstractmethod
    def steps(self, mix: PrecisionMix, problems: Mapping[int, str]) -> tuple[StepDetail, ...]:
        """Return a report row for each statement or layer, in running order, with its precision in `mix`.

        `problems` has diagnoses such as "overflow" by operation. A row shows the first that falls in it.
        """

    @abstractmethod
    def context(self) -> FunctionGlobals | ModelSource:
        """Return what the caller's process needs to rebuild the tuned code: its globals, or the model."""
