"""cuFFT, called directly."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from precadvisor.backends.memory import Memory
from precadvisor.catalog.facts.architectures import first_capability
from precadvisor.catalog.facts.installing import install_command
from precadvisor.core.devices import lacks
from precadvisor.core.precisions import HALVES, PRECISIONS
from precadvisor.core.setting import Setting
from precadvisor.core.units import format_shape
from precadvisor.runners.array_runners import FftRunner
from precadvisor.runners.base import Library
from precadvisor.runners.locate import (
    load_nvidia,
    locate_nvidia,
    version_properties,
)
from precadvisor.runners.nvidia import CUDA_TYPES, check
from precadvisor.runners.routine import Routine, aligned
from precadvisor.runners.rule import Verdict, rule, unsupported
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.fft import Fft

GUIDE = "cuFFT guide, sections 1.3.1 and 1.3.2 (https://docs.nvidia.com/cuda/cufft/)"

_MOST_HALF_ELEMENTS = 2**32
_FORWARD, _INVERSE = -1, 1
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
    """A cuFFT plan for one direction, whose workspace the caller provides."""

    def __init__(self, fft: Fft, precision: str, direction: int = _FORWARD) -> None:
        """Create the plan with cufftXtMakePlanMany, and note the size of the workspace that it needs."""
        from ctypes import byref, c_int, c_longlong, c_size_t, c_void_p

        self._cufft, self._handle, self._direction = load_nvidia("cufft"), c_int(), direction
        self._pointer, self._bound = c_void_p, (-1, -1)
        check(self._cufft.cufftCreate(byref(self._handle)), "cufftCreate", _STATUSES)
        self._cufft.cufftSetAutoAllocation(self._handle, 0)
        types, workspace_bytes = CUDA_TYPES[precision], c_size_t()
        signal = types.real if fft.real else types.complex
        source, target = (signal, types.complex) if direction == _FORWARD else (types.complex, signal)
        packed = (None, c_longlong(1), c_longlong(0))  # No embedding, so stride and distance are ignored.
        status = self._cufft.cufftXtMakePlanMany(
            self._handle,
            len(fft.shape),
            (c_longlong * len(fft.shape))(*fft.shape),
            *(*packed, source),
            *(*packed, target),
            c_longlong(fft.batch),
            byref(workspace_bytes),
            types.complex,
        )
        check(status, "cufftXtMakePlanMany", _STATUSES)
        self.workspace_bytes = workspace_bytes.value

    def execute(self, stream: int, workspace: int, target: int, source: int) -> None:
        """Launch the transform on a stream, given the addresses of the workspace, output and input."""
        cufft, handle, pointer = self._cufft, self._handle, self._pointer
        if self._bound != (stream, workspace):
            check(cufft.cufftSetStream(handle, pointer(stream)), "cufftSetStream", _STATUSES)
            if self.workspace_bytes:
                check(cufft.cufftSetWorkArea(handle, pointer(workspace)), "cufftSetWorkArea", _STATUSES)
            self._bound = stream, workspace
        if status := cufft.cufftXtExec(handle, pointer(source), pointer(target), self._direction):
            check(status, "cufftXtExec", _STATUSES)

    def __del__(self) -> None:
        """Destroy the cuFFT plan, if it was created."""
        if hasattr(self, "_handle"):
            self._cufft.cufftDestroy(self._handle)


def _is_half(runner: FftRunner, setting: Setting) -> bool:
    """Return whether this is a 16-bit setting that the runner offers."""
    return setting.precision in HALVES and setting in runner.settings()


@rule("fft-power-of-two", "fft", source=GUIDE, fix="Stay with fp32, or pad to powers of two.")
def power_of_two(runner: FftRunner, setting: Setting) -> Verdict | None:
    """cuFFT's FP16 and BF16 transforms need a power of two in every transformed dimension.
    CuPy and PyTorch call cuFFT, so they do too."""
    fft = runner.workload
    if not _is_half(runner, setting) or fft.power_of_two:
        return None
    padded = format_shape(1 << (size - 1).bit_length() for size in fft.shape)
    return unsupported(
        f"cuFFT's 16-bit transforms need sizes that are powers of two, and {format_shape(fft.shape)} is not.",
        f"Use fp32 with cuFFT. Padding to {padded} would allow its 16 bits, but gives other frequency bins.",
    )


@rule("fft-compute-capability", "fft", source=GUIDE, fix="Use fp32 with cuFFT on this GPU.")
def compute_capability(runner: FftRunner, setting: Setting) -> Verdict | None:
    """cuFFT needs compute capability 5.3 for FP16, and 8.0 for BF16."""
    precision, has = setting.precision, runner.device.compute_capability
    if not (_is_half(runner, setting) and lacks(runner.device, precision)):
        return None
    lowest = first_capability(precision)
    return unsupported(
        f"cuFFT's {precision} transforms need compute capability {lowest}; this GPU has {has}."
    )


@rule("fft-half-size-limit", "fft", source=GUIDE, fix="Transform the batch in parts.")
def half_size_limit(runner: FftRunner, setting: Setting) -> Verdict | None:
    """One 16-bit cuFFT call cannot span more than 4 billion elements."""
    fft = runner.workload
    if not _is_half(runner, setting) or fft.points * fft.batch <= _MOST_HALF_ELEMENTS:
        return None
    message = "One 16-bit cuFFT call cannot span more than 4 billion elements."
    return (
        unsupported(message, "Use fp32.") if fft.points > _MOST_HALF_ELEMENTS else Verdict(message, "warning")
    )


HALF_RULES = (power_of_two, compute_capability, half_size_limit)


class _Runner(FftRunner):
    """FFTs with cuFFT."""

    precisions = ("fp64", "fp32", "fp16", "bf16")
    template = "cufft_fft"
    languages = ("python", "cpp")
    candidate_rules = HALF_RULES

    def preload(self, setting: Setting, memory: Memory) -> None:
        """Create a plan, so that cuFFT loads its kernels before anything is timed."""
        _Plan(self.workload, setting.precision)

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Create a cuFFT plan, and return a callable for the forward FFT, which also offers the inverse."""
        plan, inverse = _Plan(self.workload, setting.precision), partial(self._inverse, setting.precision)
        return Routine(plan.execute, inverse=inverse, workspace_bytes=plan.workspace_bytes)

    def _inverse(self, precision: str) -> Routine:
        """Create a cuFFT plan for the unnormalised inverse FFT, and return a callable that launches it."""
        from precadvisor.backends.cuda.driver import open_driver

        fft = self.workload
        plan = _Plan(fft, precision, _INVERSE)
        size = PRECISIONS[precision].bytes_for(math.prod(fft.output_shape))
        if not fft.real:
            return Routine(plan.execute, fft.points, workspace_bytes=plan.workspace_bytes)

        def from_a_copy(stream: int, workspace: int, target: int, source: int) -> None:
            """Transform a copy of the input, since a transform to real values overwrites it."""
            open_driver().call("cuMemcpyDtoDAsync", workspace, source, size, stream)
            plan.execute(stream, workspace + aligned(size), target, workspace)

        return Routine(from_a_copy, fft.points, workspace_bytes=aligned(size) + plan.workspace_bytes)

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the calls that plan and run the transform in C++, under the default norm only."""
        if language != "cpp" or self.workload.norm_power:
            return ()
        names = self.snippet(setting, language).values
        signal, spectrum = (f"nullptr, 1, 0, {names[f'{side}_name']}" for side in ("signal", "spectrum"))
        plan = f"plan, {names['rank']}, sizes, {signal}, {spectrum}, {self.workload.batch}, &bytes"
        return (
            f"cufftXtMakePlanMany({plan}, {names['spectrum_name']});",
            "cufftXtExec(plan, signal, spectrum, CUFFT_FORWARD);",
        )

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the program for the setting, with the plan's sizes and cuFFT's data types filled in."""
        workload, types, snippet = (
            self.workload,
            CUDA_TYPES[setting.precision],
            super().snippet(setting, language),
        )
        return snippet.adding(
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
    install_command=partial(install_command, "cufft"),
    runners=(_Runner,),
)
