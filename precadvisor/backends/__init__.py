"""The back ends, which hold all that is particular to each kind of device."""

from precadvisor.backends.base import Backend
from precadvisor.backends.cpu import CpuBackend
from precadvisor.backends.cuda import CudaBackend
from precadvisor.backends.webgpu import WebGpuBackend
from precadvisor.core.devices import Device

HOST: Backend = CpuBackend()
_IN_ORDER: tuple[Backend, ...] = (HOST, CudaBackend(), WebGpuBackend())
BACKENDS = {kind: backend for backend in _IN_ORDER for kind in (backend.kind, *backend.more_kinds)}


def backend_of(device: Device) -> Backend:
    """Return the back end for the device's kind, or a neutral one if the kind is unknown."""
    return BACKENDS.get(device.kind) or Backend()


def is_local_device(text: str) -> bool:
    """Return whether the text has the form of a local device's name, such as "cpu" or "cuda:1"."""
    return text.lower() == "auto" or any(backend.claims(text.lower()) for backend in BACKENDS.values())
