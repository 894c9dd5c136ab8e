"""Computes a module's gradients in the form that the judge compares. It runs only in a worker."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from precadvisor.libraries.torch.batches import Batch
from precadvisor.libraries.torch.draws import same_draws, seed_all
from precadvisor.libraries.torch.snapshots import Snapshot
from precadvisor.libraries.torch.step import LEAST_LOSS_SCALE, LOSS_SCALE_STEP
from precadvisor.libraries.torch.tf32 import using_tf32
from precadvisor.runners.gradients import GradientReference, Gradients, reference_from

_SKETCH_SIZE = 4099  # A prime, so that it does not line up with a layer's width.
_NUDGE = 2.0**-8  # Of the spread of a tensor's values. An optimiser's step moves them as far.
_OTHER_ROUNDING = 3.0  # A loss scale that is no power of two.
_LINEAR_LAYERS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def _sketch(gradient: torch.Tensor) -> torch.Tensor:
    """Compress a gradient to at most 4099 values, by summing its chunks with fixed random signs.

    This roughly preserves the distances between gradients, and a NaN stays visible.
    """
    flat = gradient.detach().to_dense().reshape(-1)
    flat = (torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat).float()
    if len(flat) <= _SKETCH_SIZE:
        return flat
    rows = torch.nn.functional.pad(flat, (0, -len(flat) % _SKETCH_SIZE)).view(-1, _SKETCH_SIZE)
    signs = torch.randint(2, (len(rows), 1), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    return rows.mul(signs.to(rows.device)).sum(0)


def read_gradients(module: torch.nn.Module, scale: float = 1.0) -> Gradients:
    """Return each parameter's `grad` by name, divided by the loss scale, as a compressed NumPy vector."""
    found = ((name, weight.grad) for name, weight in module.named_parameters() if weight.grad is not None)
    return {name: _sketch(gradient).cpu().double().numpy() / scale for name, gradient in found}


def gradients_of(module: torch.nn.Module, loss: Callable[[], torch.Tensor], scale: float = 1.0) -> Gradients:
    """Backpropagate `loss() * scale` with fixed random numbers, and return the unscaled gradients by name.

    They are compressed to short vectors. The module's buffers keep their values.
    """
    seed_all()
    before = Snapshot(module)
    module.zero_grad()
    try:
        value = loss()
        if before.has_drawn():  # Only then, as fixing the draws takes the fused attention kernels away.
            del value
            before.restore()
            with same_draws(module):
                (loss() * scale).backward()
        else:
            (value * scale).backward()
        return read_gradients(module, scale)
    finally:
        module.zero_grad()
        before.restore()


def scaled_gradients(
    module: torch.nn.Module, loss: Callable[[], torch.Tensor], scaler: Any
) -> tuple[Gradients, float]:
    """Return the gradients of `loss()`, and the loss scale at which they were computed.

    The scale starts at the GradScaler's, and is lowered until they are finite or it reaches its minimum.
    """
    scale = scaler.get_scale()
    while True:
        found = gradients_of(module, loss, scale)
        is_finite = all(np.isfinite(values).all() for values in found.values())
        if is_finite or not scaler.is_enabled() or scale <= LEAST_LOSS_SCALE:
            return found, scale
        scale /= LOSS_SCALE_STEP


def reference_gradients(
    module: torch.nn.Module, loss_of: Callable[[Batch], torch.Tensor], batches: Sequence[Batch]
) -> list[GradientReference]:
    """Return each batch's FP32 gradients with their noise levels, to compare other precisions' against.

    The noise comes from reruns with other rounding, slightly perturbed weights and other examples. The module
    must be in FP32, and is left as it was.
    """

    def run(batch: Batch, scale: float = 1.0) -> Gradients:
        return gradients_of(module, partial(loss_of, batch), scale)

    with using_tf32(False):
        own = list(map(run, batches))
        repeated = [run(batch, _OTHER_ROUNDING) for batch in batches]
        with _nudged(module):
            nudged = list(map(run, batches))
        parts = (own[0], own[1]) if len(own) > 1 else None
        with suppress(Exception):  # One example has no halves, and batch norm may refuse half of two.
            parts = parts or (run(batches[0].half(0)), run(batches[0].half(1)))
    references = [reference_from(*runs, parts) for runs in zip(own, repeated, nudged, strict=True)]
    return [_without_biases(reference, module) for reference in references]


def _without_biases(reference: GradientReference, module: torch.nn.Module) -> GradientReference:
    """Return the reference gradients with linear and convolution layers' biases left out of comparisons.

    Such a layer's weight gradient comes from the same values, and is compared instead. The bias's is their
    plain sum, which cancels in a balanced batch.
    """
    layers = (f"{name}.".lstrip(".") for name, part in module.named_modules() if type(part) in _LINEAR_LAYERS)
    biases = {f"{layer}bias" for layer in layers if f"{layer}weight" in reference.noise}
    return reference._replace(noise={name: x for name, x in reference.noise.items() if name not in biases})


@contextmanager
def _nudged(module: torch.nn.Module) -> Iterator[None]:
    """Add a little random noise to the module's weight matrices within the block, and then restore them."""
    weights: dict[Any, torch.Tensor] = {
        weight: weight.data
        for weight in module.parameters()
        if weight.is_floating_point() and weight.ndim > 1
    }
    torch.manual_seed(1)
    try:
        for weight, values in weights.items():
            spread = values.std(0, correction=0)  # Without any offset that the rows share.
            weight.data = torch.empty_like(values).normal_().mul_(_NUDGE * spread).add_(values)
        yield
    finally:
        for weight, values in weights.items():
            weight.data = values
