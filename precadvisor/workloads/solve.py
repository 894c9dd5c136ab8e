"""Dense linear systems, A X = B."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from precadvisor.backends.arrays import Array
from precadvisor.backends.memory import Memory
from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import FP16_MAX, unit_roundoff
from precadvisor.core.units import format_shape
from precadvisor.workloads.base import Shape, Workload

DEFAULT_CONDITION = 100.0
_LARGEST_CONDITION = 1e16  # Beyond it, rounding a matrix to FP64 changes its condition number.


@dataclass(frozen=True)
class Solve(Workload):
    """The solution of a square system for some right-hand sides, as `numpy.linalg.solve` gives it."""

    name = family = "solve"
    default_shape = (2048,)
    shape_meaning = "N"
    fp16_range_known = False
    scale_free = False
    error_is_inherent = True
    result_shaped_like = 1

    rhs: int = 1
    condition: float = DEFAULT_CONDITION
    positive_definite: bool = False

    def __post_init__(self) -> None:
        """Raise `BadInput` unless the condition number is from 1 to 1e16."""
        if not 1 <= self.condition <= _LARGEST_CONDITION:
            raise BadInput(f"condition must be from 1 to 1e16, not {self.condition:g}")

    @property
    def unknowns(self) -> int:
        """The number of rows and columns of A."""
        return self.shape[0]

    @property
    def operations(self) -> float:
        """The operations of the LU or Cholesky factorisation and the triangular solves, over the batch."""
        factoring = self.unknowns**3 / 3 * (1 if self.positive_definite else 2)
        return self.batch * (factoring + 2 * self.unknowns**2 * self.rhs)

    @property
    def operand_shapes(self) -> tuple[Shape, ...]:
        """The shapes of A, batch × N × N, and of the right-hand sides, batch × N × rhs."""
        return (self.batch, self.unknowns, self.unknowns), self.output_shape

    @property
    def output_shape(self) -> Shape:
        """Batch × N × the number of right-hand sides."""
        return self.batch, self.unknowns, self.rhs

    @property
    def uses_matrix_units(self) -> bool:
        """True, as a factorisation is mostly matrix products."""
        return True

    @property
    def safe_max_abs(self) -> float:
        """FP16's largest value, as no tighter bound on the inputs is known."""
        return FP16_MAX

    def largest_output(self, max_abs: float) -> float:
        """Return the condition number as the bound on the solution, whatever `max_abs` is."""
        return self.condition

    def expected_error(self, precision: str, *, rounding_only: bool = False) -> float:
        """Return the solution's relative error, or with `rounding_only` what rounding A alone causes."""
        # Elimination's own rounding grows with N. Of the singular values, only the smallest magnify it fully.
        n = self.unknowns
        growth = 2 if self.positive_definite or rounding_only else max(2, n**0.75 / 3, n / 16)
        magnification = self.condition / (1 + math.log(self.condition))
        return min(growth * magnification * unit_roundoff(precision), 1)

    def read_shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        """Return the shapes with a vector of right-hand sides as one column."""
        a, b = shapes
        return a, (*b, 1) if len(b) == 1 else b

    def make_operand(self, memory: Memory, index: int) -> Array:
        """Make test data: for index 0, matrices A with the set condition number, and else normal random B."""
        if index:
            return super().make_operand(memory, index)
        import numpy as np

        matrices = np.empty(self.operand_shapes[0])
        for seed, matrix in enumerate(matrices):
            self._fill(matrix, np.random.default_rng(seed))
        return memory.upload(matrices)

    def _fill(self, matrix: Any, rng: Any) -> None:
        """Write a dense matrix whose singular values are spread evenly on a logarithmic scale.

        It is a circulant with random signs, as that has any chosen spectrum and costs no more than a copy.
        """
        import numpy as np

        n = self.unknowns
        spectrum = rng.permutation(np.geomspace(1, 1 / self.condition, n // 2 + 1)).astype(complex)
        signs = rng.choice([-1.0, 1.0], n)
        shifts = np.arange(n)
        if not self.positive_definite:
            paired = spectrum[1 : (n + 1) // 2]  # The others are their own conjugates, and must stay real.
            paired *= np.exp(2j * np.pi * rng.random(len(paired)))
            shifts = rng.permutation(n)
        first_row = np.fft.irfft(spectrum, n) * math.sqrt(n)
        if self.positive_definite:  # Symmetric to the last bit.
            first_row = (first_row + np.roll(first_row[::-1], 1)) / 2
        twice, opposite = np.tile(first_row, 2), -signs
        for row, shift, sign in zip(matrix, shifts, signs, strict=True):
            np.multiply(twice[n - shift : 2 * n - shift], signs if sign > 0 else opposite, out=row)

    def describe(self) -> str:
        """Name the workload and its size, with its right-hand sides and whether it is positive definite."""
        details = [super().describe()]
        if self.rhs > 1:
            details.append(f"{self.rhs} right-hand sides")
        if self.positive_definite:
            details.append("positive definite")
        return ", ".join(details)

    @classmethod
    def parameters_of_sample(cls, shapes: Sequence[Shape]) -> dict[str, Any]:
        """Infer the size and batch from A's shape, and the number of right-hand sides from any B's."""
        a = shapes[0]
        if len(a) < 2 or a[-1] != a[-2]:
            raise BadInput(f"a solve's sample must start with a square matrix, not {format_shape(a)}")
        implied: dict[str, Any] = {"shape": a[-1:], "batch": math.prod(a[:-2])}
        for b in shapes[1:2]:
            rows, implied["rhs"] = (*b, 1)[-2:] if len(b) == 1 else (1, 1, *b)[-2:]
            if rows != a[-1]:
                raise BadInput(f"a system of {a[-1]} unknowns cannot have right-hand sides of {rows} rows")
        return implied
