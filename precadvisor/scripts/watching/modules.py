"""Recognises torch modules and their training steps in a running script."""

import sys
from types import FrameType
from typing import Any

from precadvisor.arrays.values import precision_named
from precadvisor.scripts.names import called_name, calls_in, chains, is_chain
from precadvisor.scripts.source import Region, Statement
from precadvisor.scripts.watching.variables import read_chains


def is_module(value: object) -> bool:
    """Return whether a value is a torch module."""
    return issubclass(type(value), getattr(sys.modules.get("torch.nn"), "Module", ()))


def layer_names(module: Any) -> set[str]:
    """Return the lower-case class names of a torch module's layers, such as "linear" and "conv2d"."""
    return {type(layer).__name__.lower() for layer in module.modules()}


def autocast_precision() -> str | None:
    """Return the precision of torch's autocast, if it is on."""
    if torch := sys.modules.get("torch"):
        for kind in ("cuda", "cpu"):
            if torch.is_autocast_enabled(kind):
                return precision_named(str(torch.get_autocast_dtype(kind)).removeprefix("torch."))
    return None


def network_called(statement: Statement, frame: FrameType) -> tuple[str, Any] | None:
    """Return (source expression, module) for the first torch module with weights that a statement calls.

    Return None if it calls none.
    """
    if "torch" not in sys.modules:
        return None
    callees = chains(call.func for call in statement.calls if is_chain(call.func))
    return _first_network(frame, callees)


def starts_a_step(statement: Statement, frame: FrameType) -> bool:
    """Return whether autograd is on, and a statement calls a module with weights or passes it to a call."""
    calls = calls_in([statement.node])
    used = chains(node for call in calls for node in (call.func, *call.args) if is_chain(node))
    return has_gradients() and _first_network(frame, used) is not None


def _first_network(frame: FrameType, expressions: list[str]) -> tuple[str, Any] | None:
    """Return the first of the expressions that is a module with weights, and that module."""
    found = [(name, x) for name, x in read_chains(frame, expressions).items() if name in expressions]
    return next(
        ((name, x) for name, x in found if is_module(x) and next(x.parameters(), None) is not None), None
    )


def without_spare_storage(value: Any) -> Any:
    """Clone a torch tensor that views under half of its base, and return any other value unchanged.

    Pickling such a view would write all of its base.
    """
    is_view = type(value) is getattr(sys.modules.get("torch"), "Tensor", None) and value._base is not None
    return value.detach().clone() if is_view and value._base.numel() > 2 * value.numel() else value


def is_in_a_module(frame: FrameType | None) -> bool:
    """Return whether a frame runs inside the call of a torch module."""
    while frame and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return frame is not None


def has_gradients() -> bool:
    """Return whether autograd is recording."""
    return bool(sys.modules["torch"].is_grad_enabled())


def optimizer_of(step: Region, frame: FrameType) -> tuple[type, dict[str, Any]]:
    """Return the class and settings of a training step's optimiser. SGD stands in for an update by hand."""
    calls = [
        call.func for call in calls_in(each.node for each in step.updates) if called_name(call) == "step"
    ]
    optim = sys.modules["torch"].optim
    found = [x for x in read_chains(frame, chains(calls)).values() if isinstance(x, optim.Optimizer)]
    return (type(found[0]), found[0].defaults) if found else (optim.SGD, {"lr": 1e-3})


def weights_version(module: Any) -> int:
    """Return a number that changes whenever a module's weights are written to or replaced."""
    tensors = (*module.parameters(), *module.buffers())
    return hash(tuple((id(x), x.is_inference() or x._version) for x in tensors))
