"""Puts a tuned function through the checked wrapper. Unlike an operation, it may change its arguments."""

import math
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from enum import Enum
from itertools import filterfalse
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from precadvisor.arrays.adapter import ArrayAdapter, adapter_named
from precadvisor.arrays.values import adapter_for, is_array, leaves, spec_of
from precadvisor.core.units import describe_exception
from precadvisor.runners.checked import (
    Arrays,
    Checked,
    History,
    Magnitudes,
    magnitudes,
    magnitudes_of,
    non_finite_part,
)
from precadvisor.tuning.functions.compiled import BEFORE_WRITING, BRANCH, CompiledSource
from precadvisor.tuning.functions.operations import LOOP
from precadvisor.tuning.functions.program import Program, Roots
from precadvisor.tuning.functions.state import (
    NUMBERS,
    RESULT,
    Snapshot,
    State,
    is_record,
    numbers_in,
    type_of,
    walk,
)
from precadvisor.tuning.functions.tracer import most_rounds
from precadvisor.tuning.report import Verified
from precadvisor.tuning.samples import SampleCall

_INDEX = re.compile(r"\[\d+\]")
_EXACT_VALUES = 8  # A number or a size that has had more values than this counts only by its magnitude.
# Calls outside what has passed may all be compared at first, and then one in so many. The rest run the
# accurate version alone, so that a caller whose calls all differ loses next to nothing.
_FREE_COMPARISONS, _CALLS_PER_COMPARISON = 24, 64
_SCANNED_VALUES = 32  # Each is a cache miss, on every call.
_AMPLE_ROOM, _WIDE_MARGIN = 16, 1.0  # An error this far under the tolerance holds for a factor of two.
_SIMPLE = frozenset(
    (int, float, bool, str, type(None), np.float64, np.int64, ModuleType, FunctionType, np.ufunc)
)
_MOST_KINDS = 1024


def gate_types(state: State) -> frozenset[tuple[str, ...]]:
    """Return (expression, class, dtypes...) for each array and user-defined object among a call's inputs.

    List indices are dropped from the expressions. The tuned code only runs on types that the samples had.
    """
    return frozenset(
        (_INDEX.sub("[]", path) if "[" in path else path, *type_of(value))
        for path, value in state.items()
        if not isinstance(value, NUMBERS) and (is_array(value) or is_record(value))
    )


def _dense_arrays(state: State) -> Arrays:
    """Return the floating-point arrays in `state` as (library adapter, array) pairs.

    A sparse array or a table gives the dense arrays that store its values.
    """
    found = [leaf for value in state.values() if is_array(value) for leaf in leaves(value)]
    floats = [x for x in found if (spec := spec_of(x)) and spec.precision and not spec.scalar]
    stored = [adapter_for(x).stored_values(x) for x in floats]
    return [(adapter_for(x), x) for x in stored]


def _some_values(x: Any) -> list[Any]:
    """Return a few evenly spaced values of a NumPy array."""
    values: list[Any] = x.flat[:: x.size // _SCANNED_VALUES | 1].tolist()
    return values


def _magnitudes(arrays: Arrays) -> list[float]:
    """Return log2(max) and log2(max / (max - min)) of each array's sampled magnitudes, in one flat list.

    NumPy arrays are scanned in plain Python, which is quicker than NumPy's code with a cold CPU cache.
    """
    found: list[float] = []
    for adapter, x in arrays:
        if type(x) is not np.ndarray:
            found += magnitudes([(adapter, x)])
        elif sizes := sorted(filterfalse(math.isnan, map(abs, _some_values(x)))):
            found += magnitudes_of(sizes[0], sizes[-1])
        else:
            found += magnitudes_of(0, 0)
    return found


class _Unverified(BaseException):
    """Stops the fast version at something that has not been checked. `except Exception` lets it pass."""


class _LongLoop(BaseException):
    """Stops the fast version in a loop that may wait for an accuracy that it never reaches."""


class _Call:
    """One call of the wrapper. Its state is looked at only if that is needed."""

    def __init__(self, arguments: SampleCall, values: Mapping[str, Any], roots: Roots) -> None:
        self.arguments, self.values, self._roots = arguments, values, roots
        self._state: State | None = None
        self.is_plain = False  # Whether it has only plain values, and NumPy arrays that own their memory.

    @property
    def state(self) -> State:
        """Every value reachable from the call's arguments and globals, keyed as in "self.u".

        It is computed on first use, and then cached.
        """
        if self._state is None:
            self._state = self.now()
        return self._state

    def now(self) -> State:
        """Return every value now reachable from the call's arguments and globals, keyed as in "self.u"."""
        return walk(self._roots(self.arguments, self.values))


class _Kind(NamedTuple):
    """What is known of calls with the same types, shapes and scalars."""

    history: History | None  # None if they need the original.
    rough: Sequence[float] = ()  # log2 of the numbers that keep changing.


class _Run:
    """One run of the fast version, which its hooks follow and may stop."""

    def __init__(self, events: set[Hashable], *, may_add: bool) -> None:
        self.events, self.may_add = events, may_add
        self.rounds, self.had_errors = 0, False
        self.is_finite: bool | None = None

    def note(self, event: Hashable) -> None:
        """Record an event of the tuned function's run: a branch's number or a kind of floating-point error.

        A new event raises `_Unverified`, unless `may_add` is set, as when the run is compared with the
        original.
        """
        if event not in self.events:
            if not self.may_add:
                raise _Unverified
            self.events.add(event)

    def note_error(self, kind: str, flags: int) -> None:
        """Record a floating-point error such as "overflow". It is the callback for `np.errstate`."""
        self.had_errors = self.had_errors or kind != "underflow"
        self.note(kind)

    def check_finite(self, results: Any) -> None:
        """Set `is_finite` to whether the results are free of inf and NaN. If not, pass that event to `note`.

        Unless NumPy reported a floating-point error, only a few values of each NumPy array are checked.
        """
        if type(results) is np.ndarray and results.dtype.kind == "f" and not self.had_errors:
            self.is_finite = math.isfinite(sum(_some_values(results)))
        else:
            state = walk({RESULT: results})
            arrays = [(adapter, self._to_scan(x)) for adapter, x in _dense_arrays(state)]
            scalars = (value for value in state.values() if isinstance(value, float | np.floating))
            self.is_finite = non_finite_part(arrays) == 0 and all(map(math.isfinite, scalars))
        if not self.is_finite:
            self.note("not finite")

    def _to_scan(self, x: Any) -> Any:
        """Return the values to check for inf and NaN: all of `x`, or an evenly spaced few.

        A few are enough for a NumPy array, if NumPy reported no floating-point error.
        """
        if isinstance(x, np.ndarray) and not self.had_errors:
            return x.flat[:: x.size // _SCANNED_VALUES | 1]
        return x


class CheckedFunction(Checked):
    """The checked wrapper for the user's own function.

    Scalars, globals and attributes tell calls apart, as do the branches that are taken. The arrays that
    a call changes are results too, and are put back before the other version runs.
    """

    def __init__(
        self,
        program: Program,
        verified: Verified,
        source: str,
        tolerance: float,
        *,
        error: Callable[[Any, Any], float] | None,
        wide_source: str | None = None,
    ) -> None:
        """Compile a tuned function's `source`, to be compared now and then with an accurate version.

        That is `wide_source` if given, and else the original in `program`. `verified` has the input types
        that were tuned on. `error` measures outputs against the accurate ones. If None, nothing is compared.
        """
        self._program, self._verified, self._roots = program, verified, Roots(program)
        hooks = {BRANCH: self._take_branch, LOOP: self._count_round, BEFORE_WRITING: self._before_writing}
        self._source = CompiledSource(source, program, hooks)
        self._wide = CompiledSource(wide_source, program) if wide_source else None
        self._compares, self._written = error is not None, set(verified.written)
        self._seen: dict[Hashable, dict[int, set[object]]] = {}
        self._kinds: dict[Hashable, _Kind] = {}
        self._numpy = adapter_named(ArrayAdapter.module)
        self._bound, self._program_owner, self._thread = program.bound, program.owner, threading.local()
        self._calls = self._comparisons = 0
        self._most_rounds = most_rounds(verified.rounds) if error else math.inf
        name = f"the tuned {program.name}"
        super().__init__(self._fast, self._accurate, tolerance, name=name, error=error or math.hypot)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            call = _Call(SampleCall(args, kwargs), self._program.current_values(), self._roots)
        except KeyError:  # A global has been deleted.
            return self._program.whole(*args, **kwargs)
        (history, rough), arrays = self._kind_of(call)
        if history is None or not self._is_unchanged_and_apart(call):
            return self._program.whole(*args, **kwargs)
        self._calls += 1
        point, due = [*_magnitudes(arrays), *rough], history.is_due()
        if history.missed and history.has_missed(point):
            return self._accurate(call)
        if not self._compares:
            self._back_up(call)
            return self._fast(call, _Run(history.events, may_add=True))
        if due or not history.has_passed(point):
            return self._compare_call(call, history, point)
        before = self._back_up(call)
        try:
            return self._fast(call, _Run(history.events, may_add=False))
        except (Exception, _Unverified, _LongLoop):
            if before:
                before.restore()
        return self._compare_call(call, history, point)

    def _back_up(self, call: _Call) -> Snapshot | None:
        """Return a snapshot of the inputs that the call may modify, to restore if the call is aborted.

        Return None if the call modifies nothing, or only writes back as its last act.
        """
        if not self._verified.has_effects or (call.is_plain and self._written <= self._source.copied):
            return None
        return Snapshot(call.state, self._written - self._source.copied)

    def _kind_of(self, call: _Call) -> tuple[_Kind, Arrays]:
        """Return the history of accuracy checks for calls with these types, shapes and scalar values.

        The call's floating-point arrays are returned too. The lookup is cached for calls that have only NumPy
        arrays and plain values.
        """
        key: list[Any] = [*call.arguments.kwargs]
        arrays: list[tuple[ArrayAdapter, Any]] = []
        for x in (*self._program_owner, *call.arguments.values, *call.values.values()):
            if type(x) is np.ndarray and x.dtype.kind in "fc":
                key.append((x.dtype, x.shape))
                arrays.append((self._numpy, x))
            elif type(x) in _SIMPLE:
                key.append((type(x), x))
            else:
                return self._look_at(call.state)
        if (kind := self._kinds.get(tuple(key))) is None:
            if len(self._kinds) > _MOST_KINDS:
                self._kinds.clear()
            kind = self._kinds[tuple(key)] = self._look_at(call.state)[0]
        call.is_plain = len({id(x) for _, x in arrays if x.base is None}) == len(arrays)
        return kind, arrays

    def _is_unchanged_and_apart(self, call: _Call) -> bool:
        """Return whether the user's helper functions are unchanged, and no written array has an alias.

        The tuned code writes to a copy in another dtype, which an array sharing its memory would not see.
        """
        for path in () if call.is_plain else self._written:
            if spec_of(x := call.state.get(path)):
                others = (y for other, y in call.state.items() if other != path)
                if any(adapter_for(x).overlaps(x, y) for y in others):
                    return False
        return all(read() is helper for read, helper in self._program.helpers)

    def _look_at(self, state: State) -> tuple[_Kind, Arrays]:
        """Return the history of accuracy checks for calls with inputs like `state`, and their float arrays.

        The history is None if the original function must run, as for types that no sample had.
        """
        if not self._verified.always <= gate_types(state) <= self._verified.types:
            return _Kind(None), ()
        if any(is_array(x) and adapter_for(x).is_capturing(x) for x in state.values()):
            return _Kind(None), ()
        if any(isinstance(x, Iterator) for x in state.values()):  # It could not be read twice.
            return _Kind(None), ()
        arrays = _dense_arrays(state)
        kinds: list[Hashable] = [(x.dtype, len(x.shape), adapter.place(x)) for adapter, x in arrays]
        numbers: list[Any] = [size for _, x in arrays for size in x.shape]
        for path, value in state.items():
            if "[" in path and path.rpartition("[")[0] in self._written:  # Such as a log that grows.
                continue
            if isinstance(value, NUMBERS):
                kinds.append((path, type(value).__name__))
                numbers += [value.real, value.imag] if isinstance(value, complex) else [value]
            elif isinstance(value, str | Enum | None) or (callable(value) and hasattr(value, "__name__")):
                kinds.append((path, getattr(value, "__code__", None) or value))
            elif isinstance(value, tuple | list) and path not in self._written:
                ends = [x for x in (*value[:1], *value[-1:]) if isinstance(x, int | float)]
                kinds.append((path, len(ends)))
                numbers += [len(value), *ends]
            elif (spec := spec_of(value)) and not spec.precision:
                stored = adapter_for(value).stored_values(value)
                kinds.append((path, len(stored.shape), 0 in stored.shape))
                numbers += [] if 0 in stored.shape else [adapter_for(stored).sampled_range(stored)[1] + 1.0]
        kinds += [0 in x.shape for _, x in arrays]
        exact, rough = self._split(tuple(kinds), numbers)
        return _Kind(self._history_for((*kinds, *exact)), rough), arrays

    def _split(self, kinds: Hashable, numbers: Sequence[Any]) -> tuple[list[Hashable], list[float]]:
        """Split a call's scalars and array sizes into those to match exactly and those to match by magnitude.

        One that has had over 8 values in calls with the same types, `kinds`, goes in the second list as its
        log2, and leaves only its sign in the first.
        """
        if len(self._seen) > _MOST_KINDS:
            self._seen.clear()
        seen = self._seen.setdefault(kinds, defaultdict(set))
        exact: list[Hashable] = []
        rough = []
        for place, number in enumerate(numbers):
            if not 0 < abs(number) < math.inf:
                exact.append(str(number))
            elif len(seen[place]) > _EXACT_VALUES:
                exact.append("+" if number > 0 else "-")
                rough.append(math.log2(abs(number)))
            else:
                seen[place].add(number)
                exact.append(number)
        return exact, rough

    def _pass_margin(self, error: float) -> float:
        """Return how far, in log2, input magnitudes may differ from a passed check's without a new check.

        The margin is wider if that check's `error` was far below the tolerance.
        """
        return _WIDE_MARGIN if error * _AMPLE_ROOM <= self._tolerance else super()._pass_margin(error)

    def _take_branch(self, number: int) -> None:
        """Record that the tuned function took the `if` or other branch with this number, if it is running."""
        if run := getattr(self._thread, "run", None):
            run.note(number)

    def _count_round(self) -> None:
        """Count a `while` iteration of the tuned function. Raise `_LongLoop` if there are far too many."""
        if run := getattr(self._thread, "run", None):
            run.rounds += 1
            if run.rounds > self._most_rounds:
                raise _LongLoop

    def _before_writing(self, result: Any, *copies: Any) -> None:
        """Check for inf and NaN just before the tuned function writes its cast `copies` back to the caller's.

        From here on, an unseen branch or floating-point error no longer aborts the run.
        """
        run = self._thread.run
        run.check_finite(copies[0] if result is None and len(copies) == 1 else (result, copies))
        run.may_add = True

    def _fast(self, call: _Call, run: _Run) -> Any:
        """Return the tuned function's result, recording in `run` the branches taken and any inf or NaN."""
        outer, self._thread.run = getattr(self._thread, "run", None), run
        try:
            with np.errstate(call=run.note_error, all="call"):
                function = self._source.given(call.values)
                result = function(*self._bound, *call.arguments.args, **call.arguments.kwargs)
        finally:
            self._thread.run = outer
        if run.is_finite is None:
            written = [call.state.get(path) for path in self._written]
            run.check_finite((result, written) if written else result)
        return result

    def _accurate(self, call: _Call) -> Any:
        """Call the user's original function, or its higher-precision rewrite if there is one."""
        if self._wide is None:
            return call.arguments.pass_to(self._program.whole)
        function = self._wide.given(call.values)
        return function(*self._bound, *call.arguments.args, **call.arguments.kwargs)

    def _compare_call(self, call: _Call, history: History, point: Magnitudes) -> Any:
        """Run the tuned and the accurate function on the same inputs, and record the comparison in `history`.

        Keep the tuned one's result and side effects only if they are within tolerance. `point` has the
        inputs' magnitudes. If comparisons have been too frequent, only the accurate function runs.
        """
        if self._comparisons > _FREE_COMPARISONS + self._calls / _CALLS_PER_COMPARISON:
            return self._accurate(call)
        self._comparisons += 1
        start, before, events = time.perf_counter(), Snapshot(call.state), set(history.events)
        try:
            fast_start = time.perf_counter()
            result = self._fast(call, _Run(events, may_add=True))
            fast_seconds = time.perf_counter() - fast_start
        except _LongLoop:
            fast_seconds = time.perf_counter() - fast_start
            before.restore(before.changes(call.state))
            return self._after_long_loop(call, history, point, fast_seconds)
        except Exception as failure:
            before.restore(before.changes(call.state))
            reference = self._accurate(call)  # Where the call itself is wrong, this raises too.
            self._record_miss(history, point, f"failed ({describe_exception(failure)})")
            return reference
        changed = before.changes(now := call.now())
        after = Snapshot(now, changed)
        ours = self._outputs(result, now, changed)
        before.restore(changed)
        reference = self._accurate(call)
        also_changed = before.changes(now := call.now())
        theirs = self._outputs(reference, now, [path for path in changed if path in now])
        # An array that only the accurate version changed is compared with what it was before.
        extra = [path for path in also_changed if path not in changed and path in before.state]
        ours[1].extend(numbers_in(map(before.saved, extra)))
        theirs[1].extend(numbers_in(now[path] for path in extra))
        if ours[0] != theirs[0]:
            self._record_miss(history, point, "gave results of other types")
            return reference
        if not self._judge(history, point, self._error(ours[1], theirs[1])):
            return reference
        history.events |= events
        history.space_out(time.perf_counter() - start - fast_seconds, fast_seconds)
        if changed or also_changed:
            self._written |= {*changed, *also_changed}
            self._verified = self._verified._replace(has_effects=True)
        after.restore()
        return result

    def _after_long_loop(self, call: _Call, history: History, point: Magnitudes, fast_seconds: float) -> Any:
        """Return the accurate function's result, after the tuned one was aborted for looping too long.

        If it takes longer than the aborted run's `fast_seconds`, raise the iteration limit. Otherwise record
        in `history` that the tuned one fails at the input magnitudes `point`.
        """
        start = time.perf_counter()
        reference = self._accurate(call)
        if (seconds := time.perf_counter() - start) > fast_seconds:
            self._most_rounds *= 2 * seconds / fast_seconds
        else:
            self._record_miss(history, point, "had a loop that did not end")
        return reference

    @staticmethod
    def _outputs(result: Any, now: State, changed: Sequence[str]) -> tuple[list[object], list[Any]]:
        """Return the types and the numbers of what a call returned and what it changed."""
        values = [*walk({RESULT: result}).values(), *(now[path] for path in changed)]
        return [type_of(value) for value in values if is_array(value)], numbers_in(values, copy=bool(changed))
