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

_LOSS_SCALES = (2**16, 2**12, 2**8, 2**4, 1)
_MOST_GRADIENTS = 2**22  # If there are more, evenly spaced ones are compared.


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


def _floats(outputs: object) -> list[torch.Tensor]:
    """Return the floating-point tensors in a nested result."""
    return [leaf for leaf in tree_leaves(outputs) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def _arguments(operands: Sequence[Any], device: str) -> tuple[list[Any], dict[str, Any]]:
    """Return (name, array) pairs as positional and keyword arguments, in tensors on the device."""
    tensors = [(name, torch.from_numpy(values).to(device)) for name, values in operands]
    return [x for name, x in tensors if name is None], {name: x for name, x in tensors if name is not None}


def _as_fp64_arrays(tensors: list[torch.Tensor]) -> list[Any]:
    """Return the tensors as FP64 NumPy arrays."""
    return [tensor.cpu().double().numpy() for tensor in tensors]


class LoadedModule:
    """A model built or unpickled in a worker, which can be run, exported and saved in any setting."""

    def __init__(self, network: Network, device: Device) -> None:
        """Build or unpickle the model from its recipe with a fixed seed, and move it to the device."""
        assert network.model.recipe is not None
        use_device(device)
        self._network, self._device = network, device_name(device)
        package, argument = network.model.recipe
        torch.manual_seed(0)
        with torch.device("cpu" if network.model.has_weights or network.convolutional else self._device):
            self._module = _BUILDERS[package](argument, network)
        self._module.to(self._device)

    def run(self, setting: Setting, given: TrialInputs) -> Run:
        """Return the call that a trial times: a forward pass, a training step or a decoding step."""
        return self._run(self._advised(setting), setting, given)

    def run_around(self, encoder: Callable[..., Any], setting: Setting, given: TrialInputs) -> Run:
        """Return the trial of `generate` with the encoder's function in another library's setting."""
        from precadvisor.libraries.torch.encoder import replace_encoder

        def insisting(**tensors: Any) -> Any:
            """Run the encoder. A refusal fails the trial, which would otherwise time PyTorch's own."""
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
        home = "cpu" if given.data_on == "host" else self._device
        args, kwargs = _arguments(given.operands, home)

        def one_pass(args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
            """Return the floating-point outputs of one forward pass in eval mode."""
            was_training = module.training
            with torch.no_grad():  # Without dropout, so that settings can be compared.
                results = module.eval()(*args, **kwargs)
            module.train(was_training)
            return list(results) if self._network.model.generates else _floats(results)

        call: Callable[[], object] = partial(module, *args, **kwargs)
        if self._network.training:
            call = self._training_step(module.train(), call, setting)
        elif self._network.decoding:
            context, compiled = [*args, *kwargs.values()][0], is_compiled(setting)
            module.run_eagerly()  # Only the step is compiled, and not the pass that is checked.
            call = compiled_step(module.module, context) if compiled else eager_step(module, context)
        elif self._network.generating:  # Only a prompt's last token needs logits.
            call = partial(module, *args, **kwargs | {"use_cache": True, "logits_to_keep": 1})
        first_overflow = partial(self._first_overflow, setting, args, kwargs)
        run = Run(
            call, _as_fp64_arrays, checked_call=partial(one_pass, args, kwargs), first_overflow=first_overflow
        )
        if self._network.training:
            run = run._replace(gradients=partial(_gradients, module, args, kwargs, setting.precision))
        return run._replace(evaluate=lambda others: one_pass(*_arguments(others, home)))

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
        return Export(module, self._module, arguments, self._device).as_program(path)

    def _advised(self, setting: Setting) -> torch.nn.Module:
        """Return the module in the setting, leaving the loaded one unchanged."""
        training = self._network.training  # That converts its module in place, and rivals share this one.
        return AdvisedModule(
            copy_module(self._module, torch.clone) if training else self._module, setting, None, training
        )

    def _training_step(
        self, module: AdvisedModule, forward: Callable[[], Any], setting: Setting
    ) -> Callable[[], None]:
        """Return a call that does one forward pass, backward pass and AdamW step."""
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        if not weights:
            raise Error("the module has no weight to train")
        # A rate of zero does all the work, and leaves the weights in a state that can be timed again.
        optimiser = torch.optim.AdamW(weights, lr=0)
        scaler = torch.amp.GradScaler(
            self._device.partition(":")[0], init_scale=1, enabled=setting.precision == "fp16"
        )

        def step() -> None:
            optimiser.zero_grad()
            loss = torch.stack([output.float().mean() for output in _floats(forward())]).sum()
            scaler.scale(loss.to(self._device)).backward()
            scaler.step(optimiser)
            scaler.update()

        return step

    def _first_overflow(self, setting: Setting, args: list[Any], kwargs: dict[str, Any]) -> str | None:
        """Return the first layer whose output holds infinity or NaN in the setting, if any.

        Hooks fire innermost first, so the first one to see such a value is on the layer that made it.
        """
        module = self._advised(setting._replace(options=tuple({TorchOption.AUTOCAST} & set(setting.options))))
        found: list[str] = []

        def check_output(name: str, layer: torch.nn.Module, inputs: Any, output: Any) -> None:
            # Attention masks hold minus infinity on purpose, so only a layer with weights is blamed for it.
            faulty = (x.isnan() | (x.isinf() if layer._parameters else x.isposinf()) for x in _floats(output))
            if not found and any(fault.any() for fault in faulty):
                found.append(printable(f"{name or 'the model itself'} ({type(layer).__name__})")[:120])

        for name, layer in module.module.named_modules():
            layer.register_forward_hook(partial(check_output, name))
        with torch.no_grad():
            module.eval()(*args, **kwargs)
        return found[0] if found else None


def _gradients(module: AdvisedModule, args: list[Any], kwargs: dict[str, Any], precision: str) -> Any:
    """Return the weights' gradients as one NumPy array, for a fixed random mix of the outputs.

    A plain mean would have no gradient behind a normalisation. FP16 gets the largest loss scale that stays
    finite, as it would from a GradScaler.
    """
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    module.eval()  # Without dropout, so that settings can be compared.
    for scale in _LOSS_SCALES if precision == "fp16" else (1,):
        random = torch.Generator().manual_seed(0)
        outputs = [output for output in _floats(module(*args, **kwargs)) if output.requires_grad]
        loss = sum((x * torch.randn(x.shape, generator=random).to(x)).mean() for x in outputs)
        found = torch.autograd.grad(loss * scale, weights, allow_unused=True, materialize_grads=True)
        step = 1 + sum(each.numel() for each in found) // _MOST_GRADIENTS
        flat = torch.cat([each.to_dense().reshape(-1)[::step].cpu().double() / scale for each in found])
        if all(each.to_dense().isfinite().all() for each in found):
            break
        flat[0] = torch.nan
    module.train()
    return flat.cpu().numpy()
