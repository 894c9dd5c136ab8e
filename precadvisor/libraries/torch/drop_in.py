"""Puts the fast version of a held model into a copy of its network."""

import copy
import warnings
from collections.abc import Callable, Collection
from functools import partial, update_wrapper
from typing import Any

import torch

from precadvisor.workloads.held.holders import by_name
from precadvisor.workloads.held.network_call import NetworkCall, sharing_tensors, unusual_options


class _FastMethod:
    """Stands in for a method of one network. A pickled copy of the network gets the plain method back."""

    def __init__(self, network: Any, name: str, run: Callable[..., Any]) -> None:
        update_wrapper(self, getattr(network, name))  # Holders read its signature.
        self._network, self._name, self._run = network, name, run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._network.training:
            return getattr(type(self._network), self._name)(self._network, *args, **kwargs)
        return self._run(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Return the class's original method, unoptimised, bound to a deep copy of the network."""
        return partial(getattr(type(self._network), self._name), copy.deepcopy(self._network, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (getattr(type(self._network), self._name), self._network)


def _twin(network: Any) -> Any:
    """Return a shallow copy of a torch module, which shares its layers but has its own dicts of hooks."""
    twin = object.__new__(type(network))
    hooks = {name: copy.copy(value) for name, value in vars(network).items() if "_hooks" in name}
    vars(twin).update(vars(network) | hooks)  # The user's hooks must not fire again in a comparison.
    return twin


def plain_copy(network: Any) -> Any:
    """Return a copy of a network in eval mode that shares its tensors."""
    return sharing_tensors(network).eval()


def with_fast_forward(call: NetworkCall, names: Collection[str], fast: Callable[..., Any]) -> Any:
    """Return a shallow copy of `call.network` whose `forward` runs `fast` for calls like those benchmarked.

    Those have the tensor arguments `names`, and the options of `call`. Any other call runs the original
    `forward`.
    """
    network, options = _twin(call.network), unusual_options(call.options)
    own = network.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        arguments = unusual_options(by_name(own, args, kwargs))
        tensors = {name: arguments.pop(name) for name in names if getattr(arguments.get(name), "ndim", 0)}
        if len(tensors) < len(names) or any(map(torch.is_tensor, arguments.values())) or arguments != options:
            return own(*args, **kwargs)
        result = fast(**tensors)
        return result[1] if call.head else result

    network.forward = _FastMethod(network, "forward", forward)
    return network


def with_fast_generate(network: Any, advised: Any) -> Any:
    """Return the network with `generate` running in `advised`, a converted copy of it.

    The network's own `generate` runs after an edit to its weights, and for a call whose logits overflow.
    """
    twin = _twin(network)
    own, versions = twin.generate, _weight_versions(twin)
    advised.module.register_forward_hook(_require_finite_logits)

    def generate(*args: Any, **kwargs: Any) -> Any:
        problem = "is out of date, as the weights have been edited"
        if versions == _weight_versions(twin):
            advised.module.generation_config = twin.generation_config  # The user may have changed it since.
            try:
                return advised.generate(*args, **kwargs)
            except FloatingPointError:
                if kwargs.get("streamer") is not None or kwargs.get("past_key_values") is not None:
                    raise  # These have been changed, so the call cannot be made again.
                problem = "gave infinity or NaN"
        message = f"precadvisor: the fast model {problem}. This call runs the accurate version."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return own(*args, **kwargs)

    twin.generate = _FastMethod(twin, "generate", generate)
    return twin


def _weight_versions(network: Any) -> list[tuple[int, int]]:
    """Return a value that changes when one of the network's weights is replaced, or edited in place."""
    return [(id(weight), 0 if weight.is_inference() else weight._version) for weight in network.parameters()]


def _require_finite_logits(network: Any, inputs: Any, outputs: Any) -> None:
    """Raise `FloatingPointError`, as a forward hook, if a generation step's logits cannot pick a token."""
    logits: Any = getattr(outputs, "logits", None)
    if getattr(logits, "ndim", 0) > 2 and not logits[:, -1].amax(-1).isfinite().all():
        raise FloatingPointError("precadvisor: the fast model's logits are not finite; use your own model")


def have_same_weights(first: Any, second: Any) -> bool:
    """Return whether two networks are of one class, and have equal tensors."""
    ours, theirs = first.state_dict(), second.state_dict()
    if type(first) is not type(second) or ours.keys() != theirs.keys():
        return False
    names = ours.keys() - set(getattr(first, "unloaded_weights", ()))
    return all(_is_same(ours[name].cpu(), theirs[name].cpu()) for name in names)


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two tensors have the same type and values. A weight that nothing reads may hold NaN."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return bool(torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True))
