"""Wide products from narrow arithmetic are advised where they gain, and only there."""

from dataclasses import replace

import pytest

from precadvisor.advice.conclude import conclude
from precadvisor.core.results import setting_of
from precadvisor.core.trial import Installation
from tests.advice.cases import advise, candidate, make_case, rules_of
from tests.advice.test_headline import screen


def pick(**keywords):
    return str(setting_of(advise("gemm", installed=(), **keywords).best))


@pytest.mark.parametrize(("gpu", "published"), [("RTX 5080", 10.2 / 0.84), ("RTX 4090", 6.8 / 0.62)])
def test_a_geforce_emulates_fp64_with_about_the_published_gain(gpu, published):
    advice = advise("gemm", on=gpu, installed=(), shape=8192, dtype="fp64", tolerance=1e-12)
    assert (advice.best.variant, advice.best.evidence) == ("emulated", "estimated")
    assert advice.best.speedup == pytest.approx(published, rel=0.25)
    assert "64× as fast" in rules_of(advice)["slow-fp64"].message


@pytest.mark.parametrize("gpu", ["H100", "H200", "A100"])
def test_a_gpu_with_fp64_tensor_cores_does_not_emulate(gpu):
    assert pick(on=gpu, shape=8192, dtype="fp64", tolerance=1e-12) == "cublas fp64"


def test_an_old_cublas_cannot_emulate():
    case = make_case("gemm", on="RTX 4090", dtype="fp64")
    advice = conclude(replace(case, installations={"cublas": Installation("12.9.1")}))
    assert (
        "needs cuBLAS 13.1" in rules_of(candidate(advice, "cublas fp64 emulated"))["cublas-emulation"].message
    )


@pytest.mark.parametrize(
    ("gpu", "shape", "splits"),
    [
        ("H100", 8192, True),
        ("H200", "3000x4000x5000", True),
        ("H100", 256, False),
        ("H100", "256x256x65536", False),
        ("RTX 4090", 8192, False),
    ],
)
def test_fp32_is_split_only_where_that_gains(gpu, shape, splits):
    assert (pick(on=gpu, shape=shape, dtype="fp32", tolerance=1e-5) == "cuda fp32 (split)") == splits


@pytest.mark.parametrize(("gpu", "gains"), [("RTX 4060", True), ("A100", False), ("L40S", False)])
def test_fp16_sums_are_advised_only_where_fp32_sums_run_at_half_rate(gpu, gains):
    assert (pick(on=gpu, shape=4096, dtype="fp16") == "cublas fp16 (half-sums)") == gains


@pytest.mark.parametrize(
    ("gpu", "unknowns", "wanted"),
    [
        ("H100", 16384, "cusolver fp64 (refined-split)"),
        ("H100", 512, "cusolver fp64"),
        ("T4", 4096, "cusolver fp64 (refined)"),
        ("Jetson Nano", 4096, "cupy fp64 (refined)"),  # Its cuSOLVER is too old to be called directly.
    ],
)
def test_a_gpu_solve_is_refined_only_where_that_gains(gpu, unknowns, wanted):
    advice = advise("solve", on=gpu, installed=(), shape=unknowns, dtype="fp64", tolerance=1e-12)
    assert str(setting_of(advice.best)) == wanted


def test_a_tolerance_that_was_given_is_not_called_the_default():
    advice = advise("solve", on="H100", installed=(), shape=16384, dtype="fp64", tolerance=1e-12)
    assert "; the tolerance of 1e-12 is waived for fp64." in screen(advice)


def test_an_orins_cpu_is_named_as_faster_in_fp64():
    finding = rules_of(advise("gemm", on="AGX Orin", installed=(), shape=4096, precisions="fp64"))[
        "slow-fp64"
    ]
    assert "CPU should be faster" in finding.message
