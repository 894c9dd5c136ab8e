"""OpenVINO on CPUs and Intel's GPUs, with NNCF for INT8."""

import re
from collections.abc import Callable, Sequence
from functools import partial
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
from precadvisor.libraries.openvino.running import (
    PRECISION_HINT,
    ModelFunction,
    find_card,
    import_quietly,
    quantise,
    used_inputs,
)
from precadvisor.runners.base import Library, Run, TrialInputs
from precadvisor.runners.locate import locate_package
from precadvisor.runners.network import NetworkRunner, Quantisation
from precadvisor.runners.onnx_runners import Feeds, OnnxRunner, make_run
from precadvisor.runners.rule import Verdict, rule, unsupported
from precadvisor.runners.templates import Snippet, true_tags

_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
_MODEL_FILE = "model.xml"
_QUANTISING_SECONDS = 20
_GPU_KIND = "intel-gpu"


class UnquantisedType(Option):
    """The type of the layers that stay out of INT8, if it is not FP32."""

    BF16 = "bf16"


def _intel_gpus() -> dict[str, str]:
    """Return the full name of each Intel GPU, by OpenVINO's name for it."""
    core = import_quietly("openvino").Core()
    names = {name: core.get_property(name, "FULL_DEVICE_NAME") for name in core.available_devices}
    return {name: full for name, full in names.items() if name.startswith("GPU") and "Intel" in full}


def _locate() -> Installation | None:
    """Find OpenVINO, and start it to see whether it has the OpenCL driver that Intel's GPUs need."""
    found = locate_package("openvino")
    if found and BACKENDS[_GPU_KIND].may_have_devices() and _intel_gpus():
        return found._replace(kinds=("cpu", _GPU_KIND))
    return found


@rule("openvino-real-types", "network", source="OpenVINO's guide to its CPU device")
def real_types(runner: NetworkRunner, setting: Setting) -> Verdict | None:
    """OpenVINO takes a precision as a hint. Without the instructions it runs another type and says nothing,
    and by default it uses BF16 if the CPU has it. So the type is always stated, and checked in a trial."""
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
    """Runs a model in OpenVINO."""

    candidate_rules = (real_types, needs_nncf)

    def settings(self) -> Sequence[Setting]:
        """Return the float precisions and static INT8, or only INT8 for a model that is quantised."""
        types = [name for name in _TYPES if name != "bf16" or not self.on_accelerator]
        # With AVX-512 alone it emulates BF16, which can still pay between layers of INT8.
        has_bf16 = has_fast(self.device, "bf16") or "avx512bw" in self.device.flags
        around = (None, UnquantisedType.BF16) if "bf16" in types and has_bf16 else (None,)
        if self.workload.model.stored_in == "int8":
            return [self.setting("int8", option) for option in around]
        quantised = [self.setting("int8", Quantisation.STATIC, option) for option in around]
        return [*map(self.setting, types), *quantised]

    def default(self) -> Setting:
        """Return the first setting: FP32, or INT8 for a model that is already quantised."""
        return self.settings()[0]

    def references(self) -> Sequence[Setting]:
        """Return the settings to measure errors against: the default, if the model is a runnable file."""
        return [self.default()] if self.workload.model.path and self.can_try(self.default()) else []

    def can_try(self, setting: Setting) -> bool:
        """Return whether the model can be run, and NNCF is installed if the setting calibrates."""
        return super().can_try(setting) and (not self.calibrates(setting) or bool(find_spec("nncf")))

    def needs_trial(self, setting: Setting) -> bool:
        """Return whether the setting runs unquantised layers in BF16 on a device without fast BF16."""
        return UnquantisedType.BF16 in setting.options and not has_fast(self.device, "bf16")

    def slow_build_seconds(self, setting: Setting) -> float:
        """Return a guess at the time that quantising takes, or 0 if the setting does not calibrate."""
        return _QUANTISING_SECONDS if self.calibrates(setting) else 0

    def load(self) -> None:
        """Import OpenVINO with its telemetry off."""
        import_quietly("openvino")

    def build_key(self, setting: Setting, data: object) -> object:
        """Return the cache key of the quantised model, or None if the setting does not calibrate."""
        return self.source_key(setting, data) if self.calibrates(setting) else None

    def build_of(self, setting: Setting) -> Setting:
        """Return the setting whose quantised file this one shares: the same precision, with no options."""
        return self.setting(setting.precision)

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Quantise the model to INT8 with NNCF, calibrated on the operands, and save it in the folder."""
        calls, transformer = self.calibration(operands), not self.workload.convolutional
        quantise(
            self.source, folder / _MODEL_FILE, calls, transformer=transformer, seven_bits=self.seven_bits
        )

    def _file(self, setting: Setting, given: TrialInputs) -> Path:
        """Return the model file to run: the quantised copy if the setting needs one, or the original."""
        return given.build / _MODEL_FILE if self.calibrates(setting) else self.source

    def _shapes(self, given: TrialInputs) -> dict[str, tuple[int, ...]]:
        """Return the input shapes to compile for, by name, with -1 for axes that vary between calls."""
        if self.workload.model.sizes_vary:
            return {each.name: tuple(size or -1 for size in each.sizes) for each in self.signature.parameters}
        return {name: values.shape for name, values in self.feeds(given.operands).items()}

    def prepare(self, setting: Setting, given: TrialInputs) -> Run:
        """Compile the model for the trial's inputs. Raise `Error` if it would run in another precision."""
        if self.on_accelerator and not any(
            ("dGPU" in name) == self._on_card for name in _intel_gpus().values()
        ):
            raise Error("it does not list this GPU")
        device = find_card(*self._card) if self._on_card else self._plain_device
        hint, file = self._precision_hint(setting), self._file(setting, given)
        # Without `cpu_needs`, as a trial must fail where a saved folder would fall back to FP32.
        function = ModelFunction(file, self._shapes(given), device, hint)
        if (actual := function.compiled.get_property(PRECISION_HINT).get_type_name()) != hint:
            raise Error(f"asked for {hint}, it would run {actual} on this device")
        return make_run(function, self.feeds(given.operands), self.signature)

    def plain_function(self) -> Callable[[Feeds], Sequence[Any]]:
        """Return a function that runs the unconverted model in OpenVINO on the CPU, in FP32."""
        from precadvisor.artifacts.onnx_weights import load_with_weights

        core = import_quietly("openvino").Core()
        source = load_with_weights(self.source).SerializeToString() if self.needs_copy else self.source
        compiled = core.compile_model(core.read_model(source), "CPU", {PRECISION_HINT: "f32"})
        return lambda feeds: compiled.create_infer_request().infer(used_inputs(compiled, feeds)).to_tuple()

    def write_files(self, setting: Setting, given: TrialInputs, folder: Path) -> None:
        """Save the setting's model in OpenVINO's own format, uncompressed, with its run.py."""
        openvino = import_quietly("openvino")
        model = openvino.Core().read_model(self._file(setting, given))
        openvino.save_model(model, folder / _MODEL_FILE, compress_to_fp16=False)
        values = {"shapes": repr(self._shapes(given)), "arguments": self._arguments_code(setting)}
        self.signature.write_runner(folder, self.library, true_tags(card=self._on_card), **values)

    @property
    def _on_card(self) -> bool:
        """Whether the device is a discrete GPU."""
        return self.on_accelerator and not self.device.integrated

    @property
    def _plain_device(self) -> str:
        """OpenVINO's name for a CPU or an integrated GPU: "CPU" or "GPU"."""
        return "GPU" if self.on_accelerator else "CPU"

    @property
    def _card(self) -> tuple[str, int | None]:
        """The GPU's model number, such as "B580", and its PCI bus, by which OpenVINO's device is found."""
        number, address = re.search(r"[A-Za-z]*[0-9]{2,}", self.device.name), self.device.pci_address
        return number[0] if number else "dGPU", int(address.split(":")[-2], 16) if address else None

    def _precision_hint(self, setting: Setting) -> str:
        """Return OpenVINO's name for the floating-point type. In INT8, that of the unquantised layers."""
        if setting.precision in _TYPES:
            return _TYPES[setting.precision]
        if UnquantisedType.BF16 in setting.options:
            return "bf16"
        return "f16" if self.on_accelerator else "f32"

    def _arguments_code(self, setting: Setting) -> str:
        """Return the device and precision arguments for generated code, such as `"CPU", "f32"`."""
        hint = self._precision_hint(setting)
        device = f"find_card{self._card!r}" if self._on_card else repr(self._plain_device)
        half = next((name for name in HALVES if _TYPES[name] == hint and has_fast(self.device, name)), None)
        needs = f", cpu_needs={half.upper()!r}" if half and not self.on_accelerator else ""
        return f"{device}, {hint!r}{needs}".replace("'", '"')

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines that compile the model in the setting, or that get it from `Advice.function`."""
        if lines := super().usage(setting, language):
            return lines
        if self.needs_copy:
            return self.handover_lines
        model, device = "path", f'"{self._plain_device}"'
        if self.calibrates(setting):
            model = "nncf.quantize(openvino.Core().read_model(path), nncf.Dataset(inputs))"
        lines = ['sys.modules["openvino_telemetry"] = None  # Before you import openvino.']
        if self._on_card:
            device, matches = "card", f'"{self._card[0]}" in core.get_property(d, "FULL_DEVICE_NAME")'
            lines += [
                "core = openvino.Core()",
                f"card = next(d for d in core.available_devices if {matches})",
            ]
        config = f'{{"{PRECISION_HINT}": "{self._precision_hint(setting)}"}}'
        return [*lines, f"run = openvino.compile_model({model}, {device}, {config})"]

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return a program that quantises the model if need be, compiles it and runs it."""
        values = {"shapes": self.workload.operand_shapes, "arguments": self._arguments_code(setting)}
        tags = true_tags(
            quantising=self.calibrates(setting),
            seven_bits=self.seven_bits,
            transformer=not self.workload.convolutional,
            card=self._on_card,
        )
        return self.with_model_path(Snippet("openvino_run.py", [self.workload.model.origin, *tags], values))


LIBRARY = Library(
    name="openvino",
    title="OpenVINO",
    kinds=("cpu", _GPU_KIND),
    locate=_locate,
    install_command=partial(install_command, "openvino"),
    runners=(_Runner,),
)
