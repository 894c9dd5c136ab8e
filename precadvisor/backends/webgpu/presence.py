"""A quick check for GPUs other than NVIDIA's. Every answer runs it, so it imports little."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from precadvisor.core.reading import read_system_file

# A Jetson's driver has gone by several names. A node without a driver is the kernel's software device.
_IGNORED_DRIVERS = ("nvidia", "nv_", "tegra", "drm", "vgem", "faux")
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
# Under WSL there are no drm files. These are the runtimes of AMD and Intel for it.
_WSL_RUNTIMES = ("/opt/rocm", "/usr/lib/x86_64-linux-gnu/libze_intel_gpu.so.1")


def may_have_other_gpus() -> bool:
    """Return whether the operating system lists a GPU that is not NVIDIA's."""
    if sys.platform == "win32":
        return any("ven_" in maker and "ven_10de" not in maker for maker in _windows_makers())
    if os.path.exists("/dev/dxg"):
        return any(map(os.path.exists, _WSL_RUNTIMES))
    return sys.platform == "darwin" or bool(render_nodes(Path("/")))


def render_nodes(root: Path) -> list[Path]:
    """Return Linux's DRM render nodes that belong to GPUs other than NVIDIA's.

    A container sees every GPU of its host in /sys, and only its own in /dev.
    """
    nodes = sorted((root / "sys/class/drm").glob("renderD*"))
    return [node for node in nodes if (root / "dev/dri" / node.name).exists() and _is_other_makers(node)]


def _is_other_makers(node: Path) -> bool:
    """Return whether a render node is a real GPU's, and its driver is not NVIDIA's."""
    driver = event_field(node, "DRIVER")
    return bool(driver) and not driver.startswith(_IGNORED_DRIVERS)


def event_field(node: Path, name: str) -> str:
    """Return a field of a render node's uevent file, or ""."""
    lines = (line.partition("=") for line in read_system_file(node / "device/uevent").splitlines())
    return next((value.strip() for key, _, value in lines if key == name), "")


def _windows_makers() -> list[str]:
    """Return the PCI id strings of the display adapters in the Windows registry."""
    makers: list[str] = []
    if sys.platform == "win32":
        import winreg

        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _DISPLAY_ADAPTERS) as adapters:
            for index in range(winreg.QueryInfoKey(adapters)[0]):
                with suppress(OSError), winreg.OpenKey(adapters, winreg.EnumKey(adapters, index)) as adapter:
                    makers.append(str(winreg.QueryValueEx(adapter, "MatchingDeviceId")[0]).lower())
    return makers
