"""What NVIDIA's C libraries share: type codes, and the names that snippets use."""

from collections.abc import Mapping
from typing import NamedTuple

from precadvisor.backends.arrays import Array
from precadvisor.core.devices import Device, has_cuda
from precadvisor.core.errors import Error


class CudaType(NamedTuple):
    """The codes and names of one precision in CUDA's libraries."""

    real: int  # cudaDataType, from library_types.h
    complex: int | None
    suffix: str  # Of CUDA_R_ and CUDA_C_.
    cpp: str


CUDA_TYPES = {
    "fp64": CudaType(1, 5, "64F", "double"),
    "fp32": CudaType(0, 4, "32F", "float"),
    "fp16": CudaType(2, 6, "16F", "__half"),
    "bf16": CudaType(14, 15, "16BF", "__nv_bfloat16"),
    "int8": CudaType(3, 7, "8I", "signed char"),
    "fp8": CudaType(28, None, "8F_E4M3", "__nv_fp8_e4m3"),
    "int32": CudaType(10, 11, "32I", "int"),
}
CUBLAS_STATUSES = {
    3: "CUBLAS_STATUS_ALLOC_FAILED",
    7: "CUBLAS_STATUS_INVALID_VALUE",
    8: "CUBLAS_STATUS_ARCH_MISMATCH",
    13: "CUBLAS_STATUS_EXECUTION_FAILED",
    15: "CUBLAS_STATUS_NOT_SUPPORTED",
}


class LibraryError(Error):
    """The error for a call that a library refused."""


def check(status: int, call: str, names: Mapping[int, str]) -> None:
    """Raise `LibraryError` for a nonzero status, or `MemoryError` if it means that memory ran out.

    `names` holds the names of the library's status codes.
    """
    if status:
        name = names.get(status, f"status {status}")
        raise (MemoryError if name.endswith("ALLOC_FAILED") else LibraryError)(f"{call} returned {name}")


def ordinal(device: Device) -> int:
    """Return the device's CUDA index, or 0 for a GPU that is not on this machine."""
    return device.ordinal if has_cuda(device) and device.id.startswith("cuda:") else 0


class CudaView:
    """One of our GPU arrays as bytes, which torch or CuPy can take without a copy."""

    def __init__(self, array: Array) -> None:
        """Describe the array's bytes through `__cuda_array_interface__`, and keep the array alive."""
        self._array = array
        self.__cuda_array_interface__ = {
            "shape": (array.nbytes,),
            "typestr": "|u1",
            "data": (array.address, False),
            "version": 2,
        }
