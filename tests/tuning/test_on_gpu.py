import numpy as np
import pytest

import precadvisor

pytestmark = pytest.mark.gpu


def on_gpu(library, values):
    arrays = pytest.importorskip(library)
    return arrays.asarray(values, **({"device": "cuda"} if library == "torch" else {}))


def error_of(ours, theirs):
    assert ours.dtype == theirs.dtype
    return float(abs(ours - theirs).max() / abs(theirs).max())


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_function_is_tuned_where_its_arrays_are(library):
    arrays = pytest.importorskip(library)

    def gaps(x):
        step = x[1:] - x[:-1]
        return arrays.exp(arrays.sin(step))

    *samples, fresh = (
        on_gpu(library, np.random.default_rng(seed).normal(1e7, 1, 2**22)) for seed in range(3)
    )
    advice = precadvisor.tune(gaps, samples, tolerance=1e-5, precisions="fp32")
    assert (advice.device.id, advice.library, advice.best.overrides) == ("cuda:0", library, {"step": "fp64"})
    assert 0 < error_of(advice.function()(fresh), gaps(fresh)) < 1e-5


def grids(library):
    return [on_gpu(library, np.random.default_rng(seed).random((2048, 2048))) for seed in range(3)]


def test_a_cupy_function_updates_its_argument_in_place():
    def diffuse(u, steps):
        for _ in range(steps):
            u[1:-1, 1:-1] += 0.2 * (
                u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
            )

    *samples, ours = grids("cupy")
    advice = precadvisor.tune(diffuse, [(u, 30) for u in samples], precisions="fp32")
    print(advice.headline)
    tuned, theirs = advice.function(), ours.copy()
    for _ in range(5):
        tuned(ours, 30)
        diffuse(theirs, 30)
    assert (advice.device.id, advice.best.overrides) == ("cuda:0", {})
    assert 0 < error_of(ours, theirs) < 1e-5


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip("jax")
    module.config.update("jax_enable_x64", True)
    yield module
    module.config.update("jax_enable_x64", False)


def test_a_jax_function_updates_a_donated_array(jax):
    def diffuse(u):
        def sweep(_, u):
            change = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
            return u.at[1:-1, 1:-1].add(0.2 * change)

        return jax.lax.fori_loop(0, 60, sweep, u)

    jitted, (*samples, fresh) = jax.jit(diffuse, donate_argnums=0), grids("jax.numpy")
    advice = precadvisor.tune(jitted, samples, precisions="fp32")
    print(advice.headline)
    assert (advice.device.id, advice.library, advice.best.overrides) == ("cuda:0", "jax", {})
    tuned = advice.function()
    assert all(0 < error_of(tuned(fresh.copy()), jitted(fresh.copy())) < 1e-5 for _ in range(4))


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_product_really_runs_in_tf32_and_the_switch_is_put_back(library):
    def product(x):
        return x @ x

    random = np.random.default_rng(0)
    *samples, fresh = (on_gpu(library, random.standard_normal((2048, 2048), np.float32)) for _ in range(3))
    before = product(fresh)
    advice = precadvisor.tune(product, samples, precisions="tf32")
    print(advice.headline)
    assert (advice.precision, 1e-5 < error_of(advice.function()(fresh), before) < 1e-2) == ("tf32", True)
    assert error_of(product(fresh), before) == 0


def test_jax_is_said_to_use_tf32_unasked_and_is_lowered_to_true_fp32(jax):
    x = on_gpu("jax.numpy", np.random.default_rng(0).standard_normal((1024, 1024)))
    wide = precadvisor.tune(lambda x: x @ x, [x], precisions="fp32")
    assert (wide.best.overrides, 0 < error_of(wide.function()(x), x @ x) < 1e-5) == ({}, True)
    narrow = precadvisor.tune(lambda x: x @ x, [x.astype("float32")], precisions="fp32")
    assert "tf32-in-use" in [finding.rule for finding in narrow.findings]
