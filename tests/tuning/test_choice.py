"""The default choice of `tune`, with a made-up time for each precision."""

import numpy as np
import pytest

import precadvisor
from precadvisor.trials import tuning
from precadvisor.tuning.functions.tunable import TunableFunction

pytestmark = pytest.mark.usefixtures("in_process")


def gaps(x):
    step = x[1:] - x[:-1]
    return np.tanh(step)


def samples(mean):
    return [np.random.default_rng(seed).normal(mean, 1, 2000) for seed in range(3)]


@pytest.fixture
def clock(monkeypatch):
    """Give each version of `gaps` the time in `seconds`, or raise that. `calls` counts its bursts."""

    class Clock:
        def __init__(self):
            self.seconds, self.calls = {}, dict.fromkeys(["fp64", "mixed", "fp32"], 0)

        def burst_for(self, call, synchronize):
            source = sources.get(call.func, "")  # The original on FP32 arguments has none.
            first_cast = source.find("float32")
            kind = "fp64" if first_cast < 0 else "fp32" if first_cast < source.find("step =") else "mixed"

            def burst(repeats):
                self.calls[kind] += 1
                seconds = self.seconds[kind]
                return repeats * (seconds(self.calls[kind]) if callable(seconds) else seconds)

            return burst

    sources, build, clock = {}, TunableFunction.build, Clock()

    def noting_source(tunable, mix):
        runnable = build(tunable, mix)
        sources[runnable.run] = runnable.source
        return runnable

    monkeypatch.setattr(TunableFunction, "build", noting_source)
    monkeypatch.setattr(TunableFunction, "with_fewer_casts", lambda *arguments: [])  # It reads a real clock.
    monkeypatch.setattr(tuning, "wall_clock_burst", clock.burst_for)
    return clock


@pytest.mark.parametrize(
    ("fp32_seconds", "precision"), [(0.5, "fp32"), (0.94, "fp32"), (0.96, "fp64"), (2, "fp64")]
)
def test_the_original_stays_unless_another_setting_is_over_five_percent_faster(
    clock, fp32_seconds, precision
):
    clock.seconds = {"fp64": 1, "fp32": fp32_seconds}
    advice = precadvisor.tune(gaps, samples(0), tolerance=1e-4)
    assert (advice.precision, advice.best is advice.baseline) == (precision, precision == "fp64")
    assert sorted(candidate.speedup for candidate in advice.candidates) == sorted([1, 1 / fp32_seconds])


@pytest.mark.parametrize(("mixed_seconds", "overrides"), [(0.7, {"step": "fp64"}), (1.2, {})])
def test_a_faster_setting_that_is_inaccurate_never_wins(clock, mixed_seconds, overrides):
    clock.seconds = {"fp64": 1, "mixed": mixed_seconds, "fp32": 0.1}
    advice = precadvisor.tune(gaps, samples(1e7), tolerance=1e-4)
    assert (advice.best.overrides, advice.best.seconds) == (overrides, min(mixed_seconds, 1))


def test_no_setting_is_cut_short_against_the_time_of_an_inaccurate_one(clock):
    clock.seconds = {"fp64": 1, "mixed": 0.5, "fp32": 0.06}
    advice = precadvisor.tune(gaps, samples(1e7), tolerance=1e-4)
    assert min(clock.calls["fp64"], clock.calls["mixed"]) >= 5
    assert advice.best.spread == 0
    assert clock.calls["fp32"] == 1  # It is slow, and cannot be picked.


@pytest.mark.parametrize("failing_burst", [1, 3])
def test_a_setting_that_raises_while_it_is_timed_fails_alone(clock, failing_burst):
    def breaks(burst):
        if burst >= failing_burst:
            raise RuntimeError("it broke")
        return 0.01

    clock.seconds = {"fp64": 1, "mixed": 0.5, "fp32": breaks}
    advice = precadvisor.tune(gaps, samples(1e7), tolerance=1e-4)
    assert [(c.status, c.seconds) for c in advice.candidates] == [("ok", 0.5), ("ok", 1), ("failed", None)]
    assert (advice.complete, "it broke" in advice.candidates[-1].findings[0].message) == (True, True)
