"""The first runs of the user's own code, which show whether it can be tuned at all."""

import copy
import os
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precadvisor.arrays.values import leaves, to_numpy
from precadvisor.core.errors import BadInput
from precadvisor.core.library_files import is_library_file
from precadvisor.core.units import describe_exception, printable
from precadvisor.tuning.functions.program import Definition
from precadvisor.tuning.samples import SampleCall

Array = NDArray[Any]


def user_error(what: str, error: BaseException, sources: Sequence[Definition] = ()) -> BadInput:
    """Return a `BadInput` saying that `what` raised `error`, with the innermost line of the user's code.

    `sources` supplies that line's text if the traceback lacks it, as it does for a pickled function.
    """
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not is_library_file(f.filename)]
    message = f"{what} raised {describe_exception(error).rstrip('.')}"
    if not own:
        return BadInput(message)
    file, number, line = own[-1].filename, own[-1].lineno or 0, own[-1].line
    for source in () if line else sources:  # Code that was copied by value has lost its file.
        lines = source.text.splitlines()
        if own[-1].name in (source.name, "<lambda>") and 0 <= number - source.first_line < len(lines):
            file, line = source.file or file, lines[number - source.first_line]
    if not line:
        return BadInput(f"{message} at line {number}, in {own[-1].name}")
    return BadInput(f"{message} at {os.path.basename(file)}:{number}, in `{printable(line)[:100]}`")


def copy_outputs(result: object) -> list[Array]:
    """Return NumPy copies of a result's arrays and numbers. A function may reuse its output buffer."""
    return [np.array(to_numpy(leaf)) for leaf in leaves(result)]


def are_equal(first: Sequence[Array], second: Sequence[Array], within: float = 0) -> bool:
    """Return whether two lists of outputs are the same, to a relative L2 error of `within`."""

    def close(a: Array, b: Array) -> bool:
        if np.array_equal(a, b, equal_nan=a.dtype.kind in "fc"):
            return True
        if a.shape != b.shape or a.dtype.kind not in "fc":
            return False
        finite = np.isfinite(a)
        same_gaps = np.array_equal(finite, np.isfinite(b))
        return bool(same_gaps and np.linalg.norm(a[finite] - b[finite]) <= within * np.linalg.norm(a[finite]))

    return len(first) == len(second) and all(map(close, first, second))


def run_original(
    name: str, function: Callable[..., Any], call: SampleCall, number: int, sources: Sequence[Definition] = ()
) -> Any:
    """Run the user's function on a copy of sample `number`, and return its result.

    Raise `BadInput` if it raises, changes its arguments or returns no numbers.
    """
    own = copy.deepcopy(call)
    try:
        result = own.pass_to(function)
    except (Exception, SystemExit) as error:
        raise user_error(f"on sample {number + 1}, {name}", error, sources) from None
    labels = [*(f"argument {place + 1}" for place in range(len(call.args))), *call.kwargs]
    for label, before, after in zip(labels, call.values, own.values, strict=True):
        if not are_equal(copy_outputs(before), copy_outputs(after)):
            raise BadInput(
                f"{name} changes {printable(label)} in place; copy it first, and return the result"
            )
    outputs = [to_numpy(leaf) for leaf in leaves(result)]
    if not any(output.size for output in outputs):
        raise BadInput(f"{name} returns no arrays or numbers (it gave {type(result).__name__})")
    return result


def check_repeatable(name: str, first: Sequence[Array], second: Sequence[Array], tolerance: float) -> None:
    """Raise `BadInput` if two runs on the same input gave different outputs."""
    if not are_equal(first, second, tolerance / 10):  # Threads may add in another order each time.
        raise BadInput(
            f"{name} gives different results for the same input, so no error can be measured; "
            "seed its random numbers inside it, or pass them in, and keep no state between calls"
        )
