"""Scaled dot-product attention: softmax(QKᵀ/√d)V for each head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import FP16_MAX, unit_roundoff
from precadvisor.workloads.base import Shape, Workload


@dataclass(frozen=True)
class Attention(Workload):
    """Self-attention: queries, keys and values have one shape."""

    name = family = "attention"
    default_shape = (1024, 64)
    shape_meaning = "sequence×head size"
    scale_free = False  # Larger queries and keys make the softmax sharper.

    heads: int = 8
    causal: bool = False

    @property
    def uses_matrix_units(self) -> bool:
        """True, as attention is mostly matrix products."""
        return True

    @property
    def operations(self) -> float:
        """The operations of the two matrix products, halved if the attention is causal."""
        sequence, size = self.shape
        return (2 if self.causal else 4) * self.batch * self.heads * sequence**2 * size

    @property
    def operand_shapes(self) -> tuple[Shape, ...]:
        """The shapes of the queries, keys and values, each the same as the output's."""
        return (self.output_shape,) * 3

    @property
    def output_shape(self) -> Shape:
        """Batch × heads × sequence × head size."""
        return self.batch, self.heads, *self.shape

    @property
    def safe_max_abs(self) -> float:
        """FP16's largest value, as each output is a weighted average of the values."""
        return FP16_MAX  # Fused kernels keep the scores in FP32, and the output is a mean of values.

    def largest_output(self, max_abs: float) -> float:
        """Return `max_abs`, as a weighted average cannot exceed its inputs."""
        return max_abs

    def expected_error(self, precision: str) -> float:
        """Return the relative error to expect: one unit roundoff, or ten in FP32 and FP64."""
        return (10 if precision in ("fp64", "fp32") else 1) * unit_roundoff(precision)

    def fp16_scale(self, input_max: float, output_max: float) -> None:
        """Return None, since scaling the queries would change the softmax."""

    def part(self, fraction: float) -> "Attention":
        """Return about this fraction of the work: a smaller batch, or else fewer heads."""
        if self.batch * fraction >= 1:
            return super().part(fraction)
        return replace(self, batch=1, heads=max(1, int(self.heads * self.batch * fraction)))

    @classmethod
    def parameters_of_sample(cls, shapes: Sequence[Shape]) -> dict[str, Any]:
        """Infer the sequence, head size, heads and batch from queries, keys and values of one shape."""
        if len(shapes[0]) < 2 or len(set(shapes)) > 1:
            raise BadInput("queries, keys and values must all be batch × heads × sequence × head size")
        *batch, heads, sequence, size = (1, *shapes[0])
        return {"shape": (sequence, size), "heads": heads, "batch": math.prod(batch)}

    def describe(self) -> str:
        """Name the workload and its size, with the number of heads and whether it is causal."""
        heads = f", {self.heads} heads" if self.heads > 1 else ", 1 head"
        return ("causal " if self.causal else "") + super().describe() + heads
