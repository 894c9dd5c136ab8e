import math

import pytest

from precadvisor.core.setting import Setting
from precadvisor.core.trial import Trial
from precadvisor.trials.timing import PROGRAM_SAMPLING, Rival, Timer


def rival(seconds, log):
    def burst(repeats):
        log.append(seconds)
        if seconds is None:
            raise RuntimeError("it broke")
        return repeats * seconds

    return Rival(Setting("numpy", "fp32"), Trial(seconds=seconds), burst)


def timer(fastest=math.inf, synchronize=lambda: None):
    return Timer(PROGRAM_SAMPLING, "quick", fastest, math.inf, synchronize, lambda: None)


def test_a_rival_that_raises_fails_alone():
    trials = dict(timer().time_rivals([rival(seconds, []) for seconds in (1, None, 2)]))
    assert [trials[index].seconds for index in range(3)] == [1, None, 2]
    assert [bool(trials[index].failure) for index in range(3)] == [False, True, False]


def test_a_failure_that_breaks_the_device_is_blamed_only_on_its_cause():
    def lost():
        raise OSError("the device is lost")

    results = timer(synchronize=lost).time_rivals([rival(1, []), rival(None, [])])
    assert next(results)[0] == 1
    with pytest.raises(OSError, match="lost"):
        next(results)


def test_a_slow_rival_that_is_far_behind_gets_one_sample():
    log = []
    list(timer(fastest=1).time_rivals([rival(1, log), rival(4, log)]))
    assert (log.count(1), log.count(4)) == (5, 1)
