import gc
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import precadvisor
from precadvisor.libraries import LIBRARIES
from tests.workloads.networks import finding, run_snippet, save_cnn

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")
REPLAY = torch.cuda.CUDAGraph.replay
PATIENT = {"device": "cuda:0", "timeout": 200, "libraries": "torch"}


def require_gpu_build(library):
    found = LIBRARIES[library].locate()
    if not (found and "gpu" in found.kinds):
        pytest.skip(f"needs a GPU build of {library}")


def small_cnn():
    nn = torch.nn
    layers = [
        layer for _ in range(6) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
    ]
    return nn.Sequential(*layers).eval()


def test_a_launch_bound_model_gets_a_graph_that_follows_its_input(tmp_path):
    net, x = small_cnn(), torch.randn(1, 8, 16, 16)
    advice = precadvisor.recommend("cnn", model=net, sample=x, precisions="fp32,fp16", **PATIENT)
    assert "cuda_graph" in advice.variant
    assert {c.status for c in advice.candidates if c.library == "torch"} == {"ok"}

    inputs = [torch.randn(1, 8, size, size) for size in (16, 16, 8, 9, 10, 11, 12)]
    applied = advice.apply(net)
    with torch.inference_mode():
        applied(x)
    for given, output in zip(inputs, [applied(given) for given in inputs], strict=True):
        torch.testing.assert_close(output, net(given), rtol=1e-2, atol=1e-2)

    output = run_snippet(advice)["prepare"](net, x)(inputs[0])
    torch.testing.assert_close(output.float().cpu(), net(inputs[0]), rtol=1e-2, atol=1e-2)

    saved, batches = (
        precadvisor.load(advice.save(tmp_path / "saved")),
        [*inputs[:2], torch.randn(3, 8, 16, 16)],
    )
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=REPLAY) as replay:
        outputs = [saved(given) for given in batches]
    assert replay.call_count == len(batches)
    torch.testing.assert_close(outputs, [net(given) for given in batches], rtol=1e-2, atol=1e-2)


def test_a_graph_keeps_attention_on_a_fused_kernel():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 6, "num_attention_heads": 2}
    net = transformers.BertModel(transformers.BertConfig(vocab_size=99, use_cache=False, **sizes))
    net, x = net.eval().cuda(), torch.randint(99, (2, 32)).cuda()
    advice = precadvisor.recommend("transformer", model=net, sample=x, precisions="fp16", **PATIENT)
    assert "cuda_graph" in advice.variant
    kernels = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel(
        [kernels.CUDNN_ATTENTION, kernels.FLASH_ATTENTION, kernels.EFFICIENT_ATTENTION]
    ):
        outputs = [run(x)[0].float() for run in (advice.apply(net), run_snippet(advice)["prepare"](net, x))]
    for output in outputs:
        torch.testing.assert_close(output, net(x)[0], rtol=2e-2, atol=2e-2)


def test_a_model_that_cannot_be_captured_still_gets_measured_advice():
    class Branching(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if x.sum().item() > 0 else 3)

    net, x = Branching(64, 64).cuda(), torch.randn(4, 64).cuda()
    advice = precadvisor.recommend("transformer", model=net, sample=x, precisions="fp32,fp16", **PATIENT)
    for candidate in (c for c in advice.candidates if "compiled" not in (c.variant or "")):
        expected = "failed" if "cuda_graph" in (candidate.variant or "") else "ok"
        assert (candidate.status, candidate.evidence) == (expected, "measured"), candidate


def test_training_is_tried_with_loss_scaling():
    advice = precadvisor.recommend(
        "cnn", model=small_cnn(), sample=torch.randn(8, 8, 16, 16), training=True, precisions="fp16"
    )
    assert advice.best.evidence == "measured"
    assert "autocast" in advice.variant


@pytest.mark.parametrize(("precision", "least", "most"), [("fp32", 0, 1e-5), ("tf32", 1e-4, 1e-2)])
def test_gradients_are_computed_in_the_advised_precision(precision, least, most, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", precision != "tf32")
    advice = precadvisor.recommend("transformer", device="A100", training=True, precisions=precision)
    applied = advice.apply(torch.nn.Linear(512, 512).cuda())
    x, slope = torch.randn(2, 512, 512, device="cuda")
    applied(x).backward(slope)
    exact = slope.double().T @ x.double()
    assert least < (applied.weight.grad - exact).norm() / exact.norm() < most
    assert torch.backends.cuda.matmul.allow_tf32 == (precision != "tf32")


@pytest.mark.parametrize(
    ("workload", "model", "package"),
    [
        ("cnn", "resnet18", "torchvision"),
        ("cnn", "mobilenet-v1", "timm"),
        ("transformer", "distilbert", "transformers"),
        ("llm-decode", "gpt2", "transformers"),
    ],
)
def test_a_named_model_is_built_and_timed(workload, model, package):
    pytest.importorskip(package)
    advice = precadvisor.recommend(workload, model=model, precisions="fp16", **PATIENT)
    assert (advice.best.evidence, advice.best.error_evidence) == ("measured", "estimated")
    assert "failed" not in {c.status for c in advice.candidates}


@pytest.mark.parametrize(
    ("precision", "least", "most"), [("bf16", 0, 0.1), ("int8", 0, 0.1), ("fp8", 0, 0.1), ("int4", 0.05, 0.4)]
)
def test_a_compiled_decoding_snippet_generates(precision, least, most, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torchao")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    original = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **sizes))
    original.save_pretrained(tmp_path)
    advice = precadvisor.recommend(
        "llm-decode",
        model="llama-2-7b",
        device="H100",
        libraries="torch",
        precisions=precision,
        tolerance=0.1,
    )
    assert "compiled" in advice.variant
    model, tokens = run_snippet(advice)["load"](tmp_path), torch.randint(3, 128, (1, 16))
    exact = original(tokens).logits
    assert least < (model(tokens.cuda()).logits.cpu() - exact).norm() / exact.norm() < most
    assert model.generate(tokens.cuda(), min_new_tokens=4, max_new_tokens=4).shape == (1, 20)


def test_decoding_is_timed_with_each_of_torchaos_weight_only_types():
    pytest.importorskip("transformers")
    pytest.importorskip("torchao")
    question = {"model": "smollm2-135m", "libraries": "torch", "effort": "thorough", "timeout": 280}
    advice = precadvisor.recommend("llm-decode", precisions="int8,int4", **question)
    assert {c.precision for c in advice.candidates if c.evidence == "measured" and c.seconds} == {
        "int8",
        "int4",
    }


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_torchao_snippet_keeps_the_output(precision):
    pytest.importorskip("torchao")
    advice = precadvisor.recommend(
        "transformer", device="H100", libraries="torch", precisions=precision, tolerance=0.5
    )
    net, x = torch.nn.Linear(256, 192), torch.randn(64, 256)
    output = run_snippet(advice)["prepare"](net, x)(x)
    assert 5e-3 < (output.cpu() - net(x)).norm() / net(x).norm() < 0.1


@pytest.mark.parametrize("data_on", ["device", "host"])
def test_onnx_runtime_is_tried_and_its_overflow_located(data_on, tmp_path):
    require_gpu_build("onnxruntime")
    save_cnn(tmp_path / "loud.onnx", loudness=90000)
    sample = np.random.default_rng(0).random((2, 3, 8, 8))
    advice = precadvisor.recommend(
        "cnn",
        model=tmp_path / "loud.onnx",
        sample=sample,
        data_on=data_on,
        **PATIENT | {"libraries": "onnxruntime"},
    )
    tried = {c.precision: c for c in advice.candidates if c.evidence == "measured"}
    assert {name: c.status for name, c in tried.items()} == {"fp32": "ok", "tf32": "ok", "fp16": "inaccurate"}
    assert "second (Conv)" in finding(tried["fp16"], "overflow-layer")
    # In a process of its own, where torch has not loaded NVIDIA's libraries for it.
    check = "assert 'CUDAExecutionProvider' in session.get_providers()"
    subprocess.run([sys.executable, "-c", f"{advice.snippet}\n{check}"], cwd=tmp_path, check=True)


@pytest.mark.timeout(900)
def test_compiled_and_quantised_settings_are_tried_and_a_saved_one_runs(tmp_path):
    pytest.importorskip("torchao")
    layers = [torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256)]
    net, x = torch.nn.Sequential(*layers).cuda(), torch.randn(64, 256, device="cuda")
    limits = PATIENT | {"tolerance": 0.1, "effort": "thorough", "timeout": 600}
    advice = precadvisor.recommend("transformer", model=net, sample=x, **limits)
    tried = {c.variant: c for c in advice.candidates if c.evidence == "measured" and c.status == "ok"}
    built = {(c.precision, c.variant): c.build_seconds for c in advice.candidates if c.build_seconds}
    precision = tried["cuda_graph+compiled"].precision
    assert built[precision, "cuda_graph+compiled"] == pytest.approx(built[precision, "compiled"], rel=0.5)
    for variant in ("cuda_graph", "compiled", "cuda_graph+compiled", "torchao"):
        one = replace(advice, best=tried[variant])
        for function in (one.function(), precadvisor.load(one.save(tmp_path / variant))):
            assert (function(x) - net(x)).norm() < limits["tolerance"] * net(x).norm()


def test_a_checked_function_keeps_no_second_copy_on_the_gpu():
    net, x = torch.nn.Linear(2048, 2048).cuda(), torch.randn(8, 16, 2048, device="cuda")
    advice = precadvisor.recommend("transformer", model=net, sample=x, precisions="fp16", **PATIENT)
    function = advice.function()
    with pytest.warns(RuntimeWarning, match="infinity or NaN"):
        torch.testing.assert_close(function(x * 1e6), net(x * 1e6), rtol=1e-2, atol=1e4)
    assert function(x).isfinite().all()
    tensors = [each for each in gc.get_objects() if type(each) is torch.nn.Parameter and each.is_cuda]
    assert sorted(t.element_size() for t in tensors if t.shape == net.weight.shape) in ([2, 4], [4, 4])


@pytest.mark.filterwarnings("error:precadvisor")
def test_an_fp16_module_that_overflows_is_checked_in_fp32_without_keeping_that_copy():
    net = torch.nn.Sequential(torch.nn.Linear(1024, 1040), torch.nn.LayerNorm(1040))
    net.cuda().half()  # No other test has weights of that shape, so none can have left one behind.
    net[0].weight.data *= 1000
    x = torch.randn(8, 16, 1024, device="cuda").half() * 1000
    assert not net(x).isfinite().all()
    advice = precadvisor.recommend("transformer", model=net, sample=x, precisions="bf16", **PATIENT)
    function = advice.function()
    assert (function(x).dtype, bool(function(x).isfinite().all())) == (torch.float16, True)
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) is torch.nn.Parameter and each.is_cuda]
    wide = [t for t in tensors if t.shape == net[0].weight.shape and t.dtype == torch.float32]
    assert len(wide) == (1 if "autocast" in (advice.variant or "") else 0)  # Autocast runs on FP32 weights.


@pytest.mark.parametrize("library", ["torch", "onnxruntime"])
def test_a_saved_gpu_folder_refuses_another_branch_and_leaves_tf32_alone(library, tmp_path):
    require_gpu_build(library)

    class Cropping(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x[:, -16:] if x.shape[1] > 16 else x).mean(1)

    net, x = Cropping(64, 64), torch.randn(4, 8, 64)
    question = PATIENT | {"libraries": library, "precisions": "tf32"}
    saved = precadvisor.load(
        precadvisor.recommend("transformer", model=net, sample=x, **question).save(tmp_path)
    )
    torch.testing.assert_close(saved(x), net(x), rtol=1e-2, atol=1e-2)
    assert not torch.backends.cuda.matmul.allow_tf32
    with pytest.raises(ValueError, match="another branch"):
        saved(torch.randn(4, 40, 64))


def test_a_backward_pass_that_raises_on_the_gpu_puts_tf32_back():
    net = torch.nn.Linear(64, 64).cuda()
    applied = precadvisor.recommend("transformer", device="A100", training=True, precisions="tf32").apply(net)
    net.weight.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        applied(torch.ones(4, 64, device="cuda")).sum().backward()
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("precision", ["bf16", "tf32"])
def test_a_checked_function_scans_its_result_and_can_still_be_captured(precision):
    net, x = torch.nn.Linear(64, 64).cuda().eval(), torch.randn(64, 64).cuda()
    limits = {"device": "cuda:0", "effort": "estimate", "libraries": "torch", "precisions": precision}
    function = precadvisor.recommend("transformer", model=net, sample=x, **limits).function()
    for _ in range(5):
        torch.testing.assert_close(function(x), net(x).detach(), rtol=0.05, atol=0.05)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = function(x)
    x.neg_()
    graph.replay()
    torch.testing.assert_close(output, net(x).detach(), rtol=0.05, atol=0.05)


def test_a_model_that_generates_runs_in_pytorch_alone(tmp_path):
    transformers = pytest.importorskip("transformers")
    from tests import held_models

    net = transformers.AutoModelForSeq2SeqLM.from_pretrained(held_models.t5(tmp_path)).cuda()
    limits = {"device": "cuda:0", "timeout": 200, "precisions": "fp32"}
    advice = precadvisor.recommend(model=net, sample=held_models.TEXTS, **limits)
    assert {c.library for c in advice.candidates if c.status == "ok"} == {"torch"}
    assert "no other runtime" in finding(advice, "runtime-left-out")
    tokens = torch.tensor([[5, 6, 7]]).cuda()
    assert advice.apply(net).generate(tokens).equal(net.generate(tokens))
