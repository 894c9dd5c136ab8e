"""Finds the first statement that makes NaN, and the first that makes an infinity."""

import math
import re
from time import perf_counter
from types import FrameType
from typing import Any

import numpy as np

from precadvisor.arrays.values import adapter_for, size_of, spec_of
from precadvisor.scripts.record import INFINITY, NAN, NotFinite
from precadvisor.scripts.source import Statement
from precadvisor.scripts.watching.looking import arrays_in, results_of
from precadvisor.scripts.watching.run import Allowance, Run
from precadvisor.scripts.watching.variables import read_chains

# Code with these names makes such values on purpose. `empty` leaves any bits in memory.
_ON_PURPOSE = {
    NAN: re.compile(r"\b(nan|empty(_like)?)\b", re.IGNORECASE),
    INFINITY: re.compile(r"\b(inf(inity|ty)?|empty(_like)?)\b", re.IGNORECASE),
}
_KEPT_FOR_DUE_RUNS = 0.1  # Seconds.
_SECONDS_AROUND_A_CHECK = 2e-5  # The tracer's own, which is most of the cost where there are no arrays.


class NanSearch:
    """Checks the results of as many statements as its share of the time allows."""

    def __init__(self, run: Run) -> None:
        self._found, self._time = run.record.not_finite, Allowance(run, 0.3, 0.04)
        self._intended: dict[str, set[str]] = {NAN: set(), INFINITY: set()}  # Variables.

    def has_time(self, *, is_due: bool = False) -> bool:
        """Return whether to check a statement for NaN: time is left, and NaN's origin is not yet found.

        `is_due` marks the statement's executions 1, 2, 4, 8 and so on, for which the last of the time is
        kept.
        """
        is_found = NAN in self._found and not self._found[NAN].source
        return not is_found and self._time.left > (0 if is_due else _KEPT_FOR_DUE_RUNS)

    def note_intent(self, statement: Statement) -> None:
        """Remember the variables that a statement gives NaN or an infinity on purpose."""
        for kind, variables in self._intended.items():
            if variables.intersection(statement.reads) or _ON_PURPOSE[kind].search(statement.source):
                variables.update(statement.writes)

    def check(self, statement: Statement, frame: FrameType, returned: Any) -> None:
        """Record a statement that has ended, if it is the first to give NaN or an infinity by accident."""
        start, results = perf_counter(), results_of(statement, frame, returned)
        for name, kind in _not_finite(results).items():
            intended, earlier = self._intended[kind], self._found.get(kind)
            if intended.intersection([*statement.reads, *results]) or _ON_PURPOSE[kind].search(
                statement.source
            ):
                continue
            if not earlier or earlier.source:
                inputs = read_chains(frame, statement.reads)
                # An input that it also updates says nothing, unless such values were seen before.
                given = {key: x for key, x in inputs.items() if earlier or key not in results}
                source = next((key for key, held in _not_finite(given).items() if held == kind), "")
                if not (earlier and source):
                    self._found[kind] = NotFinite((statement.file.path, statement.first), name, source)
        self._time.used += perf_counter() - start + _SECONDS_AROUND_A_CHECK


def _not_finite(values: dict[str, Any]) -> dict[str, str]:
    """Return `NAN` or `INFINITY` for each of the named arrays and numbers that holds one."""
    largest = {name: x for name, x in values.items() if type(x) is float}
    for name, x in arrays_in(values).items():
        if getattr(spec_of(x), "precision", None) and size_of(x) and not isinstance(x, np.ma.MaskedArray):
            stored = adapter_for(x).stored_values(x)
            with np.errstate(all="ignore"):
                largest[name] = float(adapter_for(stored).largest(stored))
    return {name: NAN if math.isnan(x) else INFINITY for name, x in largest.items() if not math.isfinite(x)}
