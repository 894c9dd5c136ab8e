"""cuBLAS's own emulation of FP64 and FP32 products on tensor cores."""

from typing import Any

from precadvisor.backends.memory import Memory
from precadvisor.catalog.facts.installing import newest_cuda
from precadvisor.catalog.facts.library_limits import library_limit
from precadvisor.core.devices import Device
from precadvisor.core.setting import Setting
from precadvisor.core.units import version_numbers
from precadvisor.runners.base import Runner
from precadvisor.runners.locate import load_nvidia
from precadvisor.runners.matrix_options import Emulation
from precadvisor.runners.nvidia import CUBLAS_STATUSES, LibraryError, check
from precadvisor.runners.routine import Routine
from precadvisor.runners.rule import Verdict, rule, unsupported
from precadvisor.workloads.gemm import Gemm

COMPUTE_TYPES = {"fp64": "64F_EMULATED_FIXEDPOINT", "fp32": "32F_EMULATED_16BFX9"}
EAGER = 2  # A cublasEmulationStrategy_t. By default cuBLAS emulates only where it expects to gain.
_VARIABLES = {"fp64": "CUBLAS_EMULATE_DOUBLE_PRECISION", "fp32": "CUBLAS_EMULATE_SINGLE_PRECISION"}
_DECLINED = "it ran its native kernel, and did not emulate this product"


def emulated_precisions(device: Device) -> list[str]:
    """Return the precisions that some release of cuBLAS emulates on this GPU."""
    return [
        p for p in COMPUTE_TYPES if device.compute_capability in library_limit(f"cublas_emulated_{p}")["on"]
    ]


@rule("cublas-emulation", "gemm", source="cuBLAS guide (https://docs.nvidia.com/cuda/cublas/); cublas_api.h")
def emulation(runner: Runner[Gemm], setting: Setting) -> Verdict | None:
    """cuBLAS can build an FP64 product from INT8 ones, from CUDA 13.0 update 2 and compute capability 8.0.
    On data-centre Blackwell it can build an FP32 one from nine in BF16. Both keep the wide type's accuracy.
    cuBLAS may run its native kernel without saying so, and a trial in which it does counts as failed."""
    if Emulation.CUBLAS not in setting.options:
        return None
    precision, first = (
        setting.precision,
        library_limit(f"cublas_emulated_{setting.precision}")["from_version"],
    )
    if runner.older_than(first):
        return unsupported(f"Emulated {precision} needs cuBLAS {first}, and this is {runner.version}.")
    if runner.version is None and (cuda := newest_cuda(runner.device)) < version_numbers(first)[0]:
        return unsupported(
            f"Emulated {precision} needs cuBLAS {first}, and this GPU usually has CUDA {cuda}."
        )
    return Verdict(
        f"cuBLAS {first} or later builds the product on tensor cores, with the accuracy of {precision}.",
        fix=f"In CuPy or PyTorch, set {_VARIABLES[precision]}=1 before the program starts.",
    )


def make_eager(handle: Any) -> None:
    """Make a cuBLAS handle emulate wherever a call's compute type allows it."""
    status = load_nvidia("cublas").cublasSetEmulationStrategy(handle, EAGER)
    check(status, "cublasSetEmulationStrategy", CUBLAS_STATUSES)


def prove_fixed_point(handle: Any, memory: Memory, call: Any) -> None:
    """Run `call`, and raise `LibraryError` unless cuBLAS reports that it really emulated FP64."""
    from ctypes import addressof, c_int, c_void_p

    report_to = load_nvidia("cublas").cublasSetFixedPointEmulationMantissaBitCountPointer
    reported, bits = memory.zeros((1,), "int32"), c_int()
    check(report_to(handle, c_void_p(reported.address)), report_to.__name__, CUBLAS_STATUSES)
    try:
        call()
        memory.read(reported, addressof(bits))
    finally:
        report_to(handle, None)
    if bits.value <= 0:
        raise LibraryError(_DECLINED)


def prove_different(gemm: Gemm, memory: Memory, emulated: Routine, native: Routine) -> None:
    """Raise `LibraryError` if the emulated FP32 product equals the native one, and so was not emulated."""
    operands = [gemm.make_operand(memory, index) for index in range(2)]
    outputs = [memory.empty(gemm.output_shape, "fp32") for _ in range(2)]
    for routine, output in zip((emulated, native), outputs, strict=True):
        routine.call(0, 0, output.address, *(operand.address for operand in operands))
    if memory.compare(outputs[0], outputs[1], 1, 0).difference == 0:
        raise LibraryError(_DECLINED)
