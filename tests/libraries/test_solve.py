"""Solves are as accurate as NumPy's at any condition number, and fail as it does."""

from itertools import product

import numpy as np
import pytest

from precadvisor import BadInput
from precadvisor.core.setting import Setting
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
from tests.libraries.test_snippets import on_host, snippets
from tests.references import relative_error

SYSTEMS = [Solve((160,)), Solve((97,), rhs=3, positive_definite=True)]
STACKS = [Solve((12,), 3, rhs=2), Solve((9,), 2, positive_definite=True), Solve((1,))]


def system(work, condition, seed, spread=np.geomspace):
    """A matrix with random singular vectors, and right-hand sides that are noise or come from a solution."""
    rng, n = np.random.default_rng(seed), work.unknowns
    left, right = (np.linalg.qr(rng.standard_normal((n, n)))[0] for _ in range(2))
    a = left * spread(1, 1 / condition, n) @ (left if work.positive_definite else right).T
    a, b = (a + a.T) / 2 if work.positive_definite else a, rng.standard_normal((n, work.rhs))
    return a, a @ b if seed % 2 else b


def exact_solution(a, b):
    """Refines NumPy's solution with residuals in integers, which are exact."""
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


@pytest.mark.parametrize(("work", "library", "kind"), [p for p in pairings(SYSTEMS) if "numpy" not in p.id])
def test_refinement_is_never_less_accurate_than_the_plain_solve(work, library, kind):
    runs = dict(solvers(work, library, kind))
    for seed, (digits, spread) in enumerate(product(range(15), (np.geomspace, np.linspace))):
        a, b = system(work, 10.0**digits, seed + digits, spread)
        wanted = exact_solution(a, b)
        errors = {setting: relative_error(run(a, b), wanted) for setting, run in runs.items()}
        # SciPy's falls back to NumPy's solve, and the others to their library's LU.
        lu = dict(solvers(Solve(work.shape, rhs=work.rhs), library, kind))[Setting(library, "fp64")]
        plain = relative_error((np.linalg.solve if library == "scipy" else lu)(a, b), wanted)
        allowed = max(plain, errors[Setting(library, "fp64")], 1e-15)
        assert all(error <= allowed for error in errors.values()), (digits, errors)


@pytest.mark.parametrize("work", SYSTEMS, ids=Solve.describe)
@pytest.mark.parametrize("order", "CF")
def test_refinement_needs_no_fp64_factors_for_a_moderate_condition_number(work, order):
    a, b = system(work, 1e4, seed=0)
    wanted, plain = exact_solution(a, b), np.linalg.solve(a, b)
    refine = scipy_solvers.refine_positive if work.positive_definite else scipy_solvers.refine_general
    assert relative_error(refine(np.asarray(a, order=order), b), wanted) < relative_error(plain, wanted) / 20


@pytest.mark.parametrize(("work", "library", "kind"), pairings(SYSTEMS))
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
@pytest.mark.parametrize(("work", "library", "kind"), pairings(SYSTEMS))
def test_a_singular_matrix_raises_numpys_error(work, library, kind, precision):
    a, b = (x.astype(precision.replace("fp", "float")) for x in system(work, 10, seed=0))
    a[5], a[:, 5], b[5] = 0, 0, 0  # It has solutions, so refinement could converge to one.
    for _, run in solvers(work, library, kind, precision):
        with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
            run(a, b)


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
@pytest.mark.parametrize(("work", "library", "kind"), pairings(SYSTEMS + STACKS))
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


@pytest.mark.parametrize(("work", "library", "kind"), pairings([*SYSTEMS, STACKS[0]]))
def test_python_snippets_solve_their_system(work, library, kind):
    require_library(library, kind)
    for (precision, variant), code in snippets(work, library, local_device(kind), "python").items():
        names = {}
        exec(code, names)
        a, b, x = (on_host(names[name]).astype(float) for name in "abx")
        assert "precadvisor" not in code
        assert relative_error(x, np.linalg.solve(a, b)) < 3 * work.expected_error(precision), variant
