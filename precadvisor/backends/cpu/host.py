"""The system calls and files that CPU detection uses."""

import ctypes
import os
import platform
import struct
import sys
from collections.abc import Mapping
from contextlib import suppress

from precadvisor.core.reading import read_system_file


class Host:
    """This machine's operating system. A method returns an empty value where it does not apply."""

    system: str = sys.platform

    @property
    def machine(self) -> str:
        """The architecture of this process, which need not be the kernel's."""
        if sys.platform == "win32":
            import sysconfig

            return sysconfig.get_platform().removeprefix("win-")
        machine = platform.machine()
        narrow = {"aarch64": "arm", "x86_64": "x86"}
        return narrow.get(machine, machine) if struct.calcsize("P") == 4 else machine

    def read(self, path: str) -> str:
        """Return the text of a system file, such as one in /proc or /sys."""
        return read_system_file(path)

    def sysctl(self) -> str:
        """Return the output of macOS's sysctl about the CPU."""
        import subprocess

        with suppress(OSError, subprocess.TimeoutExpired):
            command = ["/usr/sbin/sysctl", "hw", "machdep.cpu"]
            return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=5).stdout
        return ""

    def cpuid(self) -> Mapping[str, bool]:
        """Return the x86 features under LLVM's names. Those that the system has not enabled are false."""
        with suppress(ImportError, OSError, RuntimeError):
            import llvmlite.binding

            return dict(llvmlite.binding.get_host_cpu_features())
        return {}

    def auxiliary_value(self, key: int) -> int:
        """Return the result of Linux's getauxval, or 0."""
        with suppress(OSError, AttributeError):
            getauxval = ctypes.CDLL(None).getauxval
            getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
            return int(getauxval(key))
        return 0

    def windows_has(self, feature: int) -> bool:
        """Return the result of Windows's IsProcessorFeaturePresent."""
        if sys.platform == "win32":
            return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(feature))
        return False

    def windows_name(self) -> str:
        """Return the CPU's name from the Windows registry."""
        if sys.platform == "win32":
            import winreg

            path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
            with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0])
        return ""

    def cores(self) -> int | None:
        """Return the number of physical cores."""
        import psutil

        with suppress(OSError):
            return psutil.cpu_count(logical=False)
        return None

    def allowed_threads(self) -> int:
        """Return the number of processors in this process's affinity mask."""
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        import psutil

        with suppress(AttributeError, OSError, psutil.Error):  # macOS has no affinity.
            return len(psutil.Process().cpu_affinity())
        return os.cpu_count() or 1

    def memory_bytes(self) -> int | None:
        """Return the size of physical memory from sysconf or psutil, or None if neither can tell."""
        # Unlike psutil, sysconf needs no /proc.
        with suppress(AttributeError, OSError, ValueError):
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        import psutil

        with suppress(OSError):
            return psutil.virtual_memory().total
        return None
