"""Decides when the daemon must not measure. Each function returns the reason as a finding, or None."""

from precadvisor.backends import backend_of
from precadvisor.core.devices import Device
from precadvisor.core.errors import NeedsWorker
from precadvisor.core.results import Finding


def object_if_busy(device: Device) -> Finding | None:
    """Return a warning if other programs are using the device, or None if it may be measured."""
    if not (busy := backend_of(device).busy(device)):
        return None
    outcome = "nothing was measured; the answer is from stored results, or is an estimate"
    return Finding(
        "gpu-busy", "warning", f"On {device.id} {busy}, so {outcome}.", "Ask again when the GPU is idle."
    )


def object_unless_idle(device: Device) -> Finding | None:
    """Return the reason not to measure the device in the background, or None if it may be measured.

    A GPU must be known to be idle, so one whose driver reports no utilisation is refused too.
    """
    backend = backend_of(device)
    if backend.accelerator and backend.read_state(device)[1].get("utilisation") is None:
        message = f"The driver does not show whether {device.id} is idle, so it is measured only when asked."
        return Finding("gpu-load-unknown", "info", message, "Ask a question, or probe it, when it is idle.")
    return object_if_busy(device)


def object_always(excuse: str | None, device: Device) -> Finding:
    """Return a warning that gives `excuse` as the reason for not measuring.

    With no excuse, raise `NeedsWorker`, so that the caller queues a measurement.
    """
    if excuse is None:
        raise NeedsWorker(f"{device.id} has not been measured yet")
    message = f"{excuse}, so the answer is from the results stored so far, or is an estimate."
    return Finding("measurement-pending", "warning", message, "Ask again later.")
