"""Keeps some modules of a converted model in a wider type. Snippets hold a copy of this code."""

from functools import partial
from typing import Any

import torch

ROOT = "(model)"  # The name of the model's own operations, outside its modules.


def cast(value: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point tensors in a value, which may be nested in dicts, tuples and lists."""
    if torch.is_tensor(value):
        return value.to(dtype) if value.is_floating_point() else value
    if isinstance(value, dict):
        changed = {key: cast(item, dtype) for key, item in value.items()}
        return changed if type(value) is dict else type(value)(**changed)
    if isinstance(value, (tuple, list)):
        items = [cast(item, dtype) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def cast_inputs(dtype: torch.dtype, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """Cast a module's arguments, as a forward pre-hook."""
    return cast((args, kwargs), dtype)


def cast_outputs(dtype: torch.dtype, module: torch.nn.Module, args: Any, outputs: Any) -> Any:
    """Cast a module's outputs, as a forward hook."""
    return cast(outputs, dtype)


def mix(
    model: torch.nn.Module, original: torch.nn.Module, low: torch.dtype, wide: dict[str, torch.dtype]
) -> torch.dtype:
    """Run the submodules named in `wide` in the dtypes it gives, and return the dtype for the model's inputs.

    `model` is a copy of `original` in the dtype `low`, and is changed in place: those submodules get their
    weights from `original` again, and hooks that cast their inputs and outputs.
    """
    inside: dict[str, Any] = {}
    for (name, module), source in zip(model.named_modules(), original.modules()):  # noqa: B905
        outer, own = inside.get(name.rpartition(".")[0]), wide.get(name or ROOT, low)
        is_container = isinstance(module, (torch.nn.ModuleList, torch.nn.ModuleDict))
        inside[name] = outer if is_container else own
        for key, tensor in (*source.named_parameters(recurse=False), *source.named_buffers(recurse=False)):
            if own != low and tensor.is_floating_point():
                values = tensor.detach().to(getattr(module, key).device, own, copy=True)
                is_weight = isinstance(tensor, torch.nn.Parameter)
                setattr(
                    module, key, torch.nn.Parameter(values, tensor.requires_grad) if is_weight else values
                )
        if name and own != outer and not is_container:
            module.register_forward_pre_hook(partial(cast_inputs, own), with_kwargs=True)
            module.register_forward_hook(partial(cast_outputs, outer))
    return wide.get(ROOT, low)
