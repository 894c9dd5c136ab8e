"""A torch module in a worker: built or unpickled, converted as `Advice.apply` would, and run."""

import json
import os
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from precadvisor.core.devices import Device
from precadvisor.core.errors import Error
from precadvisor.core.setting import Setting
from precadvisor.core.units import printable
from precadvisor.libraries.torch.advised import AdvisedModule
from precadvisor.libraries.torch.decoding import compiled_step, eager_step
from precadvisor.libraries.torch.tensors import device_name, use_device
from precadvisor.libraries.torch.variants import TorchOption, is_compiled
from precadvisor.runners.base import Run, TrialInputs
from precadvisor.runners.network import decoder_setting
from precadvisor.runners.signature import Signature
from precadvisor.workloads.models.torch_copies import copy_module
from precadvisor.workloads.network import Arguments, Network


def _from_torchvision(name: str, network: Network) -> torch.nn.Module:
    """Build the named torchvision model with random weights."""
    import torchvision

    return torchvision.models.get_model(name, weights=None)


def _from_timm(name: str, network: Network) -> torch.nn.Module:
    """Build the named timm model with random weights."""
    import timm

    return timm.create_model(name, pretrained=False)


def _from_transformers(config: str, network: Network) -> torch.nn.Module:
    """Build an FP32 transformers model with random weights from a JSON config, offline."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import transformers

    settings = transformers.AutoConfig.for_model(**json.loads(config) | {"use_cache": network.generating})
    builder = transformers.AutoModelForCausalLM if network.generating else transformers.AutoModel
    return builder.from_config(settings).float()


def _from_pickle(pickled: bytes, network: Network) -> torch.nn.Module:
    """Unpickle the user's own module."""
    return pickle.loads(pickled)  # Made by the caller's own process, from its own module.


_BUILDERS: dict[str, Callable[[Any, Network], torch.nn.Module]] = {
    "torchvision": _from_torchvision,
    "timm": _from_timm,
    "transformers": _from_transformers,
    "cloudpickle": _from_pickle,
}


def floats_in(outputs: object) -> list[torch.Tensor]:
    """Return the floating-point tensors in a nested result."""
    return [leaf for leaf in tree_leaves(outputs) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def as_arguments(operands: Sequence[Any], device: str) -> tuple[list[Any], dict[str, Any]]:
    """Return (name, array) pairs as positional and keyword arguments, in tensors on the device."""
    tensors = [(name, torch.from_numpy(values).to(device)) for name, values in operands]
    return [x for name, x in tensors if name is None], {name: x for name, x in tensors if name is not None}


def as_fp64_arrays(tensors: list[torch.Tensor]) -> list[Any]:
    """Return the tensors as FP64 NumPy arrays."""
    return [tensor.cpu().double().numpy() for tensor in tensors]


class LoadedModule:
    """A model built or unpickled in a worker, which can be run, exported and saved in any setting."""

    def __init__(self, network: Network, device: Device) -> None:
        """Build or unpickle the model from its recipe with a fixed seed, and move it to the device."""
        assert network.model.recipe is not None
        use_device(device)
        self._network, self.device = network, device_name(device)
        package, argument = network.model.recipe
        torch.manual_seed(0)
        with torch.device("cpu" if network.model.has_weights or network.convolutional else self.device):
            self._module = _BUILDERS[package](argument, network)
        self._module.to(self.device)

    def run(self, setting: Setting, given: TrialInputs) -> Run:
        """Return the call that a trial times: a forward pass or a decoding step."""
        return self._run(self._advised(setting), setting, given)

    def run_around(self, encoder: Callable[..., Any], setting: Setting, given: TrialInputs) -> Run:
        """Return a benchmark of `generate` in which the function `encoder` replaces the model's own encoder.

        `setting` is that of the library which runs the encoder. PyTorch runs the decoder.
        """
        from precadvisor.libraries.torch.encoder import replace_encoder

        def insisting(**tensors: Any) -> Any:
            """Run the encoder. Raise `Error` if it rejects the inputs, so that PyTorch's is not timed."""
            try:
                return encoder(**tensors)
            except (TypeError, ValueError) as error:
                raise Error(f"its encoder does not take the call that generate makes: {error}") from None

        module = self._advised(setting := decoder_setting(setting))
        replace_encoder(module.module.network, insisting)
        remark = f"It runs only the encoder. PyTorch runs the decoder, in {setting.precision}."
        return self._run(module, setting, given)._replace(remark=remark)

    def _run(self, module: torch.nn.Module, setting: Setting, given: TrialInputs) -> Run:
        """Bind a module that is already in the setting to the trial's inputs."""
        home = "cpu" if given.data_on == "host" else self.device
        args, kwargs = as_arguments(given.operands, home)

        def one_pass(args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
            """Return the floating-point outputs of one forward pass."""
            with torch.no_grad():
                results = module(*args, **kwargs)
            return list(results) if self._network.model.generates else floats_in(results)

        call: Callable[[], object] = partial(module, *args, **kwargs)
        if self._network.decoding:
            context, compiled = [*args, *kwargs.values()][0], is_compiled(setting)
            module.run_eagerly()  # Only the step is compiled, and not the pass that is checked.
            call = compiled_step(module.module, context) if compiled else eager_step(module, context)
        elif self._network.generating:  # Only a prompt's last token needs logits.
            call = partial(module, *args, **kwargs | {"use_cache": True, "logits_to_keep": 1})
        return Run(
            call,
            as_fp64_arrays,
            checked_call=partial(one_pass, args, kwargs),
            evaluate=lambda others: one_pass(*as_arguments(others, home)),
            first_overflow=partial(self.first_overflow, setting, args, kwargs),
        )

    def copy(self) -> torch.nn.Module:
        """Return a copy of the module, for a trial that changes it."""
        return copy_module(self._module, torch.clone)

    def reset(self, copy: torch.nn.Module) -> None:
        """Give a copy's parameters and buffers their loaded values again, in place."""
        loaded = dict((*self._module.named_parameters(), *self._module.named_buffers()))
        for name, tensor in (*copy.named_parameters(), *copy.named_buffers()):
            # A forward pass may have made or resized a buffer that it uses as a cache.
            if name in loaded and loaded[name].shape == tensor.shape and tensor.layout == torch.strided:
                tensor.detach().copy_(loaded[name].detach())

    def export(self, arguments: Arguments, folder: Path) -> None:
        """Write an FP32 copy of the module to the folder as ONNX, or of its encoder if it generates."""
        from precadvisor.libraries.torch.export import Export

        plain = copy_module(
            self._module, lambda x: x.to("cpu", torch.float32 if x.is_floating_point() else None)
        )
        original, model = self._module, self._network.model
        if model.generates:
            from precadvisor.libraries.torch.encoder import parameters_read

            plain, original = (each.network.get_encoder() for each in (plain, original))
            arguments = [(name, x) for name, x in arguments if name in parameters_read(original)]
        Export(plain, original, arguments, "cpu").as_onnx(folder, any_length=model.sizes_vary)

    def save(self, setting: Setting, arguments: Arguments, path: Path) -> Signature:
        """Save the module in the setting with torch.export, and return its signature.

        Compiling and capturing graphs are left to run.py.
        """
        from precadvisor.libraries.torch.export import Export

        module = self._advised(setting)
        module.run_eagerly()
        return Export(module, self._module, arguments, self.device).as_program(path)

    def _advised(self, setting: Setting) -> torch.nn.Module:
        """Return the module in the setting, leaving the loaded one unchanged."""
        return AdvisedModule(self._module, setting, None, training=False)

    def first_overflow(self, setting: Setting, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
        """Return the first layer whose output holds infinity or NaN in the setting, if any.

        Hooks fire innermost first, so the first one to see such a value is on the layer that made it.
        """
        module = self._advised(setting._replace(options=tuple({TorchOption.AUTOCAST} & set(setting.options))))
        found: list[str] = []

        def check_output(name: str, layer: torch.nn.Module, inputs: Any, output: Any) -> None:
            # Attention masks hold minus infinity on purpose, so only a layer with weights is blamed for it.
            faulty = (
                x.isnan() | (x.isinf() if layer._parameters else x.isposinf()) for x in floats_in(output)
            )
            if not found and any(fault.any() for fault in faulty):
                found.append(printable(f"{name or 'the model itself'} ({type(layer).__name__})")[:120])

        for name, layer in module.module.named_modules():
            layer.register_forward_hook(partial(check_output, name))
        with torch.no_grad():
            module(*args, **kwargs)
        return found[0] if found else None
