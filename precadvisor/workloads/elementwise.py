"""a + b, which stands for all work that does little with each value."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import FP16_MAX, unit_roundoff
from precadvisor.workloads.base import Shape, Workload, can_broadcast


class Elementwise(Workload):
    """The sum of two arrays, which is bound by memory bandwidth."""

    name = family = "elementwise"
    default_shape = (16777216,)
    shape_meaning = "N"
    takes_any_shape = True
    result_shaped_like = 0
    operands_share_scale = True

    @property
    def operations(self) -> float:
        """One addition for each element."""
        return self.batch * self.shape[0]

    @property
    def operand_shapes(self) -> tuple[Shape, ...]:
        """The shapes of the two arrays, each the same as the output's."""
        return self.output_shape, self.output_shape

    @property
    def output_shape(self) -> Shape:
        """Batch × length."""
        return self.batch, *self.shape

    @property
    def safe_max_abs(self) -> float:
        """Half of FP16's largest value, so that a sum of two cannot overflow."""
        return FP16_MAX / 2

    def largest_output(self, max_abs: float) -> float:
        """Return twice `max_abs`, the largest sum of two inputs."""
        return 2 * max_abs

    def expected_error(self, precision: str) -> float:
        """Return the relative error to expect of one addition: 0.6 of the unit roundoff."""
        return 0.6 * unit_roundoff(precision)

    def operator_for(self, shapes: Sequence[Shape]) -> Callable[..., Any] | None:
        """Return `operator.add` if the shapes broadcast."""
        return operator.add if can_broadcast(*shapes) else None

    def part(self, fraction: float) -> "Elementwise":
        """Return about this fraction of the work: a smaller batch, or else shorter arrays."""
        if self.batch * fraction >= 1:
            return super().part(fraction)
        return replace(self, batch=1, shape=(max(1, int(self.operations * fraction)),))

    @classmethod
    def parameters_of_sample(cls, shapes: Sequence[Shape]) -> dict[str, Any]:
        """Infer the length from the arrays' number of elements, which must be the same for all."""
        if len({math.prod(shape) for shape in shapes}) > 1:
            raise BadInput("the arrays of an elementwise sample must be of one size")
        return {"shape": (math.prod(shapes[0]),)}
