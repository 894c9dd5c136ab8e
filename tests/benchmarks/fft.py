"""`function()` for FFTs and filters against its rivals at their best, all out of place and in one run.

    python tests/benchmarks/fft.py VKFFT_PLAN.so [PART ...] [--own]
    python tests/benchmarks/fft.py --cpu

A part is one of new, more, earlier, arrays and filters, or a row such as 1080x1920:16 or r400:262144, where
the r stands for real. `--own` asks no questions, and takes our own kernels. Run it where pyvkfft is not
installed, and build the library with the headers from its source package:

    nvcc -w -shared -Xcompiler -fPIC -DCUDA_TOOLKIT_ROOT_DIR='"/usr/local/cuda"' -I VkFFT/vkFFT \\
        tests/benchmarks/vkfft_plan.cu -o vkfft_plan.so -lnvrtc -lcuda
"""

import argparse
import ctypes
import os
import sys
import tempfile
import time
from functools import partial
from statistics import geometric_mean

import numpy as np
import scipy.signal
import torch

import precadvisor
from precadvisor.backends.sampler import TimedCall, sample, wall_clock_burst
from precadvisor.core.setting import Setting
from precadvisor.libraries import LIBRARIES
from precadvisor.libraries.torch.filters import filter_by_blocks
from precadvisor.libraries.torch.tensors import from_torch
from precadvisor.runners.base import TrialInputs
from precadvisor.runners.locate import load_nvidia
from precadvisor.runners.nvidia import LibraryError
from precadvisor.workloads import WORKLOADS
from precadvisor.workloads.conv1d import Conv1d
from tests.libraries.cases import function_of, local_device, open_memory

ROWS = {
    "new": "r2048x2048:16 r1080x1920:16 r400:262144 44100:512 16384:2048 1048576:32",
    "more": "r720x1280:64 r128x128x128:32 r16000:4096 r262144:256 1001:32768 131072:256",
    "earlier": "2048x2048:16 1024x1024:64 1080x1920:8 128x128:256 4096:8192 512x512x512:1 1024:1",
}
TAPS, SAMPLES, CPU_SAMPLES = (63, 255, 1023, 4095), 2**25, 2**21
TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
goals, asking = {}, []


def parse_row(row):
    shape, batch = row.removeprefix("r").split(":")
    shape = tuple(map(int, shape.split("x")))
    return WORKLOADS[f"fft{len(shape)}d"](shape, int(batch), real=row[0] == "r", norm="backward")


def function_for(work, own, **question):
    """The function of a new question, or with `own` that of the setting."""
    if own:
        return function_of(work, local_device("gpu"), own, check=True)
    parameters, start = vars(work), time.perf_counter()
    advice = precadvisor.recommend(work.name, **parameters, **question)
    asking.append((work.family, time.perf_counter() - start))
    print(f"asked in {asking[-1][1]:.2f} s: {advice.best.library} {advice.best.precision}", end="; ")
    return advice.function()


def microseconds(work, calls, synchronize, seconds=0.04):
    """Times the calls in turn, and prints them."""
    for call in calls.values():
        call(), call()
    synchronize()
    subjects = [TimedCall(wall_clock_burst(call, synchronize), seconds, 5) for call in calls.values()]
    times = {
        name: 1e6 * each.seconds for name, each in zip(calls, sample(subjects, seconds / 10), strict=True)
    }
    print(work.describe(), ", ".join(f"{name} {each:.1f}" for name, each in times.items()), flush=True)
    return times


def copy_of(x):
    """One read and one write of the array."""
    return partial(torch.empty_like(x).copy_, x)


def rivals(fft, arrays, vkfft, plans):
    """The calls of cuFFT and VkFFT in each precision that they take. VkFFT's plans are added to `plans`."""
    gpu, calls, pointer = local_device("gpu"), {}, ctypes.c_void_p
    runner, output = LIBRARIES["cufft"].runner(fft, gpu), torch.empty(fft.output_shape, device="cuda")
    for precision, x in arrays.items():
        try:
            run = runner.prepare(runner.setting(precision), TrialInputs([from_torch(x)], open_memory(gpu)))
            calls[f"cuFFT {precision}"] = lambda run=run: run.call()
        except LibraryError:
            pass
        sizes = len(fft.shape), (ctypes.c_long * 3)(*fft.shape), ctypes.c_long(fft.batch)
        addresses = pointer(x.data_ptr()), pointer(output.data_ptr())
        if precision != "bf16" and (
            plan := vkfft.make_plan(*sizes, precision == "fp16", fft.real, *addresses)
        ):
            plans.append(pointer(plan))
            calls[f"VkFFT {precision}"] = lambda plan=plans[-1], keeps=output: vkfft.forward(plan)
    return calls


def error_of(found, wanted):
    found = torch.view_as_complex(found.double()) if found.ndim > wanted.ndim else found
    return float((found - wanted).norm() / wanted.norm())


def on_16_bits(row, vkfft, own):
    """Returns our time over the best rival's."""
    fft, plans = parse_row(row), []
    function = function_for(fft, own and Setting("cuda", "fp16"))
    exact = torch.randn(fft.operand_shapes[0], device="cuda") / 4  # So that every spectrum fits FP16.
    arrays = {precision: exact.to(dtype) for precision, dtype in TYPES.items()}
    others, x = rivals(fft, arrays, vkfft, plans), arrays["fp16"]
    calls = {"ours": partial(function, x), "copy": copy_of(x), **others}
    times = microseconds(fft, calls, torch.cuda.synchronize)
    for plan in plans:
        vkfft.free_plan(plan)
    ends = exact[[0, -1]].double() if fft.real else torch.view_as_complex(exact[[0, -1]].double())
    y, transform = function(x), torch.fft.rfftn if fft.real else torch.fft.fftn
    y = torch.view_as_real(y) if y.is_complex() else y
    error = error_of(torch.cat([y[:1], y[-1:]]), transform(ends, dim=fft.axes))
    ratio = times["ours"] / min(map(times.get, others))
    print(f"  {ratio:.2f}× the best rival, {times['ours'] / times['copy']:.2f}× a copy, error {error:.1e}")
    return ratio


def on_complex64(own):
    fft = parse_row("2048x2048:16")
    function = function_for(fft, own and Setting("cuda", "fp16"), dtype="fp32")
    x = torch.randn(fft.batch, *fft.shape, dtype=torch.cfloat, device="cuda")
    calls = {"ours": partial(function, x), "copy": copy_of(x), "cuFFT fp32": partial(torch.fft.fft2, x)}
    times = microseconds(fft, calls, torch.cuda.synchronize, 0.2)
    ratio = times["ours"] / times["cuFFT fp32"]
    scaled = (x * 10.0**power for power in range(-12, 13, 3))
    error = max(error_of(function(each)[:1], torch.fft.fft2(each[:1].cdouble())) for each in scaled)
    goals[f"complex64 arrays take {ratio:.2f}× cuFFT's time (goal 0.70)"] = ratio <= 0.7
    goals[f"their error is at most {error:.1e} from 1e-12 to 1e12 (goal 1e-3)"] = error < 1e-3


def gain_of_filter(taps, own):
    """Returns the gain over overlap-save in torch, at its best block size."""
    conv = Conv1d((SAMPLES,), kernel=taps)
    function = function_for(conv, own and Setting.parse("cuda", "fp32", "overlap"), dtype="fp32")
    x, w = torch.randn(1, SAMPLES, device="cuda"), torch.randn(taps, device="cuda")
    sizes = [size for size in (512, 1024, 2048, 4096, 8192, 16384, 32768, 65536) if 4 <= size / taps <= 70]
    others = {f"torch {size}": partial(filter_by_blocks, x, w, size) for size in sizes}
    calls = {"ours": partial(function, x, w), "copy": copy_of(x), **others}
    times = microseconds(conv, calls, torch.cuda.synchronize)
    print(f"  error {error_of(function(x, w), filter_by_blocks(x.double(), w.double(), 16384)):.1e}")
    return min(map(times.get, others)) / times["ours"]


def share_of_scipy(taps):
    """Returns our time on the CPU over that of SciPy's best method."""
    conv, rng = Conv1d((CPU_SAMPLES,), kernel=taps), np.random.default_rng(0)
    function = function_for(conv, None, dtype="fp32", device="cpu")
    x, w = rng.standard_normal(CPU_SAMPLES, np.float32), rng.standard_normal(taps, np.float32)
    others = {
        "direct": partial(scipy.signal.correlate, x, w, "same", "direct"),
        "fftconvolve": partial(scipy.signal.fftconvolve, x, w[::-1], "same"),
        "oaconvolve": partial(scipy.signal.oaconvolve, x, w[::-1], "same"),
    }
    times = microseconds(conv, {"ours": partial(function, x, w), **others}, lambda: None, 0.5)
    return times["ours"] / min(map(times.get, others))


def on_gpu(vkfft_path, parts, own):
    load_nvidia("nvrtc")
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    vkfft, ratios = ctypes.CDLL(vkfft_path), []
    vkfft.make_plan.restype = ctypes.c_void_p
    if not own:
        precadvisor.recommend("fft1d", shape=32)  # The first question of all also probes the device.
    for part in parts:
        if part == "arrays":
            on_complex64(own)
        elif part == "filters":
            gain = geometric_mean(gain_of_filter(taps, own) for taps in TAPS)
            goals[f"the filters are {gain:.2f}× as fast as the best by hand (goal 3.5)"] = gain >= 3.5
        else:
            found = [on_16_bits(row, vkfft, own) for row in ROWS.get(part, part).split()]
            ratios += found if part in ("new", "more") else []
    if ratios:
        mean, worst = geometric_mean(ratios), max(ratios)
        goals[f"{len(ratios)} rows take {mean:.2f}× the best rival's time (goal 0.80)"] = mean <= 0.8
        goals[f"{worst:.2f}× at worst (goal 1.10)"] = worst <= 1.1
    if longest := max((seconds for family, seconds in asking if family == "fft"), default=0):
        goals[f"a new FFT question takes at most {longest:.2f} s (goal 3)"] = longest <= 3
    print(torch.cuda.get_device_name())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("vkfft", nargs="?")
    parser.add_argument("parts", nargs="*", default=[*ROWS, "arrays", "filters"])
    parser.add_argument("--own", action="store_true")
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as store:
        os.environ["PRECADVISOR_CACHE_DIR"] = store
        if options.cpu:
            share = max(map(share_of_scipy, TAPS))
            goals[f"conv1d takes at most {share:.2f}× the time of SciPy's best (goal 1.05)"] = share <= 1.05
        else:
            if not options.own:
                os.environ["CUDA_CACHE_PATH"] = store  # NVRTC keeps a cache too.
            on_gpu(options.vkfft, options.parts, options.own)
    print(*(f"{'met' if met else 'MISSED'}: {goal}" for goal, met in goals.items()), sep="\n")
    sys.exit(not all(goals.values()))
