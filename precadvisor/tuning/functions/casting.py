"""Runs a program with each operation in a planned precision, and notes the casts that this takes."""

import sys
import textwrap
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from precadvisor.arrays.adapter import PRODUCTS
from precadvisor.arrays.values import (
    ArraySpec,
    adapter_for,
    cast,
    leaves,
    map_arrays,
    rounded,
    size_of,
    spec_of,
)
from precadvisor.core.errors import Error
from precadvisor.core.precisions import HALVES, PRECISIONS, stored_as, widest
from precadvisor.tuning.functions.drop_ins import DropIn, computes_in_fp64, drop_in_for
from precadvisor.tuning.functions.full_accuracy import REFINED, SPLIT
from precadvisor.tuning.functions.operations import Source
from precadvisor.tuning.functions.tracer import (
    Observation,
    Tracer,
    callee_of,
    castable_parts,
    execute,
    most_rounds,
)

# Places beside an operation's operands: its result, the `dtype` that it is given, the call as a whole, and
# a full-accuracy helper that replaces the call.
RESULT, TYPE, CALL, HELPER = -1, -2, -3, -4
# In a mix, in place of a precision: it takes its operands as they come; it is FP32 in SciPy's function.
AS_GIVEN, DROP_IN = "as given", "drop-in"
# The type that an operation computes in, where a mix names another implementation for it.
IMPLEMENTATIONS = {DROP_IN: "fp32", SPLIT: "fp32", REFINED: "fp64"}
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
    drop_in: DropIn | None = None  # What is called in place of the function.
    helper: str | None = None  # The source of the function that runs a product or a solve in its place.


class Casting(Tracer):
    """A tracer that casts each operation's operands to its planned precision, and records the casts."""

    def __init__(
        self,
        source: Source,
        seen: Mapping[int, Observation],
        precisions: Mapping[int, str],
        imitated: Collection[str],
        unsupported: set[tuple[int, str]],
    ) -> None:
        """Set up a run in which each operation in `precisions`, by index, is cast to its precision.

        `seen` has the original's dtypes. The `imitated` precisions are emulated by rounding. `unsupported`
        collects each (operation, precision) that turns out to raise a dtype error.
        """
        super().__init__(source)
        self._seen, self.precisions, self._unsupported, self._imitated = (
            seen,
            precisions,
            unsupported,
            imitated,
        )
        self.uses_fp64 = "fp64" in precisions.values()
        self.uses_scipy, self.restores_types = False, True
        self.product_modes: Mapping[str, str] = {}
        self.ran: dict[int, str] = {}  # The precision that each operation was seen to compute in.
        self.copies: dict[str, Any] = {}  # By parameter: the copy that is written to in its place.
        self.last: int | None = None  # The step that started last.
        self._written: Collection[str] = ()
        self._entered: list[Any] = []
        self._most_rounds = 0
        self._own = {index: each.own for index, each in seen.items()}
        self._idle: set[tuple[int, int]] = set()
        self.casts: dict[tuple[int, int], SourceCast] = {}
        self.arguments: set[int] = set()
        self.runs: Counter[int] = Counter()
        self.seconds: dict[int, float] = dict.fromkeys(seen, 0)
        self.synchronize: Callable[[], None] = lambda: None
        self.watch: Callable[[int, list[Any], Any], None] = lambda index, values, result: None

    @property
    def options(self) -> set[str]:
        """The replacements used for the user's calls: SciPy modules, split products or iterative refinement.

        Each is a name: a module's such as "scipy.fft", or the constant `SPLIT` or `REFINED`.
        """
        modules = {each.drop_in.module for each in self.casts.values() if each.drop_in}
        return modules | {self.precisions[index] for index, place in self.casts if place == HELPER}

    def start(self, written: Collection[str], rounds: int) -> None:
        """Reset the counters before a run of the user's function.

        `written` names the arrays that it changes in place, and `rounds` is its usual count of loop
        iterations.
        """
        self._written, self._entered = written, []
        self.rounds, self._most_rounds = 0, most_rounds(rounds)
        self.runs.clear()
        self.copies.clear()

    def loop(self) -> None:
        """Count one iteration of a `while` loop. Raise `EndlessLoop` at far more than the original needed."""
        super().loop()
        if self.rounds > self._most_rounds:
            raise EndlessLoop("a loop no longer ends")

    def handle(self, index: int, values: list[Any], keys: list[str]) -> Any:
        """Run an operation in its planned precision. Raise `EndlessLoop` if it runs far too often."""
        self.runs[index] += 1
        if self.runs[index] > most_rounds(self._seen[index].runs):
            raise EndlessLoop("a loop no longer ends")
        if (kind := self.operations[index].kind) == "return":
            result = self._restore_types(index, values[0]) if self.restores_types else values[0]
        elif kind == "entry":
            result = self._enter(index, values[0])
        else:
            self.last = index
            result = self._run_in_precision(index, values, keys)
        self.watch(index, values, result)
        return result

    def _enter(self, index: int, value: Any) -> Any:
        """Cast one of the function's input arrays to its planned precision, as the function starts."""
        path, spec = self.operations[index].verb, spec_of(value)
        if index not in self.precisions or spec is None:
            return value
        copy = self._cast(index, 0, value, spec, self.precisions[index])
        if copy is not value and path in self._written:
            self._entered.append(copy)
            if path.isidentifier():
                self.copies.setdefault(path, copy)
        return copy

    def _run_in_precision(self, index: int, values: list[Any], keys: list[str]) -> Any:
        """Run an operation in its planned precision, or in a wider one if it refuses that dtype."""
        if index not in self.precisions:
            return self._run_timed(index, values, keys)
        planned = supported(index, self.precisions[index], self._own[index], self._unsupported)
        precision = arithmetic_of(planned)
        try:
            given, given_keys = self._cast_operands(index, list(values), keys, precision)
            result = self._run_timed(index, given, given_keys, planned)
        except Exception as error:
            if planned == self._own[index] or not _refuses_the_type(error):
                raise
            self._unsupported.add((index, planned))
            self.casts = {site: each for site, each in self.casts.items() if site[0] != index}
            return self._run_in_precision(index, values, keys)
        spec = spec_of(result)
        if spec and spec.precision and precision != self._own[index]:
            start = time.perf_counter()
            result = self._cast(index, RESULT, result, spec, precision)
            self.seconds[index] += time.perf_counter() - start
        return result

    def _run_timed(self, index: int, values: list[Any], keys: list[str], planned: str | None = None) -> Any:
        """Run an operation on operands that are already cast, and record its time and real precision.

        `planned` is its assigned precision, if any. FP32 and TF32 may select another implementation.
        """
        self.synchronize()
        start = time.perf_counter()
        if planned in (SPLIT, REFINED) and (helper := self._seen[index].helper):
            spec = next(iter(self._seen[index].results))
            self.casts[index, HELPER] = SourceCast(spec, helper=helper.source)
            fallback = [callee_of(self.operations[index], values)] if planned == REFINED else []
            result = helper.function(*fallback, *values[-2:])
        elif planned in ("fp32", "tf32", DROP_IN) and planned != self._own[index]:
            result = self._run_lowered(index, values, keys, planned)
        else:
            result = execute(self.operations[index], values, keys)
        if (adapter := adapter_for(result)).waits_by_result and not adapter.is_capturing(result):
            adapter.wait_for(result)
        self.synchronize()
        self.seconds[index] += time.perf_counter() - start
        if not (run := self.runs[index]) & (run - 1):  # A loop's runs are mostly alike.
            self._note_precision(index, values, result, planned)
        return result

    def _run_lowered(self, index: int, values: list[Any], keys: list[str], planned: str) -> Any:
        """Run an operation on FP32 operands, switching TF32 or calling SciPy's version where that applies.

        `planned` is "fp32", "tf32" or `DROP_IN`. A switch or a replacement is recorded for the rewritten
        source.
        """
        operation, spec = self.operations[index], next(iter(self._seen[index].results))
        if operation.verb in PRODUCTS and planned in self._imitated:
            values = [rounded(x, s.at(planned)) if (s := spec_of(x)) and s.precision else x for x in values]
        elif operation.verb in PRODUCTS and planned in self.product_modes:
            text = f"def in_{planned}(product):\n{textwrap.indent(self.product_modes[planned], '    ')}\n"
            self.casts[index, CALL] = SourceCast(spec.at(planned), helper=text)
            scope: dict[str, Any] = {name: sys.modules[name] for name in spec.adapter.helper_modules}
            exec(text, scope)
            return scope[f"in_{planned}"](lambda: execute(operation, values, keys))
        positional = len(values) - len(keys)
        drop_in = drop_in_for(callee_of(operation, values), positional - 1, keys)
        if drop_in and self.uses_scipy and len(values) == len(operation.operands):
            self.casts[index, CALL] = SourceCast(spec, drop_in=drop_in)
            named = dict(zip(keys, values[positional:], strict=True))
            return drop_in.function(*values[1:positional], **named, **drop_in.added)
        return execute(operation, values, keys)

    def _note_precision(self, index: int, values: list[Any], result: Any, planned: str | None) -> None:
        """Record in `ran` the precision that an operation computed in: the widest of its arrays and result.

        FP32 is recorded as TF32 if `planned`, the precision assigned to the operation, is "tf32".
        """
        operands = (
            [] if self._seen[index].takes_type else [x for x in map(spec_of, values) if x and not x.scalar]
        )
        specs = [*operands, *map(spec_of, result if isinstance(result, tuple) else [result])]
        found = [spec.precision for spec in specs if spec and spec.precision]
        if (index, CALL) not in self.casts and computes_in_fp64(callee_of(self.operations[index], values)):
            found.append("fp64")
        if found:
            precision = widest([*found, *([self.ran[index]] if index in self.ran else [])])
            self.ran[index] = "tf32" if planned == "tf32" and precision == "fp32" else precision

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
        """Return whether a call's `dtype` argument is as in the original run. `x.dtype` changes with `x`."""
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
        """Return a call's arguments and keyword names, with its `dtype` argument set to the precision.

        A call that has no such argument gets one only with `may_differ`: if its default could be another
        type.
        """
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
        """Cast operand number `place` of an operation, or its result, and record that for the source.

        For an emulated precision the values are only rounded, and keep their dtype.
        """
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
            if not ((spec := spec_of(array)) and spec.precision) or any(array is x for x in self._entered):
                return array
            return (
                cast(array, spec.at(own)) if own in self._imitated else self._cast(index, 0, array, spec, own)
            )

        if spec := spec_of(value):
            keywords = getattr(self.operations[index].node, "keywords", ())
            if spec.precision and any(each.arg == "out" for each in keywords):
                # It has the type of the caller's array, if one is given, and that must not be copied.
                self.casts.setdefault((index, 0), SourceCast(spec.at(own))).sometimes_idle = True
            return restored(value)
        if self._entered or not (items := castable_parts(value)):
            return value
        restored_items = map_arrays(items, restored)
        if all(new is old for new, old in zip(restored_items, leaves(items), strict=True)):
            return value
        self.casts[index, 0].container, self.casts[index, 0].root = type(value), None
        if isinstance(value, dict):
            return dict(zip(value, restored_items, strict=True))
        return restored_items if isinstance(value, list) else tuple(restored_items)

    def source_casts(self) -> dict[tuple[int, int], SourceCast]:
        """Return the casts to write into the source, by (operation index, operand position)."""
        for site in self._idle & self.casts.keys():
            self.casts[site].sometimes_idle = True
        return self.casts


def arithmetic_of(planned: str) -> str:
    """Return the precision to cast operands to, for an operation's planned precision or implementation.

    For example, "tf32" and `DROP_IN` (SciPy's FP32 version of a NumPy call) both give "fp32".
    """
    return stored_as(IMPLEMENTATIONS.get(planned, planned))


def supported(index: int, precision: str, own: str, unsupported: set[tuple[int, str]]) -> str:
    """Return the precision to run operation `index` in, falling back if it is listed as `unsupported`.

    The fallback from 16 bits or TF32 is FP32. The last resort is `own`, the operation's original precision.
    """
    choices = (precision, "fp32") if precision in (*HALVES, "tf32") and own not in HALVES else (precision,)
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
