"""Detects this machine's devices, or reads them from the store, and selects the one that the user named."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from precadvisor.backends import BACKENDS, HOST
from precadvisor.backends.base import Backend
from precadvisor.core.devices import Device
from precadvisor.core.errors import BadInput
from precadvisor.core.results import Finding
from precadvisor.core.units import quote
from precadvisor.libraries import LIBRARIES
from precadvisor.trials.installations import find_libraries
from precadvisor.trials.machine import DAY, Machine

_NO_NVIDIA_DRIVER = "no-gpu-driver"
_ACCELERATORS = [backend for backend in dict.fromkeys(BACKENDS.values()) if backend.accelerator]


def find_devices(machine: Machine, *kinds: str) -> list[Device]:
    """Return all devices of the back ends for those kinds. The back ends are asked in parallel."""
    backends = dict.fromkeys(BACKENDS[kind] for kind in kinds)
    asked = [backend for backend in backends if backend.may_have_devices()]
    _detect(machine, [backend.kind for backend in asked])
    return [device for backend in asked for device in _numbered(machine, backend)]


def _detect(machine: Machine, kinds: Sequence[str]) -> None:
    """Fill `machine.detected` with the devices of those kinds, from the cache or else by worker processes."""
    if not all(machine.recall_devices(kind) for kind in kinds):
        with machine.workers.looking():
            unknown = [kind for kind in kinds if not machine.recall_devices(kind)]
            for kind, results in {
                kind: machine.workers.start(kind, "detect", kind) for kind in unknown
            }.items():
                _receive(machine, kind, results)


def _numbered(machine: Machine, backend: Backend) -> list[Device]:
    """Return a back end's devices, renumbered after another's if both use one prefix, as in "gpu:1"."""
    devices = machine.detected[backend.kind]
    if not (devices and backend.numbered_after):
        return devices
    earlier = find_devices(machine, backend.numbered_after)
    machine.withdraw(_NO_NVIDIA_DRIVER)  # It says that there is only the CPU.
    first = max((int(device.id.partition(":")[2]) + 1 for device in earlier), default=0)
    return [replace(d, id=f"{backend.numbered_after}:{number}") for number, d in enumerate(devices, first)]


def _receive(machine: Machine, kind: str, results: Iterator[Any]) -> None:
    """Collect a detection worker's devices and findings, and store them if it finished."""
    backend = BACKENDS[kind]
    machine.workers.report(f"asking {backend.source}")
    devices, findings, finished = machine.collect(results, f"ask {backend.source}", backend.detection_fix)
    machine.detected[kind] = devices or list(filter(None, [backend.undetected]))
    if finished:
        # A driver's fault may be fixed at any moment, without a trace in the fingerprint.
        healthy = all(finding.severity == "info" for finding in findings)
        machine.keep(
            "devices", machine.fingerprint, kind, {"devices": devices, "findings": findings}, lasting=healthy
        )
        for stale in ("devices", "library"):
            machine.store.forget(stale, before=time.time() - DAY)


def select_device(machine: Machine, text: str, libraries: Collection[str] = LIBRARIES) -> Device:
    """Return the local device that the text names. Raises `BadInput` if there is none.

    For "auto", `libraries` are those that may do the work.
    """
    name = text.lower()
    if name == "auto":
        return _automatic(machine, libraries)
    for backend in (HOST, *_ACCELERATORS):
        named = backend.named(name, find_devices(machine, backend.kind)) if backend.claims(name) else []
        if len(named) == 1:
            return named[0]
    accelerators = find_devices(machine, *(backend.kind for backend in _ACCELERATORS))
    accepted = ["auto", HOST.kind, *(f"{device.id} ({device.name})" for device in accelerators)]
    why = "".join(f" {finding.message}" for finding in machine.findings[:1])
    raise BadInput(f"no device {quote(text)} on this machine; choose from {', '.join(accepted)}.{why}")


def _automatic(machine: Machine, libraries: Collection[str]) -> Device:
    """Choose the device for "auto": the first accelerator that one of `libraries` is installed for.

    Failing that, return one that is worth installing a library for, or else the CPU.
    """
    kinds = {kind for name in libraries for kind in LIBRARIES[name].kinds}
    backends = [b for b in _ACCELERATORS if {b.kind, *b.more_kinds} & kinds and b.may_have_devices()]
    unusable = []
    for backend, device in _devices_of(machine, backends):
        if device.kind in kinds:
            no_choice = backends == [backend] and backend.worth_installing_for
            if no_choice or _is_usable(machine, device, libraries):
                return device
            unusable.append((backend, device))
    for backend, device in unusable:
        if backend.worth_installing_for or HOST.kind not in kinds:
            return device
    machine.note(*(_passed_over(device) for _, device in unusable[:1]))
    return find_devices(machine, HOST.kind)[0]


def _devices_of(machine: Machine, backends: Collection[Backend]) -> Iterator[tuple[Backend, Device]]:
    """Yield each back end's devices lazily, so that a later back end is asked only if needed."""
    for backend in backends:
        yield from ((backend, device) for device in find_devices(machine, backend.kind))


def _is_usable(machine: Machine, device: Device, libraries: Collection[str]) -> bool:
    """Return whether any of the libraries is installed and can run on the device."""
    names = [name for name in libraries if device.kind in LIBRARIES[name].kinds]
    found = find_libraries(machine, [name for name in names if LIBRARIES[name].sees(device)], device.kind)
    return any(installation and device.kind in installation.kinds for installation in found.values())


def _passed_over(device: Device) -> Finding:
    """Explain that the answer is for the CPU although the machine has this GPU."""
    message = f"This is for the CPU, as no installed library can do the work on the {device.name}."
    return Finding("gpu-passed-over", "info", message, f"--device {device.id} says what it would gain.")
