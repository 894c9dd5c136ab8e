"""What the operating system reports about its GPUs, without starting any of them."""

import json
import sys
from contextlib import suppress

from precadvisor.backends.webgpu.adapter_info import APPLE, AdapterInfo
from precadvisor.backends.webgpu.kernel_files import THIS_KERNEL
from precadvisor.core.units import printable

_PROFILER_SECONDS = 10


def system_gpus() -> list[AdapterInfo]:
    """List the GPUs that Linux's sysfs or macOS's system_profiler reports."""
    if sys.platform != "darwin":
        return THIS_KERNEL.gpus()
    import subprocess

    command = ["/usr/sbin/system_profiler", "-json", "SPDisplaysDataType"]
    with suppress(OSError, subprocess.SubprocessError):
        return apple_gpus(subprocess.run(command, capture_output=True, timeout=_PROFILER_SECONDS).stdout)
    return []


def apple_gpus(report: bytes) -> list[AdapterInfo]:
    """Read Apple's GPUs from the JSON of system_profiler."""
    with suppress(ValueError, LookupError, TypeError):
        return [
            AdapterInfo(
                APPLE, printable(gpu["sppci_model"]), compute_units=int(gpu["sppci_cores"]), integrated=True
            )
            for gpu in json.loads(report)["SPDisplaysDataType"]
            if "sppci_cores" in gpu
        ]
    return []
