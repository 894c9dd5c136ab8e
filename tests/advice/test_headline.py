"""The first screen names the real reason for a missing answer, and every assumption that decides one."""

import pytest

import precadvisor
from precadvisor.advice.wording import describe
from precadvisor.cli.recommend import render_advice
from precadvisor.core.trial import Trial
from tests.advice.cases import advise, make_case


def screen(advice):
    return " ".join(render_advice(advice).split())


def advise_after(trial, workload, precisions=("fp32", "tf32", "fp16", "bf16"), **question):
    """Give the advice after every setting in those precisions has ended as the trial did."""
    settings = make_case(workload, **question).settings()
    return advise(
        workload,
        {str(s).replace("(", "").replace(")", ""): trial for s in settings if s.precision in precisions},
        **question,
    )


@pytest.mark.parametrize("failure", ["RuntimeError: shapes differ", 'Fail: "m.data" does not exist'])
@pytest.mark.parametrize("limits", [{}, {"tolerance": 0.01}])
def test_a_model_that_never_ran_is_headed_by_its_failure(failure, limits):
    advice = advise_after(Trial(failure=failure), "transformer", libraries="torch", **limits)
    assert advice.headline.startswith("The model failed to run")
    assert failure in advice.headline
    assert "accurate" not in screen(advice)
    assert not describe(advice).rows


def test_an_operation_whose_trials_all_failed_is_headed_by_the_failure():
    advice = advise_after(Trial(failure="it crashed"), "gemm", ("fp64", "fp32", "tf32", "fp16", "bf16"))
    assert advice.headline.startswith("Every trial failed to run")
    assert "it crashed" in advice.headline


def test_an_overflow_is_not_called_a_missed_tolerance():
    trial = Trial(seconds=1, finite=False, overflow_layer="blocks.3")
    advice = advise("cnn", {"torch fp16": trial}, precisions="fp16")
    assert advice.headline.endswith("fp16 overflows in layer blocks.3.")
    assert "can overflow fp16" in advise("fft2d", precisions="fp16", max_abs=1e9).headline


def test_a_missed_tolerance_gives_the_closest_error():
    advice = advise("fft2d", {"cufft fp16": Trial(seconds=1, error=0.04)}, precisions="fp16")
    assert advice.headline.endswith("The closest is cuFFT in fp16, with an error of 0.04.")


def test_a_pick_over_the_default_tolerance_is_not_said_to_meet_it():
    advice = precadvisor.recommend("llm-decode", model="llama-3.1-8b", device="RTX 4060")
    assert advice.best.error > advice.tolerance
    assert "the tolerance is" not in screen(advice)
    assert "the default tolerance of 0.01 is waived for int4" in screen(advice)
    assert "the tolerance is 0.01" in screen(precadvisor.recommend("gemm", device="RTX 4060"))


@pytest.mark.parametrize("workload", ["cnn", "transformer", "llm-decode"])
@pytest.mark.parametrize("device", ["GTX 1650", "RTX 4090 Ti", "sm_107", "Raspberry Pi 5", "RX 6500M"])
def test_stand_ins_are_on_the_first_screen(workload, device):
    advice = precadvisor.recommend(workload, device=device, batch=64)
    stand_ins = [finding.message for finding in advice.findings if "stands in" in finding.message]
    assert stand_ins
    assert all(message in screen(advice) for message in stand_ins)
