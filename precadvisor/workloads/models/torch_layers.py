"""Finds a module's layers by running a copy on torch's meta device, which has shapes but no values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from precadvisor.workloads.models.base import Input, LayerWork
from precadvisor.workloads.models.layout import layers_from_shapes
from precadvisor.workloads.models.torch_copies import copy_module


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    """A torch function mode that records the work of each call, apart from views and dropout."""

    def __init__(self) -> None:
        """Start with no torch calls recorded."""
        super().__init__()
        self.layers: list[LayerWork] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Run a torch call, and record its work unless it is a view or dropout."""
        result = func(*args, **(kwargs or {}))
        output = next((leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)), None)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        name = getattr(func, "__name__", "")
        is_view = (
            output is not None and output._is_view() and not name.endswith(("linear", "matmul", "forward"))
        )
        if output is not None and tensors and not is_view and "dropout" not in name:
            self.layers.append(_call_work(name, tensors, output))
        return result


def _call_work(name: str, tensors: Sequence[torch.Tensor], output: torch.Tensor) -> LayerWork:
    """Describe the work of one torch call, from the function's name and its tensors."""
    weights = [t for t in tensors if isinstance(t, torch.nn.Parameter) and t.ndim >= 2]
    inputs = sum(t.numel() for t in tensors if not isinstance(t, torch.nn.Parameter))
    outputs, count = output.numel(), sum(weight.numel() for weight in weights)
    if weights and name.startswith("conv"):
        depthwise = weights[0].shape[1] == 1 and tensors[0].shape[1] > 1
        positions = min(inputs // tensors[0].shape[1], outputs // output.shape[1])
        return LayerWork(
            "depthwise" if depthwise else "convolution", inputs, outputs, 2 * count * positions, count
        )
    if any(word in name for word in ("linear", "mm", "matmul", "attention", "lstm", "gru")):
        if weights:
            return LayerWork("product", inputs, outputs, 2 * count * outputs / output.shape[-1], count)
        depth = 2 * tensors[1].shape[-2] if "attention" in name else tensors[0].shape[-1]
        return LayerWork("attention", inputs, outputs, 2 * outputs * depth)
    return LayerWork(
        "pointwise" if inputs % max(outputs, 1) == 0 and "pool" not in name else "copy", inputs, outputs
    )


def layers_of(module: torch.nn.Module, inputs: Sequence[Input], positions: int) -> tuple[LayerWork, ...]:
    """Return the work of each layer of a module, for a batch of one.

    If it cannot run on the meta device, the work is guessed from its weights and `positions` pixels or
    tokens.
    """
    try:
        meta_copy = copy_module(module, lambda tensor: torch.empty_like(tensor, device="meta")).float().eval()
        for part in meta_copy.modules():  # The user's hooks may keep what they are shown.
            part._forward_hooks.clear()
        values = {given: _meta_input(given) for given in inputs}
        positional = [values[given] for given in inputs if given.name is None]
        with torch.no_grad(), torch.device("meta"), _Recorder() as recorder:
            meta_copy(*positional, **{given.name: values[given] for given in inputs if given.name})
        return tuple(recorder.layers)
    except Exception:  # Code that looks at values cannot run there.
        shapes = [tuple(weight.shape) for weight in module.parameters()]
        return tuple(layers_from_shapes(shapes, positions, convolutional=4 in map(len, shapes)))


def _meta_input(given: Input) -> torch.Tensor:
    """Make a meta tensor with a batch of one for this input."""
    dtype = torch.float32 if "float" in given.dtype else getattr(torch, given.dtype)
    return torch.empty((1, *given.shape), dtype=dtype, device="meta")
