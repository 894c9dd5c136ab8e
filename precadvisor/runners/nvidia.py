"""What NVIDIA's C libraries share: type codes, and the names that snippets use."""

from collections.abc import Mapping
from typing import NamedTuple

from precadvisor.backends.arrays import Array
from precadvisor.core.devices import Device, has_cuda
from precadvisor.core.errors import Error


class CudaType(NamedTuple):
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
    """A library refused the work."""


def check(status: int, call: str, names: Mapping[int, str]) -> None:
    """`names` holds the library's status codes. One that ends in ALLOC_FAILED means no memory."""
    if status:
        name = names.get(status, f"status {status}")
        raise (MemoryError if name.endswith("ALLOC_FAILED") else LibraryError)(f"{call} returned {name}")


def ordinal(device: Device) -> int:
    """The device's number for a snippet. One that is only named would be the user's first."""
    return device.ordinal if has_cuda(device) and device.id.startswith("cuda:") else 0


class CudaView:
    """Lends one of our arrays to torch or CuPy as bytes, without a copy."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.__cuda_array_interface__ = {
            "shape": (array.nbytes,),
            "typestr": "|u1",
            "data": (array.address, False),
            "version": 2,
        }
