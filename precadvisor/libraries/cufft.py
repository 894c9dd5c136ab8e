"""cuFFT, called directly."""

from collections.abc import Sequence
from functools import partial

from precadvisor.libraries.base import Array, Library, Memory, Option, Run, Runner, SnippetRequest
from precadvisor.libraries.fft_snippets import render_fft
from precadvisor.libraries.locate import (
    load_nvidia,
    locate_nvidia,
    nvidia_install_command,
    version_properties,
)
from precadvisor.libraries.nvidia import CUDA_TYPES, check, template_for
from precadvisor.workloads.fft import Fft

_FORWARD = -1
_STATUSES = {
    2: "CUFFT_ALLOC_FAILED",
    4: "CUFFT_INVALID_VALUE",
    5: "CUFFT_INTERNAL_ERROR",
    6: "CUFFT_EXEC_FAILED",
    7: "CUFFT_SETUP_FAILED",
    8: "CUFFT_INVALID_SIZE",
    16: "CUFFT_NOT_SUPPORTED",
}


class _Plan:
    def __init__(self, fft: Fft, precision: str, *, with_workspace: bool = True) -> None:
        from ctypes import byref, c_int, c_longlong, c_size_t

        self._cufft, self._handle = load_nvidia("cufft"), c_int()
        check(self._cufft.cufftCreate(byref(self._handle)), "cufftCreate", _STATUSES)
        self._cufft.cufftSetAutoAllocation(self._handle, int(with_workspace))
        types = CUDA_TYPES[precision]
        packed = (None, c_longlong(1), c_longlong(0))  # No embedding, so stride and distance are ignored.
        status = self._cufft.cufftXtMakePlanMany(
            self._handle,
            len(fft.shape),
            (c_longlong * len(fft.shape))(*fft.shape),
            *(*packed, types.real if fft.real else types.complex),
            *(*packed, types.complex),
            c_longlong(fft.batch),
            byref(c_size_t()),
            types.complex,
        )
        check(status, "cufftXtMakePlanMany", _STATUSES)

    def execute(self, source: object, target: object) -> None:
        if status := self._cufft.cufftXtExec(self._handle, source, target, _FORWARD):
            check(status, "cufftXtExec", _STATUSES)

    def __del__(self) -> None:
        if hasattr(self, "_handle"):
            self._cufft.cufftDestroy(self._handle)


class FftRunner(Runner[Fft]):
    family = "fft"
    precisions = ("fp64", "fp32", "fp16", "bf16")
    languages = ("python", "cpp")

    def preload(self, workload: Fft, option: Option, memory: Memory) -> None:
        _Plan(workload, option.precision, with_workspace=False)

    def prepare(self, workload: Fft, option: Option, operands: Sequence[Array], memory: Memory) -> Run:
        from ctypes import c_void_p

        spectrum = memory.empty(workload.output_shape, option.precision)
        pointers = c_void_p(operands[0].address), c_void_p(spectrum.address)
        return Run(partial(_Plan(workload, option.precision).execute, *pointers), lambda _: spectrum)

    def snippet(self, workload: Fft, request: SnippetRequest) -> str:
        types = CUDA_TYPES[request.option.precision]
        return render_fft(
            template_for("cufft_fft", request),
            workload,
            request,
            rank=len(workload.shape),
            sizes=", ".join(map(str, workload.shape)),
            points=workload.points,
            bins=workload.zero_frequency_period // 2,
            signal_name=f"CUDA_{'R' if workload.real else 'C'}_{types.suffix}",
            signal_code=types.real if workload.real else types.complex,
            spectrum_name=f"CUDA_C_{types.suffix}",
            spectrum_code=types.complex,
        )


LIBRARY = Library(
    name="cufft",
    title="cuFFT",
    kinds=("gpu",),
    direct=True,
    locate=partial(locate_nvidia, "cufft", partial(version_properties, "cufftGetProperty")),
    install_command=partial(nvidia_install_command, "cufft"),
    runners=(FftRunner(),),
)
