"""The GPUs that PyTorch reaches. AMD's for data centres have no Vulkan, so nothing else lists them."""

import platform
import sys
from collections.abc import Iterator
from importlib import util
from pathlib import Path
from typing import Any

from precadvisor.backends.choices import asked_for
from precadvisor.backends.webgpu.adapter_info import AMD, APPLE, INTEL, NVIDIA, AdapterInfo
from precadvisor.core.units import printable

# A build for ROCm calls its devices "cuda", so only its files tell it from NVIDIA's.
_KINDS_BY_FILE = {"*torch_cuda.*": "gpu", "*torch_hip.*": "amd-gpu", "*torch_xpu.*": "intel-gpu"}


def kinds_of_torch() -> tuple[str, ...]:
    """Return the kinds of device that the installed PyTorch is built for, without importing it."""
    spec, asked = util.find_spec("torch"), asked_for()
    if spec is None or spec.origin is None:
        return ()
    files = Path(spec.origin).parent / "lib"
    kinds = ["cpu", *(kind for pattern, kind in _KINDS_BY_FILE.items() if any(files.glob(pattern)))]
    if sys.platform == "darwin" and platform.machine() == "arm64":
        kinds.append("apple-gpu")
    if "software" in asked or ("nvidia" in asked and "gpu" in kinds):
        kinds.append("other-gpu")
    return tuple(kinds)


def torch_gpus() -> Iterator[AdapterInfo]:
    """Yield the GPUs that PyTorch lists, other than those of our CUDA back end.

    Importing torch takes seconds, so it is imported only if its build can use such GPUs.
    """
    kinds = kinds_of_torch()
    if "amd-gpu" in kinds or ("gpu" in kinds and "nvidia" in asked_for()):
        yield from _listed("cuda", AMD if "amd-gpu" in kinds else NVIDIA)
    if "intel-gpu" in kinds:
        yield from _listed("xpu", INTEL)
    if "apple-gpu" in kinds and _module("mps").device_count():
        limit = getattr(_module("mps"), "recommended_max_memory", lambda: None)()  # From torch 2.5.
        yield AdapterInfo(APPLE, shared_bytes=limit, integrated=True, has_fp64=False, torch_device="mps")


def _module(family: str) -> Any:
    """Import torch, and return torch.cuda, torch.xpu or torch.mps."""
    import torch

    return getattr(torch, family)


def _listed(family: str, vendor_id: int) -> Iterator[AdapterInfo]:
    """Yield the GPUs that `torch.cuda` or `torch.xpu` lists. `family` is "cuda" or "xpu"."""
    module = _module(family)
    for index in range(module.device_count() if module.is_available() else 0):
        yield _adapter_info(module.get_device_properties(index), vendor_id, f"{family}:{index}")


def _adapter_info(properties: Any, vendor_id: int, torch_device: str) -> AdapterInfo:
    """Convert PyTorch's device properties to an `AdapterInfo`."""

    def given(name: str) -> Any:
        """Return a property, or None if this build of PyTorch lacks it."""
        return getattr(properties, name, None)

    bus = given("pci_domain_id"), given("pci_bus_id"), given("pci_device_id")
    integrated = given("is_integrated_gpu" if vendor_id == INTEL else "is_integrated")
    return AdapterInfo(
        vendor_id=vendor_id,
        name=printable(properties.name),
        device_id=given("device_id") or None,
        pci_address=None if None in bus else "{:04x}:{:02x}:{:02x}".format(*bus),
        target=given("gcnArchName").partition(":")[0] if vendor_id == AMD else None,
        memory_bytes=properties.total_memory,
        integrated=None if integrated is None else bool(integrated),
        driver_version=given("driver_version"),
        has_fp64=None if given("has_fp64") is None else bool(given("has_fp64")),
        torch_device=torch_device,
    )
