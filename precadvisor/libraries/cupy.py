"""CuPy's FFTs, matrix products, solves, filters and elementwise operations."""

import math
import sys
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from precadvisor.arrays.cupy import CupyAdapter
from precadvisor.backends.arrays import STORAGE_TYPES, Array, describe
from precadvisor.backends.memory import Memory
from precadvisor.catalog.facts.installing import install_command
from precadvisor.catalog.facts.library_limits import library_limit
from precadvisor.core.precisions import HALVES
from precadvisor.core.setting import Option, Setting
from precadvisor.libraries.cufft import HALF_RULES
from precadvisor.runners.array_runners import (
    NUMPY_TYPES,
    ArrayElementwise,
    ArrayFft,
    ArrayGemm,
    ArrayRunner,
)
from precadvisor.runners.base import Library, Quirks, Run, Runner
from precadvisor.runners.filtering import SignalConv1d, SignalFilter
from precadvisor.runners.locate import locate_package
from precadvisor.runners.nvidia import CudaView, ordinal
from precadvisor.runners.routine import Routine
from precadvisor.runners.rule import Verdict, rule, unsupported
from precadvisor.runners.solving import ArraySolve
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.gemm import Gemm

_GUIDE = "CuPy's FFT guide (https://docs.cupy.dev/en/stable/user_guide/fft.html)"
_SOURCE = "CuPy 14.2: its upgrade guide, and cupy/_core/_routines_linalg.pyx"


class Pairs(Option):
    """The option to hold complex FP16 values as interleaved (real, imaginary) pairs."""

    INTERLEAVED = "interleaved"


@rule("fft-cupy-interleaved", "fft", source=_GUIDE)
def interleaved(runner: object, setting: Setting) -> Verdict | None:
    """CuPy runs a true half-precision FFT only through cupy.cuda.cufft.XtPlanNd, on float16 arrays
    that hold real and imaginary parts in turn."""
    if Pairs.INTERLEAVED not in setting.options:
        return None
    return Verdict(
        "CuPy has no complex32: this runs through XtPlanNd on (real, imaginary) pairs of float16.",
        fix="--library cupy --precision fp16 gives the code.",
    )


@rule("cupy-bfloat16", "gemm", "elementwise", source=_SOURCE, fix="Upgrade CuPy.")
def bfloat16(runner: Runner[Any], setting: Setting) -> Verdict | None:
    """CuPy 14 computes on arrays of ml_dtypes.bfloat16. That needs NumPy 2.1.2 and CUDA 12.2, or later."""
    first = library_limit("cupy_bf16")["from_version"]
    if setting.precision != "bf16" or not runner.older_than(first):
        return None
    return unsupported(f"CuPy has bf16 from {first} on, and this is {runner.version}.")


@rule("cupy-stacked-halves", "gemm", source=_SOURCE, fix="Multiply the matrices one by one, or call cuBLAS.")
def stacked_halves(runner: Runner[Gemm], setting: Setting) -> Verdict | None:
    """CuPy gives cuBLAS 16-bit operands only if they have two axes. It converts a stack of float16 matrices
    to float32, even a stack of one, and has no cuBLAS call for a stack of bfloat16."""
    if runner.workload.batch == 1 or setting.precision not in HALVES:
        return None
    if setting.precision == "fp16":
        return unsupported("CuPy multiplies stacks of fp16 matrices in fp32.")
    return unsupported("CuPy has no product of stacks of bf16 matrices.")


class OnCupy(ArrayRunner[Any]):
    """The base of runners that work on CuPy arrays."""

    alias = "cp"
    adapter = CupyAdapter

    def view(self, array: Array) -> Any:
        """Wrap a trial's array as a CuPy array, without copying it."""
        import cupy
        import ml_dtypes

        cupy.cuda.Device(ordinal(self.device)).use()
        dtype = ml_dtypes.bfloat16 if array.precision == "bf16" else STORAGE_TYPES[array.precision]
        return cupy.asarray(CudaView(array)).view(dtype).reshape(array.shape)

    def run(self, setting: Setting, call: Any) -> Run:
        """Wrap a call that returns a CuPy array, for a trial to time."""
        return Run(call, _from_cupy)

    def cast_line(self, names: str, setting: Setting) -> str:
        """Return the line of code that casts these arrays, noting that bf16 needs ml_dtypes."""
        return super().cast_line(names, setting) + (
            "  # needs ml_dtypes" if setting.precision == "bf16" else ""
        )


def _from_cupy(values: Any) -> Array:
    """Describe a CuPy array as an `Array`, making it contiguous first."""
    import cupy

    values = cupy.ascontiguousarray(values)
    return describe(values, values.data.ptr)


class _Fft(OnCupy, ArrayFft):
    template = "cupy_fft"
    wraps = "cufft"
    candidate_rules = (*HALF_RULES, interleaved)

    def settings(self) -> Sequence[Setting]:
        """Return the base class's FFT precisions, plus FP16 on interleaved real and imaginary parts."""
        return [*super().settings(), self.setting("fp16", Pairs.INTERLEAVED)]

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return a callable for the FFT: cupy.fft's, or a cuFFT plan for FP16 (real, imaginary) pairs."""
        if Pairs.INTERLEAVED not in setting.options:
            return super().routine(setting, memory, build)
        return self._on_pairs(forward=True)._replace(inverse=partial(self._on_pairs, forward=False))

    def _on_pairs(self, *, forward: bool) -> Routine:
        """Build a routine for an FP16 FFT on (real, imaginary) pairs, with cuFFT's XtPlanNd."""
        import cupy
        from cupy.cuda import cufft

        fft, bins = self.workload, self.workload.spectrum_shape
        # "E" is CuPy's private code for a pair of halves, and "e" is float16.
        signal, spectrum = (
            (fft.shape, 1, fft.points, "e" if fft.real else "E"),
            (bins, 1, math.prod(bins), "E"),
        )
        layouts = (*signal, *spectrum) if forward else (*spectrum, *signal)
        shape = fft.output_shape if forward else fft.operand_shapes[0]

        @cache
        def plan(stream: int) -> Any:
            """Return the plan for a stream. Each stream needs its own, as a plan holds a work area."""
            return cufft.XtPlanNd(
                fft.shape, *layouts, fft.batch, "E", order="C", last_axis=-1, last_size=None
            )

        def call(x: Any) -> Any:
            """Transform `x` into a new float16 array, on the current stream."""
            # A transform to real values overwrites its input, and every one needs whole pairs aligned.
            intact = (forward or not fft.real) and x.flags.c_contiguous and x.data.ptr % 4 == 0
            output = cupy.empty(shape, "float16")
            direction = cufft.CUFFT_FORWARD if forward else cufft.CUFFT_INVERSE
            plan(cupy.cuda.get_current_stream().ptr).fft(x if intact else x.copy(), output, direction)
            return output

        return Routine(call, scale=1 if forward else fft.points)

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the program for the setting. FP16 has a template of its own."""
        snippet = super().snippet(setting, language)
        return snippet._replace(template="cupy_half_fft.py") if setting.options else snippet


class _Gemm(OnCupy, ArrayGemm):
    precisions = ("fp64", "fp32", *HALVES)
    wraps = "cublas"
    candidate_rules = (bfloat16, stacked_halves)


class _Solve(OnCupy, ArraySolve):
    """Solves with cupy.linalg and cupyx."""

    wraps = "cusolver"


class _Conv1d(OnCupy, SignalConv1d):
    package = "cupyx.scipy"


class _Filter(OnCupy, SignalFilter):
    package = "cupyx.scipy"


class _Elementwise(OnCupy, ArrayElementwise):
    precisions = ("fp64", "fp32", *HALVES)
    candidate_rules = (bfloat16,)


def _release() -> None:
    """Free CuPy's cached FFT plans and its unused GPU memory."""
    if cupy := sys.modules.get("cupy"):
        cupy.fft.config.get_plan_cache().clear()
        cupy.get_default_memory_pool().free_all_blocks()


LIBRARY = Library(
    name="cupy",
    title="CuPy",
    kinds=("gpu",),
    heavy=True,
    release=_release,
    locate=partial(locate_package, "cupy", "cupy-cuda13x", "cupy-cuda12x", "cupy-cuda11x"),
    install_command=partial(install_command, "cupy"),
    runners=(_Fft, _Gemm, _Solve, _Conv1d, _Filter, _Elementwise),
    quirks=Quirks(promotes_float16=True),
    array_types=NUMPY_TYPES,
    adapter=CupyAdapter,
)
