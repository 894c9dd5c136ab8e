"""What a worker is asked to tune."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from precadvisor.core.devices import Device
from precadvisor.core.trial import GRADIENT_TOLERANCE
from precadvisor.workloads.metric import GRADIENTS, Metric
from precadvisor.workloads.models.base import Objective
from precadvisor.workloads.question import FP64_TOLERANCE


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
    defaults: tuple[str, ...] = ()  # Which of "tolerance" and "metric" the user left open.
    settings: Mapping[str, dict[str, Any]] = {}  # The caller's, by array library.
    objective: Objective | None = None  # The loss and the optimiser, for a training step.

    def for_function(self, *, in_fp64: bool) -> "TuningRequest":
        """Return the request with the default tolerance and metric for functions, where none was given.

        `in_fp64` says whether the function's results are FP64, which makes the default tolerance tighter.
        """
        tolerance = FP64_TOLERANCE if in_fp64 and "tolerance" in self.defaults else self.tolerance
        metric = Metric("relative") if "metric" in self.defaults else self.metric
        return self._replace(tolerance=tolerance, metric=metric)

    def for_training(self) -> "TuningRequest":
        """Return the request with the tolerance and metric for gradients, if the user set neither."""
        return (
            self._replace(tolerance=GRADIENT_TOLERANCE, metric=GRADIENTS) if len(self.defaults) == 2 else self
        )

    def allows_library(self, library: str) -> bool:
        """Return whether the user's limits allow that library."""
        return library not in self.banned and library in (self.libraries or [library])

    def allows(self, library: str, precision: str) -> bool:
        """Return whether the user's limits allow that library and precision."""
        is_wanted = precision in (self.precisions or [precision])
        return is_wanted and precision not in self.banned and self.allows_library(library)
