"""How long do whole commands take, from starting the process to its end?

python tests/benchmarks/latency.py [--cpu]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec

import precadvisor

STORED = "import precadvisor; precadvisor.recommend('fft2d', shape=(2048, 2048), batch=16).precision"
THIRD_PARTY = (
    "precadvisor.cli.recommend, cuda.bindings.driver, cuda.pathfinder, pynvml, psutil, llvmlite.binding, "
    "tomllib, importlib.metadata, ctypes.util, statistics, numpy"
)
OPTIONAL = ("scipy.fft", "torch", "cupy")
GPU_QUESTIONS = [
    "fft2d --shape 128x128 --batch 256",
    "fft2d --shape 1024x512 --batch 8",
    "fft3d --shape 512x512x512",
    "gemm --shape 4096x4096x4096",
    "gemm --shape 4095x4095x4095",
    "conv2d --shape 56x56 --batch 32 --in-channels 64 --out-channels 64",
    "conv2d --shape 28x28 --batch 32 --in-channels 128 --out-channels 128",
    "conv2d --shape 128x4096 --kernel 7",
    "elementwise",
    "attention --shape 2048x64",
]


def timed(*arguments, **environment):
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr or done.stdout)
    return seconds, done.stdout


def recommend(label, question, **environment):
    seconds, output = timed(
        "-m", "precadvisor", "recommend", "--json", "--workload", *question.split(), **environment
    )
    advice = json.loads(output)
    best = advice["best"]
    warnings = [finding["rule"] for finding in advice["findings"] if finding["severity"] != "info"]
    print(
        f"{seconds:5.2f} s  {label} {question}: {best['library']} {best['precision']}, {best['evidence']}",
        *warnings,
    )


def stored_against_numpy():
    timed("-c", STORED)
    pairs = [(timed("-c", STORED)[0], timed("-c", "import numpy")[0]) for _ in range(15)]
    stored, numpy = (statistics.median(column) for column in zip(*pairs, strict=True))
    print(f"a stored answer {stored * 1e3:.0f} ms; import numpy {numpy * 1e3:.0f} ms: {stored / numpy:.2f}×")


def compile_bytecode(folder):
    """As pip does on installing. Some images forbid it, and so compile every module at each start."""
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        os.environ["PYTHONPYCACHEPREFIX"] = f"{folder}/bytecode"
        timed("-m", "compileall", "-q", "-j0", os.path.dirname(precadvisor.__file__))
        present = [name for name in OPTIONAL if find_spec(name.partition(".")[0])]
        timed("-c", f"import {', '.join([THIRD_PARTY, *present])}")


def main(folder):
    os.environ |= {"PRECADVISOR_CACHE_DIR": f"{folder}/store", "CUDA_CACHE_PATH": f"{folder}/jit"}
    compile_bytecode(folder)
    if "--cpu" in sys.argv:
        recommend("first ever", "fft2d --device cpu")
        recommend("new", "gemm --shape 1024x1024x1024 --device cpu")
    else:
        recommend("first ever", "fft2d --shape 2048x2048 --batch 16")
        for question in GPU_QUESTIONS:
            recommend("new", question)
        cold, _ = timed("-m", "precadvisor", "probe", CUDA_CACHE_PATH=f"{folder}/empty")
        print(f"{cold:5.2f} s  probe with the JIT cache empty")
    probes = sorted(timed("-m", "precadvisor", "probe")[0] for _ in range(3))
    print(f"{probes[1]:5.2f} s  probe (median of 3, from {probes[0]:.2f} to {probes[2]:.2f})")
    stored_against_numpy()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
