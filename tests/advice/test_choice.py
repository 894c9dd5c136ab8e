import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from precadvisor import Candidate, Finding, NoAnswer
from precadvisor.advice.choose import GUESS, choose
from precadvisor.advice.plan import plan_trials
from precadvisor.core.precisions import FOUR_BIT, PRECISIONS, QUANTISED, accuracy_rank
from precadvisor.core.results import setting_of
from precadvisor.core.trial import Trial
from tests.advice.cases import advise, candidate, make_case, rules_of


@pytest.mark.parametrize(
    ("fp32", "fp16", "bf16", "pick"),
    [(100, 220, 220, "fp32"), (100, 92, 95, "fp32"), (100, 50, 47, "fp16"), (100, 50, 40, "bf16")],
)
def test_the_most_accurate_precision_within_ten_percent_wins(fp32, fp16, bf16, pick):
    advice = advise("fft2d", {"cufft fp64": 200, "cufft fp32": fp32, "cufft fp16": fp16, "cufft bf16": bf16})
    assert (advice.library, advice.precision, advice.best.evidence) == ("cufft", pick, "measured")
    assert advice.best.speedup == fp32 / advice.best.seconds


def test_fp64_competes_when_asked_for_needed_or_clearly_the_fastest():
    trials = {"cufft fp64": 1.9, "cufft fp32": Trial(seconds=2, error=3e-7)}
    assert advise("fft2d", trials).precision == "fp32"
    assert advise("fft2d", trials, precisions=["fp32", "fp64"]).precision == "fp64"
    assert advise("fft2d", trials, tolerance=1e-9).precision == "fp64"
    assert advise("fft2d", trials | {"cufft fp64": 1.7}).precision == "fp64"
    assert advise("fft2d", trials | {"cufft fp64": 1.7}, precisions="fp32").precision == "fp32"


def test_eight_bits_compete_only_when_asked_for_or_given_a_tolerance():
    trials = {"cublas fp32": 10, "cublas fp16": 2, "cublas int8": Trial(seconds=1, error=0.005)}
    assert advise("gemm", trials).precision == "fp16"
    assert advise("gemm", trials, tolerance=0.01).precision == "int8"


def test_a_guess_never_beats_a_trial():
    advice = advise("fft1d", {"cufft fp32": 1.0})
    assert candidate(advice, "cufft fp16").seconds < 0.1
    assert advice.precision == "fp32"


def test_with_no_best_the_accessors_raise():
    advice = advise("fft2d", shape="680x680", precisions="fp16")
    assert (advice.best, advice.snippet, advice.baseline.precision) == (None, None, "fp32")
    with pytest.raises(NoAnswer, match="No allowed setting can run"):
        _ = advice.precision


def test_a_wrapper_is_estimated_from_the_library_that_it_calls():
    advice = advise("fft2d", {"cufft fp32": 1e-3, "cufft fp16": 8e-4, "cufft bf16": 4e-4})
    in_torch = advice.best_by_library["torch"]
    assert (advice.precision, in_torch.precision, in_torch.seconds, in_torch.evidence) == (
        "bf16",
        "fp16",
        8e-4,
        "estimated",
    )


def planned(*arguments, **keywords):
    return {plan.setting.library for plan in plan_trials(make_case(*arguments, **keywords))}


def test_a_quick_answer_imports_a_framework_only_when_it_must():
    assert planned("fft2d", installed=["cufft", "cuda", "cupy", "torch"]) == {"cufft", "cuda"}
    assert planned("conv2d", kernel=7) == {"cuda", "npp", "cudnn"}
    assert planned("fft2d", libraries=["cufft", "torch"]) == {"cufft", "torch"}
    assert planned("fft2d", installed=["torch"]) == {"torch"}
    broken, wrappers = {"cufft fp32": Trial(failure="broken")}, ["cufft", "cupy", "torch"]
    assert planned("fft2d", broken, installed=wrappers) == set(wrappers)
    assert planned("fft2d", effort="thorough") == {"cufft", "cuda", "cupy", "vkfft", "torch"}
    assert planned("fft2d", effort="estimate") == set()


def test_no_framework_is_imported_for_fp64_on_fp32_arrays_unless_its_digits_are_needed():
    asked = {"shape": 2**24, "kernel": 4095}
    assert planned("conv1d", **asked, dtype="fp32") == {"cuda", "torch"}  # The baseline is torch's.
    assert "cupy" in planned("conv1d", **asked, dtype="fp32", tolerance=1e-8)


def test_a_kernel_that_cannot_run_keeps_no_framework_from_its_trial():
    def tries_torchs_overlap(taps):
        plans = plan_trials(make_case("conv1d", shape=2**24, kernel=taps))
        return "torch fp32 (overlap)" in [str(plan.setting) for plan in plans]

    assert not tries_torchs_overlap(4095)
    assert tries_torchs_overlap(20000)  # Too many for a block of our own overlap-save.


def test_a_trial_cut_short_is_repeated_only_with_much_more_time():
    trials = {"cufft fp32": Trial(seconds=1, part="a part", part_reason="time", timeout=30)}
    assert planned("fft2d", trials, shape=680, real=True, precisions="fp32", timeout=40) == set()
    assert planned("fft2d", trials, shape=680, real=True, precisions="fp32", timeout=300) == {"cufft"}


def test_with_no_library_installed_the_answer_is_an_estimate_that_says_what_to_install():
    advice = advise("fft2d", shape="680x680", real=True, installed=[], on="GTX 1080")
    assert (advice.library, advice.best.installed, advice.best.evidence) == ("cufft", False, "estimated")
    assert rules_of(advice)["not-installed"].fix == "pip install nvidia-cufft-cu12"


@pytest.mark.parametrize("on", ["Zen 4", "Skylake-SP", "Sapphire Rapids"])
@pytest.mark.parametrize("shape", ["1080x1920", "1024x1024"])
def test_a_clearly_faster_missing_library_is_named_but_does_not_compete(on, shape):
    advice = advise("fft2d", {"numpy fp32": 1.0}, installed=["numpy"], on=on, shape=shape)
    assert advice.library == "numpy"
    assert rules_of(advice)["not-installed"].fix == "pip install scipy"


QUESTIONS = st.sampled_from(
    [
        {"workload": "fft2d", "shape": (256, 256), "batch": 64},
        {"workload": "fft1d", "shape": 44100, "real": True},
        {"workload": "gemm", "shape": (4095, 4095, 4095)},
        {"workload": "gemm", "shape": (2048, 2048, 2048)},
        {"workload": "conv2d", "shape": (64, 64), "in_channels": 64, "out_channels": 64},
        {"workload": "conv2d", "kernel": 7},
        {"workload": "elementwise"},
        {"workload": "attention"},
        {"workload": "cnn", "batch": 32},
        {"workload": "llm-decode"},
    ]
)
DEVICES = st.sampled_from(
    [
        "H200",
        "RTX 4090",
        "GTX 1080",
        "Tesla P100",
        "Tesla K80",
        "Jetson Nano",
        "Sapphire Rapids",
        "Cortex-A53",
    ]
)


@settings(derandomize=True, max_examples=70, deadline=None)
@given(QUESTIONS, DEVICES, st.integers(-12, 0), st.integers(1, 3))
def test_invariants(question, device, exponent, tighter_by):
    loose, tight = (
        advise(**question, on=device, tolerance=10.0**e) for e in (exponent, exponent - tighter_by)
    )
    if loose.best:
        assert loose.best.status == "ok"
        assert loose.best.error <= loose.tolerance
    else:  # Only a whole model has no FP64 to fall back on.
        assert ("model" in loose.workload, tight.best) == (True, None)
    assert {c.precision for c in loose.candidates} >= set(PRECISIONS) - set(FOUR_BIT)
    assert all(c.findings for c in loose.candidates if c.status != "ok")
    assert json.loads(json.dumps(loose.to_dict(), allow_nan=False)) == loose.to_dict()
    if tight.best:
        assert accuracy_rank(tight.precision) <= accuracy_rank(loose.precision)
        assert tight.tolerance > 1e-5 or tight.precision in ("fp32", "fp64")


TRIALS = st.builds(
    lambda **fields: Trial(**fields),  # Given the class, Hypothesis would make up its other fields too.
    seconds=st.sampled_from([1.0, 1.05, 1.12, 1.2, 3.0]),  # Either side of a tie.
    error=st.integers(-9, 0).map(lambda exponent: 3 * 10.0**exponent),
    finite=st.sampled_from([True, True, False]),
) | st.just(Trial(failure="broken"))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.fixed_dictionaries({f"cublas {p}": TRIALS for p in PRECISIONS}), st.integers(-6, 0), st.integers(1, 3)
)
def test_invariants_whatever_was_measured(trials, exponent, tighter_by):
    loose, tight = (
        advise("gemm", trials, libraries="cublas", installed=["cublas"], tolerance=10.0**e)
        for e in (exponent, exponent - tighter_by)
    )
    for advice in (loose, tight):
        json.dumps(advice.to_dict(), allow_nan=False)
        assert advice.best is None or (advice.best.status == "ok" and advice.best.error <= advice.tolerance)
    if loose.best and tight.best:  # On some data, a narrower type has the smaller error.
        as_wide = accuracy_rank(tight.precision) <= accuracy_rank(loose.precision)
        assert as_wide or tight.best.error < loose.best.error


def test_a_scale_that_was_edited_in_a_profile_is_not_advised():
    edited = {"cublas fp16": Trial(seconds=1, finite=False, scale=-1, scaled_error=0)}
    half = candidate(advise("gemm", edited, libraries="cublas", installed=["cublas"]), "cublas fp16")
    assert (half.status, half.scale) == ("inaccurate", None)


@pytest.mark.parametrize(
    "trial", [Trial(failure="broken"), Trial(seconds=1, finite=False), Trial(seconds=1, error=0.5)]
)
def test_no_estimate_brings_back_what_a_trial_refuted(trial):
    advice = advise("cnn", {"torch fp16": trial}, precisions="fp16")
    assert advice.best is None
    assert not any(advice.best_by_library.values())


def test_a_library_with_no_record_is_listed_and_picked_only_by_name():
    question = {"model": "yolov8n", "on": "Raspberry Pi 5"}
    advice = advise("cnn", **question)
    assert "unrecorded-library" in rules_of(candidate(advice, "tvm fp16 tuned"))
    assert advice.library != "tvm"
    assert advise("cnn", **question, libraries="tvm").library == "tvm"


def test_where_nothing_wider_fits_eight_bits_are_ok_with_a_warning():
    question = {"model": "llama-3.1-8b", "on": "RTX 3060"}
    advice = advise("llm-decode", **question)
    assert advice.precision in ("int8", "fp8")
    assert rules_of(advice.best)["narrow-by-need"].severity == "warning"
    assert "the highest precision that fits in the 12.2 GB that is free" in advice.headline
    strict = advise("llm-decode", **question, tolerance=1e-3)
    assert strict.headline.startswith("No setting that fits in the 12.2 GB that is free is accurate to 0.001")


def test_a_model_that_cannot_fit_gets_no_pick_or_says_what_it_needs():
    advice = advise("llm-decode", model="llama-3.1-70b", on="Jetson Orin NX 16GB")
    assert (advice.best, "does not fit in the 14.8 GB that is free" in advice.headline) == (None, True)
    assert "possible only with" in advise("llm-decode", model="llama-3.1-70b", on="Zen 4").headline


CANDIDATES = st.builds(
    Candidate,
    library=st.sampled_from(["cublas", "torch", "cupy"]),
    precision=st.sampled_from(list(PRECISIONS)),
    status=st.sampled_from(["ok", "ok", "ok", "inaccurate"]),
    seconds=st.sampled_from([1.0, 1.05, 1.12, 1.2, 3.0]),
    error=st.sampled_from([1e-15, 1e-7, 1e-4, 1e-3]),
    findings=st.sampled_from([(), (), (Finding(GUESS, "info", ""),)]),
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(CANDIDATES, max_size=10, unique_by=setting_of), st.data(), st.sampled_from([None, 0.01]))
def test_the_rules_of_choice_hold_over_random_candidates(candidates, data, tolerance):
    tried = [c for c in candidates if c.library == "torch" and data.draw(st.booleans())]
    case = make_case("gemm", {f"torch {c.precision}": c.seconds for c in tried}, tolerance=tolerance)
    pick = choose(case, candidates)
    ok = [c for c in candidates if c.status == "ok"]
    usual = [c for c in ok if c.precision != "fp64" and (tolerance or c.precision not in QUANTISED)]
    if pick is None:
        assert not usual
        return
    assert pick in ok
    assert choose(case, candidates[::-1]).seconds == pick.seconds

    def standing(c):
        return 3 if c in tried else 2 if not c.findings else c.library == "cublas"

    assert all(standing(c) <= standing(pick) for c in usual)
    equals = [c for c in ok if standing(c) == standing(pick)]
    assert not [c for c in equals if c.seconds * 1.1 < pick.seconds and c.error < pick.error]
    rivals = [c for c in usual if c in equals]
    assert all(pick.seconds <= 1.1 * c.seconds for c in rivals)
    for rival in (c for c in rivals if c.seconds <= pick.seconds):
        assert (accuracy_rank(pick.precision), pick.seconds) <= (
            accuracy_rank(rival.precision),
            rival.seconds,
        )
    if pick not in usual and pick.precision != "fp64":  # Eight bits that nobody asked for must earn it.
        assert any(pick.seconds * 1.1 < c.seconds and pick.error < c.error for c in ok)
