"""Converts a module's tensors, in a copy or in place."""

import copy
from collections.abc import Callable
from typing import Any

import torch


def copy_module(module: Any, convert: Callable[[Any], Any]) -> Any:
    """A deep copy whose tensors are `convert`'s results, so that no weight is ever held in a third form."""
    memo: dict[int, Any] = {}
    for part in module.modules():
        # Plain attributes too: weight_norm leaves one that deepcopy refuses.
        for tensor in (*part._parameters.values(), *part._buffers.values(), *vars(part).values()):
            if torch.is_tensor(tensor) and id(tensor) not in memo:
                new = convert(tensor.detach())
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                memo[id(tensor)] = torch.nn.Parameter(new, tensor.requires_grad) if is_parameter else new
    return copy.deepcopy(module, memo)


def convert_in_place(module: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert the module's tensors, and keep the parameter objects that an optimiser holds."""
    for part in module.modules():
        for name, value in vars(part).items():
            if torch.is_tensor(value):  # Neither a parameter nor a buffer, so torch would leave it behind.
                vars(part)[name] = convert(value)
    return module._apply(convert)
