"""cuBLAS and cuBLASLt, called directly.

They are column-major, so the row-major C = A·B is asked for as Cᵀ = Bᵀ·Aᵀ, which moves no data.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from precadvisor.backends.arrays import Shape
from precadvisor.backends.memory import Memory
from precadvisor.catalog.facts.installing import install_command
from precadvisor.core.devices import has_cuda
from precadvisor.core.packing import pack
from precadvisor.core.precisions import PRECISIONS, QUANTISED, stored_as
from precadvisor.core.setting import Option, Setting
from precadvisor.libraries.cublas import emulation
from precadvisor.runners.base import Library, Run, TrialInputs
from precadvisor.runners.locate import (
    load_nvidia,
    locate_nvidia,
    version_properties,
)
from precadvisor.runners.matrix_options import (
    Emulation,
    Layout,
    Sums,
    gpu_gemm_settings,
    half_sums_error,
    half_sums_pay,
)
from precadvisor.runners.nvidia import CUBLAS_STATUSES, CUDA_TYPES, check, ordinal
from precadvisor.runners.operation import OperationRunner
from precadvisor.runners.routine import Routine, aligned
from precadvisor.runners.search import MOST_KERNELS, fastest, search_key
from precadvisor.runners.templates import Snippet, true_tags
from precadvisor.workloads.gemm import Gemm

if TYPE_CHECKING:
    from precadvisor.libraries.cublas.lt import Product

_COMPUTE_CODES = {
    "16F": 64,
    "32F": 68,
    "64F": 70,
    "32I": 72,
    "32F_FAST_TF32": 77,
    "32F_EMULATED_16BFX9": 78,
    "64F_EMULATED_FIXEDPOINT": 79,
}
_COMPUTE_TYPES = {"fp64": "64F", "tf32": "32F_FAST_TF32", "int8": "32I"}  # Otherwise 32F.
_OUTPUT_TYPES = {"tf32": "fp32", "int8": "int32", "fp8": "bf16"}  # Otherwise the operands' own.
_DEFAULT_ALGORITHM, _TENSOR_OP_ALGORITHM = -1, 99
_FIRST_SEARCHED = (7, 5)  # Older Jetsons have CUDA 10, whose cuBLASLt takes other arguments.
_read_version = partial(version_properties, "cublasGetProperty")


class Kernel(Option):
    """The option to time several kernels and keep the fastest."""

    SEARCHED = "searched"  # Through cuBLASLt. Without it, cuBLAS chooses, as it does for torch and CuPy.


def _compute_type(setting: Setting) -> str:
    """Return the suffix of the CUBLAS_COMPUTE_* type for a setting, such as "32F"."""
    if Emulation.CUBLAS in setting.options:
        return emulation.COMPUTE_TYPES[setting.precision]
    return "16F" if Sums.HALF in setting.options else _COMPUTE_TYPES.get(setting.precision, "32F")


@cache
def cublas_handle(ordinal: int, *, emulating: bool = False) -> Any:
    """Return this process's cuBLAS handle for a GPU. With `emulating`, it emulates wherever allowed.

    That means FP64 or FP32 products on narrower tensor cores. It is freed when the process exits.
    """
    from ctypes import byref, c_void_p

    made = c_void_p()
    check(load_nvidia("cublas").cublasCreate_v2(byref(made)), "cublasCreate", CUBLAS_STATUSES)
    if emulating:
        emulation.make_eager(made)
    return made


def _type_code(gemm: Gemm, precision: str) -> int | None:
    """Return the cudaDataType of the product's values."""
    codes = CUDA_TYPES[stored_as(precision)]
    return codes.complex if gemm.complex else codes.real


def _gemm_routine(gemm: Gemm, setting: Setting, ordinal: int) -> Routine:
    """Build a callable that launches cublasGemmEx on GPU `ordinal`, given a stream and array addresses.

    A batch uses cublasGemmStridedBatchedEx.
    """
    from ctypes import c_longlong, c_void_p

    cublas, (m, n, k), compute = load_nvidia("cublas"), gemm.shape, _compute_type(setting)
    scalar_type = {"16F": "fp16", "64F": "fp64"}.get(compute[:3], "fp32")
    one, zero = (pack([value, 0], scalar_type) for value in (1, 0))  # Real or complex.
    mode: tuple[int | None, int] = _COMPUTE_CODES[compute], _DEFAULT_ALGORITHM
    if _read_version(cublas)[0] < 11:  # The compute type was a data type, and tensor cores were opt-in.
        algorithm = _TENSOR_OP_ALGORITHM if setting.precision == "fp16" else _DEFAULT_ALGORITHM
        mode = _type_code(gemm, scalar_type), algorithm

    def matrix(pointer: c_void_p, columns: int, rows: int) -> list[Any]:
        """Return cuBLAS's arguments for one matrix: its pointer, type, leading dimension and batch stride."""
        stride = [c_longlong(rows * columns)] if gemm.batch > 1 else []
        return [pointer, _type_code(gemm, setting.precision), columns, *stride]

    handle = cublas_handle(ordinal, emulating=Emulation.CUBLAS in setting.options)
    queue, left, right, output = c_void_p(), c_void_p(), c_void_p(), c_void_p()
    matrices = *matrix(right, n, k), *matrix(left, k, m), zero, *matrix(output, n, m)
    batch_count = [gemm.batch] if gemm.batch > 1 else []
    arguments = handle, 0, 0, n, m, k, one, *matrices, *batch_count, *mode
    multiply = cublas.cublasGemmStridedBatchedEx if gemm.batch > 1 else cublas.cublasGemmEx

    def call(stream: int, workspace: int, c: int, a: int, b: int) -> None:
        """Launch `c = a @ b` on a stream, given the arrays' addresses."""
        queue.value, output.value, left.value, right.value = stream, c, a, b
        if status := cublas.cublasSetStream_v2(handle, queue) or multiply(*arguments):
            check(status, multiply.__name__, CUBLAS_STATUSES)

    return Routine(call)


def _padded_gemm_routine(gemm: Gemm, precision: str, ordinal: int) -> Routine:
    """Build a callable that multiplies copies of the matrices, zero-padded to aligned sizes.

    The copies are in the scratch memory that it is given, where the padding stays zero between calls.
    """
    from precadvisor.backends.cuda.row_copy import RowCopy, Rows

    padded, size = gemm.padded(precision), PRECISIONS[precision].bytes_for(1)
    multiply = _gemm_routine(padded, Setting("cublas", precision), ordinal).call

    def copies(source: Shape, target: Shape) -> list[RowCopy]:
        """Return the row copies that move an array between its plain and its padded shape."""
        if source == target:
            return []
        # With as many rows on both sides, the whole batch is one block.
        blocks = 1 if source[1] == target[1] else gemm.batch
        rows, row_bytes = min(source[1], target[1]) * gemm.batch // blocks, min(source[2], target[2]) * size

        def side(shape: Shape, block: int) -> Rows:
            """Return the byte offset and row pitch of matrix number `block` in an array of this shape."""
            return Rows(block * shape[1] * shape[2] * size, shape[2] * size)

        return [RowCopy(side(source, block), side(target, block), row_bytes, rows) for block in range(blocks)]

    pad_a, pad_b = map(copies, gemm.operand_shapes, padded.operand_shapes)
    trim = copies(padded.output_shape, gemm.output_shape)
    bytes_a, bytes_b, bytes_c = (
        aligned(math.prod(shape) * size) if needed else 0
        for shape, needed in zip(
            (*padded.operand_shapes, padded.output_shape), (pad_a, pad_b, trim), strict=True
        )
    )

    def call(stream: int, workspace: int, c: int, a: int, b: int) -> None:
        """Pad the operands, multiply them, and copy the result out to `c`."""
        big_a, big_b, big_c = workspace, workspace + bytes_a, workspace + bytes_a + bytes_b
        for copy in pad_a:
            copy(stream, big_a, a)
        for copy in pad_b:
            copy(stream, big_b, b)
        multiply(stream, 0, big_c if trim else c, big_a if pad_a else a, big_b if pad_b else b)
        for copy in trim:
            copy(stream, c, big_c)

    return Routine(call, workspace_bytes=bytes_a + bytes_b + bytes_c)


class GemmRunner(OperationRunner[Gemm]):
    """Matrix products with cuBLAS, or with cuBLASLt for searched kernels and 8-bit types."""

    family = "gemm"
    languages = ("python", "cpp")
    template = "cublas_gemm"
    candidate_rules = (emulation.emulation,)

    def settings(self) -> Sequence[Setting]:
        """Return the precisions and options to try for a matrix product on this GPU.

        Where they can help, they include FP64 or FP32 emulation, FP16 accumulation and cuBLASLt autotuning.
        """
        device, settings = self.device, gpu_gemm_settings(self)
        settings += [self.setting(p, Emulation.CUBLAS) for p in emulation.emulated_precisions(device)]
        if self.workload.complex:
            return settings
        if half_sums_pay(device):
            settings.append(self.setting("fp16", Sums.HALF))
        if has_cuda(device) and device.capability >= _FIRST_SEARCHED:
            floats = [p for p in ("tf32", "fp16", "bf16") if p in device.tensor_precisions]
            settings += [self.setting(precision, Kernel.SEARCHED) for precision in ("fp32", *floats)]
        return settings

    def references(self) -> Sequence[Setting]:
        """Return the plain FP64 product, which the other settings' errors are measured against."""
        return [self.setting("fp64")]

    def needs_trial(self, setting: Setting) -> bool:
        """Return whether the setting must be benchmarked: an autotuned kernel's speed cannot be estimated."""
        return Kernel.SEARCHED in setting.options

    def searches(self, setting: Setting) -> bool:
        """Return whether the setting goes through cuBLASLt, where several kernels are timed."""
        return Kernel.SEARCHED in setting.options or setting.precision in QUANTISED

    def expected_error(self, setting: Setting) -> float:
        """Return the relative error to expect, including that of accumulating in FP16 if the setting does."""
        return math.hypot(super().expected_error(setting), half_sums_error(self, setting))

    def build_key(self, setting: Setting, data: object) -> object:
        """Return the cache key of the setting's autotuned kernel, or None if it does no autotuning."""
        return search_key(self) if self.searches(setting) else None

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Time cuBLASLt's best-ranked kernels, and save the fastest."""
        if self.searches(setting):
            product = self._lt_product(setting)
            routines = {kernel: product.routine(kernel) for kernel in product.ranking(MOST_KERNELS)}
            (folder / "kernel").write_bytes(fastest(self, setting, routines))

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return a callable that launches the matrix product in the setting.

        An autotuned setting uses the cuBLASLt kernel that was saved in the folder `build`.
        """
        if self.searches(setting):
            return self._lt_product(setting).routine((build / "kernel").read_bytes())
        if Layout.PADDED in setting.options:
            return _padded_gemm_routine(self.workload, setting.precision, ordinal(self.device))
        return _gemm_routine(self.workload, setting, ordinal(self.device))

    def prepare(self, setting: Setting, given: TrialInputs) -> Run:
        """Return the matrix product as a call to benchmark on the `given` arrays.

        If the setting asks for emulation and cuBLAS runs its native kernel instead, raise `LibraryError`.
        """
        run, gpu = super().prepare(setting, given), ordinal(self.device)
        if setting == self.setting("fp64", Emulation.CUBLAS):
            emulation.prove_fixed_point(cublas_handle(gpu, emulating=True), given.memory, run.call)
        elif Emulation.CUBLAS in setting.options:
            routines = (_gemm_routine(self.workload, each, gpu) for each in (setting, self.default()))
            emulation.prove_different(self.workload, given.memory, *routines)
        return run

    def _lt_product(self, setting: Setting) -> "Product":
        """Create cuBLASLt's descriptors for the matrix product in this setting."""
        from precadvisor.libraries.cublas.lt import Product

        precision, compute = setting.precision, _COMPUTE_CODES[_compute_type(setting)]
        output = _OUTPUT_TYPES.get(precision, precision)
        return Product(self.workload, precision, output, compute, ordinal(self.device))

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the cublasGemmEx call in C++, for a plain product with no batch."""
        if (
            language != "cpp"
            or self.searches(setting)
            or {Layout.PADDED, Emulation.CUBLAS} & set(setting.options)
            or self.workload.batch > 1
        ):
            return ()
        names = self.snippet(setting, language).values
        a, b, c = (f"{x}, {names['type_name']}, {columns}" for x, columns in ("ak", "bn", "cn"))
        product = f"CUBLAS_OP_N, CUBLAS_OP_N, n, m, k, &one, {b}, {a}, &zero, {c}"
        return [f"cublasGemmEx(handle, {product}, {names['compute_name']}, CUBLAS_GEMM_DEFAULT);"]

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the example program, with cuBLAS's type names and any padded sizes."""
        gemm, precision, compute = self.workload, setting.precision, _compute_type(setting)
        operand = CUDA_TYPES[stored_as(precision)]
        output = CUDA_TYPES[_OUTPUT_TYPES.get(precision, precision)]
        _, wide, deep = gemm.padded(precision).shape if Layout.PADDED in setting.options else gemm.shape
        snippet = super().snippet(setting, language)
        if self.searches(setting):
            snippet = snippet._replace(template=snippet.template.replace("gemm", "lt"))
        return snippet.adding(
            *true_tags(complex=gemm.complex),
            **dict(zip("mnk", gemm.shape, strict=True)),
            most_kernels=MOST_KERNELS,
            wide=wide,
            deep=deep,
            type_name=f"CUDA_{'C' if gemm.complex else 'R'}_{operand.suffix}",
            type_code=_type_code(gemm, precision),
            output_name=f"CUDA_R_{output.suffix}",
            output_code=output.real,
            output_cpp_type=output.cpp,
            compute_name=f"CUBLAS_COMPUTE_{compute}",
            compute_code=_COMPUTE_CODES[compute],
        )


LIBRARY = Library(
    name="cublas",
    title="cuBLAS",
    kinds=("gpu",),
    direct=True,
    locate=partial(locate_nvidia, "cublas", _read_version),
    install_command=partial(install_command, "cublas"),
    runners=(GemmRunner,),
)
