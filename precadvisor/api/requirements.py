"""Checks an answer against `require` and `expect`, for use in CI or at an app's start-up."""

from typing import NamedTuple

from precadvisor.advice.answer import Advice
from precadvisor.core.errors import NoAnswer
from precadvisor.core.precisions import parse_precision
from precadvisor.workloads.fields import parse_one_of


class Requirements(NamedTuple):
    """What a caller requires of the pick: that it was measured, or that it has a given precision."""

    measured: bool
    precision: str | None

    def check(self, advice: Advice) -> None:
        """Raise `NoAnswer` if the advice does not meet the requirements."""
        if not (self.measured or self.precision):
            return
        if (best := advice.best) is None:
            raise NoAnswer(advice.headline)
        # FP64 is what errors are measured against.
        grades = {
            "time": best.evidence,
            "error": best.evidence if best.precision == "fp64" else best.error_evidence,
        }
        for figure, grade in grades.items() if self.measured else ():
            if grade != "measured":
                raise NoAnswer(f"A measured answer is required, but the pick's {figure} is {grade}.")
        if self.precision not in (None, best.precision):
            raise NoAnswer(f"{self.precision} was expected, but the pick is {best.precision}.")


def parse_requirements(require: object, expect: object) -> Requirements:
    """Parse the `require` and `expect` arguments."""
    measured = require is not None and bool(parse_one_of("requirement", require, ["measured"]))
    return Requirements(measured, None if expect is None else parse_precision(expect))
