"""Cheap statistics of a step's values: their range, and their error on a fixed sample of them."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precadvisor.arrays.values import adapter_for, size_of, to_numpy

_SKETCH_VALUES = 4096
MASKS_FROM = 1e30  # Larger values are taken for an attention mask, which is near its type's limit on purpose.

Sketch = NDArray[Any]


class ValueRange(NamedTuple):
    """The magnitudes of a step's values, ignoring zeros and infinities."""

    largest: float = 0
    typical: float = 0  # The median.
    smallest: float = 0  # The first percentile.
    offset: float = 0  # The mean, if it is far larger than the differences between the values.


def sketch(array: object) -> Sketch:
    """Return a random sample of up to 4,096 of an array's values, flattened, in FP64 or complex128.

    Arrays of the same shape are sampled at the same positions, so their samples can be compared.
    """
    values = adapter_for(array).stored_values(array)
    if (count := size_of(values)) > _SKETCH_VALUES:
        places = np.random.default_rng(0).integers(0, count, _SKETCH_VALUES)
        values = values[tuple(np.unravel_index(places, tuple(values.shape)))]
    flat = to_numpy(values).reshape(-1)
    return flat.astype(np.result_type(flat.dtype, np.float64))


def largest_magnitude(array: object, limit: float = math.inf) -> float:
    """Return the largest magnitude in an array that is below the limit, or 0."""
    if isinstance(array, np.generic):
        return size if (size := abs(array.item())) < limit else 0
    if not size_of(magnitudes := abs(adapter_for(array).stored_values(array))):
        return 0
    if not (largest := float(magnitudes.max())) < limit:
        magnitudes = to_numpy(magnitudes).astype(np.float64)
        return float(magnitudes.max(where=magnitudes < limit, initial=0))
    return largest


def range_of(array: object, *, masks: bool = False) -> ValueRange:
    """Return the largest, median and first-percentile magnitudes of an array's finite, nonzero values.

    With `masks`, magnitudes from 1e30 up are taken for an attention mask and ignored.
    """
    limit, some = MASKS_FROM if masks else math.inf, sketch(array)
    some = some[np.abs(some) < limit]
    largest = largest_magnitude(array, limit)
    if not (magnitudes := np.sort(np.abs(some[some != 0]))).size:
        return ValueRange(largest, largest, largest)
    scaled = some.real / magnitudes[-1]
    offset = scaled.mean() * magnitudes[-1] if abs(scaled.mean()) > 10 * scaled.std() > 0 else 0
    typical, smallest = (float(magnitudes[magnitudes.size // part]) for part in (2, 100))
    return ValueRange(largest, typical, smallest, float(offset))


def merge_ranges(first: ValueRange, second: ValueRange) -> ValueRange:
    """Return the value range that covers both. Its median and offset are those of the first."""
    if not first.largest:
        return second
    smallest = min(first.smallest, second.smallest or math.inf)
    return first._replace(largest=max(first.largest, second.largest), smallest=smallest)


def sketch_error(reference: Sketch, values: Sketch) -> float:
    """Return the relative L2 error between values sampled from two arrays. It is only used for ranking."""
    if reference.shape != values.shape:
        return 0
    known = np.abs(reference) < MASKS_FROM
    reference, values = reference[known], values[known]
    if not np.isfinite(values).all():
        return math.inf
    scale = np.abs(reference).max(initial=0)
    if not scale:
        return 0
    return float(np.linalg.norm((values - reference) / scale) / np.linalg.norm(reference / scale))
