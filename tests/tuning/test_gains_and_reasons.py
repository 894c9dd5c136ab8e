"""`tune` tries what a person would, and says truly why it goes no further."""

import numpy as np
import pytest

import precadvisor
from precadvisor.trials import tuning
from tests.optional import require_module
from tests.tuning.cases import error_of, finding, lowered, normal, pasted, problems

pytestmark = pytest.mark.usefixtures("in_process")


def test_scipy_takes_the_place_of_numpy_linalg_and_fft():
    def whiten(x):
        factor = np.linalg.cholesky(x @ x.T)
        return np.fft.rfft(np.linalg.solve(factor, x), axis=0)

    advice, [x, *_] = lowered(whiten, normal()), normal()
    assert (advice.variant, advice.best.overrides) == ("scipy.fft+scipy.linalg", {})
    assert 0 < error_of(pasted(advice, "whiten")(x), whiten(x)) < 1e-5


def test_a_line_that_numpy_computes_in_fp64_is_said_to():
    def fit(x):
        weights = np.linalg.lstsq(x.T, x[0] + 1)[0]
        return np.tanh(weights)

    assert lowered(fit, normal(), 1e-3).best.overrides == {"weights": "fp64"}


def test_the_gain_on_fp32_arguments_is_stated_and_the_function_takes_them(monkeypatch):
    def product(matrix, x):
        return matrix @ x

    def by_bytes(runnable, sample, synchronize):
        seconds = runnable.timed_call().args[0].nbytes * (2 if "astype" in (runnable.source or "") else 1)
        return lambda repeats: repeats * seconds * 1e-8

    monkeypatch.setattr(tuning, "_burst_of", by_bytes)
    advice = precadvisor.tune(product, [(x, x[0]) for x in normal()])
    assert (advice.best, advice.on_arrays["fp32"].best.speedup) == (advice.baseline, pytest.approx(2))
    assert "With its arguments kept in fp32, it is 2.00× as fast" in advice.headline
    x = normal(dtype=np.float32)[0]
    assert advice.function()(x, x[0]).dtype == np.float32


def test_tf32_is_a_precision_of_a_named_gpu():
    def layer(x):
        product = x @ x.T
        return np.tanh(product / 5e8)

    def advise(device, tolerance):
        samples = [1e3 * x for x in normal(dtype=np.float32)]  # Too large for FP16.
        advice = precadvisor.tune(layer, samples, device=device, tolerance=tolerance)
        return {candidate.precision: candidate for candidate in advice.candidates}

    assert 1e-5 < advise("A100", 0.1)["tf32"].error < 0.1
    assert "tf32" not in advise("V100", 0.1)


def test_tf32_is_written_into_a_torch_function_and_named_where_it_is_unasked():
    require_module("torch")
    import torch

    def mixed(x):
        gram = x @ x.T
        return torch.conv1d(gram[:, None], x[:1, None, :3])

    samples = [torch.from_numpy(x) for x in normal(dtype=np.float32)]
    advice = precadvisor.tune(mixed, samples, device="A100", precisions="tf32")
    assert "gram = in_tf32(lambda: x @ x.T)" in advice.snippet
    assert (advice.steps[0].precision, "`return`" in finding(advice, "tf32-in-use").message) == ("tf32", True)
    assert pasted(advice, "mixed")(samples[0]).shape == mixed(samples[0]).shape


def test_a_long_sum_is_not_cancellation():
    def means(x):
        return x.mean(axis=0)

    advice = precadvisor.tune(means, normal(300, (400_000, 2), np.float32)[:1], tolerance=1e-6)
    assert (problems(advice), "long sum" in advice.findings[0].message) == ({"return": "rounding"}, True)


def test_an_overflow_gets_a_cure_only_if_it_keeps_the_result():
    def softmax(x):
        grown = np.exp(x)
        return grown / grown.sum(axis=1, keepdims=True)

    def softplus(x):
        return np.log1p(np.exp(x))

    samples = [40 * x for x in normal(dtype=np.float32)]
    soft, plus = (finding(precadvisor.tune(f, samples), "step-overflow") for f in (softmax, softplus))
    assert ("subtract the maximum" in soft.fix, plus.fix) == (True, None)


def test_the_same_result_is_said_only_of_identical_results():
    assert "the same result" not in lowered(np.tanh, normal(), metric="top1").headline


def test_a_notebook_shows_the_table_and_the_warnings():
    shown = lowered(lambda x: np.where(x < 0, x, 1), normal()[:1])._repr_html_()
    assert all(text in shown for text in ("the original", "x &lt; 0", "too few to confirm"))
    assert "fp16" in precadvisor.recommend("gemm", shape=1024, device="T4")._repr_html_()


def test_the_contents_of_an_empty_array_are_never_blamed():
    def filled(x):
        np.full(x.shape, 1e300)  # Its memory is likely to be used again.
        buffer = np.empty_like(x)
        buffer[:] = np.sin(x)
        return buffer

    assert next(step.max_abs for step in lowered(filled, normal()).steps if step.name == "buffer") == 0
