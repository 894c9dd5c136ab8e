"""NumPy's FFTs, matrix products, solves, filters and elementwise operations."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from precadvisor.arrays.adapter import ArrayAdapter
from precadvisor.backends.memory import Memory
from precadvisor.catalog.facts.installing import install_command
from precadvisor.catalog.facts.library_limits import library_limit
from precadvisor.core.setting import Setting
from precadvisor.runners.array_runners import NUMPY_TYPES, ArrayElementwise, ArrayFft, ArrayGemm
from precadvisor.runners.base import Library, Quirks
from precadvisor.runners.filtering import ArrayConv1d
from precadvisor.runners.locate import locate_package
from precadvisor.runners.routine import Routine
from precadvisor.runners.rule import OUR_MEASUREMENTS, Outcome, Verdict, rule, unsupported
from precadvisor.runners.solving import ArraySolve, Refinement
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.conv1d import Method


@rule(
    "numpy-float16",
    "gemm",
    "elementwise",
    source=OUR_MEASUREMENTS,
    fix="Use float16 for storage only, and call .astype('float32') to compute.",
)
def slow_float16(runner: object, setting: Setting) -> Verdict | None:
    """BLAS has no half type, so NumPy multiplies float16 matrices in a plain loop, on one thread, converting
    each value. That is orders of magnitude slower than float32, on any CPU."""
    message = "NumPy converts float16 value by value, on one thread, whatever the CPU can do."
    return Verdict(message, "warning") if setting.precision == "fp16" else None


@rule("numpy-fft-in-fp64", "fft", source="behaviour of NumPy 1.26 and 2.4")
def fft_in_fp64(runner: "_Fft", setting: Setting) -> Verdict | None:
    """Before 2.0, numpy.fft converts float32 and complex64 to double precision, and returns complex128.
    So its only FFT is the FP64 one."""
    if setting.precision != "fp32" or not runner.only_fp64:
        return None
    message = f"NumPy {runner.version} computes every FFT in fp64, whatever type it is given."
    return unsupported(message, "scipy.fft keeps fp32, and so does NumPy 2.")


@rule("numpy-fft-baseline", "fft", source="behaviour of NumPy 1.26 and 2.4")
def fp64_baseline(runner: "_Fft", outcome: Outcome) -> Verdict | None:
    """Where NumPy has no FP32 FFT, the answer says why it is in FP64, and how to get FP32."""
    refusal = fft_in_fp64.check(runner, runner.setting("fp32"))
    return Verdict(refusal.message, "warning", fix=refusal.fix) if refusal else None


@rule("numpy-solve-in-fp64", "solve", source="behaviour of NumPy 1.26 and 2.4", fix="SciPy keeps fp32.")
def solve_in_fp64(runner: object, setting: Setting) -> Verdict | None:
    """numpy.linalg.solve converts float32 to double precision, and rounds only the solution. It uses LU
    factors even for a positive definite matrix."""
    return Verdict("NumPy solves float32 systems in fp64.") if setting.precision == "fp32" else None


class _Fft(ArrayFft):
    template = "numpy_fft"
    candidate_rules = (fft_in_fp64,)
    answer_rules = (fp64_baseline,)

    @property
    def only_fp64(self) -> bool:
        """Whether this NumPy computes every FFT in FP64, as releases before 2.0 do."""
        return self.older_than(library_limit("numpy_fp32_fft")["from_version"])

    def default(self) -> Setting:
        """Return the setting that a plain numpy.fft call gives on FP32 data."""
        return self.setting("fp64" if self.only_fp64 else "fp32")


class _Gemm(ArrayGemm):
    candidate_rules = (slow_float16,)


class _Solve(ArraySolve):
    """Solves with numpy.linalg.solve, which keeps no factors to refine with."""

    candidate_rules = (solve_in_fp64,)

    def refinements(self) -> Sequence[Refinement]:
        """Return no kinds of iterative refinement, as NumPy cannot factor a matrix in FP32."""
        return ()

    def expected_error(self, setting: Setting) -> float:
        """Return the relative error to expect. FP32 loses only its rounding, as NumPy solves in FP64."""
        # Rounding the matrix to FP32 is then the only loss.
        return self.workload.expected_error(setting.precision, rounding_only=setting.precision == "fp32")

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return `np.linalg.solve`, wrapped as the function to benchmark."""
        import numpy as np

        return Routine(np.linalg.solve)

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines of code that cast `a` and `b` and call `np.linalg.solve`."""
        return self.cast_line("ab", setting), "x = np.linalg.solve(a, b)"


class _Conv1d(ArrayConv1d):
    """Filters each signal with `np.correlate`, which is direct."""

    methods = (Method.DIRECT,)

    @property
    def _start(self) -> int:
        """The index in `np.correlate`'s "full" output at which the same-size output begins."""
        return (self.workload.kernel - 1) // 2

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return a routine that filters each signal of the batch with `np.correlate`."""
        import numpy as np

        same = slice(self._start, self._start + self.workload.shape[0])

        def call(x: Any, w: Any) -> Any:
            rows = [np.correlate(row, w[0], "full")[same] for row in x]
            return rows[0][None] if len(rows) == 1 else np.stack(rows)

        return Routine(call)

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the example program, which calls `np.correlate` on each signal."""
        call = (
            f'np.stack([np.correlate(row, w, "full")[{self._start} : {self._start} + len(row)] for row in x])'
        )
        return super().snippet(setting, language).adding(imports=None, call=call)


class _Elementwise(ArrayElementwise):
    candidate_rules = (slow_float16,)


LIBRARY = Library(
    name="numpy",
    title="NumPy",
    kinds=("cpu",),
    locate=partial(locate_package, "numpy"),
    install_command=partial(install_command, "numpy"),
    runners=(_Fft, _Gemm, _Solve, _Conv1d, _Elementwise),
    quirks=Quirks(promotes_float16=True, ignores_half_hardware=True),
    array_types=NUMPY_TYPES,
    adapter=ArrayAdapter,
)
