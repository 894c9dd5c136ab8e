"""A tuned function stays right on calls that are unlike its samples."""

import gc
import inspect
import sys
import weakref

import numpy as np
import pytest
import scipy.signal

import precadvisor
from tests.tuning.cases import error_of, finding, lowered, normal, pasted, problems, quietly

pytestmark = pytest.mark.usefixtures("in_process")
GAIN = 2.0
TABLE = np.linspace(1, 2, 500)
FELL_BACK = {"expected_warning": RuntimeWarning, "match": "accurate version"}


def _spread(x, weights=None, *, power=2):
    """The docstring."""
    centred = x - x.mean()
    if weights is not None:
        centred = centred * weights
    return np.abs(centred) ** power


def test_an_offset_makes_it_fall_back_and_only_for_such_calls():
    tuned, [x, y, _] = lowered(_spread, normal()).function(), normal()
    assert 0 < error_of(tuned(x), _spread(x)) < 1e-6
    with pytest.warns(**FELL_BACK):
        assert error_of(tuned(x + 1e7), _spread(x + 1e7)) == 0
    assert error_of(tuned(y + 1e7), _spread(y + 1e7)) == 0
    assert 0 < error_of(tuned(y), _spread(y)) < 1e-6


@pytest.mark.parametrize("change", [lambda x: x + 1j * x[::-1], np.float32, lambda x: (9 * x).astype(int)])
def test_other_types_get_what_the_original_gives(change):
    tuned, x = lowered(_spread, normal()).function(), change(normal()[0])
    assert error_of(tuned(x), _spread(x)) == 0


def test_it_keeps_the_signature_and_the_optional_arguments():
    advice, [x, weights, _] = lowered(_spread, normal()), normal()
    tuned = advice.function()
    assert (inspect.signature(tuned), tuned.__doc__) == (inspect.signature(_spread), "The docstring.")
    assert error_of(tuned(x, weights, power=1), _spread(x, weights, power=1)) < 1e-6
    weighted = lowered(_spread, [(x, weights)])
    assert error_of(pasted(weighted, "_spread")(x), _spread(x)) < 1e-6


def test_a_librarys_function_keeps_its_other_arguments():
    advice, [x, *_] = lowered(scipy.signal.welch, normal()), normal()
    theirs = scipy.signal.welch(x, 8.0, nperseg=64)
    for function in (advice.function(), pasted(advice, "welch")):
        ours = function(x, 8.0, nperseg=64)
        assert 0 < max(map(error_of, ours, theirs)) < 1e-5


def test_a_later_start_and_a_longer_loop_are_checked():
    def chirp(x, start, rounds):
        phase = (start + np.arange(x.shape[1])) * 0.37
        total = x * 1.0
        for _ in range(rounds):
            total = 3.9 * np.sin(total)
        return total * np.cos(phase)

    x = normal()[0]
    tuned = lowered(chirp, [(x, 0, 1), (x, 500, 1)], 1e-3).function()
    for start, rounds in [*((500 * block, 1) for block in range(40)), (10**9, 1), (0, 30), (3 * 10**8, 1)]:
        assert error_of(quietly(tuned, x, start, rounds), chirp(x, start, rounds)) < 1e-3


def test_a_branch_that_only_the_data_chooses_is_checked():
    def either(x):
        if x[0, 1] > 3:
            return (x + 1e8) - 1e8
        return np.tanh(x)

    tuned, x = lowered(either, normal()).function(), normal()[0]
    for _ in range(20):
        tuned(x)
    x[0, 1] = 3.1
    with pytest.warns(**FELL_BACK):
        assert error_of(tuned(x), either(x)) == 0


def test_one_value_that_overflows_is_noticed():
    def soft(x):
        return 1 / np.sqrt(1 + x * x)

    tuned, x = lowered(soft, normal()).function(), normal()[0]
    for _ in range(20):
        tuned(x)
    x[3, 2] = 1e25
    assert quietly(tuned, x)[3, 2] == pytest.approx(1e-25, abs=1e-20)
    x[3, 2] = 1e45
    assert np.isfinite(quietly(tuned, x)).all()


@pytest.mark.parametrize("check", [True, False])
def test_globals_are_read_at_each_call(monkeypatch, check):
    def scaled(x):
        return np.sin(x * TABLE) * GAIN

    monkeypatch.setattr(sys.modules[__name__], "TABLE", TABLE.copy())
    tuned, x = lowered(scaled, normal()).function(check=check), normal()[0]
    for _ in range(20):
        tuned(x)
    TABLE[7] = -4
    assert 0 < error_of(tuned(x), scaled(x)) < 1e-6
    monkeypatch.setattr(sys.modules[__name__], "GAIN", 5.0)
    assert 0 < error_of(tuned(x), scaled(x)) < 1e-6


def test_calls_whose_scalars_keep_changing_are_seldom_compared():
    compared = []

    def count(reference, output):
        compared.append(1)
        return float(np.abs(output - reference).max())

    advice, x = lowered(lambda x, t: np.sin(x) * t, [(x, 1.0) for x in normal()]), normal()[0]
    tuned = advice._handover._replace(error=lambda ours, theirs: count(ours[0], theirs[0]))
    function = tuned.function(advice, None, check=True)
    fast = sum(error_of(function(x, t), np.sin(x) * t) > 0 for t in np.linspace(1, 3, 300).tolist())
    assert (len(compared) < 30, fast > 280) == (True, True)


def test_the_snippet_says_what_it_was_verified_for():
    snippet = lowered(lambda x, gain: x * gain, [(x, 2.5) for x in normal()]).snippet
    assert "# Verified to an error of 0.0001 (relative), only for calls like these:" in snippet
    assert "# - x: float64 (40, 500), up to 4" in snippet
    assert "# - gain = 2.5" in snippet


def test_the_defaults_follow_the_results_type():
    wide, narrow = (precadvisor.tune(np.tanh, normal(dtype=each)) for each in (np.float64, np.float32))
    assert (wide.metric, wide.tolerance, narrow.tolerance) == ("relative", 1e-5, 0.01)


def test_a_noise_floor_and_a_small_column_cannot_hide():
    def power(x):
        return np.abs(np.fft.rfft(x)) ** 2

    def variances(x):
        return (x * x).mean(axis=0) - x.mean(axis=0) ** 2

    tones = [np.cos(np.pi / 4 * np.arange(4096)) + 1e-9 * x for x in normal(size=4096)]
    scales, means = np.r_[1e-3, np.full(19, 100.0)], np.r_[3.0, np.zeros(19)]
    tables = [x * scales + means for x in normal(size=(200, 20))]
    for function, samples in ((power, tones), (variances, tables)):
        assert not problems(lowered(function, samples, 1e-5, metric="l2"))
        assert problems(lowered(function, samples, 1e-5))


@pytest.mark.parametrize("in_place", [False, True])
def test_an_absorbed_update_stays_wide_although_the_sample_passes(in_place):
    def drift(level, steps):
        for _ in range(steps):
            level = level + 1e-7 * np.tanh(70.0 - level)
        return level

    def drift_in_place(level, steps):
        for _ in range(steps):
            level += 1e-7 * np.tanh(70.0 - level)
        return level

    function, [x, *_] = drift_in_place if in_place else drift, normal(50, size=100)
    advice = lowered(function, [(x, 20)])
    assert problems(advice) == {"level": "absorption"}
    assert pasted(advice, function.__name__)(x.copy(), 1000) - x == pytest.approx(1e-4, rel=1e-3)


def test_the_error_counts_the_cast_of_the_result():
    def moved(x, shift):
        far = x.astype(np.float32) + shift.astype(np.float32)
        return far[:, :3]

    advice = precadvisor.tune(
        moved, [(x, np.full(500, 5e6)) for x in normal()], metric="max-abs", tolerance=1e-3
    )
    assert (advice.best, problems(advice)) == (None, {"far": "rounding"})
    assert "No fp32 result can meet the tolerance: `far`" in advice.headline
    assert "wider type" in finding(advice, "step-rounding").fix


def test_a_loop_that_no_longer_ends_in_fp32_is_stopped():
    def root(x, within):
        guess = x + 1
        while np.abs(guess * guess - x).max() > within:
            guess = (guess + x / guess) / 2
        return guess

    x = abs(normal(size=50)[0]) + 1
    tuned = lowered(root, [(x, 1e-2)]).function()
    assert error_of(quietly(tuned, x, 1e-12), root(x, 1e-12)) == 0


def test_a_result_is_freed_as_soon_as_the_caller_drops_it():
    tuned, x = lowered(_spread, normal()).function(), normal()[0]
    gc.disable()
    try:
        assert not any(weakref.ref(tuned(x))() is not None for _ in range(9))
    finally:
        gc.enable()


def test_a_list_with_a_new_offset_is_checked_and_an_iterator_is_read_once():
    def gaps(stamps):
        return np.diff(np.array(list(stamps), dtype=float))

    stamps = np.arange(1, 100) * 1.1
    tuned = lowered(gaps, [(stamps.tolist(),)]).function()
    for _ in range(20):
        tuned(stamps.tolist())
    assert error_of(quietly(tuned, (stamps + 1e9).tolist()), gaps(stamps)) < 1e-4
    assert error_of(tuned(iter(stamps.tolist())), gaps(stamps)) == 0
