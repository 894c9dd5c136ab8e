"""Runs a kernel on several threads at once. probes/cpu/team.ll is the other half."""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from precadvisor.backends.cpu.jit import Buffer, Jit

OUTPUT_BYTES = 4096
_GRACE_CHUNKS = 1.5


class KernelCall(NamedTuple):
    """A compiled kernel and its arguments."""

    kernel: int  # Its address.
    size: int  # Passes or lines, in each chunk.
    input: int
    stride: int = 0


class Board(ctypes.Structure):
    """The counters and the current call that a team's threads share."""

    _fields_ = [
        (name, ctypes.c_int64) for name in ("untaken", "finished", "arrived", "leave", *KernelCall._fields)
    ]


class Team:
    """The threads that run a kernel together: the caller, and the helpers that `start_team` starts."""

    def __init__(self, jit: Jit, threads: int = 1) -> None:
        """Allocate each thread's output buffer, and the counters that share out work. No thread starts."""
        self.threads = threads
        self.outputs = Buffer(threads * OUTPUT_BYTES)
        self.board = Board()
        self._lead, self._wait_for_all = jit.function("lead"), jit.function("wait_for_all")

    def run(self, call: KernelCall, chunks: int) -> float:
        """Call a kernel `chunks` times, shared among the threads, and return the seconds that it takes.

        Calls that a descheduled thread finishes late are left out, and the time is scaled up for them.
        """
        board = self.board
        board.kernel, board.size, board.input, board.stride = call
        arguments = chunks, ctypes.addressof(board), self.outputs.address
        start = time.perf_counter()
        self._lead(*arguments)
        # A helper that loses its processor holds its chunk for milliseconds. The clock does not wait
        # for that: only the chunks that were finished in time count.
        patience = (time.perf_counter() - start) * (1 + _GRACE_CHUNKS * self.threads / chunks)
        while board.finished < chunks and time.perf_counter() - start < patience:
            pass
        finished: int = board.finished
        seconds = time.perf_counter() - start
        self._wait_for_all(*arguments)
        return seconds * chunks / max(finished, 1)


@contextmanager
def start_team(jit: Jit, threads: int) -> Iterator[Team]:
    """Yield a pool of threads for running microkernels. They busy-wait for work until the block ends.

    Raise RuntimeError if the system refuses a thread.
    """
    team, assist, go = Team(jit, threads), jit.function("assist"), threading.Event()
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    # Left alone, new threads can share a processor for longer than the whole probe. With processors
    # to spare, though, only the system knows which are free.
    pinned = 1 < threads == len(allowed)

    def pin_to(processors: list[int]) -> None:
        """Set the calling thread's CPU affinity, but only if the pool has a thread per allowed processor."""
        if pinned:
            with suppress(OSError):
                os.sched_setaffinity(0, processors)

    def run_helper(seat: int) -> None:
        """Run as the pool's thread number `seat`, executing kernel calls until the pool shuts down."""
        pin_to(allowed[seat : seat + 1])
        go.wait()
        assist(0, ctypes.addressof(team.board), team.outputs.address + seat * OUTPUT_BYTES)

    helpers = []
    try:
        for seat in range(1, threads):
            helper = threading.Thread(target=run_helper, args=(seat,), daemon=True)
            helper.start()
            helpers.append(helper)
        pin_to(allowed[:1])
        go.set()
        while team.board.arrived < len(helpers):
            time.sleep(1e-4)
        yield team
    finally:
        team.board.leave = 1
        go.set()
        for helper in helpers:
            helper.join()
        pin_to(allowed)
