"""Measures how much of a GPU's time goes to other processes.

The GPU switches between processes every few milliseconds, which a running kernel sees as jumps in the
clock. Unlike NVML's utilisation, that holds nothing of our own work, and it works in a container.
"""

import struct
import threading
import time
from ctypes import c_uint64

from precadvisor.backends.base import BUSY_SHARE, Watch
from precadvisor.backends.cuda.driver import Allocation, Launch, open_driver
from precadvisor.backends.cuda.state import POWER_CAP, throttle_reasons, utilisation
from precadvisor.core.devices import Gpu
from precadvisor.core.resources import PROBES
from precadvisor.core.units import join_words

_SPAN_NANOSECONDS = 5_000_000  # Longer than our own turn.
_GAP_NANOSECONDS = 100_000  # Well above the clock's step.
# NVML's utilisation covers its last sample period, of up to a second, so it outlasts work that has ended.
_UTILISATION_MEMORY_SECONDS = 1.5


class RivalMeter:
    """A kernel that measures how much of the GPU's time other processes take."""

    def __init__(self, gpu: Gpu) -> None:
        """Load the single-thread kernel that looks for gaps in the GPU's clock, and prepare its launch."""
        driver = open_driver()
        driver.activate(gpu.ordinal)
        module = driver.load_module((PROBES / "gpu" / "utilities.ptx").read_text(encoding="utf-8"))
        self._report = Allocation(driver, 16)
        arguments = map(c_uint64, (self._report.address, _SPAN_NANOSECONDS, _GAP_NANOSECONDS))
        self._launch = Launch(driver, driver.kernel(module, "watch_clock"), [1], [1], *arguments)

    def share(self) -> float:
        """Run a kernel for 5 ms, and return the fraction of that time that went to other processes."""
        self._launch()
        lost, whole = struct.unpack("<QQ", self._report.read())
        return float(lost / whole)


class GpuWatch(Watch):
    """A `Watch` for throttling, and for other processes before and after a measurement."""

    def __init__(self, gpu: Gpu) -> None:
        """Measure other processes' share of the GPU at the start, while NVML loads in a thread."""
        self._gpu = gpu
        # NVML takes 0.1 s to start, which can overlap with CUDA's start.
        nvml_start = threading.Thread(target=throttle_reasons, args=(gpu,), daemon=True)
        nvml_start.start()
        self._meter = RivalMeter(gpu)
        nvml_start.join()
        self._share_at_start = self._meter.share()

    def disturbance(self) -> str | None:
        """Describe any throttling other than the power cap, or other programs' use of the GPU, or None."""
        # Any GPU may reach its power cap under full load, and the user's work will meet the same cap.
        if faults := [reason for reason in throttle_reasons(self._gpu) or () if reason != POWER_CAP]:
            return f"the GPU was throttled by {join_words(faults)}"
        share = max(self._share_at_start, self._meter.share())
        return f"other programs took {share:.0%} of the GPU's time" if share > BUSY_SHARE else None


def gpu_busy(gpu: Gpu) -> str | None:
    """Return a phrase that says how busy other programs keep the GPU, or None if it is free.

    It needs no CUDA, and waits only if the GPU has lately been busy.
    """
    # A list of processes would be quicker, but a container hides those outside it.
    end = time.monotonic() + _UTILISATION_MEMORY_SECONDS
    while (share := utilisation(gpu) or 0) > BUSY_SHARE:
        if time.monotonic() > end:
            return f"other programs kept the GPU {share:.0%} busy"
        time.sleep(0.05)
    return None


def is_idle(gpu: Gpu) -> bool:
    """Return whether the GPU is free, and throttled by nothing but its power cap."""
    return (utilisation(gpu) or 0) <= BUSY_SHARE and set(throttle_reasons(gpu) or ()) <= {POWER_CAP}
