"""Compares a training step's operations with those in FP32, and finds each module's worst one."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from precadvisor.core.precisions import PRECISIONS, unit_roundoff
from precadvisor.tuning.diagnosis import SMALLEST, SMALLEST_NORMAL, Observed, Symptoms
from precadvisor.tuning.ranges import MASKS_FROM, Sketch, ValueRange, range_of, sketch_error
from precadvisor.tuning.training_watch import Site

_SKETCH_VALUES = 512
_MASKS_BELOW = -1e8  # Additive masks are often -1e9, which does no harm as minus infinity.
_LOST_DIGITS = 0.05  # The error from which values under the normal range count as underflowing.
_SUBTRACTIONS = ("sub", "rsub", "isub", "add", "iadd", "layer_norm", "batch_norm", "var", "std")


class Values(NamedTuple):
    """What is kept of one tensor."""

    sketch: Sketch
    not_finite: int  # In the reference, masked values count too.
    range: ValueRange = ValueRange()  # Only for the reference. Its `smallest` is exact.
    infinite: bool = False  # Only for the reference: whether it holds any infinity or NaN.
    poisoned: bool = False  # Likewise, NaN or plus infinity, which no mask accounts for.


class Operation(NamedTuple):
    """What one site was given and gave."""

    operands: Sequence[Values]
    result: Values
    is_narrow: bool


@lru_cache(256)
def _places(count: int, device: torch.device) -> torch.Tensor:
    """Return up to 512 random indices into `count` values, the same each time, without using torch's RNG."""
    places = (
        np.random.default_rng(0).integers(0, count, _SKETCH_VALUES)
        if count > _SKETCH_VALUES
        else range(count)
    )
    return torch.as_tensor(places, device=device)


def summarise(tensor: torch.Tensor, *, is_reference: bool) -> Values:
    """Return a sample of a tensor's values, and a count of its infinities and NaNs.

    With `is_reference`, meaning that it is from the FP32 run, its range of magnitudes is recorded too.
    """
    tensor = tensor.detach()
    some = tensor.take(_places(tensor.numel(), tensor.device)).cpu().double().numpy()
    low, high = map(float, tensor.aminmax())
    infinite = not (math.isfinite(low) and math.isfinite(high))
    if not is_reference:
        return Values(some, int((~tensor.isfinite()).sum()) if infinite else 0)
    # A huge negative value is taken for a mask's, unless the positive ones are large too.
    floor, sizes, masked = _MASKS_BELOW if high < -_MASKS_BELOW / 1e4 else -MASKS_FROM, tensor.abs(), 0
    if not floor < low <= high < MASKS_FROM:
        hidden = ~((tensor > floor) & (tensor < MASKS_FROM))
        sizes, masked = sizes.masked_fill_(hidden, 0), int(hidden.sum())
    largest, smallest = float(sizes.max()), float(sizes.masked_fill_(sizes == 0, math.inf).min())
    found = range_of(np.where((floor < some) & (some < MASKS_FROM), some, 0))
    found = found._replace(largest=largest, smallest=smallest if smallest < math.inf else 0)
    return Values(some, masked, found, infinite, poisoned=not high < math.inf)


def first_not_finite(
    operations: Mapping[Site, Operation], *, is_loss_finite: bool
) -> tuple[Site, bool] | None:
    """Return the operation at which inf or NaN first appears in an FP32 training step, or None.

    The flag is true if it produced the value, and false if it was given it. With `is_loss_finite`, only the
    backward pass is searched.
    """
    latest = None  # Minus infinity is harmless in a mask, so it counts only once it has led to worse.
    for site, operation in operations.items():
        if is_loss_finite and site.phase != "backward":
            continue
        if any(each.poisoned for each in operation.operands):
            return site, False
        if operation.result.infinite and not any(each.infinite for each in operation.operands):
            latest = site
        if operation.result.poisoned:
            return (latest, True) if latest else (site, False)
    return (latest, True) if latest else None


def worst_by_module(
    reference: Mapping[Site, Operation], found: Mapping[Site, Operation], precision: str, loss_scale: float
) -> dict[str, Symptoms]:
    """Compare a low-precision training step with the FP32 `reference`, operation by operation.

    Return the ranges and error of each module's worst operation by module name, the likeliest culprit first.
    `found` is the low-precision run in running order, with gradients multiplied by `loss_scale`.
    """
    ranked, is_broken = [], False
    for position, (site, own) in enumerate(found.items()):
        if (truth := reference.get(site)) is None:
            continue
        scale = loss_scale if site.phase == "backward" else 1
        symptoms = _compare(site.observed(position)._replace(loss_scale=scale), truth, own, precision)
        breaks = symptoms.error == math.inf and not is_broken  # Later infinities may only be handed on.
        if breaks and not symptoms.out_of_range(precision):
            symptoms = _explain_break(symptoms, reference.get(site._replace(operand=None)), precision)
        is_broken |= breaks
        fault = symptoms.out_of_range(precision)
        if fault == "overflow" or (breaks and fault):
            rank = 0, 0.0
        elif fault:
            rank = 1, 0.0
        else:  # A NaN among values that are in range may come from an earlier underflow, as in 0 / 0.
            rank = 2, -math.inf if breaks else -symptoms.growth
        ranked.append((rank, site, symptoms))
    # Values that vanish on the way forward matter only if the loss shows it. Otherwise their gradients do.
    forward = [symptoms.error for _, site, symptoms in ranked if site.phase != "backward"]
    is_loss_right = bool(forward) and forward[-1] < _LOST_DIGITS
    if forward and forward[-1] == math.inf:  # Gradients from such a loss say nothing.
        ranked = [each for each in ranked if each[1].phase != "backward"]
    ranked.sort(key=lambda each: (each[0], each[0][0] == 1 and is_loss_right and each[1].phase != "backward"))
    worst: dict[str, Symptoms] = {}
    for _, site, symptoms in ranked:
        worst.setdefault(site.module, symptoms)
    return worst


def _error(truth: Values, own: Values, scale: float) -> float:
    """Return the relative L2 error of a low-precision tensor `own`, divided by `scale`, against `truth`.

    It is computed on sampled values, and is infinite if `own` has more infinities and NaNs than `truth`.
    """
    if own.not_finite > truth.not_finite:
        return math.inf
    if truth.sketch.shape != own.sketch.shape:
        return 0
    known = abs(own.sketch) < math.inf
    return sketch_error(truth.sketch[known], own.sketch[known] / scale)


def _compare(seen: Observed, truth: Operation, own: Operation, precision: str) -> Symptoms:
    """Compare an operation's low-precision run `own` with its FP32 run `truth`. Return its ranges and error.

    `seen` identifies the operation. It is marked "overflow" or "underflow" if its values leave the range.
    """
    scale = seen.loss_scale
    result, given = truth.result.range, max((each.range for each in truth.operands), default=ValueRange())
    error = _error(truth.result, own.result, scale)
    before = max(
        (_error(*pair, scale) for pair in zip(truth.operands, own.operands, strict=False)), default=0
    )
    growth = error / max(before, unit_roundoff(precision)) if before < math.inf else 1
    fault = None
    if own.is_narrow and error == math.inf:
        fault = (
            "overflow" if max(result.largest, given.largest) * scale > PRECISIONS[precision].largest else None
        )
    elif own.is_narrow and error > _LOST_DIGITS:
        ranges = (result, *(each.range for each in truth.operands))
        if small := [each for each in ranges if 0 < each.typical * scale < SMALLEST_NORMAL[precision]]:
            fault, given = "underflow", small[-1]
    seen = seen._replace(fault=fault)
    return Symptoms(result, given, error, growth, subtracts=seen.operation in _SUBTRACTIONS, seen=seen)


def _explain_break(symptoms: Symptoms, forward: Operation | None, precision: str) -> Symptoms:
    """Diagnose the first operation to give inf or NaN, where its FP32 values all fit the precision.

    It is an overflow in the backward pass, and otherwise an underflow if an input would round to 0. `forward`
    is the same operation in the FP32 forward pass.
    """
    assert symptoms.seen
    smallest = min(
        filter(None, (each.range.smallest for each in (forward.operands if forward else ()))), default=1
    )
    vanished = smallest if smallest < SMALLEST.get(precision, 0) else 0
    fault = "overflow" if symptoms.seen.phase == "backward" else "underflow" if vanished else None
    return symptoms._replace(seen=symptoms.seen._replace(fault=fault, vanished=vanished))
