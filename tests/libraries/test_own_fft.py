"""Our own FFT against NumPy's in FP64: its kernels on a GPU, and the same source on this processor."""

import ctypes
import math
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from precadvisor.catalog.targets import resolve_name
from precadvisor.core.setting import Setting
from precadvisor.libraries import LIBRARIES
from precadvisor.libraries.cuda.fft import FACTORS
from precadvisor.runners.locate import load_nvidia
from precadvisor.workloads.fft import Fft1d, Fft2d, Fft3d, is_smooth
from tests.advice.cases import advise, candidate, rules_of
from tests.libraries.cases import local_device, open_memory, require_library
from tests.libraries.kernels_on_host import compile_for_host
from tests.optional import require
from tests.references import reference, relative_error

SIZES = [size for size in range(2, 2**17) if is_smooth(size, FACTORS)]
LARGEST_ERROR = {"fp32": 1e-6, "fp16": 1e-3, "bf16": 7e-3}
FP32, FP16, BF16 = (Setting("cuda", precision) for precision in LARGEST_ERROR)
FP16_ON_FP32, BF16_ON_FP32 = (setting._replace(cast_from="fp32") for setting in (FP16, BF16))


def runner_for(shape, batch=1, *, on, norm=None, real=False):
    device = resolve_name(on).profile.devices[0] if isinstance(on, str) else on
    return LIBRARIES["cuda"].runner((Fft1d, Fft2d, Fft3d)[len(shape) - 1](shape, batch, real, norm), device)


def random_shape(rng, most_points):
    while True:
        ranges = [rng.choice([16, 100, 500, len(SIZES)]) for _ in range(rng.randint(1, 3))]
        shape = tuple(rng.choice(SIZES[:count]) for count in ranges)
        if math.prod(shape) <= most_points:
            return shape


def inverse_of(fft, pairs):
    signal = (np.fft.irfftn if fft.real else np.fft.ifftn)(pairs @ [1, 1j], fft.shape, fft.axes, fft.norm)
    return signal if fft.real else np.stack([signal.real, signal.imag], -1)


def on_host(runner, kernels, folder, *, inverse=False):
    """Returns the transform, which checks that nothing is written beyond its output or its workspace."""
    fft, launch = runner.workload, compile_for_host(runner.source(kernels), folder)
    shape, room = fft.operand_shapes[0] if inverse else fft.output_shape, kernels.workspace_bytes(fft.batch)

    def transform(x):
        y = np.full((fft.batch + 1, *shape[1:]), np.nan, np.float32)
        workspace = np.full(room + 4096, 255, np.uint8)
        for number, one in enumerate(kernels.passes, 1):
            target = workspace if room and number < len(kernels.passes) else y
            launch(f"{kernels.name}{number}", one.blocks(fft.batch), x, target, fft.batch, inverse)
            x = target
        assert np.isnan(y[-1]).all()
        assert (workspace[room:] == 255).all()
        return y[:-1]

    return transform


@pytest.mark.parametrize(
    ("shape", "batch", "norm", "real"),
    [
        ((6,), 700, None, False),
        ((1001,), 4, "ortho", False),
        ((44100,), 2, "ortho", False),
        ((270, 100), 2, "forward", False),
        ((50, 18, 36), 1, "ortho", False),
        ((400,), 13, "forward", True),
        ((270, 100), 2, None, True),
        ((3, 5, 4), 71, "ortho", True),
        ((77, 135), 2, None, True),
        ((3, 20000), 2, "forward", True),
    ],
    ids=str,
)
def test_the_kernels_source_computes_the_transform(shape, batch, norm, real, tmp_path):
    runner, rng = runner_for(shape, batch, on="GTX 1080", norm=norm, real=real), np.random.default_rng(0)
    fft = runner.workload
    x, spectrum = (rng.standard_normal(each, np.float32) for each in (*fft.operand_shapes, fft.output_shape))
    forward = on_host(runner, runner.kernels(FP32), tmp_path)
    inverse = on_host(runner, runner.kernels(FP32, inverse=True), tmp_path, inverse=True)
    assert relative_error(forward(x), reference(fft, x)) < LARGEST_ERROR["fp32"]
    # This is not the spectrum of a real signal, and NumPy's result is wanted all the same.
    assert relative_error(inverse(spectrum), inverse_of(fft, spectrum)) < LARGEST_ERROR["fp32"]


def test_16_bits_between_passes_hold_any_magnitude_and_a_nan(tmp_path):
    scales = np.float32([1e-30, 1e-12, 1, 1e12, 1e30, 0, np.nan])
    runner = runner_for((128, 128), len(scales), on="GTX 1080")
    kernels = runner.kernels(FP16_ON_FP32)
    assert kernels.workspace_bytes(1) == 128 * 128 * 4
    x = (np.random.default_rng(0).random((len(scales), 128, 128, 2), np.float32).T * scales).T.copy()
    found, wanted = on_host(runner, kernels, tmp_path)(x), reference(runner.workload, x)
    assert max(map(relative_error, found[:-2], wanted[:-2])) < 4e-4
    assert not found[-2].any()
    assert not np.isfinite(found[-1]).any()


@pytest.mark.parametrize(
    ("values", "real", "parts"), [("int16", False, 2), ("uint8", False, 1), ("int8", True, 1)]
)
def test_the_first_pass_reads_integers(values, real, parts, tmp_path):
    runner, limits = runner_for((12, 20), 3, on="GTX 1080", real=real), np.iinfo(values)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (3, 12, 20, parts), values)
    kernels = runner.kernels(FP32).reading(values, real_signal=parts == 1 and not real)
    wanted = reference(runner.workload, x if real or parts == 2 else x * [1, 0])
    assert relative_error(on_host(runner, kernels, tmp_path)(x), wanted) < LARGEST_ERROR["fp32"]


@pytest.mark.parametrize(("on", "kib"), [("GTX 1080", 48), ("Tesla T4", 64), ("Jetson AGX Xavier", 96)])
def test_every_pass_fits_the_gpu(on, kib):
    rng = random.Random(kib)
    large = [(8192,), (8192, 8192), (2**27,), (13**7,), (44100,)]
    for shape in [*large, *(random_shape(rng, 2**26) for _ in range(8))]:
        runner = runner_for(shape, on=on, real=rng.random() < 0.5)
        kernels = runner.kernels(rng.choice([FP32, FP16, FP16_ON_FP32]), inverse=rng.random() < 0.5)
        assert all(one.shared_bytes <= 1024 * kib and one.threads <= 1024 for one in kernels.passes), shape
        radices = [stage.radix for one in kernels.passes for stage in one.stages]
        assert math.prod(radices) == math.prod(kernels.problem.complex_shape)


@pytest.mark.parametrize(("setting", "real"), [(FP16, True), (BF16, False), (FP16_ON_FP32, False)], ids=str)
def test_it_builds_for_the_xavier_without_spills(setting, real, tmp_path):
    """NVRTC 13 has dropped Volta, so the PTX that it makes for Turing goes to CUDA 12's assembler."""
    require_library("cuda", "gpu")
    found = (path for entry in sys.path for path in Path(entry).glob("nvidia/cuda_nvcc/bin/ptxas"))
    require(ptxas := next(found, None), "nvidia-cuda-nvcc-cu12")
    nvrtc, program, ptx = load_nvidia("nvrtc"), ctypes.c_void_p(), ctypes.create_string_buffer(2**22)
    runner = runner_for((256, 256), on="Jetson AGX Xavier", real=real)
    source = runner.source(runner.kernels(setting))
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
        (2**28, "H100", "fp16", "up to 134217728"),
        (1700, "H100", "bf16", "1700 has another"),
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
    """Builds some settings of a runner at once, and runs them."""

    def __init__(self, runner, settings, folder):
        self.memory = open_memory(runner.device)
        folders = [folder / str(setting) for setting in settings]
        for each in folders:
            each.mkdir()
        with ThreadPoolExecutor() as pool:
            list(pool.map(runner.build, settings, [()] * len(settings), folders))
        self.routines = {
            setting: runner.routine(setting, self.memory, each)
            for setting, each in zip(settings, folders, strict=True)
        }

    def run(self, routine, source, shape, *others):
        target = self.memory.empty(shape, source.precision)
        workspace = self.memory.zeros((routine.workspace_bytes,), "int8")
        routine.call(0, workspace.address, target.address, *(each.address for each in (source, *others)))
        self.memory.synchronize()
        return target

    def upload(self, values, precision):
        return self.memory.cast(self.memory.upload(values), precision, 1)

    def download(self, array):
        return np.frombuffer(self.memory.cast(array, "fp64", 1).owner.read()).reshape(array.shape)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(48))
def test_random_sizes_match_fp64(seed, tmp_path):
    require_library("cuda", "gpu")
    rng = random.Random(seed)
    shape = (
        random_shape(rng, 2**21)
        if seed % 8 > 1
        else (rng.choice(SIZES[100:200]) * rng.choice(SIZES[200:300]),)
    )
    batch = rng.randint(1, max(1, min(2**18 // math.prod(shape), 300)))
    runner = runner_for(shape, batch, on=local_device("gpu"), norm="forward", real=seed % 2 == 1)
    fft, gpu = (
        runner.workload,
        OnGpu(runner, [FP32, FP16, rng.choice([BF16, FP16_ON_FP32, BF16_ON_FP32])], tmp_path),
    )
    noise = np.random.default_rng(seed).standard_normal(fft.operand_shapes[0])
    image = np.random.default_rng(seed).integers(0, 256, noise.shape) * (
        1.0 if fft.real else np.array([1.0, 0.0])
    )
    for values in (noise, image):
        truth = reference(fft, values)
        for setting, routine in gpu.routines.items():
            signal = gpu.upload(values, setting.cast_from or setting.precision)
            before, limit = gpu.download(signal), LARGEST_ERROR[setting.precision]
            spectrum = gpu.run(routine, signal, fft.output_shape)
            restored = gpu.run(inverse := routine.inverse(), spectrum, signal.shape)
            assert relative_error(gpu.download(spectrum), truth) < limit, (shape, setting)
            assert relative_error(gpu.download(restored), values) < 1.5 * limit, (shape, setting)
            assert routine.scale * inverse.scale == pytest.approx(1)
            assert np.array_equal(gpu.download(signal), before)


@pytest.mark.gpu
@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("shape", [(8192,), (44100,), (2**20,), (1080, 1920), (125, 81, 64)], ids=str)
def test_fp16_cannot_overflow_within_its_safe_range(shape, real, tmp_path):
    """A single wave is the worst input, as all of it lands in one bin."""
    require_library("cuda", "gpu")
    runner = runner_for(shape, on=local_device("gpu"), norm="forward", real=real)
    fft, gpu = runner.workload, OnGpu(runner, [FP16], tmp_path)
    turns = sum(n * (size // 3) / size for n, size in zip(np.indices(shape, sparse=True), shape, strict=True))
    wave = runner.safe_max_abs * np.stack([np.cos(math.tau * turns), np.sin(math.tau * turns)], -1)[None]
    wave = wave[..., 0].copy() if real else wave
    routine = gpu.routines[FP16]
    spectrum = gpu.run(routine, gpu.upload(wave, "fp16"), fft.output_shape)
    assert relative_error(gpu.download(spectrum), reference(fft, wave)) < 2e-3
    assert relative_error(gpu.download(gpu.run(routine.inverse(), spectrum, wave.shape)), wave) < 2e-3
