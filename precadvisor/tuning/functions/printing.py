"""Collects the numbers that a script's code prints, which are often its only results."""

import builtins
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from precadvisor.tuning.functions.state import numbers_in
from precadvisor.tuning.tunable import Outputs

# A target with this attribute has its printed numbers judged. Others may print the time of day.
JUDGES_PRINTS = "prints_are_results"
_DECIMAL = re.compile(r"-?\d+\.\d+(?:[eE][-+]?\d+)?|\bnan\b|-?\binf\b")


@contextmanager
def collecting_prints(target: object) -> Iterator[list[Any]]:
    """Within the context, collect the numbers passed to `print` in the yielded list, and print nothing.

    This applies only if `target.prints_are_results` is true. Otherwise the list stays empty.
    """
    printed: list[Any] = []
    if not getattr(target, JUDGES_PRINTS, False):
        yield printed
        return

    def collect(*values: object, **options: object) -> None:
        for value in values:
            is_text = isinstance(value, str)
            printed.extend(map(np.float64, _DECIMAL.findall(str(value))) if is_text else numbers_in([value]))

    usual, vars(builtins)["print"] = print, collect
    try:
        yield printed
    finally:
        vars(builtins)["print"] = usual


def printed_outputs(printed: list[Any]) -> Outputs:
    """Return the printed floating-point arrays, and the single numbers together as one more."""
    floats = [x for x in printed if x.dtype.kind in "fc"]
    singles = [x.item() for x in floats if x.size == 1]
    return [*(x for x in floats if x.size > 1), *([np.array(singles)] if singles else [])]
