"""The base of the array adapters, which is NumPy's, and the functions that find an array's adapter."""

import math
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

from precadvisor.backends.arrays import ARRAY_TYPES, Shape
from precadvisor.core.precisions import COMPLEX_TYPES, PRECISIONS, QUANTISED

HOST = "cpu"
# The names of the functions and methods that multiply matrices.
PRODUCTS = ("matmul", "dot", "mm", "bmm", "addmm", "linear", "einsum", "tensordot", "dot_general")
_SAMPLED_VALUES = 256
_MODERATE_NORM = 1e9  # Within this of 1, the squares that matter stay in FP32's range.


class ArrayType(NamedTuple):
    """The type of an array. Complex values that are not `complex` lie in a last axis of two."""

    precision: str
    complex: bool = False

    @property
    def type_name(self) -> str:
        """The name of its dtype, such as "complex64"."""
        return COMPLEX_TYPES.get(self.precision, "complex32") if self.complex else ARRAY_TYPES[self.precision]


class ArrayAdapter:
    """How to inspect, cast and make one library's arrays. This base class is NumPy's.

    A subclass overrides what its library does differently. Making an adapter imports its library.
    """

    module: ClassVar[str] = "numpy"
    alias: ClassVar[str] = "np"  # What source code usually imports the module as.
    array_class: ClassVar[str] = "ndarray"
    precisions: ClassVar[tuple[str, ...]] = ("int8", "fp16", "fp32", "fp64")
    complex_precisions: ClassVar[tuple[str, ...]] = tuple(COMPLEX_TYPES)
    follows_current_device: ClassVar[bool] = False  # It works on the thread's device, and not the array's.
    runs_on_accelerators: ClassVar[bool] = False
    computes_in_half: ClassVar[bool] = False  # NumPy's FP16 is for storage, and is slow to compute in.
    tuned_precisions: ClassVar[tuple[str, ...]] = ("fp32", "fp16")  # What `tune` may lower an operation to.
    # Whether arithmetic cheaply widens its narrower operand, and takes wide integers to FP64.
    promotes_like_numpy: ClassVar[bool] = True
    is_container: ClassVar[bool] = False  # It wraps NumPy's arrays, as a sparse matrix or a table does.
    may_be_consumed: ClassVar[bool] = False  # A call may take an argument's memory.
    compiles: ClassVar[bool] = False  # Its compiled code may round otherwise than the same code run eagerly.
    waits_by_result: ClassVar[bool] = False  # It cannot wait for a whole device.
    # For matrix products on a GPU, by precision: the body of a function that calls `product` in it.
    product_modes: ClassVar[Mapping[str, str]] = {}
    helper_modules: ClassVar[tuple[str, ...]] = ()  # What those bodies and `fp64_decorator` refer to.
    tf32_switch: ClassVar[str | None] = None  # How the user turns TF32 off.

    def __init__(self) -> None:
        """Import the array library as `xp`."""
        self.xp: Any = import_module(self.module)

    @classmethod
    def is_array_class(cls, kind: type) -> bool:
        """Return whether a class is this library's dense array. The library is not imported."""
        return issubclass(kind, getattr(sys.modules.get(cls.module), cls.array_class, ()))

    @classmethod
    def can_trace(cls, kind: type) -> bool:
        """Return whether a class is one of this library's array or scalar types, which `tune` can trace."""
        scalar_class = getattr(sys.modules.get(cls.module), "generic", ())
        return cls.is_array_class(kind) or issubclass(kind, scalar_class)

    def place(self, x: Any) -> str:
        """Return the id of the device that the array is on."""
        return HOST

    def signature(self, x: Any) -> tuple[Any, ...]:
        """Return a hashable key of the array's class, dtype, shape and layout, to look up a cached call."""
        return type(x), x.dtype, x.shape, x.ndim == 4 and self.is_dense(x, channels_last=True)

    def type_name(self, x: Any) -> str:
        """Return the name of the array's dtype, such as "float32"."""
        return str(x.dtype)

    def needs_gradient(self, x: Any) -> bool:
        """Return whether autograd is recording operations on the array."""
        return False

    def cast(self, x: Any, precision: str) -> Any:
        """Return a real array in the precision. It copies only if the dtype changes."""
        return x.astype(ARRAY_TYPES[precision], copy=False)

    def as_pairs(self, x: Any, precision: str) -> Any:
        """Return a complex array as real and imaginary parts in a last axis of two."""
        dense = self.xp.ascontiguousarray(x, COMPLEX_TYPES[precision])  # NumPy 1's FFT widens its result.
        return dense.view(ARRAY_TYPES[precision]).reshape(*x.shape, 2)

    def as_complex(self, x: Any, precision: str) -> Any:
        """Return an array with a last axis of two as a complex one."""
        return self.aligned_pairs(x, precision).view(COMPLEX_TYPES[precision]).reshape(x.shape[:-1])

    def aligned_pairs(self, x: Any, precision: str) -> Any:
        """Return an array of (real, imaginary) pairs, contiguous and aligned to the size of one pair.

        It copies only if it must. A GPU faults on a misaligned complex value.
        """
        x = self.dense(x)
        return self.copy(x) if self.address(x) % (PRECISIONS[precision].bits // 4) else x

    def convert(self, x: Any, old: ArrayType, new: ArrayType, factor: Any = None) -> Any:
        """Cast an array from dtype `old` to `new`, multiplying it by `factor` if one is given.

        Values are clipped to the range of a quantised dtype. It copies only if the values change.
        """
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
        """Return an N×C×H×W array whose channels lie next to each other in memory."""
        return self.dense(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)

    def lend(self, x: Any) -> Any:
        """Return the array in a form that another library can import: on the host, a NumPy array."""
        return x

    def adopt(self, lent: Any, place: str, same_stream: bool) -> Any:
        """Convert another library's array, exported by its `lend`, to this library's on the device `place`.

        It copies only between the host and a GPU. Unless both use one CUDA stream (`same_stream`), DLPack
        synchronises them.
        """
        return lent

    def to_host(self, x: Any) -> Any:
        """Return the array as a NumPy array of the same dtype."""
        return x

    def is_floating(self, x: Any) -> bool:
        """Return whether the array holds real or complex floating-point values."""
        return x.dtype.kind not in "biuOSUmM" and x.dtype.names is None

    def is_capturing(self, x: Any) -> bool:
        """Return whether work on the array goes into a CUDA graph, so that no value can be read."""
        return False

    def is_idle(self, x: Any) -> bool:
        """Return whether the array's values can be read without waiting for earlier work."""
        return True

    def real_values(self, x: Any) -> Any:
        """Return the array as real numbers, with complex values split into real and imaginary parts."""
        x = self.xp.asarray(x)
        if x.dtype.kind != "c":
            return x
        return self.xp.ascontiguousarray(x).view(x.real.dtype)

    def widened(self, x: Any) -> Any:
        """Cast a real array to FP32, or return it unchanged if it is FP64."""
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
        """Return the L2 norms of `x - reference` and of `reference`. Either may overflow to infinity."""
        import numpy as np

        with np.errstate(all="ignore"):
            # NumPy's own norm would wake the threads of its BLAS, which then spin and slow other libraries.
            error, size = ((each * each).sum() for each in (x - reference, reference))
        return math.sqrt(error), math.sqrt(size)

    # The next methods serve libraries that take addresses.

    def dense(self, x: Any) -> Any:
        """Return the array as a C-contiguous one. It copies only if it must."""
        return self.xp.ascontiguousarray(x)

    def copy(self, x: Any) -> Any:
        """Return a copy of the array with the same memory order."""
        return x.copy(order="K")

    def is_dense(self, x: Any, channels_last: bool) -> bool:
        """Return whether the array is contiguous, in C order or with its channels last."""
        if channels_last:
            return bool(x.ndim == 4 and x.transpose(0, 2, 3, 1).flags.c_contiguous)
        return bool(x.flags.c_contiguous)

    def address(self, x: Any) -> int:
        """Return the address of the array's first value."""
        return int(x.ctypes.data)

    def maker(
        self, place: str, shape: Shape, type_name: str, *, channels_last: bool = False
    ) -> Callable[[], Any]:
        """Return a function that allocates uninitialised arrays of this shape, dtype and layout.

        `place` is the id of the device, such as "cpu".
        """
        dtype = self.xp.dtype(type_name)
        if not channels_last:
            return partial(self.xp.empty, shape, dtype)
        stored = shape[0], *shape[2:], shape[1]
        return lambda: self.xp.empty(stored, dtype).transpose(0, 3, 1, 2)

    def stream(self, ordinal: int) -> int:
        """Return the handle of the library's current CUDA stream on that GPU."""
        return 0

    # The rest serves `tune`, which traces the user's own code and writes casts into its source.

    def dtype(self, type_name: str) -> Any:
        """Return the library's object for a dtype such as "float32"."""
        return getattr(self.xp, type_name)

    def dtype_of(self, x: Any) -> Any:
        """Return the dtype of all the array's values, or None for a table whose columns differ."""
        return x.dtype

    def columns(self, x: Any) -> list[tuple[Any, Any]] | None:
        """Return a table's columns, each with its label. Return None for anything but a table."""
        return None

    def is_dtype(self, value: object) -> bool:
        """Return whether a value can be passed as a `dtype` argument for floating-point arrays."""
        if isinstance(value, type):
            return issubclass(value, (getattr(self.xp, "inexact", float), float, complex))
        return isinstance(value, getattr(self.xp, "dtype", ()))

    def astype(self, x: Any, type_name: str) -> Any:
        """Cast an array to the named dtype, exactly as the code that `cast_source` generates would."""
        return x.astype(self.dtype(type_name))

    def cast_source(self, alias: str, type_name: str, *, may_match: bool) -> str:
        """Return the source code of a cast, such as ".astype(np.float32)". `alias` is the import name.

        With `may_match`, the array may have that dtype already, so the code avoids a copy.
        """
        return f".astype({alias}.{type_name}, copy=False)" if may_match else f".astype({alias}.{type_name})"

    def copy_where_source(self, alias: str, target: str, values: str, condition: str) -> str:
        """Return source code that copies `values` into `target` wherever `condition` holds.

        The arguments are source text too, and `alias` is the library's import name.
        """
        return f"{alias}.copyto({target}, {values}, where={condition})"

    def uses_tf32(self, verb: str) -> bool:
        """Return whether the library's function `verb`, such as "matmul", now runs FP32 in TF32 on a GPU."""
        return False

    def load_source(self, x: Any, expression: str) -> str | None:
        """Return source code that rebuilds `x` from `expression`, or None if `x` cannot be rebuilt so.

        `expression` is source code that evaluates to the values of `x` as a NumPy array.
        """
        if self.is_container:
            return None
        if type(x) is not getattr(self.xp, self.array_class):  # A subclass may hold more than its values.
            return None if self.is_array_class(type(x)) else f"{expression}[()]"
        return expression if self.module == ArrayAdapter.module else f"{self.module}.asarray({expression})"

    def size(self, x: Any) -> int:
        """Return the number of values that the array stores."""
        return int(x.size)

    def base(self, x: Any) -> object:
        """Return the object whose memory the array `x` is a view of, or None if `x` owns its memory."""
        return getattr(x, "base", None)

    def stored_values(self, x: Any) -> Any:
        """Return the dense array that holds the values: `x` itself, unless it is a sparse matrix or table."""
        return x

    def to_numpy(self, x: Any) -> Any:
        """Return the values as a NumPy array, widened if NumPy lacks their dtype."""
        return self.to_host(x)

    def from_numpy(self, x: Any) -> Any:
        """Return a NumPy array as one of this library's."""
        return self.xp.asarray(x)

    def is_read_only(self, x: Any) -> bool:
        """Return whether the array's values can never change."""
        flags = getattr(x, "flags", None) if not self.is_container else None
        if getattr(flags, "writeable", True):
            return False
        return not hasattr(base := self.base(x), "flags") or self.is_read_only(base)

    def is_consumed(self, x: Any) -> bool:
        """Return whether the array's buffer is gone, as after JAX donates it to a compiled function."""
        return False

    def overwrite(self, x: Any, values: Any) -> None:
        """Write another array's values into `x`."""
        if getattr(x.flags, "writeable", True):
            x[...] = values

    def overlaps(self, x: Any, other: Any) -> bool:
        """Return whether a dense array may share memory with another array."""
        if self.is_container or not self.is_array_class(type(other)):
            return False
        return bool(self.xp.may_share_memory(x, other))

    def wait_for(self, x: Any) -> None:
        """Wait until the array is computed, if the library has no way to wait for a whole device."""
        return

    def settings(self) -> dict[str, Any]:
        """Return the library's global options that affect results, such as TF32, to pass to a subprocess."""
        return {}

    @classmethod
    def adopt_settings(cls, settings: dict[str, Any]) -> None:
        """Apply the parent process's global options for this library in a worker. NumPy has none."""
        return

    def uncompiled(self, function: Any) -> tuple[Any, str] | None:
        """Unwrap a `jit`-compiled function: return the plain function and the decorator's source, or None."""
        return None

    def eager(self) -> AbstractContextManager[Any]:
        """Return a context in which nothing is compiled, so that each operation's values can be seen."""
        return nullcontext()

    def fp64_decorator(self) -> str | None:
        """Return the source of a decorator that enables FP64, or None if the library needs none."""
        return None

    def with_fp64(self) -> AbstractContextManager[Any]:
        """Return a context manager that enables FP64, for a library in which it may be switched off."""
        return nullcontext()

    def use_device(self, place: str) -> Callable[[], None]:
        """Make an accelerator the current device, and return the function that waits for its work."""
        return lambda: None

    def to_device(self, x: Any, place: str) -> Any:
        """Return the array on the device, if the library needs arrays to be moved there."""
        return x


def adapter_of(x: object) -> ArrayAdapter | None:
    """Return the adapter for an array's library, or None for anything that is not an array."""
    kind: type = type(x)
    return _adapter_for(kind)


@lru_cache(maxsize=256)
def _adapter_for(kind: type) -> ArrayAdapter | None:
    """Return the adapter for a class of dense arrays, or None."""
    return next((adapter() for adapter in _adapter_classes() if adapter.is_array_class(kind)), None)


def _adapter_classes() -> list[type[ArrayAdapter]]:
    """Return NumPy's adapter class and every subclass of it, in the order of their definition."""
    return [ArrayAdapter, *ArrayAdapter.__subclasses__()]


def imported_adapters() -> list[ArrayAdapter]:
    """Return the adapters of the libraries that this process has imported, NumPy's first."""
    makers: list[Callable[[], ArrayAdapter]] = [a for a in _adapter_classes() if sys.modules.get(a.module)]
    return [_instance(maker) for maker in makers]


@cache
def _instance(maker: Callable[[], ArrayAdapter]) -> ArrayAdapter:
    """Return the shared instance of an adapter class."""
    return maker()


@cache
def adapter_named(module: str) -> ArrayAdapter:
    """Return the adapter of the library with that module name."""
    return next(adapter for adapter in _adapter_classes() if adapter.module == module)()


def adopt_settings(settings: Mapping[str, dict[str, Any]]) -> None:
    """Apply the parent process's global options, such as TF32, to each array library in a worker.

    `settings` maps a library's module name to its options.
    """
    for adapter in _adapter_classes():
        if adapter.module in settings:
            adapter.adopt_settings(settings[adapter.module])


def main_adapter(modules: Collection[str]) -> ArrayAdapter:
    """Return the adapter of the main array library among the named modules.

    It is the last registered one other than NumPy, or NumPy's if there is no other.
    """
    used = [adapter.module for adapter in _adapter_classes() if adapter.module in modules]
    others = [module for module in used if module != ArrayAdapter.module]
    return adapter_named(others[-1] if others else ArrayAdapter.module)
