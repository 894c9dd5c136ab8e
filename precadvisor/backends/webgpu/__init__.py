"""The back end for GPUs without CUDA. WebGPU probes them, and each library reaches them in its own way."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from precadvisor.backends.base import BUSY_SHARE, BackendFor, Probe
from precadvisor.backends.choices import asked_for
from precadvisor.backends.webgpu.presence import may_have_other_gpus
from precadvisor.core.devices import OTHER_GPU_KINDS, Device, Gpu
from precadvisor.core.units import format_seconds

if TYPE_CHECKING:
    from precadvisor.backends.memory import Memory
    from precadvisor.core.results import Finding

_UNITS = {"amd-gpu": "compute units", "intel-gpu": "Xe cores", "apple-gpu": "cores"}
_MAKERS = {"xpu": "intel-gpu", "mps": "apple-gpu"}
_READINGS, _SECONDS_BETWEEN_READINGS = 5, 0.05


class WebGpuBackend(BackendFor[Gpu]):
    """The back end that detects and probes AMD's, Intel's, Apple's and other GPUs."""

    kind = "other-gpu"
    more_kinds = OTHER_GPU_KINDS
    numbered_after = "gpu"
    worth_installing_for = False  # Most are a processor's own, and no faster than its cores.
    source = "WebGPU and PyTorch about GPUs"
    detection_fix = "Run vulkaninfo, and import torch. If one hangs or fails too, reinstall the GPU's driver."
    speed_variables = ("HSA_OVERRIDE_GFX_VERSION", "HIPBLASLT_ALLOW_TF32", "PYTORCH_TUNABLEOP_ENABLED")

    def may_have_devices(self) -> bool:
        """Return whether PRECADVISOR_WEBGPU is set, or the system lists a GPU that is not NVIDIA's."""
        return bool(asked_for()) or may_have_other_gpus()

    def claims(self, name: str) -> bool:
        """Return whether a name is of the form "gpu:N", or one of PyTorch's device names."""
        return bool(re.fullmatch(r"(gpu|xpu|mps|cuda)(:[0-9]{1,4})?", name))

    def matches(self, name: str, device: Gpu) -> bool:
        """Return whether the name is the device's id, or PyTorch's name for it."""
        return _numbered(name) in (device.id, self.place(device))

    def named(self, name: str, devices: Sequence[Gpu]) -> list[Device]:
        """Return the devices that a name means. Without PyTorch, "xpu:1" is Intel's second GPU."""
        if any(device.torch_device for device in devices) or not (kind := _MAKERS.get(name[:3])):
            return super().named(name, devices)
        number = int(_numbered(name).partition(":")[2])
        makers_gpus: list[Device] = [device for device in devices if device.kind == kind]
        return makers_gpus[number : number + 1]

    def place(self, device: Gpu) -> str:
        """Return PyTorch's name for the GPU, or else its id."""
        place = device.torch_device or device.id
        return place if place == "cpu" else _numbered(place)

    def identity(self, device: Gpu) -> Sequence[object]:
        """Return the GPU's API, PCI address, compute units and PyTorch name, to key its cached results."""
        return device.api, device.pci_address, device.compute_units, device.torch_device

    def facts(self, device: Gpu) -> Sequence[object]:
        """Return short descriptions of the GPU, such as "32 Xe cores", for `precadvisor probe` to print."""
        return [
            device.gfx_target,
            device.compute_units and f"{device.compute_units} {_UNITS.get(device.kind, 'units')}",
            device.max_clock_hz and f"up to {device.max_clock_hz / 1e6:.0f} MHz",
            device.integrated and "shares the host's memory",
            device.api,
            device.driver_version and f"driver {device.driver_version}",
            device.torch_device and f'"{device.torch_device}" in PyTorch',
            device.tensor_precisions and f"matrix units for {' '.join(device.tensor_precisions)}",
            device.launch_seconds and f"launch {format_seconds(device.launch_seconds)}",
        ]

    def versions(self, device: Gpu) -> dict[str, str | None]:
        """Return the API through which the GPU is reached, and its driver's version."""
        return {"through": device.api, "driver": device.driver_version}

    def busy(self, device: Gpu) -> str | None:
        """Return a phrase that says how busy other programs keep the GPU, or None if it is free.

        It counts as busy only if five readings in a row say so. Only AMD's driver reports utilisation.
        """
        for _ in range(_READINGS):
            if (share := self.read_state(device)[1]["utilisation"] or 0) <= BUSY_SHARE:
                return None
            time.sleep(_SECONDS_BETWEEN_READINGS)
        return f"other programs kept the GPU {share:.0%} busy"

    def read_state(self, device: Gpu) -> tuple[Device, dict[str, Any]]:
        """Return the GPU updated with the kernel driver's live readings, and those readings by name."""
        from precadvisor.backends.webgpu.kernel_files import THIS_KERNEL

        readings = THIS_KERNEL.readings(device.pci_address)
        return replace(device, **readings), readings

    def is_idle(self, device: Gpu) -> bool:
        """Return whether the driver does not report the GPU as busy. Only AMD's reports it."""
        return self.busy(device) is None

    def detect(self) -> Iterator[Device | Finding]:
        """Yield this machine's GPUs that have no CUDA, and a finding for each problem."""
        from precadvisor.backends.webgpu.detect import detect_gpus

        return detect_gpus()

    def open_probe(self, device: Gpu) -> Probe:
        """Return the probe that measures the GPU's peaks through WebGPU and PyTorch."""
        from precadvisor.backends.webgpu.probe import WebGpuProbe

        return WebGpuProbe(device)

    def open_memory(self, device: Gpu) -> Memory:
        """Return a `TorchMemory` if PyTorch reaches the GPU, and otherwise plain host memory."""
        from precadvisor.backends.cpu.memory import HostMemory
        from precadvisor.backends.webgpu.memory import TorchMemory

        return TorchMemory(device) if device.torch_device else HostMemory(device)


def _numbered(name: str) -> str:
    """Add ":0" to a device name that has no number."""
    return name if ":" in name else f"{name}:0"
