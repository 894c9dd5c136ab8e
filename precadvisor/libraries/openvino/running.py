"""Quantises, compiles and runs a model in OpenVINO. Snippets and saved folders hold a copy of this code."""

import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from precadvisor.runners.threads import usable_threads

PRECISION_HINT = "INFERENCE_PRECISION_HINT"


def import_quietly(name: str) -> ModuleType:
    """Import and return the module `name`, "openvino" or "nncf", with its telemetry to Intel turned off."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return import_module(name)


def used_inputs(model: Any, by_name: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `by_name` whose keys are inputs of the model. An export drops unused inputs."""
    names = {name for given in model.inputs for name in given.names}
    return {name: value for name, value in by_name.items() if name in names}


def quantise(
    source: str | Path,
    target: str | Path,
    calls: Sequence[Mapping[str, Any]],
    *,
    transformer: bool,
    seven_bits: bool,
) -> None:
    """Quantise the model file `source` to INT8 with NNCF, and write it to `target`.

    `calls` are the input dicts to calibrate on, and `transformer` selects NNCF's mode for such models.
    `seven_bits` limits the weights to 7 bits, which x86 CPUs without VNNI need to avoid saturating.
    """
    nncf, openvino = import_quietly("nncf"), import_quietly("openvino")
    model = openvino.Core().read_model(source)
    overflow_fix = nncf.OverflowFix.ENABLE if seven_bits else nncf.OverflowFix.DISABLE
    model = nncf.quantize(
        model,
        nncf.Dataset([used_inputs(model, feeds) for feeds in calls]),
        subset_size=len(calls),
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
    )
    openvino.save_model(model, target, compress_to_fp16=False)


def find_card(model_number: str, pci_bus: int | None) -> str:
    """Return OpenVINO's name for the Intel graphics card that best matches the model number and PCI bus.

    Plain "GPU" is the integrated one wherever there is one, and other makers' cards are listed too.
    """
    core = import_quietly("openvino").Core()
    names = {device: core.get_property(device, "FULL_DEVICE_NAME") for device in core.available_devices}

    def similarity(device: str) -> tuple[bool, bool]:
        known = pci_bus is not None and "DEVICE_PCI_INFO" in core.get_property(device, "SUPPORTED_PROPERTIES")
        return model_number in names[device], known and core.get_property(
            device, "DEVICE_PCI_INFO"
        ).bus == pci_bus

    cards = [device for device, name in names.items() if "Intel" in name and "dGPU" in name]
    if not cards:
        raise RuntimeError("OpenVINO lists no Intel graphics card")
    return str(max(cards, key=similarity))


class ModelFunction:
    """Runs a model in OpenVINO. It takes a dict of NumPy arrays by name, and returns the outputs."""

    def __init__(
        self,
        path: str | Path,
        shapes: Mapping[str, tuple[int, ...]],
        device: str,
        precision: str,
        cpu_needs: str | None = None,
    ) -> None:
        """Compile the model file for an OpenVINO device, with these input shapes and this precision hint.

        `cpu_needs` is a capability such as "BF16". A CPU that lacks it runs FP32 instead, with a warning.
        """
        self._core, self._device = import_quietly("openvino").Core(), device
        self._config: dict[str, object] = {PRECISION_HINT: precision}
        if device == "CPU":
            self._config["INFERENCE_NUM_THREADS"] = usable_threads()
        if cpu_needs and cpu_needs not in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            message = (
                f"This CPU has no {cpu_needs} arithmetic, and emulating it is slow, so FP32 is used instead."
            )
            warnings.warn(message, stacklevel=2)
            self._config[PRECISION_HINT] = "f32"
        self._model = self._core.read_model(path)
        self._shapes = used_inputs(self._model, shapes)
        fixed = self._model.clone()  # Fixed sizes run fastest, so the usual ones are compiled by themselves.
        fixed.reshape({name: list(shape) for name, shape in self._shapes.items()})
        self.compiled = self._core.compile_model(fixed, device, self._config)
        self._for_any_size: Any = None
        self._lock = threading.Lock()  # A compiled model has one set of buffers.

    def __call__(self, feeds: Mapping[str, Any]) -> Any:
        """Run the model on a dict of arrays, under a lock, and return its outputs.

        For shapes that it was not compiled for, a second version with dynamic shapes is compiled.
        """
        feeds = {name: feeds[name] for name in self._shapes}
        with self._lock:
            if all(-1 in shape or feeds[name].shape == shape for name, shape in self._shapes.items()):
                return self.compiled(feeds).to_tuple()
            if self._for_any_size is None:
                self._for_any_size = self._core.compile_model(self._model.clone(), self._device, self._config)
            return self._for_any_size(feeds).to_tuple()
