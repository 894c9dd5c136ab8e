"""Schedules a model's trials: one export for the runtimes that need it, and slow builds last."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from precadvisor.backends import HOST
from precadvisor.core.errors import CannotStartError, DeadlineError, WorkerError
from precadvisor.core.precisions import QUANTISED
from precadvisor.core.setting import Setting
from precadvisor.core.trial import EXPORT_FAILED, PlannedTrial, Trial
from precadvisor.core.units import format_seconds, join_words
from precadvisor.libraries import EXPORTER
from precadvisor.runners.network import NetworkRunner
from precadvisor.trials.detection import select_device
from precadvisor.trials.dispatch import HANGING_SHARE, WORKING_SHARE, Dispatcher

_CALLS_PER_TRIAL = 8  # The check, the warm-up and the samples.
_SECONDS_PER_TRIAL = 3  # What a trial weighs, beside a slow build.
_CORES_PER_BUILD, _COPIES_PER_BUILD = 2, 3
_BUILDING_SHARE = 0.6  # Of the time left, for builds that run side by side.

Group = list[PlannedTrial]  # Trials that are timed together.


def _compiler_name(plan: PlannedTrial) -> str:
    """Return the name of the worker that compiles a setting in advance, and then runs its trial."""
    return f"{plan.setting.library} in {plan.setting.precision}"


class Race:
    """The schedule of a model's trials. Each library gets a process, and each slow build its own deadline."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._log = dispatcher, dispatcher.log
        self._machine, self._device = self._log.machine, self._log.device
        self._workers = self._machine.workers
        self._exported = False
        self._export_failure: Trial | None = None
        self._build_seconds: dict[Setting, float] = {}  # 0 for a build that was not made in advance.

    def run(self, plans: Sequence[PlannedTrial]) -> None:
        """Benchmark the model in these settings, exporting and building as needed, and log the results."""
        if self._dispatcher.batch_fraction is None:  # Every library must run the same batch.
            call_seconds = self._workers.seconds_left * WORKING_SHARE / len(plans) / _CALLS_PER_TRIAL
            self._dispatcher.batch_fraction = call_seconds / min(plan.expected_seconds for plan in plans)
        groups = self._grouped(plans)
        for done, group in enumerate(groups):
            remaining = [plan for each in groups[done:] for plan in each]
            if self._runner(group[0]).needs_export and (failure := self._export(group)):
                for plan in group:
                    self._log.add(plan.setting, failure)
                continue
            if self._slow_build_seconds(group[0]):
                self._build_in_parallel(remaining)
                # A compiler's cache does not spare another process the tuning of its kernels.
                self._workers.promote(_compiler_name(group[0]), self._device.kind, self._worker(group[0]))
            self._run_group(group, self._weight(group) / self._weight(remaining))

    def _runner(self, plan: PlannedTrial) -> NetworkRunner:
        """Return the model runner of the planned trial's library."""
        return self._dispatcher.runners.model(plan.setting.library)

    def _slow_build_seconds(self, plan: PlannedTrial) -> float:
        """Return the runner's guess at the planned trial's build time, or 0 if it is quick."""
        return self._runner(plan).slow_build_seconds(plan.setting)

    def _weight(self, plans: Sequence[PlannedTrial]) -> float:
        """Return how much of the time these trials deserve, in units of one trial without a build."""
        return sum(1 + self._slow_build_seconds(plan) / _SECONDS_PER_TRIAL for plan in plans)

    def _worker(self, plan: PlannedTrial) -> str:
        """Return the name of the process that runs a trial."""
        setting = plan.setting
        if self._runner(plan).workload.model.generates:  # Its decoder runs there in any case.
            return EXPORTER
        if setting.precision in QUANTISED and self._runner(plan).compiles_when_called(setting):
            return f"{setting.library} quantised"  # A quantiser changes the compiler's global settings.
        return setting.library

    def _grouped(self, plans: Sequence[PlannedTrial]) -> list[Group]:
        """Group the planned benchmarks by library, in the order in which to run them.

        The model's own framework comes first. Each setting with a slow build is a group of its own, at the
        end.
        """
        references = self._dispatcher.references
        own = references[0].setting.library if references else None
        groups: dict[object, Group] = {}
        for plan in plans:
            key = plan.setting if self._slow_build_seconds(plan) else plan.setting.library
            groups.setdefault(key, []).append(plan)

        def order(group: Group) -> tuple[bool, bool, bool, float]:
            slow = self._slow_build_seconds(group[0]) > 0
            # Training in FP8 is tried even where it cannot be picked, so it must not take the others' time.
            last = self._runner(group[0]).workload.training and group[0].setting.precision in QUANTISED
            other = slow or group[0].setting.library != own
            return slow, other, last, min(plan.expected_seconds for plan in group)

        for group in groups.values():
            if group[0].setting.library != own:  # If time runs out, the likeliest winner has had its turn.
                group.sort(key=lambda plan: plan.expected_seconds)
        return sorted(groups.values(), key=order)

    def _run_group(self, group: Group, share: float) -> None:
        """Benchmark a group of settings within `share` of the time left, and log the results."""
        seconds = max(self._workers.seconds_left * max(share, HANGING_SHARE), 0)
        try:
            for setting, trial in self._dispatcher.run(group, self._worker(group[0]), share):
                if trial.build_seconds:
                    trial = trial._replace(build_seconds=self._note_build(setting, trial.build_seconds))
                self._log.add(setting, trial)
        except DeadlineError as error:
            self._note_timeout(group, seconds, error)

    def _note_timeout(self, group: Group, seconds: float, error: DeadlineError) -> None:
        """Record that a group of settings did not finish its benchmarks within `seconds`.

        If any setting has been timed and none is only provisional, the untimed ones are logged as skipped.
        Otherwise the whole answer is marked as incomplete.
        """
        timed = {setting: trial for setting, trial in self._log.snapshot().items() if trial.seconds}
        if not timed or any(trial.provisional for trial in timed.values()):
            self._machine.note_failure("finish the trials", error)
            return
        why = f"it did not finish within {format_seconds(seconds)}" if seconds else "no time was left"
        for plan in group:
            if plan.setting not in timed:
                self._log.add(plan.setting, self._timed_out(why))

    def _timed_out(self, why: str) -> Trial:
        """Return the trial of a setting that there was no time for."""
        question = self._log.question
        thorough = question.effort == "thorough"
        return Trial(untried=why, part_reason="time", thorough=thorough, timeout=question.timeout)

    def _export(self, group: Group) -> Trial | None:
        """Export the model to ONNX, once. Return None, or a failed result for the settings that need it."""
        workers, kind = self._workers, self._device.kind
        if self._exported:
            return self._export_failure
        self._exported = True
        workers.reserve(kind, EXPORTER)
        workers.report("exporting the model to ONNX")
        try:
            with workers.limited_to(HANGING_SHARE):
                request = self._dispatcher.request(group)
                for cause in workers.start(kind, "export_model", request, device=self._device):
                    self._export_failure = Trial(failure=f"{EXPORT_FAILED}: {cause}")
        except CannotStartError:
            raise
        except DeadlineError as error:
            self._export_failure = self._timed_out("the export to ONNX did not finish in time")
            if not any(trial.seconds for trial in self._log.snapshot().values()):
                self._machine.note_failure("export the model", error)
        except WorkerError as error:
            self._export_failure = Trial(failure=f"{EXPORT_FAILED}: {error}")
        return self._export_failure

    def _build_in_parallel(self, plans: Sequence[PlannedTrial]) -> None:
        """Make the slow builds in several workers before any is timed, where cores and memory allow."""
        workers, groups = self._workers, dict[str, Group]()
        unbuilt = [plan for plan in plans if plan.setting not in self._build_seconds]
        for plan in unbuilt:
            runner, self._build_seconds[plan.setting] = self._runner(plan), 0
            if runner.compiles_when_called(plan.setting):  # Its variants share what is compiled.
                groups.setdefault(_compiler_name(plan), [plan])
            elif not runner.needs_export or (self._exported and not self._export_failure):
                groups.setdefault(plan.setting.library, []).append(plan)
        groups = dict(islice(groups.items(), self._most_parallel_builds()))
        if len(groups) < 2:
            return
        workers.report(f"building for {join_words(groups)}")
        with workers.limited_to(_BUILDING_SHARE):
            tasks = [
                workers.start(name, "build_models", self._dispatcher.request(own), device=self._device)
                for name, own in groups.items()
            ]
            for name, results in zip(groups, tasks, strict=True):
                with suppress(WorkerError):  # The trial meets the same fault, and reports it.
                    for setting, seconds in results:
                        self._note_build(setting, seconds)
                if name != _compiler_name(groups[name][0]):
                    workers.dismiss(name)

    def _most_parallel_builds(self) -> int:
        """Return how many builds can run at once, given the host's cores and the device's memory."""
        cores = select_device(self._machine, HOST.kind).threads or 0
        bytes_each = _COPIES_PER_BUILD * self._log.question.workload.memory("fp32")
        return int(min(cores // _CORES_PER_BUILD, (self._device.memory_bytes or 0) // bytes_each))

    def _note_build(self, setting: Setting, seconds: float) -> float:
        """Record the seconds that building a setting took, and return the longest seen for that build.

        The longest is the true cost, as a repeat is sped up by caches.
        """
        build = self._dispatcher.runners.model(setting.library).build_of(setting)
        self._build_seconds[build] = max(seconds, self._build_seconds.get(build, 0))
        return self._build_seconds[build]
