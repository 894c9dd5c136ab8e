"""ONNX Runtime, with its CPU and CUDA providers."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from precadvisor.catalog.facts.installing import install_command
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Installation
from precadvisor.libraries.onnxruntime.sessions import Providers, host_session, import_quietly
from precadvisor.runners.base import Library, Quirks, Run, TrialInputs
from precadvisor.runners.locate import locate_package
from precadvisor.runners.network import NetworkRunner, Quantisation
from precadvisor.runners.nvidia import ordinal
from precadvisor.runners.onnx_runners import MODEL_FILE, Feeds, OnnxRunner
from precadvisor.runners.rule import Verdict, rule
from precadvisor.runners.templates import Snippet, true_tags


@rule(
    "onnxruntime-cpu-fp16",
    "network",
    source="behaviour of ONNX Runtime 1.32",
    fix="`precadvisor tune` checks each node in true FP16.",
)
def cpu_fp16(runner: NetworkRunner, setting: Setting) -> Verdict | None:
    """Where its CPU provider has no FP16 kernel, ONNX Runtime casts to FP32 and stays there between nodes.
    So sqrt(x * x) at 1000 is right on a CPU, and overflows on a GPU. The error of a model that we convert is
    measured with every node rounded to FP16. A file that comes in FP16 is its own reference, and is not."""
    if setting.precision != "fp16" or runner.on_accelerator or runner.workload.model.stored_in != "fp16":
        return None
    message = "On a CPU, ONNX Runtime computes much of this fp16 file in fp32. On a GPU it may overflow."
    return Verdict(message, "warning")


class _Runner(OnnxRunner):
    """Runs a model in ONNX Runtime."""

    candidate_rules = (cpu_fp16,)

    def settings(self) -> Sequence[Setting]:
        """Return FP32, FP16, and TF32 on a GPU or INT8 on a CPU. A model not in FP32 runs only as stored."""
        if self.workload.model.stored_in != "fp32":
            return [self.default()]
        if self.on_accelerator:
            return [self.setting(precision) for precision in ("fp32", "tf32", "fp16")]
        # As ONNX Runtime's quantisation guide recommends.
        way = Quantisation.STATIC if self.workload.convolutional else Quantisation.DYNAMIC
        return [self.setting("fp32"), self.setting("int8", way), self.setting("fp16")]

    def default(self) -> Setting:
        """Return the model's stored precision, with TF32 for FP32 where the device has it."""
        stored = self.workload.model.stored_in
        return self.setting(self.tf32_if_present if stored == "fp32" else stored)

    def references(self) -> Sequence[Setting]:
        """Return the settings to measure errors against: the ONNX file's own precision, if it can be run.

        FP64 is not used, as ONNX Runtime has no FP64 convolution.
        """
        own = self.setting(self.workload.model.stored_in)
        return [own] if self.workload.model.path and self.can_try(own) else []

    def is_plain_cast(self, setting: Setting) -> bool:
        """Return whether the setting is the default, as any other needs the model converted."""
        return setting == self.default()

    def load(self) -> None:
        """Import ONNX Runtime with its telemetry off."""
        import_quietly()

    def build_key(self, setting: Setting, data: object) -> object:
        """Return the cache key of the converted model, or None if the file runs as it is."""
        if setting.precision in ("tf32", self.workload.model.stored_in) and not setting.overrides:
            return None
        return self.source_key(setting, data)

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Convert the ONNX model to FP16, INT8 or a mix of precisions, and save it in the folder."""
        from precadvisor.artifacts.onnx_weights import load_with_weights
        from precadvisor.libraries.onnxruntime import conversions, mixed

        # Given a path, the quantiser would write beside it, in the user's folder.
        model, target = load_with_weights(self.source), folder / MODEL_FILE
        if setting.overrides or setting.precision == "fp32":  # The latter widens a file that is in FP16.
            self.save_onnx(mixed.convert(model, setting), target)
        elif setting.precision == "fp16":
            self.save_onnx(conversions.convert_to_fp16(model), target)
        elif Quantisation.STATIC in setting.options:
            calls = self.calibration(operands)
            conversions.quantise_statically(model, target, calls, seven_bits=self.seven_bits)
        else:
            conversions.quantise_dynamically(model, target, seven_bits=self.seven_bits)

    def _file(self, setting: Setting, given: TrialInputs) -> Path:
        """Return the ONNX file to run: the converted copy if the setting needs one, or else the original."""
        return given.build / MODEL_FILE if self.build_key(setting, None) else self.source

    def prepare(self, setting: Setting, given: TrialInputs) -> Run:
        """Open a session on the setting's model file, and bind it to the trial's inputs."""
        from precadvisor.libraries.onnxruntime.running import prepare_run

        return prepare_run(
            self, self._file(setting, given), self._providers(setting.precision), setting, given
        )

    def plain_function(self) -> Callable[[Feeds], Sequence[Any]]:
        """Return a function that runs the unconverted model in ONNX Runtime on the CPU."""
        from precadvisor.artifacts.onnx_weights import load_with_weights

        return partial(host_session(load_with_weights(self.source), self.threads, optimised=True).run, None)

    def write_files(self, setting: Setting, given: TrialInputs, folder: Path) -> None:
        """Save the setting's ONNX model in the folder, with a run.py that names its providers."""
        from precadvisor.artifacts.onnx_weights import load_with_weights

        self.save_onnx(load_with_weights(self._file(setting, given)), folder / MODEL_FILE)
        self.signature.write_runner(folder, self.library, providers=self._providers(setting.precision))

    def _providers(self, precision: str) -> Providers:
        """Return the `providers` argument of a session on this device."""
        cuda = {"device_id": ordinal(self.device), "use_tf32": int(precision == "tf32")}
        return [("CUDAExecutionProvider", cuda) if self.on_accelerator else "CPUExecutionProvider"]

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines that open a session in the setting, or that get it from `Advice.function`."""
        if for_module := super().usage(setting, language):
            return for_module
        if self.needs_copy or (self.build_key(setting, None) and setting.precision == "int8"):
            return self.handover_lines  # Doing it by hand would need new files.
        model, lines = "path", []
        if self.build_key(setting, None) and setting.precision == "fp16":
            lines = ["half = convert_float_to_float16(onnx.load(path), keep_io_types=True)"]
            model = "half.SerializeToString()"
        providers = self._providers(setting.precision)
        quiet = 'os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Before you import onnxruntime.'
        return quiet, *lines, f"session = onnxruntime.InferenceSession({model}, providers={providers})"

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return a program that converts the model if need be, and runs it on inputs of ones."""
        model, shapes = self.workload.model, self.workload.operand_shapes
        converted = setting.precision if model.stored_in == "fp32" else ""
        feeds = zip(model.inputs, shapes, strict=True)
        values = {
            "providers": self._providers(setting.precision),
            "feeds": "".join(f"\n    {x.name!r}: np.ones({shape}, {x.dtype!r})," for x, shape in feeds),
            "shape": shapes[0],
            "dtype": repr(model.inputs[0].dtype),
        }
        tags = [converted, setting.variant or "", model.origin, *true_tags(seven_bits=self.seven_bits)]
        return self.with_model_path(Snippet("onnxruntime_run.py", tags, values))


def _locate() -> Installation | None:
    """Find ONNX Runtime, and note if it is a build without the CUDA provider."""
    found = locate_package("onnxruntime", "onnxruntime-gpu")
    if found and found.path and not any((Path(found.path).parent / "capi").glob("*providers_cuda.*")):
        return found._replace(kinds=("cpu",))
    return found


LIBRARY = Library(
    name="onnxruntime",
    title="ONNX Runtime",
    kinds=("cpu", "gpu"),
    locate=_locate,
    install_command=partial(install_command, "onnxruntime"),
    runners=(_Runner,),
    quirks=Quirks(calls_cudnn=True),
)
