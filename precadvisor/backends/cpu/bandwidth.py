"""Measures how fast the CPU reads main memory."""

import struct

from precadvisor.backends.cpu.jit import Buffer, Jit
from precadvisor.backends.cpu.kernels import MemoryKernels, render
from precadvisor.backends.cpu.team import OUTPUT_BYTES, KernelCall, Team
from precadvisor.backends.sampler import summarise
from precadvisor.core.devices import Cpu

_LINE_BYTES = 64
_CHUNK_BYTES = 128 << 10
_LEAST_BYTES_PER_THREAD = 2 << 20
_STREAMS = 4
_SCRAMBLE = 0x5851F42D4C957F2D
_READINGS = 5


def memory_ir(kernels: MemoryKernels, architecture: str) -> str:
    """Render the LLVM IR of the bandwidth kernels."""
    return render("memory.ll", architecture, chains=_STREAMS, scramble=_SCRAMBLE, **kernels._asdict())


class MemoryTest:
    """A buffer, and the kernels that time reading it."""

    def __init__(self, jit: Jit, kernels: MemoryKernels, cpu: Cpu) -> None:
        """Allocate a buffer that grows with the thread count, up to an eighth of main memory."""
        size = max(kernels.mebibytes << 20, (cpu.threads or 1) * _LEAST_BYTES_PER_THREAD)
        if cpu.memory_bytes:
            size = min(size, cpu.memory_bytes // 8)
        self._jit, self._evicts = jit, bool(kernels.evict)
        self._chunks = max(1, size // _CHUNK_BYTES)
        self._buffer = Buffer(self._chunks * _CHUNK_BYTES)

    def fill(self, team: Team) -> None:
        """Fill the buffer from all threads, which spreads its page faults and pages over the machine."""
        self._run(team, "fill", self._chunks)

    def bytes_per_second(self, team: Team, share: float = 1) -> float | None:
        """Measure how fast the threads of `team` read the buffer. Return None if the checksum is wrong.

        Only the fraction `share` of the buffer is read, if the CPU can flush it from the caches first.
        """
        chunks = max(1, int(self._chunks * share)) if self._evicts else self._chunks
        readings = []
        for _ in range(_READINGS):
            team.outputs.data[:] = bytes(len(team.outputs.data))
            if self._evicts:
                self._run(team, "evict", chunks)
            readings.append(self._run(team, "sum_words", chunks))
            if _total(team) != self._expected_total(chunks):
                return None
        return chunks * _CHUNK_BYTES / summarise(readings).seconds

    def _run(self, team: Team, symbol: str, chunks: int) -> float:
        """Run the kernel named `symbol` over the buffer's first `chunks` chunks, and return the seconds."""
        call = KernelCall(
            self._jit.address(symbol), _CHUNK_BYTES // _LINE_BYTES, self._buffer.address, _CHUNK_BYTES
        )
        return team.run(call, chunks)

    def _expected_total(self, chunks: int) -> int:
        """Return the expected sum, modulo 2**64, of the 64-bit words in the first `chunks` chunks."""
        words = chunks * _CHUNK_BYTES // 8
        addresses = words * self._buffer.address + 4 * words * (words - 1)
        return addresses * _SCRAMBLE % 2**64


def _total(team: Team) -> int:
    """Add up, modulo 2**64, the checksums that the pool's threads wrote to their output buffers."""
    lines = (struct.unpack_from("8Q", team.outputs.data, seat * OUTPUT_BYTES) for seat in range(team.threads))
    return int(sum(map(sum, lines)) % 2**64)
