"""The libraries that can be put on trial, a file for each."""

from collections.abc import Iterable, Mapping
from typing import Any

from precadvisor.core.devices import Device
from precadvisor.core.errors import BadInput
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Installation
from precadvisor.core.units import quote
from precadvisor.libraries import (
    cublas,
    cuda,
    cudnn,
    cufft,
    cupy,
    cusolver,
    llama_cpp,
    mkl,
    npp,
    numpy,
    onnxruntime,
    opencv,
    openvino,
    scipy,
    tensorrt,
    torch,
    tvm,
    vkfft,
)
from precadvisor.runners.base import Library, Runner
from precadvisor.runners.network import NetworkRunner
from precadvisor.runners.operation import OperationRunner
from precadvisor.runners.self_timed import SelfTimedRunner
from precadvisor.workloads.base import Workload

# Trials run in this order, so the libraries that load quickly come first.
_MODULES = (
    cufft,
    cublas,
    cusolver,
    cuda,
    npp,
    cudnn,
    opencv,
    scipy,
    mkl,
    numpy,
    cupy,
    vkfft,
    onnxruntime,
    openvino,
    torch,
    tensorrt,
    tvm,
    llama_cpp,
)
LIBRARIES: dict[str, Library] = {module.LIBRARY.name: module.LIBRARY for module in _MODULES}
EXPORTER = torch.LIBRARY.name  # It loads a model that is not a file, and writes it as ONNX for the others.
# By family, the libraries that people use by default. The first that suits the device is the baseline.
USUAL_LIBRARIES = {
    "fft": ("cufft", "numpy"),
    "gemm": ("cublas", "numpy"),
    "solve": ("cusolver", "numpy", "torch"),
    "conv1d": ("scipy", "torch"),
    "conv2d": ("cudnn", "scipy", "torch"),
    "elementwise": ("numpy", "torch"),
    "attention": ("torch",),
    "network": ("torch", "onnxruntime"),
}


def parse_library(value: object, *, choices: Iterable[str] = LIBRARIES) -> str:
    """Return a library's name, given its name or title. `choices` are listed in the error message."""
    for library in LIBRARIES.values():
        if str(value).strip().lower() in (library.name, library.title.lower()):
            return library.name
    raise BadInput(f"unknown library {quote(value)}; choose from {', '.join(choices)}")


def libraries_for(workload: Workload, kind: str | None = None) -> list[Library]:
    """Return the libraries that offer a workload, on this kind of device if one is given."""
    return [
        library
        for library in LIBRARIES.values()
        if library.offers(workload) and (kind is None or kind in library.kinds)
    ]


def framework_calling(name: str, model: Workload) -> str | None:
    """If `name` is cuBLAS or cuDNN, which run no whole model, return the framework that calls it."""
    if name not in (cublas.LIBRARY.name, cudnn.LIBRARY.name):
        return None
    usual = (LIBRARIES[framework] for framework in USUAL_LIBRARIES[model.family])
    return next((each.name for each in usual if each.quirks.calls_cudnn and each.offers(model)), None)


class Runners(dict[str, Runner[Any]]):
    """Each library's runner for one workload on one device, made when it is first asked for."""

    def __init__(
        self, workload: Workload, device: Device, installations: Mapping[str, Installation | None]
    ) -> None:
        self.workload, self.device, self._installations = workload, device, installations

    def __missing__(self, library: str) -> Runner[Any]:
        """Create and cache the library's runner, with its installed version."""
        runner = self[library] = LIBRARIES[library].runner(self.workload, self.device)
        if installation := self._installations.get(library):
            runner.version = installation.version
            if isinstance(runner, SelfTimedRunner):
                runner.installation = installation
        return runner

    def operation(self, library: str) -> OperationRunner[Any]:
        """Return the library's runner, where the workload is a single operation."""
        runner = self[library]
        assert isinstance(runner, OperationRunner)
        return runner

    def model(self, library: str) -> NetworkRunner:
        """Return the library's runner, where the workload is a model."""
        runner = self[library]
        assert isinstance(runner, NetworkRunner)
        return runner

    def slow_build_seconds(self, setting: Setting) -> float:
        """Return a guess at the seconds needed to compile or quantise a model for the setting.

        It is 0 if that is quick, and always for a single operation.
        """
        return self.model(setting.library).slow_build_seconds(setting) if self.workload.is_model else 0

    def offer(self, setting: Setting) -> bool:
        """Return whether the setting's library offers it for this workload and device."""
        return setting._replace(overrides=()) in self[setting.library].settings()

    def wrapped(self, setting: Setting) -> Setting | None:
        """Return the equivalent setting in the library that this setting's library calls, or None.

        For example, a CuPy FFT setting gives the cuFFT one.
        """
        inner = wrapped_library(setting.library, self.workload.family, self.device.kind)
        if inner is None or not self.operation(setting.library).goes_through_wrapped(setting):
            return None
        same = setting._replace(library=inner)
        return same if self.offer(same) else same._replace(options=())


def wrapped_library(name: str, family: str, kind: str) -> str | None:
    """Return the library that this one calls for a family of workloads, as CuPy calls cuFFT, if any."""
    runners = LIBRARIES[name].runners if name in LIBRARIES else ()
    operations = (runner for runner in runners if issubclass(runner, OperationRunner))
    inner = next((runner.wraps for runner in operations if runner.family == family), None)
    return inner if inner and kind in LIBRARIES[inner].kinds else None
