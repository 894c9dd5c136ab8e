"""ONNX Runtime, with its CPU and CUDA providers."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from precadvisor.catalog.facts.installing import install_command
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Installation
from precadvisor.libraries.onnxruntime.sessions import host_session, import_quietly
from precadvisor.runners.base import Library, Quirks, Run, TrialInputs
from precadvisor.runners.locate import locate_package
from precadvisor.runners.network import NetworkRunner, Quantisation
from precadvisor.runners.nvidia import ordinal
from precadvisor.runners.onnx_runners import MODEL_FILE, Feeds, OnnxRunner
from precadvisor.runners.rule import Verdict, rule
from precadvisor.runners.templates import Snippet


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
    candidate_rules = (cpu_fp16,)

    def settings(self) -> Sequence[Setting]:
        if self.workload.model.stored_in != "fp32":
            return [self.default()]
        if self.on_accelerator:
            return [self.setting(precision) for precision in ("fp32", "tf32", "fp16")]
        # As ONNX Runtime's quantisation guide recommends.
        way = Quantisation.STATIC if self.workload.convolutional else Quantisation.DYNAMIC
        return [self.setting("fp32"), self.setting("int8", way), self.setting("fp16")]

    def default(self) -> Setting:
        stored = self.workload.model.stored_in
        return self.setting(self.tf32_if_present if stored == "fp32" else stored)

    def references(self) -> Sequence[Setting]:
        """It has no FP64 convolution, so the file as it stands is the reference."""
        own = self.setting(self.workload.model.stored_in)
        return [own] if self.workload.model.path and self.can_try(own) else []

    def is_plain_cast(self, setting: Setting) -> bool:
        return setting == self.default()

    def load(self) -> None:
        onnxruntime = import_quietly()

        if self.on_accelerator and hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # NVIDIA's libraries from pip are not on the loader's path.

    def build_key(self, setting: Setting, data: object) -> object:
        if setting.precision in ("tf32", self.workload.model.stored_in) and not setting.overrides:
            return None
        return self.source_key(setting, data)

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        from precadvisor.libraries.onnxruntime.running import convert

        calls = self.calibration(operands) if Quantisation.STATIC in setting.options else []
        convert(self, setting, calls, folder / MODEL_FILE)

    def _file(self, setting: Setting, given: TrialInputs) -> Path:
        return given.build / MODEL_FILE if self.build_key(setting, None) else self.source

    def prepare(self, setting: Setting, given: TrialInputs) -> Run:
        from precadvisor.libraries.onnxruntime.running import Sessions

        return Sessions(self, self._providers).run(self._file(setting, given), setting, given)

    def plain_function(self) -> Callable[[Feeds], Sequence[Any]]:
        from precadvisor.artifacts.onnx_weights import load_with_weights

        return partial(host_session(load_with_weights(self.source), self.threads, optimised=True).run, None)

    def write_files(self, setting: Setting, given: TrialInputs, folder: Path) -> None:
        from precadvisor.artifacts.onnx_weights import load_with_weights

        self.save_onnx(load_with_weights(self._file(setting, given)), folder / MODEL_FILE)
        providers, tags = self._providers(setting.precision), [self.device.kind]
        self.signature.write_runner(folder, self.library, tags, providers=providers)

    def _providers(self, precision: str) -> list[object]:
        cuda = {"device_id": ordinal(self.device), "use_tf32": int(precision == "tf32")}
        return [("CUDAExecutionProvider", cuda) if self.on_accelerator else "CPUExecutionProvider"]

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        if handed_over := super().usage(setting, language):
            return handed_over
        if self.needs_copy or (self.build_key(setting, None) and setting.precision == "int8"):
            return self.handed_over  # Doing it by hand takes new files.
        model, lines = "path", []
        if self.build_key(setting, None) and setting.precision == "fp16":
            lines = ["half = convert_float_to_float16(onnx.load(path), keep_io_types=True)"]
            model = "half.SerializeToString()"
        providers = self._providers(setting.precision)
        quiet = 'os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Before you import onnxruntime.'
        return quiet, *lines, f"session = onnxruntime.InferenceSession({model}, providers={providers})"

    def snippet(self, setting: Setting, language: str) -> Snippet:
        model, shapes = self.workload.model, self.workload.operand_shapes
        converted = setting.precision if model.stored_in == "fp32" else ""
        feeds = zip(model.inputs, shapes, strict=True)
        values = {
            "providers": self._providers(setting.precision),
            "feeds": "".join(f"\n    {x.name!r}: np.ones({shape}, {x.dtype!r})," for x, shape in feeds),
            "shape": shapes[0],
            "dtype": repr(model.inputs[0].dtype),
        }
        tags = [
            converted,
            setting.variant or "",
            model.origin,
            self.device.kind,
            "seven_bits" * self.seven_bits,
        ]
        return self.naming_the_file(Snippet("onnxruntime_run.py", tags, values))


def _locate() -> Installation | None:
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
