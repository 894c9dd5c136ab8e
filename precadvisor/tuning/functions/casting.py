"""Runs a program with each operation in a planned precision, and notes the casts that this takes."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from precadvisor.arrays.values import ArraySpec, cast, leaves, map_arrays, rounded, size_of, spec_of
from precadvisor.core.errors import Error
from precadvisor.core.precisions import HALVES, PRECISIONS
from precadvisor.tuning.functions.operations import Source
from precadvisor.tuning.functions.tracer import Observation, Tracer, castable_parts, execute

RESULT, TYPE = -1, -2  # Places beside an operation's operands: its result, and the `dtype` that it is given.
_SUMS = ("sum", "mean", "cumsum")  # They can add in a wider type without a copy in it.


class EndlessLoop(Error):
    """Raised for a loop that waits for an accuracy which the lower precision never reaches."""


@dataclass
class SourceCast:
    """A cast that must be written into the source, with how much use it gets."""

    to: ArraySpec
    values: int = 0
    root: ArraySpec | None = None  # Of the variable that the operand is a piece of.
    root_values: int = 0
    last_root: Callable[[], Any] | None = None
    only_arguments: bool = True  # Whether it only ever changed what the caller passed in.
    sometimes_idle: bool = False
    container: type | None = None  # Of a result that holds several arrays.


class Casting(Tracer):
    """A tracer that casts each operation's operands to its planned precision, and records the casts."""

    def __init__(
        self,
        source: Source,
        seen: Mapping[int, Observation],
        precisions: Mapping[int, str],
        imitated: Callable[[str], bool],
        unsupported: set[tuple[int, str]],
    ) -> None:
        """`precisions` has the operations that take casts. `unsupported` grows as they refuse a type."""
        super().__init__(source)
        self._seen, self._precisions, self._unsupported = seen, precisions, unsupported
        self._imitated = {precision for precision in HALVES if imitated(precision)}
        self._own = {index: each.own for index, each in seen.items()}
        self._idle: set[tuple[int, int]] = set()
        self.casts: dict[tuple[int, int], SourceCast] = {}
        self.arguments: set[int] = set()
        self.runs: Counter[int] = Counter()
        self.seconds: dict[int, float] = dict.fromkeys(seen, 0)
        self.synchronize: Callable[[], None] = lambda: None
        self.watch: Callable[[int, list[Any], Any], None] = lambda index, values, result: None

    def handle(self, index: int, values: list[Any], keys: list[str]) -> Any:
        """Run an operation in its planned precision. Raise `EndlessLoop` if it runs far too often."""
        self.runs[index] += 1
        if self.runs[index] > 20 * self._seen[index].runs + 200:
            raise EndlessLoop("a loop no longer ends")
        if self.operations[index].kind == "return":
            result = self._restore_types(index, values[0])
        else:
            result = self._run_in_precision(index, values, keys)
        self.watch(index, values, result)
        return result

    def _run_in_precision(self, index: int, values: list[Any], keys: list[str]) -> Any:
        """Run an operation in its planned precision, or in a wider one if it refuses that dtype."""
        if index not in self._precisions:
            return self._run_timed(index, values, keys)
        precision = supported(index, self._precisions[index], self._own[index], self._unsupported)
        try:
            given, given_keys = self._cast_operands(index, list(values), keys, precision)
            result = self._run_timed(index, given, given_keys)
        except Exception as error:
            if precision == self._own[index] or not _refuses_the_type(error):
                raise
            self._unsupported.add((index, precision))
            self.casts = {site: each for site, each in self.casts.items() if site[0] != index}
            return self._run_in_precision(index, values, keys)
        spec = spec_of(result)
        if spec and spec.precision and precision != self._own[index]:
            start = time.perf_counter()
            result = self._cast(index, RESULT, result, spec, precision)
            self.seconds[index] += time.perf_counter() - start
        return result

    def _run_timed(self, index: int, values: list[Any], keys: list[str]) -> Any:
        """Run an operation, and add its time to `seconds`."""
        self.synchronize()
        start = time.perf_counter()
        result = execute(self.operations[index], values, keys)
        self.synchronize()
        self.seconds[index] += time.perf_counter() - start
        return result

    def _cast_operands(
        self, index: int, values: list[Any], keys: list[str], precision: str
    ) -> tuple[list[Any], list[str]]:
        """Return an operation's arguments and keyword names, changed so that it runs in the precision."""
        operation, seen, changed = self.operations[index], self._seen[index], precision != self._own[index]
        specs = {
            p: spec for p, value in enumerate(values[: len(operation.operands)]) if (spec := spec_of(value))
        }
        arrays = [spec for spec in specs.values() if not spec.scalar]
        floats = [spec.precision for spec in arrays if spec.precision]
        sums_wider = operation.verb in _SUMS and len(floats) == 1 and _bits(floats[0]) < _bits(precision)
        if seen.takes_type or (sums_wider and floats[0] not in self._imitated):
            if not changed and seen.type_place is not None and self._has_original_dtype(index, values):
                return values, keys
            return self._set_dtype(index, values, keys, precision, changed or sums_wider or bool(floats))
        # Arithmetic widens the narrower operand by itself, and more cheaply.
        promotes = (
            operation.kind == "arithmetic"
            and operation.verb != "matmul"
            and precision in floats
            and precision not in HALVES
            and arrays[0].adapter.promotes_like_numpy
        )
        for place, spec in specs.items():
            if not spec.precision:
                in_arithmetic = operation.kind == "arithmetic" and (spec.promotes or not floats)
                alone = len(arrays) == 1 and not (floats or spec.scalar or operation.verb == "where")
                if changed and precision != "fp64" and (in_arithmetic or alone):
                    values[place] = self._cast(index, place, values[place], spec, precision)
            elif not (promotes and _bits(spec.precision) < _bits(precision)):
                earlier = sorted(each.precision for each in seen.operands[place] if each and each.precision)
                if changed or (earlier and spec.precision not in earlier):
                    wanted = precision if changed else earlier[-1]
                    values[place] = self._cast(index, place, values[place], spec, wanted)
                else:
                    self._idle.add((index, place))
        return values, keys

    def _has_original_dtype(self, index: int, values: list[Any]) -> bool:
        """Return whether an operation's `dtype` argument is unchanged. One such as `x.dtype` follows `x`."""
        named, own = values[self._seen[index].type_place or 0], next(iter(self._seen[index].results))
        lower = [
            p
            for p in ("fp32", *HALVES, "fp64")
            if p != own.precision and not (own.is_complex and p in HALVES)
        ]
        return not any(str(named).removeprefix(f"{own.library}.") == own.at(p).type_name for p in lower)

    def _set_dtype(
        self, index: int, values: list[Any], keys: list[str], precision: str, may_differ: bool
    ) -> tuple[list[Any], list[str]]:
        """Return the arguments with `dtype` set to the precision. It is added only if it `may_differ`."""
        seen = self._seen[index]
        spec = next(iter(seen.results)).at("fp32" if precision in self._imitated else precision)
        if seen.type_place is not None:
            values[seen.type_place] = spec.dtype
        else:
            like = spec_of(values[1]) if self.operations[index].verb.endswith("_like") else None
            if not may_differ or (like and like.precision == precision):
                return values, keys
            values, keys = [*values, spec.dtype], [*keys, "dtype"]
        self.casts[index, TYPE] = SourceCast(spec)
        return values, keys

    def _cast(self, index: int, place: int, value: Any, spec: ArraySpec, precision: str) -> Any:
        """Cast an operand or a result, and record the cast. An emulated precision is only rounded to."""
        if precision in self._imitated:
            return rounded(value, spec.at(precision))
        if spec.precision == precision:
            self._idle.add((index, place))
            return value
        root = self.root_at(index, place, value)
        known = self.casts.setdefault((index, place), SourceCast(spec.at(precision), root=spec_of(root)))
        known.values += size_of(value)
        if id(root) not in self.arguments:
            known.only_arguments = False
        if known.root and not known.root.scalar and not (known.last_root and known.last_root() is root):
            known.last_root, known.root_values = weakref.ref(root), known.root_values + size_of(root)
        return cast(value, known.to)

    def _restore_types(self, index: int, value: Any) -> Any:
        """Cast a returned value to the dtypes that the original returns."""
        own = self._own[index]

        def restored(array: Any) -> Any:
            if not ((spec := spec_of(array)) and spec.precision):
                return array
            return (
                cast(array, spec.at(own)) if own in self._imitated else self._cast(index, 0, array, spec, own)
            )

        if spec_of(value):
            return restored(value)
        if not (items := castable_parts(value)):
            return value
        restored_items = map_arrays(items, restored)
        if all(new is old for new, old in zip(restored_items, leaves(items), strict=True)):
            return value
        self.casts[index, 0].container, self.casts[index, 0].root = type(value), None
        if isinstance(value, dict):
            return dict(zip(value, restored_items, strict=True))
        return restored_items if isinstance(value, list) else tuple(restored_items)

    def source_casts(self) -> dict[tuple[int, int], SourceCast]:
        """Return the casts that the runs so far have needed, by operation and place."""
        for site in self._idle & self.casts.keys():
            self.casts[site].sometimes_idle = True
        return self.casts


def supported(index: int, precision: str, own: str, unsupported: set[tuple[int, str]]) -> str:
    """Return the precision, or else FP32 or the operation's own, whichever it has not refused."""
    choices = (precision, "fp32") if precision in HALVES and own not in HALVES else (precision,)
    return next((choice for choice in choices if (index, choice) not in unsupported), own)


def _bits(precision: str) -> float:
    return PRECISIONS[precision].bits


def _refuses_the_type(error: Exception) -> bool:
    """Return whether an exception means that an operation lacks the dtype.

    Other failures, such as a matrix that has become singular, come from a loss of accuracy.
    """
    if isinstance(error, EndlessLoop) or "LinAlg" in type(error).__name__:
        return False
    return isinstance(error, TypeError | RuntimeError | IndexError) or "type" in str(error).lower()
