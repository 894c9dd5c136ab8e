import copy
import subprocess
import sys

import numpy as np
import pytest

import precadvisor
from precadvisor.core.trial import Trial
from tests.advice.cases import advise, make_case
from tests.optional import require_module


@pytest.fixture
def torch():
    require_module("torch")
    import torch

    return torch


def test_an_applied_module_keeps_its_types(torch):
    class Pair(torch.nn.Conv2d):
        def forward(self, x, *, gain):
            y = super().forward(x) * gain
            return {"map": y, "best": y.argmax(1), "inner": y.dtype}

    net, x = Pair(3, 4, 3), torch.randn(2, 3, 8, 8)
    advice = precadvisor.recommend("cnn", device="Tesla T4", batch=64)
    assert advice.best_by_library["torch"].variant == "channels_last"
    result = copy.deepcopy(advice.apply(net))(x, gain=2)
    assert (result["inner"], result["map"].dtype, result["best"].dtype) == (
        torch.float16,
        torch.float32,
        torch.int64,
    )
    assert result["map"].is_contiguous()
    torch.testing.assert_close(result["map"], net(x, gain=2)["map"], rtol=1e-2, atol=1e-2)
    assert net.weight.dtype == torch.float32


def test_a_mask_that_hides_no_key_is_dropped(torch):
    from precadvisor.libraries.torch.masks import mask_dropper

    theirs = type("Model", (torch.nn.Module,), {"__module__": "transformers.models.bert"})()
    with mask_dropper(torch.nn.TransformerEncoderLayer(8, 1))():
        assert not torch.overrides.has_torch_function([torch.ones(1)])  # As its fast path demands.

    dropped = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            dropped.extend(mask is None for mask in (kwargs or {}).values())
            return function(*args, **(kwargs or {}))

    x, attend = torch.randn(1, 1, 4, 8), torch.nn.functional.scaled_dot_product_attention
    masks = torch.ones(4, 1, dtype=torch.bool).expand(4, 4), (torch.arange(4) < 3).expand(4, 4)
    with Spy(), mask_dropper(torch.nn.Sequential(theirs))():
        outputs = [attend(x, x, x, attn_mask=mask) for mask in masks]
    assert dropped == [True, False]
    torch.testing.assert_close(outputs, [attend(x, x, x, attn_mask=mask) for mask in masks])


def test_dtype_is_the_librarys_own_best_plain_cast(torch):
    assert (
        precadvisor.recommend("cnn", device="Tesla T4", batch=64, tolerance=0.1).dtype("torch")
        == torch.float16
    )
    assert precadvisor.recommend("cnn", device="Tesla V100").dtype("torch") == torch.float32
    assert (
        precadvisor.recommend("gemm", device="Tesla T4", shape="4096x4096x4096").dtype("cupy") == np.float16
    )
    # CuPy's half FFT needs a layout of its own.
    assert precadvisor.recommend("fft1d", device="Tesla T4", batch=4096).dtype("cupy") == np.complex64
    assert precadvisor.recommend("gemm", device="Graviton3").dtype("numpy") == np.float32


def test_refusals(torch):
    advice = precadvisor.recommend("cnn", device="Tesla T4")
    with pytest.raises(precadvisor.BadInput, match="knows numpy, cupy and torch"):
        advice.dtype("jax")
    with pytest.raises(precadvisor.BadInput, match="not a str"):
        advice.apply("net")
    with pytest.raises(precadvisor.BadInput, match="whole models"):
        precadvisor.recommend("gemm", device="Tesla T4").apply(torch.nn.ReLU())
    with pytest.raises(precadvisor.NoAnswer, match="No PyTorch setting"):
        precadvisor.recommend("cnn", device="Tesla T4", libraries="tensorrt").apply(torch.nn.ReLU())
    with pytest.raises(precadvisor.NoAnswer, match="No plain cast in numpy"):
        precadvisor.recommend("gemm", device="Tesla T4").dtype("numpy")
    with pytest.raises(precadvisor.NoAnswer, match="accurate"):
        precadvisor.recommend("cnn", device="Tesla T4", tolerance=1e-12).dtype("torch")


SWITCHES = """
import sys, threading, torch, precadvisor
backends = torch.backends
exec(sys.argv[1])

def state():
    owners = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    try:
        old = torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
    except RuntimeError:
        old = None
    return old, [owner.fp32_precision for owner in owners]

seen, both_inside = [], threading.Barrier(2)

class Watched(torch.nn.Linear):
    def forward(self, x, meet=False):
        look = lambda *_: seen.append((state()[0] is None, backends.cuda.matmul.fp32_precision))
        look()
        if meet:
            both_inside.wait()
        y = super().forward(x)
        if y.requires_grad:
            y.register_hook(look)
        return y * 2, y * 3

before, x = state(), torch.ones(2)
for precision, mode in ("tf32", "tf32"), ("fp32", "ieee"):
    advice = precadvisor.recommend("transformer", device="A100", training=True, precisions=precision)
    net = advice.apply(Watched(2, 2))
    assert state() == before
    outputs = net(x)
    assert state() == before
    sum(outputs).sum().backward()
    assert state() == before
    threads = [threading.Thread(target=net, args=(x, True)) for _ in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert state() == before
    # The old switches stay readable, as torch.compile and cudnn.flags need.
    assert seen == [(before[0] is None, mode)] * 4, seen
    seen.clear()
"""


@pytest.mark.parametrize(
    "apps_own",
    ["", "torch.set_float32_matmul_precision('medium')", "backends.cudnn.conv.fp32_precision = 'ieee'"],
)
def test_tf32_holds_in_both_passes_and_the_apps_setting_outside_them(torch, apps_own):
    subprocess.run([sys.executable, "-c", SWITCHES, apps_own], check=True)


def test_an_optimiser_made_before_apply_goes_on_training(torch):
    torch.manual_seed(0)
    net, x = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)), torch.randn(4, 3, 8, 8)
    optimiser, losses = torch.optim.SGD(net.parameters(), 0.1), []
    applied = precadvisor.recommend("cnn", device="A100", training=True, precisions="bf16", batch=64).apply(
        net
    )
    for _ in range(10):
        optimiser.zero_grad()
        losses.append(applied(x).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 2
    assert net[1].num_batches_tracked == 10


def test_a_backward_pass_that_raises_puts_the_tf32_switches_back(torch):
    net = torch.nn.Linear(2, 2)
    applied = precadvisor.recommend("transformer", device="A100", training=True, precisions="tf32").apply(net)
    applied.weight.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError) as raised:
        applied(torch.ones(2)).sum().backward()
    assert raised.traceback  # It is still alive, as in an except block.
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(("release", "named"), [("0.13.0", False), ("0.14.0", True)])
def test_int4s_packing_is_named_only_where_torchao_has_that_keyword(monkeypatch, release, named):
    require_module("torchao")
    monkeypatch.setattr("importlib.metadata.version", lambda name: release)
    runner = make_case("llm-decode", model="llama-2-7b", on="A100").runners["torch"]
    setting = next(each for each in runner.settings() if each.precision == "int4")
    assert ("int4_packing_format" in "".join(runner.usage(setting, "python"))) == named


@pytest.mark.parametrize(("trained_in", "pick"), [("bf16", "bf16"), ("fp32", "fp16")])
def test_a_tie_goes_to_the_type_that_the_model_was_trained_in(torch, trained_in, pick):
    trials = {"torch fp16": Trial(seconds=1, error=5e-4), "torch bf16": Trial(seconds=1.02, error=4e-3)}
    question = {"model": torch.nn.Linear(8, 8), "sample": torch.ones(2, 3, 8), "trained_in": trained_in}
    assert advise("transformer", trials, libraries="torch", **question).precision == pick
