import itertools

import pytest

from precadvisor.backends.sampler import TimedCall, sample, summarise


def made_up(times, log=None, name=None):
    """A subject whose bursts take each of these times per call, in a cycle."""
    cycle = itertools.cycle(times)

    def burst(repeats):
        if log is not None:
            log.append((name, repeats))
        return next(cycle) * repeats

    return burst


def test_the_median_ignores_an_outlier_and_the_spread_is_interquartile():
    assert summarise([1, 2, 3, 4, 100]) == (3, pytest.approx(2 / 3))
    assert summarise([5]) == (5, None)


def test_short_calls_are_timed_in_bursts_and_rivals_take_turns():
    log = []
    timings = sample([TimedCall(made_up([1e-5], log, "a"), 1), TimedCall(made_up([1e-4], log, "b"), 1)])
    assert [timing.seconds for timing in timings] == pytest.approx([1e-5, 1e-4])
    names = [name for name, repeats in log if repeats > 1][-6:]
    assert [sorted(names[i : i + 2]) for i in (0, 2, 4)] == [["a", "b"]] * 3
    assert dict(log)["a"] >= 140


def test_a_first_burst_that_was_held_up_does_not_leave_the_others_with_one_call():
    delays = iter([0.005])

    def burst(repeats):
        return next(delays, 3e-5) + repeats * 1e-4  # Each burst pays once for its launch and its wait.

    assert sample([TimedCall(burst, 1)])[0].seconds == pytest.approx(1e-4, rel=0.03)


def test_a_steady_subject_stops_early_and_a_noisy_one_spends_its_budget():
    steady, noisy = [], []
    sample([TimedCall(made_up([0.03], steady), 3), TimedCall(made_up([0.02, 0.03, 0.04], noisy), 3)])
    assert len(steady) == 7
    assert 95 < len(noisy) <= 100


def test_a_long_call_is_made_no_more_often_than_asked():
    log = []
    assert sample([TimedCall(made_up([5], log), 0.1, least_samples=1)]) == [(5, None)]
    assert len(log) == 1


def test_samples_that_a_neighbour_held_up_do_not_move_the_time():
    held_up = [0.03, 0.031, 0.09, 0.15, 0.12, 0.2]
    [timing] = sample([TimedCall(made_up(held_up), 0.1, 5, noisy_budget_seconds=3)])
    assert timing.seconds == pytest.approx(0.0305, abs=6e-4)
    assert timing.spread > 0.5


def test_samples_that_agree_are_not_steady_if_another_was_far_faster():
    mostly_held_up = [0.09, 0.03, 0.09, 0.09, 0.09, 0.09, 0.09]
    [timing] = sample([TimedCall(made_up(mostly_held_up), 0.7, 5, noisy_budget_seconds=3.5)])
    assert timing.seconds == 0.03


@pytest.mark.parametrize("delays", [(0, 0.06), (0.06, 0)])
def test_an_interruption_in_each_round_does_not_fall_on_one_rival(delays):
    delay = itertools.cycle(delays)
    subjects = [TimedCall(lambda _, s=seconds: s + next(delay), 1, 5, 5) for seconds in (0.03, 0.05)]
    assert [timing.seconds for timing in sample(subjects)] == [0.03, 0.05]
