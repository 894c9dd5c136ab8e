"""Makes the trials that a question still needs, once no other process is measuring."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby

from precadvisor.backends import backend_of
from precadvisor.core.errors import CannotStartError, DeadlineError
from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial, Trial
from precadvisor.trials.dispatch import Dispatcher
from precadvisor.trials.log import TrialLog

Planner = Callable[[Mapping[Setting, Trial]], Sequence[PlannedTrial]]  # Given the trials so far.


class Scheduler:
    """Runs rounds of trials for one question on one device, and adds them to the log."""

    def __init__(self, log: TrialLog, plan_references: Callable[[], Sequence[PlannedTrial]]) -> None:
        """Set up for one question. `plan_references` lists the settings to measure errors against."""
        self._log, self._plan_references = log, plan_references
        self._dispatcher = Dispatcher(log)

    def run(self, plan: Planner) -> None:
        """Wait for the measuring lock, and make the planned trials that no other process made meanwhile."""
        log, machine = self._log, self._log.machine
        if not (plans := plan(log.snapshot())) or not machine.may_measure(log.device):
            return
        if not machine.workers.take_turn():
            machine.note_failure("run trials", "another process was measuring the whole time")
            return
        log.recall(each.setting for each in plans)
        if not (plans := plan(log.snapshot())):
            return
        self._dispatcher.references = self._plan_references()
        try:
            self._schedule(plans)
        except CannotStartError as error:
            machine.note_failure("run trials", error)
            machine.store.forget("devices", before=time.time())  # The GPU may be gone, so look again.

    def repeat_close_rivals(self) -> None:
        """For a thorough answer on a CPU, time the fastest few again, as speed drifts between processes."""
        if self._log.question.effort == "thorough" and not backend_of(self._log.device).accelerator:
            self._dispatcher.repeat_close_rivals()

    @cached_property
    def _schedule(self) -> Callable[[Sequence[PlannedTrial]], None]:
        """The function that runs a list of planned trials: one for models, and another for operations."""
        if not self._log.question.workload.is_model:
            return partial(_run_by_library, self._dispatcher)
        from precadvisor.trials.race import Race

        return Race(self._dispatcher).run


def _run_by_library(dispatcher: Dispatcher, plans: Sequence[PlannedTrial]) -> None:
    """Run an operation's trials: all together on a GPU, and library by library on a CPU."""
    log, plans_left = dispatcher.log, len(plans)
    # On a CPU, one library's idle threads spin and slow the next, so each gets a process.
    together = backend_of(log.device).accelerator
    for worker, members in groupby(plans, lambda plan: "any" if together else plan.setting.library):
        group = list(members)
        try:
            for setting, trial in dispatcher.run(group, worker, len(group) / plans_left):
                log.add(setting, trial)
        except DeadlineError as error:
            log.machine.note_failure("finish the trials", error)
        plans_left -= len(group)
