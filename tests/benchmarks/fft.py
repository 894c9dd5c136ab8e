"""The pick for FFTs without VkFFT, against the best of cuFFT and VkFFT, all out of place and in one run.

    python tests/benchmarks/fft.py TIMINGS.jsonl VKFFT_PLAN.so [SHAPE:BATCH ...]

The shapes are the file's FFT rows that our FFT takes, and any others that are named. Build the library with
the headers from pyvkfft's source package:

    nvcc -w -shared -Xcompiler -fPIC -DCUDA_TOOLKIT_ROOT_DIR='"/usr/local/cuda"' -I VkFFT/vkFFT \\
        tests/benchmarks/vkfft_plan.cu -o vkfft_plan.so -lnvrtc -lcuda
"""

import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from precadvisor.backends import backend_of
from precadvisor.backends.cuda.detect import detect_gpus
from precadvisor.backends.sampler import TimedCall, sample, wall_clock_burst
from precadvisor.core.devices import Gpu
from precadvisor.libraries import LIBRARIES
from precadvisor.libraries.cuda.fft import FACTORS, LONGEST_AXIS
from precadvisor.runners.base import TrialInputs
from precadvisor.runners.locate import load_nvidia
from precadvisor.runners.nvidia import LibraryError
from precadvisor.workloads import WORKLOADS
from precadvisor.workloads.fft import is_smooth

HEADLINE = (2048, 2048), 16


def ask(fft):
    """The pick, and the seconds that a new question takes from the command line."""
    flags = ["--workload", fft.name, "--shape", "x".join(map(str, fft.shape)), "--batch", str(fft.batch)]
    start = time.perf_counter()
    answer = subprocess.check_output([sys.executable, "-m", "precadvisor", "recommend", *flags, "--json"])
    return json.loads(answer)["best"], time.perf_counter() - start


def time_all(fft, memory, vkfft):
    """Seconds by (library, precision)."""
    exact, calls, plans = memory.normal(fft.operand_shapes[0], seed=1), {}, []
    operands = {precision: memory.cast(exact, precision, 1) for precision in ("fp32", "fp16", "bf16")}
    for library in ("cufft", "cuda"):
        runner = LIBRARIES[library].runner(fft, memory.device)
        for precision, x in operands.items():
            with tempfile.TemporaryDirectory() as folder:
                runner.build(runner.setting(precision), (), Path(folder))
                try:
                    run = runner.prepare(runner.setting(precision), TrialInputs([x], memory, Path(folder)))
                except LibraryError:
                    continue
            calls[library, precision] = lambda run=run: run.call()
    output, pointer = memory.empty(fft.output_shape, "fp32"), ctypes.c_void_p
    for precision in ("fp32", "fp16"):
        sizes = len(fft.shape), (ctypes.c_long * 3)(*fft.shape), ctypes.c_long(fft.batch)
        arrays = pointer(operands[precision].address), pointer(output.address)
        if plan := vkfft.make_plan(*sizes, precision == "fp16", *arrays):
            plans.append(pointer(plan))
            calls["vkfft", precision] = partial(vkfft.forward, plans[-1])
    subjects = [TimedCall(wall_clock_burst(call, memory.synchronize), 0.04, 5) for call in calls.values()]
    seconds = {name: timing.seconds for name, timing in zip(calls, sample(subjects, 0.004), strict=True)}
    for plan in plans:
        vkfft.free_plan(plan)
    return seconds


def main(timings, vkfft_path, *others):
    rows = [json.loads(line) for line in Path(timings).read_text().splitlines()]
    sizes = [
        (tuple(row["params"]["shape"]), row["params"]["batch"]) for row in rows if row["workload"] == "fft"
    ]
    sizes = [size for size in sizes if all(n <= LONGEST_AXIS and is_smooth(n, FACTORS) for n in size[0])]
    named = [
        (tuple(map(int, shape.split("x"))), int(batch)) for shape, batch in (o.split(":") for o in others)
    ]
    ffts = {size: WORKLOADS[f"fft{len(size[0])}d"](*size) for size in (*sizes, *named)}
    ask(WORKLOADS["fft1d"]((32,)))  # The first question of all also probes the device.
    answers = {size: ask(fft) for size, fft in ffts.items()}  # Before this process occupies the GPU.

    gpu = next(found for found in detect_gpus() if isinstance(found, Gpu))
    memory, _, vkfft = backend_of(gpu).open_memory(gpu), load_nvidia("nvrtc"), ctypes.CDLL(vkfft_path)
    vkfft.make_plan.restype = ctypes.c_void_p
    ratios, goals = {}, {}
    for size, fft in ffts.items():
        (best, asking), seconds = answers[size], time_all(fft, memory, vkfft)
        pick = seconds[best["library"], best["precision"]]
        ratios[size] = pick / min(s for (library, _), s in seconds.items() if library != "cuda")
        times = ", ".join(f"{' '.join(name)} {s * 1e6:.1f}" for name, s in seconds.items())
        print(f"{fft.describe()}: {best['library']} {best['precision']} (error {best['error']:.1e}) takes")
        print(f"  {ratios[size]:.2f}× the best rival's time; asked in {asking:.2f} s; µs: {times}")
        if size == HEADLINE:
            gain, behind = seconds["cufft", "fp32"] / pick, pick / seconds["vkfft", "fp16"]
            goals[f"{gain:.2f}× as fast as cuFFT in fp32 (goal 1.75)"] = gain >= 1.75
            goals[f"{behind:.2f}× the time of VkFFT in fp16 (goal 1)"] = behind <= 1
            goals[f"error {best['error']:.1e} (goal 1e-3)"] = best["error"] < 1e-3
    mean, worst = statistics.geometric_mean(map(ratios.get, sizes)), max(map(ratios.get, sizes))
    longest = max(asking for _, asking in answers.values())
    goals[f"{mean:.2f}× the best rival over the file's {len(sizes)} shapes (goal 1.03)"] = mean <= 1.03
    goals[f"{worst:.2f}× at worst (goal 1.25)"] = worst <= 1.25
    goals[f"a new question takes at most {longest:.2f} s (goal 2.5)"] = longest <= 2.5
    print(gpu.name, *(f"{'met' if met else 'MISSED'}: {goal}" for goal, met in goals.items()), sep="\n")
    return all(goals.values())


if __name__ == "__main__":
    if LIBRARIES["vkfft"].locate():
        sys.exit("run this where pyvkfft is not installed")
    with tempfile.TemporaryDirectory() as store:
        os.environ |= {"PRECADVISOR_CACHE_DIR": store, "CUDA_CACHE_PATH": store}  # NVRTC keeps a cache too.
        sys.exit(not main(*sys.argv[1:]))
