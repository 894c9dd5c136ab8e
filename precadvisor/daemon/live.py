"""What the devices are doing now, from NVML and the system. No CUDA is involved."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from precadvisor.backends import BACKENDS, backend_of
from precadvisor.core.devices import LIVE_FIELDS, Device
from precadvisor.trials.fingerprint import device_identity, machine_fingerprint


class Live(NamedTuple):
    readings: Mapping[str, Mapping[str, Any]]  # By the device's id.
    surroundings: tuple[object, ...]  # Changes with the driver, the libraries and the number of GPUs.
    altered: frozenset[str]  # How GPUs now differ from when they were detected.
    time: float


def read_live(devices: Sequence[Device]) -> Live:
    readings, altered = {}, set()
    for device in devices:
        now, readings[device.id] = backend_of(device).read_state(device)
        if _condition(now) != _condition(device):
            altered.add(_condition(now))
    surroundings = machine_fingerprint(), *(backend.count() for backend in BACKENDS.values())
    return Live(readings, surroundings, frozenset(altered), time.monotonic())


def _condition(device: Device) -> str:
    """A new power limit or mode changes the identity, and a lost GPU stops answering."""
    return f"{device_identity(device)} {any(getattr(device, name, None) is not None for name in LIVE_FIELDS)}"
