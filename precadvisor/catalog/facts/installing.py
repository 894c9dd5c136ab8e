"""The command that installs a library for a device, its driver and its JetPack."""

from collections.abc import Callable
from typing import Any

from precadvisor.catalog.facts.toolchains import last_tensorrt
from precadvisor.core.devices import Device, Gpu, has_cuda
from precadvisor.core.resources import DATABASE, read_toml
from precadvisor.core.units import version_numbers

_PATH = DATABASE / "installing.toml"


def install_command(library: str, device: Device) -> str:
    """Return the command that installs a library for the device.

    If the library is for GPUs and the device is not one, the command suits a new GPU and driver.
    """
    hints = (row for row in read_toml(_PATH)["hint"] if library in row["libraries"])
    command: str = next(row["command"] for row in hints if _holds(row, device))
    last = last_tensorrt(device.compute_capability) if device.compute_capability else None
    return command.format(library=library, cuda=newest_cuda(device), last_tensorrt=last and last.version)


def _holds(hint: dict[str, Any], device: Device) -> bool:
    """Return whether the device meets every condition of a row of installing.toml."""
    gpu = device if has_cuda(device) else None
    checks: dict[str, Callable[[Any], object]] = {
        "kind": lambda kind: device.kind == kind,
        "gfx_target": lambda targets: device.gfx_target in targets,
        "jetpack": lambda releases: gpu and any(f"{_jetpack(gpu)}.".startswith(f"{r}.") for r in releases),
        "cuda_below": lambda release: newest_cuda(device) < release,
        "capability_below": lambda capability: gpu and gpu.capability < version_numbers(capability),
    }
    return all(check(hint[condition]) for condition, check in checks.items() if condition in hint)


def _driver_cuda(gpu: Gpu) -> int | None:
    """Return the major CUDA release that the GPU's driver supports, if that is known."""
    return next(iter(version_numbers(gpu.cuda_version or "")), None)


def _jetpack(gpu: Gpu) -> str | None:
    """Return a Jetson's JetPack release: as detected, or else as its driver or its GPU suggests.

    A container may lack the file that names the release, and a Jetson that is only named has no driver.
    """
    rows = read_toml(_PATH)["jetpack"]
    usual = [row["release"] for row in rows if gpu.compute_capability in row["usual_on"]]
    by_driver = [row["release"] for row in rows if row["cuda"] == _driver_cuda(gpu)]
    return gpu.jetpack or ((by_driver or usual)[0] if usual else None)


def newest_cuda(device: Device) -> int:
    """Return the newest major CUDA release that the GPU, its driver and its JetPack all support."""
    table = read_toml(_PATH)
    if not has_cuda(device):
        return int(table["cuda"][0]["release"])
    limits = [
        row["release"]
        for row in table["cuda"]
        if device.capability >= version_numbers(row["from_capability"])
    ]
    jetpack = (_jetpack(device) or "").partition(".")[0]
    bundled = [row["cuda"] for row in table["jetpack"] if row["release"] == jetpack]
    return int(min(limits[0], *bundled, _driver_cuda(device) or limits[0]))
