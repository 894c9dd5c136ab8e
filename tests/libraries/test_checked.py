"""The checked wrapper compares when it has to, and hands back the accurate result on a miss."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from precadvisor.runners.checked import Checked, Guard, worst_error
from tests.optional import require_module

NOISE = np.random.default_rng(0).standard_normal(4096)


def differences(x, times=1):
    return np.diff(x) * times


def in_fp16(x, times=1):
    with np.errstate(all="ignore"):
        return differences(x.astype("float16"), times).astype(x.dtype)


class Counted:
    def __init__(self, fast=in_fp16, **keywords):
        self.calls, self.accurate_calls = 0, []
        self.checked = Checked(fast, self.accurate, 1e-2, name="the test", **keywords)

    def accurate(self, *args, **kwargs):
        self.accurate_calls.append(self.calls)
        return differences(*args, **kwargs)

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return self.checked(*args, **kwargs)


def test_steady_calls_are_checked_at_doubling_intervals_up_to_a_limit():
    run = Counted()
    assert all(np.array_equal(run(NOISE), in_fp16(NOISE)) for _ in range(4100))
    assert run.accurate_calls == [*(2**n for n in range(12)), 3072, 4096]


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((NOISE + 1000,), {}),
        ((NOISE * 1e-9,), {}),
        ((NOISE * 1e9,), {}),
        ((NOISE / 1000 + 2.5,), {}),  # As large as before, but nearly constant.
        ((NOISE, 1e6), {}),
        ((NOISE,), {"times": 1e-9}),
        ((np.where(np.arange(4096) == 5, 1e6, NOISE),), {}),  # One value, which the sample misses.
    ],
)
def test_a_call_outside_what_has_passed_is_right_at_once_and_warns_once(args, kwargs):
    run = Counted()
    for _ in range(4):
        run(NOISE)
    with pytest.warns(RuntimeWarning, match="the test .* accurate version") as caught:
        results = [run(*args, **kwargs) for _ in range(3)]
    assert all(np.array_equal(result, differences(*args, **kwargs)) for result in results)
    assert [each.filename for each in caught] == [__file__]


def test_calls_unlike_the_miss_stay_fast():
    run = Counted()
    with pytest.warns(RuntimeWarning):
        run(NOISE + 1000)
    assert np.array_equal(run(NOISE), in_fp16(NOISE))


def test_a_miss_that_magnitudes_do_not_show_is_found_by_the_next_regular_check():
    smooth, run = np.sin(np.arange(4096) / 300) * 2.7, Counted(guard=Guard.NONE)
    for _ in range(4):
        run(NOISE)
    with pytest.warns(RuntimeWarning):
        right = [np.array_equal(run(smooth), differences(smooth)) for _ in range(8)]
    assert right == [False] * 3 + [True] * 5


def test_the_call_for_one_signature_keeps_the_regular_checks():
    run = Counted(guard=Guard.NONE)
    run.checked = run.checked.for_one_signature()
    for _ in range(20):
        run(NOISE)
    assert run.accurate_calls == [1, 2, 4, 8, 16]
    with pytest.warns(RuntimeWarning):
        right = [np.array_equal(run(NOISE + 1000), differences(NOISE + 1000)) for _ in range(14)]
    assert right == [False] * 11 + [True] * 3


def test_a_change_of_state_is_checked():
    state = [0]
    run = Counted(state=lambda: state[0])
    for state[0] in (0, 0, 1):
        run(NOISE)
    assert run.accurate_calls == [1, 2, 3]


def test_a_fast_version_that_raises_is_a_miss_and_a_wrong_call_still_raises():
    run = Counted(lambda x: 1 / 0)
    with pytest.raises(ValueError, match="one dimensional"):
        run(np.array(1.0))
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError|division"):
        assert np.array_equal(run(NOISE), differences(NOISE))


def test_threads_never_get_a_wrong_result():
    run, inputs = Counted(), [NOISE, NOISE + 1000, NOISE * 1e9] * 50
    with warnings.catch_warnings(), ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("ignore")
        results = list(pool.map(run, inputs))
    assert max(worst_error(y, differences(x)) for x, y in zip(inputs, results, strict=True)) < 1e-2


@pytest.mark.parametrize("module", ["numpy", "torch"])
@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_the_error_is_the_worst_array_at_any_scale(module, scale):
    require_module(module)
    xp = __import__(module)
    x, masked = xp.asarray(NOISE * scale * (1 + 1j)), xp.asarray([scale, -np.inf], dtype=xp.float64)
    assert worst_error({"a": [x * 1.5, masked]}, {"a": [x, masked]}) == pytest.approx(0.5)
    assert worst_error(masked, xp.asarray([scale, scale], dtype=xp.float64)) == np.inf
    assert worst_error(x[1:], x) == np.inf
