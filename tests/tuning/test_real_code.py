"""`tune` takes code as people write it."""

import copy
import dataclasses
import importlib
import shutil
import sys

import numpy as np
import pytest
import scipy.sparse

import precadvisor
from tests.optional import require_module
from tests.tuning.cases import error_of, finding, lowered, normal, pasted, problems, quietly

pytestmark = pytest.mark.usefixtures("in_process")


def _relax(u, source, sweeps):
    for _ in range(sweeps):
        u[1:-1] += 0.2 * (u[2:] + u[:-2] - 2 * u[1:-1]) + source[1:-1]
    return u


def test_an_argument_that_is_updated_in_place_is_a_result():
    samples = [(x, x[::-1].copy(), 5) for x in normal()]
    advice = lowered(_relax, samples)
    assert np.array_equal(samples[0][0], normal()[0])
    assert (advice.best.overrides, "u32 = u.astype(np.float32)" in advice.snippet) == ({}, True)
    for function in (advice.function(), pasted(advice, "_relax")):
        ours, theirs = normal()[0], normal()[0]
        for _ in range(6):  # Some of these calls are compared, and some are not.
            assert function(ours, *samples[0][1:]) is ours
            _relax(theirs, *samples[0][1:])
        assert 0 < error_of(ours, theirs) < 1e-6
        assert np.array_equal(ours[0], theirs[0])  # What it does not touch is not rounded.


def test_a_miss_updates_the_argument_once_and_an_alias_runs_the_original():
    def centre(x, y):
        x -= y.mean()
        x *= y

    tuned = lowered(centre, [(x, x + 1) for x in normal()]).function()
    for make in (lambda x: (x + 1e7, x + 1e7), lambda x: (x, x)):
        ours, theirs = make(normal()[0]), make(normal()[0])
        quietly(tuned, *ours)
        centre(*theirs)
        assert np.array_equal(ours, theirs)


def test_a_write_that_changes_no_sample_is_still_made():
    def clean(x):
        x[x > 9] = 0
        return np.sin(x) + np.cos(x)

    advice = lowered(clean, normal())
    for function in (advice.function(), pasted(advice, "clean")):
        function(x := normal()[0])
        x[1, 2] = 10
        function(x)
        assert x[1, 2] == 0


class Rod:
    def __init__(self):
        self.u, self.rate, self.time, self.peaks = normal()[0], 0.2, 0.0, []

    def curvature(self, u):
        return np.roll(u, 1) + np.roll(u, -1) - 2 * u

    def step(self, count=3):
        for _ in range(count):
            self.u += self.rate * self.curvature(self.u)
        self.time += count
        self.squares = self.u**2
        self.peaks.append(self.u.max())


def test_a_method_is_traced_and_changes_the_callers_own_object():
    ours, theirs = Rod(), Rod()
    advice, array = lowered(ours.step, None), ours.u
    assert (ours.time, ours.peaks, advice.best.overrides) == (0, [], {})
    assert Rod.curvature.__code__.co_firstlineno + 1 in [step.line for step in advice.steps]
    tuned = advice.function()
    for rate in [0.2] * 5 + [0.05]:
        ours.rate = theirs.rate = rate
        tuned()
        theirs.step()
    assert (ours.u is array, ours.time) == (True, theirs.time)
    assert all(0 < error_of(getattr(ours, n), getattr(theirs, n)) < 1e-5 for n in ("u", "squares", "peaks"))


def test_out_and_a_buffer_are_lowered():
    def wave(x, out=None):
        scratch = np.empty_like(x)
        np.cos(x, out=scratch)
        return np.multiply(scratch, x, out=out)

    [x, *_], out = normal(), np.zeros((40, 500))
    for samples in (normal(), [{"x": x, "out": out.copy()} for x in normal()]):
        advice = lowered(wave, samples)
        for function in (advice.function(), pasted(advice, "wave")):
            assert (function(x, out=out) is out, error_of(out, wave(x)) < 1e-6) == (True, True)
            assert error_of(function(x), wave(x)) < 1e-6
        assert advice.steps[1].precision == "fp32"


def test_a_generator_is_advanced_once_for_each_call():
    def noisy(x, random):
        return np.tanh(x + random.normal(size=x.shape))

    tuned = lowered(noisy, [(x, np.random.default_rng(1)) for x in normal()]).function()
    ours, theirs = np.random.default_rng(2), np.random.default_rng(2)
    assert all(0 < error_of(tuned(x, ours), noisy(x, theirs)) < 1e-6 for x in normal() * 2)


def test_scalars_and_no_arguments():
    def table(top=3.0):
        return np.sin(np.linspace(0.1, top, 1000))

    assert 0 < error_of(lowered(table, None).function()(), table()) < 1e-6
    assert 0 < error_of(lowered(table, [1.0, 2.0]).function()(2.5), table(2.5)) < 1e-6
    advice = precadvisor.tune(lambda x: x * x + 1, [1.5, 2.5])
    assert (advice.best, "Python's own numbers" in finding(advice, "no-arrays").message) == (
        advice.baseline,
        True,
    )


@dataclasses.dataclass(frozen=True)
class Pair:
    first: np.ndarray
    second: np.ndarray


def test_a_dataclass_goes_in_and_comes_out():
    def turn(pair):
        return Pair(np.sin(pair.second), np.cos(pair.first))

    samples = [Pair(x, x + 1) for x in normal()]
    ours, theirs = lowered(turn, samples).function()(samples[0]), turn(samples[0])
    assert all(
        0 < error_of(a, b) < 1e-6 for a, b in zip(*map(dataclasses.astuple, (ours, theirs)), strict=True)
    )


def test_helpers_in_other_modules_are_entered_and_saved(tmp_path, monkeypatch):
    (code := tmp_path / "code").mkdir()
    (code / "own_tools.py").write_text(
        "import numpy as np\nSCALE = 3.0\n"
        "def timed(function):\n    def wrapper(x):\n        return function(x)\n    return wrapper\n"
        "@timed\ndef centre(x):\n    centred = x - x.mean()\n    return np.tanh(centred / SCALE)\n"
    )
    (code / "own_main.py").write_text(
        "import own_tools\nSCALE = 2.0\n"
        "def score(x):\n    return own_tools.centre(x) * SCALE + own_tools.SCALE\n"
    )
    monkeypatch.syspath_prepend(code)
    score, [x, *_] = importlib.import_module("own_main").score, normal(1e7)
    advice = lowered(score, normal(1e7))
    assert problems(advice) == {"centred": "cancellation"}
    advice.save(tmp_path / "fast")
    shutil.rmtree(code)
    del sys.modules["own_main"], sys.modules["own_tools"]
    assert 0 < error_of(precadvisor.load(tmp_path / "fast")(x), score(x)) < 1e-6


def test_a_helper_that_is_not_entered_is_named():
    def made(x):
        return Rod().curvature(x)

    assert "`curvature`" in finding(lowered(made, normal()), "not-entered").message


def test_a_large_sparse_matrix_is_never_made_dense():
    def normalised(matrix):
        return matrix @ matrix.T * 0.5

    matrix = scipy.sparse.diags_array([normal(3, 300_000)[0], np.ones(299_999)], offsets=[0, 1]).tocsr()
    ours, theirs = lowered(normalised, [matrix]).function()(matrix), normalised(matrix)
    assert (type(ours), ours.dtype, 0 < abs(ours - theirs).max() < 1e-4) == (type(theirs), float, True)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_data_frame_keeps_its_labels_and_dtypes(in_place):
    pandas = require_module("pandas") or importlib.import_module("pandas")

    def scored(table):
        table = table if in_place else table.copy()
        table["score"] = np.tanh(table["a"]) * table["b"]
        return table

    samples = [pandas.DataFrame({"a": x[0], "b": x[1], "n": 3, "name": "x"}) for x in normal()]
    tuned, given = lowered(scored, samples).function(), samples[0].copy()
    ours, theirs = tuned(given), scored(samples[0].copy())
    pandas.testing.assert_frame_equal(ours, theirs, rtol=1e-5)
    assert ("score" in samples[0], ours is given, ours.equals(theirs)) == (False, in_place, False)


def test_xarray_keeps_its_coordinates():
    xarray = require_module("xarray") or importlib.import_module("xarray")

    def anomaly(data):
        gap = data["t"] - data["t"].mean("time")
        return data.assign(index=np.tanh(gap) * data["w"])

    coords = {"time": 1.7e9 + np.arange(40.0)}
    samples = [xarray.Dataset({"t": (("time", "x"), x), "w": ("x", x[0] - 1e7)}, coords) for x in normal(1e7)]
    advice = lowered(anomaly, samples)
    ours, theirs = advice.function()(samples[0]), anomaly(samples[0])
    assert (problems(advice), ours.time.equals(theirs.time)) == ({"gap": "cancellation"}, True)
    assert 0 < error_of(ours["index"].values, theirs["index"].values) < 1e-6


@pytest.fixture
def jax():
    require_module("jax")
    module = importlib.import_module("jax")
    yield module
    module.config.update("jax_enable_x64", False)


def _numpy_noise(x, random):
    return np.tanh(x) + random.standard_normal(x.shape, dtype=x.dtype)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax", "jax under grad"])
def test_fp32_draws_are_not_held_against_those_of_fp64(library, jax):
    require_module("torch")
    import torch

    def seeded(x):
        torch.manual_seed(0)
        return x.tanh() + torch.randn_like(x)

    def keyed(x):
        return jax.numpy.tanh(x) + jax.random.normal(jax.random.key(0), x.shape)

    gradient = jax.grad(lambda x: (keyed(x) ** 2).sum())

    def hidden(x):
        return gradient(x) * 2

    function, arguments = {
        "numpy": (_numpy_noise, lambda x: (x, np.random.default_rng(0))),
        "torch": (seeded, lambda x: (torch.from_numpy(x),)),
        "jax": (keyed, lambda x: (jax.numpy.asarray(x),)),
        "jax under grad": (hidden, lambda x: (jax.numpy.asarray(x),)),
    }[library]
    samples = normal(dtype=np.float32)
    advice = precadvisor.tune(function, list(map(arguments, samples)))
    assert (advice.baseline.status, advice.baseline.error) == ("ok", 0)
    found, wanted = (np.asarray(run(*arguments(samples[0]))) for run in (advice.function(), function))
    assert error_of(found, wanted) < 0.01


def test_a_masked_result_does_not_make_fp64s_draws_the_reference():
    def masked(x, random):
        return np.where(x > 0, _numpy_noise(x, random), -np.inf)

    advice = precadvisor.tune(masked, [(x, np.random.default_rng(0)) for x in normal(dtype=np.float32)])
    assert (advice.baseline.status, advice.baseline.error) == ("ok", 0)


def test_a_jitted_function_that_updates_a_donated_array(jax):
    jax.config.update("jax_enable_x64", True)

    def smooth(u, rounds):
        for _ in range(rounds):
            u = u.at[1:-1].add(0.2 * (u[2:] + u[:-2] - 2 * u[1:-1]))
        return u

    jitted = jax.jit(smooth, static_argnums=1, donate_argnums=0)
    advice = lowered(jitted, [(jax.numpy.asarray(x), 2) for x in normal()])
    assert (advice.library, advice.best.overrides, "@jax.jit" in advice.snippet) == ("jax", {}, True)
    tuned, x = advice.function(), jax.numpy.asarray(normal()[0])
    assert 0 < error_of(tuned(x.copy(), 2), smooth(x, 2)) < 1e-6
    assert jax.grad(lambda u: tuned(u, 2).sum())(x).shape == x.shape


def test_jax_without_x64_is_widened_where_it_must_be(jax):
    @jax.jit
    def variance(x):
        return (x * x).mean(axis=0) - x.mean(axis=0) ** 2

    samples = [jax.numpy.asarray(x) for x in normal(1e3, dtype=np.float32)]
    advice = precadvisor.tune(variance, samples, tolerance=1e-3)
    assert advice.baseline.status == "inaccurate"
    truth = jax.numpy.asarray(np.asarray(samples[0], float).var(axis=0))
    assert error_of(advice.function()(samples[0]), truth) < 1e-3


def test_a_numba_function_is_one_step_with_advice():
    numba = require_module("numba") or importlib.import_module("numba")

    @numba.njit
    def halved(x):
        return x * 0.5

    assert "np.float32(0.5)" in finding(precadvisor.tune(halved, normal()), "one-step").fix


def test_an_fp32_original_that_raises_is_diagnosed_and_fixed():
    def factor(x):
        gram = x.T @ x
        return np.linalg.cholesky(gram)

    samples = [(x[:, :1] + 1e-4 * x[:, 1:20]).astype(np.float32) for x in normal(size=(300, 20))]
    advice = precadvisor.tune(factor, samples)
    assert "The original raises LinAlgError" in advice.headline
    assert (problems(advice)["return"], advice.findings[0].rule) == ("failed", "step-failed")
    assert error_of(advice.function()(samples[0]), factor(samples[0].astype(float)).astype(np.float32)) < 1e-3


def test_an_fp16_original_that_gives_nan_has_its_epsilon_named():
    def unit(x):
        squares = (x * x).sum(axis=1, keepdims=True)
        guarded = squares + 1e-12
        return x / np.sqrt(guarded)

    samples = [x * (np.arange(40) > 0)[:, None].astype(np.float16) for x in normal(dtype=np.float16)]
    advice = precadvisor.tune(unit, samples)
    assert "epsilon of 1e-12 becomes 0" in advice.findings[0].message
    assert np.isfinite(advice.function()(samples[0])).all()


def test_a_torch_tensor_is_updated_in_place():
    torch = require_module("torch") or importlib.import_module("torch")
    samples = [(torch.from_numpy(x), torch.from_numpy(x + 1), 3) for x in normal()]
    ours, theirs = copy.deepcopy(samples[0]), copy.deepcopy(samples[0])
    lowered(_relax, samples).function()(*ours)
    assert 0 < error_of(ours[0].numpy(), _relax(*theirs).numpy()) < 1e-6


def test_a_function_whose_sample_is_a_fixed_point_is_accepted():
    def settle(u):
        u[1:-1] = (u[2:] + u[:-2]) / 2

    tuned, ours, theirs = lowered(settle, [np.arange(99.0)]).function(), normal()[0], normal()[0]
    tuned(ours)
    settle(theirs)
    assert 0 < error_of(ours, theirs) < 1e-6


def test_an_item_of_a_dict_that_is_replaced_is_a_result():
    def advance(state, dt):
        state["x"] = state["x"] + dt * np.sin(state["v"])
        state["v"] *= 0.9

    advice = lowered(advance, [({"x": x, "v": x + 1}, 0.1) for x in normal()])
    for function in (advice.function(), pasted(advice, "advance")):
        ours, theirs = (dict(zip("xv", normal(), strict=False)) for _ in range(2))
        for _ in range(4):
            function(ours, 0.1)
            advance(theirs, 0.1)
        assert all(0 < error_of(ours[key], theirs[key]) < 1e-6 for key in "xv")


def test_a_function_on_one_line_is_lowered():
    def short(x): return np.sin(x) * x  # fmt: skip

    assert 0 < error_of(lowered(short, normal()).function()(normal()[0]), short(normal()[0])) < 1e-6
