"""The base class for running a whole model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from precadvisor.core.precisions import HALVES, QUANTISED
from precadvisor.core.setting import Option, Setting
from precadvisor.runners.base import Run, Runner, TrialInputs
from precadvisor.workloads.network import Arguments, Network


class Quantisation(Option):
    """How a quantised model's activations get their scales, if they are quantised at all."""

    STATIC = "static"
    DYNAMIC = "dynamic"
    WEIGHT_ONLY = "weight_only"


def decoder_setting(setting: Setting) -> Setting:
    """Return the PyTorch setting for a generative model's decoder, given the setting of its encoder.

    If another library runs the encoder, the decoder takes its 16-bit or TF32 precision, or else FP32.
    """
    if setting.library == "torch":
        return setting
    named = (each for each in (setting.precision, *map(str, setting.options)) if each in (*HALVES, "tf32"))
    return Setting("torch", next(named, "fp32"))


class NetworkRunner(Runner[Network]):
    """A runner for a whole model. Unless a subclass overrides `can_try`, it is only estimated."""

    family = "network"
    obstacle: str | None = None  # Why this model is not tried, such as its size.
    runs_in_place = False  # Whether it implements `function`. If not, a saved folder supplies that.
    exported: Path | None = None  # In a worker, the folder that `export` or `copy_file` filled.

    @classmethod
    def handles(cls, workload: Network) -> bool:
        """Return whether the workload is plain inference: no training, `generate` or packed weights."""
        return not (workload.training or workload.is_packed or workload.model.generates)

    def references(self) -> Sequence[Setting]:
        """Return no settings: by default a model's runner provides no reference output."""
        return ()

    def can_try(self, setting: Setting) -> bool:
        """Return False: by default a model's settings are only estimated."""
        return False

    def is_plain_cast(self, setting: Setting) -> bool:
        """Return False: by default a model needs more than a cast to change its setting."""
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
        """Return whether the setting is a costly variant, to try only in the library's fastest precisions."""
        return False

    def quantisation(self, setting: Setting) -> Quantisation:
        """Return how the setting would quantise activations. Static is the default."""
        return next((way for way in Quantisation if way in setting.options), Quantisation.STATIC)

    def calibrates(self, setting: Setting) -> bool:
        """Return whether building the setting needs sample inputs, to calibrate its scales on."""
        narrowed = setting.precision in QUANTISED and setting.precision != self.workload.model.stored_in
        return narrowed and self.quantisation(setting) is Quantisation.STATIC

    @property
    def tf32_if_present(self) -> str:
        """The precision "tf32" if the device has it, and otherwise "fp32"."""
        return "tf32" if "tf32" in self.device.tensor_precisions else "fp32"

    @property
    def onnx_path(self) -> str:
        """The path that a snippet reads: the user's ONNX file, or where they should export the model to."""
        return self.workload.model.path or "model.onnx"

    @property
    def handover_lines(self) -> Sequence[str]:
        """The usage lines for a setting that is easiest to get from `Advice.function`."""
        return ['fast = advice.function()  # To ship it without precadvisor: advice.save("build/fast")']

    def export(self, arguments: Arguments, folder: Path) -> None:
        """Write the model to the folder as ONNX, with its signature, for the libraries that need that."""
        raise NotImplementedError

    def prepare_around(self, encoder: Callable[..., Any], setting: Setting, given: TrialInputs) -> Run:
        """Return the model's `generate` call to benchmark, with `encoder` in place of its own encoder.

        `encoder` runs in another library, in `setting`.
        """
        raise NotImplementedError

    @property
    def needs_copy(self) -> bool:
        """Whether this library cannot use the ONNX file as it is, and needs `copy_file` to rewrite it."""
        return False

    def copy_file(self, folder: Path) -> None:
        """Write a copy of the ONNX file that this library can read to the folder."""
        raise NotImplementedError

    def function(self, setting: Setting) -> Any:
        """Return the model in the setting as a callable, for a library that `runs_in_place`."""
        raise NotImplementedError

    def plain_function(self) -> Callable[[dict[str, Any]], Sequence[Any]]:
        """Return a function that runs an ONNX file as it is, on the host, given its inputs by name."""
        raise NotImplementedError

    def write(self, setting: Setting, given: TrialInputs, folder: Path) -> None:
        """Write the model in this setting to a folder, with a run.py that loads it.

        For a torch module, its outputs on the test inputs are saved too, for the caller to check and remove.
        """
        from precadvisor.runners.saved import record_outputs

        self.write_files(setting, given, folder)
        if self.workload.model.origin == "module" and not self.workload.model.generates:
            record_outputs(folder, list(given.operands))

    def write_files(self, setting: Setting, given: TrialInputs, folder: Path) -> None:
        """Write the model that `prepare` would run to the folder, with its run.py."""
        raise NotImplementedError
