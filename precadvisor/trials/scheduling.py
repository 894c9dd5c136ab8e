"""Gets a question's trials: from the store where it has them, else from workers."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from precadvisor.backends import backend_of
from precadvisor.core.devices import Device
from precadvisor.core.digest import digest
from precadvisor.core.errors import CannotStartError, DeadlineError, KilledError, WorkerError
from precadvisor.core.precisions import accuracy_rank
from precadvisor.core.restore import restore
from precadvisor.core.setting import Setting
from precadvisor.core.trial import OUT_OF_MEMORY, Installation, PlannedTrial, Trial
from precadvisor.libraries import Runners
from precadvisor.trials.fingerprint import device_identity
from precadvisor.trials.machine import Machine
from precadvisor.trials.request import TrialRequest
from precadvisor.workloads.metric import Metric
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import Question

# A failure may have a passing cause, so it is believed only for so long, and only on an unchanged machine.
_FAILURE_LIFETIME = 3600
# Workers aim to finish this far into the time left; the rest is for what they misjudge.
WORKING_SHARE = 0.8
# A library that hangs is ended after this much of the time left, unless more is its due.
HANGING_SHARE = 2 / 3
_CLOSE_RATIO = 1.5  # How far a shared host's speed drifts between two processes.
_STEADY_RATIO, _MOST_REPEATS = 1.1, 3
_FILE_TIME_SLACK = 0.02  # Files are stamped by a coarser clock.


def worth_keeping(trial: Trial) -> bool:
    return not (trial.provisional or trial.disturbance or trial.failure == OUT_OF_MEMORY)


def stored_trials(machine: Machine, device: Device) -> list[dict[str, Any]]:
    """The device's trials as a profile lists them. Those made on a user's data stay private."""
    entries = machine.store.entries("trial", device_identity(device))
    return [
        {"device": device.id} | {name: value for name, value in entry.value.items() if name != "fingerprint"}
        for entry in entries
        if not entry.value["sample"]
    ]


class Trials:
    """The trials of one question on one device. `known` grows as they are made."""

    def __init__(
        self,
        machine: Machine,
        question: Question,
        device: Device,
        installed: Mapping[str, Installation | None],
    ) -> None:
        self._machine, self._question, self._device, self._installed = machine, question, device, installed
        self._scope = device_identity(device)
        self._runners = Runners(question.workload, device, installed)
        self.known: dict[Setting, Trial] = {}
        self._references: Sequence[PlannedTrial] = ()
        self._turns: dict[PlannedTrial, int] = {}  # Those of one turn were timed together.
        self._builds_after = time.time() - _FILE_TIME_SLACK if question.refresh else 0

    def recall(self, settings: Iterable[Setting]) -> None:
        for setting in settings:
            entry = self._machine.recall(*self._key(setting), device=self._device)
            if entry is None:
                continue
            trial = restore(Trial, entry.value)
            recent = time.time() - entry.created < _FAILURE_LIFETIME
            if not trial.failure or (recent and entry.value["fingerprint"] == self._machine.fingerprint):
                self.known[setting] = trial

    def run(
        self,
        plan_trials: Callable[[], Sequence[PlannedTrial]],
        plan_references: Callable[[], Sequence[PlannedTrial]],
    ) -> None:
        """Makes the trials that are still planned once it is our turn."""
        if not (plans := plan_trials()) or not self._machine.may_measure(self._device):
            return
        if not self._machine.workers.take_turn():
            self._machine.note_failure("run trials", "another process was measuring all the while")
            return
        self.recall(plan.setting for plan in plans)
        waiting, self._references = plan_trials(), plan_references()
        groups, machine = self._grouped(waiting) if waiting else [], self._machine
        try:
            for done, group in enumerate(groups):
                if self._is_ready(group, groups[done + 1 :]):
                    costs = [sum(map(self._cost, each)) for each in groups[done:]]
                    self._turns |= dict.fromkeys(group, len(self._turns))
                    self._run_in_time(group, costs[0] / sum(costs))
        except CannotStartError as error:
            machine.note_failure("run trials", error)
            machine.store.forget("devices", before=time.time())  # The GPU may be gone, so look again.

    def repeat_close_rivals(self) -> None:
        """On the host, leaders that were timed apart get more turns, for as long as their times move."""
        if self._question.effort != "thorough" or backend_of(self._device).accelerator:
            return
        for _ in range(_MOST_REPEATS):
            close, ratios = self._close_rivals(), list[float]()
            for plans in (list(group) for _, group in groupby(close, self._process_of)):
                with suppress(WorkerError), self._machine.workers.limited_to(HANGING_SHARE):
                    ratios += self._repeat(plans, len(plans) / len(close))
            if all(1 / _STEADY_RATIO <= ratio <= _STEADY_RATIO for ratio in ratios):
                return

    def _close_rivals(self) -> list[PlannedTrial]:
        tolerance = self._question.tolerance
        times = {s: t.seconds for s, t in self.known.items() if t.seconds and t.meets(tolerance)}
        limit = _CLOSE_RATIO * min(times.values(), default=0)
        close = [plan for plan in self._turns if times.get(plan.setting, math.inf) <= limit]
        return sorted(close, key=self._process_of) if len({self._turns[plan] for plan in close}) > 1 else []

    def _repeat(self, plans: list[PlannedTrial], share: float) -> Iterator[float]:
        """Each keeps its better time. Yields the new time over the earlier one."""
        workers, kind = self._machine.workers, self._device.kind
        workers.reserve(kind, self._process_of(plans[0]))
        workers.report(f"timing {plans[0].setting.library} again")
        request = self._request(plans, share)
        for setting, trial in workers.start(kind, "run_trials", request, device=self._device):
            earlier = self.known[setting]
            if not (trial and trial.seconds) or trial.provisional or trial.part != earlier.part:
                continue
            yield (ratio := trial.seconds / earlier.seconds)
            if ratio < 1:
                better = earlier._replace(seconds=trial.seconds, spread=trial.spread)
                self._keep(setting, better._replace(disturbance=earlier.disturbance and trial.disturbance))

    def _grouped(self, plans: Sequence[PlannedTrial]) -> list[list[PlannedTrial]]:
        return [list(group) for _, group in groupby(plans, self._process_of)]

    def _is_ready(self, group: list[PlannedTrial], later: list[list[PlannedTrial]]) -> bool:
        return True

    def _cost(self, plan: PlannedTrial) -> float:
        return 1

    def _shares_a_reference(self) -> bool:
        return False

    def _process_of(self, plan: PlannedTrial) -> str:
        """On the host, libraries get a process each: one's idle threads spin, and slow the next."""
        return "any" if backend_of(self._device).accelerator else plan.setting.library

    def _run_in_time(self, group: list[PlannedTrial], share: float) -> None:
        workers, allowed = self._machine.workers, max(share, HANGING_SHARE)
        workers.reserve(self._device.kind, self._process_of(group[0]))
        seconds = max(workers.seconds_left * allowed, 0)
        try:
            with workers.limited_to(allowed):
                self._run_group(group, share / allowed)
        except DeadlineError as error:
            self._cut_short(group, seconds, error)

    def _cut_short(self, group: list[PlannedTrial], seconds: float, error: DeadlineError) -> None:
        self._machine.note_failure("finish the trials", error)

    def _request(self, plans: Sequence[PlannedTrial], share: float = 1) -> TrialRequest:
        seconds = self._machine.workers.seconds_left * share * WORKING_SHARE
        known = self._question, self._device, self._installed, plans, self._usable(plans)
        return TrialRequest(*known, seconds, self._fastest(), builds_after=self._builds_after)

    def _run_group(self, plans: list[PlannedTrial], share: float) -> None:
        """After a crash, blames the trial that was starting and gives the others a new worker."""
        workers = self._machine.workers
        while plans:
            request = self._request(plans, share)
            suspects, finished = [plan.setting for plan in plans], set()
            try:
                for setting, trial in workers.start(
                    self._device.kind, "run_trials", request, device=self._device
                ):
                    if trial is None:
                        slow = self._runners.slow_build_seconds(setting)
                        workers.report(f"{'building' if slow else 'trying'} {setting}")
                        suspects = [setting]
                        continue
                    self._keep(setting, trial)
                    if not trial.provisional:
                        finished.add(setting)
            except (DeadlineError, CannotStartError):
                raise
            except KilledError as error:
                fix = "If the system ran out of memory, free some. Then ask again."
                self._machine.note_failure(f"try {suspects[0]}", error, fix)
            except WorkerError as error:
                workers.dismiss(self._device.kind)
                for setting in suspects:
                    self._keep(setting, Trial(failure=str(error)))
            plans = [plan for plan in plans if plan.setting not in (*finished, *suspects)]

    def _usable(self, plans: Sequence[PlannedTrial]) -> list[PlannedTrial]:
        """Those of the library with the most accurate one. Among equals, one that is to be loaded anyway."""
        libraries = set() if self._shares_a_reference() else {plan.setting.library for plan in plans}
        usable = [plan for plan in self._references if not self._has_failed(plan.setting)]
        usable.sort(key=lambda p: (accuracy_rank(p.setting.precision), p.setting.library not in libraries))
        return [plan for plan in usable if plan.setting.library == usable[0].setting.library]

    def _has_failed(self, setting: Setting) -> bool:
        return setting in self.known and self.known[setting].failure not in (None, OUT_OF_MEMORY)

    def _fastest(self) -> float:
        times = [t.seconds for s, t in self.known.items() if t.seconds and t.finite and s.precision != "fp64"]
        return min(times, default=math.inf)

    def _keep(self, setting: Setting, trial: Trial) -> None:
        store, key = self._machine.store, self._key(setting)
        earlier = self._machine.doubted(*key) if trial.disturbance else None
        if (
            earlier
            and not self._machine.refresh
            and (earlier.value["seconds"] or math.inf) < (trial.seconds or 0)
        ):
            trial = restore(Trial, earlier.value)  # Other work only ever adds time.
        self.known[setting] = trial
        # A worker that was killed while measuring again must not cost the earlier result.
        spoils = trial.failure and (stored := store.get(*key)) and stored.value["seconds"]
        value = self._conditions(setting) | trial._asdict() | {"fingerprint": self._machine.fingerprint}
        if (lasting := worth_keeping(trial) and not spoils) or trial.disturbance:
            self._machine.keep(*key, value, lasting=lasting)

    def _key(self, setting: Setting) -> tuple[str, str, str]:
        return "trial", self._scope, digest(self._conditions(setting))

    def _conditions(self, setting: Setting) -> dict[str, Any]:
        installation = self._installed.get(setting.library)
        return {
            "workload": self._question.workload.to_dict(),
            **setting.to_dict(),
            "cast_from": setting.cast_from,
            "version": installation and installation.version,
            "data_on": self._question.data_on if backend_of(self._device).accelerator else "device",
            "sample": [operand.digest for operand in self._question.sample] + self._judging(),
        }

    def _judging(self) -> list[str]:
        """What else decides the error of a model on the user's data."""
        question, metric = self._question, self._question.judged_by
        has_weights = isinstance(question.workload, Network) and question.workload.model.has_weights
        if not ((question.workload.is_model and question.sample) or (has_weights and metric != Metric())):
            return []
        others = [[operand.digest for operand in sample] for sample in question.more_samples]
        return [digest(metric.name, metric.pickled.hex(), others)]
