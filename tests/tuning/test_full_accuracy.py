"""`tune` refines a solve, or splits a product, that must stay accurate."""

import ast
from importlib import import_module

import numpy as np
import pytest
import scipy.linalg

import precadvisor
from precadvisor.advice.tuned.full_accuracy import full_accuracy_hint
from precadvisor.catalog.targets import resolve_name
from precadvisor.core.results import Step
from precadvisor.tuning.candidates import Candidates
from precadvisor.tuning.functions import full_accuracy
from precadvisor.tuning.functions.editing import Editor
from precadvisor.tuning.functions.full_accuracy import REFINED, SPLIT, Helper
from precadvisor.tuning.report import MatrixCall, StepDetail
from precadvisor.tuning.tunable import Tunable
from tests.optional import require_module
from tests.tuning.cases import error_of, pasted


def imported(name):
    require_module(name)
    return import_module(name)


def systems(n, convert=np.asarray):
    rngs = map(np.random.default_rng, range(3))
    return [
        (convert(rng.normal(size=(n, n)) + 3 * n**0.5 * np.eye(n)), convert(rng.normal(size=n)))
        for rng in rngs
    ]


def variants(advice):
    return {each.variant: each for each in advice.candidates}


@pytest.fixture
def helpers_win(in_process, monkeypatch):
    """Offer the helpers for small matrices too, with made-up times by which they win."""
    monkeypatch.setattr(full_accuracy, "LEAST_SIZE", 32)

    def time(self, mixes, effort):
        for mix in (self._tunable.original, *mixes):
            proposal = self.proposals[mix]
            trial = proposal.trial._replace(seconds=1.0 if {REFINED, SPLIT} & set(mix) else 2.0, spread=0.0)
            self.proposals[mix] = proposal._replace(trial=trial)

    monkeypatch.setattr(Candidates, "_time", time)


@pytest.mark.parametrize("library", ["numpy", "scipy", "torch"])
def test_a_solve_that_must_stay_in_fp64_is_refined(helpers_win, library):
    linalg = {"numpy": np.linalg, "scipy": scipy.linalg}.get(library) or imported("torch").linalg

    def potentials(conductances, currents):
        return linalg.solve(conductances.T, 2 * currents) + 1

    *samples, fresh = systems(64, imported("torch").asarray if library == "torch" else np.asarray)
    advice = precadvisor.tune(potentials, samples, tolerance=1e-12, device="cpu")
    assert (advice.precision, advice.variant) == ("fp64", "refined")
    assert "precadvisor" not in advice.snippet
    assert "_solve(linalg.solve, conductances.T, 2 * currents) + 1" in advice.snippet
    for tuned in (pasted(advice, "potentials"), advice.function()):
        assert 0 < error_of(tuned(*fresh), potentials(*fresh)) < 1e-14


def test_a_solve_is_not_refined_if_it_is_small_or_scipy_is_ruled_out(helpers_win):
    def potentials(a, b):
        return np.linalg.solve(a, b)

    assert REFINED not in variants(precadvisor.tune(potentials, systems(16), tolerance=1e-12))
    assert REFINED not in variants(
        precadvisor.tune(potentials, systems(64), tolerance=1e-12, libraries="numpy")
    )


def test_a_large_solve_is_timed_with_refinement_in_a_worker():
    advice = precadvisor.tune(
        lambda a, b: np.linalg.solve(a, b), systems(1500), tolerance=1e-12, device="cpu"
    )
    refined = variants(advice)[REFINED]
    assert (refined.status, refined.evidence) == ("ok", "measured")
    assert 0 < refined.error < 1e-12


def test_the_refining_helper_gives_the_plain_result_for_any_other_call():
    solve, [(a, b), *_] = Helper(REFINED, "fp64", "scipy").function, systems(40)
    hilbert, spoilt = scipy.linalg.hilbert(40), np.where(np.eye(40), np.nan, a)
    others = [
        (hilbert, b),
        (spoilt, b),
        (a + 0j, b),
        (a.astype("f"), b),
        (a[None], b),
        (a, list(b)),
        (a, a[:, :0]),
    ]
    for given in others:
        np.testing.assert_array_equal(solve(np.linalg.solve, *given), np.linalg.solve(*given), strict=True)
    with pytest.raises(np.linalg.LinAlgError):
        solve(np.linalg.solve, np.ones((40, 40)), b)


@pytest.fixture
def torch_with_wide_results(monkeypatch):
    """Make CPU tensors pass for a GPU's, whose FP16 products can give FP32."""
    torch = imported("torch")
    plain = torch.mm
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(
        torch, "mm", lambda a, b, out_dtype=torch.float32: plain(a.to(out_dtype), b.to(out_dtype))
    )
    monkeypatch.setattr(
        torch, "addmm", lambda c, a, b, out_dtype, out, **factors: out.addmm_(a.float(), b.float(), **factors)
    )
    return torch


def check_split(torch, device, n, k):
    multiply, made = Helper(SPLIT, "fp32", "torch").function, {"device": device}
    torch.manual_seed(0)
    rows, columns = torch.logspace(-15, 15, n // 2, **made)[:, None], torch.logspace(-12, 12, n, **made)
    a, b = torch.randn(2, n // 2, k, **made) * rows, torch.randn(k, n, **made) * columns
    a[0, 7] = 0
    wanted, found = a.double() @ b.double(), multiply(a, b)
    errors = (found - wanted) / rows / columns / k**0.5
    assert 0 < errors.square().mean().sqrt() < 2e-6
    assert errors.abs().max() < 2e-5
    assert found.is_contiguous()
    assert not found.equal(a @ b)
    assert not found[0, 7].any()
    assert multiply(a.double(), b.double()).equal(wanted)

    outlier, sparse = a.clone(), a * (torch.rand_like(a) < 0.02)
    outlier[..., 1] *= 1e4  # As in a transformer's activations.
    for x, y in ((outlier, b), (sparse, b), (a.abs(), b.abs()), (b.T, a.flatten(0, 1).T)):
        found = multiply(x, y)
        assert ((found - x.double() @ y.double()).abs() <= 1e-5 * (x.abs() @ y.abs())).all()
        assert not found.equal(x @ y)

    terms, infinite, unknown = torch.logspace(-12, 12, k, **made), a.clone(), b.clone()
    infinite[1, 3, 5], unknown[5, 3] = torch.inf, torch.nan
    for x, y in (
        (a * terms, b / terms[:, None]),
        (a * terms, torch.eye(k, n, **made)),
        (a * 1e22, b * 1e-22),
        (infinite, b),
        (a, unknown),
        (a[0, :100], b),
        (a[:, :0], b),
    ):
        torch.testing.assert_close(multiply(x, y), x @ y, rtol=0, atol=0, equal_nan=True)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        multiply(a[..., 1:], b)
    assert multiply(a.requires_grad_(), b).requires_grad


def test_the_splitting_helper_keeps_fp32s_accuracy_at_any_scale(torch_with_wide_results):
    check_split(torch_with_wide_results, "cpu", 1026, 1301)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(1026, 1301), (2048, 8192)])
def test_the_splitting_helper_is_accurate_on_tensor_cores(n, k):
    check_split(imported("torch"), "cuda", n, k)


@pytest.mark.gpu
def test_products_that_must_stay_in_fp32_are_split_on_a_gpu():
    torch = imported("torch")

    def chain(a, b):
        return torch.matmul(a @ b, b).mm(a)

    *samples, fresh = (tuple(torch.randn(2, 4096, 4096, device="cuda")) for _ in range(3))
    advice = precadvisor.tune(chain, samples, tolerance=1e-5, metric="l2", timeout=200)
    print(advice.headline)
    assert variants(advice)[SPLIT].status == "ok"
    assert 0 < variants(advice)[SPLIT].error < 1e-5
    wanted = chain(*(x.double() for x in fresh))
    assert (pasted(advice, "chain")(*fresh) - wanted).norm() < 1e-5 * wanted.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_solve_is_timed_with_refinement_on_a_gpu(library):
    xp = imported(library)
    samples = systems(1500, lambda x: xp.asarray(x, **({"device": "cuda"} if library == "torch" else {})))
    advice = precadvisor.tune(lambda a, b: xp.linalg.solve(a, b), samples, tolerance=1e-12, timeout=200)
    assert variants(advice)[REFINED].status == "ok"
    assert 0 < variants(advice)[REFINED].error < 1e-12


def test_each_spelling_of_a_product_calls_the_helper(helpers_win, torch_with_wide_results, monkeypatch):
    torch = torch_with_wide_results
    gains_from = Tunable.gains_from
    monkeypatch.setattr("precadvisor.core.devices.Cpu.tensor_precisions", ("tf32",), raising=False)
    monkeypatch.setattr(Tunable, "gains_from", lambda self, p: p == "fp32" and gains_from(self, p))

    def square(a, b):
        return torch.matmul((a + 1) @ b, b).mm(a)

    samples, fresh = [tuple(torch.randn(2, 64, 64)) for _ in range(2)], torch.randn(2, 1024, 1024)
    advice = precadvisor.tune(square, samples, tolerance=1e-5, metric="l2", device="cpu")
    assert "return split_product(split_product(split_product((a + 1), b), b), a)" in advice.snippet
    assert 0 < error_of(pasted(advice, "square")(*fresh), square(*fresh)) < 1e-5


@pytest.mark.parametrize(
    ("text", "wanted"),
    [("a@b", "f(a,b)"), ("(a + c) @ (b)", "f((a + c), (b))"), ("(a  # at @\n  @ b)", "(f(a  # at @\n, b))")],
)
def test_a_product_is_edited_into_a_call(text, wanted):
    editor = Editor(text)
    editor.call_in_place_of_matmul(ast.parse(text).body[0].value, "f")
    assert str(editor) == wanted


@pytest.mark.parametrize(
    ("device", "call", "question"),
    [
        ("H100", MatrixCall("matmul", "fp32", 2048, 4096, 3000), "'gemm', shape=(2048, 4096, 3000)"),
        ("RTX 4090", MatrixCall("solve", "fp64", 2048, 1, 2048), "'solve', shape=2048, rhs=1"),
        ("T4", MatrixCall("matmul", "fp32", 2048, 4096, 3000), None),
        ("H100", MatrixCall("matmul", "fp32", 64, 4096, 3000), None),
    ],
)
def test_a_large_wide_step_on_a_gpu_points_to_our_own_kernels(device, call, question):
    gpu = resolve_name(device).profile.devices[0]
    kept, narrowed = (
        full_accuracy_hint(
            [StepDetail(Step(name="c", precision=p, max_abs=1), "c = f(a, b)", None, (call,))], gpu
        )
        for p in (call.precision, "tf32")
    )
    assert not narrowed
    assert [question in each.fix for each in kept] == ([True] if question else [])
