"""Runs a training step's forward and backward pass as a CUDA graph. Snippets hold a copy of this code.

The optimiser stays outside, where the host launches it while the graph runs. So schedulers, clipping and
checkpoints work as they always do.
"""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from precadvisor.libraries.torch.batches import Batch
from precadvisor.libraries.torch.python_state import PythonState, host_generators
from precadvisor.libraries.torch.snapshots import Snapshot

_MOST_STEP_GRAPHS, _MOST_COUNTED = 4, 1000
_WARM_UP_STEPS = 2  # They are the user's real steps, so nothing has to be undone.
_FIRST_RECAPTURE = 256  # Replays. The interval doubles.
_LOSS_TOLERANCE = 0.01
# Capturing does not pay after so many changes in a row, each within so many steps of the last.
_MOST_CHANGES, _STEADY_STEPS = 5, 10


class Captured(NamedTuple):
    """A graph, with the buffers of its batch, its loss and each weight's gradient."""

    graph: Any
    inputs: list[Any]
    loss: torch.Tensor
    gradients: list[tuple[torch.Tensor, torch.Tensor]]

    def replay(self, batch: Batch) -> "Captured":
        """Run the graph on a batch. That overwrites the loss and the gradients."""
        for buffer, value in zip(self.inputs, tree_leaves(batch)):  # noqa: B905
            if torch.is_tensor(buffer):
                buffer.copy_(value)
        self.graph.replay()
        return self


class StepGraphs:
    """Captures a graph for each kind of batch that recurs, for as long as that computes what Python would."""

    def __init__(self, module: torch.nn.Module, *roots: object) -> None:
        """Start with no CUDA graph. `roots` are further objects to watch for changes, such as the loss."""
        self.refusal: str | None = None  # Why it has stopped using graphs.
        self.replays, self.next_recapture = 0, float(_FIRST_RECAPTURE)
        self._module, self._roots, self._device = module, roots, next(module.parameters()).device
        self._stream = torch.cuda.Stream(self._device)
        self._captured: dict[object, Captured] = {}
        self._steps: Counter[object] = Counter()  # Since the last change, by kind of batch.
        self._state, self._changes, self._steady_steps = PythonState(self._device, module, *roots), 0, 0

    def replay(self, backward: Callable[..., torch.Tensor], batch: Batch, kind: object) -> Captured | None:
        """Run `backward`, the forward and backward passes, as a CUDA graph, capturing it first if need be.

        `kind` is a key of the batch's shapes and dtypes. Return the graph with its loss and gradients, or
        None if the caller must use `run_eagerly`.
        """
        if not self.refusal:
            self._follow_changes()
        has_room = kind in self._captured or len(self._captured) < _MOST_STEP_GRAPHS
        if self.refusal or self._state.obstacle or self._steps[kind] < _WARM_UP_STEPS or not has_room:
            return None
        with torch.cuda.device(self._device):
            expected = self._last_loss_of_old_graph(batch, kind)
            if kind not in self._captured:
                try:
                    self._captured[kind] = self._capture(backward, batch)
                except Exception as error:
                    self._refuse(f"it cannot be captured ({str(error).strip().partition(chr(10))[0][:200]})")
                    return None
            self.replays += 1
            captured = self._captured[kind].replay(batch)
        if expected is not None and not torch.allclose(captured.loss, expected, _LOSS_TOLERANCE, 0, True):
            self._refuse("its loss depends on a Python value that has changed unseen")
        return captured

    def run_eagerly(self, backward: Callable[..., torch.Tensor], batch: Batch, kind: object) -> torch.Tensor:
        """Run `backward`, the forward and backward passes, without a CUDA graph, and return the loss.

        This warms up a later capture for `kind`, the key of the batch's shapes, so it uses the capture's
        stream and a copy of the batch.
        """
        if self.refusal:
            return backward(batch)
        if len(self._steps) > _MOST_COUNTED:
            self._steps = Counter(dict.fromkeys(self._captured, _WARM_UP_STEPS))
        self._steps[kind] += 1
        before = host_generators() if self._steps[kind] == _WARM_UP_STEPS else None
        with self._on_own_stream():
            loss = self._within_memory(lambda: backward(tree_map_only(torch.Tensor, torch.clone, batch)))
        if before and before != host_generators():
            self._refuse("it draws random numbers on the host")
        return loss

    @property
    def obstacle(self) -> str | None:
        """The reason that CUDA graphs cannot be used, permanently or until the model changes, or None."""
        return self.refusal or self._state.obstacle

    def _within_memory(self, run: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Return `run()`. If it runs out of GPU memory, free the CUDA graphs for good and call it again."""
        if not self._captured:
            return run()
        before = Snapshot(self._module)
        gradients = [(x, None if x.grad is None else x.grad.clone()) for x in self._weights()]
        with suppress(torch.cuda.OutOfMemoryError):
            return run()
        self._refuse("there is no memory for a batch of another size beside it")
        before.restore()
        for weight, gradient in gradients:
            weight.grad = gradient
        return run()

    def _follow_changes(self) -> None:
        """Discard the captured CUDA graphs if a Python attribute, closure or global of the model has changed.

        After five such changes in quick succession, stop using CUDA graphs for good.
        """
        self._steady_steps += 1
        if not self._state.has_changed():
            return
        self._changes = self._changes + 1 if self._steady_steps < _STEADY_STEPS else 1
        self._state, self._steady_steps = PythonState(self._device, self._module, *self._roots), 0
        self._drop_graphs()
        self._steps.clear()
        if self._changes >= _MOST_CHANGES:
            self._refuse("a Python value that it reads keeps changing")

    def _last_loss_of_old_graph(self, batch: Batch, kind: object) -> torch.Tensor | None:
        """If a periodic recapture is due, return the old CUDA graph's loss on the batch, and free all graphs.

        Otherwise return None. The caller compares that loss with a new capture's, to detect a stale graph.
        The interval between recaptures doubles each time.
        """
        if self.replays < self.next_recapture or kind not in self._captured:
            return None
        self.next_recapture *= 2
        before = Snapshot(self._module)
        loss = self._captured[kind].replay(batch).loss.clone()
        before.restore()
        self._drop_graphs()
        return loss

    def _weights(self) -> list[torch.Tensor]:
        """Return every tensor that a backward pass may give a `grad`."""
        return [x for x in self._state.tensors if x.requires_grad and x.is_leaf]

    def _capture(self, backward: Callable[..., torch.Tensor], batch: Batch) -> Captured:
        """Capture `backward`, the forward and backward passes, on a copy of the batch as a CUDA graph.

        No kernel runs meanwhile, so buffers and random generators stay as they are.
        """
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise RuntimeError("it is one of several processes")
        inputs, graph = tree_map_only(torch.Tensor, torch.clone, batch), torch.cuda.CUDAGraph()
        # Each graph's results are used before another runs, so they can share their memory.
        pool = (
            next((each.graph.pool() for each in self._captured.values()), None)
            or torch.cuda.graph_pool_handle()
        )
        weights = self._weights()
        held = [weight.grad for weight in weights]
        try:
            for weight in weights:
                weight.grad = None
            with self._on_own_stream(), _capturing(graph, pool, self._stream):
                loss = backward(inputs, weights)
            gradients = [(weight, weight.grad) for weight in weights if weight.grad is not None]
        finally:
            for weight, gradient in zip(weights, held):  # noqa: B905
                weight.grad = gradient
        return Captured(graph, tree_leaves(inputs), loss, gradients)

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """Run a block on the side stream that captures CUDA graphs, in sync with the caller's stream."""
        callers = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(callers)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            callers.wait_stream(self._stream)

    def _drop_graphs(self) -> None:
        """Free the captured CUDA graphs, once the GPU has finished with them."""
        if self._captured:
            torch.cuda.synchronize(self._device)
        self._captured.clear()

    def _refuse(self, why: str) -> None:
        """Free the CUDA graphs and stop using them for good, with a warning that gives the reason `why`."""
        self.refusal = why
        self._drop_graphs()
        warnings.warn(f"The training step goes on without a CUDA graph, as {why}.", stacklevel=2)


@contextmanager
def _capturing(graph: Any, pool: Any, stream: Any) -> Iterator[None]:
    """Capture the block into the graph, such that a failure leaves CUDA usable."""
    gc.collect()  # Freeing an old graph during a capture would break it.
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                # torch then refuses to wait for the GPU, before the driver can spoil the capture for it.
                torch.cuda.set_sync_debug_mode("error")
                try:
                    yield
                finally:
                    torch.cuda.set_sync_debug_mode(mode)
        except Exception:
            # After a spoilt capture, torch's allocator and its generator both think that it goes on.
            with suppress(Exception):
                torch._C._cuda_endAllocateToPool(stream.device.index, pool)
            with suppress(Exception), torch.cuda.graph(torch.cuda.CUDAGraph(), None, stream, "thread_local"):
                torch.zeros(1, device=stream.device)
            raise
