"""Converts a module's tensors, in a copy or in place."""

import copy
from collections.abc import Callable

import torch


def copy_module(module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.nn.Module:
    """Return a deep copy of a module, with each tensor replaced by `convert(tensor)`.

    The original tensors are never copied, which saves memory.
    """
    memo: dict[int, torch.Tensor] = {}
    for part in module.modules():
        # Plain attributes too: weight_norm leaves one that deepcopy refuses.
        for tensor in (*part._parameters.values(), *part._buffers.values(), *vars(part).values()):
            if torch.is_tensor(tensor) and id(tensor) not in memo:
                new = convert(tensor.detach())
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                memo[id(tensor)] = torch.nn.Parameter(new, tensor.requires_grad) if is_parameter else new
    return copy.deepcopy(module, memo)


def convert_in_place(
    module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]
) -> torch.nn.Module:
    """Convert the module's tensors, and keep the parameter objects that an optimiser holds."""
    for part in module.modules():
        for name, value in vars(part).items():
            if torch.is_tensor(value):  # Neither a parameter nor a buffer, so torch would leave it behind.
                vars(part)[name] = convert(value)
    return module._apply(convert)
