"""Sends groups of planned trials to workers, and survives their crashes."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from precadvisor.core.errors import CannotStartError, DeadlineError, KilledError, WorkerError
from precadvisor.core.precisions import accuracy_rank
from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial, Trial
from precadvisor.libraries import Runners
from precadvisor.trials.log import TrialLog
from precadvisor.trials.request import TrialRequest

# Workers aim to finish this far into the time left; the rest is for what they misjudge.
WORKING_SHARE = 0.8
# A library that hangs is ended after this much of the time left, unless more is its due.
HANGING_SHARE = 2 / 3
_CLOSE_RATIO = 1.5  # How far a shared host's speed drifts between two processes.
_STEADY_RATIO, _MOST_REPEATS = 1.1, 3
_FILE_TIME_SLACK = 0.02  # Files are stamped by a coarser clock.


class _Turn(NamedTuple):
    """When and where a trial ran. Those with the same turn were timed together."""

    number: int
    worker: str


class Dispatcher:
    """Runs the trials of one question in workers. A schedule decides the groups and their order."""

    def __init__(self, log: TrialLog) -> None:
        """Prepare to run the benchmarks of the log's question. On a refresh, cached builds are not reused."""
        self.log, self._workers, self._device = log, log.machine.workers, log.device
        self.runners = Runners(log.question.workload, log.device, log.installations)
        self.references: Sequence[PlannedTrial] = ()  # The settings that errors can be measured against.
        self.batch_fraction: float | None = None  # Of a model's batch, that there is time for.
        self._turns: dict[PlannedTrial, _Turn] = {}
        self._builds_after = time.time() - _FILE_TIME_SLACK if log.question.refresh else 0

    def request(self, plans: Sequence[PlannedTrial], share: float = 1) -> TrialRequest:
        """Build the request that has a worker benchmark these settings within `share` of the time left."""
        return TrialRequest(
            question=self.log.question,
            device=self._device,
            installations=self.log.installations,
            plans=plans,
            references=self._references_for(plans),
            seconds=self._workers.seconds_left * share * WORKING_SHARE,
            rival_seconds=self.log.seconds_to_beat(),
            fraction=self.batch_fraction or 1,
            builds_after=self._builds_after,
        )

    def run(self, group: list[PlannedTrial], worker: str, share: float) -> Iterator[tuple[Setting, Trial]]:
        """Benchmark a group of settings together in a worker process, and yield each with its result.

        The caller must log each result before reading the next. Groups with the same `worker` name share a
        process. Raises `DeadlineError` if the group takes longer than its share of the time left, or than
        `HANGING_SHARE` if that is more.
        """
        self._turns |= dict.fromkeys(group, _Turn(len(self._turns), worker))
        self._workers.reserve(self._device.kind, worker)
        with self._workers.limited_to(allowed := max(share, HANGING_SHARE)):
            yield from self._surviving_crashes(group, share / allowed)

    def repeat_close_rivals(self) -> None:
        """Time the fastest few settings again if they were timed separately, until their times settle."""
        for _ in range(_MOST_REPEATS):
            close, ratios = self._close_rivals(), list[float]()
            for plans in (list(group) for _, group in groupby(close, self._worker_of)):
                with suppress(WorkerError), self._workers.limited_to(HANGING_SHARE):
                    ratios += self._repeat(plans, len(plans) / len(close))
            if all(1 / _STEADY_RATIO <= ratio <= _STEADY_RATIO for ratio in ratios):
                return

    def _surviving_crashes(self, plans: list[PlannedTrial], share: float) -> Iterator[tuple[Setting, Trial]]:
        """Benchmark the settings in a worker, within `share` of the time left, and yield their results.

        If the worker crashes, the setting that was running fails, and a new worker runs the rest.
        """
        while plans:
            suspects, finished = [plan.setting for plan in plans], set()
            try:
                for setting, trial in self._start(plans, share):
                    if trial is None:
                        slow = self.runners.slow_build_seconds(setting)
                        self._workers.report(f"{'building' if slow else 'trying'} {setting}")
                        suspects = [setting]
                        continue
                    yield setting, trial
                    if not trial.provisional:
                        finished.add(setting)
            except (DeadlineError, CannotStartError):
                raise
            except KilledError as error:
                fix = "If the system ran out of memory, free some. Then ask again."
                self.log.machine.note_failure(f"try {suspects[0]}", error, fix)
            except WorkerError as error:
                self._workers.dismiss(self._device.kind)
                yield from ((setting, Trial(failure=str(error))) for setting in suspects)
            plans = [plan for plan in plans if plan.setting not in (*finished, *suspects)]

    def _start(self, plans: list[PlannedTrial], share: float) -> Iterator[tuple[Setting, Trial | None]]:
        """Start the planned trials in the worker for this kind of device."""
        request = self.request(plans, share)
        return self._workers.start(self._device.kind, "run_trials", request, device=self._device)

    def _references_for(self, plans: Sequence[PlannedTrial]) -> list[PlannedTrial]:
        """Return the high-precision settings against which the errors of `plans` are to be measured.

        They all come from the library with the most accurate one. For an operation, ties go to a library that
        `plans` load anyway. A model's reference is the same for every library.
        """
        loaded = set() if self.log.question.workload.is_model else {plan.setting.library for plan in plans}
        usable = [plan for plan in self.references if not self.log.has_failed(plan.setting)]
        usable.sort(key=lambda p: (accuracy_rank(p.setting.precision), p.setting.library not in loaded))
        return [plan for plan in usable if plan.setting.library == usable[0].setting.library]

    def _worker_of(self, plan: PlannedTrial) -> str:
        """Return the worker in which the planned trial was started."""
        return self._turns[plan].worker

    def _close_rivals(self) -> list[PlannedTrial]:
        """Return the accurate settings within 1.5 times the best time, or [] if they were timed together."""
        tolerance = self.log.question.tolerance
        times = {s: t.seconds for s, t in self.log.snapshot().items() if t.seconds and t.meets(tolerance)}
        limit = _CLOSE_RATIO * min(times.values(), default=0)
        close = [plan for plan in self._turns if times.get(plan.setting, math.inf) <= limit]
        return sorted(close, key=self._worker_of) if len({self._turns[plan] for plan in close}) > 1 else []

    def _repeat(self, plans: list[PlannedTrial], share: float) -> Iterator[float]:
        """Time settings again and keep each one's better time. Yield each new time over the earlier one."""
        self._workers.reserve(self._device.kind, self._worker_of(plans[0]))
        self._workers.report(f"timing {plans[0].setting.library} again")
        known = self.log.snapshot()
        for setting, trial in self._start(plans, share):
            earlier = known[setting]
            if not (trial and trial.seconds and earlier.seconds):
                continue
            if trial.provisional or trial.part != earlier.part:
                continue
            yield (ratio := trial.seconds / earlier.seconds)
            if ratio < 1:
                better = earlier._replace(seconds=trial.seconds, spread=trial.spread)
                self.log.add(setting, better._replace(disturbance=earlier.disturbance and trial.disturbance))
