"""Passes arrays of ml_dtypes' complex32, which NumPy and CuPy only store, to an FFT as pairs of float16."""

from collections.abc import Callable, Sequence
from typing import Any

from precadvisor.arrays.adapter import adapter_of
from precadvisor.binding.calls import Call


def is_ml_complex32(x: object) -> bool:
    """Return whether `x` is a complex32 array of a library that has no such type of its own."""
    adapter = adapter_of(x)
    return bool(adapter and adapter.type_name(x) == "complex32" and "fp16" not in adapter.complex_precisions)


def on_complex32(bind: Callable[[Sequence[Any]], Call], example: Any) -> Call:
    """Return a function for complex32 arrays like `example`, which views them as pairs of float16.

    `bind` builds the function that takes those pairs.
    """
    adapter, shape, dtype = adapter_of(example), example.shape, example.dtype
    assert adapter is not None

    def pairs(x: Any) -> Any:
        return adapter.dense(x).view("float16").reshape(*shape, 2)

    on_pairs = bind([pairs(example)])

    def call(x: Any) -> Any:
        y = on_pairs(pairs(x))
        return adapter.dense(y).view(dtype)[..., 0] if y.ndim > len(shape) else y  # The result may be real.

    return call
