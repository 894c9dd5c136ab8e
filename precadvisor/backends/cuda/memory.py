"""Trial arrays on a GPU. They are made and compared there, with the kernels of probes/gpu/arrays.ptx."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import c_double, c_float, c_uint, c_uint64
from typing import TYPE_CHECKING, Any

from precadvisor.backends.arrays import Array, Shape, from_numpy
from precadvisor.backends.cuda.driver import Allocation, KernelArgument, Launch, open_driver
from precadvisor.backends.memory import Differences, Memory, Scaling
from precadvisor.core.devices import Gpu
from precadvisor.core.precisions import HALVES, range_of, widest
from precadvisor.core.resources import PROBES

if TYPE_CHECKING:
    from numpy.typing import NDArray

_TYPE_CODES = ("fp64", "fp32", "fp16", "bf16", "int8", "fp8", "int32")
_THREADS = 256
_MOST_BLOCKS = 2048
_MOST_CASTING_BLOCKS = 32768
_LARGEST_OFFSET = 24  # After the three factors, find_largest has a word for each operand.
_MOST_COMPARING_BLOCKS = 64  # Each of their threads' sums is added up in Python.


def type_code(precision: str) -> c_uint:
    """Return the number that stands for the precision in arrays.ptx."""
    return c_uint(_TYPE_CODES.index(precision))


def _typed(array: Array) -> tuple[c_uint64, c_uint]:
    """Return an array's address and type code, as kernel arguments."""
    return c_uint64(array.address), type_code(array.precision)


def available_bytes(gpu: Gpu) -> int:
    """Return the GPU's free memory.

    On an integrated GPU the driver counts the page cache as used, although Linux gives it up on demand.
    """
    free: int = open_driver().call("cuMemGetInfo")[0]
    if gpu.integrated:
        import psutil

        with suppress(OSError):  # No /proc.
            return max(free, psutil.virtual_memory().available)
    return free


class GpuMemory(Memory):
    """The `Memory` of an NVIDIA GPU."""

    device: Gpu

    def __init__(self, device: Gpu) -> None:
        self.device = device
        self._driver = open_driver()
        self.attach()
        self._module = self._driver.load_module((PROBES / "gpu" / "arrays.ptx").read_text(encoding="utf-8"))

    def attach(self) -> None:
        self._driver.activate(self.device.ordinal)

    def free_bytes(self) -> int:
        # An integrated GPU shares the system's memory.
        return int(available_bytes(self.device) * (0.5 if self.device.integrated else 0.9))

    def used_bytes(self) -> int:
        return -available_bytes(self.device)

    def synchronize(self) -> None:
        self._driver.synchronize()

    def empty(self, shape: Shape, precision: str) -> Array:
        # All ones is NaN in every floating type, so an output that nothing wrote cannot pass.
        return self._filled(shape, precision, 0xFF)

    def zeros(self, shape: Shape, precision: str) -> Array:
        return self._filled(shape, precision, 0)

    def _filled(self, shape: Shape, precision: str, byte: int) -> Array:
        """Allocate an array, and set each of its bytes to `byte`."""
        unplaced = Array(shape, precision, 0, None)
        allocation = Allocation(self._driver, unplaced.nbytes)
        self._driver.call("cuMemsetD8", allocation.address, byte, allocation.size)
        return unplaced._replace(address=allocation.address, owner=allocation)

    def normal(self, shape: Shape, seed: int) -> Array:
        array = self.empty(shape, "fp32")
        self._launch("fill_normal", array.size, c_uint64(array.address), c_uint64(array.size), c_uint64(seed))
        return array

    def upload(self, values: NDArray[Any]) -> Array:
        source = from_numpy(values)
        target = self.empty(source.shape, source.precision)
        self.write(target, source.address)
        return target

    def write(self, target: Array, host_address: int) -> None:
        self._driver.call("cuMemcpyHtoD", target.address, host_address, target.nbytes)

    def read(self, source: Array, host_address: int) -> None:
        self._driver.call("cuMemcpyDtoH", host_address, source.address, source.nbytes)

    def cast(self, source: Array, precision: str, scale: float) -> Array:
        target = self.empty(source.shape, precision)
        self._cast_each(source.size, source.precision, precision, scale)(0, target.address, source.address)
        self.synchronize()
        return target

    def caster(self, count: int, old: str, new: str, scale: float) -> Launch:
        """Prepare a cast kernel, which takes four values at a time where the types and count allow."""
        if count % 4 or not {old, new} <= {"fp32", *HALVES}:
            return self._cast_each(count, old, new, scale)
        arguments = (
            c_uint64(),
            c_uint64(),
            c_uint64(),
            type_code(new),
            type_code(old),
            c_uint64(count // 4),
            c_float(scale),
        )
        return self.launcher("cast_fours", count // 4, *arguments, most_blocks=_MOST_CASTING_BLOCKS)

    def _cast_each(self, count: int, old: str, new: str, scale: float) -> Launch:
        """Prepare the general cast kernel, which converts one value at a time."""
        numbers = type_code(new), type_code(old), c_uint64(count), c_double(scale)
        return self.launcher("cast", count, c_uint64(), c_uint64(), c_uint64(), *numbers)

    def scaler(self, counts: Sequence[int], precision: str, scaling: Scaling) -> Callable[..., None]:
        """Prepare the kernels that find each operand's largest value, and the scale factors."""
        searches = [
            self.launcher(
                "find_largest",
                math.ceil(count / 4),
                *(c_uint64(), c_uint64(), type_code(precision), c_uint64(count), c_uint(scaling.exact)),
            )
            for count in counts
        ]
        least, most = range_of(widest(["fp32", precision]))
        switches = map(c_uint, (scaling.exact, scaling.shared, len(counts) > 1 and not scaling.shared))
        numbers = map(c_double, (scaling.target, least, most / 4))
        finish = self.launcher("find_factors", 1, c_uint64(), *switches, *numbers)

        def call(stream: int, factors: int, *sources: int) -> None:
            for index, (search, source) in enumerate(zip(searches, sources, strict=True)):
                search(stream, factors + _LARGEST_OFFSET + 4 * index, source)
            finish(stream, factors)

        return call

    def compare(self, output: Array, reference: Array, scale: float, period: int) -> Differences:
        count = min(output.size, reference.size)
        threads = min(math.ceil(count / _THREADS), _MOST_COMPARING_BLOCKS) * _THREADS
        rows = Allocation(self._driver, len(Differences._fields) * threads * 8)
        numbers = c_uint64(count), c_double(scale), c_uint64(period), c_uint64(rows.address)
        self._launch("compare", threads, *_typed(output), *_typed(reference), *numbers)
        values = memoryview(rows.read()).cast("d")
        *sums, largest = (values[start : start + threads] for start in range(0, len(values), threads))
        return Differences._make([*map(sum, sums), max(largest)])

    def copier(self, inputs: Sequence[Array], output: Array) -> Callable[[], None]:
        """Return a callable that copies the inputs from the host and the output back."""
        buffers = [ctypes.create_string_buffer(array.nbytes) for array in (*inputs, output)]
        for array, buffer in zip(inputs, buffers, strict=False):
            self.read(array, ctypes.addressof(buffer))

        def copy() -> None:
            for array, buffer in zip(inputs, buffers, strict=False):
                self.write(array, ctypes.addressof(buffer))
            self.read(output, ctypes.addressof(buffers[-1]))

        return copy

    def launcher(
        self, name: str, threads: int, *arguments: KernelArgument, most_blocks: int = _MOST_BLOCKS
    ) -> Launch:
        """Prepare a launch of a kernel in arrays.ptx, with up to `threads` threads."""
        blocks = min(math.ceil(threads / _THREADS), most_blocks)
        return Launch(self._driver, self._driver.kernel(self._module, name), [blocks], [_THREADS], *arguments)

    def _launch(self, name: str, threads: int, *arguments: KernelArgument) -> None:
        """Run a kernel in arrays.ptx, and wait for it."""
        self.launcher(name, threads, *arguments)()
        self.synchronize()
