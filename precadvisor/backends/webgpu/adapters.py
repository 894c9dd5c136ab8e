"""The GPUs that WebGPU reaches, through wgpu."""

import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from precadvisor.backends.choices import asked_for
from precadvisor.backends.webgpu.adapter_info import AMD, APPLE, INTEL, NVIDIA, AdapterInfo
from precadvisor.core.units import printable

_APIS = ("Metal", "Vulkan", "D3D12", "OpenGL")  # The best first: wgpu's Direct3D has no FP16 by default.
_MAKERS = {"apple": APPLE, "amd": AMD, "radeon": AMD, "intel": INTEL, "nvidia": NVIDIA}
_OPEN_NVIDIA_DRIVER = "nvk"  # It has no CUDA.


@cache
def all_adapters() -> Sequence[Any]:
    """List wgpu's adapters. A GPU appears once for each API and driver."""
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    apis = ["Metal"] if sys.platform == "darwin" else ["Vulkan", "DX12"]
    if "opengl" in asked_for():
        apis.append("GL")
    with suppress(RuntimeError):  # The caller has started wgpu in its own way.
        set_instance_extras(backends=apis, flags=["Empty"])
    return list(wgpu.gpu.enumerate_adapters_sync())


def webgpu_gpus(adapters: Sequence[Any], asked: Collection[str]) -> list[AdapterInfo]:
    """Describe each GPU that wgpu lists once, through its best graphics API.

    `asked` has the options in PRECADVISOR_WEBGPU, which admit NVIDIA, OpenGL and software adapters.
    """
    usable = [(index, adapter) for index, adapter in enumerate(adapters) if _is_wanted(adapter.info, asked)]
    usable.sort(key=lambda pair: _APIS.index(pair[1].info["backend_type"]))
    found: list[AdapterInfo] = []
    drivers: dict[tuple[int, int | None], tuple[str, str]] = {}
    for index, adapter in usable:
        seen, driver = _adapter_info(index, adapter), (adapter.info["backend_type"], adapter.info["vendor"])
        # OpenGL gives no device id, so it counts only for a maker of which nothing else is listed.
        repeated = seen.api == "OpenGL" and any(other.vendor_id == seen.vendor_id for other in found)
        if drivers.setdefault((seen.vendor_id, seen.device_id), driver) == driver and not repeated:
            found.append(seen)
    return found


def _is_wanted(info: Any, asked: Collection[str]) -> bool:
    """Return whether to use a wgpu adapter. NVIDIA, OpenGL and software ones must be named in `asked`."""
    if info["backend_type"] not in _APIS or (info["backend_type"] == "OpenGL" and "opengl" not in asked):
        return False
    if info["adapter_type"] == "CPU":
        return "software" in asked
    has_cuda_twin = _vendor_id(info) == NVIDIA and info["vendor"].lower() != _OPEN_NVIDIA_DRIVER
    return "nvidia" in asked or not has_cuda_twin


def _vendor_id(info: Any) -> int:
    """Return the adapter's PCI vendor id, or infer it from the name, as Metal gives none."""
    named = (vendor for word, vendor in _MAKERS.items() if word in info["device"].lower())
    return int(info["vendor_id"] or next(named, 0))


def _adapter_info(index: int, adapter: Any) -> AdapterInfo:
    """Convert a wgpu adapter to an `AdapterInfo`."""
    info, software = adapter.info, adapter.info["adapter_type"] == "CPU"
    return AdapterInfo(
        vendor_id=_vendor_id(info),
        name=printable(info["device"]),
        device_id=info["device_id"] or None,
        integrated=info["adapter_type"] != "DiscreteGPU",
        software=software,
        driver_version=printable(info["description"]) or None,
        api=info["backend_type"],
        adapter=index,
        # An API may lack a type that the chip has, so only a yes counts.
        has_fp64="shader-f64" in adapter.features or None,
    )
