"""The timing policy: how long each rival is sampled for, and what happens when one of them raises."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from precadvisor.backends.sampler import BURST_SECONDS, TimedCall, sample
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Trial, failed_trial

LOSER_RATIO = 3  # This much slower than the fastest accurate rival, an exact time decides nothing.
_BEHIND_RATIO = 1.5
SLOW_CALL_SECONDS = 0.05
_LEAST_SAMPLES = 5
_NOISY_EFFORT = 5  # Times the usual budget.
_UNRELIABLE_SPREAD = 0.5

Burst = Callable[[int], float]  # Makes that many calls back to back, and returns the seconds that they took.


class Sampling(NamedTuple):
    """How one kind of workload is sampled."""

    seconds: Mapping[str, float]  # For each rival, by effort.
    burst_seconds: float
    slow_call_samples: int
    hurries_laggards: bool  # Whether a rival that is far behind gets only the quick effort.


OPERATION_SAMPLING = Sampling({"quick": 0.06, "thorough": 0.5}, BURST_SECONDS, 3, hurries_laggards=False)
# A burst has several calls, so that launching overlaps the GPU's work as it does for a caller.
PROGRAM_SAMPLING = Sampling({"quick": 0.2, "thorough": 1.0}, 0.02, 5, hurries_laggards=True)


class Rival(NamedTuple):
    """A setting that has been started and checked, and is ready to be timed."""

    setting: Setting
    trial: Trial  # With the time of one rough call.
    burst: Burst
    growth: float = 1  # The whole workload over the part that runs.
    copy_burst: Burst | None = None


class _RivalError(Exception):
    """The rival at `index` raised while it was timed."""

    def __init__(self, index: int, error: Exception) -> None:
        self.index, self.error = index, error


def noise(setting: Setting, spread: float | None) -> str | None:
    """Say how much a setting's times varied, if that makes them unreliable."""
    return f"the times of {setting} varied by {spread:.0%}" if (spread or 0) > _UNRELIABLE_SPREAD else None


class Timer(NamedTuple):
    """Times rivals in turn, within a deadline."""

    sampling: Sampling
    effort: str
    fastest: float  # The seconds of the fastest setting that is accurate. Only that may cut others short.
    deadline: float  # By `time.monotonic`.
    synchronize: Callable[[], None]
    disturbance: Callable[[], str | None]  # Says whether the device was busy or throttled.

    def time_rivals(self, rivals: Sequence[Rival]) -> Iterator[tuple[int, Trial]]:
        """Time the settings in turns, and yield each one's index and trial. One that raises fails alone."""
        running = dict(enumerate(rivals))
        while running:
            try:
                trials = self._sample(running)
            except _RivalError as failure:
                del running[failure.index]
                yield failure.index, failed_trial(failure.error)
                self.synchronize()  # This raises if the failure broke the device for the others too.
            else:
                yield from trials.items()
                return

    def is_loser(self, seconds: float) -> bool:
        """Return whether a time is so much slower than the best that it need only be measured roughly."""
        return self.effort != "thorough" and seconds > LOSER_RATIO * self.fastest

    def _sample(self, rivals: Mapping[int, Rival]) -> dict[int, Trial]:
        """Time the settings with their calls interleaved, and return each one's result by its index.

        If one raises, raise `_RivalError` with its index.
        """
        share = max(self.deadline - time.monotonic(), 0) / len(rivals)
        calls = [
            self._timed_call(_blaming(index, burst), rival, share)
            for index, rival in rivals.items()
            for burst in (rival.burst, rival.copy_burst)
            if burst
        ]
        timings = iter(sample(calls, self.sampling.burst_seconds))
        disturbance, trials = self.disturbance(), {}
        for index, rival in rivals.items():
            timing = next(timings)
            copy_seconds = next(timings).seconds * rival.growth if rival.copy_burst else None
            trials[index] = rival.trial._replace(
                seconds=timing.seconds * rival.growth + (copy_seconds or 0),
                spread=timing.spread,
                copy_seconds=copy_seconds,
                disturbance=disturbance or noise(rival.setting, timing.spread),
            )
        return trials

    def _timed_call(self, burst: Burst, rival: Rival, share: float) -> TimedCall:
        """Pair a timing function with its budget of seconds and samples, out of `share` seconds a setting."""
        lags = self.sampling.hurries_laggards and (rival.trial.seconds or 0) > _BEHIND_RATIO * self.fastest
        budget = min(self.sampling.seconds["quick" if lags else self.effort], share / 2)
        noisy_budget = min(_NOISY_EFFORT * budget, share / 2)
        return TimedCall(burst, budget, self._least_samples(rival, share), noisy_budget)

    def _least_samples(self, rival: Rival, share: float) -> int:
        """Return the fewest timings to take of a setting, whatever its budget. Slow calls get fewer."""
        seconds, samples = rival.trial.seconds or 0, self.sampling.slow_call_samples
        call_seconds = seconds / rival.growth
        if call_seconds <= SLOW_CALL_SECONDS:
            return _LEAST_SAMPLES
        return 1 if self.is_loser(seconds) or (samples + 1) * call_seconds > share else samples


def _blaming(index: int, burst: Burst) -> Burst:
    """Wrap a timing function so that its exceptions become `_RivalError`, with the setting's index."""

    def wrapped(repeats: int) -> float:
        try:
            return burst(repeats)
        except Exception as error:
            raise _RivalError(index, error) from error

    return wrapped
