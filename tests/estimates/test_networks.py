"""Advice on models for devices that are only named."""

import subprocess
import sys

import pytest

import precadvisor
from precadvisor.api.question import parse_question
from precadvisor.catalog.targets import resolve_target
from precadvisor.core.setting import Setting
from precadvisor.estimates.estimator import Estimator
from precadvisor.libraries import Runners, libraries_for
from tests.workloads.networks import finding


def fastest(advice, precision):
    return min((c for c in advice.candidates if c.precision == precision), key=lambda c: c.seconds or 1e9)


def gain(workload, device, library, precision="fp16", over="fp32", **question):
    advice = precadvisor.recommend(workload, device=device, libraries=library, **question)
    return fastest(advice, over).seconds / fastest(advice, precision).seconds


@pytest.mark.parametrize("device", ["Tesla V100", "H100"])
def test_eager_fp16_loses_at_batch_1_and_wins_at_64(device):
    assert gain("cnn", device, "torch") < 1
    assert gain("cnn", device, "torch", batch=64) > 2
    advice = precadvisor.recommend("cnn", device=device, libraries="torch")
    assert "launch-bound" in finding(advice, "model-launch-bound")
    assert "resnet50 stands in" in finding(advice, "model-assumed")
    assert not any("cuda_graph" in (candidate.variant or "") for candidate in advice.candidates)


def test_tensorrt_gains_at_batch_1():
    assert 1.5 < gain("cnn", "Tesla V100", "tensorrt") < 3


def step_seconds(model, device, *settings, **question):
    workload = parse_question(None, model=model, training=True, **question).workload
    estimator = Estimator(Runners(workload, resolve_target(device).profile.devices[0], {}), [], "device")
    return [estimator.estimate(Setting.parse("torch", *each.split())).seconds for each in settings]


@pytest.mark.parametrize("model", ["resnet50", "mobilenet-v2", "vit-small"])
def test_mixed_precision_costs_a_step_that_the_host_bounds_next_to_nothing(model):
    wide, mixed = step_seconds(model, "A100", "tf32", "bf16 autocast", batch=4)
    assert mixed < 1.1 * wide


def test_fp8_training_pays_on_wide_layers_and_not_on_narrow_ones():
    settings = "bf16 autocast+compiled", "fp8 autocast+torchao"
    half, eight = step_seconds("llama-3.1-8b", "H100", *settings, shape=8192)
    assert 1.1 < half / eight < 1.5  # torchao's documentation gives 1.25.
    half, eight = step_seconds("vit-small", "H100", *settings, batch=64)
    assert half < eight


def test_a_language_model_trains_its_head_too():
    passing, training = (
        parse_question("transformer", model="gpt2", shape=16, training=each).workload
        for each in (False, True)
    )
    assert training.operations / 3 - passing.operations == pytest.approx(2 * 16 * 768 * 50257, rel=0.01)


def test_records_of_a_gpu_do_not_narrow_its_range_for_training():
    def width(training):
        question = {"device": "RTX 3090", "libraries": "torch", "batch": 100, "training": training}
        low, high = fastest(precadvisor.recommend("cnn", **question), "fp16").seconds_range
        return high / low

    assert width(True) > 1.2 * width(False)


def test_packed_fp16_helps_tensorrt_and_not_torch():
    assert (
        gain("cnn", "Tesla P100", "torch", batch=32) < 1.1 < gain("cnn", "Tesla P100", "tensorrt", batch=32)
    )


def test_weight_only_int8_speeds_up_decoding():
    assert gain("llm-decode", "RTX 4090", "torch", "int8", "bf16", model="llama-2-7b") > 1.3


def test_the_kv_cache_counts_towards_memory():
    question = {"model": "llama-2-7b", "device": "RTX 4090", "libraries": "torch", "shape": 4000}
    advice = precadvisor.recommend("llm-decode", **question)
    assert fastest(advice, "fp32").status == "unsupported"
    # 2 × 32 layers × 4096 values × 4000 tokens × 2 bytes
    assert "KV cache 2.10 GB, which fits" in finding(advice, "model-memory")
    assert "does not fit" in finding(precadvisor.recommend("llm-decode", batch=8, **question), "model-memory")


def test_a_model_trained_in_bf16_is_kept_from_fp16():
    def half(**question):
        return fastest(precadvisor.recommend("transformer", device="A100", **question), "fp16")

    assert half().status == "ok"
    assert half(trained_in="bfloat16").status == half(model="gemma-3-1b-it").status == "inaccurate"
    assert half(model="llama-3.2-1b").status == "ok"
    assert "can overflow" in finding(half(model="llama-3.2-1b"), "trained-in-bf16")
    assert half(model="llama-3.2-1b", trained_in="bf16").status == "inaccurate"


def test_gtx_16_cards_are_warned_of_nans():
    advice = precadvisor.recommend("cnn", device="GTX 1650", libraries="torch", batch=8)
    assert advice.precision == "fp32"
    assert "NaNs" in finding(fastest(advice, "fp16"), "gtx16-nan")


def test_int8_needs_calibration_and_bf16_needs_ampere():
    advice = precadvisor.recommend("cnn", device="Tesla T4", tolerance=0.1, batch=8)
    assert "calibration" in finding(advice.best, "int8-calibration")
    assert {c.status for c in advice.candidates if c.precision == "bf16"} == {"unsupported"}


@pytest.mark.parametrize("device", ["H100", "Graviton3"])
@pytest.mark.parametrize("workload", ["cnn", "transformer", "llm-decode"])
def test_every_python_snippet_compiles(workload, device):
    named = {"model": "gpt2"} if workload == "llm-decode" else {}
    work, target = parse_question(workload, **named).workload, resolve_target(device).profile.devices[0]
    runners = [library.runner(work, target) for library in libraries_for(work, target.kind)]
    assert len(runners) >= 3
    for runner in (runner for runner in runners if runner.library != "llama.cpp"):
        for setting in runner.settings():
            compile(str(runner.snippet(setting, "python")), str(setting), "exec")


def test_an_estimate_imports_nothing_heavy():
    program = (
        "import sys, precadvisor; precadvisor.recommend('llm-decode', model='gpt2', device='Tesla T4');"
        "print(*{'torch', 'numpy', 'pydantic', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
