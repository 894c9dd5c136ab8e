"""The type of the caller's arrays is part of the question, and casts count."""

import numpy as np
import pytest

import precadvisor
from precadvisor.advice.conclude import conclude
from precadvisor.advice.on_arrays import plan_casts
from precadvisor.core.results import setting_of
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Trial
from tests.advice.cases import candidate, make_case, rules_of

FP16_FROM_FP32 = Setting("cublas", "fp16")._replace(cast_from="fp32")


def gemm_case(fp16_seconds):
    trials = {"cublas fp32": Trial(seconds=3e-3, error=1e-6), "cublas fp16": Trial(fp16_seconds, error=4e-4)}
    return make_case("gemm", trials, shape=4096, installed=["cublas"])


def test_casts_are_timed_only_where_they_promise_a_gain():
    assert [plan.setting for plan in plan_casts(gemm_case(2e-4))] == [FP16_FROM_FP32]
    assert plan_casts(gemm_case(2.7e-3)) == []


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (5e-4, "On fp32 arrays the best is cuBLAS in fp16, 6.0× as fast, casts included."),
        (4e-3, "On fp32 arrays there is no gain, so keep to the plain call."),
    ],
)
def test_the_headline_gives_the_gain_for_stored_data_and_for_fp32_arrays(seconds, words):
    case = gemm_case(2e-4)
    case = case.with_trials(case.trials | {FP16_FROM_FP32: Trial(seconds=seconds, error=4e-4)})
    headline = conclude(case).headline
    assert "15× as fast as cuBLAS in fp32 if you store your data in fp16" in headline
    assert words in headline


def test_an_estimate_for_a_named_device_counts_casts():
    stored, cast = (
        precadvisor.recommend("elementwise", shape=1 << 26, device="A100", dtype=dtype)
        for dtype in (None, np.float32)
    )
    assert (stored.precision, cast.precision) == ("fp16", "fp32")
    assert candidate(cast, "torch fp16").seconds > cast.best.seconds > stored.best.seconds
    assert setting_of(stored.on_arrays["fp32"].best) == setting_of(cast.best)


def test_fp64_arrays_get_a_tight_tolerance_and_hear_what_a_loose_one_gains():
    tight = precadvisor.recommend("gemm", shape=4096, device="H100", dtype="float64")
    loose = precadvisor.recommend("gemm", shape=4096, device="H100", dtype="float64", tolerance=0.01)
    assert (tight.tolerance, tight.precision, tight.baseline.precision) == (1e-5, "fp32", "fp64")
    assert "looser-tolerance" in rules_of(tight)
    assert loose.precision not in ("fp64", "fp32")
    assert "looser-tolerance" not in rules_of(loose)


def test_a_plain_cast_is_never_advised_for_products_that_leave_its_range():
    advice = precadvisor.recommend("gemm", shape=512, device="Zen 4", max_abs=1e-21)
    assert advice.precision == "fp64"
    assert advice.dtype("numpy") == np.float64
