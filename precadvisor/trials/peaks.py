"""Measures the peak rates of this machine's devices with microkernels, or reads them from the store."""

from collections.abc import Sequence
from dataclasses import replace

from precadvisor.core.devices import Device
from precadvisor.core.restore import restore
from precadvisor.core.results import DISTURBED, Finding
from precadvisor.trials.fingerprint import device_identity
from precadvisor.trials.machine import Machine

_MEASURED = ("peaks", "bandwidth_bytes_per_second", "one_thread_bandwidth_bytes_per_second", "launch_seconds")


def with_peaks(machine: Machine, devices: Sequence[Device]) -> list[Device]:
    """Return the devices with their peak arithmetic and memory rates, from the store or measured now.

    A device that may not be measured, such as a busy one, gets estimates from the device database.
    """
    unknown = [device for device in devices if not _known(machine, device)]
    barred = [device for device in unknown if not machine.may_measure(device)]
    if allowed := [device for device in unknown if device not in barred]:
        _probe(machine, allowed)
    if barred:
        machine.refresh = False  # What cannot be measured again is better old than guessed.
    return [_known(machine, d) or (_estimated(d) if d in barred else d) for d in devices]


def _known(machine: Machine, device: Device) -> Device | None:
    """Return the device with the peaks that were already measured, or None if there are none."""
    if device.id not in machine.probed and (
        entry := machine.recall("peaks", device_identity(device), device=device)
    ):
        machine.note(*restore(list[Finding], entry.value["findings"]))
        stored = restore(Device, entry.value["device"])
        measured = {name: getattr(stored, name) for name in _MEASURED if hasattr(stored, name)}
        machine.probed[device.id] = replace(device, **measured)
    return machine.probed.get(device.id)


def _estimated(device: Device) -> Device:
    """Return the device with peaks estimated from the database."""
    from precadvisor.catalog.targets import with_database_peaks

    return with_database_peaks(device)[0]


def _probe(machine: Machine, devices: Sequence[Device]) -> None:
    """Measure the devices' peak arithmetic and memory rates with microbenchmarks, and store the results."""
    workers = machine.workers
    if not workers.take_turn():
        machine.note_failure("probe", "another process was measuring all the while")
        return
    devices = [device for device in devices if not _known(machine, device)]
    # Compiling overlaps; timing must not.
    for preparation in [workers.start(d.kind, "prepare_probe", d, device=d) for d in devices]:
        workers.report("compiling microkernels")
        machine.collect(preparation, "compile the microkernels")
    for device in devices:
        workers.report(f"probing {device.name}")
        stages, findings, finished = machine.collect(
            workers.start(device.kind, "probe", device), f"probe {device.id}"
        )
        probed = machine.probed[device.id] = stages[-1] if stages else device
        if finished and probed.peaks:
            quiet = all(finding.rule != DISTURBED for finding in findings)
            machine.keep(
                "peaks", device_identity(device), "", {"device": probed, "findings": findings}, lasting=quiet
            )
