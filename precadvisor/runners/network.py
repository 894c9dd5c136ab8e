"""What the libraries that run whole networks share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from precadvisor.core.precisions import QUANTISED
from precadvisor.core.setting import Option, Setting
from precadvisor.runners.base import Runner, TrialInputs
from precadvisor.workloads.network import Network

Arguments = list[tuple[str | None, Any]]  # Of one call: each one's name, if it has one, and its NumPy array.


class Quantisation(Option):
    """How 8-bit activations get their scales."""

    STATIC = "static"
    DYNAMIC = "dynamic"
    WEIGHT_ONLY = "weight_only"


class NetworkRunner(Runner[Network]):
    """By itself, a library that is advised on and never tried. Its `build` gets the calls to calibrate on."""

    family = "network"
    obstacle: str | None = None  # Why the library does not try a model that it could.
    runs_in_place = False  # Whether it has a `function`. Otherwise that comes from a saved folder.
    exported: Path | None = None  # In a worker, the folder that `export` or `copy_file` filled.

    @classmethod
    def handles(cls, workload: Network) -> bool:
        return not (workload.training or workload.is_packed)

    def references(self) -> Sequence[Setting]:
        return ()

    def can_try(self, setting: Setting) -> bool:
        return False

    def is_plain_cast(self, setting: Setting) -> bool:
        return False

    def load(self) -> None:
        """Do the work that all settings share, such as reading the model. A failure here fails them all."""

    def build_of(self, setting: Setting) -> Setting:
        """Return the setting without the options that its build does not depend on."""
        return setting

    @property
    def needs_export(self) -> bool:
        """Whether the model must be exported to ONNX before this library can run it."""
        return False

    def slow_build_seconds(self, setting: Setting) -> float:
        """Return a guess at the build time, or 0 for a build that is quick enough for any effort."""
        return 0

    def compiles_when_called(self, setting: Setting) -> bool:
        """Return whether the setting compiles during its first call, and not in `build`."""
        return False

    def is_refinement(self, setting: Setting) -> bool:
        """Return whether the setting is worth building only in the library's fastest precisions."""
        return False

    def quantisation(self, setting: Setting) -> Quantisation:
        return next((way for way in Quantisation if way in setting.options), Quantisation.STATIC)

    def calibrates(self, setting: Setting) -> bool:
        narrowed = setting.precision in QUANTISED and setting.precision != self.workload.model.stored_in
        return narrowed and self.quantisation(setting) is Quantisation.STATIC

    @property
    def tf32_if_present(self) -> str:
        return "tf32" if "tf32" in self.device.tensor_precisions else "fp32"

    @property
    def onnx_path(self) -> str:
        """For a snippet: the user's file, or where to export the model to."""
        return self.workload.model.path or "model.onnx"

    @property
    def handover_lines(self) -> Sequence[str]:
        return ['fast = advice.function()  # To ship it without precadvisor: advice.save("build/fast")']

    def export(self, arguments: Arguments, folder: Path) -> None:
        """Writes the model as ONNX, with its signature, for the libraries that need that."""
        raise NotImplementedError

    @property
    def needs_copy(self) -> bool:
        """Whether the library gets a copy of the user's file, which `copy_file` makes."""
        return False

    def copy_file(self, folder: Path) -> None:
        raise NotImplementedError

    def function(self, setting: Setting) -> Any:
        raise NotImplementedError

    def plain_function(self) -> Callable[[dict[str, Any]], Sequence[Any]]:
        """Return a function that runs an ONNX file as it is, on the host, given its inputs by name."""
        raise NotImplementedError

    def write(self, setting: Setting, given: TrialInputs, folder: Path) -> None:
        """Fill a saved folder. For a module, also record its outputs, which the caller checks and removes."""
        from precadvisor.runners.saved import record_outputs

        self.write_files(setting, given, folder)
        if self.workload.model.origin == "module":
            record_outputs(folder, list(given.operands))

    def write_files(self, setting: Setting, given: TrialInputs, folder: Path) -> None:
        """Write what `prepare` would run, and its run.py."""
        raise NotImplementedError
