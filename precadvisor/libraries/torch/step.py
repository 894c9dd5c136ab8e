"""The training step. Trials time this class, `Advice.function` returns it, and snippets hold a copy of it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch

from precadvisor.libraries.torch.batches import Batch, kind_of, loss_from, place_batch, split_batch
from precadvisor.libraries.torch.forward import Casts
from precadvisor.libraries.torch.snapshots import Snapshot

LOSS_SCALE_STEP, LEAST_LOSS_SCALE = 16, 2.0**-8


class TrainingStep:
    """Trains a module: `step(x, target)` or `step(batch)` updates its parameters, and returns the loss.

    `optimizer` and `scaler` are there for schedulers and checkpoints. Set `max_grad_norm` to clip.
    """

    def __init__(
        self, module: torch.nn.Module, loss: Any, optimizer: Any, casts: Casts, dtype: torch.dtype | None
    ) -> None:
        """Set up a training step with no compilation or CUDA graphs, under autocast if `dtype` is given.

        The module is already converted, and `casts` converts each batch to match. `loss` is a function of
        (output, target), or None if the model returns its own loss.
        """
        self.module, self.optimizer, self._loss, self._casts = module, optimizer, loss, casts
        self._device, self._dtype = next(module.parameters()).device, dtype
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=dtype == torch.float16)
        self.max_grad_norm: float | None = None
        self.target: str | bool = loss is not None  # See `split_batch`.
        self.contexts: list[Callable[[], AbstractContextManager[object]]] = []  # Around both passes.
        self.compiler: Callable[[object], Any] | None = None  # Gives the forward pass for a kind of batch.
        self.graphs: Any = None
        self._accumulated, self._has_scale = 0, not self.scaler.is_enabled()

    def __call__(self, *items: Any, **named: Any) -> torch.Tensor:
        """Update the parameters by this batch's gradient and any accumulated ones, and return its loss."""
        loss = self._add_gradients(self.batch_of(items, named), is_last=True)
        self.update()
        return loss

    def accumulate(self, *items: Any, **named: Any) -> torch.Tensor:
        """Keep this batch's gradient for the next update, which takes the mean, and return its loss."""
        return self._add_gradients(self.batch_of(items, named), is_last=False)

    def update(self) -> None:
        """Take the optimiser's step with the accumulated gradients, if there are any."""
        count, self._accumulated = self._accumulated, 0
        if not count:
            return
        if count > 1:
            torch._foreach_div_([weight.grad for weight in self._with_gradients()], count)
        if self.max_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self._with_gradients(), self.max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def batch_of(self, items: tuple[Any, ...], named: dict[str, Any]) -> Batch:
        """Return a call's arguments as a batch on the module's device."""
        return place_batch(split_batch(self.module, items, named, self.target), self._casts, self._device)

    def loss_of(self, batch: Batch) -> torch.Tensor:
        """Run the model in the step's precision, and the loss function in FP32."""
        with self.autocast():
            output = self.module(*batch.args, **batch.kwargs)
        return loss_from(output, batch.target, self._loss)

    def autocast(self) -> Any:
        """Return a `torch.autocast` context for the step's dtype, or a null context if it has none."""
        if self._dtype is None:
            return nullcontext()
        # A graph must not point into autocast's cache, which is freed after each call. Compiled code has
        # no use for it, and is then the same with and without a graph.
        is_eager = self.compiler is None and self.graphs is None
        return torch.autocast(self._device.type, self._dtype, cache_enabled=is_eager)

    def switches(self) -> AbstractContextManager[object]:
        """Enable gradients and enter `self.contexts`, such as TF32's, for the forward and backward passes.

        Return a context manager that exits them all.
        """
        with ExitStack() as stack:
            for context in (torch.enable_grad, *self.contexts):
                stack.enter_context(context())
            return stack.pop_all()

    def _add_gradients(self, batch: Batch, *, is_last: bool) -> torch.Tensor:
        """Run the forward and backward passes on the batch, add to each `grad`, and return the loss.

        `is_last` says that the optimiser steps next, so a CUDA graph's gradients need not be copied.
        """
        kind = kind_of(batch) if self.graphs or self.compiler else None
        forward = (self.compiler and self.compiler(kind)) or self.loss_of
        backward, graphs = partial(self._backward, forward), self.graphs if kind else None
        captured = graphs and graphs.replay(backward, batch, (forward, kind))
        if not self._accumulated:  # Only now, so that the GPU is already at work.
            self._zero_gradients()
        if captured:
            for weight, gradient in captured.gradients:
                if weight.grad is None:  # The next replay overwrites the graph's buffer.
                    weight.grad = gradient if is_last else gradient.clone()
                elif weight.grad is not gradient:
                    weight.grad.add_(gradient)
            loss = captured.loss.clone()
        else:
            run = partial(backward, batch)
            if graphs:
                run = partial(graphs.run_eagerly, backward, batch, (forward, kind))
            loss = run() if self._has_scale or self._accumulated else self._at_largest_scale(run)
        self._accumulated += 1
        return loss

    def _backward(
        self, forward: Callable[[Batch], torch.Tensor], batch: Batch, weights: Sequence[Any] | None = None
    ) -> torch.Tensor:
        """Compute the loss `forward(batch)`, backpropagate it with loss scaling, and return it.

        If `weights` is given, no other tensor gets a gradient.
        """
        with self.switches():
            loss = forward(batch)
            self.scaler.scale(loss).backward(inputs=weights)
        return loss.detach()

    def _at_largest_scale(self, run: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Call `run`, a forward and backward pass, at ever lower loss scales until the gradients are finite.

        Return the loss. This keeps the GradScaler from skipping the first batches.
        """
        before, start = Snapshot(self.module), self.scaler.get_scale()
        while (loss := run()).isfinite():
            if all(weight.grad.to_dense().isfinite().all() for weight in self._with_gradients()):
                self._has_scale = True
                return loss
            if (scale := self.scaler.get_scale()) <= LEAST_LOSS_SCALE:
                break
            self.scaler.update(scale / LOSS_SCALE_STEP)
            self._zero_gradients()
            before.restore()
        self.scaler.update(start)  # No scale helps this batch, and the scaler will skip it.
        return loss

    def _with_gradients(self) -> list[torch.Tensor]:
        """Return the optimiser's parameters that have a gradient."""
        return [x for group in self.optimizer.param_groups for x in group["params"] if x.grad is not None]

    def _zero_gradients(self) -> None:
        """Drop the gradients of the module's parameters, and of any others in the optimiser."""
        for weight in (*self.module.parameters(), *self._with_gradients()):
            weight.grad = None
