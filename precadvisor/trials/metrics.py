"""How far a model's outputs are from the reference's. In every metric, 0 means the same."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from precadvisor.core.errors import Error
from precadvisor.workloads.metric import Metric
from precadvisor.workloads.pickling import unpickled

_ENOUGH_ROWS = 500  # With more, the count of changed rows speaks for itself.
_RUNNERS_UP = 7


class Compared(NamedTuple):
    """One sample's floating-point outputs."""

    references: Sequence[Any]
    outputs: Sequence[Any]
    masks: Sequence[Any] = ()  # Its arguments that mark padding with zeros.

    def pairs(self) -> list[tuple[Any, Any]]:
        """Each output beside its reference, in FP64 and without the padding."""
        pairs = []
        for reference, output in zip(self.references, self.outputs, strict=False):
            pair = reference.astype(np.float64), output.astype(np.float64)
            mask = next((m for m in self.masks if m.ndim > 1 and m.shape == reference.shape[: m.ndim]), None)
            whole = mask is None or output.shape != reference.shape
            pairs.append(pair if whole else (pair[0][mask != 0], pair[1][mask != 0]))
        return pairs

    @property
    def finite(self) -> bool:
        """Infinity counts only where the reference has none: logits are often masked with it."""
        return not any(
            (
                ~np.isfinite(output) & (np.isfinite(reference) if output.shape == reference.shape else True)
            ).any()
            for reference, output in self.pairs()
        )


def _rows(values: Any) -> Any:
    return values.reshape(-1, values.shape[-1] if values.ndim else 1)


def _finite_part(reference: Any, output: Any) -> tuple[Any, Any]:
    known = np.isfinite(reference)
    return np.where(known, reference, 0), np.where(known, output, 0)


def _l2(reference: Any, output: Any) -> Any:
    reference, output = _finite_part(reference, output)
    return [np.linalg.norm(output - reference) / size] if (size := np.linalg.norm(reference)) else []


def _max_abs(reference: Any, output: Any) -> Any:
    return np.abs(np.subtract(*_finite_part(reference, output))).reshape(-1)


def _cosine(reference: Any, output: Any) -> Any:
    a, b = map(_rows, _finite_part(reference, output))
    sizes = np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1)
    cosines = (a * b).sum(axis=1) / np.maximum(sizes[0] * sizes[1], np.finfo(float).tiny)
    return np.maximum(1 - cosines, 0)[sizes[0] > 0]


def _top1(reference: Any, output: Any) -> Any:
    return _rows(reference).argmax(axis=1) != _rows(output).argmax(axis=1)


def _kl(reference: Any, output: Any) -> Any:
    p, q = (
        np.maximum(x - np.logaddexp.reduce(x, axis=1, keepdims=True), -1e4)
        for x in map(_rows, (reference, output))
    )
    return np.maximum((np.exp(p) * (p - q)).sum(axis=1), 0)


# What is worked out for each row or value, and how those of all the samples become one figure.
_METRICS: dict[str, tuple[Callable[[Any, Any], Any], Callable[[Any], Any]]] = {
    "l2": (_l2, np.max),
    "max-abs": (_max_abs, np.max),
    "cosine": (_cosine, np.max),
    "top1": (_top1, np.mean),
    "kl": (_kl, np.mean),
}


def error_of(metric: Metric, samples: Sequence[Compared]) -> float | None:
    """That of the worst output. None if they cannot be compared, as when a detector finds more objects."""
    if metric.pickled:
        return max(_by_function(unpickled(metric.pickled), sample) for sample in samples)
    each, together = _METRICS[metric.name]
    errors = []
    for pairs in zip(*(sample.pairs() for sample in samples), strict=False):
        if any(reference.shape != output.shape for reference, output in pairs):
            return None
        if len(values := np.concatenate([[], *(each(*pair) for pair in pairs if pair[0].size)])):
            errors.append(float(together(values)))
    return max(errors, default=None)


def likely_error(metric: Metric, samples: Sequence[Compared]) -> float | None:
    """The `top1` to expect on fresh inputs, where a count of so few rows is much a matter of luck."""
    if metric != Metric("top1"):
        return None
    shares = []
    for pairs in zip(*(sample.pairs() for sample in samples), strict=False):
        rows = [(_rows(reference), _rows(output)) for reference, output in pairs if reference.size]
        if 0 < sum(len(reference) for reference, _ in rows) <= _ENOUGH_ROWS:
            shares.append(_crossed_share(rows))
    return max(shares, default=None)


def _crossed_share(rows: Sequence[tuple[Any, Any]]) -> float:
    """Tries each row's error on each row's lead over its runners-up."""
    width, leads, losses = min(_RUNNERS_UP + 1, *(pair[0].shape[1] for pair in rows)), [], []
    with np.errstate(invalid="ignore"):  # Logits that are masked with infinity never take the lead.
        for pair in rows:
            ranks = np.argpartition(-pair[0], range(width), axis=1)[:, :width]
            before, after = (np.take_along_axis(x, ranks, axis=1) for x in pair)
            leads.append(before[:, :1] - before[:, 1:])
            losses.append(leads[-1] - (after[:, :1] - after[:, 1:]))
        return float((np.concatenate(losses) > np.concatenate(leads)[:, None]).any(axis=-1).mean())


def _by_function(function: Callable[[Any, Any], Any], sample: Compared) -> float:
    """It sees the outputs whole, so that it can pool or mask them in its own way."""
    several = len(sample.references) != 1
    error = float(
        function(*(list(side) if several else side[0] for side in (sample.references, sample.outputs)))
    )
    if not (math.isfinite(error) and error >= 0):
        raise Error(f"the metric gave {error}, but it must give a number from 0 up")
    return error
