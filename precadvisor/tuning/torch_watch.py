"""Looks at what goes into and comes out of each of a torch model's modules, and each operation inside one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from precadvisor.arrays.values import leaves
from precadvisor.libraries.torch.mixed import ROOT

UNFILLED = ("empty", "empty_like", "new_empty", "empty_strided")

# It is given the module's name, where the tensor is ("in", "out" or an operation's name), and the tensor.
Listener = Callable[[str, str, Any], None]


def floats_in(value: Any) -> list[Any]:
    """Return the non-empty floating-point tensors in a value."""
    return [x for x in leaves(value) if torch.is_tensor(x) and x.is_floating_point() and x.numel()]


class Operations(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A mode that shows a listener each operation's result. `inside` is the stack of running modules."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.inside, self._listener, self._listening = [ROOT], listener, False

    def tell(self, name: str, place: str, value: Any) -> None:
        """Pass a value's float tensors to the listener: all if `place` is "in", and otherwise the first."""
        if not self._listening:  # The listener's own operations are none of the model's.
            self._listening = True
            for tensor in floats_in(value)[: None if place == "in" else 1]:
                self._listener(name, place, tensor)
            self._listening = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch function, and show the listener its result if that is a new tensor."""
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "").strip("_")
        is_new = torch.is_tensor(result) and not (result._is_view() or name in (*UNFILLED, "get"))
        # Outside the model, as in a search for tokens, nothing is lowered.
        if is_new and len(self.inside) > 1:
            self.tell(self.inside[-1], name, result)
        return result


@contextmanager
def watching(model: Any, mode: Operations) -> Iterator[None]:
    """Within the context, pass each submodule's inputs, output and torch operations to `mode`."""

    def enter(name: str, module: Any, args: Any, kwargs: Any) -> None:
        mode.inside.append(name)
        mode.tell(name, "in", (args, kwargs))

    def leave(name: str, module: Any, args: Any, outputs: Any) -> None:
        mode.tell(mode.inside.pop(), "out", outputs)

    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.enter_context(
                module.register_forward_pre_hook(partial(enter, name or ROOT), with_kwargs=True)
            )
            stack.enter_context(module.register_forward_hook(partial(leave, name or ROOT), prepend=True))
        with mode:
            yield
