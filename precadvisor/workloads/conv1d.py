"""One-dimensional cross-correlation with zero "same" padding, and the methods that compute a filter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import unit_roundoff
from precadvisor.core.setting import Option
from precadvisor.workloads.base import Shape, SumOfProducts


class Method(Option):
    """How a filter is computed."""

    DIRECT = "direct"
    FFT = "fft"  # One transform of the whole signal.
    OVERLAP = "overlap"  # Transforms of blocks: overlap-add or overlap-save.


def fft_error(precision: str) -> float:
    """Return the relative error that a filter's three transforms add. They are in FP32 or better."""
    return 4 * unit_roundoff("fp64" if precision == "fp64" else "fp32")


@dataclass(frozen=True)
class Conv1d(SumOfProducts):
    """An FIR filter on each signal of a batch. All have the same taps."""

    name = family = "conv1d"
    default_shape = (1048576,)
    shape_meaning = "N"

    kernel: int = 63

    @property
    def padding(self) -> int:
        """The number of zeros before the first sample. An even kernel reaches further back than ahead."""
        return self.kernel // 2

    @property
    def uses_matrix_units(self) -> bool:
        """False, as a one-channel filter cannot feed tensor cores."""
        return False

    @property
    def terms(self) -> int:
        """The number of products in each output value, which is the kernel's length."""
        return self.kernel

    @property
    def operand_shapes(self) -> tuple[Shape, ...]:
        """The shapes of the signals, batch × length, and of the taps, 1 × kernel."""
        return self.output_shape, (1, self.kernel)

    @property
    def output_shape(self) -> Shape:
        """Batch × length, the same as the input."""
        return self.batch, *self.shape

    def expected_error(self, precision: str) -> float:
        """Return the relative error to expect from rounding the sums, plus that of filtering by FFT."""
        return math.hypot(super().expected_error(precision), fft_error(precision))

    @classmethod
    def parameters_of_sample(cls, shapes: Sequence[Shape]) -> dict[str, Any]:
        """Infer the length and batch from the signals' shape, and the kernel's length from any taps."""
        if not all(shapes) or any(math.prod(shape[:-1]) > 1 for shape in shapes[1:]):
            raise BadInput("a conv1d sample has its signals along the last axis, and then one vector of taps")
        implied = {"shape": shapes[0][-1:], "batch": math.prod(shapes[0][:-1])}
        return implied | {"kernel": shapes[1][-1]} if len(shapes) > 1 else implied

    def describe(self) -> str:
        """Name the workload and its size for a message, with the kernel's length."""
        return f"{super().describe()}, kernel {self.kernel}"
