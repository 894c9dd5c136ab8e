"""Whole answers, measured on this machine."""

import getpass
import json
import platform
import subprocess
import sys

import numpy as np
import pytest

import precadvisor
from tests.advice.cases import candidate, rules_of
from tests.optional import require_module

RNG = np.random.default_rng(0)
IMAGE = RNG.integers(0, 256, (512, 512), np.uint8)


def test_the_json_has_the_promised_fields():
    plain = precadvisor.recommend(
        "fft2d", shape=(64, 32), batch=2, libraries="numpy", precisions="fp32"
    ).to_dict()
    assert plain["schema_version"] == 1
    assert plain["workload"] == {"name": "fft2d", "shape": [64, 32], "batch": 2, "real": False}
    assert set(plain) >= {
        "device",
        "tolerance",
        "complete",
        "baseline",
        "best_by_library",
        "candidates",
        "findings",
        "snippet",
    }
    assert set(plain["best"]) >= {
        *(
            "library",
            "precision",
            "variant",
            "installed",
            "status",
            "evidence",
            "source",
            "seconds",
            "spread",
        ),
        *(
            "speedup",
            "speedup_range",
            "error",
            "error_evidence",
            "error_data",
            "safe_max_abs",
            "scale",
            "findings",
        ),
    }
    assert plain["best"] == plain["baseline"] == plain["best_by_library"]["numpy"]
    assert (plain["best"]["evidence"], plain["best"]["speedup"]) == ("measured", 1)
    assert 1e-8 < plain["best"]["error"] < 1e-6
    assert plain["best"]["noise_floor_db"] == pytest.approx(20 * np.log10(plain["best"]["error"]))


def test_a_stored_answer_starts_no_process_and_imports_nothing_heavy():
    # Measurements are kept even if this machine is busy with other tests.
    keep = """
from precadvisor.trials import log, peaks
peaks.DISTURBED, log.worth_keeping = "", lambda trial: not trial.provisional
"""
    ask = """
import sys, precadvisor
print(precadvisor.recommend("gemm", shape="64x64x64", libraries="numpy").best.seconds, *sys.modules)
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], text=True).split() for code in (keep + ask, ask)
    )
    assert first[0] == second[0]
    assert not {
        "numpy",
        "charset_normalizer",
        "jinja2",
        "onnx",
        "pydantic",
        "typer",
        "rich",
        "cuda",
        "pynvml",
        "psutil",
        "subprocess",
        "torch",
    } & set(second)
    if sys.platform == "linux":  # Elsewhere platformdirs may import them.
        assert not {"shutil", "tempfile"} & set(second)
    assert not {"numpy", "cuda", "pynvml", "llvmlite"} & set(first)


def test_a_profile_names_no_host_user_or_path():
    text = json.dumps(precadvisor.probe().to_dict())
    assert json.loads(text)["devices"][0]["peaks"]
    assert not any(
        secret in text for secret in (f'"{platform.node()}"', f'"{getpass.getuser()}"', sys.prefix, "uuid")
    )


def test_overflow_on_the_users_data_comes_with_a_scale_that_cures_it():
    a, b = RNG.integers(0, 256, (2, 64, 64))
    half = candidate(precadvisor.recommend("gemm", sample=(a, b), libraries="numpy"), "numpy fp16")
    assert (half.status, half.error, half.error_data) == ("inaccurate", None, "sample")
    assert "overflows on your data" in rules_of(half)["overflow"].message
    cured = ((a * half.scale).astype(np.float16) @ b.astype(np.float16)).astype(float) / half.scale
    assert np.linalg.norm(cured - a @ b) / np.linalg.norm(a @ b) < 1e-3


def test_underflow_on_the_users_data_comes_with_a_scale_too():
    tiny = RNG.standard_normal((2, 1000)) * 1e-9
    half = candidate(
        precadvisor.recommend("elementwise", sample=tuple(tiny), dtype="fp16", libraries="numpy"),
        "numpy fp16",
    )
    assert (half.status, half.error, "underflow" in rules_of(half)) == ("inaccurate", 1, True)
    assert half.scale > 1e6


def test_a_sample_that_passed_overrides_the_worst_case():
    sample = RNG.standard_normal((32, 256)) * 30
    half = candidate(
        precadvisor.recommend("gemm", sample=sample, max_abs=200, dtype="fp16", libraries="numpy"),
        "numpy fp16",
    )
    assert (half.status, half.safe_max_abs < 30) == ("ok", True)


def test_a_large_mean_can_ruin_even_fp32(tmp_path):
    np.save(tmp_path / "offset.npy", (1e7 + RNG.standard_normal((3, 64, 64))).astype(">f8"))
    advice = precadvisor.recommend("fft2d", sample=tmp_path / "offset.npy", real=True, libraries="numpy")
    assert (advice.precision, candidate(advice, "numpy fp32").status) == ("fp64", "inaccurate")


def test_a_sample_of_one_item_fills_a_batch():
    advice = precadvisor.recommend("fft1d", sample=np.exp(1j * np.arange(256)), batch=5, libraries="numpy")
    single = candidate(advice, "numpy fp32")
    assert (single.error_data, single.error < 1e-6) == ("sample", True)


def test_torch_is_tried_on_the_cpu_and_its_snippet_runs_in_a_fresh_process():
    require_module("torch")
    advice = precadvisor.recommend("attention", shape="64x32", device="cpu", timeout=120)
    assert (advice.library, candidate(advice, "torch bf16").error_evidence) == ("torch", "measured")
    assert "torch.Size([1, 8, 64, 32])" in subprocess.check_output(
        [sys.executable, "-c", advice.snippet], text=True
    )


@pytest.mark.gpu
def test_an_image_overflows_the_half_fft_and_the_scale_cures_it():
    half = candidate(precadvisor.recommend("fft2d", sample=IMAGE, dtype="fp16"), "cufft fp16")
    assert (half.status, "overflow" in rules_of(half)) == ("inaccurate", True)
    scaled = candidate(precadvisor.recommend("fft2d", sample=IMAGE * half.scale, dtype="fp16"), "cufft fp16")
    assert (scaled.status, scaled.error_data, scaled.error < 1e-2) == ("ok", "sample", True)


@pytest.mark.gpu
def test_a_mean_of_1000_ruins_bf16_although_its_zero_frequency_bin_is_right():
    advice = precadvisor.recommend("fft2d", sample=1000 + RNG.standard_normal((512, 512)), tolerance=0.01)
    assert [candidate(advice, f"cufft {p}").status for p in ("fp32", "bf16")] == ["ok", "inaccurate"]
    assert advice.precision != "bf16"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "question",
    [{"workload": "gemm"}, {"workload": "conv2d", "shape": "64x64", "in_channels": 64, "out_channels": 64}],
)
def test_a_tight_tolerance_rules_out_tf32_and_16_bits(question):
    advice = precadvisor.recommend(**question, tolerance=1e-5)
    # With tensor cores for FP64, that can be as fast as FP32.
    passed = [c for c in advice.candidates if c.status == "ok" and c.error_evidence == "measured"]
    assert {c.precision for c in passed} - {"fp64"} == {"fp32"}
    assert advice.precision in ("fp32", "fp64")


@pytest.mark.gpu
def test_copies_are_counted_and_the_cpu_then_competes():
    question = {"workload": "fft1d", "shape": 64, "libraries": ["cufft", "numpy"], "data_on": "host"}
    on_gpu = precadvisor.recommend(**question, device="cuda:0")
    assert "Copies to and from the GPU take" in rules_of(on_gpu)["host-copies"].message
    assert "best is" in precadvisor.recommend(**question).findings[0].message


@pytest.mark.gpu
def test_a_batch_larger_than_the_gpu_is_tried_in_part():
    best = precadvisor.recommend("fft2d", shape="2048x2048", batch=20_000).best
    assert (best.evidence, best.source.startswith("scaled from a trial")) == ("estimated", True)
