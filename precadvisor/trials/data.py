"""What the bench needs of a workload: its operands, and a verdict on each output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar

from precadvisor.backends.sampler import BURST_SECONDS
from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial, Trial
from precadvisor.trials.request import TrialRequest
from precadvisor.trials.starter import Started, Starter
from precadvisor.workloads.base import Workload


class TrialData(ABC):
    sampling_seconds: ClassVar[Mapping[str, float]]  # For each rival, by effort.
    burst_seconds: ClassVar[float] = BURST_SECONDS
    slow_call_samples: ClassVar[int]
    one_size: ClassVar[bool]  # Whether every setting must run the same part, to be compared.

    def __init__(self, request: TrialRequest, starter: Starter) -> None:
        self.request, self.starter, self.memory = request, starter, starter.memory
        self.workload = request.question.workload

    @cached_property
    def reference(self) -> tuple[Setting, Any] | None:
        """The setting that stands for the truth, and its output. Without one, errors stay estimates."""
        for plan in self.request.references:
            with suppress(Exception):
                if part := self.reference_part(plan):
                    started = self.starter.start(plan.setting, part, self.operands(plan.setting, part))
                    return plan.setting, started.output
        return None

    @abstractmethod
    def reference_part(self, plan: PlannedTrial) -> Workload | None: ...

    @abstractmethod
    def footprint(self, setting: Setting) -> int:
        """The bytes that the setting would like to have free."""

    @abstractmethod
    def largest_part(self, setting: Setting) -> tuple[Workload, str]:
        """With what limits it: "memory" or "time"."""

    @abstractmethod
    def operands(self, setting: Setting, part: Workload) -> Sequence[Any]: ...

    @abstractmethod
    def judge(self, trial: Trial, setting: Setting, part: Workload, started: Started) -> Trial:
        """The trial with its accuracy filled in."""

    def copier(self, started: Started) -> Callable[[], None] | None:
        """The copies to and from the host, where the run does not make them itself."""
        return None
