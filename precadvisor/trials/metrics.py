"""The judge of error for models and tuned functions. In every metric, 0 means the same as the reference."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precadvisor.core.errors import Error
from precadvisor.core.trial import Trial
from precadvisor.runners.gradients import GradientVerdict
from precadvisor.workloads.metric import Metric
from precadvisor.workloads.pickling import unpickled

_ENOUGH_ROWS = 500  # With more, the count of changed rows speaks for itself.
_RUNNERS_UP = 7
# For `relative`. Values that are near zero by chance have large errors of their own, hence the divisors.
_MOST_VALUES, _VALUE_DIVISOR, _COLUMN_DIVISOR = 0.9, 30, 300
_SAMPLED_VALUES, _LONGEST_ROW, _FEWEST_ROWS = 20_000, 256, 16
_FP64_NOISE = 1e-14  # A column that is this much smaller than the largest is the rounding of a zero.

Array = NDArray[Any]


class Compared(NamedTuple):
    """One sample's outputs beside the reference's."""

    references: Sequence[Array]
    outputs: Sequence[Array]
    masks: Sequence[Array] = ()  # From `token_masks`: true at the tokens that are not padding.

    def pairs(self) -> list[tuple[Array, Array]]:
        """Return each reference with its output. Floating-point ones are real, in FP64 and unpadded."""
        pairs = []
        for reference, output in zip(self.references, self.outputs, strict=False):
            if not _is_discrete(reference):
                mask = next((m for m in self.masks if m.shape == reference.shape[: m.ndim]), None)
                if mask is not None and output.shape == reference.shape:
                    reference, output = reference[mask], output[mask]
                reference, output = _real_fp64(reference), _real_fp64(output)
            pairs.append((reference, output))
        return pairs

    @property
    def finite(self) -> bool:
        """Whether the outputs are finite wherever the reference is. Logits are often masked with infinity."""
        return all(_is_finite(*pair) for pair in self.pairs())


class _OutputScore(NamedTuple):
    """The error of one output on one sample."""

    error: float
    weight: int  # The number of rows or values behind it.
    # For `top1` on few rows: each row's lead over its runners-up, and how much of it the output lost.
    margins: tuple[Array, Array] | None = None


class Score(NamedTuple):
    """What `judge_scores` needs from one sample, so that its outputs need not be kept."""

    finite: bool = True
    outputs: Sequence[_OutputScore] | None = None  # None if they cannot be compared with the reference.
    gradients: GradientVerdict | None = None  # For a training step.


def _is_discrete(values: Array) -> bool:
    """Return whether the array holds integers or booleans."""
    return values.dtype.kind in "biu"


def _real_fp64(values: Array) -> Array:
    """Return the values in FP64, with real and imaginary parts in turn if they are complex."""
    if values.dtype.kind == "c":
        return np.ascontiguousarray(values, np.complex128).view(np.float64)
    return values.astype(np.float64, copy=False)


def _is_finite(reference: Array, output: Array) -> bool:
    """Return whether the output is finite wherever the reference is."""
    finite = np.isfinite(output)
    return bool(finite.all()) or bool(
        (finite | ~np.isfinite(reference) if output.shape == reference.shape else finite).all()
    )


def _rows(values: Array) -> Array:
    """Return the values as a matrix whose rows run along the last axis."""
    return values.reshape(-1, values.shape[-1] if values.ndim else 1)


def _finite_part(reference: Array, output: Array) -> tuple[Array, Array]:
    """Return both arrays with zeros wherever the reference is not finite."""
    if (known := np.isfinite(reference)).all():
        return reference, output
    return np.where(known, reference, 0), np.where(known, output, 0)


def _scaled_finite_part(reference: Array, output: Array) -> tuple[Array, Array]:
    """Return both arrays with zeros where the reference is not finite, rescaled if squaring is unsafe.

    Both are divided by the reference's largest magnitude if that is outside 1e-100 to 1e100.
    """
    reference, output = _finite_part(reference, output)
    largest = float(max(reference.max(), -reference.min()))
    if not largest or 1e-100 < largest < 1e100:
        return reference, output
    return reference / largest, output / largest


def _l2(reference: Array, output: Array) -> Any:
    """Return a list with the relative L2 error, or an empty one if the reference is all zeros."""
    reference, output = _scaled_finite_part(reference, output)
    return [np.linalg.norm(output - reference) / size] if (size := np.linalg.norm(reference)) else []


def _relative(reference: Array, output: Array, dtype: np.dtype[Any]) -> Any:
    """Return [the output's error by the "relative" metric], or [] if the reference is all zeros.

    It is the largest of the relative L2 error, the worst column's divided by 300, and the 90th percentile of
    the elementwise ones divided by 30. Values too small for `dtype`, the output's, count only in the first.
    """
    width = 2 if dtype.kind == "c" else 1  # The numbers for each value.
    least = float(np.finfo(dtype).tiny) if dtype.kind in "fc" else 0
    reference, output = _scaled_finite_part(reference, output)
    columns = reference.shape[-1] // width if reference.ndim else 1
    sides = [each.reshape(-1, columns, width) for each in (reference, output - reference)]
    sizes, errors = map(_squares_by_column, sides)
    if not sizes.any():
        return []
    found = [math.sqrt(errors.sum() / sizes.sum())]
    if columns <= _LONGEST_ROW or len(sides[0]) >= _FEWEST_ROWS:
        real = sizes > max(_FP64_NOISE**2 * sizes.max(), least**2 * len(sides[0]))
        found.append(math.sqrt((errors[real] / sizes[real]).max(initial=0)) / _COLUMN_DIVISOR)
    step = reference.size // width // _SAMPLED_VALUES | 1
    sizes, errors = (np.abs(each.reshape(-1, width)[::step]).max(axis=1) for each in sides)
    if (held := sizes > least).any():
        with np.errstate(over="ignore"):
            own = errors[held] / sizes[held]
        found.append(min(np.quantile(own, _MOST_VALUES, method="lower"), 1e300) / _VALUE_DIVISOR)
    return [max(found)]


def _squares_by_column(values: Array) -> Any:
    """Return the sums of squares over the first and the last of three axes."""
    if values.shape[1] == 1:  # Several times as fast.
        return np.einsum("i,i", values.ravel(), values.ravel()).reshape(1)
    return np.einsum("ijk,ijk->j", values, values)


def _max_abs(reference: Array, output: Array) -> Any:
    """Return the absolute error of each value."""
    return np.abs(np.subtract(*_finite_part(reference, output))).reshape(-1)


def _cosine(reference: Array, output: Array) -> Any:
    """Return the cosine distance of each row whose reference is not all zeros."""
    a, b = map(_rows, _scaled_finite_part(reference, output))
    sizes = np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1)
    cosines = (a * b).sum(axis=1) / np.maximum(sizes[0] * sizes[1], np.finfo(float).tiny)
    return np.maximum(1 - cosines, 0)[sizes[0] > 0]


def _top1(reference: Array, output: Array) -> Any:
    """Return, for each row, whether the output's argmax differs from the reference's."""
    return _rows(reference).argmax(axis=1) != _rows(output).argmax(axis=1)


def _kl(reference: Array, output: Array) -> Any:
    """Return the KL divergence of each row of logits from the reference's."""
    p, q = (
        np.maximum(x - np.logaddexp.reduce(x, axis=1, keepdims=True), -1e4)
        for x in map(_rows, (reference, output))
    )
    return np.maximum((np.exp(p) * (p - q)).sum(axis=1), 0)


# Each gives the errors of an output's rows or values.
_METRICS: dict[str, Callable[[Array, Array], Any]] = {
    "l2": _l2,
    "max-abs": _max_abs,
    "cosine": _cosine,
    "top1": _top1,
    "kl": _kl,
}


def judge(metric: Metric, samples: Sequence[Compared]) -> Trial:
    """Return a `Trial` with no timing, holding the error of the samples' outputs against their references."""
    return judge_scores(metric, [score(metric, sample) for sample in samples])


def error_of(metric: Metric, samples: Sequence[Compared]) -> float | None:
    """Return the error of the worst output, or None if the outputs are not finite or not comparable."""
    return judge(metric, samples).error


def call_error(metric: Metric, outputs: Sequence[Array], references: Sequence[Array]) -> float:
    """Return the error of one call's outputs, which is infinite if they cannot be compared."""
    found = score(metric, Compared(references, outputs))
    if len(outputs) != len(references) or found.outputs is None:
        return math.inf
    return judge_scores(metric, [found]).error or 0


def score(metric: Metric, sample: Compared) -> Score:
    """Compare one sample's outputs with the reference's."""
    pairs = sample.pairs()
    if not all(_is_finite(*pair) for pair in pairs):
        return Score(finite=False)
    if metric.pickled:
        return Score(outputs=[_OutputScore(_by_function(unpickled(metric.pickled), sample), 1)])
    if any(reference.shape != output.shape for reference, output in pairs):
        return Score()  # As when a detector finds more objects.
    typed = zip(pairs, sample.outputs, strict=False)
    return Score(outputs=[_score_output(metric, *pair, output.dtype) for pair, output in typed])


def _score_output(metric: Metric, reference: Array, output: Array, dtype: np.dtype[Any]) -> _OutputScore:
    """Score one output. Integers, such as labels and tokens, are judged by the share that differ."""
    if not reference.size:
        return _OutputScore(0, 0)
    if _is_discrete(reference):
        return _OutputScore(float(np.mean(reference != output)), reference.size)
    measure = partial(_relative, dtype=dtype) if metric.name == "relative" else _METRICS[metric.name]
    errors = measure(reference, output)
    if not len(errors):  # A reference of zeros has no relative error, so any other output is wrong.
        return _OutputScore(float(output[np.isfinite(reference)].any()), 1)
    error = float(np.mean(errors) if metric.pools_rows else np.max(errors))
    few_rows = metric.name == "top1" and len(errors) <= _ENOUGH_ROWS
    return _OutputScore(error, len(errors), _margins(_rows(reference), _rows(output)) if few_rows else None)


def judge_scores(metric: Metric, scores: Sequence[Score]) -> Trial:
    """Combine the samples' scores into an untimed trial. Its error is that of the worst output."""
    if not all(each.finite for each in scores):
        return Trial(finite=False)
    if any(each.outputs is None for each in scores):
        return Trial()
    errors, likely_errors = [], []
    for by_sample in zip(*(each.outputs or () for each in scores), strict=False):
        if not (scored := [each for each in by_sample if each.weight]):
            continue
        weight = sum(each.weight for each in scored)
        if metric.pools_rows:
            errors.append(sum(each.error * each.weight for each in scored) / weight)
        else:
            errors.append(max(each.error for each in scored))
        if weight <= _ENOUGH_ROWS and (margins := [each.margins for each in scored if each.margins]):
            likely_errors.append(_likely_top1(margins))
    return Trial(error=max(errors, default=None), likely_error=max(likely_errors, default=None))


def _margins(reference: Array, output: Array) -> tuple[Array, Array]:
    """Return the gaps between each row's top value and its next few, and how far the output shrinks them.

    The ranking and the gaps are the reference's.
    """
    width = min(_RUNNERS_UP + 1, reference.shape[1])
    ranks = np.argpartition(-reference, range(width), axis=1)[:, :width]
    before, after = (np.take_along_axis(x, ranks, axis=1) for x in (reference, output))
    with np.errstate(invalid="ignore"):  # Logits that are masked with infinity never take the lead.
        leads = before[:, :1] - before[:, 1:]
        return leads, leads - (after[:, :1] - after[:, 1:])


def _likely_top1(margins: Sequence[tuple[Array, Array]]) -> float:
    """Estimate the share of rows whose argmax would change on new inputs.

    `margins` has each row's gaps below its top value, and how far the output shrank them. Every row's
    shrinkage is tried on every row's gaps, as a plain count over few rows is much a matter of luck.
    """
    width = min(leads.shape[1] for leads, _ in margins)
    leads, losses = (np.concatenate([x[:, :width] for x in side]) for side in zip(*margins, strict=True))
    return float((losses > leads[:, None]).any(axis=-1).mean())


def _by_function(function: Callable[[Any, Any], Any], sample: Compared) -> float:
    """Return the error by the user's own metric, which sees whole outputs and may pool or mask them."""
    several = len(sample.references) != 1
    error = float(
        function(*(list(side) if several else side[0] for side in (sample.references, sample.outputs)))
    )
    if not (math.isfinite(error) and error >= 0):
        raise Error(f"the metric gave {error}, but it must give a number from 0 up")
    return error
