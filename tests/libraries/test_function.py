"""`Advice.function` computes what was asked, on the caller's own kind of array, or says what is wrong."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import precadvisor
from precadvisor import BadInput, NoAnswer
from precadvisor.core.precisions import QUANTISED
from precadvisor.core.setting import Setting
from precadvisor.libraries import LIBRARIES
from precadvisor.workloads.conv2d import Conv2d
from precadvisor.workloads.elementwise import Elementwise
from precadvisor.workloads.fft import Fft1d, Fft2d
from precadvisor.workloads.gemm import Gemm
from tests.advice.cases import advise, candidate, rules_of
from tests.libraries.cases import (
    WORKLOADS,
    allowed_error,
    function_of,
    local_device,
    pairings,
    require_library,
    supported_settings,
)
from tests.optional import require_module
from tests.references import reference, relative_error

SMALL = [workload for workload in WORKLOADS if workload.memory("fp32") < 100_000] + [Fft2d((6, 10), 2)]
ADAPTERS = {"cpu": ("numpy", "torch"), "gpu": ("cupy", "torch")}


def function(workload, key, kind="cpu", **keywords):
    setting = Setting.parse(*key.split())
    require_library(setting.library, kind)
    return function_of(workload, local_device(kind), setting, **keywords)


def held(values, adapter, kind, dtype):
    """Complex values come as pairs, and stay so unless the type is complex."""
    require_module(adapter)
    xp, values = __import__(adapter), values @ [1, 1j] if "complex" in dtype else values
    if adapter == "torch":
        return xp.from_numpy(values).to("cuda" if kind == "gpu" else "cpu").to(getattr(xp, dtype))
    return xp.asarray(values.astype(dtype))


def as_pairs(x):
    if hasattr(x, "detach"):
        x = (
            (x.cfloat().cdouble() if "complex32" in str(x.dtype) else x if x.is_complex() else x.double())
            .cpu()
            .numpy()
        )
    x = x.get() if hasattr(x, "get") else x
    return np.stack([x.real, x.imag], -1).astype(float) if x.dtype.kind == "c" else x.astype(float)


def random_operands(workload):
    rng = np.random.default_rng(1)
    return [rng.standard_normal(shape) for shape in workload.operand_shapes]


@pytest.mark.parametrize(("workload", "library", "kind"), pairings(SMALL, ["cpu"]) + pairings(kinds=["gpu"]))
def test_every_setting_runs_on_every_kind_of_array(workload, library, kind):
    require_library(library, kind)
    device, wrong = local_device(kind), {}
    values = [x / 8 for x in random_operands(workload)]  # Small enough for an unscaled FP16 FFT.
    wanted, widest = reference(workload, *values), "complex128" if workload.complex_input else "float64"
    for setting in supported_settings(workload, library, device):
        run = function_of(workload, device, setting)
        single = {"complex128": "complex64", "float64": "float32"}[widest]
        types = {
            widest,
            *[single] * (setting.precision != "fp64"),
            *[run.dtype] * (setting.precision not in QUANTISED),
        }
        for adapter, dtype in ((adapter, dtype) for adapter in ADAPTERS[kind] for dtype in sorted(types)):
            if dtype == "bfloat16" and adapter != "torch":
                continue
            arrays = [held(x, adapter, kind, dtype) for x in values]
            before, result = [as_pairs(x) for x in arrays], run(*arrays)
            run(*(x * 0 for x in arrays))  # A later call must leave an earlier result alone.
            assert (type(result), str(result.device)) == (type(arrays[0]), str(arrays[0].device))
            output = as_pairs(result)
            assert output.shape == workload.output_shape
            errors = [relative_error(output, wanted)]
            if workload.family == "fft":
                restored = run.inverse(result)
                assert (restored.shape, restored.dtype) == (arrays[0].shape, arrays[0].dtype)
                assert np.array_equal(as_pairs(result), output)
                errors.append(relative_error(as_pairs(restored), values[0]) / 2)
            else:
                assert result.dtype == arrays[0].dtype
            assert all(np.array_equal(as_pairs(x), old) for x, old in zip(arrays, before, strict=True))
            if not all(error < allowed_error(workload, setting.precision) for error in errors):
                wrong[str(setting), adapter, dtype] = errors
    assert not wrong


def test_an_app_asks_and_then_calls(keep_when_busy):
    image = np.random.default_rng(0).random((48, 64)).astype("complex64")
    for _ in ("measured", "stored"):
        advice = precadvisor.recommend(
            "fft2d", shape=(48, 64), device="cpu", libraries="numpy", precisions="fp32"
        )
        fft = advice.function()
        assert (fft.dtype, fft.scale) == ("complex64", 1)
        np.testing.assert_allclose(fft(image), np.fft.fft2(image), atol=1e-3)
    assert "_handover" not in advice.to_dict()


def test_a_samples_casts_are_timed(keep_when_busy):
    def ask(dtype):
        sample = tuple(x.astype(dtype) for x in random_operands(Elementwise((1 << 16,))))
        advice = precadvisor.recommend("elementwise", sample=sample, libraries="numpy", precisions="fp32")
        return rules_of(candidate(advice, "numpy fp32")).get("sample-cast")

    assert "casting your fp64 data to fp32 and back" in ask("float64").message
    assert ask("float32") is None


@pytest.mark.parametrize("adapter", ADAPTERS["cpu"])
def test_arrays_that_fit_are_not_copied(adapter):
    add, a = (
        function(Elementwise((1 << 18,)), "numpy fp32"),
        held(np.ones(1 << 18), adapter, "cpu", "float32"),
    )
    add(a, a)
    tracemalloc.start()
    add(a, a)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1 <= peak / (4 << 18) < 1.1  # The result alone.


@pytest.mark.parametrize(
    ("workload", "key", "shapes", "result"),
    [
        (Fft2d((8, 6)), "numpy fp32", [(8, 6, 2)], (8, 6, 2)),
        (Fft2d((8, 6), 6, real=True), "scipy fp32", [(2, 3, 8, 6)], (2, 3, 8, 4)),
        (Gemm((3, 4, 5)), "numpy fp32", [(3, 5), (5, 4)], (3, 4)),
        (Conv2d((8, 9)), "opencv fp32", [(8, 9), (3, 3)], (8, 9)),
        (Conv2d((8, 9), out_channels=4), "torch fp32 nhwc", [(8, 9), (4, 1, 3, 3)], (4, 8, 9)),
        (Elementwise((24,)), "torch fp32", [(2, 3, 4)] * 2, (2, 3, 4)),
    ],
)
def test_the_result_keeps_the_callers_leading_axes_whatever_the_strides(workload, key, shapes, result):
    values = [
        x.reshape(shape).astype("float32") for x, shape in zip(random_operands(workload), shapes, strict=True)
    ]
    backwards = [np.asfortranarray(x[::-1])[::-1] for x in values]
    for x in backwards:
        x.flags.writeable = False
    output = function(workload, key)(*backwards)
    assert output.shape == result
    assert relative_error(as_pairs(output), reference(workload, *values)) < 1e-6


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([np.ones((2, 8, 7), "complex64")], r"shape \(2, 8, 7\).* takes \(2, 8, 6\)"),
        ([np.ones((2, 8, 7), "float32")], r"shape \(2, 8, 7\).* takes \(2, 8, 6\)"),
        ([np.ones((0, 8, 6), "complex64")], r"shape \(0, 8, 6\)"),
        ([np.ones((2, 8, 6), "U1")], "is <U1.* takes complex64, complex128"),
        ([[1, 2]], "not a list"),
        ([np.float32(1)], "not a float32"),
        ([], "takes 1 array, not 0"),
    ],
)
def test_wrong_arrays_are_named(arrays, message):
    with pytest.raises(BadInput, match=message):
        function(Fft2d((8, 6), 2), "numpy fp32")(*arrays)


def test_wrong_devices_and_mixtures_are_named_and_gradients_pass():
    require_module("torch")
    import torch

    multiply, a = function(Gemm((4, 4, 4)), "numpy fp32"), torch.ones(4, 4)
    multiply(a, a)
    for arrays, message in [
        ((a.to("meta"),) * 2, "is on meta, and the advice is for cpu"),
        ((a, a.to("meta")), "on cpu and meta"),
        ((a, a.numpy()), "from one library"),
        ((a, torch.ones(5, 4)), r"array 2 has shape \(5, 4\)"),
        ((a.int(), a.int()), "is int32"),
    ]:
        with pytest.raises(BadInput, match=message):
            multiply(*arrays)
    with pytest.raises(BadInput, match="inverse is for FFTs"):
        multiply.inverse(a)
    assert multiply(a, a.clone().requires_grad_()).grad_fn


def test_torchs_switches_stay_as_the_app_set_them():
    require_module("torch")
    import torch

    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        a, b = (torch.from_numpy(x[0]).float() for x in random_operands(Gemm((64, 64, 64))))
        product = function(Gemm((64, 64, 64)), "torch fp32")(a, b)
        assert torch.get_float32_matmul_precision() == "medium"
        assert relative_error(product.numpy(), a.double().numpy() @ b.double().numpy()) < 1e-6
    finally:
        torch.set_float32_matmul_precision(before)


def test_a_pick_that_cannot_run_here_says_why(monkeypatch):
    with pytest.raises(NoAnswer, match=r"H100.* not a device of this machine"):
        precadvisor.recommend("fft2d", device="H100").function()
    with pytest.raises(NoAnswer, match="model's sizes"):
        advise("cnn", model="resnet50").function()
    monkeypatch.setitem(LIBRARIES, "scipy", LIBRARIES["scipy"]._replace(locate=lambda: None))
    with pytest.raises(NoAnswer, match="SciPy is not installed: pip install scipy"):
        function_of(Fft1d((8,)), local_device("cpu"), Setting("scipy", "fp32"))


def test_a_daemons_advice_runs_only_on_the_same_hardware():
    advice = advise("gemm", shape="2x2x2", on="Zen 3", libraries="numpy", precisions="fp32")
    advice, ones = (
        replace(advice, _handover=advice._handover._replace(by_daemon=True)),
        np.ones((2, 2), "float32"),
    )
    assert replace(advice, device=local_device("cpu")).function()(ones, ones).tolist() == [[2, 2], [2, 2]]
    with pytest.raises(NoAnswer, match="not a device of this machine"):
        replace(advice, device=replace(advice.device, name="Another CPU")).function()


@pytest.mark.parametrize("module", ["numpy", "torch"])
def test_pairs_that_start_within_a_complex_value_are_moved(module):
    require_module(module)
    adapter = LIBRARIES[module].adapter()
    pairs = adapter.xp.arange(9, dtype=adapter.xp.float32)[1:].reshape(4, 2)
    values = adapter.as_complex(pairs, "fp32")
    assert (adapter.address(values) % 8, values.tolist()) == (0, [1 + 2j, 3 + 4j, 5 + 6j, 7 + 8j])


ON_STREAMS = [
    (Fft2d((96, 100), 2, real=True), "cufft fp32"),
    (Fft2d((96, 500), 2), "cuda fp32"),
    (Fft2d((96, 100), 2), "vkfft fp32"),
    (Gemm((64, 48, 32)), "cublas fp32"),
    (Gemm((33, 45, 67), 3), "cublas tf32 padded"),
    (Gemm((64, 48, 32)), "cublas int8"),
    (Conv2d((15, 18), 2, in_channels=16, out_channels=24), "cudnn fp16 nhwc"),
    (Conv2d((40, 36), kernel=5), "npp fp32"),
    (Conv2d((40, 36), kernel=5), "cuda fp32"),
    (Elementwise((1001,)), "cupy fp32"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("workload", "key"), ON_STREAMS, ids=str)
def test_work_follows_the_callers_stream_from_any_thread(workload, key):
    """The operands are written late, on a stream that the default one does not wait for."""
    run, values = function(workload, key, "gpu"), random_operands(workload)
    sources = [held(x, "torch", "gpu", "float32") for x in values]
    import torch

    def on_a_side_stream():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            arrays = [x.new_zeros(x.numel() + 1)[1:].view(x.shape) for x in sources]  # Misaligned, too.
            run(*arrays)
            torch.cuda.synchronize()
            torch.cuda._sleep(10**8)
            result = run(*(array.copy_(x) for array, x in zip(arrays, sources, strict=True)))
            assert not stream.query(), "the call waited for the GPU"
            return as_pairs(result)

    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(on_a_side_stream).result()
    assert relative_error(output, reference(workload, *values)) < allowed_error(workload, key.split()[1])


@pytest.mark.gpu
@pytest.mark.parametrize(("workload", "key"), [*ON_STREAMS, (Gemm((8, 8, 8)), "torch fp16")], ids=str)
def test_host_arrays_are_copied_if_the_question_said_so_and_else_stay_on_the_host(workload, key):
    values = [x.astype("float32") for x in random_operands(workload)]
    wanted, allowed = reference(workload, *values), allowed_error(workload, key.split()[1])
    for data_on in ("host", "device"):
        output = function(workload, key, "gpu", data_on=data_on)(*values)
        assert isinstance(output, np.ndarray)
        assert relative_error(as_pairs(output), wanted) < (allowed if data_on == "host" else 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("key", ["cuda fp16", "cufft fp16", "torch fp16", "cupy fp16 interleaved"])
@pytest.mark.parametrize(
    ("adapter", "dtype"), [("cupy", "complex64"), ("torch", "complex64"), ("torch", "complex32")]
)
def test_an_image_survives_a_half_precision_round_trip(key, adapter, dtype):
    """Unscaled, its zero-frequency bin would be 500 times too large for FP16."""
    fft, image = Fft2d((512, 512)), np.random.default_rng(0).integers(0, 256, (1, 512, 512, 2)).astype(float)
    fft = replace(fft, norm="forward") if dtype == "complex32" else fft
    run, x = function(fft, key, "gpu"), held(image, adapter, "gpu", dtype)
    spectrum = run(x)
    assert (spectrum.dtype, run.dtype) == (x.dtype, "float16")
    assert relative_error(as_pairs(spectrum), reference(fft, image)) < 5e-3
    assert relative_error(as_pairs(run.inverse(spectrum)), image) < 1e-2


@pytest.mark.gpu
def test_a_search_is_made_once_and_the_function_uses_it(keep_when_busy, monkeypatch):
    x, w = random_operands(conv := Conv2d((28, 28), 4, in_channels=32, out_channels=32))
    sample = x.astype("float32"), w.astype("float32")
    advice = precadvisor.recommend("conv2d", sample=sample, libraries="cudnn", precisions="fp16")
    assert (advice.best.evidence, "sample-cast" in rules_of(advice.best)) == ("measured", True)
    monkeypatch.setattr(LIBRARIES["cudnn"].runners[0], "build", lambda *_: pytest.fail("it searched again"))
    output = advice.function()(*(held(each, "torch", "gpu", "float32") for each in sample))
    assert relative_error(as_pairs(output), reference(conv, x, w)) < allowed_error(conv, "fp16")
