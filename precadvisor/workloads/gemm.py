"""Row-major matrix products, (M×K)(K×N)."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.units import format_shape
from precadvisor.workloads.base import Shape, SumOfProducts, Workload, can_broadcast
from precadvisor.workloads.sample import Sample

_ROW_STEP = 32  # Parts keep whole tiles of rows, so that they run the same kernels.


@dataclass(frozen=True)
class Gemm(SumOfProducts):
    """A matrix product, or a batch of them."""

    name = family = "gemm"
    default_shape = (1024, 1024, 1024)
    shape_meaning = "M×N×K"
    can_be_square = True

    complex: bool = False

    @classmethod
    def create(cls, given: Mapping[str, Any], sample: Sample) -> Workload:
        """Build the product from the given parameters. By default it is complex if the sample is."""
        return super().create({"complex": any(operand.is_complex for operand in sample), **given}, sample)

    @property
    def complex_input(self) -> bool:
        """Whether the matrices are complex."""
        return self.complex

    @property
    def complex_output(self) -> bool:
        """Whether the product is complex."""
        return self.complex

    @property
    def _pair_axis(self) -> Shape:
        """The last axis that complex values add to a shape."""
        return (2,) if self.complex else ()

    @property
    def terms(self) -> int:
        """The number of real products summed into each output number: K, or 2K for complex matrices."""
        return self.shape[2] * (2 if self.complex else 1)

    @property
    def operand_shapes(self) -> tuple[Shape, ...]:
        """Batch × m × k and batch × k × n, each with a last axis of two if complex."""
        m, n, k = self.shape
        return (self.batch, m, k, *self._pair_axis), (self.batch, k, n, *self._pair_axis)

    @property
    def output_shape(self) -> Shape:
        """Batch × m × n, with a last axis of two if complex."""
        return self.batch, self.shape[0], self.shape[1], *self._pair_axis

    def operator_for(self, shapes: Sequence[Shape]) -> Callable[..., Any] | None:
        """Return `operator.matmul` if it accepts these shapes."""
        a, b = shapes
        fits = a and b and a[-1] == b[-2:][0] and can_broadcast(a[:-2], b[:-2])
        return operator.matmul if fits else None

    def aligned(self, precision: str) -> bool:
        """Return whether each row starts at a multiple of 16 bytes, as the best tensor-core kernels need."""
        return all(size * PRECISIONS[precision].bytes % 16 == 0 for size in self.shape[1:])

    def padded(self, precision: str) -> "Gemm":
        """Return the product with N and K rounded up so that its rows are aligned.

        A large size is rounded to a multiple of 64, which costs little more.
        """
        step = 16 // PRECISIONS[precision].bytes_for(1)

        def pad(size: int) -> int:
            """Round a size up to the aligned multiple."""
            multiple = 64 if size > 1024 and size % step else step
            return math.ceil(size / multiple) * multiple

        m, n, k = self.shape
        return replace(self, shape=(m, pad(n), pad(k)))

    def part(self, fraction: float) -> "Gemm":
        """Return about this fraction of the work: a smaller batch, or else fewer rows of A."""
        if self.batch * fraction >= 1:
            return super().part(fraction)
        m, n, k = self.shape
        rows = max(1, int(m * self.batch * fraction))
        return replace(self, batch=1, shape=(rows // _ROW_STEP * _ROW_STEP or rows, n, k))

    def describe(self) -> str:
        """Name the workload and its size for a message, with "complex" in front if it is."""
        return f"complex {super().describe()}" if self.complex else super().describe()

    def to_dict(self) -> dict[str, Any]:
        """Return the name and parameters for JSON, leaving out `complex` if it is false."""
        # A real product has no such key, so that it equals those in records and in stored trials.
        return {name: value for name, value in super().to_dict().items() if name != "complex" or value}

    @classmethod
    def parameters_of_sample(cls, shapes: Sequence[Shape]) -> dict[str, Any]:
        """Infer m, n, k and the batch from the operands' shapes. With only one operand, n is None."""
        if len(shapes[0]) < 2 and len(shapes) == 1:
            raise BadInput("a gemm sample must be a matrix or a stack of them, or both operands")
        # As for `a @ b`, a vector is a row on the left and a column on the right.
        shapes = [
            (1, *shapes[0])[-max(len(shapes[0]), 2) :],
            *((*b, 1)[: max(len(b), 2)] for b in shapes[1:]),
        ]
        *batch, m, k = shapes[0]
        if len(shapes) > 1 and shapes[1][-2] != k:
            first, second = (format_shape(shape[-2:]) for shape in shapes[:2])
            raise BadInput(f"a {first} matrix cannot be multiplied by a {second} one")
        return {"shape": (m, shapes[1][-1] if len(shapes) > 1 else None, k), "batch": math.prod(batch)}
