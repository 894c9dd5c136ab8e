"""`function()` gives what the plain call gives, on FP32 and FP64 arrays of any scale."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import precadvisor
from precadvisor import BadInput
from precadvisor.core.precisions import QUANTISED, loses_range
from precadvisor.core.setting import Setting
from precadvisor.libraries import LIBRARIES
from precadvisor.workloads.attention import Attention
from precadvisor.workloads.conv2d import Conv2d
from precadvisor.workloads.elementwise import Elementwise
from precadvisor.workloads.fft import Fft1d, Fft2d
from precadvisor.workloads.gemm import Gemm
from tests.libraries.cases import (
    allowed_error,
    function_of,
    local_device,
    pairings,
    require_library,
    supported_settings,
)
from tests.libraries.test_function import ADAPTERS, as_pairs, function, held
from tests.references import reference, relative_error

WORKLOADS = [
    Fft1d((256,), 3),
    Fft2d((32, 64), 2, norm="forward"),
    Fft2d((16, 32), real=True),
    Gemm((32, 48, 64)),
    Gemm((9, 7, 5), 3),
    Conv2d((20, 36), kernel=5),
    Conv2d((9, 12), 2, in_channels=8, out_channels=16),
    Elementwise((1001,)),
    Attention((48, 32), heads=2),
]
EXPONENTS, TOLERANCES = {"fp32": 12, "fp64": 100}, {"fp32": 1e-2, "fp64": 1e-5}
KINDS = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
seeded = settings(max_examples=12, derandomize=True, deadline=None, database=None)
pytestmark = pytest.mark.filterwarnings("ignore:precadvisor.*accurate version")


def type_name(workload, dtype):
    return {"fp32": ("float32", "complex64"), "fp64": ("float64", "complex128")}[dtype][
        workload.complex_input
    ]


def noise(workload, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape) for shape in workload.operand_shapes]


def error_of(run, workload, values, kind, dtype, adapter="torch"):
    """An FFT's is the worse of those with and without its zero-frequency bins."""
    arrays = [held(x, adapter, kind, type_name(workload, dtype)) for x in values]
    result = run(*arrays)
    assert str(result.dtype).endswith(("32", "complex64") if dtype == "fp32" else ("float64", "128"))
    got, wanted = as_pairs(result), reference(workload, *map(as_pairs, arrays))
    errors = [relative_error(got, wanted)]
    if workload.family == "fft":
        errors.append(relative_error(*(x.reshape(workload.batch, -1)[:, 2:] for x in (got, wanted))))
    return max(errors) if np.isfinite(got).all() else np.inf


def narrower_settings(workload, library, kind, dtype):
    require_library(library, kind)
    return [s for s in supported_settings(workload, library, local_device(kind)) if s.precision != dtype]


@pytest.mark.parametrize("dtype", EXPONENTS)
@pytest.mark.parametrize(("workload", "library", "kind"), pairings([w for w in WORKLOADS if w.scale_free]))
def test_every_setting_is_safe_for_any_magnitude_without_a_check(workload, library, kind, dtype):
    lower = narrower_settings(workload, library, kind, dtype)
    lower = [each for each in lower if each.precision != "fp64" and "nhwc" not in each.options]
    functions = {setting: function_of(workload, local_device(kind), setting) for setting in lower}
    runner = LIBRARIES[library].runner(workload, local_device(kind))
    exponents = st.sampled_from(range(-EXPONENTS[dtype], EXPONENTS[dtype] + 1))

    @seeded
    @given(st.tuples(exponents, exponents), st.sampled_from(ADAPTERS[kind]))
    @example((EXPONENTS[dtype],) * 2, "torch")
    @example((-EXPONENTS[dtype],) * 2, "torch")
    def scaled(exponents, adapter):
        values = [x * 10.0**exponent for x, exponent in zip(noise(workload), exponents, strict=False)]
        for setting, run in functions.items():
            error = error_of(run, workload, values, kind, dtype, adapter)
            assert error < allowed_error(workload, setting.precision), setting
            # The plain call would be too accurate. But our FFT rounds only between passes, if it has two.
            if setting.precision != "tf32" and not runner.casts_itself(setting, dtype):
                assert error > 1e-2 * workload.expected_error(setting.precision), setting

    scaled()


@pytest.mark.parametrize(("workload", "library", "kind"), pairings([Gemm((32, 48, 64)), Elementwise((64,))]))
def test_zeros_and_values_that_are_not_finite_stay_where_they_are(workload, library, kind):
    for setting in narrower_settings(workload, library, kind, "fp64"):
        if not loses_range(setting.precision, "fp64") or setting.precision == "int4":
            continue
        run, (a, b) = function_of(workload, local_device(kind), setting), noise(workload)
        assert not as_pairs(run(*(held(x * 0, "torch", kind, "float64") for x in (a, b)))).any()
        a, b = a * 1e60, b * 1e60
        a.flat[3] = np.nan
        got, wanted = (
            as_pairs(run(*(held(x, "torch", kind, "float64") for x in (a, b)))),
            reference(workload, a, b),
        )
        assert np.isnan(got[np.isnan(wanted)]).all(), setting
        if setting.precision not in QUANTISED:
            finite = np.isfinite(wanted)
            assert relative_error(got[finite], wanted[finite]) < allowed_error(workload, setting.precision)


def hard_inputs(workload, dtype):
    """Yields operands, each to be the first call of a function."""
    rng, values = np.random.default_rng(1), noise(workload)
    yield [rng.integers(0, 65536, values[0].shape).astype(float), *values[1:]]
    # Against weights that sum to zero, or beside the zero-frequency bin, an offset leaves few digits.
    axes = {"gemm": -2, "conv2d": (-1, -2)}.get(workload.family)
    others = [x - x.mean(axes, keepdims=True) if axes else x - 1000 for x in values[1:]]
    yield [values[0] + 1000, *others]
    most = EXPONENTS[dtype]
    for exponent in (-most, -6, 0.5, 1, 1.5, 3, most):
        yield [x * 10.0**exponent for x in values]


@pytest.mark.parametrize("dtype", EXPONENTS)
@pytest.mark.parametrize(("workload", "library", "kind"), pairings(WORKLOADS))
def test_with_its_check_a_setting_meets_the_tolerance_wherever_the_plain_call_does(
    workload, library, kind, dtype
):
    device, tolerance = local_device(kind), TOLERANCES[dtype]
    lower = narrower_settings(workload, library, kind, dtype)
    for setting in {
        s.precision: s for s in reversed(lower) if s.precision not in ("fp64", *QUANTISED)
    }.values():
        checked = function_of(workload, device, setting, tolerance, check=True)
        for values in hard_inputs(workload, dtype):
            # On a GPU, small work that scaling keeps safe is not looked at between its regular checks.
            if kind == "gpu" and workload.scale_free:
                checked._forward.clear()
            if (error := error_of(checked, workload, values, kind, dtype)) > tolerance:
                plain = function_of(workload, device, Setting("torch", dtype))
                assert error_of(plain, workload, values, kind, dtype) > tolerance, (setting, error)


ASKED = [
    Fft2d((256, 256), 4),
    Gemm((512, 512, 512)),
    Conv2d((128, 128), kernel=7),
    Elementwise((1 << 18,)),
    Attention((256, 64)),
]


@pytest.mark.parametrize(
    ("workload", "precisions", "kind"),
    [
        *((workload, None, "cpu") for workload in ASKED),
        (ASKED[1], "fp16", "cpu"),
        (ASKED[2], "bf16", "cpu"),
        *(pytest.param(w, p, "gpu", marks=pytest.mark.gpu) for w in ASKED for p in (None, "fp16", "bf16")),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_an_answers_own_function_is_right_on_ordinary_arrays(workload, precisions, kind, keep_when_busy):
    question = {name: value for name, value in workload.to_dict().items() if name != "name"}
    advice = precadvisor.recommend(workload.name, **question, device=kind, precisions=precisions, timeout=120)
    for dtype, tolerance in TOLERANCES.items():
        assert advice.on_arrays[dtype].tolerance == tolerance
        plain = function_of(workload, local_device(kind), Setting("torch", dtype))
        for values in hard_inputs(workload, dtype):
            if error_of(advice.function(), workload, values, kind, dtype) > tolerance:
                assert error_of(plain, workload, values, kind, dtype) > tolerance


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("norm", [None, "backward", "ortho", "forward"])
def test_an_fft_is_numpys_for_any_batch_and_for_real_and_integer_images(norm, kind):
    fft = precadvisor.recommend(
        "fft2d", shape=(32, 48), batch=4, norm=norm, device=kind, effort="estimate"
    ).function()
    assert fft.scale == pytest.approx({"ortho": 1536**-0.5, "forward": 1 / 1536}.get(norm, 1))
    rng = np.random.default_rng(0)
    for adapter in dict.fromkeys(("numpy", *ADAPTERS[kind])):
        for leading in ((4,), (), (7,), (2, 3)):
            pairs = rng.integers(0, 256, (*leading, 32, 48, 2)).astype(float)
            for dtype in ("complex64", "complex128", "float32", "float64", "uint8"):
                values = pairs if "complex" in dtype else pairs[..., 0]
                signal = pairs @ [1, 1j] if "complex" in dtype else values
                spectrum = fft(held(values, adapter, kind, dtype))
                assert spectrum.shape == signal.shape
                assert relative_error(as_pairs(spectrum), as_pairs(np.fft.fft2(signal, norm=norm))) < 1e-5
                assert relative_error(as_pairs(spectrum) / fft.scale, as_pairs(np.fft.fft2(signal))) < 1e-5
                assert relative_error(as_pairs(fft.inverse(spectrum)), as_pairs(signal + 0j)) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("keywords", "takes"),
    [
        ({}, False),
        ({"max_abs": 255}, False),
        ({"max_abs": 1}, True),
        ({"norm": "backward"}, True),
        ({"norm": "forward"}, True),
    ],
)
def test_fp16_arrays_need_a_norm_or_a_known_range(keywords, takes, kind, tmp_path):
    advice = precadvisor.recommend("fft1d", shape=1024, device=kind, effort="estimate", **keywords)
    pairs = np.random.default_rng(0).random((1024, 2))
    x = held(pairs, ADAPTERS[kind][0], kind, "float16")
    for fft in (advice.function(), precadvisor.load(advice.save(tmp_path / "fft"))):
        if takes:
            wanted = as_pairs(np.fft.fft(pairs @ [1, 1j], norm=keywords.get("norm")))
            assert relative_error(as_pairs(fft(x)), wanted) < 3e-3
        else:
            with pytest.raises(BadInput, match=r"over 6\d.* can overflow.*norm='forward'.*sample or max_abs"):
                fft(x)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "shapes",
    [
        [(6, 4), (4,)],
        [(4,), (4, 1)],
        [(4,), (4,)],
        [(3, 6, 4), (4, 1)],
        [(3, 6, 4), (3, 4, 1)],
        [(1, 6, 4), (4, 1)],
        [(6, 4), (1, 4, 1)],
        [(2, 9), (9, 5)],
    ],
    ids=str,
)
def test_a_product_takes_what_matmul_takes(shapes, kind):
    multiply = precadvisor.recommend("gemm", shape=(6, 1, 4), device=kind, effort="estimate").function()
    a, b = (np.random.default_rng(0).standard_normal(shape) for shape in shapes)
    for adapter in ADAPTERS[kind]:
        product = multiply(held(a, adapter, kind, "float64"), held(b, adapter, kind, "float64"))
        assert product.shape == (a @ b).shape
        assert relative_error(as_pairs(product), np.asarray(a @ b)) < 1e-5


def test_a_vector_works_in_a_sample_too():
    advice = precadvisor.recommend(
        "gemm", sample=(np.ones((6, 4)), np.ones(4)), device="cpu", libraries="numpy"
    )
    assert (advice.workload["shape"], advice.tolerance, advice.best.evidence) == ([6, 1, 4], 1e-5, "measured")


def test_operands_of_two_types_give_the_wider():
    add, x = function(Elementwise((8,)), "numpy fp64"), np.arange(8.0) / 3
    assert add(x.astype("float32"), x).tolist() == (x.astype("float32") + x).tolist()


def test_a_stack_of_8_bit_matrices_is_refused_and_does_not_wrap_around():
    multiply, a = function(Gemm((32, 32, 32)), "torch int8"), np.full((32, 32), 100, "int8")
    assert multiply(a, a)[0, 0] == 320000
    for shapes in [((2, 32, 32),) * 2, ((32, 32), (32,))]:
        with pytest.raises(BadInput, match=r"int8 arrays|has shape"):
            multiply(*(np.full(shape, 100, "int8") for shape in shapes))


IN_GRAPHS = [
    (Gemm((64, 48, 32)), "cublas fp16"),
    (Gemm((33, 45, 67)), "cublas tf32 padded"),
    (Gemm((64, 48, 32)), "torch fp16"),
    (Fft2d((512, 512), 2), "cuda fp16"),  # It has two passes, with FP16 between them.
    (Conv2d((15, 18), 2, in_channels=16, out_channels=24), "cudnn fp16 nchw"),
    (Attention((64, 64), heads=2), "torch bf16 flash"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("workload", "key"), IN_GRAPHS, ids=str)
def test_a_checked_function_can_be_captured_in_a_cuda_graph_and_stays_safe_there(workload, key):
    import torch

    run, values = function(workload, key, "gpu", check=True), noise(workload)
    arrays = [held(x, "torch", "gpu", type_name(workload, "fp32")) for x in values]
    with torch.cuda.stream(torch.cuda.Stream()):
        run(*arrays)  # The warm-up that torch asks for. The next call would be checked too.
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run(*arrays)
    for scale in (1e9, 1e-18, 1e9):
        arrays[-1] *= scale
        graph.replay()
        error = relative_error(as_pairs(result), reference(workload, *map(as_pairs, arrays)))
        assert 1e-5 < error < 1e-2


@pytest.mark.gpu
def test_cupy_can_capture_it_too():
    import cupy

    gemm = Gemm((64, 48, 32))
    run, arrays = (
        function(gemm, "cublas fp16", "gpu", check=True),
        [cupy.asarray(x, "float32") for x in noise(gemm)],
    )
    with cupy.cuda.Stream(non_blocking=True) as stream:
        run(*arrays)
        stream.begin_capture()
        result = run(*arrays)
        graph = stream.end_capture()
        arrays[0] *= 1e9
        graph.launch(stream)
        assert relative_error(result.get(), reference(gemm, *map(as_pairs, arrays))) < 1e-2


@pytest.mark.gpu
def test_between_checks_no_call_waits_for_the_gpu_and_threads_may_share_the_function():
    import torch

    run, values = function(gemm := Gemm((256, 256, 256)), "cublas fp16", "gpu", check=True), noise(gemm)

    def on_a_stream(scale):
        with torch.cuda.stream(torch.cuda.Stream()):
            return max(error_of(run, gemm, [x * scale for x in values], "gpu", "fp32") for _ in range(10))

    with warnings.catch_warnings(), ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("error")
        assert max(pool.map(on_a_stream, [1e-9, 1, 30, 1e9])) < 1e-3
    arrays = [held(x, "torch", "gpu", "float32") for x in values]
    torch.cuda._sleep(10**9)
    run(*arrays)
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("kind", KINDS)
def test_channels_last_arrays_get_their_own_layout(kind):
    import torch

    conv = replace(WORKLOADS[6], batch=4)
    question = {name: value for name, value in conv.to_dict().items() if name != "name"}
    advice = precadvisor.recommend("conv2d", **question, device=kind, dtype="fp32", timeout=120)
    assert advice.variant != "nhwc"
    x, w = (held(each, "torch", kind, "float32") for each in noise(conv))
    for layout in (torch.contiguous_format, torch.channels_last):
        y = advice.function()(x.contiguous(memory_format=layout), w.contiguous(memory_format=layout))
        assert y.is_contiguous(memory_format=layout)
        assert relative_error(as_pairs(y), reference(conv, *noise(conv))) < 1e-2
