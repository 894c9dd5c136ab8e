"""The libraries that hold arrays: how to look at one, cast it, make one, and view another library's."""

import math
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

from precadvisor.backends.arrays import ARRAY_TYPES, Shape
from precadvisor.core.precisions import COMPLEX_TYPES, PRECISIONS, QUANTISED

HOST = "cpu"
_SAMPLED_VALUES = 256
_MODERATE_NORM = 1e9  # Within this of 1, the squares that matter stay in FP32's range.


class ArrayType(NamedTuple):
    """The type of an array. Complex values that are not `complex` lie in a last axis of two."""

    precision: str
    complex: bool = False

    @property
    def type_name(self) -> str:
        return COMPLEX_TYPES.get(self.precision, "complex32") if self.complex else ARRAY_TYPES[self.precision]


class ArrayAdapter:
    """By itself, NumPy. Making one imports its library."""

    module: ClassVar[str] = "numpy"
    array_class: ClassVar[str] = "ndarray"
    precisions: ClassVar[tuple[str, ...]] = ("int8", "fp16", "fp32", "fp64")
    complex_precisions: ClassVar[tuple[str, ...]] = tuple(COMPLEX_TYPES)
    follows_current_device: ClassVar[bool] = False  # It works on the thread's device, and not the array's.

    def __init__(self) -> None:
        self.xp: Any = import_module(self.module)

    def place(self, x: Any) -> str:
        """The id of the device that the array is on."""
        return HOST

    def signature(self, x: Any) -> tuple[Any, ...]:
        """All that the checks of an array depend on. It is asked at every call, so it must be quick."""
        return type(x), x.dtype, x.shape, x.ndim == 4 and self.is_dense(x, channels_last=True)

    def type_name(self, x: Any) -> str:
        return str(x.dtype)

    def needs_gradient(self, x: Any) -> bool:
        return False

    def cast(self, x: Any, precision: str) -> Any:
        return x.astype(ARRAY_TYPES[precision], copy=False)

    def as_pairs(self, x: Any, precision: str) -> Any:
        dense = self.xp.ascontiguousarray(x, COMPLEX_TYPES[precision])  # NumPy 1's FFT widens its result.
        return dense.view(ARRAY_TYPES[precision]).reshape(*x.shape, 2)

    def as_complex(self, x: Any, precision: str) -> Any:
        return self.aligned_pairs(x, precision).view(COMPLEX_TYPES[precision]).reshape(x.shape[:-1])

    def aligned_pairs(self, x: Any, precision: str) -> Any:
        """A GPU reads a complex value at once, and faults if a slice of real ones starts in its middle."""
        x = self.dense(x)
        return self.copy(x) if self.address(x) % (PRECISIONS[precision].bits // 4) else x

    def convert(self, x: Any, old: ArrayType, new: ArrayType, factor: Any = None) -> Any:
        """Return the values in the new form, times any factor. It copies only if they change."""
        if old == new and factor is None:
            return x
        if old.complex:
            x = self.as_pairs(x, old.precision)
        if factor is not None:
            x = self.cast(x, "fp64" if "fp64" in (old.precision, new.precision) else "fp32") * factor
        if new.precision in QUANTISED:
            largest = PRECISIONS[new.precision].largest
            x = (x.round() if new.precision == "int8" else x).clip(-largest, largest)
        x = self.cast(x, new.precision)
        return self.as_complex(x, new.precision) if new.complex else x

    def channels_last(self, x: Any) -> Any:
        """An N×C×H×W array whose channels lie next to each other in memory."""
        return self.dense(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)

    def lend(self, x: Any) -> Any:
        """What another library's `adopt` takes. On the host that is a NumPy array."""
        return x

    def adopt(self, lent: Any, place: str, same_stream: bool) -> Any:
        """A view, or a copy if it crosses between the host and a GPU. DLPack orders streams that differ."""
        return lent

    def to_host(self, x: Any) -> Any:
        """As a NumPy array."""
        return x

    def is_floating(self, x: Any) -> bool:
        return x.dtype.kind not in "biuOSUmM" and x.dtype.names is None

    def is_capturing(self, x: Any) -> bool:
        """Whether work on the array goes into a CUDA graph, so that no value can be read."""
        return False

    def is_idle(self, x: Any) -> bool:
        """Whether the array's values can be read without waiting for earlier work."""
        return True

    def real_values(self, x: Any) -> Any:
        """Return the values as real numbers with no gradient: complex ones as pairs."""
        x = self.xp.asarray(x)
        if x.dtype.kind != "c":
            return x
        return self.xp.ascontiguousarray(x).view(x.real.dtype)

    def widened(self, x: Any) -> Any:
        """Return real values in FP32, unless they are in FP64."""
        return x if self.type_name(x) == "float64" else self.cast(x, "fp32")

    def largest(self, x: Any) -> Any:
        """Return the largest magnitude of a real or imaginary part, as a scalar on the array's device."""
        x = self.real_values(x)
        return self.xp.maximum(x.max(), -x.min())

    def sampled_range(self, x: Any) -> tuple[float, float]:
        """Return the least and the largest magnitude among a few evenly spaced values."""
        # An odd step does not keep to one column of an array whose rows are a power of two long.
        sample = self.sampled_magnitudes(x, math.prod(x.shape) // _SAMPLED_VALUES | 1)
        return float(sample.min()), float(sample.max())

    def sampled_magnitudes(self, x: Any, step: int) -> Any:
        """Return the magnitude of every `step`-th value, as a NumPy array."""
        return self.to_host(abs(x.ravel()[::step] if x.flags.c_contiguous else x.flat[::step]))

    def relative_error(self, x: Any, reference: Any) -> float:
        """Return the relative L2 error, over the values that are finite in the reference."""
        x, reference = (self.widened(self.real_values(each)) for each in (x, reference))
        error, size = self._norms(x, reference)
        if math.isfinite(error) and 1 / _MODERATE_NORM < size < _MODERATE_NORM:
            return error / size
        if not math.isfinite(unit := float(self.largest(reference))):
            x, reference = (self.xp.where(self.xp.isfinite(reference), each, 0) for each in (x, reference))
            unit = float(self.largest(reference))
        if not math.isfinite(largest := float(self.largest(x))) or largest > 1e6 * unit:
            return math.inf
        if unit == 0:
            return 0
        # In units of the largest value, squares stay within the type's range.
        error, size = self._norms(x / unit, reference / unit)
        return error / size

    def _norms(self, x: Any, reference: Any) -> tuple[float, float]:
        """Return the L2 norms of the difference and of the reference. They may overflow."""
        import numpy as np

        with np.errstate(all="ignore"):
            # NumPy's own norm would wake the threads of its BLAS, which then spin and slow other libraries.
            error, size = ((each * each).sum() for each in (x - reference, reference))
        return math.sqrt(error), math.sqrt(size)

    # The rest serves libraries that take addresses.

    def dense(self, x: Any) -> Any:
        return self.xp.ascontiguousarray(x)

    def copy(self, x: Any) -> Any:
        return x.copy(order="K")

    def is_dense(self, x: Any, channels_last: bool) -> bool:
        if channels_last:
            return bool(x.ndim == 4 and x.transpose(0, 2, 3, 1).flags.c_contiguous)
        return bool(x.flags.c_contiguous)

    def address(self, x: Any) -> int:
        return int(x.ctypes.data)

    def maker(
        self, place: str, shape: Shape, type_name: str, *, channels_last: bool = False
    ) -> Callable[[], Any]:
        """Makes empty arrays, from the library's own pool."""
        dtype = self.xp.dtype(type_name)
        if not channels_last:
            return partial(self.xp.empty, shape, dtype)
        stored = shape[0], *shape[2:], shape[1]
        return lambda: self.xp.empty(stored, dtype).transpose(0, 3, 1, 2)

    def stream(self, ordinal: int) -> int:
        """The library's current CUDA stream on that GPU."""
        return 0


def adapter_of(x: object) -> ArrayAdapter | None:
    """Return the adapter for an array's library, or None for anything that is not an array."""
    kind: type = type(x)
    return _adapter_for(kind)


@lru_cache(maxsize=256)
def _adapter_for(kind: type) -> ArrayAdapter | None:
    adapters: list[type[ArrayAdapter]] = [ArrayAdapter, *ArrayAdapter.__subclasses__()]
    for adapter in adapters:
        if issubclass(kind, getattr(sys.modules.get(adapter.module), adapter.array_class, ())):
            return adapter()
    return None
