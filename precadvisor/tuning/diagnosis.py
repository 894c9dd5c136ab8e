"""Says what goes wrong at a step in a lower precision, with the numbers and the usual cure."""

import math
import os
from typing import NamedTuple

from precadvisor.core.precisions import FP16_SMALLEST_NORMAL, PRECISIONS, unit_roundoff
from precadvisor.core.results import Finding, Step
from precadvisor.tuning.ranges import ValueRange
from precadvisor.tuning.report import Diagnosis

SMALLEST_NORMAL = {"fp64": 2.0**-1022, "fp32": 2.0**-126, "bf16": 2.0**-126, "fp16": FP16_SMALLEST_NORMAL}
_LARGE_FACTOR = 16  # Four bits are lost.
_URGENCY = ("overflow", "underflow", "cancellation", "rounding")


class Symptoms(NamedTuple):
    """What is known of a step from the reference run, and from one run in the lower precision."""

    result: ValueRange
    operand: ValueRange  # That of its largest operand.
    error: float = 0  # Of its result.
    growth: float = 1  # That error over its operands' error.
    subtracts: bool = False  # Whether its operands can cancel.
    accumulates: bool = False
    periodic: bool = False

    def out_of_range(self, precision: str) -> str | None:
        """Return "overflow" or "underflow" if the precision cannot hold the step's values, else None."""
        if precision not in SMALLEST_NORMAL:
            return None
        if max(self.result.largest, self.operand.largest) > PRECISIONS[precision].largest:
            return "overflow"
        tiny = SMALLEST_NORMAL[precision] / _LARGE_FACTOR
        return "underflow" if 0 < self.result.typical < tiny or 0 < self.operand.largest < tiny else None

    def problem(self, precision: str) -> str:
        """Name the problem of a step that is known to need more than the precision."""
        if problem := self.out_of_range(precision):
            return problem
        if self.error == math.inf and 0 < self._smallest < SMALLEST_NORMAL.get(precision, 0):
            return "underflow"
        shrinks = self.result.typical * _LARGE_FACTOR < self.operand.typical or self.operand.offset
        return "cancellation" if self.subtracts and self.amplifies and shrinks else "rounding"

    @property
    def amplifies(self) -> bool:
        """Whether the step makes its operands' error much larger."""
        return self.growth > _LARGE_FACTOR

    @property
    def _smallest(self) -> float:
        """The smallest magnitude in its result or its operand."""
        return min(self.result.smallest or math.inf, self.operand.smallest or math.inf)

    def urgency(self, precision: str) -> tuple[int, float]:
        """Return a sort key that puts the step most to blame first.

        Steps that are out of range tie, so that the first to run is taken as the cause.
        """
        problem = self.problem(precision)
        if precision not in SMALLEST_NORMAL:
            return 0, -self.operand.largest / (self.operand.typical or 1)
        return _URGENCY.index(problem), -self.growth if problem in _URGENCY[2:] and self.amplifies else 0


def describe_step(step: Step) -> str:
    """Return a step's name for a message, with its file and line if it has them."""
    return f"`{step.name}`" + (f" ({os.path.basename(step.file or '')}:{step.line})" if step.line else "")


def diagnose(step: Step, symptoms: Symptoms, precision: str) -> Diagnosis:
    """Explain what goes wrong at a step in the precision, and how to fix it."""
    problem = symptoms.problem(precision)
    what, cure = _EXPLAINERS[problem](symptoms, precision)
    finding = Finding(f"step-{problem}", "info", f"In {precision}, {describe_step(step)} {what}.", cure)
    return Diagnosis(precision, step.name, problem, finding)


def harmless_overflow(step: Step, symptoms: Symptoms, precision: str) -> Finding:
    """Return the warning for a step that overflows although the result is accurate."""
    message = f"{diagnose(step, symptoms, precision).finding.message} The result was right all the same."
    return Finding("step-overflow", "warning", message, "Check that it is meant to, as a mask is.")


def _overflow(symptoms: Symptoms, precision: str) -> tuple[str, str]:
    """Return the message and the fix for a step whose values are too large."""
    limit, given = PRECISIONS[precision].largest, symptoms.operand.largest
    how = f"it is given {given:.3g}" if given > limit else f"it reaches {symptoms.result.largest:.3g}"
    held = f"{limit:.0f}" if limit < 1e6 else f"{limit:.2g}"
    return f"overflows: {how}, and the type holds {held}", "To go lower, scale its input down."


def _underflow(symptoms: Symptoms, precision: str) -> tuple[str, str]:
    """Return the message and the fix for a step whose values are too small."""
    least = SMALLEST_NORMAL[precision]
    small = next((x for x in (symptoms.result.typical, symptoms.operand.largest) if 0 < x < least), None)
    values = f"its values are near {small:.2g}" if small else f"its values fall to {symptoms._smallest:.2g}"
    return f"underflows: {values}, and digits are lost below {least:.2g}", "To go lower, scale its input up."


def _cancellation(symptoms: Symptoms, precision: str) -> tuple[str, str]:
    """Return the message and the fix for a step that subtracts nearly equal values."""
    sizes = f"values near {symptoms.operand.typical:.3g} leave about {symptoms.result.typical:.2g}"
    error = f", with an error of {symptoms.error:.1e}" if symptoms.error < math.inf else ""
    return f"cancels: {sizes}{error}", "To go lower, subtract the mean or a nearby value earlier."


def _rounding(symptoms: Symptoms, precision: str) -> tuple[str, str]:
    """Return the message and the fix for a step that needs more digits."""
    if precision not in SMALLEST_NORMAL:
        values = f"values near {symptoms.operand.typical:.2g} and up to {symptoms.operand.largest:.3g}"
        return f"rounds too coarsely: one scale must serve {values}", "Leave it in floating point."
    largest = max(symptoms.operand.largest, symptoms.result.largest)
    gap = 2 * unit_roundoff(precision) * 2.0 ** math.floor(math.log2(largest or 1))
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


_EXPLAINERS = dict(zip(_URGENCY, (_overflow, _underflow, _cancellation, _rounding), strict=True))
