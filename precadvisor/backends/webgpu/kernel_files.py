"""Reads Linux's drm and kfd files about GPUs other than NVIDIA's. Any process may call it."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.backends.webgpu.adapter_info import AdapterInfo
from precadvisor.backends.webgpu.presence import event_field, render_nodes
from precadvisor.core.reading import read_system_file
from precadvisor.core.units import printable

# For amdgpu, i915 and xe: the file below the node, and what turns its number into base units.
_READINGS = {
    "clock_hz": (
        ("device/hwmon/*/freq1_input", 1),
        ("device/drm/card*/gt_act_freq_mhz", 1e6),
        ("device/tile0/gt0/freq0/act_freq", 1e6),
    ),
    "max_clock_hz": (("device/drm/card*/gt_RP0_freq_mhz", 1e6), ("device/tile0/gt0/freq0/rp0_freq", 1e6)),
    "power_watts": (("device/hwmon/*/power1_average", 1e-6), ("device/hwmon/*/power1_input", 1e-6)),
    "temperature_celsius": (("device/hwmon/*/temp1_input", 1e-3), ("device/hwmon/*/temp2_input", 1e-3)),
    "utilisation": (("device/gpu_busy_percent", 0.01),),
    "own_bytes": (("device/mem_info_vram_total", 1),),
    "shared_bytes": (("device/mem_info_gtt_total", 1),),
}
_LIVE = ("clock_hz", "power_watts", "temperature_celsius", "utilisation")


class KernelFiles(NamedTuple):
    """A reader of Linux's GPU files under `root`."""

    root: Path = Path("/")

    def nodes(self) -> list[Path]:
        """Return the GPUs' DRM render nodes."""
        return render_nodes(self.root)

    def may_open(self, pci_address: str) -> bool:
        """Return whether this user may open the GPU's device files."""
        files = [self.root / "dev/dri" / node.name for node in self._nodes_at(pci_address)]
        return all(os.access(file, os.R_OK | os.W_OK) for file in files)

    def gpus(self) -> list[AdapterInfo]:
        """Describe each GPU that is on the PCI bus."""
        compute = self._compute_nodes()
        return [
            _adapter_info(node, compute.get(node.name, {})) for node in self.nodes() if _pci_address(node)
        ]

    def readings(self, pci_address: str | None) -> dict[str, Any]:
        """Return the GPU's clock, power, temperature and utilisation, each None if unavailable."""
        for node in self._nodes_at(pci_address):
            # Reading a sensor would wake a laptop's GPU, and the daemon reads them every two seconds.
            if read_system_file(node / "device/power/runtime_status").strip() == "suspended":
                return dict.fromkeys(_LIVE) | {"utilisation": 0.0}
            return {name: _reading(node, name) for name in _LIVE}
        return dict.fromkeys(_LIVE)

    def _nodes_at(self, pci_address: str | None) -> list[Path]:
        """Return the render nodes of the GPU at a PCI address."""
        return [node for node in self.nodes() if pci_address and _pci_address(node) == pci_address]

    def _compute_nodes(self) -> dict[str, dict[str, int]]:
        """Return the kfd properties of AMD's GPUs, by the name of their render node."""
        found = {}
        for path in (self.root / "sys/class/kfd/kfd/topology/nodes").glob("*/properties"):
            lines = (line.partition(" ") for line in read_system_file(path).splitlines())
            properties = {name: _number(value) or 0 for name, _, value in lines}
            found[f"renderD{properties.get('drm_render_minor')}"] = properties
        return found


THIS_KERNEL = KernelFiles()


def _pci_address(node: Path) -> str:
    """Return the PCI address of a sysfs device, without its function number."""
    return event_field(node, "PCI_SLOT_NAME").partition(".")[0]


def _adapter_info(node: Path, compute: dict[str, int]) -> AdapterInfo:
    """Build an `AdapterInfo` from a render node and its kfd properties."""
    simds, simds_in_unit = compute.get("simd_count"), compute.get("simd_per_cu")
    memory, shared = _reading(node, "own_bytes"), _reading(node, "shared_bytes")
    return AdapterInfo(
        vendor_id=_number(read_system_file(node / "device/vendor")) or 0,
        name=printable(read_system_file(node / "device/product_name").strip()) or None,
        device_id=_number(read_system_file(node / "device/device")),
        pci_address=_pci_address(node),
        target=_target(compute.get("gfx_target_version", 0)),
        compute_units=simds // simds_in_unit if simds and simds_in_unit else None,
        memory_bytes=int(memory) if memory else None,
        shared_bytes=int(shared) if shared else None,
        max_clock_hz=1e6 * compute.get("max_engine_clk_fcompute", 0) or _reading(node, "max_clock_hz"),
    )


def _target(version: int) -> str | None:
    """Convert kfd's gfx_target_version to a name: 90010 is gfx90a."""
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None


def _reading(node: Path, name: str) -> float | None:
    """Read a GPU value such as "clock_hz" or "power_watts" from sysfs, or return None if no file has it.

    `node` is the GPU's DRM render node, and `name` is a key of `_READINGS`.
    """
    for pattern, unit in _READINGS[name]:
        for path in sorted(node.glob(pattern)):
            if (number := _number(read_system_file(path))) is not None:
                return float(number * unit)
    return None


def _number(text: str) -> int | None:
    """Parse a decimal or hexadecimal integer, or return None."""
    try:
        return int(text, 0)
    except ValueError:
        return None
