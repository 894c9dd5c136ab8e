"""Trial arrays in main memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precadvisor.backends.arrays import STORAGE_TYPES, Array, Shape, from_numpy, to_numpy
from precadvisor.backends.memory import Differences, Memory
from precadvisor.core.devices import Device
from precadvisor.core.precisions import PRECISIONS, QUANTISED

_CHUNK_VALUES = 1 << 16  # Temporaries stay in the cache.
# Scaled by this, a float32's exponent and leading bits line up with those of FP8 (e4m3).
_FP8_ALIGNMENT = 2.0**-120


def _round_off(bits: NDArray[np.uint32], dropped: int) -> NDArray[Any]:
    """Shift each value right by `dropped` bits, rounding to nearest with ties to even."""
    rounded: NDArray[Any] = (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
    return rounded


def encode(values: NDArray[Any], precision: str) -> NDArray[Any]:
    """Round values to a precision, and return them in its NumPy dtype: raw unsigned bits for BF16 and FP8."""
    if precision in QUANTISED:
        values = np.clip(values, -PRECISIONS[precision].largest, PRECISIONS[precision].largest)
    if precision == "int8":
        values = np.rint(values)
    elif precision == "bf16":
        values = _round_off(values.astype(np.float32).view(np.uint32), 16)
    elif precision == "fp8":
        aligned = (np.abs(values).astype(np.float32) * np.float32(_FP8_ALIGNMENT)).view(np.uint32)
        values = _round_off(aligned, 20) + 128 * np.signbit(values)
    return values.astype(STORAGE_TYPES[precision])


def decode(stored: NDArray[Any], precision: str) -> NDArray[np.float64]:
    """Convert an array in the given precision (raw uint16 bits for BF16) to FP64. FP8 is not handled."""
    if precision == "bf16":
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float64)


def host_free_bytes(limit: int | None) -> int:
    """Return how many bytes of RAM a benchmark may use: half of the lesser of free memory and `limit`."""
    import psutil

    try:
        available = psutil.virtual_memory().available
    except OSError:  # No /proc: take half of the memory to be in use.
        available = (limit or 2**31) // 2
    # Half: libraries make temporaries, and the machine has other work.
    return min(available, limit or available) // 2


class HostMemory(Memory):
    """The `Memory` of the CPU, in NumPy arrays."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def free_bytes(self) -> int:
        """Return how many bytes of RAM a benchmark may use: half of what is free."""
        return host_free_bytes(self.device.memory_bytes)

    def used_bytes(self) -> int:
        """Return this process's resident set size."""
        import psutil

        return int(psutil.Process().memory_info().rss)

    def empty(self, shape: Shape, precision: str) -> Array:
        """Allocate an uninitialised array in host memory."""
        values = np.empty(shape, STORAGE_TYPES[precision])
        return Array(shape, precision, values.ctypes.data, values)

    def zeros(self, shape: Shape, precision: str) -> Array:
        """Allocate an array of zeros in host memory."""
        return from_numpy(np.zeros(shape, STORAGE_TYPES[precision]))

    def normal(self, shape: Shape, seed: int) -> Array:
        """Return seeded standard normal FP32 values from NumPy's default generator."""
        return from_numpy(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32))

    def upload(self, values: NDArray[Any]) -> Array:
        """Wrap a NumPy array as an `Array`, which stays in host memory."""
        return from_numpy(values)

    def cast(self, source: Array, precision: str, scale: float) -> Array:
        """Return a new array of source × scale, rounded to the precision in chunks with NumPy."""
        target = self.empty(source.shape, precision)
        old, new = to_numpy(source).reshape(-1), to_numpy(target).reshape(-1)
        with np.errstate(all="ignore"):
            for start in range(0, old.size, _CHUNK_VALUES):
                chunk = slice(start, start + _CHUNK_VALUES)
                new[chunk] = encode(decode(old[chunk], source.precision) * scale, precision)
        return target

    def compare(self, output: Array, reference: Array, scale: float, period: int) -> Differences:
        """Return the sums of squares of `output * scale - reference` and of `reference`, using NumPy.

        If `period` is not 0, the first two of every `period` values (an FFT's zero-frequency bin) are summed
        separately.
        """
        count = min(output.size, reference.size)
        got, wanted = (to_numpy(array).reshape(-1)[:count] for array in (output, reference))
        sums, largest = np.zeros(4), 0.0
        with np.errstate(all="ignore"):
            for start in range(0, count, _CHUNK_VALUES):
                chunk = slice(start, start + _CHUNK_VALUES)
                exact = decode(wanted[chunk], reference.precision)
                largest = max(largest, float(np.abs(exact).max()))
                squares = np.square([decode(got[chunk], output.precision) * scale - exact, exact])
                # Periods and chunks are even, so a bin's two values are in one chunk.
                for offset in (0, 1) if period else ():
                    bins = squares[:, -start % period + offset :: period]
                    sums[2:] += bins.sum(axis=1)
                    bins[:] = 0
                sums[:2] += squares.sum(axis=1)
        return Differences._make([*sums.tolist(), largest])
