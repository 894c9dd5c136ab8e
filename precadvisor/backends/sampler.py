"""Times several calls in turn, so that drift in clocks or load affects them all alike."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

# Long enough that the wait at the end of a burst, and the clock's own cost, are under 1%.
BURST_SECONDS = 2e-3
# Calls shorter than this notice that another call has emptied the caches.
_CACHE_SENSITIVE_SECONDS = 0.02
_ENOUGH_SAMPLES = 7
_STEADY_SPREAD = 0.02
_NOISY_SPREAD = 0.25
_QUIET_MARGIN, _ENOUGH_QUIET_SAMPLES = 1.25, 5


class Timing(NamedTuple):
    """The time of one call, and how much its samples varied."""

    seconds: float  # The median; in a noisy series, of the samples that nothing held up.
    spread: float | None  # The interquartile range over the median.


class TimedCall(NamedTuple):
    """A call to be timed, and how long the sampler may spend on it."""

    burst: Callable[[int], float]  # Makes that many calls back to back, and returns the seconds they took.
    budget_seconds: float
    least_samples: int = 3
    noisy_budget_seconds: float = 0  # What it may spend while its samples disagree.


def summarise(samples: Sequence[float]) -> Timing:
    """Return the median of the timing samples, and their interquartile range relative to the median.

    If they are noisy but enough are close to the fastest, the time returned is the median of only those.
    """
    median = statistics.median(samples)
    if len(samples) < 2 or median <= 0:
        return Timing(median, None)
    low, _, high = statistics.quantiles(samples, method="inclusive")
    spread, quiet = (high - low) / median, _quiet(samples)
    by_quiet = _is_noisy(samples, spread) and len(quiet) >= _ENOUGH_QUIET_SAMPLES
    return Timing(statistics.median(quiet) if by_quiet else median, spread)


def _quiet(samples: Sequence[float]) -> list[float]:
    """Return the timing samples within 25% of the fastest, which other work is taken not to have slowed."""
    limit = _QUIET_MARGIN * min(samples)  # Other work only ever adds time.
    return [seconds for seconds in samples if seconds <= limit]


def _is_noisy(samples: Sequence[float], spread: float) -> bool:
    """Return whether the samples vary widely, or most are much slower than the fastest.

    Samples that each lost one time slice agree with each other, so the spread alone would miss them.
    """
    return spread > _NOISY_SPREAD or len(_quiet(samples)) < len(samples) / 2


def wall_clock_burst(call: Callable[[], object], synchronize: Callable[[], None]) -> Callable[[int], float]:
    """Return a function that times a number of calls by the host's clock, with their launch overhead."""

    def burst(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize()
        return time.perf_counter() - start

    return burst


class _Series:
    """The samples of one call, and the number of repeats that fills a burst."""

    def __init__(self, subject: TimedCall, burst_seconds: float) -> None:
        self.subject, self._burst_seconds, self.repeats = subject, burst_seconds, 1
        self.spent = subject.burst(1)
        self._fill_burst(self.spent)
        # A long call is too costly to throw away, and too long to need warming.
        self.samples = [] if self.call_seconds < _CACHE_SENSITIVE_SECONDS else [self.call_seconds]

    def _fill_burst(self, took: float) -> None:
        """Raise `repeats` until that many back-to-back calls take nearly the target time of one sample.

        `took` is the seconds that the current number of repeats took. This also updates `call_seconds`.
        """
        while took < self._burst_seconds * 0.7:
            self.repeats = math.ceil(self.repeats * min(self._burst_seconds / max(took, 1e-9), 30))
            took = self.subject.burst(self.repeats)
            self.spent += took
        self.call_seconds = took / self.repeats

    def finished(self) -> bool:
        """Return whether to stop timing this call: its samples agree, or its time budget is used up."""
        if len(self.samples) < self.subject.least_samples:
            return False
        spread, budget = summarise(self.samples).spread or 0, self.subject.budget_seconds
        if noisy := _is_noisy(self.samples, spread):
            budget = max(budget, self.subject.noisy_budget_seconds)
        steady = len(self.samples) >= _ENOUGH_SAMPLES and spread < _STEADY_SPREAD and not noisy
        return steady or self.spent + self.call_seconds * self.repeats > budget

    def add_sample(self) -> None:
        """Time one more batch of back-to-back calls, and add the seconds per call to `samples`.

        A short call is first run once to warm the caches. If the batch proves far too short, it is lengthened
        and the earlier samples are dropped.
        """
        if self.call_seconds < _CACHE_SENSITIVE_SECONDS:
            self.spent += self.subject.burst(1)
        took = self.subject.burst(self.repeats)
        self.spent += took
        if took < self._burst_seconds / 4:  # Something held up the burst that set the number of repeats.
            self._fill_burst(took)
            self.samples = [self.call_seconds]
        else:
            self.samples.append(took / self.repeats)


def sample(subjects: Sequence[TimedCall], burst_seconds: float = BURST_SECONDS) -> list[Timing]:
    """Benchmark several calls with their samples interleaved, and return the seconds per call of each.

    A sample repeats one call for about `burst_seconds`. A call is sampled until its times are steady or it
    has spent its time budget.
    """
    everyone, chance = [_Series(subject, burst_seconds) for subject in subjects], random.Random(0)
    while running := [series for series in everyone if not series.finished()]:
        chance.shuffle(running)  # Else a time slice as long as a round would always end in the same call.
        for series in running:
            series.add_sample()
    return [summarise(series.samples) for series in everyone]
