"""FP64 solves from cuSOLVER's FP32 factors, on arrays that are given by address. Snippets hold a copy.

The vectors of the refinement are small, and stay on the host.
"""

from ctypes import addressof, c_uint64, c_void_p
from functools import cache, partial
from typing import Any

import numpy as np

from precadvisor.libraries.cusolver.dense import ALIGNMENT, AS_IT_IS, TRANSPOSED, Calls, Matrix, PlainSolver
from precadvisor.runners.solvers.refinement import refine

THREADS, STRIP = 256, 32  # As in the kernels.
_MOST_ARGUMENTS = 8


class RefinedSolver(PlainSolver):
    """Refines a solution from FP32 factors, or runs the plain FP64 solve if that does not converge."""

    def __init__(self, calls: Calls, n: int, rhs: int, *, positive: bool = False) -> None:
        """Work out the GPU scratch memory for solving an `n` × `n` system with `rhs` right-hand sides.

        The FP32 copy of the matrix is padded to a multiple of 32, with 32 more columns for each row's
        original position and scale. `positive` says that the matrix is positive definite.
        """
        self.size = (n + STRIP - 1) // STRIP * STRIP
        self.pitch, self.fell_back = self.size + STRIP, False
        super().__init__(calls, n, rhs, positive=positive)
        self.reserve(max(0, 4 * self.size * self.pitch - 8 * n * n))  # It takes the FP64 factors' place.
        self.vectors = [self.reserve(8 * n * rhs) for _ in range(2)]
        self._arguments: Any = (c_uint64 * _MOST_ARGUMENTS)()
        self._table = (c_void_p * _MOST_ARGUMENTS)(
            *(addressof(self._arguments) + 8 * i for i in range(_MOST_ARGUMENTS))
        )
        self._kernel = cache(lambda name: calls.driver("cuModuleGetFunction", calls.module, name.encode()))

    def factored(self) -> list[Matrix]:
        """Return the layouts of the two matrices that cuSOLVER may factor: the FP64 one and its FP32 copy."""
        return [*super().factored(), Matrix(ALIGNMENT, self.pitch, 4)]

    def solve(self, x: Matrix, a: Matrix, b: Matrix) -> None:
        """Solve A X = B into `x` by iterative refinement, or in plain FP64 if that does not converge."""
        with np.errstate(all="ignore"):
            solution = self.refined(a, b)
        self.fell_back = solution is None
        if solution is None:
            super().solve(x, a, b)
        else:
            self.upload(x.address, solution)

    def refined(self, a: Matrix, b: Matrix) -> Any:
        """Solve A X = B by iterative refinement from FP32 factors, and return X as a NumPy array.

        Return None if the factorisation fails, or the refinement does not converge.
        """
        n, matrix = self.n, self.part(self.factors, self.pitch, 4)
        columns, on_gpu = self.download(b.address, (n, self.rhs)), self.part(self.vectors[0], n, 4)
        self.launch(
            "narrow_rows", self.size, THREADS, matrix.address, a.address, n, self.pitch, not self.positive
        )
        if not self.factor_narrow(matrix):
            return None
        self.transpose(on_gpu, matrix.at(0, self.size), n, 2)
        order, shifts = self.download(on_gpu.address, (2, n), np.float32).astype(int)
        scales = np.exp2(shifts)

        def solve_roughly(given: Any) -> Any:
            """Return the approximate solution, from the FP32 factors, for the right-hand sides `given`."""
            rows = given.T.take(order, 1) * scales
            unit = abs(rows).max(1, keepdims=True).clip(1e-300)
            self.upload(on_gpu.address, (rows / unit).astype(np.float32))
            self.substitute_narrow(matrix, on_gpu, len(rows))
            return (self.download(on_gpu.address, rows.shape, np.float32) * unit).T

        return refine(np, columns, solve_roughly, partial(self.product, a), partial(self.residual, a, b))

    def factor_narrow(self, matrix: Matrix) -> bool:
        """Overwrite the FP32 matrix with its LU or Cholesky factors, and return False if that failed."""
        return self.factor(matrix, cholesky=self.positive)

    def substitute_narrow(self, factors: Matrix, columns: Matrix, count: int) -> None:
        """Overwrite `columns`, `count` column-major right-hand sides, with the solution from FP32 factors."""
        self.substitute(factors, columns, count, cholesky=self.positive, operation=TRANSPOSED)

    def product(self, a: Matrix, x: Any) -> Any:
        """Return A X in FP64. A is on the GPU, and X and the result are NumPy arrays."""
        (n, count), (given, result) = x.shape, (self.part(offset, self.n, 8) for offset in self.vectors)
        self.upload(given.address, x.T)
        left, zero = (a.scalar(1), *a.for_blas), a.scalar(0)
        if count == 1:
            self.calls.blas(
                "Dgemv_v2", TRANSPOSED, n, n, *left, given.for_blas[0], 1, zero, result.for_blas[0], 1
            )
        else:
            self.calls.blas(
                "Dgemm_v2", TRANSPOSED, AS_IT_IS, n, count, n, *left, *given.for_blas, zero, *result.for_blas
            )
        return self.download(result.address, (count, n)).T

    def residual(self, a: Matrix, b: Matrix, x: Any) -> Any:
        """Return B - A X with no rounding errors in the sums. X and the result are NumPy arrays."""
        given, result = (self.workspace + offset for offset in self.vectors)
        self.upload(given, x)
        self.launch("exact_residual", x.size, THREADS, result, a.address, b.address, given, *x.shape)
        return self.download(result, x.shape)

    def launch(self, kernel: str, blocks: int, threads: int, *arguments: int) -> None:
        """Launch one of our kernels. Its arguments are addresses and 64-bit integers."""
        self._arguments[: len(arguments)] = arguments
        sizes = blocks, 1, 1, threads, 1, 1, 0
        self.calls.driver(
            "cuLaunchKernel", self._kernel(kernel), *sizes, self.stream, addressof(self._table), 0
        )

    def upload(self, address: int, values: Any) -> None:
        """Copy a NumPy array to the GPU, and wait, so that the array may be freed."""
        values = np.ascontiguousarray(values)
        self.calls.driver("cuMemcpyHtoDAsync", address, values.ctypes.data, values.nbytes, self.stream)
        self.calls.driver("cuStreamSynchronize", self.stream)
