"""Measures a CPU's peak rates and bandwidth with the kernels in probes/cpu/."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from precadvisor.backends.cpu.bandwidth import MemoryTest, memory_ir
from precadvisor.backends.cpu.check import CHECKED_PASSES, KernelCheck
from precadvisor.backends.cpu.jit import LLVM_VERSION, Buffer, Jit
from precadvisor.backends.cpu.kernels import Kernel, kernels_for, memory_kernels_for, render
from precadvisor.backends.cpu.team import KernelCall, Team, start_team
from precadvisor.backends.sampler import TimedCall, sample
from precadvisor.core.devices import Cpu, Peak
from precadvisor.core.results import Finding
from precadvisor.core.units import describe_exception

# Long against a kernel's set-up, and short against a burst, at whose end threads wait for the last chunk.
_CHUNK_SECONDS = 4e-5
_CHUNKS_PER_CALL = 6
_BURST_SECONDS = 1e-3
_BUDGET_SECONDS = 0.014
_LEAST_SAMPLES = 5
_ONE_THREAD_SHARE_OF_BUFFER = 0.25
# arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
_REQUEST_TILES = (158, 0x1023, 18)


def request_tiles() -> bool:
    """Ask the system for permission to use AMX, and return whether it is granted.

    Linux kills a process that uses AMX without asking first.
    """
    return sys.platform != "linux" or not ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_TILES))


def _failure(what: str, why: str) -> Finding:
    """Build the warning that the CPU's `what`, such as "bandwidth", was not measured for the reason `why`."""
    return Finding("probe-kernel-failed", "warning", f"The CPU's {what} was not measured: {why}.")


def _label(kernel: Kernel) -> str:
    """Name what a microkernel measures, for use in a message, as in "fp32 vector peak"."""
    return f"{kernel.precision} {kernel.unit} peak"


class _CompiledKernel:
    """A compiled kernel with its input."""

    def __init__(self, kernel: Kernel, jit: Jit) -> None:
        """Put the kernel's random test input in a buffer, and prepare a call on it."""
        self.kernel, self._check = kernel, KernelCheck(kernel)
        self._input = Buffer(len(self._check.input))
        self._input.data[:] = self._check.input
        self.call = KernelCall(jit.address(kernel.symbol), CHECKED_PASSES, self._input.address)

    def is_correct(self, alone: Team) -> bool:
        """Run the kernel on the one-thread pool `alone`, and return whether its output is right."""
        alone.run(self.call._replace(size=CHECKED_PASSES), 1)
        return self._check.is_correct(alone.outputs.data[:])

    def size_chunks(self, alone: Team) -> None:
        """Raise the kernel's loop count until one call on one thread takes about `_CHUNK_SECONDS`."""
        # The least of several tries, as wide units take a while to wake.
        while (took := min(alone.run(self.call, 1) for _ in range(3))) < _CHUNK_SECONDS * 0.7:
            growth = min(_CHUNK_SECONDS / max(took, 1e-9), 30)
            self.call = self.call._replace(size=int(self.call.size * growth) + 1)

    def burst(self, team: Team, repeats: int) -> float:
        """Run `repeats` batches of kernel calls on the thread pool `team`, and return the total seconds."""
        return team.run(self.call, repeats * _CHUNKS_PER_CALL * team.threads)

    def operations_per_call(self, team: Team) -> int:
        """Return the number of arithmetic operations, over all threads, in one repeat of `burst`."""
        return self.kernel.operations * self.call.size * _CHUNKS_PER_CALL * team.threads


class CpuProbe:
    """The `Probe` of the CPU."""

    def __init__(
        self,
        cpu: Cpu,
        kernels: Sequence[Kernel] | None = None,
        allow_tiles: Callable[[], bool] = request_tiles,
    ) -> None:
        """Compile the CPU's microkernels with LLVM, and keep a finding for each that fails."""
        self._cpu, self._threads, self._allow_tiles = cpu, cpu.threads or 1, allow_tiles
        self._memory = memory_kernels_for(cpu)
        self._compiled: list[_CompiledKernel] = []
        self._findings: list[Finding] = []
        if self._memory is None or cpu.architecture is None:
            self._findings.append(_failure("speed", f"there are no kernels for {cpu.architecture}"))
            return
        self._jit = Jit()
        self._jit.add(render("team.ll", cpu.architecture))
        self._jit.add(memory_ir(self._memory, cpu.architecture))
        for kernel in kernels_for(cpu, LLVM_VERSION) if kernels is None else kernels:
            try:
                self._jit.add(kernel.ir(cpu.architecture))
            except RuntimeError as error:
                self._findings.append(_failure(_label(kernel), describe_exception(error)))
            else:
                self._compiled.append(_CompiledKernel(kernel, self._jit))

    def measure(self) -> Iterator[Cpu | Finding]:
        """Measure the CPU's peak rates and memory bandwidth, yielding the updated `Cpu` after each stage.

        A kernel that fails yields a `Finding`. The FP32 and FP64 kernels come first, so that a crash in a
        rare instruction loses the least.
        """
        yield from self._findings
        if self._memory is None:
            return
        cpu = replace(self._cpu, peaks=())
        plain = [compiled for compiled in self._compiled if compiled.kernel.precision in ("fp32", "fp64")]
        matrix = [compiled for compiled in self._compiled if compiled.kernel.unit == "matrix"]
        narrow = [compiled for compiled in self._compiled if compiled not in (*plain, *matrix)]
        stages: list[Callable[[Cpu], Iterator[Cpu | Finding]]] = [
            partial(self._add_peaks, plain),
            self._add_bandwidth,
            partial(self._add_peaks, narrow),
            partial(self._add_peaks, matrix),
        ]
        for stage in stages:
            for result in stage(cpu):
                cpu = result if isinstance(result, Cpu) else cpu
                yield result

    def _add_peaks(self, candidates: Sequence[_CompiledKernel], cpu: Cpu) -> Iterator[Cpu | Finding]:
        """Verify and time the microkernels on one thread and on all, and yield the CPU with their peak rates.

        A kernel that cannot run or gives a wrong result yields a `Finding`.
        """
        alone, correct = Team(self._jit), []
        for compiled in candidates:
            if "amx_tile" in compiled.kernel.needs and not self._allow_tiles():
                yield _failure(_label(compiled.kernel), "the system does not let this process use AMX")
            elif not compiled.is_correct(alone):
                yield _failure(_label(compiled.kernel), "its kernel gave a wrong result")
            else:
                compiled.size_chunks(alone)
                correct.append(compiled)
        if not correct:
            return
        peaks = self._time(correct, alone)
        if self._threads > 1:
            with start_team(self._jit, self._threads) as team:
                peaks += self._time(correct, team)
        order = [compiled.kernel.precision for compiled in correct]
        peaks.sort(key=lambda peak: order.index(peak.precision))
        yield replace(cpu, peaks=(*cpu.peaks, *peaks))

    def _time(self, candidates: Sequence[_CompiledKernel], team: Team) -> list[Peak]:
        """Time the microkernels on the thread pool `team`, and return each one's operations per second."""
        for compiled in candidates:
            compiled.burst(team, 1)  # A thread's first use of a page, or of AMX, traps into the kernel.
        subjects = [
            TimedCall(partial(compiled.burst, team), _BUDGET_SECONDS, _LEAST_SAMPLES)
            for compiled in candidates
        ]
        return [
            Peak(
                compiled.kernel.precision,
                compiled.kernel.unit,
                team.threads,
                compiled.operations_per_call(team) / timing.seconds,
                timing.spread,
                native=compiled.kernel.native,
                lower_bound=any(flag in self._cpu.flags for flag in compiled.kernel.lower_bound_with),
                instruction=compiled.kernel.instruction,
            )
            for compiled, timing in zip(candidates, sample(subjects, _BURST_SECONDS), strict=True)
        ]

    def _add_bandwidth(self, cpu: Cpu) -> Iterator[Cpu | Finding]:
        """Yield the CPU with its measured bandwidth, or a finding if that fails."""
        assert self._memory is not None
        try:
            test = MemoryTest(self._jit, self._memory, cpu)
        except OSError as error:
            yield _failure("bandwidth", describe_exception(error))
            return
        with start_team(self._jit, self._threads) as team:
            test.fill(team)
            together = alone = test.bytes_per_second(team)
        if self._threads > 1:
            alone = test.bytes_per_second(Team(self._jit), _ONE_THREAD_SHARE_OF_BUFFER)
        if together and alone:
            best = max(together, alone)  # On small chips one thread can beat several.
            yield replace(cpu, bandwidth_bytes_per_second=best, one_thread_bandwidth_bytes_per_second=alone)
        else:
            yield _failure("bandwidth", "its kernel gave a wrong result")
