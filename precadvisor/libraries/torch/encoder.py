"""Lets another runtime run the encoder of a model that generates. Saved folders hold a copy of this code."""

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from precadvisor.workloads.held.network_call import unusual_options


def parameters_read(encoder: Any) -> set[str]:
    """Return the names of the arguments that an encoder's `forward` really uses, judging by its bytecode.

    For example, Whisper's accepts an attention mask, and ignores it.
    """
    code = inspect.unwrap(type(encoder).forward).__code__
    operands = (step.argval for step in dis.get_instructions(code))
    used = [name for operand in operands for name in (operand if isinstance(operand, tuple) else [operand])]
    return {name for name in code.co_varnames[: code.co_argcount] if name in used}


def replace_encoder(network: Any, fast: Callable[..., Any]) -> None:
    """Patch the `forward` of the network's encoder to call `fast`, an exported version of that encoder.

    If `fast` rejects a call with `TypeError` or `ValueError`, the original `forward` runs.
    """
    encoder = network.get_encoder()
    own, order = encoder.forward, list(inspect.signature(encoder.forward).parameters)
    unread = set(order) - parameters_read(encoder)

    @functools.wraps(own)
    def forward(*args: Any, **named: Any) -> Any:
        given = unusual_options({**dict(zip(order, args, strict=False)), **named})
        try:
            outputs = fast(**{name: x for name, x in given.items() if name not in unread})
        except (TypeError, ValueError):  # It was built for other arguments, sizes or branches.
            return own(*args, **named)
        for name, x in outputs.items():
            if torch.is_tensor(x) and x.is_floating_point():
                outputs[name] = x.to(network.dtype)
        return outputs

    encoder.forward = forward
