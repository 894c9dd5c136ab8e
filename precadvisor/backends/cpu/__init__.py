"""The back end for the CPU."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from precadvisor.backends.base import BackendFor, Probe, Watch
from precadvisor.core.devices import Cpu, Device

if TYPE_CHECKING:
    from precadvisor.backends.memory import Memory
    from precadvisor.core.results import Finding

_WATCH_SECONDS = 0.2


class CpuBackend(BackendFor[Cpu]):
    """The back end that detects the CPU from the system, and probes it with LLVM kernels."""

    kind = "cpu"
    accelerator = False
    source = "the system about the CPU"
    undetected = Cpu(name="this CPU", threads=os.cpu_count())
    speed_variables = (
        "OMP_NUM_THREADS",
        "MKL_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
        "OPENBLAS_CORETYPE",
        "ONEDNN_MAX_CPU_ISA",
        "MKL_ENABLE_INSTRUCTIONS",
        "ATEN_CPU_CAPABILITY",
    )
    typical_ops_per_second = 3e10
    typical_bandwidth = 1e10

    def claims(self, name: str) -> bool:
        """Return whether the name is "cpu"."""
        return name == self.kind

    def facts(self, device: Cpu) -> Sequence[object]:
        """Return the number of usable threads as a phrase, if it is known."""
        return [device.threads and f"{device.threads} usable threads"]

    def read_state(self, device: Cpu) -> tuple[Device, dict[str, Any]]:
        """Return the CPU unchanged, with its live readings from the operating system."""
        from precadvisor.backends.cpu.state import readings

        return device, readings()

    def is_idle(self, device: Cpu) -> bool:
        """Watch the CPU for a moment, and return whether other programs left it free."""
        watch = self.open_watch(device)
        time.sleep(_WATCH_SECONDS)
        return watch.disturbance() is None

    def detect(self) -> Iterator[Device | Finding]:
        """Yield this machine's CPU, and then a finding if /proc cannot be read."""
        from precadvisor.backends.cpu.detect import detect_cpu, unreadable_proc_findings

        yield detect_cpu()
        yield from unreadable_proc_findings()

    def open_probe(self, device: Cpu) -> Probe:
        """Compile the CPU's microkernels with LLVM, and return the probe that times them."""
        from precadvisor.backends.cpu.probe import CpuProbe

        return CpuProbe(device)

    def open_memory(self, device: Cpu) -> Memory:
        """Return a `Memory` that keeps its arrays in NumPy."""
        from precadvisor.backends.cpu.memory import HostMemory

        return HostMemory(device)

    def open_watch(self, device: Cpu) -> Watch:
        """Return a `Watch` that tracks other programs' CPU use from now on.

        If the system's CPU times cannot be read, it never reports anything.
        """
        from precadvisor.backends.cpu.state import CpuWatch

        try:
            return CpuWatch(device)
        except OSError:  # No /proc.
            return Watch()
