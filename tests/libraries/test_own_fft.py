"""Our own FFT against NumPy's in FP64: its kernels on a GPU, and the same source on this processor."""

import ctypes
import math
import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from precadvisor.catalog.targets import resolve_name
from precadvisor.libraries import LIBRARIES
from precadvisor.libraries.cuda.fft import FACTORS, LONGEST_AXIS
from precadvisor.runners.locate import load_nvidia
from precadvisor.workloads.fft import Fft1d, Fft2d, Fft3d, is_smooth
from tests.advice.cases import advise, candidate, rules_of
from tests.libraries.cases import local_device, open_memory, require_library
from tests.optional import require

SIZES = [size for size in range(2, LONGEST_AXIS + 1) if is_smooth(size, FACTORS)]
LARGEST_ERROR = {"fp32": 1e-6, "fp16": 1e-3, "bf16": 6e-3}
# One thread does all of a block's tasks, so barriers have nothing to do.
ON_HOST = """
#include <cmath>
struct float2 { float x, y; };
struct { unsigned x; } threadIdx, blockIdx, gridDim;
extern "C" { float2 tile[1 << 15]; }
#define __device__
#define __global__
#define __shared__
#define __forceinline__
#define __launch_bounds__(...)
#define __syncthreads()
void sincospif(float a, float* s, float* c) { *s = sin(a * M_PI), *c = cos(a * M_PI); }
typedef void Pass(void*, void*, size_t, int);
extern "C" void launch(Pass* pass, int blocks, void* x, void* y, int batch, int back) {
  for (gridDim.x = blocks, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) pass(x, y, batch, back);
}
"""


def runner_for(shape, batch=1, *, on, norm=None):
    device = resolve_name(on).profile.devices[0] if isinstance(on, str) else on
    return LIBRARIES["cuda"].runner((Fft1d, Fft2d, Fft3d)[len(shape) - 1](shape, batch, norm=norm), device)


def random_shape(rng, most_points):
    while True:
        shape = tuple(rng.choice(SIZES[: rng.choice([12, 60, len(SIZES)])]) for _ in range(rng.randint(1, 3)))
        if math.prod(shape) <= most_points:
            return shape


def spectrum_of(pairs, norm=None):
    spectrum = np.fft.fftn(pairs.astype(np.float64) @ [1, 1j], axes=range(1, pairs.ndim - 1), norm=norm)
    return np.stack([spectrum.real, spectrum.imag], -1)


def error(values, truth):
    return np.linalg.norm(values - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize(
    ("shape", "batch", "norm"),
    [
        ((6,), 700, None),
        ((3840,), 2, "ortho"),
        ((270, 100), 2, "forward"),
        ((50, 18, 36), 1, "ortho"),
        ((3, 5, 2), 71, None),
    ],
    ids=str,
)
def test_the_kernels_source_computes_the_transform(shape, batch, norm, tmp_path):
    require(shutil.which("g++"), "g++")
    runner, library = runner_for(shape, batch, on="GTX 1080", norm=norm), tmp_path / "fft.so"
    source = ON_HOST + re.sub(r"start \+= \d+", "start++", runner.source("fp32"))
    subprocess.run(
        ["g++", "-w", "-shared", "-fPIC", "-xc++", "-", "-o", library], input=source.encode(), check=True
    )
    kernels = ctypes.CDLL(library)

    def transform(x, inverse):
        y = np.full((batch + 1, *shape, 2), np.nan, np.float32)
        for number, one in enumerate(runner.passes("fp32"), 1):
            kernels.launch(kernels[f"pass{number}"], one.blocks(batch), x.ctypes, y.ctypes, batch, inverse)
            x = y
        assert np.isnan(y[batch]).all()
        return y[:batch]

    x = np.random.default_rng(0).standard_normal((batch, *shape, 2), np.float32)
    spectrum = transform(x, False)
    assert error(spectrum, spectrum_of(x, norm)) < LARGEST_ERROR["fp32"]
    assert error(transform(spectrum, True), x) < LARGEST_ERROR["fp32"]


@pytest.mark.parametrize(("on", "kib"), [("GTX 1080", 48), ("Tesla T4", 64), ("Jetson AGX Xavier", 96)])
def test_every_pass_fits_the_gpu(on, kib):
    rng = random.Random(kib)
    for shape in [(8192,), (8192, 8192), (128, 128), *(random_shape(rng, 2**26) for _ in range(5))]:
        passes = runner_for(shape, on=on).passes("fp16")
        assert all(one.shared_bytes <= 1024 * kib and one.threads <= 1024 for one in passes), shape
        assert math.prod(stage.radix for one in passes for stage in one.stages) == math.prod(shape)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_it_builds_for_the_xavier_without_spills(precision, tmp_path):
    """NVRTC 13 has dropped Volta, so the PTX that it makes for Turing goes to CUDA 12's assembler."""
    require_library("cuda", "gpu")
    found = (path for entry in sys.path for path in Path(entry).glob("nvidia/cuda_nvcc/bin/ptxas"))
    require(ptxas := next(found, None), "nvidia-cuda-nvcc-cu12")
    nvrtc, program, ptx = load_nvidia("nvrtc"), ctypes.c_void_p(), ctypes.create_string_buffer(2**22)
    source = runner_for((256, 256), on="Jetson AGX Xavier").source(precision)
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"fft.cu", 0, None, None)
    assert nvrtc.nvrtcCompileProgram(program, 0, None) == 0
    nvrtc.nvrtcGetPTX(program, ptx)
    older = re.sub(r"\.version .*\n\.target .*", ".version 6.5\n.target sm_72", ptx.value.decode())
    (tmp_path / "fft.ptx").write_text(older)
    done = subprocess.run(
        [ptxas, "-v", "-arch=sm_72", "fft.ptx"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"(\d+) bytes spill", done.stderr)) == {"0"}


@pytest.mark.parametrize(
    ("shape", "on", "precision", "reason"),
    [
        ("16384", "H100", "fp16", "up to 8192"),
        ("4410", "H100", "bf16", "4410 has another"),
        ("8192", "GTX 1080", "fp32", "shared memory"),
    ],
)
def test_other_sizes_are_unsupported_with_the_reason(shape, on, precision, reason):
    ours = candidate(advise("fft1d", on=on, shape=shape), f"cuda {precision}")
    assert ours.status == "unsupported"
    assert reason in ours.findings[0].message


def test_cuffts_limits_are_not_ours():
    advice = advise("fft2d", on="GTX 1080", shape="1080x1920", max_abs=255, norm="forward")
    assert [candidate(advice, f"cufft {half}").status for half in ("fp16", "bf16")] == ["unsupported"] * 2
    assert [candidate(advice, f"cuda {half}").status for half in ("fp16", "bf16")] == ["ok"] * 2


@pytest.mark.parametrize(("max_abs", "rule"), [(1e5, "overflow"), (1e-3, "underflow")])
def test_its_fp16_has_its_own_range(max_abs, rule):
    ours = candidate(
        advise("fft2d", on="H100", shape="2048x2048", norm="forward", max_abs=max_abs), "cuda fp16"
    )
    assert (ours.status, ours.safe_max_abs) == ("inaccurate", 60000)
    assert rule in rules_of(ours)
    assert 1000 < max_abs * ours.scale < 60000


class OnGpu:
    """Builds every precision of a runner at once, and runs them."""

    def __init__(self, runner, folder):
        self.memory, settings = open_memory(runner.device), runner.settings()
        folders = [folder / setting.precision for setting in settings]
        for each in folders:
            each.mkdir()
        with ThreadPoolExecutor() as pool:
            list(pool.map(runner.build, settings, [()] * len(settings), folders))
        self.routines = {
            setting.precision: runner.routine(setting, self.memory, each)
            for setting, each in zip(settings, folders, strict=True)
        }

    def run(self, routine, source):
        target = self.memory.empty(source.shape, source.precision)
        routine.call(0, 0, target.address, source.address)
        return target

    def upload(self, values, precision):
        return self.memory.cast(self.memory.upload(values), precision, 1)

    def download(self, array):
        return np.frombuffer(self.memory.cast(array, "fp64", 1).owner.read()).reshape(array.shape)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_sizes_match_fp64(seed, tmp_path):
    require_library("cuda", "gpu")
    rng = random.Random(seed)
    shape = random_shape(rng, 2**21)
    batch = rng.randint(1, max(1, min(2**18 // math.prod(shape), 300)))
    gpu = OnGpu(runner_for(shape, batch, on=local_device("gpu"), norm="forward"), tmp_path)
    noise = np.random.default_rng(seed).standard_normal((batch, *shape, 2))
    image = np.random.default_rng(seed).integers(0, 256, noise.shape) * np.array([1.0, 0.0])
    for values in (noise, image):
        truth = spectrum_of(values)
        for precision, routine in gpu.routines.items():
            signal, limit = gpu.upload(values, precision), LARGEST_ERROR[precision]
            before, spectrum = gpu.download(signal), gpu.run(routine, signal)
            restored = gpu.run(inverse := routine.inverse(), spectrum)
            assert error(gpu.download(spectrum) / routine.scale, truth) < limit, (shape, precision)
            assert error(gpu.download(restored), values) < 1.5 * limit, (shape, precision)
            assert routine.scale * inverse.scale == pytest.approx(1)
            assert np.array_equal(gpu.download(signal), before)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8192,), (2048, 2048), (1080, 1920), (128, 128), (125, 81, 64)], ids=str)
def test_fp16_cannot_overflow_within_its_safe_range(shape, tmp_path):
    """A single wave is the worst input, as all of it lands in one bin."""
    require_library("cuda", "gpu")
    runner = runner_for(shape, on=local_device("gpu"), norm="forward")
    gpu = OnGpu(runner, tmp_path)
    turns = sum(n * (size // 3) / size for n, size in zip(np.indices(shape, sparse=True), shape, strict=True))
    wave = runner.safe_max_abs * np.stack([np.cos(math.tau * turns), np.sin(math.tau * turns)], -1)[None]
    routine = gpu.routines["fp16"]
    spectrum = gpu.run(routine, gpu.upload(wave, "fp16"))
    assert gpu.download(spectrum).max() == pytest.approx(runner.safe_max_abs, rel=2e-3)
    assert error(gpu.download(gpu.run(routine.inverse(), spectrum)), wave) < 2e-3
