"""What the runners of linear solves share."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from precadvisor.backends.arrays import Shape
from precadvisor.backends.memory import Memory
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.setting import Option, Setting
from precadvisor.runners.array_runners import ArrayRunner
from precadvisor.runners.casting import Cast
from precadvisor.runners.operation import OperationRunner
from precadvisor.runners.routine import Routine
from precadvisor.runners.solvers.refinement import SLOWEST_RATE
from precadvisor.runners.templates import Snippet, true_tags
from precadvisor.workloads.solve import Solve

# Each step of refinement multiplies by A, which for more columns than this share of N costs what was saved.
MOST_COLUMNS_SHARE = 1 / 16
FEW_COLUMNS = 32  # The most that are refined through cuSOLVER, where each one costs a pass over A.


class Refinement(Option):
    """The option to factor in FP32, and refine the solution to FP64's accuracy."""

    FP32 = "refined"
    SPLIT = "refined-split"  # Our own LU, whose products are split into FP16 pieces for tensor cores.


def is_refined(setting: Setting) -> bool:
    """Return whether the setting solves by FP32 factors, with iterative refinement to FP64's accuracy."""
    return setting.variant in tuple(Refinement)


class SolveRunner(OperationRunner[Solve]):
    """The base class for dense solves."""

    family = "solve"

    def refinements(self) -> Sequence[Refinement]:
        """Return the kinds of mixed-precision iterative refinement that the library has on this device."""
        return (Refinement.FP32,)

    def settings(self) -> Sequence[Setting]:
        work = self.workload
        can_gain = work.batch == 1 and work.rhs <= MOST_COLUMNS_SHARE * work.unknowns
        refinements = self.refinements() if can_gain else ()
        return [*super().settings(), *(self.setting("fp64", each) for each in refinements)]

    def expected_error(self, setting: Setting) -> float:
        converges = is_refined(setting) and self.workload.expected_error("fp32") < SLOWEST_RATE
        return self.workload.expected_error(setting.precision, rounding_only=converges)

    def references(self) -> Sequence[Setting]:
        return [self.setting("fp64")]

    def snippet(self, setting: Setting, language: str) -> Snippet:
        work = self.workload
        tags = true_tags(
            positive=work.positive_definite, refining=is_refined(setting), stacked=work.batch > 1
        )
        return super().snippet(setting, language).adding(*tags, n=work.unknowns)


class ArraySolve(SolveRunner, ArrayRunner[Solve]):
    """A solve by one of the functions in the library's module in solvers/."""

    template = "array_solve"
    fallback = "solve_general"  # The function that takes over where refinement does not converge.

    def shapes_for(self, casts: Sequence[Cast]) -> Sequence[Shape]:
        return [shape if self.workload.batch > 1 else shape[1:] for shape in self.workload.operand_shapes]

    def goes_through_wrapped(self, setting: Setting) -> bool:
        """Return whether calling cuSOLVER directly does the same work, so that its timing can stand in.

        That is not so for a batch of systems, or for iterative refinement with many right-hand sides.
        """
        return self.workload.batch == 1 and (self.workload.rhs <= FEW_COLUMNS or not is_refined(setting))

    def workspace(self, setting: Setting) -> int:
        return PRECISIONS[setting.precision].bytes_for(self.workload.batch * self.workload.unknowns**2)

    def function_name(self, setting: Setting) -> str:
        """Return the name of the function that runs the setting."""
        kind = "positive" if self.workload.positive_definite else "general"
        return f"refine_{kind}" if is_refined(setting) else f"solve_{kind}"

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        solvers = import_module(f"precadvisor.runners.solvers.{self.library}")
        solve, fallback = getattr(solvers, self.function_name(setting)), getattr(solvers, self.fallback)
        if not is_refined(setting):
            return Routine(solve)
        fell_back = False

        def call(a: Any, b: Any) -> Any:
            """Solve a @ x = b by iterative refinement, or by a plain FP64 solve if that does not converge."""
            nonlocal fell_back
            x = solve(a, b)
            fell_back = x is None
            return fallback(a, b) if x is None else x

        return Routine(call, fell_back=lambda: fell_back, waits=True)

    def snippet(self, setting: Setting, language: str) -> Snippet:
        functions = {"function": self.function_name(setting), "fallback": self.fallback}
        return super().snippet(setting, language).adding(self.library, library=self.library, **functions)
