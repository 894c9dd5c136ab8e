"""Does `function()` take the stated time, and is cuDNN's stated time that of torch with cudnn.benchmark on?

    python tests/benchmarks/functions.py [TIMINGS.jsonl] [--cpu]

The convolutions are the conv2d rows of the timing file. Run it on an idle device.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from picks import question_of

from precadvisor.api.advising import adviser
from precadvisor.api.question import parse_question
from precadvisor.core.precisions import PRECISIONS

LAYER = {"shape": [56, 56], "batch": 32, "in_channels": 64, "out_channels": 64}
ON_GPU = [
    {"workload": "fft2d", "shape": [2048, 2048], "batch": 16},
    {"workload": "fft2d", "shape": [1080, 1920], "batch": 8, "libraries": "cufft"},
    {"workload": "fft1d", "shape": [1024]},
    {"workload": "gemm", "shape": [128, 128, 128]},
    {"workload": "gemm", "shape": [4096, 4096, 4096]},
    {"workload": "gemm", "shape": [777, 3072, 1001]},
    {"workload": "conv2d", "shape": [128, 4096], "kernel": 7},
    {"workload": "conv2d", "shape": [4096, 4096], "kernel": 7},
    {"workload": "conv2d", **LAYER},
    {"workload": "elementwise", "shape": [30_000_000], "libraries": "torch"},
    {"workload": "attention", "shape": [1024, 64], "batch": 4},
]
ON_CPU = [
    {"workload": "fft2d", "shape": [512, 512], "batch": 2},
    {"workload": "fft1d", "shape": [1024]},
    {"workload": "gemm", "shape": [256, 256, 256]},
    {"workload": "conv2d", "shape": [512, 512], "kernel": 7},
    {"workload": "elementwise", "shape": [100_000]},
]
SHARE, EXTRA_SECONDS, CUDNN_SHARE = 1.05, 15e-6, 0.1


def seconds(call, synchronize):
    """As a careful user times it: warm, in bursts of about 2 ms, and the median of those."""

    def burst(repeats):
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize()
        return (time.perf_counter() - start) / repeats

    burst(3)
    repeats = max(1, round(2e-3 / burst(3)))
    return statistics.median(burst(repeats) for _ in range(9))


def operands(workload, dtype, device, variant):
    pairs = workload.complex_input and "complex" in dtype
    tensors = [
        torch.randn(shape[:-1] if pairs else shape, dtype=getattr(torch, dtype), device=device)
        for shape in workload.operand_shapes
    ]
    return [x.contiguous(memory_format=torch.channels_last) if variant == "nhwc" else x for x in tensors]


def time_function(question, advice, synchronize):
    """Yields the time with the arrays of each library that has the type."""
    function = advice.function()
    tensors = operands(question.workload, function.dtype, advice.device.id, advice.variant)
    yield "torch", seconds(partial(function, *tensors), synchronize)
    if function.dtype != "bfloat16":
        xp = __import__("cupy") if tensors[0].is_cuda else np
        yield xp.__name__, seconds(partial(function, *map(xp.from_dlpack, tensors)), synchronize)


def time_torch(conv, candidate):
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, candidate.precision == "tf32"
    x, w = operands(conv, PRECISIONS[candidate.precision].type_name, "cuda", candidate.variant)
    return seconds(
        partial(torch.conv2d, x, w, None, conv.stride, conv.padding, 1, conv.groups), torch.cuda.synchronize
    )


def compare_functions(ask, questions, synchronize):
    late = 0
    for question in questions:
        start, advice = time.perf_counter(), ask(question)
        best, took = advice.best, time.perf_counter() - start
        print(f"{question.workload.describe()}: asked in {took:.1f} s")
        print(f"  {best.library} {best.precision} {best.variant or ''}: stated {best.seconds * 1e6:.1f} µs")
        for adapter, spent in time_function(question, advice, synchronize):
            late += (over := spent > SHARE * best.seconds + EXTRA_SECONDS)
            print(f"  on {adapter} arrays {spent * 1e6:.1f} µs{', too slow' * over}")
    return late


def compare_cudnn(ask, questions):
    ratios = []
    for question in questions:
        start, advice = time.perf_counter(), ask(question)
        print(f"{question.workload.describe()}: asked in {time.perf_counter() - start:.1f} s")
        for candidate in advice.candidates:
            if candidate.evidence == "measured" and candidate.seconds and candidate.precision != "fp64":
                theirs = time_torch(question.workload, candidate)
                ratios.append(candidate.seconds / theirs)
                times = f"stated {candidate.seconds * 1e6:.1f} µs, torch {theirs * 1e6:.1f} µs"
                print(f"  {candidate.precision} {candidate.variant or ''}: {times}, {ratios[-1]:.2f}×")
    slower, faster = sum(r > 1 + CUDNN_SHARE for r in ratios), sum(r < 1 - CUDNN_SHARE for r in ratios)
    print(f"Of {len(ratios)} stated times, {slower} are over 10% above torch's, and {faster} as far below.")
    print(f"Median {statistics.median(ratios):.2f}×, from {min(ratios):.2f}× to {max(ratios):.2f}×.")
    return slower + faster


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", nargs="?", type=Path)
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    device, synchronize = ("cpu", lambda: None) if options.cpu else ("cuda:0", torch.cuda.synchronize)
    questions = [parse_question(**each, device=device) for each in (ON_CPU if options.cpu else ON_GPU)]
    rows = map(json.loads, options.timings.read_text().splitlines()) if options.timings else ()
    layers = [
        parse_question(**question_of(row), libraries="cudnn") for row in rows if row["workload"] == "conv2d"
    ]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PRECADVISOR_CACHE_DIR"] = folder
        with adviser(questions[0]) as ask:
            misses = compare_cudnn(ask, layers) if layers else 0
            late = compare_functions(ask, questions, synchronize)
    print(f"{late} functions took over {SHARE}× the stated time plus {EXTRA_SECONDS * 1e6:.0f} µs.")
    return bool(late or misses)


if __name__ == "__main__":
    sys.exit(main())
