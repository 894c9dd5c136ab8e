"""The findings that say why an NVIDIA GPU cannot be used, and how to fix that."""

import os
from pathlib import Path

from precadvisor.backends.cuda import nvml
from precadvisor.backends.cuda.route import BrokenDriverError, CudaError
from precadvisor.core.reading import read_system_file
from precadvisor.core.resources import DATABASE, read_toml
from precadvisor.core.results import Finding
from precadvisor.core.units import quote, tidy_message

_NO_DEVICE = 100
_INVALID_DEVICE = 101
_REINSTALL = "Run nvidia-smi. If it fails too, reboot, and then reinstall the NVIDIA driver."
NO_DRIVER = Finding("no-gpu-driver", "info", "There is no NVIDIA driver, so only the CPU can be measured.")


def no_driver(pci: Path = Path("/sys/bus/pci/devices")) -> Finding:
    """Return the finding that there is no NVIDIA driver. It says so if the PCI bus has an NVIDIA GPU."""
    for device in pci.glob("*"):
        vendor, kind = (read_system_file(device / name) for name in ("vendor", "class"))
        if vendor.startswith("0x10de") and kind.startswith("0x03"):  # NVIDIA's, and a display controller.
            message = "This machine has an NVIDIA GPU but no driver for it, so only the CPU can be measured."
            return Finding("gpu-without-driver", "info", message, "Install the NVIDIA driver.")
    return NO_DRIVER


def driver_fault(error: CudaError | BrokenDriverError) -> Finding:
    """Report why the driver failed to start."""
    if isinstance(error, BrokenDriverError):
        cause, fix = f"the CUDA library is broken ({tidy_message(str(error))})", _REINSTALL
    elif error.code in (_NO_DEVICE, _INVALID_DEVICE) and (hidden := hidden_gpus(visible=0)):
        return hidden
    else:
        rows = read_toml(DATABASE / "cuda_errors.toml")["error"]
        known = ((row["cause"], row["fix"]) for row in rows if error.code in row["codes"])
        cause, fix = next(known, (f"the NVIDIA driver does not work ({error})", _REINSTALL))
    return Finding("gpu-driver-fault", "warning", f"No GPU can be used: {cause}.", fix)


def hidden_gpus(visible: int) -> Finding | None:
    """Return a finding about the GPUs that CUDA_VISIBLE_DEVICES hides, or None if it hides none.

    `visible` is the number of GPUs that CUDA lists.
    """
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return None
    present = nvml.ask("nvmlDeviceGetCount")  # NVML ignores the variable.
    if present is None and visible == 0 and setting.strip() != "0":
        which = "every GPU"
    elif present and present > visible:
        which = f"{present - visible} of {present} GPUs" if visible else "every GPU"
    else:
        return None
    message = f"CUDA_VISIBLE_DEVICES={quote(setting)} hides {which}."
    return Finding("gpus-hidden", "info", message, "Unset it to use them.")


def lost_gpu(gpu_id: str, reason: object) -> Finding:
    """Report a GPU that no longer responds."""
    message = f"{gpu_id} is lost and cannot be used: {reason}."
    fix = "Look for Xid errors in the kernel log, check the card's power and cooling, and reboot."
    return Finding("gpu-lost", "warning", message, fix)


def unwatched_gpu(gpu_id: str) -> Finding:
    """Return the finding that NVML cannot tell whether this GPU is throttled."""
    message = f"NVML does not say whether {gpu_id} is throttled, so throttling would go unnoticed."
    return Finding("gpu-unwatched", "info", message)


def prohibited_gpu(gpu_id: str) -> Finding:
    """Report a GPU whose compute mode forbids all work."""
    message = f"{gpu_id} cannot be used: its compute mode is set to prohibited."
    return Finding("gpu-prohibited", "warning", message, "An administrator can run nvidia-smi -c DEFAULT.")


def exclusive_gpu(gpu_id: str, *, taken: bool) -> Finding:
    """Report a GPU in exclusive mode: as a warning if another process holds it, and else as a note."""
    fix = "Ask before your program starts to use the GPU, or have an administrator run nvidia-smi -c DEFAULT."
    if taken:
        message = f"{gpu_id} cannot be measured: it is in exclusive mode, and another process holds it."
        return Finding("gpu-exclusive", "warning", message, fix)
    message = f"{gpu_id} is in exclusive mode, so it can be measured only while no other process holds it."
    return Finding("gpu-exclusive", "info", message, fix)
