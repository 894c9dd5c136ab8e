"""Describes and converts any library's arrays through their adapters, also inside containers."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precadvisor.arrays.adapter import ArrayAdapter, adapter_named, imported_adapters
from precadvisor.core.precisions import COMPLEX_TYPES, HALVES, PRECISIONS

_FLOATS = {PRECISIONS[name].type_name: name for name in ("fp64", "fp32", *HALVES)}
_COMPLEX = {type_name: name for name, type_name in COMPLEX_TYPES.items()}


class ArraySpec(NamedTuple):
    """The library and the element type of an array, or of a scalar such as `np.float32(1)`."""

    library: str  # The `module` of its adapter.
    precision: str | None  # None for integers and booleans.
    is_complex: bool = False
    scalar: bool = False
    promotes: bool = False  # Whether it holds integers so wide that arithmetic with them runs in FP64.

    @property
    def adapter(self) -> ArrayAdapter:
        """The adapter of its library."""
        return adapter_named(self.library)

    @property
    def type_name(self) -> str:
        """The name of its floating-point dtype, such as "complex64"."""
        assert self.precision
        return COMPLEX_TYPES[self.precision] if self.is_complex else PRECISIONS[self.precision].type_name

    @property
    def dtype(self) -> Any:
        """The array library's own dtype object for this element type, such as `torch.float32`."""
        return self.adapter.dtype(self.type_name)

    def at(self, precision: str) -> "ArraySpec":
        """Return this description of an array's library and dtype as it is after a cast to the precision."""
        return self._replace(precision=precision, promotes=False)


_adapters: dict[type, ArrayAdapter | None] = {}
_specs: dict[tuple[type, object], ArraySpec | None] = {}


def _adapter_of(kind: type) -> ArrayAdapter | None:
    """Return the adapter for a class of arrays or scalars, or None. It is cached, as every operand asks."""
    if kind not in _adapters:
        _adapters[kind] = next((each for each in imported_adapters() if each.can_trace(kind)), None)
    return _adapters[kind]


def precision_named(type_name: str) -> str | None:
    """Return the precision of a real or complex dtype such as "float32", or None for any other."""
    return _FLOATS.get(type_name) or _COMPLEX.get(type_name)


def _make_spec(adapter: ArrayAdapter, value: Any, dtype: Any) -> ArraySpec | None:
    """Describe an array's library, precision and kind, or return None if its dtype is not numeric."""
    if dtype is None:
        return None
    name = getattr(dtype, "name", None) or adapter.type_name(value)  # The name has no byte order.
    precision = precision_named(name)
    if not (precision or name.startswith(("int", "uint", "bool"))):
        return None
    promotes = adapter.promotes_like_numpy and name.endswith(("int32", "int64"))
    return ArraySpec(adapter.module, precision, name in _COMPLEX, isinstance(value, np.generic), promotes)


def spec_of(value: object) -> ArraySpec | None:
    """Describe an array or array scalar by its library, precision and kind. Anything else gives None."""
    if (adapter := _adapter_of(type(value))) is None:
        return None
    if (key := (type(value), adapter.dtype_of(value))) not in _specs:
        _specs[key] = _make_spec(adapter, value, key[1])
    return _specs[key]


def is_array(value: object) -> bool:
    """Return whether a value is an array, an array scalar or a table, of any dtype."""
    return _adapter_of(type(value)) is not None


def adapter_for(array: object) -> ArrayAdapter:
    """Return the adapter for an array's library. Anything else, such as a Python number, gets NumPy's."""
    return _adapter_of(type(array)) or adapter_named(ArrayAdapter.module)


def cast(array: Any, spec: ArraySpec) -> Any:
    """Return the array in the spec's dtype."""
    return adapter_for(array).astype(array, spec.type_name)


def rounded(array: Any, spec: ArraySpec) -> Any:
    """Round an array to the precision of `spec`, such as FP16 or TF32, and return the result as FP32."""
    if spec.precision == "tf32":
        # Veltkamp's splitting, which keeps 11 bits.
        array = cast(array, spec.at("fp32"))
        scaled = array * (2.0**13 + 1)
        return scaled - (scaled - array)
    if spec.precision == "bf16" and "bf16" not in spec.adapter.tuned_precisions:
        import ml_dtypes  # It adds the type to libraries that use NumPy's dtypes.

        return cast(array.astype(ml_dtypes.bfloat16), spec.at("fp32"))
    return cast(cast(array, spec), spec.at("fp32"))


def size_of(array: object) -> int:
    """Return the number of values that an array stores."""
    return adapter_for(array).size(array)


def owner_of(array: object) -> Any:
    """Return the array whose memory a view shares, or the array itself."""
    base = adapter_for(array).base(array)
    return base if hasattr(base, "dtype") else array


def to_numpy(value: object) -> NDArray[Any]:
    """Return an array or a number as a NumPy array, which may share its memory."""
    return np.asarray(adapter_for(value).to_numpy(value))


def leaves(value: Any) -> Iterator[Any]:
    """Yield the arrays and numbers in a value, looking inside containers and dataclasses."""
    if is_array(value) and (columns := adapter_for(value).columns(value)) is not None:
        yield from leaves([column for _, column in columns])
    elif spec_of(value) or isinstance(value, int | float | complex):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    elif isinstance(value, type):
        return
    elif dataclasses.is_dataclass(value):
        yield from leaves([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif hasattr(value, "to_numpy") and spec_of(values := value.to_numpy()):  # A column with missing values.
        yield values


def map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return the value with `change` applied to each array, also inside plain tuples, lists and dicts."""
    if type(value) is dict:
        return {key: map_arrays(item, change) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_arrays(item, change) for item in value)
    return change(value) if spec_of(value) else value
