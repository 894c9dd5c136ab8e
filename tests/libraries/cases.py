"""Small, awkward workloads, and the devices and settings to run them with."""

from functools import cache

import pytest

from precadvisor.advice.assess import assess
from precadvisor.advice.case import Case
from precadvisor.backends import backend_of
from precadvisor.backends.cpu.detect import detect_cpu
from precadvisor.backends.cuda.detect import detect_gpus
from precadvisor.binding.function import Function
from precadvisor.binding.selection import Choice, Choices
from precadvisor.core.devices import Device, Gpu
from precadvisor.core.precisions import HALVES, WIDE, stored_as
from precadvisor.core.trial import Installation
from precadvisor.libraries import LIBRARIES, libraries_for
from precadvisor.workloads.attention import Attention
from precadvisor.workloads.conv1d import Conv1d
from precadvisor.workloads.conv2d import Conv2d
from precadvisor.workloads.elementwise import Elementwise
from precadvisor.workloads.fft import Fft1d, Fft2d, Fft3d
from precadvisor.workloads.gemm import Gemm
from precadvisor.workloads.question import Question
from tests.optional import require

WORKLOADS = [
    Fft1d((4096,), 3),
    Fft2d((256, 512), 2),
    Fft3d((10, 54, 45), 3),
    Fft2d((64, 128), 3, real=True),
    Fft3d((6, 10, 15), 2, real=True),
    Fft2d((32, 64), 2, norm="ortho"),
    Fft2d((16, 32), real=True, norm="forward"),
    Gemm((96, 48, 160)),
    Gemm((33, 45, 67), 3),
    Gemm((40, 45, 64)),
    Gemm((21, 18, 35), 2, complex=True),
    Gemm((130, 257, 131), 2),
    Conv1d((3001,), 2, kernel=40),
    Conv1d((20,), kernel=33),
    Conv2d((70, 260), 2, kernel=7),
    Conv2d((37, 131), kernel=3),
    Conv2d((40, 36), kernel=5),
    Conv2d((5, 9), kernel=15),
    Conv2d((15, 18), 2, in_channels=16, out_channels=24, stride=2, groups=2),
    Conv2d((12, 12), 2, in_channels=8, out_channels=8, kernel=5, groups=8),
    Conv2d((16, 24), in_channels=3, out_channels=8, kernel=4, stride=2),
    Conv2d((37, 132), 2, kernel=4),
    Conv2d((9, 14), kernel=8),
    Conv2d((15, 18), 2, in_channels=8, out_channels=16, kernel=2, stride=2),
    Elementwise((1001,), 3),
    Attention((70, 32), 2, heads=3),
    Attention((64, 64), heads=2, causal=True),
]


def pairings(workloads=WORKLOADS, kinds=("cpu", "gpu"), language="python"):
    return [
        pytest.param(
            workload,
            library.name,
            kind,
            id=f"{library.name}-{kind}-{workload.describe()}",
            marks=[pytest.mark.gpu] if kind == "gpu" else [],
        )
        for workload in workloads
        for kind in kinds
        for library in libraries_for(workload, kind)
        if language in library.runner(workload, Device(id=kind, kind=kind, name=kind)).languages
    ]


def open_memory(device):
    return backend_of(device).open_memory(device)


@cache
def local_device(kind):
    return detect_cpu() if kind == "cpu" else next(found for found in detect_gpus() if isinstance(found, Gpu))


def require_library(library, kind):
    found = LIBRARIES[library].locate()
    require(found and kind in found.kinds, f"{library} for the {kind}")


def supported_settings(workload, library, device):
    case = Case(Question(workload, libraries=(library,)), device, {library: Installation("unknown")}, {}, ())
    settings = [setting for setting in case.settings() if assess(case, setting).status != "unsupported"]
    assert settings
    return settings


def allowed_error(workload, precision):
    return 3 * workload.expected_error(precision) + 1e-13


def function_of(workload, device, setting, tolerance=0.01, **keywords):
    """A function that runs this one setting on arrays of any floating-point type, unchecked by default."""
    choices = dict.fromkeys(
        (*WIDE, *HALVES, stored_as(setting.precision)), Choices(tolerance, [Choice(setting)])
    )
    return Function(workload, device, setting, choices, **{"check": False, "fits_fp16": True} | keywords)
