"""The kernels of one of our transforms: their passes, and the types that each reads and writes."""

import cmath
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from precadvisor.catalog.facts.architectures import shared_memory_bytes
from precadvisor.core.devices import Device
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.setting import Setting
from precadvisor.libraries.cuda.fft_cuts import Problem
from precadvisor.libraries.cuda.fft_passes import Pass, plan_block, plan_passes
from precadvisor.workloads.fft import Fft

if TYPE_CHECKING:
    from precadvisor.backends.cuda.driver import Launch

# Types are named as in snippets/fft_points.cu.tmpl. This one has FP16's size and digits, and FP32's range.
SCALED = "Scaled16"
_PADDING_SHARE = 1 / 8  # What padding may add to a tile in shared memory, to avoid bank conflicts.
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # A CUfunction_attribute.


def point_type(precision: str, *, real: bool = False) -> str:
    """Return the name of our CUDA struct for a complex or a real value, such as "Fp16" or "RealFp16"."""
    return ("Real" if real else "") + precision.capitalize()


class Kernels(NamedTuple):
    """The kernels that run in turn for one transform. Each is called `name` and then its number, from 1."""

    name: str
    problem: Problem
    passes: Sequence[Pass]
    source: str
    stored: str  # Between passes.
    target: str

    @property
    def tile(self) -> str:
        """The name of the CUDA type in which the kernels keep points in shared memory."""
        return self.stored if self.problem.point_bytes == self.problem.stored_bytes else point_type("fp32")

    @property
    def source_points(self) -> int:
        """The number of points in one transform's input."""
        return self._half_spectrum if self.problem.real == "output" else math.prod(self.problem.complex_shape)

    @property
    def stored_points(self) -> int:
        """The number of points that one batch item has in memory between one kernel and the next."""
        return math.prod(self.problem.stored_shape)

    @property
    def target_points(self) -> int:
        """The number of points in one transform's output."""
        return self._half_spectrum if self.problem.real == "input" else self.stored_points

    @property
    def _half_spectrum(self) -> int:
        """The number of points in a real FFT's spectrum, whose last axis has N/2 + 1."""
        *rows, length = self.problem.shape
        return math.prod(rows) * (length // 2 + 1)

    def workspace_bytes(self, batch: int) -> int:
        """Return the bytes of scratch memory for the data between kernels, or 0 if the output can hold it."""
        if len(self.passes) == 1 or (self.stored, self.stored_points) == (self.target, self.target_points):
            return 0
        return batch * self.stored_points * self.problem.stored_bytes

    def reading(self, values: str, *, real_signal: bool) -> "Kernels":
        """Return a copy of the plan whose first kernel reads an input of the dtype `values`.

        With `real_signal`, the input has no imaginary parts.
        """
        return self._replace(source=point_type(values, real=real_signal or self.problem.halves))

    def launch(self, module: Any, index: int, blocks: int, *arguments: Any) -> "Launch":
        """Return a callable that launches kernel number `index` of the CUDA module, on `blocks` blocks."""
        from precadvisor.backends.cuda.driver import Launch, open_driver

        driver, one = open_driver(), self.passes[index]
        kernel = driver.kernel(module, f"{self.name}{index + 1}")
        driver.call("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED_SIZE_BYTES, one.shared_bytes)
        return Launch(driver, kernel, [blocks], [one.threads], *arguments, shared_bytes=one.shared_bytes)

    @staticmethod
    def unity(size: int) -> list[complex]:
        """Return the roots of unity of a forward transform of this size."""
        return [cmath.rect(1, -math.tau * n / size) for n in range(size)]


def _largest_tile(point_bytes: int, device: Device) -> int:
    """Return the most points that a thread block can transform in its shared memory on this GPU."""
    return int(shared_memory_bytes(device) // point_bytes / (1 + _PADDING_SHARE))


def plan_transform(fft: Fft, setting: Setting, device: Device, *, inverse: bool = False) -> Kernels:
    """Plan the CUDA kernels of a forward or inverse FFT: their layouts, and the types they read and write.

    If the caller's arrays are of a wider type than the setting's precision, only the intermediate data
    between kernels is in that precision.
    """
    arrays = setting.cast_from or setting.precision
    real: Literal["input", "output", None] = None
    if fft.real:
        real = "output" if inverse else "input"
    point_bytes, stored_bytes = (PRECISIONS[each].bytes_for(2) for each in (arrays, setting.precision))
    tile = _largest_tile(point_bytes, device)
    problem = Problem(fft.shape, point_bytes, stored_bytes, tile, _PADDING_SHARE, real)
    unpacked = None if problem.packed else real
    return Kernels(
        name="inverse" if real == "output" else "pass",
        problem=problem,
        passes=plan_passes(problem),
        source=point_type(arrays, real=unpacked == "input"),
        stored=SCALED if setting.cast_from and setting.precision == "fp16" else point_type(setting.precision),
        target=point_type(arrays, real=unpacked == "output"),
    )


def plan_filter(points: int, precision: str) -> Kernels:
    """Plan the overlap-save kernel for real signals of this precision, with FFTs of size `points`."""
    point_bytes, sample = PRECISIONS["fp32"].bytes_for(2), point_type(precision, real=True)
    problem = Problem((points,), point_bytes, point_bytes, points, _PADDING_SHARE)
    return Kernels("filter", problem, [plan_block(problem)], sample, point_type("fp32"), sample)
