"""The interface through which the bench gets a workload's operands and measures each output's error."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar

from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial, Trial
from precadvisor.trials.request import TrialRequest
from precadvisor.trials.starter import Started, Starter
from precadvisor.workloads.base import Workload


class TrialData(ABC):
    """The operands, the reference output and the error measure for the trials of one request."""

    one_size: ClassVar[bool]  # Whether every setting must run the same part, to be compared.

    def __init__(self, request: TrialRequest, starter: Starter) -> None:
        self.request, self.starter, self.memory = request, starter, starter.memory
        self.workload = request.question.workload

    @cached_property
    def reference(self) -> tuple[Setting, Any] | None:
        """The reference setting and its output, or None if none ran. Errors then stay estimates."""
        for plan in self.request.references:
            with suppress(Exception):
                if part := self.reference_part(plan):
                    started = self.starter.start(plan.setting, part, self.operands(plan.setting, part))
                    return plan.setting, started.output
        return None

    @abstractmethod
    def reference_part(self, plan: PlannedTrial) -> Workload | None:
        """Return the workload at the size at which this reference setting should run, or None to skip it."""

    @abstractmethod
    def footprint(self, setting: Setting) -> int:
        """Return the bytes of free memory that the setting needs for the whole workload."""

    @abstractmethod
    def largest_part(self, setting: Setting) -> tuple[Workload, str]:
        """Return the workload, reduced if needed so that it can run, and its limit: "memory" or "time"."""

    @abstractmethod
    def operands(self, setting: Setting, part: Workload) -> Sequence[Any]:
        """Return test inputs for `part`, the whole or a reduced workload, in the setting's dtype."""

    @abstractmethod
    def judge(self, trial: Trial, setting: Setting, part: Workload, started: Started) -> Trial:
        """Return the trial with the error of its first call's output, against the reference, filled in."""

    def copier(self, started: Started) -> Callable[[], None] | None:
        """Return a call that copies the data from the host and back, if that must be timed separately."""
        return None
