"""Measures through PyTorch what WebGPU cannot, above all the matrix units."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from precadvisor.backends.probing import WrongResult, failure, sample_bursts
from precadvisor.backends.sampler import Timing, wall_clock_burst
from precadvisor.backends.webgpu.memory import TorchMemory
from precadvisor.core.devices import Gpu, Peak, lacks
from precadvisor.core.precisions import HALVES, PRECISIONS
from precadvisor.core.results import Finding
from precadvisor.core.units import describe_exception

_INSTRUCTION = "torch.matmul"
_BURST_SECONDS = 5e-3
_SIDES = (256, 512, 1024, 2048, 4096, 8192)
_BYTES_PER_ELEMENT = 16  # Two operands, the product and the one before it.
_CORNER, _MOST_ERROR = 8, 0.05
_MATRIX_RATIO = 2.2  # The ordinary cores gain at most twice from 16 bits.


class Products:
    """A probe that times PyTorch's matrix products and copies on one GPU."""

    def __init__(self, gpu: Gpu) -> None:
        """Prepare to time PyTorch's matrix products on the GPU."""
        self._place, self._memory = gpu.torch_device, TorchMemory(gpu)

    def measure(self, gpu: Gpu, copy_bytes: int) -> Iterator[Gpu | Finding]:
        """Measure with PyTorch the bandwidth and matmul rates that `gpu` does not yet have from WebGPU.

        Yield the updated `Gpu` after each result, and a `Finding` for each failure. The bandwidth test copies
        `copy_bytes` bytes.
        """
        if gpu.bandwidth_bytes_per_second is None:
            source, target = (self._random(copy_bytes // 4, precision="fp32") for _ in range(2))
            seconds = self._timing(partial(target.copy_, source)).seconds
            yield (gpu := replace(gpu, bandwidth_bytes_per_second=2 * copy_bytes / seconds))
        for precision in ("fp32", *HALVES):
            measured = gpu.peak(precision) is not None
            if precision == "fp32" and measured and precision not in gpu.tensor_precisions:
                continue
            try:
                peak = self._peak(gpu, precision)
            except (RuntimeError, TypeError, WrongResult) as error:
                if precision == "fp32" or not lacks(gpu, precision):
                    yield failure(f"{precision} product", describe_exception(error))
                continue
            if peak.unit == "matrix" or not measured:
                yield (gpu := replace(gpu, peaks=(*gpu.peaks, peak)))

    def _peak(self, gpu: Gpu, precision: str) -> Peak:
        """Time `torch.matmul` on square matrices large enough to load the GPU, and return the rate reached.

        The result is marked as a lower bound on the GPU's peak in that precision.
        """
        for side in _SIDES:
            a, b = (self._random(side, side, precision=precision) for _ in range(2))
            _check(a, b)
            burst = wall_clock_burst(partial(torch.matmul, a, b), self._memory.synchronize)
            roomy = _BYTES_PER_ELEMENT * (2 * side) ** 2 < self._memory.free_bytes()
            if not roomy or min(burst(1), burst(1)) > _BURST_SECONDS:
                break
        timing = self._timing(partial(torch.matmul, a, b))
        rate = 2 * side**3 / timing.seconds
        on_matrix = precision in gpu.tensor_precisions or _shows_matrix_units(gpu, rate)
        native = on_matrix or precision == "fp32" or not lacks(gpu, precision)
        unit = "matrix" if on_matrix else "vector"
        return Peak(precision, unit, None, rate, timing.spread, native, True, instruction=_INSTRUCTION)

    def _random(self, *shape: int, precision: str) -> torch.Tensor:
        """Return a standard normal tensor on the GPU."""
        return torch.randn(shape, device=self._place).to(getattr(torch, PRECISIONS[precision].type_name))

    def _timing(self, call: Callable[[], object]) -> Timing:
        """Time a call after one warm-up."""
        burst = wall_clock_burst(call, self._memory.synchronize)
        burst(1)
        return sample_bursts(_BURST_SECONDS, burst)[0]


def _shows_matrix_units(gpu: Gpu, rate: float) -> bool:
    """Return whether a matmul `rate`, in operations per second, is too high for the GPU's vector units.

    That shows that it has matrix units. It is always False for a GPU whose architecture is known.
    """
    ordinary = [peak.ops_per_second for peak in gpu.peaks if peak.unit == "vector"]
    return gpu.architecture is None and rate > _MATRIX_RATIO * max(ordinary, default=rate)


def _check(a: torch.Tensor, b: torch.Tensor) -> None:
    """Raise `WrongResult` if a corner of a @ b differs from the FP64 result."""
    got = (a @ b)[-_CORNER:, -_CORNER:].cpu().double()
    exact = a[-_CORNER:].cpu().double() @ b[:, -_CORNER:].cpu().double()
    if not (error := float((got - exact).norm() / exact.norm())) < _MOST_ERROR:
        raise WrongResult(f"torch's product has an error of {error:.0e}")
