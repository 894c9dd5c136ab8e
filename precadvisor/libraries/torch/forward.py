"""The forward pass of a converted torch module. Snippets and saved folders hold a copy of this code."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from precadvisor.workloads.models.torch_copies import copy_module


class Casts(NamedTuple):
    """How tensors are converted on their way into and out of a module. A dtype of None keeps the type."""

    dtype: torch.dtype = None
    result_dtype: torch.dtype = None
    channels_last: bool = False

    def convert(self, tensor: torch.Tensor, device: torch.device | str | None, copy: bool) -> torch.Tensor:
        """Return an input or a weight on the device, in the module's type and memory format."""
        channels_last = self.channels_last and tensor.ndim == 4
        return tensor.to(
            device=device,
            dtype=self.dtype if tensor.is_floating_point() else None,
            memory_format=torch.channels_last if channels_last else torch.preserve_format,
            copy=copy,
        )

    def restore(self, outputs: Any, device: torch.device, copy: bool) -> Any:
        """Return the outputs on the caller's device, in the type that the original module returns."""

        def restore_tensor(tensor: torch.Tensor) -> torch.Tensor:
            dtype = self.result_dtype if tensor.is_floating_point() else None
            tensor = tensor.to(device=device, dtype=dtype, copy=copy)
            return tensor.contiguous() if self.channels_last else tensor

        return tree_map_only(torch.Tensor, restore_tensor, outputs)


def float_type(module: torch.nn.Module) -> torch.dtype:
    """Return the dtype of the module's first floating-point tensor, or float32 if it has none."""
    tensors = (*module.parameters(), *module.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)


def convert_copy(module: torch.nn.Module, casts: Casts, device: str | None) -> torch.nn.Module:
    """Return a copy of the module with its tensors converted, and moved to the device."""
    return copy_module(module, lambda tensor: casts.convert(tensor, device, copy=True))


class ForwardPass:
    """Calls a converted module. It takes and returns the types that the original does, on any device."""

    def __init__(self, module: torch.nn.Module, casts: Casts) -> None:
        """Start as a plain call of the module, with no autocast, captured graphs or gradients."""
        self.function, self.casts = module, casts
        self.context: Callable[[torch.device], AbstractContextManager[object]] = nullcontext
        self.tracing_context: Callable[[], AbstractContextManager[object]] = nullcontext
        self.graphs: Callable[..., Any] | None = None
        self.keeps_gradients = False
        self.copies_inputs = False  # For a module that changes its arguments in place.
        self._weight = next(iter((*module.parameters(), *module.buffers())), None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Replay a captured graph or run the module, and return outputs in the caller's type and device."""
        leaves, structure = tree_flatten((args, kwargs))
        caller_device, device = self.devices(leaves)
        with torch.set_grad_enabled(self.keeps_gradients and torch.is_grad_enabled()):
            outputs = self.graphs(self, leaves, structure, tuple(kwargs)) if self.graphs else None
            if outputs is not None:
                return outputs
            return self.casts.restore(self.run(leaves, structure, device), caller_device, copy=False)

    def devices(self, leaves: list[Any]) -> tuple[torch.device, torch.device]:
        """Return the device of the caller's tensors, and the device of the module."""
        caller_device = next((x.device for x in leaves if torch.is_tensor(x)), torch.device("cpu"))
        return caller_device, caller_device if self._weight is None else self._weight.device

    def run(self, leaves: list[Any], structure: TreeSpec, device: torch.device) -> Any:
        """Convert the flattened arguments, call the module, and return its outputs as they are."""
        copy = self.copies_inputs
        converted = [self.casts.convert(x, device, copy) if torch.is_tensor(x) else x for x in leaves]
        args, kwargs = tree_unflatten(converted, structure)
        with self.context(device), self.tracing_context():
            return self.function(*args, **kwargs)
