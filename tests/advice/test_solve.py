"""What an answer about a solve picks, and what it says about the digits."""

import numpy as np
import pytest

import precadvisor
from precadvisor import BadInput
from precadvisor.core.results import setting_of
from tests.advice.cases import advise, candidate, rules_of

TRIALS = {"numpy fp64": 2.0, "scipy fp64": 2.0, "scipy fp64 refined": 1.2, "scipy fp32": 1.0}


def ask(**keywords):
    return advise("solve", TRIALS, on="Zen 4", shape=4000, **keywords)


def test_fp64_arrays_get_refinement_and_never_a_bare_fp32_solve():
    advice = ask(dtype="fp64", tolerance=0.01)
    assert str(setting_of(advice.best)) == "scipy fp64 (refined)"
    assert "solve-in-lower-precision" in rules_of(candidate(advice, "scipy fp32"))
    without_type = ask()
    assert without_type.best.precision == "fp32"
    assert {each.precision for each in without_type.on_arrays["fp64"].candidates} == {"fp64"}


@pytest.mark.parametrize(("condition", "digits", "severity"), [(100, 14, "info"), (1e10, 4, "warning")])
def test_the_answer_says_how_many_digits_survive(condition, digits, severity):
    advice = ask(dtype="fp64", tolerance=1e-12, condition=condition)
    finding = rules_of(advice)["solve-digits"]
    assert (advice.best.precision, finding.severity) == ("fp64", severity)
    assert finding.message.startswith(f"About {digits} digits survive")


def test_refinement_is_not_offered_where_it_cannot_converge():
    advice = advise("solve", on="Zen 4", dtype="fp64", condition=1e9)
    assert candidate(advice, "scipy fp64 refined").status == "unsupported"


def test_a_sample_gives_the_size_and_its_own_digits(keep_when_busy):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.standard_normal((96, 96)))[0] for _ in range(2))
    a, b = left * np.geomspace(1, 1e-5, 96) @ right, rng.standard_normal(96)
    advice = precadvisor.recommend("solve", sample=(a, b), device="cpu", libraries="scipy")
    assert (advice.workload["shape"], advice.workload["rhs"]) == ([96], 1)
    assert rules_of(advice)["solve-digits"].message in {
        f"About {digits} digits survive with your matrix." for digits in (11, 12)
    }
    np.testing.assert_allclose(advice.function()(a, b), np.linalg.solve(a, b), rtol=1e-7)


@pytest.mark.parametrize(
    ("workload", "keywords", "message"),
    [
        ("solve", {"condition": 0.5}, "from 1 to 1e16"),
        ("solve", {"sample": np.ones((3, 4))}, "square matrix"),
        ("solve", {"sample": (np.eye(3), np.ones(4))}, "right-hand sides of 4 rows"),
        ("eigh", {}, "use tune"),
    ],
)
def test_bad_questions_name_the_cause(workload, keywords, message):
    with pytest.raises(BadInput, match=message):
        precadvisor.recommend(workload, **keywords)
