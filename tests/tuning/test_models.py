import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import precadvisor
from precadvisor.core.setting import Setting
from precadvisor.libraries.onnxruntime.mixed import MixedGraph, convert
from tests.optional import require_module

pytestmark = pytest.mark.usefixtures("in_process")
RANDOM = np.random.default_rng(0)
NORM = """g (float[b,4,16] x) => (float[b,4,16] y) <float two = {2}, float tiny = {1e-5}> {
    [first] a = MatMul(x, w)
    [square] p = Pow(a, two)
    [mean] v = ReduceMean<axes = [-1]>(p)
    [add] e = Add(v, tiny)
    [root] s = Sqrt(e)
    [divide] q = Div(a, s)
    [second] y = MatMul(q, w)
}"""


def model_of(text):
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text)
    weights = np.random.default_rng(1).standard_normal((16, 16), np.float32) / 4
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def inputs(scale):
    return [RANDOM.standard_normal((2, 4, 16), np.float32) * scale for _ in range(3)]


def problems(advice):
    return {step.name: step.problem for step in advice.steps if step.problem}


def error_in_true_arithmetic(model, original, x):
    """onnx's own evaluator computes in each tensor's type."""
    with np.errstate(all="ignore"):
        [ours], [theirs] = (ReferenceEvaluator(each).run(None, {"x": x}) for each in (model, original))
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("stored_in", ["fp32", "fp16"])
def test_an_overflow_that_the_cpu_would_hide_is_named_and_cured(tmp_path, stored_in):
    require_module("onnxruntime")
    halved, [*samples, fresh] = convert(model_of(NORM), Setting("onnxruntime", "fp16")), inputs(1000)
    assert not error_in_true_arithmetic(halved, model_of(NORM), fresh) < 0.1
    onnx.save(halved if stored_in == "fp16" else model_of(NORM), path := tmp_path / "norm.onnx")
    advice = precadvisor.tune(path, samples, precisions=["fp16"], libraries=["onnxruntime"])
    assert "`square` overflows" in advice.findings[0].message
    assert set(advice.best.overrides) == {"square", "mean", "add", "root"}
    saved = advice.save(tmp_path / "fast") / "model.onnx"
    onnx.checker.check_model(saved, full_check=True)
    assert precadvisor.inspect(saved).share == {"fp16": 1}
    assert error_in_true_arithmetic(onnx.load(saved), model_of(NORM), fresh) < 1e-2
    assert advice.function()(fresh).dtype == np.float32


def test_a_named_device_gets_the_diagnosis_of_a_file(tmp_path):
    require_module("onnxruntime")
    onnx.save(model_of(NORM), path := tmp_path / "norm.onnx")
    advice = precadvisor.tune(path, inputs(1000), device="Jetson AGX Orin")
    assert (advice.precision, problems(advice)["square"], advice.best.seconds) == ("fp16", "overflow", None)


def test_int8_leaves_out_the_product_that_it_would_spoil(tmp_path):
    require_module("onnxruntime")
    text = """g (float[b,4,16] x) => (float[b,4,16] y) {
        [plain] a = MatMul(x, w)  b = Mul(a, loud)
        [spoilt] c = MatMul(b, quiet)  [last] y = MatMul(c, w) }"""
    model, loud = model_of(text), np.array([1000] + [1] * 15, np.float32)
    quiet = np.eye(16, dtype=np.float32) / loud[:, None]
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (loud, quiet), ("loud", "quiet")))
    onnx.save(model, path := tmp_path / "outlier.onnx")
    *samples, fresh = inputs(1)
    advice = precadvisor.tune(path, samples, tolerance=0.05, precisions=["int8"], libraries=["onnxruntime"])
    [theirs] = ReferenceEvaluator(model).run(None, {"x": fresh})
    assert advice.best.overrides == {"spoilt": "fp32"}
    assert 1e-4 < np.linalg.norm(advice.function()(fresh) - theirs) / np.linalg.norm(theirs) < 0.05


def test_a_mixed_graph_keeps_subgraphs_shapes_and_half_precision_ends():
    text = """g (float16[2,16] x) => (float16[2,16] y) <bool yes = {1}> {
        f = Cast<to = 1>(x)  [product] a = MatMul(f, w)  n = Shape(a)  [turn] b = Reshape(a, n)
        c = If(yes) <then_branch = t () => (float[2,16] p) { p = Add(b, f) },
                     else_branch = e () => (float[2,16] q) { q = Neg(b) }>
        [rectify] d = Relu(c)  y = Cast<to = 10>(d) }"""
    graph, x = MixedGraph(model_of(text)), RANDOM.standard_normal((2, 16)).astype(np.float16)
    mixed = graph.model(dict.fromkeys(graph.lowerable("fp16"), "fp16"))
    onnx.checker.check_model(mixed, full_check=True)
    assert graph.lowerable("fp16") == ["product", "turn", "rectify"]
    assert 0 < error_in_true_arithmetic(mixed, model_of(text), x) < 1e-2


def _network():
    import torch

    class Norm(torch.nn.Module):
        def forward(self, x):
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList([torch.nn.Linear(16, 16), Norm(), torch.nn.Linear(16, 16)])

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x

        def encode(self, x):
            return self(x)

        def labels(self, x, count):
            return self(x).topk(count).indices

    torch.manual_seed(0)
    return Network()


def test_a_modules_mixed_setting_joins_the_race():
    require_module("torch")
    import torch

    network, samples = _network(), list(map(torch.from_numpy, inputs(1000)))
    advice = precadvisor.tune(network, samples, precisions=["fp16"], libraries=["torch"], device="cpu")
    assert (problems(advice), advice.steps[1].max_abs > 65504) == ({"layers.1": "overflow"}, True)
    assert {"layers.1": "fp32"} in [c.overrides for c in advice.candidates if c.status == "ok"]


def test_a_model_is_timed_only_by_the_race(monkeypatch):
    require_module("torch")
    import torch

    monkeypatch.delattr("precadvisor.trials.tuning._Examiner.time")
    samples = list(map(torch.from_numpy, inputs(1000)))
    advice = precadvisor.tune(_network(), samples, precisions=["fp16"], libraries=["torch"], device="cpu")
    assert (advice.baseline.evidence, advice.best.evidence) == ("measured", "measured")
    assert advice.best.speedup == advice.baseline.seconds / advice.best.seconds


def test_an_fp64_module_is_the_baseline_of_its_race():
    require_module("torch")
    import torch

    samples = [torch.from_numpy(x).double() for x in inputs(1)]
    limits = {"precisions": ["fp32"], "libraries": ["torch"], "device": "cpu"}
    advice = precadvisor.tune(_network().double(), samples, **limits)
    assert (advice.baseline.precision, advice.baseline.evidence) == ("fp64", "measured")
    assert (advice.precision, advice.best.speedup > 0) == ("fp32", True)


def test_the_original_is_timed_even_if_its_library_is_ruled_out():
    require_module("torch")
    require_module("onnxruntime")
    import torch

    limits = {"precisions": ["fp32"], "libraries": ["onnxruntime"], "device": "cpu"}
    advice = precadvisor.tune(_network(), list(map(torch.from_numpy, inputs(1))), **limits)
    assert (advice.library, advice.baseline.library, advice.best.speedup > 0) == (
        "onnxruntime",
        "torch",
        True,
    )


def test_a_widened_fp16_file_is_timed(tmp_path):
    require_module("onnxruntime")
    onnx.save(convert(model_of(NORM), Setting("onnxruntime", "fp16")), path := tmp_path / "norm.onnx")
    advice = precadvisor.tune(path, inputs(1000), precisions=["fp32"], libraries=["onnxruntime"])
    assert (advice.precision, advice.best.evidence) == ("fp32", "measured")
    assert advice.baseline.status == "inaccurate"


@pytest.mark.parametrize(("loud_tokens", "overflows"), [(slice(0, 2), True), (slice(2, 4), False)])
def test_torchs_padding_mask_is_true_where_errors_do_not_count(loud_tokens, overflows):
    require_module("torch")
    import torch

    class Encoder(type(_network())):
        def forward(self, x, src_key_padding_mask):
            return super().forward(x)

    padding, samples = torch.tensor([[False, False, True, True]] * 2), []
    for x in map(torch.from_numpy, inputs(1)):
        x[:, loud_tokens] *= 1000
        samples.append({"x": x, "src_key_padding_mask": padding})
    limits = {"libraries": ["torch"], "precisions": ["fp16"], "device": "cpu"}
    assert bool(precadvisor.tune(Encoder(), samples, **limits).best.overrides) == overflows
    advice = precadvisor.recommend("transformer", model=Encoder(), samples=samples, **limits)
    [plain_cast] = [candidate for candidate in advice.candidates if not candidate.variant]
    assert plain_cast.status == ("inaccurate" if overflows else "ok")


@pytest.mark.parametrize(("device", "wide"), [("A100", {"fp32", "bf16"}), ("Tesla T4", {"fp32"})])
def test_a_step_that_lacks_only_range_is_also_tried_in_bf16_where_that_is_fast(device, wide):
    require_module("torch")
    import torch

    samples = list(map(torch.from_numpy, inputs(1000)))
    advice = precadvisor.tune(_network(), samples, precisions=["fp16"], device=device)
    assert {c.overrides["layers.1"] for c in advice.candidates if c.overrides and c.status == "ok"} == wide
    assert advice.best.overrides == {"layers.1": "fp32"}  # With no times, the more accurate.


def test_a_bound_method_is_tuned_with_its_other_arguments():
    require_module("torch")
    import torch

    network, [*samples, fresh] = _network(), map(torch.from_numpy, inputs(1000))
    advice = precadvisor.tune(network.labels, [(x, 1) for x in samples], precisions=["fp16"], device="cpu")
    assert advice.best.overrides == {"layers.1": "fp32"}
    exec(advice.snippet, scope := {})
    from_snippet = scope["prepare"](network).labels(fresh.half(), 1)
    for ours in (advice.function()(fresh, 1), advice.apply(network).labels(fresh, 1), from_snippet):
        assert torch.equal(ours, network.labels(fresh, 1))
    assert (network.training, network.layers[0].weight.dtype) == (True, torch.float32)


@pytest.mark.filterwarnings("error:precadvisor")
@pytest.mark.parametrize("method", ["forward", "encode"])
def test_a_fixed_fp16_module_is_not_checked_against_its_own_overflow(tmp_path, method):
    require_module("torch")
    import torch

    network, [*samples, fresh] = _network().half(), (torch.from_numpy(x).half() for x in inputs(1000))
    truth, target = _network()(fresh.float()).half(), getattr(network, method)
    assert not torch.allclose(target(fresh), truth, atol=0.1)
    advice = precadvisor.tune(target, samples, precisions=["fp16"], libraries=["torch"], device="cpu")
    torch.testing.assert_close(advice.function()(fresh), truth, atol=0.03, rtol=0)
    if method == "forward":
        saved = precadvisor.load(advice.save(tmp_path / "fast"))
        torch.testing.assert_close(saved(fresh), truth, atol=0.03, rtol=0)


@pytest.mark.parametrize("method", ["forward", "encode"])
def test_a_module_that_is_edited_after_tuning_is_not_served_as_it_was(tmp_path, method):
    require_module("torch")
    import torch

    network, [*samples, fresh] = _network(), map(torch.from_numpy, inputs(1000))
    target = getattr(network, method)
    advice = precadvisor.tune(target, samples, precisions=["fp16"], libraries=["torch"], device="cpu")
    network.layers[2].reset_parameters()
    torch.testing.assert_close(advice.function()(fresh), target(fresh), atol=0.03, rtol=0)
    if method == "forward":
        with pytest.raises(precadvisor.NoAnswer, match="as it is now"):
            advice.save(tmp_path / "stale")


def test_recommend_does_not_pass_an_overflow_that_the_cpu_hides(tmp_path):
    require_module("onnxruntime")
    onnx.save(model_of(NORM), path := tmp_path / "norm.onnx")
    asked = {"model": path, "device": "cpu", "libraries": "onnxruntime", "precisions": "fp16"}
    assert precadvisor.recommend("transformer", samples=inputs(1), **asked).precision == "fp16"
    [half] = precadvisor.recommend("transformer", samples=[*inputs(1), *inputs(1000)], **asked).candidates
    assert half.status == "inaccurate"
