"""A model's trials: one export for the runtimes that need it, and time spent where it can pay."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice

from precadvisor.backends import HOST
from precadvisor.core.errors import CannotStartError, DeadlineError, WorkerError
from precadvisor.core.precisions import QUANTISED
from precadvisor.core.setting import Setting
from precadvisor.core.trial import EXPORT_FAILED, PlannedTrial, Trial
from precadvisor.core.units import format_seconds, join_words
from precadvisor.libraries import EXPORTER
from precadvisor.trials.detection import select_device
from precadvisor.trials.request import TrialRequest
from precadvisor.trials.scheduling import HANGING_SHARE, WORKING_SHARE, Trials

_CALLS_PER_TRIAL = 8  # The check, the warm-up and the samples.
_SECONDS_PER_TRIAL = 3  # What a trial weighs, beside a slow build.
_CORES_PER_BUILD, _COPIES_PER_BUILD = 2, 3
_BUILDING_SHARE = 0.6  # Of the time left, for builds that run side by side.


def _compiler_of(plan: PlannedTrial) -> str:
    """The name of the worker that compiles it ahead, and is kept for its trial."""
    return f"{plan.setting.library} in {plan.setting.precision}"


class Race(Trials):
    """Each library gets a process, and each slow build a deadline of its own."""

    _fraction: float | None = None
    _exported = False
    _export_failure: Trial | None = None

    @cached_property
    def _built_in(self) -> dict[Setting, float]:
        """The seconds of each build so far, and 0 for those that were not made ahead."""
        return {}

    def _grouped(self, plans: Sequence[PlannedTrial]) -> list[list[PlannedTrial]]:
        """The model's own library comes first and slow builds last, each in order of promise."""
        call_seconds = self._machine.workers.seconds_left * WORKING_SHARE / len(plans) / _CALLS_PER_TRIAL
        self._fraction = self._fraction or call_seconds / min(plan.expected_seconds for plan in plans)
        own = self._references[0].setting.library if self._references else None
        groups: dict[object, list[PlannedTrial]] = {}
        for plan in plans:
            groups.setdefault(plan.setting if self._slow(plan) else plan.setting.library, []).append(plan)

        def order(group: list[PlannedTrial]) -> tuple[object, ...]:
            slow = self._slow(group[0]) > 0
            other = slow or group[0].setting.library != own
            return slow, other, min(plan.expected_seconds for plan in group)

        return sorted(groups.values(), key=order)

    def _slow(self, plan: PlannedTrial) -> float:
        return self._runners.slow_build_seconds(plan.setting)

    def _cost(self, plan: PlannedTrial) -> float:
        return 1 + self._slow(plan) / _SECONDS_PER_TRIAL

    def _process_of(self, plan: PlannedTrial) -> str:
        """A quantiser changes the compiler's settings for its whole process."""
        setting = plan.setting
        apart = setting.precision in QUANTISED and self._runners.model(setting.library).compiles_when_called(
            setting
        )
        return setting.library + " quantised" * apart

    def _shares_a_reference(self) -> bool:
        return True

    def _request(self, plans: Sequence[PlannedTrial], share: float = 1) -> TrialRequest:
        return super()._request(plans, share)._replace(fraction=self._fraction or 1)

    def _is_ready(self, group: list[PlannedTrial], later: list[list[PlannedTrial]]) -> bool:
        if self._runners.model(group[0].setting.library).needs_export and (failure := self._export(group)):
            for plan in group:
                self._keep(plan.setting, failure)
            return False
        if self._slow(group[0]):
            self._build_side_by_side([plan for each in (group, *later) for plan in each])
            # A compiler's cache does not spare another process the tuning of its kernels.
            self._machine.workers.promote(
                _compiler_of(group[0]), self._device.kind, self._process_of(group[0])
            )
        return True

    def _cut_short(self, group: list[PlannedTrial], seconds: float, error: DeadlineError) -> None:
        """Once the model has a time, a rival that is too slow to build just loses."""
        timed = [trial for trial in self.known.values() if trial.seconds]
        if not timed or any(trial.provisional for trial in timed):
            return super()._cut_short(group, seconds, error)
        why = f"it did not finish within {format_seconds(seconds)}" if seconds else "no time was left"
        for plan in group:
            if not (plan.setting in self.known and self.known[plan.setting].seconds):
                self._keep(plan.setting, self._late(why))
        return None

    def _late(self, why: str) -> Trial:
        thorough, timeout = self._question.effort == "thorough", self._question.timeout
        return Trial(untried=why, part_reason="time", thorough=thorough, timeout=timeout)

    def _export(self, group: list[PlannedTrial]) -> Trial | None:
        """Once, in the process that has the model. If it fails, gives the trial of all who need it."""
        workers, kind = self._machine.workers, self._device.kind
        if self._exported:
            return self._export_failure
        self._exported = True
        workers.reserve(kind, EXPORTER)
        workers.report("exporting the model to ONNX")
        try:
            with workers.limited_to(HANGING_SHARE):
                for cause in workers.start(kind, "export_model", self._request(group), device=self._device):
                    self._export_failure = Trial(failure=f"{EXPORT_FAILED}: {cause}")
        except CannotStartError:
            raise
        except DeadlineError as error:
            self._export_failure = self._late("the export to ONNX did not finish in time")
            if not any(trial.seconds for trial in self.known.values()):
                self._machine.note_failure("export the model", error)
        except WorkerError as error:
            self._export_failure = Trial(failure=f"{EXPORT_FAILED}: {error}")
        return self._export_failure

    def _build_side_by_side(self, plans: list[PlannedTrial]) -> None:
        """Where the cores and the memory allow, and before any is timed."""
        workers, groups = self._machine.workers, dict[str, list[PlannedTrial]]()
        for plan in (plan for plan in plans if plan.setting not in self._built_in):
            setting, runner = plan.setting, self._runners.model(plan.setting.library)
            if runner.compiles_when_called(setting):  # Its variants share what is compiled.
                groups.setdefault(_compiler_of(plan), [plan])
            elif not runner.needs_export or (self._exported and not self._export_failure):
                groups.setdefault(setting.library, []).append(plan)
        self._built_in |= {plan.setting: 0 for plan in plans if plan.setting not in self._built_in}
        groups = dict(islice(groups.items(), self._most_builds()))
        if len(groups) < 2:
            return
        workers.report(f"building for {join_words(groups)}")
        with workers.limited_to(_BUILDING_SHARE):
            tasks = [
                workers.start(name, "build_models", self._request(own), device=self._device)
                for name, own in groups.items()
            ]
            for name, results in zip(groups, tasks, strict=True):
                with suppress(WorkerError):  # The trial meets the same fault, and reports it.
                    for setting, seconds in results:
                        self._note_build(setting, seconds)
                if name != _compiler_of(groups[name][0]):
                    workers.dismiss(name)

    def _most_builds(self) -> int:
        cores = select_device(self._machine, HOST.kind).threads or 0
        each = _COPIES_PER_BUILD * self._question.workload.memory("fp32")
        return int(min(cores // _CORES_PER_BUILD, (self._device.memory_bytes or 0) // each))

    def _keep(self, setting: Setting, trial: Trial) -> None:
        if trial.build_seconds:
            trial = trial._replace(build_seconds=self._note_build(setting, trial.build_seconds))
        super()._keep(setting, trial)

    def _note_build(self, setting: Setting, seconds: float) -> float:
        """Gives its longest time, as what was built ahead or for another variant takes only a fraction."""
        build = self._runners.model(setting.library).build_of(setting)
        self._built_in[build] = max(seconds, self._built_in.get(build, 0))
        return self._built_in[build]
