"""WebGPU's microkernels. Each one's result is checked before it is timed."""

import math
import random
import struct
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from precadvisor.backends.probing import Burst, WrongResult
from precadvisor.core.packing import pack, unpack
from precadvisor.core.resources import PROBES, read_toml
from precadvisor.core.templates import render_template

_FOLDER = PROBES / "webgpu"
# memory.wgsl relies on these two.
_THREADS, _ROW_GROUPS = 256, 1024
ROW_BYTES = 16 * _THREADS * _ROW_GROUPS
# A pass is 512 instructions, beside which the loop and wgpu's guard on it cost 2%.
_ROUNDS, _PASSES = 64, 8
_CHECKED_WORDS = 1024


class Kernel(NamedTuple):
    """One entry of probes/webgpu/kernels.toml, whose head explains the fields."""

    name: str
    precision: str
    type: str
    chains: int
    operands: str
    needs: str | None = None

    @property
    def operations_per_group(self) -> int:
        """The operations that one workgroup does in a run. A multiply-add counts as two."""
        return 2 * 4 * self.chains * _ROUNDS * _PASSES * _THREADS

    def wgsl(self) -> str:
        """Render the kernel's WGSL source."""
        values = {"type": self.type, "chains": self.chains, "operands": self.operands}
        return render_template(_FOLDER / "vector.wgsl.tmpl", threads=_THREADS, rounds=_ROUNDS, **values)


def all_kernels() -> list[Kernel]:
    """Return every WebGPU microkernel in the manifest."""
    return [Kernel(**row) for row in read_toml(_FOLDER / "kernels.toml")["kernel"]]


class Program(NamedTuple):
    """A compute pipeline and its bind group."""

    pipeline: Any
    buffers: Any


class Session:
    """An open WebGPU device, with the microkernels that it can run."""

    def __init__(self, adapter: Any) -> None:
        """Open the adapter with the features that its kernels need, and compile the memory shader."""
        self.kernels = [kernel for kernel in all_kernels() if kernel.needs in (None, *adapter.features)]
        needs = {kernel.needs for kernel in self.kernels if kernel.needs}
        self._device = adapter.request_device_sync(required_features=needs)
        limits = self._device.limits
        self.largest_buffer: int = min(limits["max-buffer-size"], limits["max-storage-buffer-binding-size"])
        self._memory = self._device.create_shader_module(code=(_FOLDER / "memory.wgsl").read_text("utf-8"))
        self._counter = self._buffer(16)
        self._count = self._program(self._memory, "count", self._counter)

    def arithmetic(self, kernel: Kernel) -> Burst:
        """Verify a multiply-add kernel's output, and return a function that times n workgroups of it.

        Raise `WrongResult` if the output is wrong.
        """
        values = 4 * _THREADS * (kernel.chains + 1)
        settings, operands = self._buffer(16, "UNIFORM"), self._buffer(4 * values)
        results = self._buffer(4 * _THREADS * _ROW_GROUPS)
        module = self._device.create_shader_module(code=kernel.wgsl())
        program = self._program(module, "main", settings, operands, results)

        def load(factor: float, numbers: Sequence[float]) -> None:
            """Write the kernel's multiplier and operands to the GPU."""
            self._device.queue.write_buffer(settings, 0, struct.pack("<fI", factor, _PASSES))
            self._device.queue.write_buffer(operands, 0, pack(numbers, "fp32"))

        # With ones, each multiply-add adds one to its sum. FP16 counts exactly up to 2048.
        load(1, [1] * (4 * _THREADS) + [0] * (values - 4 * _THREADS))
        self._timed(program, (2, 1))
        expected = kernel.operations_per_group // 2 // _THREADS
        for counted in set(unpack(self._read(results, 0, 4 * 2 * _THREADS), "fp32")) - {expected}:
            raise WrongResult(f"its kernel added {expected} ones up to {counted:.10g}")
        generator = random.Random(0)
        load(-0.4, [generator.choice((-1, 1)) * generator.uniform(0.125, 0.5) for _ in range(values)])

        def burst(groups: int) -> float:
            rows = math.ceil(groups / _ROW_GROUPS)
            columns = math.ceil(groups / rows)
            return self._working_seconds(program, (columns, rows)) * groups / (columns * rows)

        return burst

    def copying(self, size: int) -> Burst:
        """Verify the copy kernel, and return a function that times n copies of `size` bytes on the GPU.

        `size` is a multiple of `ROW_BYTES`.
        """
        source, target, grid = self._buffer(size), self._buffer(size), (_ROW_GROUPS, size // ROW_BYTES)
        self._timed(self._program(self._memory, "fill", source), grid)
        copy = self._program(self._memory, "copy", target, source)
        self._timed(copy, grid)
        for first in (0, size // 8, size // 4 - _CHECKED_WORDS):
            spread = ((word + 1) * 2654435761 % 2**32 for word in range(first, first + _CHECKED_WORDS))
            expected = struct.pack(f"<{_CHECKED_WORDS}I", *(word ^ word >> 15 for word in spread))
            if self._read(target, 4 * first, len(expected)) != expected:
                raise WrongResult("the copy differs from its source")
        return lambda repeats: self._working_seconds(copy, grid, repeats)

    def launching(self, repeats: int) -> float:
        """Return the seconds that a number of launches of the smallest kernel take from Python."""
        self._device.queue.write_buffer(self._counter, 0, bytes(4))
        start = time.perf_counter()
        self._timed(self._count, (1, 1), repeats)
        seconds = time.perf_counter() - start
        if (counted := unpack(self._read(self._counter, 0, 4), "int32")[0]) != repeats:
            raise WrongResult(f"{counted} of {repeats} launches ran")
        return max(seconds - self.wait_seconds, seconds / 2)

    @cached_property
    def wait_seconds(self) -> float:
        """The fixed cost of submitting work and waiting for its end."""
        return min(self._timed(self._count, (1, 1)) for _ in range(9))

    def _working_seconds(self, program: Program, grid: tuple[int, int], repeats: int = 1) -> float:
        """Return the seconds that `repeats` dispatches of a shader take, less the fixed cost of a submission.

        It takes the faster of two runs, so that a delayed run is not mistaken for a long one.
        """
        seconds = min(self._timed(program, grid, repeats) for _ in range(2))
        return max(seconds - self.wait_seconds, seconds / 2)

    def _timed(self, program: Program, grid: tuple[int, int], repeats: int = 1) -> float:
        """Dispatch a shader `repeats` times on a workgroup grid, wait, and return the wall-clock seconds."""
        encoder = self._device.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(program.pipeline)
        work.set_bind_group(0, program.buffers)
        for _ in range(repeats):
            work.dispatch_workgroups(*grid)
        work.end()
        commands, start = encoder.finish(), time.perf_counter()
        self._device.queue.submit([commands])
        self._read(self._counter, 0, 4)  # Reading waits for all earlier work.
        return time.perf_counter() - start

    def _read(self, buffer: Any, start: int, size: int) -> bytes:
        """Copy bytes from a GPU buffer, after all earlier work."""
        return bytes(self._device.queue.read_buffer(buffer, start, size))

    def _buffer(self, size: int, usage: str = "STORAGE") -> Any:
        """Allocate a GPU buffer."""
        return self._device.create_buffer(size=size, usage=f"{usage}|COPY_SRC|COPY_DST")

    def _program(self, module: Any, entry_point: str, *buffers: Any) -> Program:
        """Build a pipeline for an entry point, bound to the buffers in order."""
        pipeline = self._device.create_compute_pipeline(
            layout="auto", compute={"module": module, "entry_point": entry_point}
        )
        entries = [{"binding": i, "resource": {"buffer": buffer}} for i, buffer in enumerate(buffers)]
        layout = pipeline.get_bind_group_layout(0)
        return Program(pipeline, self._device.create_bind_group(layout=layout, entries=entries))
