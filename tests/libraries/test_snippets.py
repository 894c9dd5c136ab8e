"""Snippets run as printed, and compute what was asked."""

import os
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
from precadvisor.libraries.cuda.filter import kernel_source
from precadvisor.libraries.cuda.nvrtc import compile_source
from precadvisor.workloads.conv2d import Conv2d
from precadvisor.workloads.fft import Fft2d
from precadvisor.workloads.gemm import Gemm
from tests.libraries.cases import allowed_error, local_device, pairings, require_library, supported_settings
from tests.optional import require
from tests.references import reference, relative_error

VARIABLES = {"gemm": "abc", "elementwise": "abc", "conv1d": "xwy", "conv2d": "xwy", "attention": "qkvy"}
CPP_WORKLOADS = [
    Fft2d((256, 512), 2),
    Fft2d((64, 128), real=True),
    Gemm((96, 48, 160)),
    Gemm((33, 45, 67), 3),
    Conv2d((70, 260), 2, kernel=7),
    Conv2d((15, 18), 2, in_channels=16, out_channels=24, stride=2, groups=2),
    Conv2d((37, 132), 2, kernel=4),
    Gemm((21, 18, 35), 2, complex=True),
    Gemm((130, 257, 131), 2),
]


def snippets(workload, library, device, language):
    runner = LIBRARIES[library].runner(workload, device)
    settings = supported_settings(workload, library, device)
    return {(each.precision, each.variant): str(runner.snippet(each, language)) for each in settings}


def on_host(values):
    """Complex values come back as pairs."""
    if hasattr(values, "detach"):
        values = (values if values.is_complex() else values.double()).cpu().numpy()
    values = values.get() if hasattr(values, "get") else values
    return np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values


def printed_error(output):
    return float(re.search(r"error.*: (\S+)", output)[1])


@pytest.mark.parametrize(("workload", "library", "kind"), pairings())
def test_python_snippets_compute_the_workload(workload, library, kind, capsys):
    """The FFT snippets' data lies between 0 and 255, a mean that overflows FP16 unless they scale it."""
    require_library(library, kind)
    wrong = {}
    for (precision, variant), code in snippets(workload, library, local_device(kind), "python").items():
        if library == "torch":
            reset_torch()
        names = {}
        exec(code, names)
        if workload.family == "fft":
            error = printed_error(capsys.readouterr().out)
        else:
            *operands, output = (on_host(names[name]) for name in VARIABLES[workload.family])
            error = relative_error(output, reference(workload, *operands))
        if not error < 2 * allowed_error(workload, precision):
            wrong[precision, variant] = error
    assert not wrong


def reset_torch():
    """Back to the defaults that a fresh process has."""
    import torch

    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = False, True
    torch.backends.cudnn.benchmark = False
    for backend in ("flash", "cudnn", "mem_efficient", "math"):
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(True)


def nvidia_folders(name):
    """The include/ or lib/ folders of NVIDIA's wheels, but for another nvcc's."""
    found = [folder for entry in sys.path for folder in Path(entry or ".").glob(f"nvidia/*/{name}")]
    return [folder for folder in found if folder.parent.name != "cuda_nvcc"]


def build(code, folder, architecture):
    """Follows the command in the snippet's first line, and adds only where NVIDIA's wheels are."""
    folder.mkdir()
    (folder / "main.cu").write_text(code)
    command = code.splitlines()[0].removeprefix("// ").replace("native", architecture).split()
    for library in (path for found in nvidia_folders("lib") for path in found.glob("lib*.so.*")):
        link = folder / f"{library.name.split('.')[0]}.so"  # Wheels lack the unversioned names.
        if f"-l{link.stem[3:]}" in command and not link.exists():
            link.symlink_to(library)
    search = [f"-I{found}" for found in nvidia_folders("include")]
    search += [f"-Xlinker=-rpath,{found}" for found in nvidia_folders("lib")]
    done = subprocess.run([*command, "-L.", *search], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder / "a.out"


def build_all(codes, folder, architecture):
    require(shutil.which("nvcc"), "nvcc")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {
            key: pool.submit(build, code, folder / "-".join(map(str, key)), architecture)
            for key, code in codes.items()
        }
    return {key: job.result() for key, job in jobs.items()}


@pytest.mark.parametrize(("workload", "library", "kind"), pairings(CPP_WORKLOADS, ["gpu"], "cpp"))
def test_cpp_snippets_compute_the_workload(workload, library, kind, tmp_path):
    require_library(library, kind)
    if library == "vkfft":
        require("vkFFT" in os.environ.get("CPATH", ""), "VkFFT's headers in CPATH")
    programs = build_all(snippets(workload, library, local_device(kind), "cpp"), tmp_path, "native")
    wrong = {}
    for (precision, variant), program in programs.items():
        done = subprocess.run([program], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        # They print in FP32, and the error of a single value can be twice the typical one.
        if not printed_error(done.stdout) < 2 * allowed_error(workload, precision) + 1e-6:
            wrong[precision, variant] = done.stdout
    assert not wrong


@pytest.mark.parametrize(
    ("workload", "library", "options"),
    [
        (CPP_WORKLOADS[0], "cufft", [("fp16", None), ("fp32", None)]),
        (CPP_WORKLOADS[0], "cuda", [("fp16", None)]),
        (CPP_WORKLOADS[2], "cublas", [("fp8", None), ("int8", None)]),
        (CPP_WORKLOADS[3], "cublas", [("bf16", "padded"), ("fp16", "searched")]),
        (Gemm((21, 18, 35), complex=True), "cublas", [("fp64", "emulated")]),
        (Gemm((128, 128, 128)), "cuda", [("fp32", "split")]),
        (CPP_WORKLOADS[6], "npp", [("fp16", None), ("fp32", None)]),
        (CPP_WORKLOADS[4], "cuda", [("bf16", None), ("fp64", None)]),
        (CPP_WORKLOADS[5], "cudnn", [("fp16", "nhwc"), ("tf32", "nchw")]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_cpp_snippets_build_without_a_gpu(workload, library, options, tmp_path):
    require_library(library, "gpu")
    codes = snippets(workload, library, resolve_name("H200").profile.devices[0], "cpp")
    programs = build_all({option: codes[option] for option in options}, tmp_path, "sm_90")
    assert all(program.read_bytes().startswith(b"\x7fELF") for program in programs.values())


@pytest.mark.parametrize(
    ("kernel", "precision"), [(1, "fp16"), (2, "fp32"), (7, "fp32"), (15, "bf16"), (15, "fp64")]
)
def test_our_filter_compiles_for_every_size_and_type(kernel, precision):
    require_library("cuda", "gpu")
    assert compile_source(kernel_source(kernel, precision), (7, 5)).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("workload", "library", "kind"), [p.values for p in pairings(kinds=["gpu"])], ids=str
)
def test_gpu_snippets_are_valid_python(workload, library, kind):
    for code in snippets(workload, library, resolve_name("H200").profile.devices[0], "python").values():
        program = compile(code, "snippet", "exec")
        assert "print" in program.co_names
        assert not re.search(r"^\[|\$", code, re.MULTILINE)


def test_without_scaling_the_snippets_data_would_overflow():
    """Guards the round-trip tests above: their data must be the kind that breaks an unscaled FP16 FFT."""
    fft = Fft2d((256, 512))
    code = snippets(fft, "cufft", resolve_name("H200").profile.devices[0], "python")["fp16", None]
    [line] = [line for line in code.splitlines() if "your data" in line and line.startswith("x =")]
    names = {"np": np, "rng": np.random.default_rng(0), "batch": 1, "shape": fft.shape}
    exec(line, names)
    assert names["x"][..., 0].sum() > 100 * np.finfo(np.float16).max.item()
