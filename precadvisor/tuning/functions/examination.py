"""Each operation's range in the reference, and how its error grows in a lower precision."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from precadvisor.arrays.values import spec_of
from precadvisor.tuning.diagnosis import Symptoms
from precadvisor.tuning.functions.casting import Casting
from precadvisor.tuning.functions.costs import DataFlow
from precadvisor.tuning.ranges import (
    Sketch,
    ValueRange,
    largest_magnitude,
    merge_ranges,
    range_of,
    sketch,
    sketch_error,
)

_PERIODIC = ("sin", "cos", "tan", "exp", "mod", "fmod", "remainder", "sinc", "polar")
_SUBTRACTING = ("add", "sub", "iadd", "isub", "subtract", "diff", "gradient", "sum", "mean", "var", "std")
_ACCUMULATING = ("iadd", "sum", "mean", "cumsum", "dot", "matmul", "einsum", "cumprod", "trapezoid")
_LARGE_PHASE, _LONG_SUM = 100, 16


def _first_float(result: Any) -> Any:
    """Return the result, or the first item of a tuple, that is a floating-point array. Else None."""
    parts = result if isinstance(result, tuple) else (result,)
    return next((part for part in parts if (spec := spec_of(part)) and spec.precision), None)


class Examination:
    """Records each operation's values in the reference, and compares other runs with them."""

    def __init__(self, flow: DataFlow, run: Callable[[Casting, int], Any]) -> None:
        """`run` traces every operation on one of the samples."""
        self._flow, self._run = flow, run
        self.ranges: dict[int, ValueRange] = defaultdict(ValueRange)
        self._operands: dict[int, ValueRange] = defaultdict(ValueRange)
        self._sketches: dict[tuple[int, int, int], Sketch] = {}  # By sample, operation and run.

    def watch_reference(self, casting: Casting, sample: int) -> None:
        """Run a sample with the reference's tracer, and record each operation's range and sketch."""
        largest: dict[int, float] = defaultdict(float)

        def watch(index: int, values: list[Any], result: Any) -> None:
            if (first := _first_float(result)) is None:
                return
            if (run := casting.runs[index]) & (run - 1):  # Most runs in a loop show only their largest value.
                largest[index] = max(largest[index], largest_magnitude(first))
                return
            self.ranges[index] = merge_ranges(self.ranges[index], range_of(first))
            given = [range_of(v) for v in values if v is not None and _first_float(v) is v]
            self._operands[index] = max([self._operands[index], *given])
            self._sketches[sample, index, run] = sketch(first)

        casting.watch = watch
        self._run(casting, sample)
        for index, value in largest.items():
            self.ranges[index] = merge_ranges(self.ranges[index], ValueRange(value))

    def errors(self, casting: Casting, sample: int) -> list[Mapping[int, float]]:
        """Run a sample with the tracer. Return each operation's error in its first run, and in its worst."""
        first: dict[int, float] = {}
        worst: dict[int, float] = {}

        def watch(index: int, values: list[Any], result: Any) -> None:
            reference = self._sketches.get((sample, index, casting.runs[index]))
            if reference is not None and (array := _first_float(result)) is not None:
                worst[index] = max(worst.get(index, 0), sketch_error(reference, sketch(array)))
                first.setdefault(index, worst[index])

        casting.watch = watch
        with suppress(Exception):  # What ran before it is still known.
            self._run(casting, sample)
        return [first, worst]

    def symptoms(self, index: int, verb: str, errors: list[Mapping[int, float]], floor: float) -> Symptoms:
        """Return one operation's symptoms, given the result of `errors`. `floor` is one rounding's error."""

        def growth(known: Mapping[int, float]) -> float:
            given = max([floor, *(known.get(source, 0) for source in self._flow.sources[index] - {index})])
            return known.get(index, 0) / given if given < math.inf else 1

        return Symptoms(
            self.ranges[index],
            self._operands[index],
            max((known.get(index, 0) for known in errors), default=0),
            max(map(growth, errors), default=1),
            subtracts=verb in _SUBTRACTING
            and not (verb == "iadd" and self._flow.seen[index].runs > _LONG_SUM),
            accumulates=verb in _ACCUMULATING,
            periodic=verb in _PERIODIC and self._operands[index].largest > _LARGE_PHASE,
        )
