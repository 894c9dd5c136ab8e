"""Real trials on the CPU."""

import copy
import subprocess
import sys
import threading

import numpy as np
import pytest

import precadvisor
from tests.optional import require_module
from tests.workloads.networks import finding, run_snippet, save_cnn

PATIENT = {"device": "cpu", "timeout": 200, "libraries": "torch"}  # test_race.py has the runtimes together.
AS_ONNX = PATIENT | {"libraries": "onnxruntime"}


@pytest.fixture
def torch():
    require_module("torch")
    import torch

    torch.manual_seed(0)
    return torch


def test_a_pretrained_resnet_gets_measured_advice_and_a_snippet_that_runs(torch):
    require_module("transformers")
    from transformers import ResNetForImageClassification

    net, x = ResNetForImageClassification.from_pretrained("microsoft/resnet-50"), torch.randn(1, 3, 96, 96)
    advice = precadvisor.recommend("cnn", model=net, sample=x, precisions="fp32", **PATIENT)
    best = advice.best
    assert (best.library, best.evidence, best.error_evidence) == ("torch", "measured", "measured")
    assert 0 < best.error < 1e-4
    expected = net(x).logits
    torch.testing.assert_close(advice.apply(net)(x).logits, expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(
        run_snippet(advice)["prepare"](net, x)(x).logits, expected, rtol=1e-3, atol=1e-3
    )


def test_pretrained_minilm_gets_measured_advice_and_a_snippet_that_runs(tmp_path, monkeypatch):
    require_module("onnxruntime")
    require_module("huggingface_hub")
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    wanted = ("fp32", "fp16", "int8")  # Unasked, a large model is not tried in a type that the CPU emulates.
    advice = precadvisor.recommend(model=path, shape=32, tolerance=0.5, precisions=wanted, **AS_ONNX)
    tried = {c.precision: c for c in advice.candidates if c.evidence == "measured"}
    assert advice.best.evidence == "measured"
    assert set(tried) == set(wanted)
    assert 0 < tried["fp16"].error < 1e-2 < tried["int8"].error < 0.5
    monkeypatch.chdir(tmp_path)
    assert run_snippet(advice)["outputs"][0].shape == (1, 32, 384)


def test_the_first_layer_to_overflow_is_named_and_the_module_is_untouched(torch):
    class Notebook(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calm, self.norm = torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16)
            self.loud, self.last = torch.nn.Linear(16, 16), torch.nn.Linear(16, 4)
            torch.nn.init.constant_(self.loud.weight, 30000)

        def forward(self, x):
            return self.last(self.loud(self.norm(self.calm(x)).abs()))

    net, x = Notebook(), torch.randn(8, 16)
    before = copy.deepcopy(net.state_dict())
    advice = precadvisor.recommend("transformer", model=net, sample=x, **PATIENT)
    halves = [c for c in advice.candidates if (c.library, c.precision) == ("torch", "fp16")]
    halves = [c for c in halves if "compiled" not in (c.variant or "")]  # Only where FP16 is fast.
    assert [c.status for c in halves] == ["inaccurate"] * 2
    assert all("loud (Linear)" in finding(c, "overflow-layer") for c in halves)

    applied = advice.apply(net)
    assert applied(x).dtype == torch.float32
    assert advice.dtype("torch") != torch.float16
    assert net.training
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert not {p.data_ptr() for p in net.parameters()} & {p.data_ptr() for p in applied.parameters()}


def test_a_module_that_cannot_be_copied_is_estimated(torch):
    net = torch.nn.Conv2d(3, 8, 3)
    net.lock = threading.Lock()
    advice = precadvisor.recommend("cnn", model=net, sample=torch.zeros(1, 3, 8, 8), **PATIENT)
    assert advice.best.evidence == "estimated"
    assert "cannot be copied" in finding(advice, "model-not-tried")


def test_an_input_that_the_module_refuses_is_reported(torch):
    advice = precadvisor.recommend(
        "cnn", model=torch.nn.Conv2d(3, 4, 3), sample=torch.ones(1, 5, 9, 9), **PATIENT
    )
    assert "to have 3 channels" in finding(advice, "model-not-tried")


def test_training_is_tried_and_its_snippet_trains(torch):
    net, x = torch.nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8)
    advice = precadvisor.recommend("cnn", model=net, sample=x, training=True, precisions="fp16", **PATIENT)
    assert advice.best.evidence == "measured"
    assert "loss scaling" in finding(advice.best, "loss-scaling")
    assert 1e-5 < advice.best.error < 1e-2
    assert "stands in" in finding(advice.best, "what-ran")
    applied = advice.function()  # With no loss to train on, it is the module.
    applied(x).sum().backward()
    assert net.weight.grad.dtype == torch.float32

    before = net.weight.clone()
    run_snippet(advice)["train"](net, [(x, torch.zeros(2, 4, 6, 6))] * 8, torch.nn.functional.mse_loss)
    assert not torch.equal(net.weight, before)


def test_decoding_is_timed_from_a_config_with_estimated_errors(torch, tmp_path):
    require_module("transformers")
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2,'
        ' "intermediate_size": 64, "vocab_size": 100}'
    )
    advice = precadvisor.recommend("llm-decode", model=tmp_path, shape=16, precisions="fp32,bf16", **PATIENT)
    assert (advice.best.evidence, advice.best.error_evidence) == ("measured", "estimated")
    assert "random weights" in finding(advice, "model-errors")


def test_an_onnx_cnn_is_calibrated_and_its_overflow_located(tmp_path, monkeypatch):
    require_module("onnxruntime")
    folder = tmp_path / "it's $odd"
    folder.mkdir()
    save_cnn(folder / "loud.onnx", loudness=90000)
    sample = np.random.default_rng(0).random((2, 3, 8, 8))
    advice = precadvisor.recommend(
        "cnn", model=folder / "loud.onnx", sample=sample, precisions="fp16,int8", tolerance=0.1, **AS_ONNX
    )
    [half] = [c for c in advice.candidates if (c.library, c.precision) == ("onnxruntime", "fp16")]
    assert half.status == "inaccurate"
    assert "second (Conv)" in finding(half, "overflow-layer")
    assert (advice.precision, advice.variant, advice.best.evidence) == ("int8", "static", "measured")
    assert [file.name for file in folder.iterdir()] == ["loud.onnx"]
    monkeypatch.chdir(tmp_path)
    assert run_snippet(advice)["outputs"][0].shape == (2, 4, 6, 6)


def test_a_modules_digest_follows_its_weights_and_not_its_process(torch):
    program = (
        "import torch; from precadvisor.api.question import parse_question\n"
        "torch.manual_seed(0); net = torch.nn.Conv2d(3, 4, 3)\n"
        "digest = parse_question('cnn', model=net).workload.to_dict()['model_digest']"
    )
    here = {}
    exec(program, here)
    there = subprocess.run(
        [sys.executable, "-c", f"{program}; print(digest)"], capture_output=True, text=True
    )
    assert there.stdout.strip() == here["digest"]
    here["net"].bias.data += 1
    assert here["parse_question"]("cnn", model=here["net"]).workload.model.digest != here["digest"]
