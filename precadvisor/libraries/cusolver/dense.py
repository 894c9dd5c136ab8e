"""Plain solves through cuSOLVER, on row-major arrays that are given by address. Snippets hold a copy."""

from collections.abc import Callable
from ctypes import byref, c_double, c_float, c_int64, c_size_t, c_void_p, create_string_buffer
from typing import Any, NamedTuple

import numpy as np

AS_IT_IS, TRANSPOSED = 0, 1  # cublasOperation_t
LOWER, UPPER = 0, 1  # cublasFillMode_t
REAL_32F, REAL_64F, REAL_16F = 0, 1, 2  # cudaDataType
ALIGNMENT = 256
_MOST_SUMMED = 1 << 30  # cuBLAS counts values in 32 bits.


class Calls(NamedTuple):
    """The ways into CUDA. Each function takes a name and its arguments, and raises if that call fails."""

    driver: Callable[..., Any]
    blas: Callable[..., Any]  # It adds the prefix "cublas", and the handle.
    solver: Callable[..., Any]  # It adds the prefix "cusolverDn".
    handle: c_void_p  # cuSOLVER's.
    module: Any = None  # Our own kernels, for a refined solve.


class Matrix(NamedTuple):
    """A row-major matrix on the GPU, which cuSOLVER and cuBLAS see as its transpose."""

    address: int
    pitch: int  # Values from one row to the next.
    value_bytes: int

    def at(self, row: int, column: int) -> "Matrix":
        """Return a view of the submatrix whose top left element is at this row and column."""
        return Matrix(self.address + (row * self.pitch + column) * self.value_bytes, *self[1:])

    @property
    def for_blas(self) -> tuple[c_void_p, int]:
        """The pointer and the leading dimension, as cuBLAS takes them."""
        return c_void_p(self.address), self.pitch

    @property
    def for_solver(self) -> tuple[int, c_void_p, c_int64]:
        """The type, the pointer and the leading dimension, as cuSOLVER takes them."""
        return REAL_64F if self.value_bytes == 8 else REAL_32F, c_void_p(self.address), c_int64(self.pitch)

    def scalar(self, value: float) -> Any:
        """Return a pointer to a number of the matrix's type."""
        return byref(c_double(value) if self.value_bytes == 8 else c_float(value))


class PlainSolver:
    """Solves by LU or Cholesky factors in the arrays' type. It waits, to learn whether A is singular."""

    def __init__(
        self, calls: Calls, n: int, rhs: int, value_bytes: int = 8, *, positive: bool = False
    ) -> None:
        """Work out the GPU scratch memory for solving an `n` × `n` system with `rhs` right-hand sides.

        `value_bytes` is 8 for FP64 or 4 for FP32. `positive` says that the matrix is positive definite.
        """
        self.calls, self.n, self.rhs, self.value_bytes, self.positive = calls, n, rhs, value_bytes, positive
        self.stream = self.workspace = self.workspace_bytes = 0
        self._parameters = c_void_p()
        calls.solver("CreateParams", byref(self._parameters))
        functions = ("Xgetrf", "Xpotrf") if positive else ("Xgetrf",)
        needs = [self._needs(function, matrix) for function in functions for matrix in self.factored()]
        self._scratch_bytes, host_bytes = (max(sizes) for sizes in zip(*needs))  # noqa: B905
        self._on_host = create_string_buffer(host_bytes), c_size_t(host_bytes)
        self.info, self._pivots = self.reserve(4), self.reserve(8 * n)
        self._scratch, self._columns = self.reserve(self._scratch_bytes), self.reserve(n * rhs * value_bytes)
        self.factors = self.reserve(n * n * value_bytes)

    def factored(self) -> list[Matrix]:
        """Return the layouts of the matrices that cuSOLVER will factor, at any aligned address."""
        return [Matrix(ALIGNMENT, self.n, self.value_bytes)]

    def _needs(self, function: str, matrix: Matrix) -> tuple[int, int]:
        """Return the scratch bytes that cuSOLVER's "Xgetrf" or "Xpotrf" needs, on the GPU and on the host."""
        on_gpu, on_host, operand = c_size_t(), c_size_t(), matrix.for_solver
        sizes = c_int64(self.n) if function == "Xgetrf" else LOWER, c_int64(self.n)
        self._call(f"{function}_bufferSize", *sizes, *operand, operand[0], byref(on_gpu), byref(on_host))
        return on_gpu.value, on_host.value

    def reserve(self, size: int) -> int:
        """Reserve `size` bytes in the GPU scratch memory, and return their aligned offset."""
        offset = self.workspace_bytes
        self.workspace_bytes += size + -size % ALIGNMENT
        return offset

    def __call__(self, stream: int, workspace: int, x: int, a: int, b: int) -> None:
        """Solve A X = B on a stream, given the GPU addresses of the scratch memory, X, A and B.

        Raise NumPy's `LinAlgError` if A is singular.
        """
        self.stream, self.workspace, size = stream, workspace, self.value_bytes
        self.calls.blas("SetStream_v2", c_void_p(stream))
        self.calls.solver("SetStream", self.calls.handle, c_void_p(stream))
        self.solve(Matrix(x, self.rhs, size), Matrix(a, self.n, size), Matrix(b, self.rhs, size))

    def solve(self, x: Matrix, a: Matrix, b: Matrix) -> None:
        """Solve A X = B into `x`. It works on transposed copies, as cuSOLVER is column-major."""
        factors, columns = (self.part(at, self.n, self.value_bytes) for at in (self.factors, self._columns))
        self.transpose(columns, b, self.n, self.rhs)
        for cholesky in (True, False) if self.positive else (False,):
            self.transpose(factors, a, self.n, self.n)
            if self.factor(factors, cholesky=cholesky):
                self.substitute(factors, columns, self.rhs, cholesky=cholesky)
                # cuSOLVER's LU reads NaN as 0, which would give a finite solution.
                self.transpose(x, columns, self.rhs, self.n, np.nan if self._holds_nan(a) else 1)
                return
        raise np.linalg.LinAlgError("Singular matrix")

    def _holds_nan(self, a: Matrix) -> bool:
        """Return whether the sum of the matrix's magnitudes is NaN."""
        function, total = ("Dasum_v2", c_double()) if a.value_bytes == 8 else ("Sasum_v2", c_float())
        rows = _MOST_SUMMED // self.n
        for first in range(0, self.n, rows):
            count = min(rows, self.n - first) * self.n
            self.calls.blas(function, count, a.at(first, 0).for_blas[0], 1, byref(total))
            if np.isnan(total.value):
                return True
        return False

    def factor(self, matrix: Matrix, *, cholesky: bool) -> bool:
        """Overwrite a column-major matrix with its Cholesky or LU factors, and return whether that worked."""
        n, operand, info = c_int64(self.n), matrix.for_solver, self.pointer(self.info)
        room = operand[0], self.pointer(self._scratch), c_size_t(self._scratch_bytes), *self._on_host, info
        if cholesky:
            self._call("Xpotrf", LOWER, n, *operand, *room)
        else:
            self._call("Xgetrf", n, n, *operand, self.pointer(self._pivots), *room)
        return not self.download(self.workspace + self.info, (1,), np.int32)[0]

    def substitute(
        self, factors: Matrix, columns: Matrix, count: int, *, cholesky: bool, operation: int = AS_IT_IS
    ) -> None:
        """Overwrite `columns`, `count` column-major right-hand sides, with the solution from the factors.

        With LU factors, `operation` says whether to solve with the matrix or with its transpose.
        """
        first = c_int64(self.n), c_int64(count), *factors.for_solver
        last = *columns.for_solver, self.pointer(self.info)
        if cholesky:
            self._call("Xpotrs", LOWER, *first, *last)
        else:
            self._call("Xgetrs", operation, *first, self.pointer(self._pivots), *last)

    def _call(self, function: str, *arguments: object) -> None:
        """Call one of cuSOLVER's 64-bit functions."""
        self.calls.solver(function, self.calls.handle, self._parameters, *arguments)

    def pointer(self, offset: int) -> c_void_p:
        """Return a pointer into the workspace."""
        return c_void_p(self.workspace + offset)

    def part(self, offset: int, pitch: int, value_bytes: int) -> Matrix:
        """Return a matrix at a byte offset in the scratch memory, whose rows are `pitch` values apart."""
        return Matrix(self.workspace + offset, pitch, value_bytes)

    def transpose(self, target: Matrix, source: Matrix, rows: int, columns: int, scale: float = 1) -> None:
        """Write `scale` times the transpose of `source`, a `rows` × `columns` matrix, to `target`."""
        terms = source.scalar(scale), *source.for_blas, source.scalar(0), *target.for_blas
        function = "Dgeam" if source.value_bytes == 8 else "Sgeam"
        self.calls.blas(function, TRANSPOSED, AS_IT_IS, rows, columns, *terms, *target.for_blas)

    def download(self, address: int, shape: tuple[int, ...], dtype: Any = np.float64) -> Any:
        """Copy a contiguous array from a GPU address to a new NumPy array, and wait for the stream."""
        values = np.empty(shape, dtype)
        self.calls.driver("cuMemcpyDtoHAsync", values.ctypes.data, address, values.nbytes, self.stream)
        self.calls.driver("cuStreamSynchronize", self.stream)
        return values
