"""What the CPU is doing now, and whether other work makes a measurement misleading."""

import os
import time
from contextlib import suppress
from typing import Any

import psutil

from precadvisor.backends.base import Watch
from precadvisor.core.devices import Cpu

# The system counts processor time in ticks of 10 ms, so shorter spans say nothing.
_SHORTEST_SPAN = 0.1
_TOLERATED_SHARE = 0.15  # Threads that wait for each other all stall when one of them loses its processor.
_CPU_SENSORS = ("coretemp", "k10temp", "cpu_thermal")


def _busy_seconds() -> tuple[float, int]:
    """Return the total busy time of the processors that this process may use, and their number."""
    times = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    ours = [times[index] for index in allowed if index < len(times)]
    return sum(t.user + t.system + getattr(t, "nice", 0) for t in ours), len(ours)


def _own_seconds() -> float:
    """Return the CPU time of this process and of its finished children, such as llama-bench."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def cpu_disturbance(foreign_load: float, processors: int, threads: int) -> str | None:
    """Return a phrase about other programs' CPU load if it would slow a benchmark, or else None.

    `foreign_load` is how many of the `processors` they keep busy, and the benchmark uses `threads` of them.
    Load on the spare processors is tolerated.
    """
    if foreign_load > processors - threads + max(_TOLERATED_SHARE * threads, 0.25):
        return f"other programs kept {foreign_load:.1f} of {processors} processors busy"
    return None


class CpuWatch(Watch):
    """A `Watch` for CPU time that other programs use during a measurement."""

    def __init__(self, cpu: Cpu) -> None:
        """Note the time, and the CPU time that the whole system and we have used so far."""
        self._threads = cpu.threads
        self._busy, _ = _busy_seconds()
        self._own, self._start = _own_seconds(), time.monotonic()

    def disturbance(self) -> str | None:
        """Describe other programs' CPU load since the start. Return None if it is low, or too soon to say."""
        busy, processors = _busy_seconds()
        span = time.monotonic() - self._start
        if span < _SHORTEST_SPAN:
            return None
        foreign_load = (busy - self._busy - (_own_seconds() - self._own)) / span
        return cpu_disturbance(foreign_load, processors, self._threads or processors)


def readings() -> dict[str, Any]:
    """Return the CPU's utilisation, clock and temperature, where the system gives them."""
    found: dict[str, Any] = {}
    with suppress(Exception):  # Each is missing on some systems, and in its own way.
        found["utilisation"] = round(psutil.cpu_percent() / 100, 3)
    with suppress(Exception):
        if (clock := psutil.cpu_freq()) and clock.current:
            found["clock_hz"] = clock.current * 1e6
    with suppress(Exception):
        sensors = psutil.sensors_temperatures()
        found["temperature_celsius"] = max(s.current for n in _CPU_SENSORS for s in sensors.get(n, ()))
    return found
