"""Runs trials in a worker: starts and checks each setting, then times them all in turn."""

import time
from collections.abc import Iterator
from contextlib import closing

from precadvisor.backends import backend_of
from precadvisor.backends.sampler import wall_clock_burst
from precadvisor.core.precisions import QUANTISED
from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial, Trial, failed_trial
from precadvisor.core.units import describe_exception, format_seconds
from precadvisor.libraries import LIBRARIES
from precadvisor.trials.data import TrialData
from precadvisor.trials.request import TrialRequest
from precadvisor.trials.starter import Starter
from precadvisor.trials.timing import LOSER_RATIO, OPERATION_SAMPLING, PROGRAM_SAMPLING, Rival, Timer
from precadvisor.workloads.base import Workload

# The longest call that a loser gets: in seconds for a part, and as a share of the timeout for a whole model.
_LOSER_PART_SECONDS, _LOSER_SHARE = 0.25, 1 / 300
_CALLS_PER_TRIAL = 6  # The first, the check and the samples.
_STARTING_SHARE = 0.75  # Of the time, after which those that have started are timed.
# A call expected to take longer starts with a part that takes about this long. On the host, emulation can
# make the guess a hundred times too low.
_HOST_PILOT_SECONDS, _ACCELERATOR_PILOT_SECONDS = 0.005, 0.1


def _data_for(request: TrialRequest, starter: Starter) -> TrialData:
    """Return the object that supplies test inputs and judges outputs, for a model or an operation."""
    if request.question.workload.is_model:
        from precadvisor.trials.model_data import ModelData

        return ModelData(request, starter)
    from precadvisor.trials.operation_data import OperationData

    return OperationData(request, starter)


class Bench:
    """Makes the trials of one request, within its time."""

    def __init__(self, request: TrialRequest) -> None:
        """Prepare to benchmark: start the deadline and load monitor, make test data, and preload kernels."""
        self._request, self._question = request, request.question
        self._end, self._fastest = time.monotonic() + request.seconds, request.rival_seconds
        self._blank = Trial(thorough=self._question.effort == "thorough", timeout=self._question.timeout)
        self._backend, self._starter = backend_of(request.device), Starter(request)
        self._watch = self._backend.open_watch(request.device)
        self._data = _data_for(request, self._starter)
        self._starter.preload()

    def run(self) -> Iterator[tuple[Setting, Trial | None]]:
        """Benchmark the requested settings, yielding each with a provisional result, then a final one.

        It yields (setting, None) before starting a setting, so that a crash can be blamed on it.
        """
        plans, rivals = self._request.plans, list[Rival]()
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
        """The time until the request's deadline, or 0 once it has passed."""
        return max(self._end - time.monotonic(), 0)

    @property
    def _timer(self) -> Timer:
        """A `Timer` for this request, which spends little time on settings far behind the fastest so far."""
        sampling = PROGRAM_SAMPLING if self._question.workload.is_model else OPERATION_SAMPLING
        effort, synchronize = self._question.effort, self._data.memory.synchronize
        return Timer(sampling, effort, self._fastest, self._end, synchronize, self._watch.disturbance)

    def _admit(self, plan: PlannedTrial, share: float, rivals: list[Rival]) -> Trial:
        """Run a setting once, append it to `rivals` for full timing later, and return its rough result.

        `share` is the seconds that it may use. If it is skipped or fails, the result says why.
        """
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
        """Return a result that says why the setting is skipped, such as being too slow, or else None."""
        part, _ = self._data.largest_part(plan.setting)
        try:
            self._starter.load(plan.setting.library, part)
        except Exception as error:
            return self._blank._replace(untried=f"the worker could not load it ({describe_exception(error)})")
        call_seconds = plan.expected_seconds * part.operations / self._question.workload.operations
        longest = max(self._seconds_left, 1) / 3
        if plan.expected_seconds > LOSER_RATIO * self._fastest and not self._question.precisions:
            longest = min(longest, _LOSER_SHARE * self._question.timeout)
        if self._data.one_size and call_seconds > longest:
            why = f"a call should take {format_seconds(call_seconds)}, too long to wait for"
            return self._blank._replace(untried=why, part_reason="time")
        return None

    def _start_sized(self, plan: PlannedTrial, longest_call: float) -> Rival:
        """Run a setting on a reduced problem, and enlarge it while a call takes under `longest_call` s."""
        _ = self._data.reference  # Computed first, while the most memory is free.
        whole, (largest, limit) = self._question.workload, self._data.largest_part(plan.setting)

        def lasting(seconds: float, whole_seconds: float) -> Workload:
            """Return the workload, reduced to fit memory and take at most `seconds` of `whole_seconds`."""
            parts = [largest] if self._data.one_size else [whole.part(seconds / whole_seconds), largest]
            return min(parts, key=lambda part: part.operations)

        pilot = _ACCELERATOR_PILOT_SECONDS if self._backend.accelerator else _HOST_PILOT_SECONDS
        part = lasting(min(pilot, longest_call), plan.expected_seconds)
        while True:
            rival = self._start(plan.setting, part, limit if part == largest else "time")
            seconds = rival.trial.seconds or 0
            hopeless = self._timer.is_loser(seconds) and not self._question.sample
            larger = lasting(min(longest_call, _LOSER_PART_SECONDS) if hopeless else longest_call, seconds)
            if larger.operations <= part.operations * (1 if larger == largest else 4):
                return rival
            del rival  # Its memory is needed.
            part = larger

    def _start(self, setting: Setting, part: Workload, limit: str) -> Rival:
        """Run a setting once on `part`, the whole or a reduced problem, for its error and a rough time.

        `limit` is why the problem was reduced, if it was: "memory" or "time".
        """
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
        return Rival(setting, trial, burst, growth, copy_burst)

    def _finish(self, rivals: list[Rival]) -> Iterator[tuple[Setting, Trial]]:
        """Time the started settings against each other, yield their final trials, and free their memory."""
        for index, trial in self._timer.time_rivals(rivals):
            yield rivals[index].setting, trial
        libraries = {rival.setting.library for rival in rivals}
        rivals.clear()
        for name in libraries:
            LIBRARIES[name].release()
