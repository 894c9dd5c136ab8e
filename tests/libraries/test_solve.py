"""Solves are as accurate as NumPy's at any condition number, and fail as it does."""

import subprocess
from contextlib import suppress
from functools import cache
from itertools import product

import numpy as np
import pytest
from scipy.linalg import lu_factor, lu_solve

from precadvisor import BadInput
from precadvisor.binding import backoff
from precadvisor.catalog.targets import resolve_name
from precadvisor.core.setting import Setting
from precadvisor.libraries import Runners
from precadvisor.libraries.cusolver.dense import PlainSolver
from precadvisor.runners.solvers import refinement
from precadvisor.runners.solvers import scipy as scipy_solvers
from precadvisor.workloads.solve import Solve
from tests.libraries.cases import (
    function_of,
    local_device,
    open_memory,
    pairings,
    require_library,
    supported_settings,
)
from tests.libraries.test_function import ADAPTERS, as_pairs, held
from tests.libraries.test_snippets import build_all, on_host, printed_error, snippets
from tests.references import relative_error

SYSTEMS = [Solve((96,)), Solve((97,), rhs=3, positive_definite=True)]
# Our LU works in panels and in rounds of 1024 rows, and these have several of each.
LARGE = [Solve((1100,)), Solve((1025,), rhs=3)]
STACKS = [Solve((12,), 3, rhs=2), Solve((9,), 2, positive_definite=True), Solve((1,))]


@pytest.fixture
def always_refining(monkeypatch):
    """One hard system must not send the next to the plain solve."""
    monkeypatch.setattr(backoff, "_LONGEST_INTERVAL", 1)


@cache
def orthogonal_pair(n, seed):
    return np.linalg.qr(np.random.default_rng(seed).standard_normal((2, n, n)))[0]


def system(work, condition, seed, spread=np.geomspace):
    """A matrix with random singular vectors, and right-hand sides that are noise or come from a solution."""
    rng, n = np.random.default_rng(seed), work.unknowns
    left, right = orthogonal_pair(n, 100 + (seed if n < 1000 else 0))
    a = left * spread(1, 1 / condition, n) @ (left if work.positive_definite else right).T
    a, b = (a + a.T) / 2 if work.positive_definite else a, rng.standard_normal((n, work.rhs))
    return a, a @ b if seed % 2 else b


def exact_solution(a, b):
    """Refines NumPy's solution with residuals in integers, which are exact, or else in long doubles."""
    if len(a) > 1000:
        factors, x = lu_factor(a), np.zeros(b.shape, np.longdouble)
        for _ in range(6):
            x += lu_solve(factors, (b - a @ x).astype(float))
        return x.astype(float)
    integers = np.frompyfunc(lambda value: int(np.ldexp(value, 200)), 1, 1)
    whole_a, whole_b, x = integers(a), integers(b) << 200, np.linalg.solve(a, b)
    for _ in range(3):
        x = x + np.linalg.solve(a, np.ldexp((whole_b - whole_a @ integers(x)).astype(float), -400))
    return x


def solvers(work, library, kind, precision="fp64"):
    require_library(library, kind)
    device = local_device(kind)
    for setting in supported_settings(work, library, device):
        if setting.precision == precision:
            yield setting, on_arrays(function_of(work, device, setting), library, kind)


def on_arrays(run, library, kind):
    adapter = library if library in ADAPTERS[kind] else ADAPTERS[kind][0]
    return lambda *operands: as_pairs(run(*(held(x, adapter, kind, str(x.dtype)) for x in operands)))


def through_cusolver(systems):
    return [each for each in pairings(systems, ["gpu"]) if "cusolver" in each.id]


@pytest.mark.usefixtures("always_refining")
@pytest.mark.parametrize(
    ("work", "library", "kind"),
    [p for p in pairings(SYSTEMS) if "numpy" not in p.id] + through_cusolver(LARGE[:1]),
)
def test_refinement_is_never_less_accurate_than_the_plain_solve(work, library, kind):
    runs = dict(solvers(work, library, kind))
    # SciPy's falls back to NumPy's solve, and the others to their library's LU.
    lu = dict(solvers(Solve(work.shape, rhs=work.rhs), library, kind))[Setting(library, "fp64")]
    exponents, worse = (0, 2, 4, 5, 6, 9, 14) if work in LARGE else range(15), []
    for seed, (digits, spread) in enumerate(product(exponents, (np.geomspace, np.linspace))):
        a, b = system(work, 10.0**digits, seed + digits, spread)
        wanted = exact_solution(a, b)
        errors = {setting: relative_error(run(a, b), wanted) for setting, run in runs.items()}
        plain = relative_error((np.linalg.solve if library == "scipy" else lu)(a, b), wanted)
        allowed = max(plain, errors[Setting(library, "fp64")], 1e-15)
        worse += [
            (digits, str(each), error, allowed) for each, error in errors.items() if not error <= allowed
        ]
    assert not worse


@pytest.mark.parametrize("work", SYSTEMS, ids=Solve.describe)
@pytest.mark.parametrize("order", "CF")
def test_a_moderate_condition_number_needs_one_exact_residual_and_no_fp64_factors(work, order, monkeypatch):
    exact, calls = refinement._exact_residual, []
    monkeypatch.setattr(refinement, "_exact_residual", lambda *given: calls.append(1) or exact(*given))
    a, b = system(work, 1e4, seed=0)
    wanted, plain = exact_solution(a, b), np.linalg.solve(a, b)
    refine = scipy_solvers.refine_positive if work.positive_definite else scipy_solvers.refine_general
    assert relative_error(refine(np.asarray(a, order=order), b), wanted) < relative_error(plain, wanted) / 20
    assert len(calls) == 1


@pytest.mark.usefixtures("always_refining")
@pytest.mark.parametrize(("work", "library", "kind"), pairings(SYSTEMS) + through_cusolver(LARGE[:1]))
def test_awkward_systems_give_what_numpy_gives(work, library, kind):
    a, b = system(work, 10, seed=0)
    scales = np.geomspace(1e-9, 1e9, len(a))
    indefinite = a - 0.5005 * np.eye(len(a))
    for setting, run in solvers(work, library, kind):
        for matrix, columns in [(a * 1e200, b), (a * 1e-60, b * 1e-200), (a, b * 1e250), (indefinite, b)]:
            assert relative_error(run(matrix, columns), np.linalg.solve(matrix, columns)) < 1e-10, setting
        x = run(a * scales * scales[:, None], b * scales[:, None])
        assert relative_error(x * scales[:, None], np.linalg.solve(a, b)) < 1e-9, setting
        stiff = a + np.diag([1e40] + [0] * (len(a) - 1))  # A penalty that fixes one unknown overflows FP32.
        assert relative_error(run(stiff, stiff @ b), b) < 1e-10, setting
        assert relative_error(run(1e60 * np.eye(len(a)), b), b / 1e60) < 1e-10, setting
        assert not run(a, 0 * b).any()
        assert np.isnan(run(a, b * np.nan)).all()


@pytest.mark.parametrize("precision", ["fp64", "fp32"])
@pytest.mark.parametrize(("work", "library", "kind"), pairings(SYSTEMS) + through_cusolver(LARGE[:1]))
def test_a_singular_matrix_raises_numpys_error(work, library, kind, precision):
    a, b = (x.astype(precision.replace("fp", "float")) for x in system(work, 10, seed=0))
    a[5], a[:, 5], b[5] = 0, 0, 0  # It has solutions, so refinement could converge to one.
    for _, run in solvers(work, library, kind, precision):
        with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
            run(a, b)


@pytest.mark.parametrize(
    ("work", "library", "kind"), pairings([STACKS[0], Solve((9,), 2, rhs=2, positive_definite=True)])
)
def test_one_singular_matrix_makes_a_stack_raise(work, library, kind):
    a, b = map(np.stack, zip(*(system(work, 10, seed) for seed in range(work.batch)), strict=True))
    for _, run in solvers(work, library, kind):
        assert relative_error(run(a, b), np.linalg.solve(a, b)) < 1e-13
        with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
            run(a * (np.arange(work.batch) != 1)[:, None, None], b)


@pytest.mark.usefixtures("always_refining")
@pytest.mark.parametrize(("work", "library", "kind"), pairings(SYSTEMS[:1]) + through_cusolver(LARGE[:1]))
def test_a_nan_in_the_matrix_spoils_that_solution_and_not_the_next(work, library, kind):
    a, b = system(work, 10, seed=0)
    spoilt = a.copy()
    spoilt[7, 3] = np.nan
    for setting, run in solvers(work, library, kind):
        with suppress(np.linalg.LinAlgError):  # Some LAPACKs take a NaN pivot for a zero.
            assert np.isnan(run(spoilt, b)).any(), setting
        assert relative_error(run(a, b), np.linalg.solve(a, b)) < 1e-12, setting


@pytest.mark.parametrize("columns", [(), (2,)])
def test_a_nan_that_the_factors_dropped_comes_back_in_its_own_system_only(columns):
    require_library("torch", "cpu")
    import torch

    from precadvisor.runners.solvers.torch import pass_on_nan

    a, x = torch.ones(3, 4, 4), torch.ones(3, 4, *columns)
    a[1, 2, 0], a[2, 0, 0] = torch.nan, torch.inf
    assert [int(each.isnan().sum()) for each in pass_on_nan(a, x)] == [0, x[0].numel(), 0]
    assert pass_on_nan(a[1], x[1]).shape == x[1].shape


def test_refinement_refuses_a_system_that_is_singular_only_in_exact_arithmetic():
    rng = np.random.default_rng(0)
    a = rng.integers(-9, 9, (64, 64)).astype(float)
    a[7] = a[1] + a[2]
    assert scipy_solvers.refine_general(a, a @ np.ones((64, 1))) is None


def test_systems_that_keep_missing_go_to_the_plain_solve_until_they_converge_again(monkeypatch):
    refine, tries = scipy_solvers.refine_general, []
    monkeypatch.setattr(scipy_solvers, "refine_general", lambda a, b: tries.append(a) or refine(a, b))
    solve = function_of(SYSTEMS[0], local_device("cpu"), Setting.parse("scipy", "fp64", "refined"))
    easy, hard = (system(SYSTEMS[0], condition, seed=0) for condition in (10, 1e12))

    def tries_in(systems):
        tries.clear()
        for a, b in systems:
            assert relative_error(solve(a, b), np.linalg.solve(a, b)) < 1e-13
        return len(tries)

    assert tries_in([easy, hard, easy] * 5) == 15
    assert tries_in([hard] * 300) == 6
    tries_in([easy] * 128)
    assert tries_in([easy] * 10) == 10


@pytest.mark.parametrize("precision", ["fp64", "fp32"])
@pytest.mark.parametrize(
    ("work", "library", "kind"), pairings(SYSTEMS + STACKS) + through_cusolver(LARGE[1:])
)
def test_every_setting_solves_and_leaves_the_operands_alone(work, library, kind, precision):
    require_library(library, kind)
    memory, device = open_memory(local_device("cpu")), local_device(kind)
    a, b = (work.make_operand(memory, index).owner.reshape(work.operand_shapes[index]) for index in range(2))
    wanted, dtype = np.linalg.solve(a, b), precision.replace("fp", "float")
    for (setting, _), adapter in product(solvers(work, library, kind, precision), ADAPTERS[kind]):
        arrays = [held(x.copy(), adapter, kind, dtype) for x in (a, b)]
        x = function_of(work, device, setting)(*arrays)
        assert (type(x), x.dtype, x.shape) == (type(arrays[0]), arrays[0].dtype, b.shape)
        assert relative_error(as_pairs(x), wanted) < 3 * work.expected_error(precision), setting
        assert all(np.array_equal(as_pairs(y), z.astype(dtype)) for y, z in zip(arrays, (a, b), strict=True))


def test_a_vector_gives_a_vector_and_integers_are_solved_in_fp64():
    solve = function_of(Solve((32,)), local_device("cpu"), Setting.parse("scipy", "fp64", "refined"))
    x = solve(4 * np.eye(32, dtype=int), np.arange(32))
    assert x.tolist() == [value / 4 for value in range(32)]
    with pytest.raises(BadInput, match=r"array 2 has shape \(32, 2\)"):
        solve(np.eye(32), np.ones((32, 2)))


def test_a_gradient_passes_through_a_solve():
    require_library("torch", "cpu")
    a, b = (held(x, "torch", "cpu", "float64") for x in system(SYSTEMS[0], 10, seed=0))
    solve = function_of(SYSTEMS[0], local_device("cpu"), Setting.parse("torch", "fp64", "refined"))
    solve(a, b.requires_grad_()).sum().backward()
    assert relative_error(b.grad.numpy(), np.linalg.solve(a.numpy().T, np.ones((len(a), 1)))) < 1e-13


@pytest.mark.parametrize("positive_definite", [False, True])
@pytest.mark.parametrize(("n", "condition"), [(2, 10), (3, 1), (64, 1e3), (101, 1e10)])
def test_a_trials_matrix_has_the_condition_number(n, condition, positive_definite):
    work = Solve((n,), 2, condition=condition, positive_definite=positive_definite)
    matrices = work.make_operand(open_memory(local_device("cpu")), 0).owner
    np.testing.assert_allclose(np.linalg.cond(matrices), condition, rtol=1e-4)
    if positive_definite:
        assert np.array_equal(matrices, matrices.swapaxes(1, 2))
        assert np.linalg.eigvalsh(matrices).min() > 0


@pytest.mark.parametrize(
    ("work", "library", "kind"), pairings([*SYSTEMS, STACKS[0]]) + through_cusolver(LARGE[:1])
)
def test_python_snippets_solve_their_system(work, library, kind):
    require_library(library, kind)
    for (precision, variant), code in snippets(work, library, local_device(kind), "python").items():
        names = {}
        exec(code, names)
        a, b, x = (on_host(names[name]).astype(float) for name in "abx")
        assert "precadvisor" not in code
        assert relative_error(x, np.linalg.solve(a, b)) < 3 * work.expected_error(precision), variant


@pytest.mark.gpu
@pytest.mark.parametrize("work", [LARGE[1], SYSTEMS[1]], ids=Solve.describe)
def test_cpp_snippets_solve_their_system(work, tmp_path):
    require_library("cusolver", "gpu")
    codes = snippets(work, "cusolver", local_device("gpu"), "cpp")
    # Without the fallback, refinement has to converge.
    codes = {
        key: code.replace("|| solve_plainly(gpu_x, gpu_a, gpu_b, positive)", "")
        for key, code in codes.items()
    }
    outputs = {
        key: subprocess.run([program], capture_output=True, text=True)
        for key, program in build_all(codes, tmp_path, "native").items()
    }
    assert not {
        key: done
        for key, done in outputs.items()
        if done.returncode or not printed_error(done.stdout) < 3 * work.expected_error(key[0])
    }


def test_many_right_hand_sides_are_refined_only_by_array_libraries_in_trials_of_their_own():
    gpu, refined = resolve_name("H200").profile.devices[0], Setting.parse("torch", "fp64", "refined")
    few, many = (Runners(Solve((4096,), rhs=rhs), gpu, {}) for rhs in (32, 33))
    assert few.wrapped(refined) == refined._replace(library="cusolver")
    assert many.offer(refined)
    assert many.wrapped(refined) is None
    assert not any(setting.options for setting in many["cusolver"].settings())


def test_the_cpp_snippet_with_our_lu_builds_without_a_gpu(tmp_path):
    require_library("cusolver", "gpu")
    key = "fp64", "refined-split"
    code = snippets(LARGE[0], "cusolver", resolve_name("H200").profile.devices[0], "cpp")[key]
    assert build_all({key: code}, tmp_path, "sm_90")[key].read_bytes().startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("work", "variant"),
    [*product([*LARGE, Solve((2100,))], ["refined-split"]), *product([LARGE[1], *SYSTEMS], ["refined"])],
    ids=str,
)
def test_cusolvers_refinement_needs_no_fp64_factors_and_beats_them(work, variant, monkeypatch):
    require_library("cusolver", "gpu")
    n, rng = work.unknowns, np.random.default_rng(0)
    matrices = [system(work, 1e3, seed=0)[0]]
    if not work.positive_definite:  # In a sparse matrix, most blocks of rows have no pivot to offer.
        matrices.append((3 * np.eye(n) - np.eye(n, k=1) + np.eye(n, k=-40))[rng.permutation(n)] / 7)
    plain, refined = (
        on_arrays(
            function_of(work, local_device("gpu"), Setting.parse("cusolver", "fp64", each)), "cusolver", "gpu"
        )
        for each in (None, variant)
    )
    # With so few bits, the right-hand sides are exact.
    wanted = rng.integers(-999, 999, (n, work.rhs)).astype(float)
    systems = [(a, a @ wanted) for a in (np.rint(a * 2**30) for a in matrices)]
    limits = [relative_error(plain(a, b), wanted) / 20 + 1e-16 for a, b in systems]
    monkeypatch.delattr(PlainSolver, "solve")
    for (a, b), limit in zip(systems, limits, strict=True):
        assert relative_error(refined(a, b), wanted) < limit


@pytest.mark.gpu
@pytest.mark.parametrize("adapter", ADAPTERS["gpu"])
def test_a_gpu_solve_that_keeps_missing_goes_to_the_callers_library(adapter, monkeypatch):
    require_library("cusolver", "gpu")
    plain, tries = PlainSolver.solve, []
    monkeypatch.setattr(PlainSolver, "solve", lambda *arguments: tries.append(1) or plain(*arguments))
    solve = function_of(SYSTEMS[0], local_device("gpu"), Setting.parse("cusolver", "fp64", "refined"))
    a, b = system(SYSTEMS[0], 1e10, seed=0)
    arrays = [held(x, adapter, "gpu", "float64") for x in (a, b)]
    assert all(relative_error(as_pairs(solve(*arrays)), np.linalg.solve(a, b)) < 1e-4 for _ in range(10))
    assert len(tries) == 3


@pytest.mark.gpu
def test_a_function_for_one_system_takes_a_stack_and_a_stream_of_its_own():
    require_library("cusolver", "gpu")
    import torch

    solve = function_of(LARGE[0], local_device("gpu"), Setting.parse("cusolver", "fp64", "refined-split"))
    a, b = system(LARGE[0], 10, seed=0)
    with torch.cuda.stream(torch.cuda.Stream()):
        for arrays in ((a, b), (np.stack([a, 2 * a]), np.stack([b, 2 * b]))):
            x = as_pairs(solve(*(held(each, "torch", "gpu", "float64") for each in arrays)))
            assert relative_error(x, np.linalg.solve(*arrays)) < 1e-12


@pytest.mark.gpu
def test_an_apps_tf32_switch_costs_a_cholesky_solve_no_digits():
    require_library("torch", "gpu")
    import torch

    work = SYSTEMS[1]
    a, b = system(work, work.condition, 0)
    torch.set_float32_matmul_precision("high")
    solve = function_of(work, local_device("gpu"), Setting("torch", "fp32"))
    x = solve(*(torch.tensor(each, dtype=torch.float32, device="cuda") for each in (a, b)))
    assert relative_error(x.cpu().numpy(), np.linalg.solve(a, b)) < 3 * work.expected_error("fp32")
