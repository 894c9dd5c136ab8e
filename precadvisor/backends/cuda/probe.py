"""Runs the GPU microkernels: arithmetic peaks, memory bandwidth and the cost of a launch."""

import time
from collections.abc import Iterator, Sequence
from ctypes import c_uint, c_uint64
from dataclasses import replace
from functools import partial

from precadvisor.backends.cuda import microkernel_data
from precadvisor.backends.cuda.driver import Allocation, Launch, open_driver
from precadvisor.backends.cuda.kernels import Kernel, kernels_for, module_source
from precadvisor.backends.cuda.memory import available_bytes
from precadvisor.backends.cuda.route import CudaError, Handle
from precadvisor.backends.probing import Burst, WrongResult, failure, sample_bursts
from precadvisor.backends.sampler import wall_clock_burst
from precadvisor.core.devices import Gpu
from precadvisor.core.packing import unpack
from precadvisor.core.resources import PROBES
from precadvisor.core.results import Finding

# The templates rely on these three.
_THREADS = 256
_OPERAND_BYTES = 64 * 2048
_RESULT_BYTES = 512 * _THREADS

_BLOCKS_PER_SM = 4  # Turing holds no more than 1024 threads on an SM.
_CHECKED_PASSES = 3  # BF16 counts exactly only up to 256.
_BURST_SECONDS = 2e-3
_MOST_START_UP_SHARE = 0.1
_WARM_UP_SECONDS = 0.03
_INTEGRATED_WARM_UP_SECONDS = 0.3  # A Jetson's governor raises the clock in steps, as it sees load.
_COPY_BYTES_PER_THREAD = 16
_LEAST_COPY_BYTES = 32 << 20
_COPY_TO_CACHE_RATIO = 8


def _kernel_failure(kernel: Kernel, reason: object) -> Finding:
    """Build the finding for a kernel whose peak could not be measured."""
    return failure(f"{kernel.unit} {kernel.precision} peak", reason)


def _without_start_up(burst: Burst, one_pass_seconds: float, passes: int) -> float:
    """Return the seconds that `passes` iterations of a kernel's loop take, without its fixed overhead.

    `burst(n)` times one launch of n iterations. `one_pass_seconds`, the time of a one-iteration launch,
    stands for the cost of launching, loading operands and storing sums.
    """
    seconds = burst(passes + 1)
    # A rival's turn may have swollen the one pass, and taking all that off would leave little or nothing.
    return max(seconds - one_pass_seconds, (1 - _MOST_START_UP_SHARE) * seconds * passes / (passes + 1))


def _then_rest(burst: Burst, passes: int) -> float:
    """Run the benchmark `burst(passes)`, sleep for as long as it took, and return its seconds.

    Without rests, tensor cores reach the power cap during the probe, and runs differ by 5%.
    """
    seconds = burst(passes)
    time.sleep(seconds)
    return seconds


class GpuProbe:
    """The `Probe` of an NVIDIA GPU."""

    def __init__(self, gpu: Gpu, kernels: Sequence[Kernel] | None = None) -> None:
        """Make the GPU current, create the timing events, and compile the microkernels that it can run."""
        self._gpu = gpu
        self._driver = open_driver()
        self._driver.activate(gpu.ordinal)
        self._blocks = _BLOCKS_PER_SM * (gpu.sm_count or 1)
        self._events = [self._driver.call("cuEventCreate", 0) for _ in range(2)]
        self._utilities = self._driver.load_module(
            (PROBES / "gpu" / "utilities.ptx").read_text(encoding="utf-8")
        )
        self._compiled: list[tuple[Kernel, Handle]] = []
        self._refused: list[Finding] = []
        self._compile(kernels or kernels_for(gpu, self._driver.version))

    def measure(self) -> Iterator[Gpu | Finding]:
        """Measure the peaks, bandwidth and launch time, yielding the updated GPU and any failures."""
        self._driver.activate(self._gpu.ordinal)  # Another GPU may have been prepared since.
        yield from self._refused
        gpu = replace(self._gpu, peaks=())
        for unit in ("vector", "matrix"):
            checked = []
            for kernel, function in self._compiled:
                if kernel.unit != unit:
                    continue
                try:
                    checked.append((kernel, self._checked_burst(kernel, function)))
                except (CudaError, WrongResult) as error:
                    self._driver.synchronize()  # Raises if the context is lost, as nothing more can run.
                    yield _kernel_failure(kernel, error)
            if checked:
                gpu = self._with_peaks(gpu, checked)
                yield gpu
        try:
            gpu = replace(gpu, bandwidth_bytes_per_second=self._bandwidth())
        except (MemoryError, WrongResult) as error:
            yield failure("memory bandwidth", error)
        yield replace(gpu, launch_seconds=self._launch_seconds())

    def _compile(self, kernels: Sequence[Kernel]) -> None:
        """Compile the kernels as one module, which is fastest, or one by one if the driver refuses it."""
        try:
            module = self._driver.load_module(module_source(kernels))
            self._compiled += [(kernel, self._driver.kernel(module, kernel.name)) for kernel in kernels]
        except CudaError as error:
            if len(kernels) == 1:
                self._refused.append(_kernel_failure(kernels[0], error))
            else:
                for kernel in kernels:
                    self._compile([kernel])

    def _checked_burst(self, kernel: Kernel, function: Handle) -> Burst:
        """Verify a microkernel's output, and return a function that times n iterations of its loop.

        The timed runs use random operands. Raise `WrongResult` if the output is wrong.
        """
        operands = Allocation(self._driver, _OPERAND_BYTES)
        results = Allocation(self._driver, _RESULT_BYTES)

        def burst(passes: int) -> float:
            arguments = c_uint64(operands.address), c_uint64(results.address), c_uint(passes)
            return self._timed(Launch(self._driver, function, [self._blocks], [_THREADS], *arguments))

        operands.write(microkernel_data.ones(kernel.precision, _OPERAND_BYTES))
        results.write(bytes(_RESULT_BYTES))
        burst(_CHECKED_PASSES)
        counted = sum(unpack(results.read(), kernel.sums))
        expected = kernel.operations_per_pass // 2 * _CHECKED_PASSES * _THREADS
        if counted != expected:
            raise WrongResult(f"its kernel added {expected} ones up to {counted:.10g}")
        # A vector kernel multiplies its sums by the operands, so larger ones would end in infinity.
        is_vector = kernel.unit == "vector"
        operands.write(microkernel_data.random_values(kernel.precision, _OPERAND_BYTES, below_one=is_vector))
        looping = partial(_without_start_up, burst, min(burst(1) for _ in range(3)))
        # A Jetson's governor would answer rests with a lower clock.
        return looping if is_vector or self._gpu.integrated else partial(_then_rest, looping)

    def _with_peaks(self, gpu: Gpu, checked: Sequence[tuple[Kernel, Burst]]) -> Gpu:
        """Time the verified microkernels, and return the GPU with their operations per second added as peaks.

        `checked` pairs each kernel with a function that times a number of iterations of its loop.
        """
        kernels, bursts = zip(*checked, strict=True)
        if not gpu.peaks:
            self._warm_up(bursts[0])
        threads = self._blocks * _THREADS
        peaks = [
            kernel.peak(gpu, kernel.operations_per_pass * threads / timing.seconds, timing.spread)
            for kernel, timing in zip(kernels, sample_bursts(_BURST_SECONDS, *bursts), strict=True)
        ]
        return replace(gpu, peaks=(*gpu.peaks, *peaks))

    def _warm_up(self, burst: Burst) -> None:
        """Run the benchmark function `burst` for a short time, so that the GPU leaves its idle clock."""
        end = time.monotonic() + (_INTEGRATED_WARM_UP_SECONDS if self._gpu.integrated else _WARM_UP_SECONDS)
        passes = 1
        while time.monotonic() < end:
            if burst(passes) < _BURST_SECONDS:
                passes *= 2

    def _bandwidth(self) -> float:
        """Measure the bytes read plus written per second, in a copy too large for the cache."""
        cache = self._gpu.l2_bytes or 0
        size = min(max(_COPY_TO_CACHE_RATIO * cache, _LEAST_COPY_BYTES), available_bytes(self._gpu) // 4)
        size -= size % _OPERAND_BYTES
        if size <= 2 * cache:
            raise MemoryError("too little of its memory is free")
        source, target = Allocation(self._driver, size), Allocation(self._driver, size)
        pattern = microkernel_data.random_values("int8", _OPERAND_BYTES)
        self._tile(source, pattern)
        self._driver.call("cuMemsetD8", target.address, 0, size)
        blocks = size // (_COPY_BYTES_PER_THREAD * _THREADS)
        addresses = c_uint64(source.address), c_uint64(target.address)
        kernel = self._driver.kernel(self._utilities, "copy")
        copy = Launch(self._driver, kernel, [blocks], [_THREADS], *addresses)
        [timing] = sample_bursts(_BURST_SECONDS, partial(self._timed, copy))
        if any(target.read(start, len(pattern)) != pattern for start in (0, size - len(pattern))):
            raise WrongResult("the copy differs from its source")
        return 2 * size / timing.seconds

    def _tile(self, memory: Allocation, pattern: bytes) -> None:
        """Fill device memory with copies of the pattern."""
        memory.write(pattern)
        filled = len(pattern)
        while step := min(filled, memory.size - filled):
            self._driver.call("cuMemcpyDtoDAsync", memory.address + filled, memory.address, step, 0)
            filled += step

    def _launch_seconds(self) -> float:
        """Measure the time to launch an empty kernel from Python."""
        launch = Launch(self._driver, self._driver.kernel(self._utilities, "nothing"), [1], [1])
        burst = wall_clock_burst(launch, self._driver.synchronize)
        burst(1)  # The first launch loads the kernel.
        return sample_bursts(_BURST_SECONDS, burst)[0].seconds

    def _timed(self, launch: Launch, repeats: int = 1) -> float:
        """Launch a kernel `repeats` times, and return the total seconds, measured with CUDA events."""
        start, end = self._events
        self._driver.call("cuEventRecord", start, 0)
        for _ in range(repeats):
            launch()
        self._driver.call("cuEventRecord", end, 0)
        self._driver.call("cuEventSynchronize", end)
        return float(self._driver.call("cuEventElapsedTime", start, end)) / 1000
