"""Each operation's range in the reference, and how its error grows in a lower precision."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from precadvisor.tuning import arrays
from precadvisor.tuning.diagnosis import Symptoms
from precadvisor.tuning.functions.casting import Casting
from precadvisor.tuning.functions.costs import Flow
from precadvisor.tuning.job import ValueRange

_PERIODIC = ("sin", "cos", "tan", "exp", "mod", "fmod", "remainder", "sinc", "polar")
_SUBTRACTING = ("add", "sub", "iadd", "isub", "subtract", "diff", "gradient", "sum", "mean", "var", "std")
_ACCUMULATING = ("iadd", "sum", "mean", "cumsum", "dot", "matmul", "einsum", "cumprod", "trapezoid")
_LARGE_PHASE, _LONG_SUM = 100, 16


def _first_float(result: Any) -> Any:
    parts = result if isinstance(result, tuple) else (result,)
    return next((part for part in parts if (form := arrays.form_of(part)) and form.precision), None)


class Examination:
    def __init__(self, flow: Flow, run: Callable[[Casting, int], Any]) -> None:
        """`run` traces every operation on one of the samples."""
        self._flow, self._run = flow, run
        self.spreads: dict[int, ValueRange] = defaultdict(ValueRange)
        self._operands: dict[int, ValueRange] = defaultdict(ValueRange)
        self._sketches: dict[tuple[int, int, int], Any] = {}  # By sample, operation and run.

    def watch_reference(self, casting: Casting, call: int) -> None:
        largest: dict[int, float] = defaultdict(float)

        def watch(index: int, values: list[Any], result: Any) -> None:
            if (first := _first_float(result)) is None:
                return
            if (run := casting.runs[index]) & (run - 1):  # Most runs in a loop show only their largest value.
                largest[index] = max(largest[index], arrays.largest_of(first))
                return
            self.spreads[index] = arrays.joined(self.spreads[index], arrays.spread_of(first))
            given = [arrays.spread_of(v) for v in values if v is not None and _first_float(v) is v]
            self._operands[index] = max([self._operands[index], *given])
            self._sketches[call, index, run] = arrays.sketch(first)

        casting.watch = watch
        self._run(casting, call)
        for index, value in largest.items():
            self.spreads[index] = arrays.joined(self.spreads[index], ValueRange(value))

    def errors(self, casting: Casting, call: int) -> list[Mapping[int, float]]:
        """Of each operation: in its first run, and in its worst."""
        first: dict[int, float] = {}
        worst: dict[int, float] = {}

        def watch(index: int, values: list[Any], result: Any) -> None:
            reference = self._sketches.get((call, index, casting.runs[index]))
            if reference is not None and (array := _first_float(result)) is not None:
                worst[index] = max(worst.get(index, 0), arrays.distance(reference, arrays.sketch(array)))
                first.setdefault(index, worst[index])

        casting.watch = watch
        with suppress(Exception):  # What ran before it is still known.
            self._run(casting, call)
        return [first, worst]

    def symptoms(self, index: int, verb: str, errors: list[Mapping[int, float]], floor: float) -> Symptoms:
        """`floor` is the error of one rounding."""

        def growth(known: Mapping[int, float]) -> float:
            given = max([floor, *(known.get(source, 0) for source in self._flow.sources[index] - {index})])
            return known.get(index, 0) / given if given < math.inf else 1

        return Symptoms(
            self.spreads[index],
            self._operands[index],
            max((known.get(index, 0) for known in errors), default=0),
            max(map(growth, errors), default=1),
            subtracts=verb in _SUBTRACTING
            and not (verb == "iadd" and self._flow.seen[index].runs > _LONG_SUM),
            accumulates=verb in _ACCUMULATING,
            periodic=verb in _PERIODIC and self._operands[index].largest > _LARGE_PHASE,
        )
