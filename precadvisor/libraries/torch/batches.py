"""Takes a training batch to its loss. Snippets hold a copy of this code."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from precadvisor.libraries.torch.forward import Casts
from precadvisor.libraries.torch.snapshots import Snapshot
from precadvisor.workloads.models.torch_copies import copy_module


class Batch(NamedTuple):
    """The model's arguments for one step, and the target if there is a loss function to give it to."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any = None

    def half(self, which: int) -> "Batch":
        """Return the first (0) or the second (1) half of the examples."""
        size = next(len(x) for x in tree_leaves(self) if torch.is_tensor(x) and x.ndim)
        if size < 2:
            raise ValueError("one example has no halves")
        rows = slice(which * (size // 2), (which + 1) * (size // 2))
        half: Batch = tree_map_only(torch.Tensor, lambda x: x[rows] if x.shape[:1] == (size,) else x, self)
        return half


def split_batch(
    module: torch.nn.Module, items: tuple[Any, ...], named: Mapping[str, Any], target: str | bool
) -> Batch:
    """Split a batch, given whole or as arguments, into the model's arguments and the target.

    `target` is False for no target, True for the last item, or the name that it has in a dict.
    """
    args = list(items[0] if len(items) == 1 and isinstance(items[0], (tuple, list)) else items)
    kwargs = {**args.pop(0), **named} if args and isinstance(args[0], Mapping) else dict(named)
    answer = None
    if target:
        if len(args) + len(kwargs) < 2:
            raise ValueError("with a loss function, a batch needs the model's input and then the target")
        if isinstance(target, str) and target in kwargs:
            answer = kwargs.pop(target)
        else:
            answer = args.pop() if args else kwargs.popitem()[1]
    if kwargs and not args and _takes_one_dict(module, kwargs):
        return Batch((kwargs,), {}, answer)
    return Batch(tuple(args), kwargs, answer)


def _takes_one_dict(module: torch.nn.Module, kwargs: dict[str, Any]) -> bool:
    """Return whether the module takes a dict batch as its one argument, and not as keywords."""
    own = inspect.signature(module.forward).parameters.values()
    needed = [p for p in own if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return len(needed) == 1 and not any(p.name in kwargs for p in own)


def own_loss(output: Any) -> Any:
    """Return the loss that a model's output holds, or None if it holds none."""
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif hasattr(output, "loss"):
        output = output.loss
    elif isinstance(output, (tuple, list)) and output:
        output = output[0]
    return output if torch.is_tensor(output) and output.ndim == 0 and output.is_floating_point() else None


def returns_loss(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether the module's output for these arguments holds a loss.

    It runs a copy of the module in training mode, and then restores the buffers and random state.
    """
    weight, before = next(module.parameters()), Snapshot(module)
    batch = place_batch(split_batch(module, tuple(args), kwargs, False), Casts(weight.dtype), weight.device)
    try:
        with torch.no_grad():
            twin = copy_module(module, lambda tensor: tensor)
            return own_loss(twin.train()(*batch.args, **batch.kwargs)) is not None
    finally:
        before.restore()


def loss_from(output: Any, target: Any, loss: Callable[[Any, Any], Any] | None) -> torch.Tensor:
    """Return `loss(output, target)` with 16-bit outputs cast to FP32, as an FP32 scalar.

    If `loss` is None, return the loss that the model's output holds.
    """
    if loss is None:
        if (value := own_loss(output)) is None:
            raise ValueError("the model returns no loss of its own, so it needs a loss function")
        return value.float()
    value = loss(tree_map_only(torch.Tensor, _in_fp32, output), target)
    if not (torch.is_tensor(value) and value.numel() == 1):
        found = f"shape {tuple(value.shape)}" if torch.is_tensor(value) else f"a {type(value).__name__}"
        raise ValueError(f"the loss must return a tensor with one value, not {found}")
    return value.reshape(()).float()


def _in_fp32(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in FP32 if it is 16-bit, and contiguous (not channels-last) if it is 4D."""
    wide = tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
    return wide.contiguous() if wide.ndim == 4 else wide


def place_batch(batch: Batch, casts: Casts, device: torch.device) -> Batch:
    """Return the batch on the device, with its inputs in the module's type and layout."""

    def place(value: Any, how: Casts) -> Any:
        def convert(x: Any) -> torch.Tensor:
            return how.convert(torch.as_tensor(x), device, copy=False)

        return tree_map_only(lambda x: hasattr(x, "__dlpack__"), convert, value)

    return Batch(
        place(batch.args, casts), place(batch.kwargs, casts), place(batch.target, Casts(casts.dtype))
    )


def kind_of(batch: Batch) -> tuple[object, ...] | None:
    """Return a key of the batch's structure, shapes, dtypes and scalars, to look up compiled code or graphs.

    Return None if the batch must run eagerly: it holds a tensor that requires grad, or some other object.
    """
    leaves, structure = tree_flatten(batch)
    plain = (int, float, str, type(None))
    if not all(not x.requires_grad if torch.is_tensor(x) else isinstance(x, plain) for x in leaves):
        return None
    return str(structure), *((x.shape, x.dtype) if torch.is_tensor(x) else x for x in leaves)
