"""Dense solves through cuSOLVER, called directly."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from precadvisor.backends.memory import Memory
from precadvisor.catalog.facts.installing import install_command, newest_cuda
from precadvisor.catalog.facts.library_limits import library_limit
from precadvisor.core.devices import has_cuda
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.setting import Setting
from precadvisor.libraries.cuda.nvrtc import compile_source
from precadvisor.runners.base import Library, Runner
from precadvisor.runners.locate import locate_nvidia, version_properties
from precadvisor.runners.nvidia import ordinal
from precadvisor.runners.routine import Routine
from precadvisor.runners.rule import Verdict, rule, unsupported
from precadvisor.runners.solving import FEW_COLUMNS, Refinement, SolveRunner
from precadvisor.runners.templates import render
from precadvisor.workloads.solve import Solve

_FIRST_CAPABILITY = (8, 0)  # Of our LU's kernels.
_LEAST_SPLIT_UNKNOWNS = 1024


def kernel_source(setting: Setting) -> str:
    """Return the CUDA source of our kernels for a linear solve with the setting's iterative refinement."""
    return render("solve_kernels.cu", when=setting.options)


@rule("cusolver-release", "solve", source="cusolverDn.h")
def release(runner: Runner[Solve], setting: Setting) -> Verdict | None:
    """We call cuSOLVER's 64-bit functions, which CUDA 10 lacks."""
    first = library_limit("cusolver_64_bit")["from_version"]
    too_old = runner.older_than(first) if runner.version else newest_cuda(runner.device) < int(first)
    return unsupported(f"It needs cuSOLVER {first} or later, which CUDA 10 lacks.") if too_old else None


class _Solve(SolveRunner):
    """Solves one system with LU or Cholesky factors, plainly or with refinement."""

    languages = ("python", "cpp")
    template = "cusolver_solve"
    candidate_rules = (release,)

    @classmethod
    def handles(cls, workload: Solve) -> bool:
        """Return whether the workload is one linear system. torch and CuPy handle batches."""
        return workload.batch == 1

    def settings(self) -> Sequence[Setting]:
        return super().settings() if self.handles(self.workload) else []

    def refinements(self) -> Sequence[Refinement]:
        """Return the kinds of iterative refinement to try, or none if there are many right-hand sides.

        One uses cuSOLVER's FP32 factors. A large system that is not positive definite may also use our own
        tensor-core LU.
        """
        work, device = self.workload, self.device
        if work.rhs > FEW_COLUMNS:
            return []
        is_large = work.unknowns >= _LEAST_SPLIT_UNKNOWNS and not work.positive_definite
        splits = is_large and has_cuda(device) and device.capability >= _FIRST_CAPABILITY
        return list(Refinement) if splits else [Refinement.FP32]

    def workspace(self, setting: Setting) -> int:
        """Return the bytes of scratch memory for the factors, which are as large as the matrix."""
        return PRECISIONS[setting.precision].bytes_for(self.workload.unknowns**2)

    def build_key(self, setting: Setting, data: object) -> object:
        """Return the cache key of the compiled refinement kernels, or None if the setting needs none."""
        return (kernel_source(setting), self.device.capability) if setting.options else None

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Compile the kernels for iterative refinement into `folder`, if the setting uses refinement."""
        if setting.options:
            (folder / "kernels").write_bytes(compile_source(kernel_source(setting), self.device.capability))

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return a callable that solves A X = B in the setting, directly or by iterative refinement.

        Refinement uses the kernels compiled in the folder `build`.
        """
        from precadvisor.libraries.cusolver.calls import open_calls
        from precadvisor.libraries.cusolver.dense import PlainSolver
        from precadvisor.libraries.cusolver.refined import RefinedSolver
        from precadvisor.libraries.cusolver.split_lu import SplitSolver

        work, calls = self.workload, open_calls(ordinal(self.device))
        n, rhs, positive = work.unknowns, work.rhs, work.positive_definite
        if not setting.options:
            plain = PlainSolver(calls, n, rhs, PRECISIONS[setting.precision].bytes_for(1), positive=positive)
            return Routine(plain, workspace_bytes=plain.workspace_bytes)
        calls = calls._replace(module=calls.driver("cuModuleLoadData", (build / "kernels").read_bytes()))
        splits = Refinement.SPLIT in setting.options
        solver = SplitSolver(calls, n, rhs) if splits else RefinedSolver(calls, n, rhs, positive=positive)
        return Routine(
            solver, workspace_bytes=solver.workspace_bytes, fell_back=lambda: solver.fell_back, waits=True
        )


LIBRARY = Library(
    name="cusolver",
    title="cuSOLVER",
    kinds=("gpu",),
    direct=True,
    locate=partial(locate_nvidia, "cusolver", partial(version_properties, "cusolverGetProperty")),
    install_command=partial(install_command, "cusolver"),
    runners=(_Solve,),
)
