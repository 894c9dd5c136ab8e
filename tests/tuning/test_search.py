import math

from hypothesis import given
from hypothesis import strategies as st

from precadvisor.tuning.search import SearchStopped, fewest_wide
from tests.artifacts.support import seeded


@seeded
@given(st.sets(st.integers(0, 999), max_size=4))
def test_it_finds_just_the_guilty_in_trials_that_grow_with_the_logarithm(guilty):
    trials = []
    assert fewest_wide(range(1000), lambda wide: trials.append(wide) or guilty <= wide) == guilty
    assert len(trials) <= (1 + 2 * len(guilty)) * math.log2(1000) + 2


def test_good_suspects_take_few_trials():
    trials = []
    assert fewest_wide(range(10**5), lambda wide: trials.append(wide) or {0, 1} <= wide) == {0, 1}
    assert len(trials) <= 5


def test_out_of_time_it_gives_the_smallest_that_passed():
    verdicts = iter([False, False, False, True])

    def passes(wide):
        if (verdict := next(verdicts, None)) is None:
            raise SearchStopped
        return verdict

    assert fewest_wide(range(100), passes) == {0, 1, 2, 3}
