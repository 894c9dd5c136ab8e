"""NVIDIA's management library. Any GPU or driver may lack any field, so each is read separately."""

from contextlib import suppress
from functools import cache
from typing import Any

_GPU_IS_LOST = 15


@cache
def _library() -> Any:
    """Initialise and return pynvml. A failure is not cached, so the next call tries again."""
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _call(function: str, *inputs: Any) -> Any:
    """Call an NVML function by name, and let its errors through."""
    return getattr(_library(), function)(*inputs)


def ask(function: str, *inputs: Any) -> Any:
    """Call an NVML function by name, and return its result, or None if it fails."""
    with suppress(Exception):  # No pynvml, an older one, or any of its errors.
        answer = _call(function, *inputs)
        return answer.decode(errors="replace") if isinstance(answer, bytes) else answer
    return None


def is_lost(bus_id: str) -> bool:
    """Return whether NVML reports that the GPU has fallen off the bus."""
    try:
        _call("nvmlDeviceGetHandleByPciBusId", bus_id)
    except Exception as error:
        return getattr(error, "value", None) == _GPU_IS_LOST
    return False


class Card:
    """A physical GPU in NVML. If NVML cannot find it, every field is None."""

    def __init__(
        self, uuid: str | None, bus_id: str | None = None, *, integrated: bool | None = False
    ) -> None:
        """Find the card by UUID, then by PCI bus id, then as the only GPU if it is integrated."""
        handle = ask("nvmlDeviceGetHandleByUUID", uuid[:4].upper() + uuid[4:]) if uuid else None
        if handle and uuid and uuid.startswith("mig-"):
            handle = ask("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", handle)
        if not handle and bus_id:
            handle = ask("nvmlDeviceGetHandleByPciBusId", bus_id)
        # Orin's NVML knows neither. An index is safe only where there is no choice.
        if not handle and integrated and ask("nvmlDeviceGetCount") == 1:
            handle = ask("nvmlDeviceGetHandleByIndex", 0)
        self._handle = handle

    def get(self, field: str, *inputs: Any) -> Any:
        """Return the result of nvmlDeviceGet<field>, or None."""
        return ask(f"nvmlDeviceGet{field}", self._handle, *inputs) if self._handle else None

    def get_renamed(self, field: str, former_field: str, *inputs: Any) -> Any:
        """Read a field under its current name, or else under the former name that old drivers have."""
        answer = self.get(field, *inputs)
        return self.get(former_field, *inputs) if answer is None else answer

    def scaled(self, field: str, factor: float, *inputs: Any) -> float | None:
        """Return the result of nvmlDeviceGet<field> multiplied by `factor`, or None if it cannot be read."""
        answer = self.get(field, *inputs)
        return None if answer is None else answer * factor
