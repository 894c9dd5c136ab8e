"""Says what goes wrong at a step in a lower precision, with the numbers and the usual cure."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from precadvisor.core.precisions import PRECISIONS, range_of, stored_as, unit_roundoff
from precadvisor.core.results import Finding, Step
from precadvisor.tuning.ranges import ValueRange
from precadvisor.tuning.report import Diagnosis

SMALLEST_NORMAL = {name: range_of(stored_as(name))[0] for name in ("fp64", "fp32", "tf32", "bf16", "fp16")}
_LARGE_FACTOR = 16  # Four bits are lost.
_URGENCY = ("overflow", "underflow", "absorption", "failed", "cancellation", "rounding")
SMALLEST = {"fp32": 2.0**-149, "fp16": 2.0**-24}  # The smallest subnormal numbers.
# An update is absorbed if it is under this many roundings of its value: its error then grows with each step.
_LEAST_UPDATE = {"fp32": 256, "fp16": 4, "bf16": 4}
_LONG_SUM = 1000
PHASES = {"forward": "the forward pass", "loss": "the loss", "backward": "the backward pass"}


class Observed(NamedTuple):
    """The operation of a training step that a module's symptoms are those of."""

    phase: str
    operation: str
    file: str | None
    line: int | None
    position: int  # In running order.
    fault: str | None = None  # "overflow" or "underflow", if the run showed one.
    loss_scale: float = 1  # The factor that the run had on its gradients. The ranges are without it.
    vanished: float = 0  # An input of the operation that became 0.
    parameter: str | None = None  # One whose gradient was lost.


class Symptoms(NamedTuple):
    """What is known of a step from the reference run, and from one run in the lower precision."""

    result: ValueRange
    operand: ValueRange  # That of its largest operand.
    error: float = 0  # Of its result.
    growth: float = 1  # That error over its operands' error.
    subtracts: bool = False  # Whether its operands can cancel.
    accumulates: bool = False
    periodic: bool = False
    terms: int = 0  # How many values it sums for each of its results.
    update: float = math.inf  # If it updates a variable: the update's size over the variable's.
    epsilon: float = 0  # A constant that it adds, or takes as a lower limit.
    scales: bool = True  # Whether a factor on its input can be undone on its result.
    softmax: bool = False  # Whether it is an exponential that is divided by its own sum.
    failure: str | None = None  # How the run in the lower precision ended here.
    seen: Observed | None = None  # For a training step, where autocast decides what the ranges mean.

    def is_absorbed(self, precision: str) -> bool:
        """Return whether, in `x += dx`, dx is so small beside x that the precision would all but lose it."""
        return precision in _LEAST_UPDATE and self.update < _LEAST_UPDATE[precision] * unit_roundoff(
            precision
        )

    def loses_epsilon(self, precision: str) -> bool:
        """Return whether a small constant, as in `x + 1e-12`, would round to zero in the precision."""
        return 0 < self.epsilon <= SMALLEST.get(precision, 0) / 2

    def out_of_range(self, precision: str) -> str | None:
        """Return "overflow" or "underflow" if the precision cannot hold the step's values, else None."""
        if self.seen:
            return self.seen.fault
        if precision not in SMALLEST_NORMAL:
            return None
        if max(self.result.largest, self.operand.largest) > PRECISIONS[precision].largest:
            return "overflow"
        tiny = SMALLEST_NORMAL[precision] / _LARGE_FACTOR
        return "underflow" if 0 < self.result.typical < tiny or 0 < self.operand.largest < tiny else None

    def problem(self, precision: str) -> str:
        """Return why this operation or layer fails in the precision, such as "overflow" or "cancellation"."""
        if problem := self.out_of_range(precision):
            return problem
        if self.loses_epsilon(precision):
            return "underflow"
        if self.is_absorbed(precision):
            return "absorption"
        if self.failure:
            return "failed"
        if (
            self.error == math.inf
            and not self.seen
            and 0 < self._smallest < SMALLEST_NORMAL.get(precision, 0)
        ):
            return "underflow"
        shrinks = self.result.typical * _LARGE_FACTOR < self.operand.typical
        if self.operand.offset:  # Such values cancel in a difference, and never in a sum.
            shrinks = not self.terms
        return "cancellation" if self.subtracts and self.amplifies and shrinks else "rounding"

    @property
    def amplifies(self) -> bool:
        """Whether the operation's relative error is over 16 times that of its operands."""
        return self.growth > _LARGE_FACTOR

    @property
    def _smallest(self) -> float:
        """The smallest nonzero magnitude recorded in the operation's result or its largest operand."""
        return min(self.result.smallest or math.inf, self.operand.smallest or math.inf)

    def urgency(self, precision: str) -> tuple[int, float]:
        """Return a sort key that puts first the operation or layer likeliest to have caused the error.

        Those that overflow the precision tie, as do those that underflow, so the first to run is blamed.
        """
        problem = self.problem(precision)
        if self.seen:  # These come already ranked.
            return 0, 0
        if precision not in SMALLEST_NORMAL:
            return 0, -self.operand.largest / (self.operand.typical or 1)
        return _URGENCY.index(problem), -self.growth if problem in _URGENCY[4:] and self.amplifies else 0


def describe_step(step: Step) -> str:
    """Return a statement's or layer's name for a message, with any file and line: "`y` (model.py:12)"."""
    return f"`{step.name}`" + (f" ({os.path.basename(step.file or '')}:{step.line})" if step.line else "")


def diagnose(step: Step, symptoms: Symptoms, precision: str) -> Diagnosis:
    """Explain why a statement or layer is inaccurate in the precision, and how to fix it.

    `symptoms` holds its measured value ranges and errors.
    """
    problem = symptoms.problem(precision)
    what, cure = _EXPLAINERS[problem](symptoms, precision)
    if seen := symptoms.seen:
        step = replace(step, file=seen.file, line=seen.line)
        verb, _, numbers = what.partition(": ")
        numbers, cure = _in_training(symptoms, seen, precision) or (numbers, cure)
        what = f"{verb} in {PHASES[seen.phase]}, at `{seen.operation}`: {numbers}"
    finding = Finding(f"step-{problem}", "info", f"In {precision}, {describe_step(step)} {what}.", cure)
    return Diagnosis(precision, step.name, problem, finding)


def _in_training(symptoms: Symptoms, seen: Observed, precision: str) -> tuple[str, str | None] | None:
    """Return the explanation and the fix for an overflow or underflow that is specific to training.

    That is one in the backward pass, or an input that was rounded to 0. Return None for any other.
    """
    least, limit = SMALLEST_NORMAL[precision], PRECISIONS[precision].largest
    largest = max(symptoms.result.largest, symptoms.operand.largest)
    if seen.vanished:
        what = (
            "its gradient is not finite at any loss scale" if seen.phase == "backward" else "it is not finite"
        )
        cure = f"To go lower, use an epsilon of at least {least:.1g}, if your data allows that."
        return f"its input falls to {seen.vanished:.2g} and becomes 0, so {what}", cure
    if seen.phase != "backward" or not seen.fault:
        return None
    if seen.fault == "overflow" and largest > limit:
        cure = "A loss scale below 1 would lose the small gradients. To go lower, make this one smaller."
        return f"its gradient reaches {largest:.3g} before loss scaling, and the type holds {limit:.6g}", cure
    if seen.fault == "overflow":
        return f"its gradient is not finite, where in fp32 it reaches {symptoms.result.largest:.3g}", None
    small = min(filter(None, (symptoms.result.typical, symptoms.operand.typical)))
    scaled = f"{small * seen.loss_scale:.2g} at the best loss scale, {seen.loss_scale:g}"
    lost = f", so `{seen.parameter}` is not trained" if seen.parameter else ""
    what = f"its gradients are near {small:.2g}, or {scaled}, and digits are lost below {least:.2g}{lost}"
    return what, "To go lower, remove the small factor between this step and the loss."


def cured_by(diagnosis: Diagnosis, other: str) -> Diagnosis:
    """Return an FP16 or BF16 diagnosis, extended to say that the `other` of the two trains accurately."""
    lacks = "range" if other == "bf16" else "few digits"
    added = f"The cause is {diagnosis.precision}'s {lacks}: in {other} the whole step is accurate."
    return diagnosis._replace(
        finding=replace(diagnosis.finding, message=f"{diagnosis.finding.message} {added}")
    )


def diagnose_result(step: Step, symptoms: Symptoms, precision: str) -> Diagnosis:
    """Explain that `precision`, the dtype that the user's function returns, is too narrow for the tolerance.

    `step` is the statement that computes the result, and `symptoms` holds its range of values.
    """
    symptoms = Symptoms(symptoms.result, symptoms.result)
    problem = symptoms.out_of_range(precision) or "rounding"
    what = _EXPLAINERS[problem](symptoms, precision)[0]
    message = f"No {precision} result can meet the tolerance: {describe_step(step)} {what}."
    finding = Finding(f"step-{problem}", "info", message, "Return a wider type, or allow a larger tolerance.")
    return Diagnosis(precision, step.name, problem, finding, is_about_the_result=True)


def harmless_overflow(step: Step, symptoms: Symptoms, precision: str) -> Finding:
    """Return the warning for a step that overflows although the result is accurate."""
    message = f"{diagnose(step, symptoms, precision).finding.message} The result was right all the same."
    return Finding("step-overflow", "warning", message, "Check that it is meant to, as a mask is.")


def _overflow(symptoms: Symptoms, precision: str) -> tuple[str, str | None]:
    """Return the message and the fix for a step whose values are too large."""
    limit, given = PRECISIONS[precision].largest, symptoms.operand.largest
    how = f"it is given {given:.3g}" if given > limit else f"it reaches {symptoms.result.largest:.3g}"
    held = f"{limit:.0f}" if limit < 1e6 else f"{limit:.2g}"
    what = f"overflows: {how}, and the type holds {held}"
    if symptoms.softmax:
        return what, "To go lower, subtract the maximum along the summed axis first, which keeps the result."
    return what, "To go lower, scale its input down and its result back up." if symptoms.scales else None


def _underflow(symptoms: Symptoms, precision: str) -> tuple[str, str | None]:
    """Return the message and the fix for a step whose values are too small."""
    least = SMALLEST_NORMAL[precision]
    cure: str | None
    if symptoms.loses_epsilon(precision):
        cure = f"To go lower, use an epsilon of at least {least:.1g}, if your data allows that."
        return f"underflows: its epsilon of {symptoms.epsilon:g} becomes 0", cure
    small = next((x for x in (symptoms.result.typical, symptoms.operand.largest) if 0 < x < least), None)
    values = f"its values are near {small:.2g}" if small else f"its values fall to {symptoms._smallest:.2g}"
    cure = "To go lower, scale its input up and its result back down." if symptoms.scales else None
    return f"underflows: {values}, and digits are lost below {least:.2g}", cure


def _absorption(symptoms: Symptoms, precision: str) -> tuple[str, str]:
    """Return the message and the fix for an update that is too small for its variable."""
    size = symptoms.operand.typical
    sizes = f"up to {symptoms.update * size:.2g} on values near {size:.3g}"
    what = f"absorbs its update: {sizes}, where the type moves in steps of {_gap(size, precision):.2g}"
    return what, "To go lower, keep the change apart from the starting value."


def _failed(symptoms: Symptoms, precision: str) -> tuple[str, None]:
    """Return the message for a step that raised or never ended in the lower precision, and no fix."""
    return f"fails: {str(symptoms.failure).rstrip('.')}", None


def _gap(value: float, precision: str) -> float:
    """Return the distance between neighbouring numbers of the precision, near the value."""
    return 2 * unit_roundoff(precision) * 2.0 ** math.floor(math.log2(value or 1))


def _cancellation(symptoms: Symptoms, precision: str) -> tuple[str, str]:
    """Return the message and the fix for a step that subtracts nearly equal values."""
    sizes = f"values near {symptoms.operand.typical:.3g} leave about {symptoms.result.typical:.2g}"
    error = f", with an error of {symptoms.error:.1e}" if symptoms.error < math.inf else ""
    return f"cancels: {sizes}{error}", "To go lower, subtract the mean or a nearby value earlier."


def _rounding(symptoms: Symptoms, precision: str) -> tuple[str, str]:
    """Return the message and the fix for a statement or layer whose rounding error is too large."""
    if precision not in SMALLEST_NORMAL:
        values = f"values near {symptoms.operand.typical:.2g} and up to {symptoms.operand.largest:.3g}"
        return f"rounds too coarsely: one scale must serve {values}", "Leave it in floating point."
    largest = max(symptoms.operand.largest, symptoms.result.largest)
    if symptoms.terms >= _LONG_SUM:
        what = f"rounds in a long sum: it adds {symptoms.terms:,} values near {symptoms.operand.typical:.3g}"
        return what, "Accumulate in a wider type, by its dtype argument."
    gap = _gap(largest, precision)
    what = f"rounds too coarsely: its values reach {largest:.3g}, where the type moves in steps of {gap:.2g}"
    if symptoms.periodic:
        return what, "To go lower, reduce the phase to one turn first."
    if symptoms.operand.offset:
        return what, f"To go lower, subtract its input's mean, about {symptoms.operand.offset:.4g}, first."
    if symptoms.accumulates:
        return what, "Accumulate in a wider type."
    if symptoms.error == math.inf:
        return f"{what}, and its result is no longer finite", "Keep it wide."
    if symptoms.amplifies:
        return f"{what}, and it makes errors {symptoms.growth:.0e} times larger", "Keep it wide."
    return what, "Keep it wide, or allow a larger tolerance."


_EXPLAINERS: dict[str, Callable[[Symptoms, str], tuple[str, str | None]]] = dict(
    zip(_URGENCY, (_overflow, _underflow, _absorption, _failed, _cancellation, _rounding), strict=True)
)
