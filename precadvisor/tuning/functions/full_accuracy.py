"""Helpers that speed up a large solve or product at full accuracy, as source for the user's own program."""

import sys
import textwrap
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from precadvisor.arrays.values import spec_of
from precadvisor.runners.inlining import inline_imports
from precadvisor.runners.matrix_options import Emulation
from precadvisor.runners.solving import MOST_COLUMNS_SHARE, Refinement
from precadvisor.tuning.functions.operations import Operation

# In a mix, each of these stands in place of a precision.
REFINED, SPLIT = str(Refinement.FP32), str(Emulation.SPLIT)
LEAST_SIZE = 1500  # Smaller matrices gain little or nothing.
# By the module of the user's `solve`: the module in solvers/ that refines its arrays.
_SOLVERS = {"numpy.linalg": "scipy", "scipy.linalg": "scipy", "torch.linalg": "torch", "cupy.linalg": "cupy"}


class Helper(NamedTuple):
    """A function that takes the place of one of the user's calls."""

    method: str  # `REFINED` or `SPLIT`.
    precision: str  # Of its operands and its result.
    library: str

    @property
    def name(self) -> str:
        """The function's name in the rewritten source."""
        return "split_product" if self.method == SPLIT else f"refined_{self.library}_solve"

    @property
    def source(self) -> str:
        """The source of this replacement solve or product, with its imports and all that it calls inlined."""
        return _source_of(self)

    @property
    def function(self) -> Callable[..., Any]:
        """This replacement solve or product as a callable, compiled from `source`."""
        return _compiled(self)


@cache
def _compiled(helper: Helper) -> Callable[..., Any]:
    """Compile a helper's source once, as a traced run asks for it at every call."""
    scope: dict[str, Any] = {}
    exec(helper.source, scope)
    return scope[helper.name]  # type: ignore[no-any-return]


@cache
def _source_of(helper: Helper) -> str:
    """Return the source of a self-contained split matrix product or iteratively refined solve."""
    if helper.method == SPLIT:
        parameters, summary = "a, b", "Return a @ b from three FP16 products, with an error of 1e-6 to 1e-5."
        body = "from precadvisor.libraries.torch.split import multiply_in_pieces\n"
        body += "return multiply_in_pieces(a, b)\n"
    else:
        parameters, summary = (
            "solve, a, b",
            "Return solve(a, b), from refined FP32 factors where they converge.",
        )
        body = f"from precadvisor.runners.solvers.{helper.library} import refine_general\n"
        body += "from precadvisor.runners.solvers.refinement import refine_or_solve\n"
        body += "return refine_or_solve(refine_general, solve, a, b)\n"
    text = f'"""{summary}"""\n{inline_imports(body)}'.replace("\n\n\n", "\n\n")
    return f"def {helper.name}({parameters}):\n{textwrap.indent(text, '    ')}"


def helper_for(operation: Operation, callee: object, values: Sequence[Any]) -> Helper | None:
    """Return a faster replacement for a large real solve or product, of about the same accuracy, or None.

    A solve gets iterative refinement from FP32 factors, and a torch GPU product is split into FP16 products.
    `callee` is the function that the operation calls, and `values` are its operands.
    """
    specs = [spec for spec in map(spec_of, values[-2:]) if spec and spec.precision and not spec.is_complex]
    if len(specs) < 2 or operation.keywords or len(values) != len(operation.operands):
        return None
    (*before, a, b), verb = values, operation.verb
    libraries = [library for module, library in _SOLVERS.items() if callee is _attribute(module, "solve")]
    if verb == "solve" and libraries and len(before) == 1 and a.ndim == 2 and b.ndim in (1, 2):
        columns = b.shape[1] if b.ndim == 2 else 1
        is_large = len(a) >= max(LEAST_SIZE, columns / MOST_COLUMNS_SHARE)
        return Helper(REFINED, "fp64", libraries[0]) if is_large else None
    is_product = verb in ("matmul", "mm") and (not before or callee is _attribute("torch", verb))
    if is_product and _is_on_gpu(a) and _is_on_gpu(b) and a.ndim >= b.ndim == 2:
        is_large = min(a.shape[:-1].numel(), *b.shape) >= LEAST_SIZE
        return Helper(SPLIT, "fp32", "torch") if is_large else None
    return None


def _attribute(module: str, name: str) -> object:
    """Return a module's attribute, or None. The module is not imported."""
    return getattr(sys.modules.get(module), name, None)


def _is_on_gpu(value: object) -> bool:
    """Return whether a value is a torch tensor on a CUDA device."""
    return bool(getattr(value, "is_cuda", False))
