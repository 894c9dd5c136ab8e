"""The arrays that trials use on any device, and conversions to and from NumPy's."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from precadvisor.core.precisions import COMPLEX_TYPES, PRECISIONS

if TYPE_CHECKING:
    from numpy.typing import NDArray

Shape = tuple[int, ...]

# By the precision of an array. Products of INT8 are summed in "int32".
ARRAY_TYPES = {name: PRECISIONS[name].type_name for name in PRECISIONS if name != "tf32"} | {"int32": "int32"}
# NumPy has no BF16 or FP8, so their bits travel as unsigned integers.
STORAGE_TYPES = ARRAY_TYPES | {"bf16": "uint16", "fp8": "uint8"}
_BY_TYPE = {
    name: precision
    for types in (ARRAY_TYPES, STORAGE_TYPES, COMPLEX_TYPES)
    for precision, name in types.items()
}


class Array(NamedTuple):
    """Contiguous values on the device under trial. BF16 and FP8 are raw bits to NumPy and CuPy."""

    shape: Shape
    precision: str  # A precision other than tf32, or "int32".
    address: int
    owner: Any  # Keeps the memory alive. For an array that `Memory` made on a GPU, its Allocation.

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes that the values take in their precision."""
        return 4 * self.size if self.precision == "int32" else PRECISIONS[self.precision].bytes_for(self.size)


def to_numpy(array: Array) -> NDArray[Any]:
    """Return a NumPy view of an array in host memory, without a copy."""
    import ctypes

    import numpy as np

    buffer = (ctypes.c_char * array.nbytes).from_address(array.address)
    buffer.owner = array.owner  # type: ignore[attr-defined]
    values: NDArray[Any] = np.frombuffer(memoryview(buffer), STORAGE_TYPES[array.precision])
    return values.reshape(array.shape)


def from_numpy(values: NDArray[Any]) -> Array:
    """Wrap a NumPy array as an `Array`, copying it only if it is not contiguous."""
    import numpy as np

    values = np.ascontiguousarray(values)
    return describe(values, values.ctypes.data)


def describe(values: Any, address: int) -> Array:
    """Wrap a contiguous NumPy or CuPy array, whose data is at `address`, as an `Array` without a copy.

    Complex values get a last axis of 2, for their real and imaginary parts.
    """
    shape = (*values.shape, 2) if values.dtype.kind == "c" else values.shape
    return Array(shape, _BY_TYPE[values.dtype.name], address, values)
