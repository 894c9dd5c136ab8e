"""Cheap signs that the machine may have changed. Only files and the environment are read."""

import os
import sys

from precadvisor.backends import backend_of
from precadvisor.backends.choices import VARIABLE
from precadvisor.core.devices import Device
from precadvisor.core.digest import digest
from precadvisor.core.reading import read_system_file
from precadvisor.core.version import __version__

# These change which devices and libraries are found.
_SEARCH_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES"),
    *("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "LD_LIBRARY_PATH"),
    *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION"),
    *("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "VK_DRIVER_FILES", "VK_ICD_FILENAMES", VARIABLE),
)
_WATCHED_CONTENTS = (
    "/proc/sys/kernel/random/boot_id",
    "/proc/driver/nvidia/version",
    "/var/lib/nvpmodel/status",  # A Jetson's power mode.
    "/sys/fs/cgroup/cpu.max",
    "/sys/fs/cgroup/cpu/cpu.cfs_quota_us",
)
_WATCHED_TIMES = ("/etc/ld.so.cache", "/usr/local/cuda", "/dev/dri", r"C:\Windows\System32\nvcuda.dll")
_IDENTITY_FIELDS = (
    *("kind", "name", "flags", "threads", "uuid", "sm_count", "max_clock_hz"),
    *("driver_version", "cuda_version", "power_limit_watts", "power_mode"),
)


def library_search_path() -> list[str]:
    """Return the caller's import path without the app's own folders, where a numpy.py could shadow NumPy."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    own = {_absolute("."), script and _absolute(os.path.dirname(script))}
    folders = filter(
        None, (_absolute(entry) for entry in sys.path if isinstance(entry, str) and entry not in ("", "."))
    )
    return [folder for folder in folders if folder not in own or folder.endswith("-packages")]


def modified(path: str | None) -> int | None:
    """Return a file's modification time in nanoseconds, or None if it is not there."""
    try:
        return os.stat(path).st_mtime_ns if path else None
    except OSError:
        return None


def machine_fingerprint() -> str:
    """Return a digest that changes whenever devices and libraries should be detected again."""
    # Installing a package changes the modification time of its parent folder.
    folders = [*library_search_path(), *os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)]
    folders += os.get_exec_path()  # Some libraries are programs.
    return digest(
        __version__,
        sys.executable,
        [read_system_file(path) for path in _WATCHED_CONTENTS],
        [(path, modified(path)) for path in (*folders, *_WATCHED_TIMES)],
        [os.environ.get(name) for name in _SEARCH_VARIABLES],
        sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        sorted(os.getgroups()) if hasattr(os, "getgroups") else None,  # One of them may open the GPU.
    )


def device_identity(device: Device) -> str:
    """Return a digest that changes when the device's measurements no longer apply. It survives a reboot."""
    return digest(
        __version__,
        [getattr(device, name, None) for name in _IDENTITY_FIELDS],
        [os.environ.get(name) for name in backend_of(device).speed_variables],
        *backend_of(device).identity(device),
    )


def _absolute(path: str) -> str | None:
    """Return the absolute path, or None if the working directory cannot be read."""
    try:
        return os.path.abspath(path)
    except OSError:  # The working directory has been deleted.
        return None
