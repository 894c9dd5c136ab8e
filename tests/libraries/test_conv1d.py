"""conv1d against its definition in FP64: every library's methods, and our own kernels."""

import random

import numpy as np
import pytest

from precadvisor.catalog.targets import resolve_name
from precadvisor.core.setting import Setting
from precadvisor.libraries.cuda.conv1d import OwnConv1d
from precadvisor.workloads.conv1d import Conv1d
from tests.libraries.cases import (
    allowed_error,
    function_of,
    local_device,
    require_library,
    supported_settings,
)
from tests.libraries.kernels_on_host import compile_for_host
from tests.libraries.test_own_fft import OnGpu
from tests.references import reference, relative_error


def random_filter(rng):
    length, kernel = (rng.randint(1, rng.choice(limits)) for limits in ([9, 3000, 50000], [8, 300, 6000]))
    return Conv1d((length,), rng.randint(1, 3), kernel)


def typical_error(conv, found, wanted):
    """A few outputs may cancel to nearly nothing, so the error is set against a typical one."""
    return np.sqrt(np.mean((found - wanted) ** 2) / conv.kernel)


def operands(conv, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in conv.operand_shapes]


@pytest.mark.parametrize("conv", [Conv1d((9001,), 2, 254), Conv1d((5,), 3, 3001)], ids=Conv1d.describe)
def test_the_source_of_our_overlap_save_filters(conv, tmp_path):
    runner = OwnConv1d("cuda", conv, resolve_name("GTX 1080").profile.devices[0])
    launch, block = (
        compile_for_host(runner.source(Setting.parse("cuda", "fp32", "overlap")), tmp_path),
        runner.block,
    )
    (x, w), spectrum = operands(conv), np.zeros(2 * block, np.float32)
    y = np.full((conv.batch + 1, *conv.shape), np.nan, np.float32)
    launch("filter1", 1, w, 0, spectrum, conv.kernel, block, 0)
    launch("filter1", runner.pairs(block), x, y, spectrum, *conv.shape, runner.step(block), conv.padding)
    assert relative_error(y[:-1], reference(conv, x, w)) < 2e-6
    assert np.isnan(y[-1]).all()


@pytest.mark.parametrize("library", ["numpy", "scipy", "torch"])
def test_every_method_matches_fp64_at_random_sizes_and_scales(library):
    require_library(library, "cpu")
    rng, cpu = random.Random(0), local_device("cpu")
    for seed in range(12):
        conv, scale = random_filter(rng), np.float32(rng.choice([1e-20, 1, 1e10]))
        x, w = operands(conv, seed)
        wanted = reference(conv, x, w)
        for setting in supported_settings(conv, library, cpu):
            found = function_of(conv, cpu, setting)(x, w[0] * scale)
            assert found.shape == x.shape
            assert typical_error(conv, found / scale, wanted) < allowed_error(conv, "fp32"), (conv, setting)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_our_kernels_match_fp64_at_random_sizes(seed, tmp_path):
    require_library("cuda", "gpu")
    conv = random_filter(random.Random(seed))
    runner = OwnConv1d("cuda", conv, local_device("gpu"))
    gpu, (x, w) = OnGpu(runner, runner.settings(), tmp_path), operands(conv, seed)
    for setting, routine in gpu.routines.items():
        y = gpu.run(routine, gpu.upload(x, setting.precision), x.shape, gpu.upload(w, setting.precision))
        error = typical_error(conv, gpu.download(y), reference(conv, x, w))
        assert error < allowed_error(conv, setting.precision), (conv, setting)
