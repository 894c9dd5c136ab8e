"""How much memory a setting takes while it is prepared and first run."""

import ctypes
import gc
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

_INTERVAL_SECONDS = 0.005


def resident_bytes() -> int:
    """Return this process's resident memory."""
    return int(psutil.Process().memory_info().rss)


class PeakMemory:
    """A context manager that records the peak growth of `used()`. It polls, so it may miss a short peak."""

    def __init__(self, used: Callable[[], int]) -> None:
        """Prepare to track peak memory, by polling `used`, which returns the bytes now in use."""
        self._used, self._done = used, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self.bytes = 0

    def __enter__(self) -> "PeakMemory":
        """Release unused memory, take the baseline reading, and start polling in a thread."""
        gc.collect()
        with suppress(AttributeError, OSError, TypeError):  # glibc keeps what a rival has freed.
            ctypes.CDLL(None).malloc_trim(0)
        self._before = self._used()
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        """Stop polling, and wait for the last reading."""
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        """Poll the memory in use until told to stop, keeping its largest growth in `bytes`."""
        finished = False
        while not finished:
            finished = self._done.wait(_INTERVAL_SECONDS)
            self.bytes = max(self.bytes, self._used() - self._before)
