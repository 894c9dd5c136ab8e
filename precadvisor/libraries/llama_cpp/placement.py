"""The flags that put llama.cpp's work on a device. Trials and the snippet use the same ones."""

import os

from precadvisor.backends import backend_of
from precadvisor.core.devices import OTHER_GPU_KINDS, Device, is_gpu_group
from precadvisor.core.trial import Installation
from precadvisor.core.units import squash
from precadvisor.runners.nvidia import ordinal

ALL_LAYERS = "999"


def threads(device: Device) -> int:
    """Return the number of CPU threads for llama.cpp to use on the device."""
    return _known_threads(device) or os.cpu_count() or 1


def _known_threads(device: Device) -> int:
    """Return the device's core count, capped by the threads that this process may use, or 0 if unknown."""
    return int(min(filter(None, (device.cores, device.threads)), default=0))


def placement(device: Device, installation: Installation | None) -> list[str]:
    """Return the command-line flags that make llama.cpp run on the device."""
    if not backend_of(device).accelerator:
        count = _known_threads(device)
        return ["-dev", "none", "-ngl", "0", *(["-t", str(count)] if count else [])]
    if is_gpu_group(device):
        return ["-sm", "layer", "-ngl", ALL_LAYERS]
    known = installation.accelerators if installation else ()
    listed = [(name, text) for kind, name, text in known if kind == device.kind]
    if not listed:  # Its name depends on the build. By default llama.cpp spreads the model over every GPU.
        index = ordinal(device)
        return ["-sm", "none", *(["-mg", str(index)] if index else []), "-ngl", ALL_LAYERS]
    if device.kind not in OTHER_GPU_KINDS:
        listed.sort(key=lambda pair: pair[0] != device.id.upper().replace(":", ""))
    listed.sort(key=lambda pair: squash(device.name) not in squash(pair[1]))
    return ["-dev", listed[0][0], "-ngl", ALL_LAYERS]
