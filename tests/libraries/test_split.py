"""The FP32 product from FP16 pieces is as accurate as FP32's own in every row, on any data."""

import numpy as np
import pytest

from precadvisor.backends.cuda.driver import Launch
from precadvisor.catalog.targets import resolve_name
from precadvisor.core.setting import Setting
from precadvisor.libraries import LIBRARIES
from precadvisor.libraries.cuda.split import SplitGemm
from precadvisor.workloads.gemm import Gemm
from tests.libraries.cases import function_of, local_device, require_library
from tests.libraries.test_function import ADAPTERS, as_pairs, held

SPLIT, PLAIN = Setting.parse("cuda", "fp32", "split"), Setting("cublas", "fp32")


def operands(kind, gemm):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape) for shape in gemm.operand_shapes)
    m, n, k = gemm.shape
    rows, columns, terms = (10 ** rng.uniform(-6, 6, size) for size in (m, n, k))
    a, b = {
        "normal": (a, b),
        "positive": (abs(a), abs(b)),
        "scaled lines": (a * rows[:, None], b * columns),
        "scaled terms": (a * terms, b / terms[:, None]),
        "heavy tails": (a * np.exp(5 * a), b * np.exp(5 * b)),
        "extremes": (a * 5e37, b * 1e-41),
        "sparse": (a * (a > 1), b * (b > 1)),
    }[kind]
    return a.astype("float32"), b.astype("float32")


def multiply(gemm, setting, a, b):
    require_library(setting.library, "gpu")
    return function_of(gemm, local_device("gpu"), setting, data_on="host")(a, b)


@pytest.fixture(params=["own", "portable"])
def instructions(request, monkeypatch):
    """Hopper can also run the kernel that other GPUs get."""
    if request.param == "portable":
        monkeypatch.setattr(SplitGemm, "_has_warpgroups", False)


@pytest.mark.gpu
@pytest.mark.parametrize("gemm", [Gemm((1664, 1536, 1024)), Gemm((301, 515, 1031), 3)], ids=Gemm.describe)
@pytest.mark.parametrize(
    "kind", ["normal", "positive", "scaled lines", "scaled terms", "heavy tails", "extremes", "sparse"]
)
def test_every_row_is_about_as_accurate_as_in_fp32(instructions, gemm, kind):
    a, b = operands(kind, gemm)
    wanted = a.astype(float) @ b.astype(float)
    ours, plain = (
        np.linalg.norm((multiply(gemm, setting, a, b) - wanted) / abs(wanted).max(1, keepdims=True), axis=-1)
        / np.linalg.norm(wanted / abs(wanted).max(1, keepdims=True), axis=-1)
        for setting in (SPLIT, PLAIN)
    )
    # Where a few terms make up a row, FP32's own error is a matter of luck.
    assert (ours <= 1.5 * (np.maximum(plain, 1e-6) if kind == "heavy tails" else plain)).all()


@pytest.mark.gpu
def test_infinities_and_nan_and_lone_small_values_come_out_as_in_fp32(instructions):
    gemm = Gemm((640, 384, 256))
    [a], [b] = operands("normal", gemm)
    a[3, 5], a[130, 7], b[9, 200] = np.inf, np.nan, -np.inf
    a[300], b[0, :128] = 0, 0
    a[300, :2] = 1e30, 1e-30  # Only the small value counts, as the large one meets zeros.
    a[400], b[:, 5] = 3e38, 1
    a[600] = 0
    ours, plain = (multiply(gemm, setting, a, b) for setting in (SPLIT, PLAIN))
    ordinary = np.arange(640) != 400  # Which sums overflow on the way depends on their order.
    np.testing.assert_allclose(ours[ordinary], plain[ordinary], rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(ours[300, :128], plain[300, :128], rtol=1e-6)
    assert ours[400, 5] == np.inf


@pytest.mark.gpu
@pytest.mark.parametrize("adapter", ADAPTERS["gpu"])
def test_products_that_keep_being_redone_go_to_the_plain_call(adapter, monkeypatch):
    require_library("cuda", "gpu")
    gemm, launch, launches = Gemm((512, 512, 256)), Launch.__call__, []
    monkeypatch.setattr(Launch, "__call__", lambda *arguments: launches.append(1) or launch(*arguments))
    [a], [b] = operands("normal", gemm)

    def split_calls(rows_with_nan):
        values = a.copy()
        values[rows_with_nan, 0] = np.nan
        arrays = [held(x, adapter, "gpu", "float32") for x in (values, b)]
        run = function_of(gemm, local_device("gpu"), SPLIT, check=True)
        launches.clear()
        for _ in range(10):
            np.testing.assert_allclose(as_pairs(run(*arrays)), values @ b, atol=1e-3)
        return len(launches) / 4

    assert [split_calls(rows) for rows in ([], [0], [0, 128, 256, 384])] == [10, 10, 3]


@pytest.mark.gpu
def test_a_checked_split_product_can_be_captured_from_its_first_call():
    require_library("cuda", "gpu")
    gemm = Gemm((256, 256, 256))
    a, b = (held(x[0], "torch", "gpu", "float32") for x in operands("normal", gemm))
    import torch

    run, graph = function_of(gemm, local_device("gpu"), SPLIT, check=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        c = run(a, b)
    graph.replay()
    np.testing.assert_allclose(as_pairs(c), as_pairs(a) @ as_pairs(b), atol=1e-3)


@pytest.mark.parametrize("gpu", ["H200", "RTX 3090"])
def test_the_kernels_compile(gpu, tmp_path):
    require_library("cuda", "gpu")
    LIBRARIES["cuda"].runner(Gemm((128, 128, 128)), resolve_name(gpu).profile.devices[0]).build(
        SPLIT, (), tmp_path
    )
    assert (tmp_path / "split").read_bytes().startswith(b"\x7fELF")
