"""What the search needs of a target, be it a function, a torch module or an ONNX file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from precadvisor.core.devices import has_fast
from precadvisor.core.results import Finding
from precadvisor.core.setting import Setting
from precadvisor.tuning.diagnosis import Symptoms
from precadvisor.tuning.job import FunctionGlobals, Job, ModelNeeds, Row
from precadvisor.tuning.samples import Call

# A precision for each part. A part is the least that the search lowers, and a step has one or several.
Plan = tuple[str, ...]
WATCHED_CALLS = 8  # The ranges come from so many samples.


class Built(NamedTuple):
    """A plan as it is handed over."""

    call: Callable[[Call], Any]
    source: str | None = None


class Subject(ABC):
    kind: str
    name: str
    library: str
    calls: Sequence[Call]
    own: Plan  # As it stands.
    widest: Plan  # That of the reference.
    runs_as_planned = True  # Whether what is built computes in the plan's types, and hides no overflow.
    most_trials: int  # In one search. It would take more only where many parts must stay wide.

    def __init__(self, job: Job) -> None:
        self.job = job
        self.findings: list[Finding] = []

    def gains_from(self, precision: str) -> bool:
        """Whether the precision may save time on the device."""
        return precision == "fp64" or bool(has_fast(self.job.device, precision))

    def is_timed(self, precision: str) -> bool:
        return self.job.at_hand and (precision in self.job.precisions or self.gains_from(precision))

    def synchronize(self) -> None:
        """Waits for the work that has been launched."""
        return

    @abstractmethod
    def reference(self, call: int) -> Sequence[Any]:
        """The true outputs for that sample, on the host."""

    @abstractmethod
    def outputs(self, plan: Plan, call: int) -> Sequence[Any]:
        """In the plan's true arithmetic, imitated if need be."""

    @abstractmethod
    def lowerable(self, precision: str) -> list[int]:
        """The parts that can run in the precision."""

    @abstractmethod
    def symptoms(self, plan: Plan | None, call: int = 0) -> Mapping[int, Symptoms]:
        """For each part, in running order. Without a plan, only what the ranges show.

        Where it can, it looks at that sample.
        """

    @abstractmethod
    def suspicion(self, symptoms: Mapping[int, Symptoms], precision: str) -> Mapping[int, float]:
        """How likely each part is to need more than the precision."""

    def blamed(self, needed: frozenset[int], symptoms: Mapping[int, Symptoms]) -> frozenset[int]:
        """The parts that have a problem, given those that must stay wide."""
        return needed

    def cheaper(self, plan: Plan, wide: Plan) -> list[Plan]:
        """Other plans worth timing, which keep more parts as in `wide`, to spare casts."""
        return []

    def with_more_range(self, plan: Plan, kept: frozenset[int]) -> list[Plan]:
        """Other plans worth timing, in which the parts that FP16 cannot hold are still in 16 bits."""
        return []

    @abstractmethod
    def build(self, plan: Plan) -> Built: ...

    @abstractmethod
    def setting(self, plan: Plan) -> Setting: ...

    @abstractmethod
    def rows(self, plan: Plan, problems: Mapping[int, str]) -> tuple[Row, ...]:
        """The steps in running order. A step's problem is the first of its parts' in `problems`."""

    @abstractmethod
    def needs(self) -> FunctionGlobals | ModelNeeds:
        """What the caller needs in order to make the result."""
