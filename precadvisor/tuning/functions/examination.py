"""Each operation's range in the reference, and how its error grows in a lower precision."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from precadvisor.arrays.adapter import PRODUCTS
from precadvisor.arrays.values import adapter_for, size_of, spec_of
from precadvisor.core.units import describe_exception
from precadvisor.tuning.diagnosis import Symptoms
from precadvisor.tuning.functions.absorption import ADDITIONS, Addition, update_shares
from precadvisor.tuning.functions.casting import Casting, EndlessLoop
from precadvisor.tuning.functions.costs import DataFlow
from precadvisor.tuning.functions.operations import Source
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
_GUARDED = ("add", "iadd", "maximum", "clip", "clamp", "clamp_min", "where")  # They may take an epsilon.
# A factor on their operands comes out as a known factor on their result.
_SCALING = (
    *(
        "mul",
        "imul",
        "multiply",
        "truediv",
        "neg",
        "abs",
        "square",
        "sqrt",
        "pow",
        "norm",
        "astype",
        "return",
    ),
    *("sum", "mean", "var", "std", "cumsum", *PRODUCTS, *ADDITIONS),
)
_UNINITIALISED = ("empty", "empty_like", "new_empty", "ndarray")  # Their values mean nothing.
_LARGE_PHASE, _LONG_SUM = 100, 16


class Errors(NamedTuple):
    """What one run in a lower precision showed."""

    first: Mapping[int, float]  # Each operation's error in its first run.
    worst: Mapping[int, float]
    failures: Mapping[int, str]  # What was raised, by the step that had started last.


def _first_float(result: Any) -> Any:
    """Return the result, or the first item of a tuple, that is a floating-point array. Else None."""
    parts = result if isinstance(result, tuple) else (result,)
    floats = (part for part in parts if (spec := spec_of(part)) and spec.precision)
    return next((part for part in floats if not adapter_for(part).is_capturing(part)), None)


class Examination:
    """Records each operation's values in the reference, and compares other runs with them."""

    def __init__(self, source: Source, flow: DataFlow, run: Callable[[Casting, int], Any]) -> None:
        """Start with no recorded values. `run` runs a sample, by index, with every operation intercepted."""
        self._source, self._flow, self._run = source, flow, run
        self._additions: dict[int, Addition] = {}
        self._constants: dict[int, float] = {}  # By operation: the plain number that it is given.
        self._terms: dict[int, int] = {}  # By operation: its operand's values for each of its result's.
        self.ranges: dict[int, ValueRange] = defaultdict(ValueRange)
        self._operands: dict[int, ValueRange] = defaultdict(ValueRange)
        self._sketches: dict[tuple[int, int, int], Sketch] = {}  # By sample, operation and run.

    def watch_reference(self, casting: Casting, sample: int) -> None:
        """Run a sample in the highest precision, and record each operation's range and some of its values."""
        largest: dict[int, float] = defaultdict(float)

        def watch(index: int, values: list[Any], result: Any) -> None:
            if (
                self._source.operations[index].verb in _UNINITIALISED
                or (first := _first_float(result)) is None
            ):
                return
            if (run := casting.runs[index]) & (run - 1):  # Most runs in a loop show only their largest value.
                largest[index] = max(largest[index], largest_magnitude(first))
                return
            self.ranges[index] = merge_ranges(self.ranges[index], range_of(first))
            given = {p: range_of(v) for p, v in enumerate(values) if v is not None and _first_float(v) is v}
            self._operands[index] = max([self._operands[index], *given.values()])
            self._terms[index] = max((size_of(values[p]) for p in given), default=0) // max(size_of(first), 1)
            self._note_operands(index, values, given)
            self._sketches[sample, index, run] = sketch(first)

        casting.watch = watch
        self._run(casting, sample)
        for index, value in largest.items():
            self.ranges[index] = merge_ranges(self.ranges[index], ValueRange(value))

    def _note_operands(self, index: int, values: list[Any], given: Mapping[int, ValueRange]) -> None:
        """Record an operation's epsilon, such as the 1e-12 in `x + 1e-12`, and an addition's ratio of sizes.

        `given` has the value range of each array operand, by position.
        """
        verb = self._source.operations[index].verb
        constants = {p: abs(v) for p, v in enumerate(values) if type(v) in (float, int) and v}
        if constants and verb in _GUARDED:
            self._constants[index] = min(constants.values())
        sizes = {p: ValueRange(v, v, v) for p, v in constants.items()} | dict(given)
        if verb in ADDITIONS and sizes.keys() == {0, 1}:
            place = max(sizes, key=lambda p: sizes[p].typical)
            size = sizes[place].typical
            share = sizes[1 - place].largest / size if size else 0
            if index not in self._additions or share > self._additions[index].share:
                self._additions[index] = Addition(share, place, bool(constants))

    @cached_property
    def _update_shares(self) -> dict[int, float]:
        """The size of dx over that of x for each update like `x += dx`, by the operation's index."""
        samples = len({sample for sample, _, _ in self._sketches}) or 1
        runs = {index: seen.runs // samples for index, seen in self._flow.seen.items()}
        return update_shares(self._source, self._additions, runs)

    def errors(self, casting: Casting, sample: int) -> Errors:
        """Run a sample in `casting`'s precisions, and return each operation's error against the reference."""
        first: dict[int, float] = {}
        worst: dict[int, float] = {}

        def watch(index: int, values: list[Any], result: Any) -> None:
            reference = self._sketches.get((sample, index, casting.runs[index]))
            if reference is not None and (array := _first_float(result)) is not None:
                worst[index] = max(worst.get(index, 0), sketch_error(reference, sketch(array)))
                first.setdefault(index, worst[index])

        casting.watch = watch
        try:
            self._run(casting, sample)
        except Exception as error:  # What ran before it is still known.
            reason = (
                str(error) if isinstance(error, EndlessLoop) else f"it raises {describe_exception(error)}"
            )
            return Errors(first, worst, {} if casting.last is None else {casting.last: reason})
        return Errors(first, worst, {})

    def symptoms(self, index: int, errors: Errors | None, floor: float) -> Symptoms:
        """Gather what diagnosing an operation needs: its value ranges, its error and that error's growth.

        `floor` is the error of one rounding, the least that its operands are taken to have.
        """
        verb, runs = self._source.operations[index].verb, self._flow.seen[index].runs
        measured = (errors.first, errors.worst) if errors else ()

        def growth(known: Mapping[int, float]) -> float:
            given = max([floor, *(known.get(source, 0) for source in self._flow.sources[index] - {index})])
            return known.get(index, 0) / given if given < math.inf else 1

        return Symptoms(
            self.ranges[index],
            self._operands[index],
            max((known.get(index, 0) for known in measured), default=0),
            max(map(growth, measured), default=1),
            subtracts=verb in _SUBTRACTING and not (verb == "iadd" and runs > _LONG_SUM),
            accumulates=verb in _ACCUMULATING,
            periodic=verb in _PERIODIC and self._operands[index].largest > _LARGE_PHASE,
            terms=self._terms.get(index, 0) if verb in ("sum", "mean") else 0,
            update=self._update_shares.get(index, math.inf),
            epsilon=self._constants.get(index, 0),
            scales=self._scales(index),
            softmax=verb == "exp" and self._is_normalised(index),
            failure=errors.failures.get(index) if errors else None,
        )

    def _scales(self, index: int) -> bool:
        """Return whether scaling an operation's input only scales all later results, as with sum, not exp."""
        later = [other for other, before in self._flow.upstream.items() if index in before]
        return all(self._source.operations[i].verb in _SCALING and i not in self._constants for i in later)

    def _is_normalised(self, index: int) -> bool:
        """Return whether the result of operation `index` is divided by its own sum, as in a softmax."""
        sources, operations = self._flow.sources, self._source.operations
        sums = {i for i in sources if operations[i].verb == "sum" and index in sources[i]}
        return any(operations[i].verb.endswith("truediv") and sources[i] & sums for i in sources)
