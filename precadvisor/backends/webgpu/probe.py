"""Measures a GPU through WebGPU and then through torch. The database fills in what neither could reach."""

import time
from collections.abc import Iterator
from dataclasses import replace

from precadvisor.backends.probing import Burst, failure, sample_bursts
from precadvisor.backends.sampler import Timing
from precadvisor.backends.webgpu.adapters import all_adapters
from precadvisor.backends.webgpu.kernels import ROW_BYTES, Kernel, Session
from precadvisor.core.devices import Gpu, Peak
from precadvisor.core.results import Finding
from precadvisor.core.units import describe_exception

_BURST_SECONDS = 4e-3
_BURST_TO_WAIT_RATIO, _LONGEST_BURST_SECONDS = 10, 0.02
_WARM_UP_SECONDS = {False: 0.05, True: 0.2}  # An integrated GPU's governor raises the clock in steps.
_COPY_SHARE = 1 / 16  # Of the memory.
_LEAST_COPY_BYTES, _USUAL_COPY_BYTES, _MOST_COPY_BYTES = 32 << 20, 256 << 20, 512 << 20


class WebGpuProbe:
    """The `Probe` of a GPU without CUDA."""

    def __init__(self, gpu: Gpu) -> None:
        """Open the GPU's WebGPU adapter and check each kernel, keeping a finding for each failure."""
        self._gpu = gpu
        self._session: Session | None = None
        self._checked: list[tuple[Kernel, Burst]] = []
        self._refused: list[Finding] = []
        try:
            if gpu.adapter is not None:
                self._session = Session(all_adapters()[gpu.adapter])
        except Exception as error:  # wgpu passes on whatever the driver says, under many types.
            self._refused.append(failure("ordinary cores", describe_exception(error)))
        for kernel in self._session.kernels if self._session else ():
            self._check(kernel)

    def measure(self) -> Iterator[Gpu | Finding]:
        """Measure the GPU's peak rates, bandwidth and launch time, through WebGPU and then through PyTorch.

        Yield the updated `Gpu` after each result, and a `Finding` for each benchmark that fails.
        """
        yield from self._refused
        gpu = replace(self._gpu, peaks=(), bandwidth_bytes_per_second=None)
        for stage in (self._by_webgpu, self._by_torch):
            for found in stage(gpu):
                if isinstance(found, Gpu):
                    gpu, found = found, self._with_estimates(found)
                yield found

    def _check(self, kernel: Kernel) -> None:
        """Keep the kernel for timing if its result is right, and otherwise note a finding."""
        assert self._session
        try:
            self._checked.append((kernel, self._session.arithmetic(kernel)))
        except Exception as error:
            self._refused.append(failure(f"vector {kernel.precision} peak", describe_exception(error)))

    def _by_webgpu(self, gpu: Gpu) -> Iterator[Gpu | Finding]:
        """Measure peak rates, bandwidth and launch time with WebGPU, yielding the updated GPU after each."""
        if (session := self._session) is None:
            return
        if self._checked:
            yield (gpu := replace(gpu, peaks=self._peaks(session)))
        try:
            size = min(self._copy_bytes, session.largest_buffer) // ROW_BYTES * ROW_BYTES
            [timing] = _sample(session, session.copying(size))
            yield (gpu := replace(gpu, bandwidth_bytes_per_second=2 * size / timing.seconds))
        except Exception as error:
            yield failure("memory bandwidth", describe_exception(error))
        session.launching(1)
        yield replace(gpu, launch_seconds=_sample(session, session.launching)[0].seconds)

    def _peaks(self, session: Session) -> tuple[Peak, ...]:
        """Warm the GPU up, time the kernels, and return the fastest peak of each precision."""
        kernels, bursts = zip(*self._checked, strict=True)
        end, groups = time.monotonic() + _WARM_UP_SECONDS[bool(self._gpu.integrated)], 1
        while time.monotonic() < end:
            if bursts[0](groups) < _BURST_SECONDS / 2:
                groups *= 8
        fastest: dict[str, Peak] = {}
        for kernel, (seconds, spread) in zip(kernels, _sample(session, *bursts), strict=True):
            rate = kernel.operations_per_group / seconds
            peak = Peak(kernel.precision, "vector", None, rate, spread, instruction=f"WGSL fma {kernel.type}")
            if kernel.precision not in fastest or rate > fastest[kernel.precision].ops_per_second:
                fastest[kernel.precision] = peak
        return tuple(fastest.values())

    def _by_torch(self, gpu: Gpu) -> Iterator[Gpu | Finding]:
        """Measure with PyTorch what WebGPU could not, such as matrix unit rates, yielding the updated GPU."""
        if gpu.torch_device:
            from precadvisor.backends.webgpu.products import Products

            yield from Products(gpu).measure(gpu, self._copy_bytes)

    @property
    def _copy_bytes(self) -> int:
        """The bytes to copy when measuring memory bandwidth, chosen to exceed the GPU's caches."""
        share = (self._gpu.memory_bytes or 0) * _COPY_SHARE or _USUAL_COPY_BYTES
        most = _USUAL_COPY_BYTES if self._gpu.integrated else _MOST_COPY_BYTES
        return int(max(min(share, most), _LEAST_COPY_BYTES))

    def _with_estimates(self, gpu: Gpu) -> Gpu:
        """Return the GPU with its unmeasured peak rates and bandwidth estimated from the database."""
        missing = [peak for peak in self._gpu.peaks if gpu.peak(peak.precision, peak.unit) is None]
        bandwidth = gpu.bandwidth_bytes_per_second or self._gpu.bandwidth_bytes_per_second
        return replace(gpu, peaks=(*gpu.peaks, *missing), bandwidth_bytes_per_second=bandwidth)


def _sample(session: Session, *bursts: Burst) -> list[Timing]:
    """Time the benchmark functions, with samples long enough to hide the cost of a WebGPU submission.

    Each of `bursts` takes a number of repeats, runs them, and returns the seconds.
    """
    long_enough = min(_BURST_TO_WAIT_RATIO * session.wait_seconds, _LONGEST_BURST_SECONDS)
    return sample_bursts(max(_BURST_SECONDS, long_enough), *bursts)
