"""Reads the devices' current state from NVML and the system, without CUDA."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from precadvisor.backends import BACKENDS, backend_of
from precadvisor.core.devices import LIVE_FIELDS, Device
from precadvisor.trials.fingerprint import device_identity, machine_fingerprint


class Live(NamedTuple):
    """One reading of all the devices' state."""

    readings: Mapping[str, Mapping[str, Any]]  # By the device's id.
    environment: tuple[object, ...]  # Changes with the driver, the libraries and the number of GPUs.
    altered: frozenset[str]  # How GPUs now differ from when they were detected.
    time: float


def read_live(devices: Sequence[Device]) -> Live:
    """Read each device's clock, power, temperature and load, and note any that has changed."""
    readings, altered = {}, set()
    for device in devices:
        now, readings[device.id] = backend_of(device).read_state(device)
        if _state_key(now) != _state_key(device):
            altered.add(_state_key(now))
    environment = machine_fingerprint(), *(backend.count() for backend in BACKENDS.values())
    return Live(readings, environment, frozenset(altered), time.monotonic())


def _state_key(device: Device) -> str:
    """Return a key that changes when a device gets a new power limit or mode, or stops answering."""
    return f"{device_identity(device)} {any(getattr(device, name, None) is not None for name in LIVE_FIELDS)}"
