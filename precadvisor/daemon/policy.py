"""When the daemon does not measure: beside real work, or while it answers from the store alone."""

from precadvisor.backends import backend_of
from precadvisor.core.devices import Device
from precadvisor.core.errors import NeedsWorker
from precadvisor.core.results import Finding


def object_if_busy(device: Device) -> Finding | None:
    if not (busy := backend_of(device).busy(device)):
        return None
    outcome = "nothing was measured; the answer is from stored results, or is an estimate"
    return Finding(
        "gpu-busy", "warning", f"On {device.id} {busy}, so {outcome}.", "Ask again when the GPU is idle."
    )


def object_unless_idle(device: Device) -> Finding | None:
    """Object to measuring that nobody asked for, unless the GPU's driver shows that it is idle."""
    backend = backend_of(device)
    if backend.accelerator and backend.read_state(device)[1].get("utilisation") is None:
        message = f"The driver does not show whether {device.id} is idle, so it is measured only when asked."
        return Finding("gpu-load-unknown", "info", message, "Ask a question, or probe it, when it is idle.")
    return object_if_busy(device)


def object_always(excuse: str | None, device: Device) -> Finding:
    """Without an excuse for an estimate, it raises."""
    if excuse is None:
        raise NeedsWorker(f"{device.id} has not been measured yet")
    message = f"{excuse}, so the answer is from the results stored so far, or is an estimate."
    return Finding("measurement-pending", "warning", message, "Ask again later.")
