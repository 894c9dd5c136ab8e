"""Products through cuBLASLt, which lets its caller choose the kernel.

It is column-major, so the row-major C = A·B is asked for as Cᵀ = Bᵀ·Aᵀ, which moves no data.
"""

from ctypes import Structure, byref, c_char, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from functools import cache
from typing import Any

from precadvisor.core.precisions import QUANTISED, stored_as
from precadvisor.runners.locate import load_nvidia
from precadvisor.runners.nvidia import CUBLAS_STATUSES, CUDA_TYPES, LibraryError, check
from precadvisor.runners.routine import OPERAND_ALIGNMENT, Routine
from precadvisor.workloads.gemm import Gemm

# From cublasLt.h. The attributes of a product, a transform, a layout and a preference:
_MATMUL_TRANSA, _TRANSFORM_TRANSA = 3, 2
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MOST_WORKSPACE, _ALIGNMENTS = 1, (5, 6, 7, 8)
_TRANSPOSED = 1
_WORKSPACE_BYTES = 32 << 20  # What NVIDIA recommends for Hopper.
_Algorithm = c_uint64 * 8  # Its bytes may be kept, for the same release of the library.


class _HeuristicResult(Structure):
    """The C struct cublasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("algorithm", _Algorithm),
        ("workspace_bytes", c_size_t),
        ("state", c_int),
        ("rest", c_char * 20),
    )


def _call(name: str, *arguments: object) -> None:
    """Call a cuBLASLt function, and raise if it returns an error."""
    if status := getattr(load_nvidia("cublasLt"), name)(*arguments):
        check(status, name, CUBLAS_STATUSES)


def _create(kind: str, *arguments: object, attributes: dict[int, Any] | None = None) -> c_void_p:
    """Create a handle or descriptor, and set its attributes. It is freed when the process exits."""
    made = c_void_p()
    _call(f"cublasLt{kind}Create", byref(made), *arguments)
    for number, value in (attributes or {}).items():
        _call(f"cublasLt{kind}SetAttribute", made, number, byref(value), c_size_t(sizeof(value)))
    return made


@cache
def _handle(ordinal: int) -> c_void_p:
    """Return this process's cuBLASLt handle for a GPU."""
    return _create("")


def _layout(precision: str, rows: int, columns: int, batch: int = 1) -> c_void_p:
    """Create the descriptor of a dense column-major matrix, or of a batch of them."""
    stack = {_BATCH_COUNT: c_int(batch), _BATCH_STRIDE: c_int64(rows * columns)} if batch > 1 else {}
    sizes = map(c_int64, (rows, columns, rows))
    return _create("MatrixLayout", CUDA_TYPES[precision].real, *sizes, attributes=stack)


class Product:
    """A matrix product as cuBLASLt describes it.

    8-bit tensor-core kernels need B transposed, so transposing it is part of their call.
    """

    def __init__(self, gemm: Gemm, precision: str, output: str, compute: int, ordinal: int) -> None:
        """Create cuBLASLt's descriptors for the operation and for the layouts of its three matrices."""
        (m, n, k), stored = gemm.shape, stored_as(precision)
        self._gemm, self._output, self._handle = gemm, output, _handle(ordinal)
        self._transposes = precision in QUANTISED
        scalar, scalar_type = (c_int, "int32") if precision == "int8" else (c_float, "fp32")
        self._one, self._zero = byref(scalar(1)), byref(scalar(0))
        transposed = {_MATMUL_TRANSA: c_int(_TRANSPOSED)} if self._transposes else {}
        self._operation = _create("MatmulDesc", compute, CUDA_TYPES[scalar_type].real, attributes=transposed)
        self._b = _layout(stored, *((k, n) if self._transposes else (n, k)), gemm.batch)
        self._a, self._c = _layout(stored, k, m, gemm.batch), _layout(output, n, m, gemm.batch)

    def ranking(self, most: int) -> list[bytes]:
        """Return up to `most` kernels that cuBLASLt's heuristic expects to be fastest, best first."""
        limits: dict[int, Any] = {number: c_int(OPERAND_ALIGNMENT) for number in _ALIGNMENTS}
        preference = _create(
            "MatmulPreference", attributes=limits | {_MOST_WORKSPACE: c_uint64(_WORKSPACE_BYTES)}
        )
        ranked, count = (_HeuristicResult * most)(), c_int()
        problem = self._operation, self._b, self._a, self._c, self._c
        _call(
            "cublasLtMatmulAlgoGetHeuristic", self._handle, *problem, preference, most, ranked, byref(count)
        )
        if kernels := [bytes(each.algorithm) for each in ranked[: count.value] if each.state == 0]:
            return kernels
        raise LibraryError("cuBLASLt has no kernel for this product")

    def routine(self, kernel: bytes) -> Routine:
        """Build a callable that launches the matrix product with `kernel`, a cuBLASLt algorithm's bytes."""
        (_, n, k), algorithm = self._gemm.shape, _Algorithm.from_buffer_copy(kernel)
        head, size = (self._handle, self._operation, self._one), c_size_t(_WORKSPACE_BYTES)

        def multiply(stream: int, workspace: int, c: int, a: int, b: int) -> None:
            operands, output = (c_void_p(b), self._b, c_void_p(a), self._a), (c_void_p(c), self._c)
            tail = algorithm, c_void_p(workspace), size, c_void_p(stream)
            _call("cublasLtMatmul", *head, *operands, self._zero, *output, *output, *tail)

        if not self._transposes:
            return Routine(multiply, workspace_bytes=_WORKSPACE_BYTES)
        transposed = {_TRANSFORM_TRANSA: c_int(_TRANSPOSED)}
        transform = _create("MatrixTransformDesc", CUDA_TYPES["fp32"].real, attributes=transposed)
        keep, drop = (self._handle, transform, byref(c_float(1))), (byref(c_float(0)), None, None)
        before, after = _layout("int8", n, k), _layout("int8", k, n)  # FP8 moves as plain bytes.

        def transpose_and_multiply(stream: int, workspace: int, c: int, a: int, b: int) -> None:
            """Transpose B into the workspace, and then multiply."""
            moved = workspace + _WORKSPACE_BYTES
            _call(
                "cublasLtMatrixTransform",
                *keep,
                c_void_p(b),
                before,
                *drop,
                c_void_p(moved),
                after,
                c_void_p(stream),
            )
            multiply(stream, workspace, c, a, moved)

        return Routine(
            transpose_and_multiply, output_precision=self._output, workspace_bytes=_WORKSPACE_BYTES + n * k
        )
