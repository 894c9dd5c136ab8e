"""What a worker is asked to tune."""

from typing import NamedTuple

from precadvisor.core.devices import Device
from precadvisor.workloads.metric import Metric


class TuningRequest(NamedTuple):
    """The user's target and samples, with the limits on the answer."""

    kind: str  # "function", "module", "onnx", or "name" for what the worker imports.
    target: bytes | str  # A pickle, a file's path, or `file.py:name`.
    samples: bytes  # A pickled list of `SampleCall`, as its tensors may need an import.
    folders: tuple[str, ...]  # The app's own, which its code may import from.
    tolerance: float
    metric: Metric
    device: Device
    is_local: bool  # False for a device that is only named. Its arithmetic is then emulated on the host.
    precisions: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    banned: tuple[str, ...] = ()
    seconds: float = 0

    def allows(self, library: str, precision: str) -> bool:
        """Return whether the user's limits allow that library and precision."""
        if library in self.banned or precision in self.banned:
            return False
        return precision in (self.precisions or [precision]) and library in (self.libraries or [library])
