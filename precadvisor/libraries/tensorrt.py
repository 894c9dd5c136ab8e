"""TensorRT: advice, build steps, and a trial of the engine that those steps build."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from precadvisor.catalog.facts.installing import install_command
from precadvisor.catalog.facts.toolchains import LastRelease, first_tensorrt, last_tensorrt, modelopt_command
from precadvisor.core.devices import Device, has_fast
from precadvisor.core.errors import Error
from precadvisor.core.results import setting_of
from precadvisor.core.setting import Setting
from precadvisor.core.units import join_words
from precadvisor.runners.base import Library, Quirks, Run, TrialInputs
from precadvisor.runners.locate import locate_package
from precadvisor.runners.network import NetworkRunner
from precadvisor.runners.nvidia import ordinal
from precadvisor.runners.onnx_runners import CompilingRunner, make_run
from precadvisor.runners.rule import Outcome, Verdict, rule, unsupported
from precadvisor.runners.templates import Snippet

_HEADERS = "NvInfer.h on the release branches of NVIDIA/TensorRT"
_FALLBACK = f"{_HEADERS}; https://github.com/NVIDIA/TensorRT/issues/1908"
_MODELOPT = "the metadata and the source of nvidia-modelopt 0.49"
_BUILD_SECONDS = 30
_OLDEST_TRIED = "8.5"  # The first release that binds tensors by name.
_SILENT_FP16 = (
    "TensorRT accepts the FP16 flag here, and silently gives an FP32 engine: this GPU has no fast FP16."
)


def last_release(device: Device) -> LastRelease | None:
    """Return the last TensorRT release that supports the GPU, or None if the newest one does."""
    return last_tensorrt(device.compute_capability) if device.compute_capability else None


def _cpp_string(text: str) -> str:
    """Return the text as a C++ string literal, with any unusual byte escaped."""
    plain = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 ._-/:")
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'


@rule("tensorrt-fallback", "network", source=f"{_FALLBACK}; https://github.com/NVIDIA/TensorRT/issues/3157")
def tensorrt_fallback(runner: NetworkRunner, setting: Setting) -> Verdict | None:
    """Up to TensorRT 10, a precision flag is a permission. Where the GPU has no fast arithmetic of that type,
    the build warns at most, and the layers run in FP32."""
    if (last := last_release(runner.device)) and not last.major:
        return unsupported(f"{last.why}.")
    if setting.precision not in ("fp16", "int8") or has_fast(runner.device, setting.precision):
        return None
    if setting.precision == "fp16":
        return unsupported(_SILENT_FP16, "`precadvisor inspect` shows each layer's type, from the build log.")
    return unsupported(
        "This GPU has no INT8 arithmetic: the INT8 flag gives FP32, and a Q/DQ model fails to build."
    )


@rule("tensorrt-new-type", "network", source=_HEADERS)
def tensorrt_new_type(runner: NetworkRunner, setting: Setting) -> Verdict | None:
    """BF16 came with TensorRT 9. The steps for FP8 need the strongly typed networks of TensorRT 10."""
    if not ((first := first_tensorrt(setting.precision)) and runner.older_than(str(first))):
        return None
    message = f"{setting.precision} needs TensorRT {first} or later, and this is {runner.version}."
    return unsupported(message, "Upgrade TensorRT.")


@rule("tensorrt-converter", "network", source=_MODELOPT)
def tensorrt_converter(runner: "_Runner", setting: Setting) -> Verdict | None:
    """For FP8, and from TensorRT 11 for every narrow type, the model is converted with NVIDIA's ModelOpt.
    Before 11, calibrating INT8 takes CuPy. A setting is not tried without its package."""
    if not (package := runner.missing_package(setting)):
        return None
    return Verdict(f"Its steps need {package}.", fix=_how_to_install(package, runner.device))


@rule("tensorrt-modelopt", "network", source=_MODELOPT)
def tensorrt_modelopt(runner: "_Runner", outcome: Outcome) -> Verdict | None:
    """ModelOpt's `onnx` extra pins an older onnx than precadvisor needs, and replaces ONNX Runtime. It works
    with ours, so the command installs the extra's other packages by name."""
    own = [c for c in outcome.contenders if c.library == runner.library]
    if not (precisions := [c.precision for c in own if runner.missing_package(setting_of(c)) == "ModelOpt"]):
        return None
    release = f"TensorRT {runner.version or 11}"
    message = f"For {join_words(precisions)}, {release} needs NVIDIA's ModelOpt to convert the model."
    return Verdict(message, "warning" if runner.version else "info", fix=modelopt_command())


def _how_to_install(package: str, device: Device) -> str:
    """Return the command that installs ModelOpt, or else CuPy for the device."""
    return modelopt_command() if package == "ModelOpt" else install_command("cupy", device)


@rule("tensorrt-fast-type", "network", source=_FALLBACK)
def tensorrt_fast_type(runner: NetworkRunner, outcome: Outcome) -> Verdict | None:
    """Compute capability 6.1 (GTX 10 series, P4, P40) runs FP16 at 1/64 of the FP32 rate, so TensorRT
    does not use it. Its fast type is INT8, through the dp4a instruction."""
    if has_fast(runner.device, "fp16"):
        return None
    if not has_fast(runner.device, "int8"):
        return Verdict(f"{_SILENT_FP16} It has no INT8 arithmetic either.", "warning")
    fp32, int8 = outcome.fastest("fp32", "tensorrt"), outcome.fastest("int8", "tensorrt")
    gain = ""
    if fp32 and int8 and fp32.seconds and int8.seconds:
        gain = f", at an estimated {fp32.seconds / int8.seconds:.1f}× the speed of FP32"
    fix = "Calibrate on real inputs; --precision int8 --tolerance 0.1 gives the build steps."
    return Verdict(f"{_SILENT_FP16} INT8 is the fast type here{gain}.", "warning", fix=fix)


@rule("tensorrt-release", "network", source=f"{_HEADERS}; NVIDIA's TensorRT 10.x to 11.x migration guide")
def tensorrt_release(runner: NetworkRunner, outcome: Outcome) -> Verdict | None:
    """Each major release drops old GPUs. In 7, 8 and 10 a builder flag allows a precision. TensorRT 11 has no
    such flags: the model is converted first, and its own types decide."""
    last = last_release(runner.device)
    if last is None:
        return Verdict(
            "The newest TensorRT supports this GPU. Up to 10 a builder flag allows a precision; 11 has no "
            "FP16 or INT8 flag, so the model is converted first. The snippet does either."
        )
    return (
        Verdict(f"TensorRT {last.version} is the last release for this GPU. {last.why}.")
        if last.major
        else None
    )


@rule("tensorrt-portability", "network", source=_HEADERS, fix="Ship the ONNX file, and build on each target.")
def tensorrt_portability(runner: NetworkRunner, outcome: Outcome) -> Verdict | None:
    """An engine holds kernels chosen for the GPU and the release that built it. Hardware compatibility mode
    widens that only to compute capability 8.0 and later, at a cost in speed."""
    return Verdict("A TensorRT engine does not move between kinds of GPU, or between releases.")


@rule("tensorrt-decoding", "network", source="NVIDIA/TensorRT-LLM, README")
def tensorrt_decoding(runner: NetworkRunner, outcome: Outcome) -> Verdict | None:
    """A TensorRT engine computes one step. The KV cache and the sampling loop come from TensorRT-LLM."""
    if not runner.workload.generating:
        return None
    return Verdict("The engine computes one step; TensorRT-LLM adds the KV cache and the sampling loop.")


def engine_verdict(engine: Any) -> str | None:
    """Return a one-line summary of the precisions that a TensorRT engine's layers run in, or None if unknown.

    It is the headline that `precadvisor inspect` would print.
    """
    import tensorrt

    from precadvisor.artifacts import inspect
    from precadvisor.runners.scratch import temporary_folder

    layers = engine.create_engine_inspector().get_engine_information(tensorrt.LayerInformationFormat.JSON)
    with temporary_folder() as folder, suppress(Error):  # The timing is valid without it.
        (path := folder / "layers.json").write_text(layers, encoding="utf-8")
        return inspect(path).headline
    return None


class _Runner(CompilingRunner):
    """Builds a TensorRT engine with the snippet's own steps, and times it."""

    precisions = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8")
    languages = ("python", "cpp")
    candidate_rules = (tensorrt_fallback, tensorrt_new_type, tensorrt_converter)
    answer_rules = (
        tensorrt_fast_type,
        tensorrt_modelopt,
        tensorrt_release,
        tensorrt_portability,
        tensorrt_decoding,
    )

    def settings(self) -> Sequence[Setting]:
        """Return every precision for an FP32 model. A narrower file runs only in its own types."""
        return super().settings() if self.workload.model.stored_in == "fp32" else [self.default()]

    def default(self) -> Setting:
        """Return the model's stored precision, with TF32 for FP32 where the GPU has it."""
        stored = self.workload.model.stored_in
        return self.setting(self.tf32_if_present if stored == "fp32" else stored)

    def _may_convert(self, setting: Setting) -> bool:
        """Return whether the setting needs ModelOpt to convert the model, in some TensorRT for this GPU."""
        if setting.precision in ("fp32", "tf32", self.workload.model.stored_in):
            return False
        return setting.precision == "fp8" or not last_release(self.device)

    def missing_package(self, setting: Setting) -> str | None:
        """Return "ModelOpt" or "CuPy" if building the engine needs it and it may be missing, or else None."""
        if self._may_convert(setting) and (setting.precision == "fp8" or not self.older_than("11")):
            package = "ModelOpt"
        elif self.calibrates(setting):
            package = "CuPy"
        else:
            return None
        module = package.lower()
        return None if self.version and (sys.modules.get(module) or find_spec(module)) else package

    def can_try(self, setting: Setting) -> bool:
        """Return whether the model can be run, TensorRT is new enough and no needed package is missing."""
        usable = not (self.older_than(_OLDEST_TRIED) or (self.version and self.missing_package(setting)))
        return usable and super().can_try(setting)

    def slow_build_seconds(self, setting: Setting) -> float:
        """Return a fixed guess at the time that building an engine takes."""
        return _BUILD_SECONDS

    def build_key(self, setting: Setting, data: object) -> object:
        """Return what an engine depends on: the model, its input shapes and the GPU model."""
        return self.source_key(setting, data), self.workload.operand_shapes, self.device.name

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Build a TensorRT engine in `folder`, by running the same example program that the user is shown.

        `operands` are the sample inputs, which an INT8 or FP8 setting may be calibrated on.
        """
        import numpy as np

        sizes = {each.name: each.sizes for each in self.fixed_signature.parameters}
        values = {"path": repr(str(self.source)), "shapes": str([sizes[name] for name in self.used_inputs])}
        if self.calibrates(setting):
            calls = self.calibration(operands)
            alike = [
                feeds for feeds in calls if all(list(x.shape[1:]) == sizes[n][1:] for n, x in feeds.items())
            ]
            samples: Any = {
                name: np.concatenate([feeds[name] for feeds in alike]) for name in self.used_inputs
            }
            np.savez(folder / "calibration.npz", **samples)
        before = os.getcwd()
        try:
            os.chdir(folder)
            exec(str(self.snippet(setting, "python").adding(**values)), {})
        except SystemExit as stop:
            raise Error(str(stop)) from None
        finally:
            os.chdir(before)
        for file in folder.iterdir():  # Only the engine is kept.
            if file.is_file() and file.suffix != ".engine":
                file.unlink()

    def prepare(self, setting: Setting, given: TrialInputs) -> Run:
        """Load the engine and bind it to the trial's inputs. Data on the GPU is timed without copies."""
        call = self.start_saved_code(setting, given)
        run = make_run(call, self.feeds(given.operands), self.fixed_signature)
        run = run._replace(remark=engine_verdict(call.engine))
        return run._replace(call=call.launch, checked_call=run.call) if given.data_on == "device" else run

    def write_runner(self, setting: Setting, folder: Path) -> None:
        """Write the run.py that loads the engine, with the GPU's number and the model's output names."""
        import onnx

        graph = onnx.load(self.source, "protobuf", load_external_data=False).graph
        values = {"ordinal": ordinal(self.device), "output_names": repr([each.name for each in graph.output])}
        self.fixed_signature.write_runner(folder, self.library, (), **values)

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the line that sets or clears the precision's builder flag, or none if no flag is enough."""
        flag, change = (
            ("TF32", "clear") if setting.precision == "fp32" else (setting.precision.upper(), "set")
        )
        # TensorRT 11 has no flags for types, and 8 bits also need calibrating.
        if flag != "TF32" and (flag in ("INT8", "FP8") or not last_release(self.device)):
            return ()
        if language == "cpp":
            return [f"config->{change}Flag(nvinfer1::BuilderFlag::k{flag});"]
        return [f"config.{change}_flag(tensorrt.BuilderFlag.{flag})"]

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return a Python or C++ program that builds an engine in the setting from the ONNX file."""
        shapes = str([list(shape) for shape in self.workload.operand_shapes])
        values = {
            "precision": setting.precision,
            "flag": setting.precision.upper(),
            "first_release": first_tensorrt(setting.precision),
            "path": (_cpp_string if language == "cpp" else repr)(self.onnx_path),
            "shapes": shapes.translate(str.maketrans("[]", "{}")) if language == "cpp" else shapes,
        }
        steps = {"converts": self._may_convert(setting), "calibrates": self.calibrates(setting)}
        tags = [setting.precision, *(step for step, taken in steps.items() if taken)]
        return Snippet(f"tensorrt_build.{'cpp' if language == 'cpp' else 'py'}", tags, values)


LIBRARY = Library(
    name="tensorrt",
    title="TensorRT",
    kinds=("gpu",),
    heavy=True,
    locate=lambda: locate_package("tensorrt", "tensorrt-cu13", "tensorrt-cu12"),
    install_command=partial(install_command, "tensorrt"),
    runners=(_Runner,),
    quirks=Quirks(int8_falls_back=True),
)
