"""OpenVINO on CPUs and Intel's GPUs, with NNCF for INT8."""

import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from precadvisor.backends import BACKENDS
from precadvisor.catalog.facts.installing import install_command
from precadvisor.core.devices import has_fast
from precadvisor.core.errors import Error
from precadvisor.core.precisions import HALVES
from precadvisor.core.setting import Option, Setting
from precadvisor.core.trial import Installation
from precadvisor.runners.base import Library, Run, TrialInputs
from precadvisor.runners.locate import locate_package
from precadvisor.runners.network import NetworkRunner, Quantisation
from precadvisor.runners.onnx_runners import Feeds, OnnxRunner, run_of
from precadvisor.runners.rule import Verdict, rule, unsupported
from precadvisor.runners.templates import Snippet

_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
_HINT = "INFERENCE_PRECISION_HINT"
_MODEL_FILE = "model.xml"
_QUANTISING_SECONDS = 20
_GPU_KIND = "intel-gpu"
# "GPU" is the processor's own wherever it has one, and other makers' cards are listed too.
_CARD_CODE = """max(
    (
        device
        for device in core.available_devices
        if all(word in core.get_property(device, "FULL_DEVICE_NAME") for word in ("Intel", "dGPU"))
    ),
    key=lambda device: {likeness},
)"""
_SAME_MODEL_CODE = '"{model}" in core.get_property(device, "FULL_DEVICE_NAME")'
_SAME_SLOT_CODE = """(
        {same_model},
        "DEVICE_PCI_INFO" in core.get_property(device, "SUPPORTED_PROPERTIES")
        and core.get_property(device, "DEVICE_PCI_INFO").bus == {bus},
    )"""


class Around(Option):
    """The type of the layers that INT8 leaves out, if it is not FP32."""

    BF16 = "bf16"


def _quietly_import(name: str) -> Any:
    """Both packages send telemetry on import, unless they cannot import its sender."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return import_module(name)


def _intel_gpus(core: Any) -> dict[str, str]:
    names = {name: core.get_property(name, "FULL_DEVICE_NAME") for name in core.available_devices}
    return {name: full for name, full in names.items() if name.startswith("GPU") and "Intel" in full}


def _locate() -> Installation | None:
    """Its GPU device needs Intel's OpenCL driver, which only starting it shows."""
    found = locate_package("openvino")
    if found and BACKENDS[_GPU_KIND].is_worth_asking() and _intel_gpus(_quietly_import("openvino").Core()):
        return found._replace(kinds=("cpu", _GPU_KIND))
    return found


@rule("openvino-real-types", "network", source="OpenVINO's guide to its CPU device")
def real_types(runner: NetworkRunner, setting: Setting) -> Verdict | None:
    """OpenVINO takes a precision as a hint. Without the instructions it runs another type and says nothing,
    and unasked it uses BF16 where the CPU has that. So the type is always stated, and checked in a trial."""
    if setting.precision in ("fp16", "bf16") and not has_fast(runner.device, setting.precision):
        return unsupported(f"Asked for {setting.precision} on this device, OpenVINO would run another type.")
    return None


@rule("openvino-needs-nncf", "network", source="OpenVINO's guide to quantisation", fix="pip install nncf")
def needs_nncf(runner: NetworkRunner, setting: Setting) -> Verdict | None:
    """OpenVINO runs INT8 models, and the separate package NNCF makes them."""
    if runner.version and runner.calibrates(setting) and not find_spec("nncf"):
        return Verdict("OpenVINO's int8 was not tried, as NNCF is not installed.")
    return None


class _Runner(OnnxRunner):
    candidate_rules = (real_types, needs_nncf)

    def settings(self) -> Sequence[Setting]:
        types = [name for name in _TYPES if name != "bf16" or not self.on_accelerator]
        # With AVX-512 alone it emulates BF16, which can still pay between layers of INT8.
        has_bf16 = has_fast(self.device, "bf16") or "avx512bw" in self.device.flags
        around = (None, Around.BF16) if "bf16" in types and has_bf16 else (None,)
        if self.workload.model.stored_in == "int8":
            return [self.setting("int8", option) for option in around]
        quantised = [self.setting("int8", Quantisation.STATIC, option) for option in around]
        return [*map(self.setting, types), *quantised]

    def default(self) -> Setting:
        return self.settings()[0]

    def references(self) -> Sequence[Setting]:
        return [self.default()] if self.workload.model.path and self.can_try(self.default()) else []

    def can_try(self, setting: Setting) -> bool:
        return super().can_try(setting) and (not self.calibrates(setting) or bool(find_spec("nncf")))

    def needs_trial(self, setting: Setting) -> bool:
        return Around.BF16 in setting.options and not has_fast(self.device, "bf16")

    def slow_build_seconds(self, setting: Setting) -> float:
        return _QUANTISING_SECONDS * self.calibrates(setting)

    def load(self) -> None:
        self._openvino = _quietly_import("openvino")
        self._core = self._openvino.Core()

    def build_key(self, setting: Setting, data: object) -> object:
        return self.source_key(setting, data) if self.calibrates(setting) else None

    def build_of(self, setting: Setting) -> Setting:
        return self.setting(setting.precision)

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        nncf, model = _quietly_import("nncf"), self._core.read_model(self.source)
        calls = [_used(model, feeds) for feeds in self.calibration(operands)]
        kind = None if self.workload.convolutional else nncf.ModelType.TRANSFORMER
        fix = nncf.OverflowFix.ENABLE if self.seven_bits else nncf.OverflowFix.DISABLE
        options = {
            "model_type": kind,
            "advanced_parameters": nncf.AdvancedQuantizationParameters(overflow_fix=fix),
        }
        model = nncf.quantize(model, nncf.Dataset(calls), subset_size=len(calls), **options)
        self._openvino.save_model(model, folder / _MODEL_FILE, compress_to_fp16=False)

    def _read(self, setting: Setting, given: TrialInputs) -> Any:
        return self._core.read_model(given.build / _MODEL_FILE if self.calibrates(setting) else self.source)

    def prepare(self, setting: Setting, given: TrialInputs) -> Run:
        model, config = self._read(setting, given), self._config(setting)
        timed, programs = _shapes(model, self.feeds(given.operands)), dict[bool, Any]()

        def call(feeds: Feeds) -> Any:
            """As the saved folder does: fixed sizes for the timed call, and open ones for any other."""
            if (fixed := all(feeds[name].shape == shape for name, shape in timed.items())) not in programs:
                own = model.clone()
                if fixed:
                    own.reshape({name: list(shape) for name, shape in timed.items()})
                programs[fixed] = self._core.compile_model(own, self._target, config)
                if (actual := programs[fixed].get_property(_HINT).get_type_name()) != config[_HINT]:
                    raise Error(f"asked for {config[_HINT]}, it would run {actual} on this device")
            return programs[fixed]({name: feeds[name] for name in timed}).to_tuple()

        return run_of(call, self.feeds(given.operands), self.signature)

    def plain_function(self) -> Callable[[Feeds], Sequence[Any]]:
        from precadvisor.artifacts.onnx_weights import load_with_weights

        self.load()
        source = load_with_weights(self.source).SerializeToString() if self.needs_copy else self.source
        program = self._core.compile_model(self._core.read_model(source), "CPU", {_HINT: "f32"})
        return lambda feeds: program.create_infer_request().infer(_used(program, feeds)).to_tuple()

    def write_files(self, setting: Setting, given: TrialInputs, folder: Path) -> None:
        model = self._read(setting, given)
        self._openvino.save_model(model, folder / _MODEL_FILE, compress_to_fp16=False)
        hint = self._config(setting)[_HINT]
        half = next((name for name in HALVES if _TYPES[name] == hint and has_fast(self.device, name)), "")
        values = {
            "shapes": repr(_shapes(model, self.feeds(given.operands))),
            "config": repr({_HINT: hint}),
            "device": self._target_code,
            "half": half.upper(),  # The type that it relies on the device to have.
        }
        self.signature.write_runner(folder, self.library, [self.device.kind], **values)

    @property
    def _on_card(self) -> bool:
        return self.on_accelerator and not self.device.integrated

    @property
    def _target(self) -> str:
        if not self.on_accelerator:
            return "CPU"
        gpus = [name for name, full in _intel_gpus(self._core).items() if ("dGPU" in full) == self._on_card]
        if not gpus:
            raise Error("it does not list this GPU")
        # Through the code that is handed over, so that the card that is timed is the one that is used.
        return str(eval(self._target_code, {"core": self._core})) if self._on_card else gpus[0]

    @property
    def _same_model_code(self) -> str:
        """Drivers spell a card's name in many ways, but all give its number, such as B580."""
        number = re.search(r"[A-Za-z]*[0-9]{2,}", self.device.name)
        return _SAME_MODEL_CODE.format(model=number[0] if number else "dGPU")

    @property
    def _target_code(self) -> str:
        if not self._on_card:
            return '"GPU"' if self.on_accelerator else '"CPU"'
        likeness = self._same_model_code
        if address := self.device.pci_address:
            likeness = _SAME_SLOT_CODE.format(same_model=likeness, bus=int(address.split(":")[-2], 16))
        return _CARD_CODE.format(likeness=likeness)

    def _config(self, setting: Setting) -> dict[str, object]:
        around = "bf16" if Around.BF16 in setting.options else "f16" if self.on_accelerator else "f32"
        threads = {"INFERENCE_NUM_THREADS": self.threads} if self.threads else {}
        return {_HINT: _TYPES.get(setting.precision, around), **threads}

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        if lines := super().usage(setting, language):
            return lines
        if self.needs_copy:
            return self.handed_over
        hint, model = {_HINT: self._config(setting)[_HINT]}, "path"
        if self.calibrates(setting):
            model = "nncf.quantize(openvino.Core().read_model(path), nncf.Dataset(inputs))"
        lines = ['sys.modules["openvino_telemetry"] = None  # Before you import openvino.']
        if self._on_card:
            finding = self._same_model_code.replace("device", "d")
            lines += [
                "core = openvino.Core()",
                f"card = next(d for d in core.available_devices if {finding})",
            ]
        target = "card" if self._on_card else self._target_code
        return [*lines, f"run = openvino.compile_model({model}, {target}, {hint})".replace("'", '"')]

    def snippet(self, setting: Setting, language: str) -> Snippet:
        values = {
            "shapes": self.workload.operand_shapes,
            "device": self._target_code,
            "config": {_HINT: self._config(setting)[_HINT]},
            "model_type": "" if self.workload.convolutional else ", model_type=nncf.ModelType.TRANSFORMER",
        }
        tags = [
            self.workload.model.origin,
            "quantising" * self.calibrates(setting),
            "seven_bits" * self.seven_bits,
        ]
        return self.naming_the_file(Snippet("openvino_run.py", tags, values))


def _used(model: Any, feeds: Feeds) -> Feeds:
    """An export leaves out an input that nothing reads."""
    names = {name for given in model.inputs for name in given.names}
    return {name: values for name, values in feeds.items() if name in names}


def _shapes(model: Any, feeds: Feeds) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in _used(model, feeds).items()}


LIBRARY = Library(
    name="openvino",
    title="OpenVINO",
    kinds=("cpu", _GPU_KIND),
    locate=_locate,
    install_command=partial(install_command, "openvino"),
    runners=(_Runner,),
)
