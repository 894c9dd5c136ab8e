"""How trials go, whatever the workload: rivals are started and checked one by one, then timed in turn."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

from precadvisor.backends import backend_of
from precadvisor.backends.sampler import TimedCall, sample, wall_clock_burst
from precadvisor.core.precisions import QUANTISED
from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial, Trial, failed_trial
from precadvisor.core.units import describe_exception, format_seconds
from precadvisor.libraries import LIBRARIES
from precadvisor.trials.data import TrialData
from precadvisor.trials.request import TrialRequest
from precadvisor.trials.starter import Starter
from precadvisor.workloads.base import Workload

_LOSER_RATIO = 3  # This much slower than the best so far, a candidate's exact time decides nothing.
_BEHIND_RATIO = 1.5
# The longest call that a loser gets: in seconds for a part, and as a share of the timeout for a whole model.
_LOSER_PART_SECONDS, _LOSER_SHARE = 0.25, 1 / 300
_SLOW_CALL_SECONDS = 0.05
_LEAST_SAMPLES = 5
_NOISY_EFFORT = 5  # Times the usual budget.
_DOUBTFUL_SPREAD = 0.5
_CALLS_PER_TRIAL = 6  # The first, the check and the samples.
_STARTING_SHARE = 0.75  # Of the time, after which those that have started are timed.
# A call expected to take longer starts with a part that takes about this long. On the host, emulation can
# make the guess a hundred times too low.
_HOST_PILOT_SECONDS, _ACCELERATOR_PILOT_SECONDS = 0.005, 0.1


class _Rival(NamedTuple):
    setting: Setting
    trial: Trial  # With the time of one rough call.
    growth: float  # The whole workload over the part that runs.
    burst: Callable[[int], float]
    copy_burst: Callable[[int], float] | None


def _data_for(request: TrialRequest, starter: Starter) -> TrialData:
    if request.question.workload.is_model:
        from precadvisor.trials.model_data import ModelData

        return ModelData(request, starter)
    from precadvisor.trials.operation_data import OperationData

    return OperationData(request, starter)


def noise(setting: Setting, spread: float | None) -> str | None:
    return f"the times of {setting} varied by {spread:.0%}" if (spread or 0) > _DOUBTFUL_SPREAD else None


class Bench:
    def __init__(self, request: TrialRequest) -> None:
        self._request, self._question = request, request.question
        self._end, self._fastest = time.monotonic() + request.seconds, request.rival_seconds
        self._blank = Trial(thorough=self._question.effort == "thorough", timeout=self._question.timeout)
        self._backend, self._starter = backend_of(request.device), Starter(request)
        self._watch = self._backend.open_watch(request.device)
        self._data = _data_for(request, self._starter)
        self._starter.preload()

    def run(self) -> Iterator[tuple[Setting, Trial | None]]:
        """Yields (setting, None) on starting each, so that a crash can be blamed on it."""
        plans, rivals = self._request.plans, list[_Rival]()
        with closing(self._starter.builds):
            for done, plan in enumerate(plans):
                late = self._seconds_left < (1 - _STARTING_SHARE) * self._request.seconds
                if rivals and (late or self._data.footprint(plan.setting) > self._data.memory.free_bytes()):
                    yield from self._finish(rivals)
                yield plan.setting, None
                yield plan.setting, self._admit(plan, self._seconds_left / (len(plans) - done), rivals)
            yield from self._finish(rivals)

    @property
    def _seconds_left(self) -> float:
        return max(self._end - time.monotonic(), 0)

    def _is_loser(self, seconds: float) -> bool:
        return not self._blank.thorough and seconds > _LOSER_RATIO * self._fastest

    def _admit(self, plan: PlannedTrial, share: float, rivals: list[_Rival]) -> Trial:
        try:
            if untried := self._untried(plan):
                return untried
            rivals.append(self._start_sized(plan, share / _CALLS_PER_TRIAL))
        except Exception as error:
            return failed_trial(error)
        trial = rivals[-1].trial
        if trial.meets(self._question.tolerance) and plan.setting.precision not in ("fp64", *QUANTISED):
            self._fastest = min(self._fastest, trial.seconds or 0)
        return trial._replace(provisional=True)

    def _untried(self, plan: PlannedTrial) -> Trial | None:
        part, _ = self._data.largest_part(plan.setting)
        try:
            self._starter.load(plan.setting.library, part)
        except Exception as error:
            return self._blank._replace(untried=f"the worker could not load it ({describe_exception(error)})")
        call_seconds = plan.expected_seconds * part.operations / self._question.workload.operations
        longest = max(self._seconds_left, 1) / 3
        if plan.expected_seconds > _LOSER_RATIO * self._fastest and not self._question.precisions:
            longest = min(longest, _LOSER_SHARE * self._question.timeout)
        if self._data.one_size and call_seconds > longest:
            why = f"a call should take {format_seconds(call_seconds)}, too long to wait for"
            return self._blank._replace(untried=why, part_reason="time")
        return None

    def _start_sized(self, plan: PlannedTrial, longest_call: float) -> _Rival:
        """Starts small, and grows the part as far as its true speed allows."""
        _ = self._data.reference  # Computed first, while the most memory is free.
        whole, (largest, limit) = self._question.workload, self._data.largest_part(plan.setting)

        def lasting(seconds: float, whole_seconds: float) -> Workload:
            parts = [largest] if self._data.one_size else [whole.part(seconds / whole_seconds), largest]
            return min(parts, key=lambda part: part.operations)

        pilot = _ACCELERATOR_PILOT_SECONDS if self._backend.accelerator else _HOST_PILOT_SECONDS
        part = lasting(min(pilot, longest_call), plan.expected_seconds)
        while True:
            rival = self._start(plan.setting, part, limit if part == largest else "time")
            seconds = rival.trial.seconds or 0
            hopeless = self._is_loser(seconds) and not self._question.sample
            larger = lasting(min(longest_call, _LOSER_PART_SECONDS) if hopeless else longest_call, seconds)
            if larger.operations <= part.operations * (1 if larger == largest else 4):
                return rival
            del rival  # Its memory is needed.
            part = larger

    def _start(self, setting: Setting, part: Workload, limit: str) -> _Rival:
        started = self._starter.start(setting, part, self._data.operands(setting, part))
        trial = self._data.judge(self._blank, setting, part, started)
        trial = trial._replace(build_seconds=started.build_seconds, memory_bytes=started.memory_bytes)
        synchronize, copier = self._data.memory.synchronize, self._data.copier(started)
        copy_burst = wall_clock_burst(copier, synchronize) if copier else None
        started = started._replace(output=None)

        def burst(repeats: int) -> float:
            started.run.activate()
            return wall_clock_burst(started.run.call, synchronize)(repeats)

        growth = self._question.workload.operations / part.operations
        trial = trial._replace(seconds=(burst(1) + (copy_burst(1) if copy_burst else 0)) * growth)
        if part == self._question.workload:
            trial = trial._replace(first_call_seconds=started.first_call_seconds)
        else:
            trial = trial._replace(part=part.describe(), part_reason=limit)
        return _Rival(setting, trial, growth, burst, copy_burst)

    def _finish(self, rivals: list[_Rival]) -> Iterator[tuple[Setting, Trial]]:
        yield from self._time(rivals)
        libraries = {rival.setting.library for rival in rivals}
        rivals.clear()
        for name in libraries:
            LIBRARIES[name].release()

    def _time(self, rivals: list[_Rival]) -> Iterator[tuple[Setting, Trial]]:
        share = self._seconds_left / max(len(rivals), 1)
        budgets = [min(self._data.sampling_seconds[self._effort_for(rival)], share / 2) for rival in rivals]
        subjects = [
            TimedCall(
                burst, budget, self._least_samples(rival, share), min(_NOISY_EFFORT * budget, share / 2)
            )
            for rival, budget in zip(rivals, budgets, strict=True)
            for burst in (rival.burst, rival.copy_burst)
            if burst
        ]
        timings = iter(sample(subjects, self._data.burst_seconds))
        disturbance = self._watch.disturbance()
        for rival in rivals:
            timing = next(timings)
            copy_seconds = next(timings).seconds * rival.growth if rival.copy_burst else None
            seconds = timing.seconds * rival.growth + (copy_seconds or 0)
            trial = rival.trial._replace(seconds=seconds, spread=timing.spread, copy_seconds=copy_seconds)
            yield (
                rival.setting,
                trial._replace(disturbance=disturbance or noise(rival.setting, timing.spread)),
            )

    def _effort_for(self, rival: _Rival) -> str:
        """More samples would not bring back a model's setting that is far behind."""
        behind = (rival.trial.seconds or 0) > _BEHIND_RATIO * self._fastest
        return "quick" if behind and self._question.workload.is_model else self._question.effort

    def _least_samples(self, rival: _Rival, share: float) -> int:
        seconds, samples = rival.trial.seconds or 0, self._data.slow_call_samples
        call_seconds = seconds / rival.growth
        if call_seconds <= _SLOW_CALL_SECONDS:
            return _LEAST_SAMPLES
        return 1 if self._is_loser(seconds) or (samples + 1) * call_seconds > share else samples
