import functools
import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import precadvisor
from precadvisor import BadInput, NoAnswer
from precadvisor.trials import metrics
from precadvisor.trials.metrics import Compared
from precadvisor.tuning.functions.costs import Costs, DataFlow
from precadvisor.tuning.functions.operations import Source
from precadvisor.tuning.functions.program import program_of
from precadvisor.tuning.functions.tracer import Survey, traced_function
from precadvisor.tuning.samples import SampleCall
from precadvisor.workloads.metric import Metric
from tests.cli.running import run
from tests.optional import require_module
from tests.tuning import functions
from tests.tuning.cases import error_of, lowered, normal, problems

pytestmark = pytest.mark.usefixtures("in_process")
WEIGHTS = np.linspace(1, 2, 500)
NOISE = np.random.default_rng().random(500)


@pytest.mark.parametrize("case", functions.CASES, ids=lambda case: case.function.__name__)
def test_the_right_step_is_named_and_the_result_holds_on_fresh_input(case):
    random = np.random.default_rng(0)
    *samples, fresh = (case.arguments(random, 0.03) for _ in range(3))
    advice = lowered(case.function, samples, case.tolerance)
    assert bool(problems(advice)) == bool(case.guilty)
    if case.guilty:
        assert any(f"`{name}` (functions.py:" in advice.findings[0].message for name in case.guilty)
    if advice.best:
        assert error_of(advice.function()(*fresh), case.function(*fresh)) <= case.tolerance


def test_the_source_keeps_its_comments_and_gains_the_fewest_casts():
    def smooth(x, gain=2.0):
        """Évite les pertes."""
        centred = x - x.mean()  # The offset goes.
        total = np.zeros(len(x[0]))
        for row in range(len(x)):
            total += centred[row] * WEIGHTS + np.sin(centred[row])
        return gain * total

    advice = lowered(smooth, normal(1e7))
    assert advice.snippet == (
        "import numpy as np\n\n"
        "# Verified to an error of 0.0001 (relative), only for calls like these:\n"
        "# - x: float64 (40, 500), up to 1e+07\n# - WEIGHTS: float64 (500,), up to 2\n"
        "# It uses your own WEIGHTS.\n\n"
        "WEIGHTS32 = WEIGHTS.astype(np.float32)\n\n\n"
        'def smooth(x, gain=2.0):\n    """Évite les pertes."""\n'
        "    centred = x - x.mean()  # The offset goes.\n"
        "    centred32 = centred.astype(np.float32)\n"
        "    total = np.zeros(len(x[0]), dtype=np.float32)\n    for row in range(len(x)):\n"
        "        total += centred32[row] * WEIGHTS32 + np.sin(centred32[row])\n"
        "    return (gain * total).astype(np.float64)\n"
    )
    first = advice.steps[0]
    assert (first.name, first.file, first.line) == ("centred", __file__, smooth.__code__.co_firstlineno + 2)
    assert (first.precision, first.problem, advice.best.overrides) == (
        "fp64",
        "cancellation",
        {"centred": "fp64"},
    )


def test_the_snippet_names_the_global_arrays_and_the_function_holds_them():
    x = np.random.default_rng(0).random((2, 500))
    advice = lowered(lambda x: x * NOISE, normal())
    assert "# It uses your own NOISE." in advice.snippet
    assert error_of(advice.function()(x), x * NOISE) < 1e-6


def test_the_statement_that_made_a_global_is_not_run_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text(
        "import numpy as np\n"
        'weights = np.asarray(np.memmap("weights.dat", "float64", "w+", shape=500))\n'
        "def project(x):\n    return x * weights\n"
    )
    names = runpy.run_path("script.py")
    names["weights"][:] = 3  # As training would.
    lowered(names["project"], normal())
    assert set(np.fromfile("weights.dat")) == {3}


def test_arrays_that_it_makes_promote_nothing():
    def ramp(x):
        return (x * np.arange(x.shape[1]) + np.linspace(0, 1, x.shape[1])) @ np.eye(x.shape[1], 3)

    advice = lowered(ramp, normal())
    unconverted = advice.snippet.replace(".astype(np.float64)", "")
    exec(unconverted, scope := {})
    assert scope["ramp"](normal()[0]).dtype == np.float32
    assert advice.best.overrides == {"linspace": "fp64"}  # Only its result is cast.


@pytest.mark.parametrize(("scale", "problem"), [(1e25, "overflow"), (1e-25, "underflow")])
def test_a_step_out_of_range_is_named_with_its_numbers(scale, problem):
    def norm(x):
        doubled = 2 * x
        squares = doubled * doubled
        return np.sqrt(squares)

    advice = lowered(norm, [x * scale for x in normal()])
    assert (problems(advice)["squares"], advice.steps[0].precision) == (problem, "fp32")
    assert advice.steps[1].max_abs == pytest.approx(
        max((2 * x * scale).max() ** 2 for x in map(abs, normal()))
    )
    assert advice.findings[0].rule == f"step-{problem}"


def test_an_original_that_misses_the_tolerance_is_widened():
    samples = normal(1e3, dtype=np.float32)
    advice = precadvisor.tune(functions.variance, samples, tolerance=1e-3)
    result = advice.function()(samples[0])
    assert (advice.baseline.status, result.dtype) == ("inaccurate", np.float32)
    np.testing.assert_allclose(result, samples[0].var(axis=0, dtype=float), rtol=1e-3)


def test_a_named_device_gets_the_diagnosis_and_no_times():
    def energy(x):
        squares = x * x
        return np.log1p(squares)

    advice = precadvisor.tune(energy, normal(1e3, dtype=np.float32), device="RTX 4090")
    assert problems(advice)["squares"] == "overflow"
    assert {candidate.seconds for candidate in advice.candidates} == {None}


def test_a_sample_that_the_search_did_not_see_can_refute_it():
    def centre(x):
        return np.tanh(x - x.mean())

    def rules(advice):
        return [finding.rule for finding in advice.findings]

    easy, hard = normal(), normal(1e7)
    assert "too-few-samples" in rules(alone := lowered(centre, easy[:1]))
    assert "too-few-samples" not in rules(both := lowered(centre, [easy[0], *hard]))
    assert (problems(alone), problems(both)) == ({}, {"return": "cancellation"})


def test_a_loop_that_never_converges_in_fp32_is_stopped():
    def root(x):
        guess = x + 1
        while np.abs(guess * guess - x).max() > 1e-11:
            guess = (guess + x / guess) / 2
        return guess

    samples = [abs(x) + 1 for x in normal(size=20)]
    advice = precadvisor.tune(root, samples, tolerance=1e-3)
    assert "guess#2" in problems(advice)
    assert error_of(advice.function()(samples[0]), np.sqrt(samples[0])) < 1e-3


def test_a_branch_that_no_sample_takes_is_reported():
    def either(x, fast=True):
        if fast:
            return x * 2
        return x * 3

    [message] = [f.message for f in lowered(either, normal()).findings if f.rule == "lines-not-run"]
    assert f"test_functions.py:{either.__code__.co_firstlineno + 3}" in message


def _several(x, *, scale):
    values, vectors = np.linalg.eigh(x @ x.T)
    return {"values": values * scale, "size": len(x), "best": np.argmax(values), "mean": abs(vectors).mean()}


def test_keywords_and_several_results_keep_their_types():
    samples = [{"x": x, "scale": 3} for x in normal()]
    ours, theirs = (f(**samples[0]) for f in (lowered(_several, samples, 1e-2).function(), _several))
    assert all(error_of(ours[key], theirs[key]) < 1e-2 for key in theirs)


def _logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


@_logged
def _decomposed(x):
    gram = x @ x.T
    return np.linalg.slogdet(gram)


def test_a_decorator_and_a_named_tuple_are_kept():
    advice, [x, *_] = lowered(_decomposed, normal()), normal()
    assert advice.best.overrides == {"return": "fp64"}
    assert 0 < error_of(advice.function()(x).logabsdet, _decomposed(x).logabsdet) < 1e-4


@pytest.mark.parametrize(
    "target", [np.tanh, functools.partial(np.multiply, 3), eval("lambda x: x * x"), lambda x: np.exp(x) * x]
)
def test_any_callable_is_tuned(target):
    advice, [x, *_] = lowered(target, normal()), normal()
    assert (len(advice.steps), 0 < error_of(advice.function()(x), target(x)) < 1e-6) == (1, True)


def test_a_metric_of_the_users_own_decides():
    def worst(reference, output):
        return float(np.max(np.abs(output - reference) / np.abs(reference)))

    def difference(x):
        return np.tanh(x[1:] - x[:-1])

    assert [bool(problems(lowered(difference, normal(), metric=m))) for m in ("l2", worst)] == [False, True]


def test_an_argument_called_mask_hides_no_error_in_a_function():
    def blend(x, mask):
        gap = np.sqrt(x * x + 1.0) - x
        return np.where(mask, x / 1e4, gap * 2e4)

    random = np.random.default_rng(0)
    *samples, fresh = (
        {"x": random.uniform(9e3, 11e3, (40, 50)), "mask": random.random((40, 50)) < 0.5} for _ in range(3)
    )
    advice = lowered(blend, samples, 1e-3)
    assert problems(advice) == {"gap": "cancellation"}
    assert error_of(advice.function()(**fresh), blend(**fresh)) < 1e-3


@pytest.mark.parametrize("metric", ["top1", "kl"])
def test_top1_and_kl_pool_the_rows_of_all_the_samples_as_recommend_does(metric):
    def logits(x):
        return x * 1.0

    easy, hard = np.tile([1.0, 9.0], (1000, 1)), np.tile([1e9, 1e9 + 8], (10, 1))  # FP32 makes these a tie.
    samples = [easy, hard, easy]
    advice = lowered(logits, samples, 0.5, metric=metric)
    pooled = metrics.error_of(Metric(metric), [Compared([x], [x.astype(np.float32)]) for x in samples])
    assert (advice.best.overrides, advice.best.error) == ({}, pytest.approx(pooled))
    assert 0.001 < pooled < 0.01


def test_a_sparse_matrix_is_cast_like_an_array():
    def product(matrix, x):
        return matrix @ x

    matrix = scipy.sparse.random(50, 500, 0.1, "csr", random_state=0)
    samples = [(matrix, x) for x in normal(size=500)]
    advice = lowered(product, samples)
    assert "matrix = matrix.astype(np.float32)" in advice.snippet
    assert 0 < error_of(advice.function()(*samples[0]), product(*samples[0])) < 1e-5


def test_a_torch_function_gets_torchs_casts():
    require_module("torch")
    import torch

    def gaps(x):
        step = x[:, 1:] - x[:, :-1]
        return torch.softmax(step, -1) @ torch.ones(step.shape[1], 2, dtype=x.dtype) + step[:, :2]

    samples = [torch.from_numpy(x) for x in normal(1e7)]
    advice = lowered(gaps, samples)
    assert (advice.library, problems(advice), ".float()" in advice.snippet) == (
        "torch",
        {"step": "cancellation"},
        True,
    )
    assert error_of(advice.function()(samples[0]), gaps(samples[0])) < 1e-4


def _raises(x):
    return x[10**6]


@pytest.mark.parametrize(
    ("target", "said"),
    [
        (
            _raises,
            rf"raised IndexError.* at test_functions.py:{_raises.__code__.co_firstlineno + 1}, in `return x",
        ),
        (lambda x: x + np.random.random(), "different results for the same input"),
        (lambda x: "done", "returns no arrays"),
        (lambda x: sys.exit(3), "raised SystemExit"),
        (lambda x: len(x), "no floating-point work"),
        (lambda x: x * np.nan, "no finite"),
        (3, "the target must be"),
        ("nowhere.py:f", "there is no file"),
        ("json:nothing", "has no 'nothing'"),
    ],
)
def test_what_cannot_be_tuned_gets_one_clear_line(target, said):
    samples = normal()
    with pytest.raises(BadInput, match=said):
        precadvisor.tune(target, samples)
    assert np.array_equal(samples, normal())


def test_a_daemon_is_never_sent_code():
    with pytest.raises(BadInput, match="never runs your code"):
        precadvisor.tune(np.tanh, normal(), device="http://127.0.0.1:1")


def test_a_function_that_uses_an_object_is_not_saved(tmp_path):
    shape = np.polynomial.Polynomial([1, 2])
    advice = lowered(lambda x: shape(np.sin(x)), normal())
    with pytest.raises(NoAnswer, match="uses shape"):
        advice.save(tmp_path / "fast")
    assert (list(tmp_path.iterdir()), advice.function()(normal()[0]).dtype) == ([], np.float64)


PROGRAM = """import numpy as np
from scipy.special import erf

WINDOW = np.hanning(500)


def score(x, gain):
    centred = x - x.mean()  # <b>
    return erf(centred * WINDOW) * gain


if __name__ == "__main__":
    raise SystemExit("not when it is tuned")
"""


def test_the_command_prints_one_screen_draws_a_page_and_saves_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    (tmp_path / "own.py").write_text(PROGRAM)
    for number, x in enumerate(normal(1e7)):
        np.savez(f"{number}.npz", x=x, gain=2.0)
    asked = ["tune", "own.py:score", "--input", "0.npz", "--input", "1.npz", "--precision", "fp32"]
    status, out, err = run(*asked, "--save", "fast", "--html", "steps.html")
    assert (status, len(out.splitlines()) <= 24, max(map(len, out.splitlines())) <= 100) == (0, True, True), (
        err
    )
    assert out.startswith("Run score in fp32, with `centred` (own.py:8) in fp64.")
    assert any(
        line.split()[:2] == ["8", "fp64"] and "cancellation  centred = x" in line for line in out.splitlines()
    )
    page = (tmp_path / "steps.html").read_text(encoding="utf-8")
    assert (page.count("<circle"), "# &lt;b&gt;" in page, "<script" in page) == (2, True, False)
    check = (
        "import sys; sys.modules['precadvisor'] = None; sys.path.insert(0, 'fast');"
        "import own, run, numpy as np;"
        "call = dict(np.load('2.npz')); print(abs(run.load()(**call) - own.score(**call)).max())"
    )
    assert 0 < float(subprocess.check_output([sys.executable, "-c", check])) < 1e-5
    assert precadvisor.load("fast")(np.ones((1, 500)), 1).dtype == np.float64
    assert json.loads(run(*asked, "--json")[1])["best"]["overrides"] == {"centred": "fp64"}


def test_at_the_deadline_the_best_so_far_is_given(monkeypatch):
    monkeypatch.setattr("precadvisor.tuning.budget._SEARCHING_SHARE", 0)
    advice = precadvisor.tune(functions.kurtosis, normal(1e6))
    assert (advice.complete, advice.best, "time ran out" in advice.headline) == (False, advice.baseline, True)


def test_a_cast_that_costs_more_than_it_saves_is_left_out():
    def chain(x):
        return np.sin(x.sum(axis=0))

    source = Source(program_of(chain))
    traced_function(source, range(3))(survey := Survey(source), SampleCall((normal()[0],), {}))
    flow, low, wide = (
        DataFlow(survey.seen, survey.given),
        dict.fromkeys((0, 1), "fp32"),
        dict.fromkeys((0, 1), "fp64"),
    )
    seconds = {(0, "fp64"): 2e-5, (0, "fp32"): 1e-5, (1, "fp64"): 2e-5, (1, "fp32"): 1e-5}
    picks = [Costs(flow, frozenset([2]), seconds, each).cheapest(low, wide) for each in (1e-11, 1e-9, 1e-7)]
    assert picks == [low, {0: "fp64", 1: "fp32"}, wide]


def test_an_overflow_is_told_even_where_the_result_survives_it():
    def sigmoid(x):
        grown = np.exp(40 * x)
        return 1 / (1 + grown)

    def labels(x):
        grown = np.exp(40 * x)
        return grown > 0.5 * np.exp(x)

    soft, hard = (lowered(function, normal()) for function in (sigmoid, labels))
    assert (problems(soft), "`grown`" in soft.findings[0].message) == ({}, True)
    assert (soft.findings[0].severity, problems(hard)) == ("warning", {"grown": "overflow"})
