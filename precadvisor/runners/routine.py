"""An operation that is ready to run on any arrays. Trials time it, and `Advice.function` hands it over."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from precadvisor.backends.arrays import Shape

OPERAND_ALIGNMENT = 32
_ALIGNMENT = 256


class Routine(NamedTuple):
    """The callable that runs one operation in one setting, and what a caller must know about it.

    If the runner has an `adapter`, `call` takes that library's arrays and returns a new one. Otherwise it is
    `call(stream, workspace, output, *operands)`, with the stream and each address as an int. Those arrays are
    dense, and aligned to `OPERAND_ALIGNMENT` bytes. It only launches the work, and does not change the
    operands.
    """

    call: Callable[..., Any]
    scale: float = 1  # The output is this times the result, which for an FFT has the norm "backward".
    inverse: "Callable[[], Routine] | None" = None  # Made only when it is first needed.
    # For an FFT: given a type of values, such as "int16", and whether they are the real parts of a complex
    # signal, it returns the routine that reads those.
    reading: "Callable[[str, bool], Routine] | None" = None
    output_precision: str | None = None  # Set if it differs from the operands' precision.
    workspace_bytes: int = 0  # Each stream's starts as zeros, and nothing else writes to it.
    channels_last: bool = False  # The memory format of the operands and the output.
    output_shape: Shape | None = None  # Set if the output is larger than the result, and needs cropping.
    # For a product that packs its second operand: given that, it returns the product as a call on the first.
    with_weights: Callable[[Any], Callable[[Any], Any]] | None = None
    # For a routine that redoes its work plainly on some data: whether that made its last call a slow one.
    fell_back: Callable[[], bool] | None = None
    waits: bool = False  # Whether `call` returns only when it knows that, so that asking costs nothing.


def aligned(size: int) -> int:
    """Round a size in bytes up to a multiple of 256, so that the next buffer in a workspace is aligned."""
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT
