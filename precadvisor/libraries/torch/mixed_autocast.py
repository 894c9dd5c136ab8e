"""Keeps some modules out of a training step's autocast. Snippets hold a copy of this code."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from precadvisor.libraries.torch.mixed import ROOT, cast


class _OpenAutocasts(threading.local):
    """The autocast contexts that this thread's hooks have entered, the innermost last."""

    def __init__(self) -> None:
        self.stack: list[Any] = []


class WideModules:
    """Gives the modules named in `wide` their own types, where autocast runs the others in `low`.

    The weights stay as they are. Outside `hooked`, so does the model.
    """

    def __init__(self, model: torch.nn.Module, low: torch.dtype, wide: dict[str, torch.dtype]) -> None:
        """Find the submodules whose dtype differs from their parent's, and which therefore need hooks.

        `wide` gives dtypes by submodule name. All other submodules run under autocast in `low`.
        """
        self._model, self._edges, inside = model, [], dict[str, Any]()
        for name, module in model.named_modules():
            outer, own = inside[name.rpartition(".")[0]] if name else low, wide.get(name or ROOT, low)
            is_container = type(module).forward is torch.nn.Module.forward
            inside[name] = outer if is_container else own
            if own != outer and not is_container:
                self._edges.append((module, own, own == low))

    def hooked(self) -> ExitStack:
        """Register forward hooks that switch autocast for each submodule with a dtype of its own.

        Return a context manager that removes the hooks on exit.
        """
        device, entered, hooks = next(self._model.parameters()).device.type, _OpenAutocasts(), ExitStack()

        def enter(dtype: torch.dtype, is_low: bool, module: Any, args: Any, kwargs: Any) -> Any:
            narrow = dtype != torch.float32
            # Autocast's cache does not tell one 16-bit type from the other.
            context = torch.autocast(device, dtype if narrow else None, enabled=narrow, cache_enabled=False)
            entered.stack.append(context.__enter__())
            return None if is_low else cast((args, kwargs), torch.float32)

        def leave(dtype: torch.dtype, module: Any, args: Any, outputs: Any) -> Any:
            if entered.stack:  # An earlier hook may have raised.
                entered.stack.pop().__exit__(None, None, None)
            return outputs if dtype == torch.float32 else cast(outputs, torch.float32)

        for module, dtype, is_low in self._edges:
            before = module.register_forward_pre_hook(partial(enter, dtype, is_low), with_kwargs=True)
            hooks.enter_context(before)
            hooks.enter_context(module.register_forward_hook(partial(leave, dtype), always_call=True))
        return hooks

    @contextmanager
    def hooked_within(self, autocast: Callable[[Any], Any], device: torch.device) -> Iterator[None]:
        """Enter `autocast(device)`, with hooks that switch autocast for submodules with their own dtype."""
        with autocast(device), self.hooked():
            yield

    def hook_backward(self, outputs: Iterable[Any]) -> None:
        """Make the per-submodule autocast hooks apply during a backward pass from `outputs` too.

        Layers with activation checkpointing need this, as they run their forward pass again then.
        """
        running: list[Callable[[], None]] = []

        def begin(gradient: Any) -> None:
            if not running:
                running.append(self.hooked().close)
                end = partial(_run_all, running)
                weakref.finalize(end, _run_all, running)  # A pass that raises drops its callbacks.
                torch.autograd.Variable._execution_engine.queue_callback(end)

        for output in outputs:
            if torch.is_tensor(output) and output.grad_fn:
                output.register_hook(begin)


def _run_all(callbacks: list[Callable[[], None]]) -> None:
    """Call each of the callbacks once, and empty the list."""
    while callbacks:
        callbacks.pop()()
