"""Puts a tuned function through the checked wrapper. Unlike an operation, it may change its arguments."""

import ast
import linecache
import math
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from precadvisor.arrays.values import adapter_for, is_array, leaves, spec_of
from precadvisor.core.digest import digest
from precadvisor.core.units import describe_exception
from precadvisor.runners.checked import Arrays, Checked, History, Magnitudes, magnitudes, non_finite_part
from precadvisor.tuning.functions.operations import LOOP, compile_source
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

_BRANCH = "_precadvisor_branch"
_INDEX = re.compile(r"\[\d+\]")
_EXACT_VALUES = 8  # A number or a size that has had more values than this counts only by its magnitude.
# Calls outside what has passed may all be compared at first, and then one in so many. The rest run the
# accurate version alone, so that a caller whose calls all differ loses next to nothing.
_FREE_COMPARISONS, _CALLS_PER_COMPARISON = 24, 64
_SCANNED_VALUES = 4096
_MOST_KINDS = 1024


def gate_types(state: State) -> frozenset[tuple[str, ...]]:
    """Return the path and the type of each array and each object of the user's in a state."""
    return frozenset(
        (_INDEX.sub("[]", path) if "[" in path else path, *type_of(value))
        for path, value in state.items()
        if not isinstance(value, NUMBERS) and (is_array(value) or is_record(value))
    )


def _dense_arrays(state: State) -> Arrays:
    """Return the dense arrays that hold a state's floating-point values, each with its adapter."""
    found = [leaf for value in state.values() if is_array(value) for leaf in leaves(value)]
    floats = [x for x in found if (spec := spec_of(x)) and spec.precision and not spec.scalar]
    stored = [adapter_for(x).stored_values(x) for x in floats]
    return [(adapter_for(x), x) for x in stored]


class _NewBranch(BaseException):
    """Stops the fast version at a branch that has not been checked. `except Exception` lets it pass."""


class _LongLoop(BaseException):
    """Stops the fast version in a loop that may wait for an accuracy that it never reaches."""


class _BranchMarker(ast.NodeTransformer):
    """Adds a call at the start of each branch and each `while` loop's body, which tells the wrapper."""

    def __init__(self) -> None:
        self._count = 0

    def _mark(self, place: ast.AST) -> ast.Call:
        self._count += 1
        call = ast.Call(ast.Name(_BRANCH, ast.Load()), [ast.Constant(self._count)], [])
        return ast.copy_location(call, place)

    def generic_visit(self, node: Any) -> ast.AST:
        super().generic_visit(node)
        if isinstance(node, ast.IfExp):
            node.body, node.orelse = (
                ast.BoolOp(ast.Or(), [self._mark(arm), arm]) for arm in (node.body, node.orelse)
            )
        elif isinstance(node, ast.While):
            node.body.insert(0, ast.Expr(ast.Call(ast.Name(LOOP, ast.Load()), [], [])))
        elif isinstance(node, ast.If | ast.ExceptHandler | ast.match_case):
            for block in (node.body, node.orelse) if isinstance(node, ast.If) else (node.body,):
                block.insert(0, ast.Expr(self._mark(node)))
        return node  # type: ignore[no-any-return]


class CompiledSource:
    """Rewritten source as a callable that sees the globals' current values."""

    def __init__(self, text: str, name: str, hooks: Mapping[str, Any] | None = None) -> None:
        """`hooks` has the functions that are told of each branch and each round of a loop."""
        file, tree = f"<tuned {name} {digest(text)[:8]}>", ast.parse(text)
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # For tracebacks.
        if hooks:
            tree = ast.fix_missing_locations(_BranchMarker().visit(tree))
        self._name, self._code = name, compile_source(tree, file)
        # The statements that cast global arrays, each with the name that it reads.
        self._casts = [
            (ast.unparse(each.value).partition(".")[0], compile_source(ast.Module([each], []), file))
            for each in tree.body
            if isinstance(each, ast.Assign)
        ]
        self._scope: dict[str, Any] = dict(hooks or {})
        self._values: Mapping[str, Any] | None = None

    def given(self, values: Mapping[str, Any]) -> Any:
        """Return the function for these globals. Arrays are cast anew, as they may have been written to."""
        known = self._values
        if known is None or any(known[name] is not value for name, value in values.items()):
            self._scope.update(values)
            exec(self._code, self._scope)
            self._values = values
        else:
            for name, code in self._casts:
                if not adapter_for(values[name]).is_read_only(values[name]):
                    exec(code, self._scope)
        return self._scope[self._name]


class _Call(NamedTuple):
    """One call of the wrapper."""

    arguments: SampleCall
    values: Mapping[str, Any]  # The globals.
    roots: Mapping[str, Any]
    state: State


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
        """`wide_source` is the accurate version, if the original is not.

        Without `error`, nothing is compared. A trial times the wrapper in that way.
        """
        self._program, self._verified, self._roots = program, verified, Roots(program)
        self._source = CompiledSource(
            source, program.name, {_BRANCH: self._take_branch, LOOP: self._count_round}
        )
        self._wide = CompiledSource(wide_source, program.name) if wide_source else None
        self._compares, self._written = error is not None, set(verified.written)
        self._seen: dict[Hashable, dict[int, set[object]]] = {}
        self._foreign: set[Hashable] = set()  # Types of arguments that are known to need the original.
        self._bound, self._thread = program.bound, threading.local()
        self._calls = self._comparisons = 0
        self._most_rounds = most_rounds(verified.rounds) if error else math.inf
        name = f"the tuned {program.name}"
        super().__init__(self._fast, self._accurate, tolerance, name=name, error=error or math.hypot)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kinds = tuple([(type(x), getattr(type(x), "dtype", None) and x.dtype) for x in args])
        if kinds in self._foreign:
            return self._program.whole(*args, **kwargs)
        try:
            values = self._program.current_values()
        except KeyError:  # A global has been deleted.
            return self._program.whole(*args, **kwargs)
        roots = self._roots(arguments := SampleCall(args, kwargs), values)
        call = _Call(arguments, values, roots, walk(roots))
        if not self._was_tuned_for(call.state):
            arrays = {name: x for name, x in self._roots(SampleCall(args, {}), {}).items() if spec_of(x)}
            if (
                all(hasattr(type(x), "dtype") for x in arrays.values())
                and gate_types(arrays) - self._verified.types
            ):
                self._foreign.add(kinds)
            return self._program.whole(*args, **kwargs)
        self._calls += 1
        history, point = self._history_and_point(call.state)
        due = history.is_due()
        if history.has_missed(point):
            return self._accurate(call)
        if self._compares and (due or not history.has_passed(point)):
            return self._compare_call(call, history, point)
        before = Snapshot(call.state, self._written) if self._verified.has_effects else None
        try:
            result = self._fast(call, history.events, may_add=not self._compares)
            if self._is_finite(call, result) or history.gives_infinity or not self._compares:
                return result
        except (Exception, _NewBranch, _LongLoop):
            if not self._compares:
                raise
        if before:
            before.restore()
        return self._compare_call(call, history, point)

    def _was_tuned_for(self, state: State) -> bool:
        """Return whether the rewritten source suits a call at all. If not, the original runs."""
        types = gate_types(state)
        if not self._verified.always <= types <= self._verified.types:
            return False
        arrays = [(path, x) for path, x in state.items() if is_array(x) and not isinstance(x, NUMBERS)]
        if any(adapter_for(x).is_capturing(x) for _, x in arrays):
            return False
        for path, x in arrays:
            if path in self._written:  # A copy in another type would hide its writes from an alias.
                adapter = adapter_for(x)
                if any(other != path and adapter.overlaps(x, y) for other, y in arrays):
                    return False
        return all(read() is helper for read, helper in self._program.helpers)

    def _history_and_point(self, state: State) -> tuple[History, Magnitudes]:
        """Return the history of calls like this one, and where the call lies among them."""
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
                kinds.append((path, len(value)))
            elif (spec := spec_of(value)) and not spec.precision:
                stored = adapter_for(value).stored_values(value)
                kinds.append((path, len(stored.shape), 0 in stored.shape))
                numbers += [] if 0 in stored.shape else [adapter_for(stored).sampled_range(stored)[1] + 1.0]
        kinds += [0 in x.shape for _, x in arrays]
        exact, rough = self._split(tuple(kinds), numbers)
        return self._history_for((*kinds, *exact)), [*magnitudes(arrays), *rough]

    def _split(self, kinds: Hashable, numbers: Sequence[Any]) -> tuple[list[Hashable], list[float]]:
        """Return what must match exactly in a call's numbers, and log2 of those that keep changing."""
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

    def _take_branch(self, number: int) -> None:
        """Note a branch of the fast version, and stop it there if this call is not being compared."""
        events = getattr(self._thread, "events", None)
        if events is not None and number not in events:
            if not self._thread.may_add:
                raise _NewBranch
            events.add(number)

    def _count_round(self) -> None:
        """Count a round of a loop in the fast version, and stop it if there are far too many."""
        self._thread.rounds = getattr(self._thread, "rounds", 0) + 1
        if self._thread.rounds > self._most_rounds:
            raise _LongLoop

    def _fast(self, call: _Call, events: set[Hashable], *, may_add: bool) -> Any:
        """Run the fast version. A branch or a floating-point error that is not in `events` stops it."""
        self._thread.events, self._thread.may_add, self._thread.rounds = events, may_add, 0
        errors: set[str] = set()
        modes: Any = {kind: "call" for kind, mode in np.geterr().items() if mode != "raise"}
        with np.errstate(call=lambda kind, _: errors.add(kind), **modes):
            function = self._source.given(call.values)
            result = function(*self._bound, *call.arguments.args, **call.arguments.kwargs)
        if not (may_add or errors <= events):
            raise _NewBranch
        events |= errors
        self._thread.had_errors = bool(errors - {"underflow"})
        return result

    def _accurate(self, call: _Call) -> Any:
        """Run the accurate version."""
        if self._wide is None:
            return call.arguments.pass_to(self._program.whole)
        function = self._wide.given(call.values)
        return function(*self._bound, *call.arguments.args, **call.arguments.kwargs)

    def _is_finite(self, call: _Call, result: Any) -> bool:
        """Return whether a call's results are finite. Where NumPy saw no error, some values stand for all."""
        state = walk({RESULT: result})
        if self._written:
            state |= {path: value for path, value in walk(call.roots).items() if path in self._written}
        arrays = [x for _, x in _dense_arrays(state)]
        for place, x in enumerate(arrays):
            if isinstance(x, np.ndarray) and not self._thread.had_errors and x.size > _SCANNED_VALUES:
                arrays[place] = adapter_for(x).sampled_magnitudes(x, x.size // _SCANNED_VALUES * 8 | 1)
        scalars = (value for value in state.values() if isinstance(value, float | np.floating))
        return non_finite_part([(adapter_for(x), x) for x in arrays]) == 0 and all(
            map(math.isfinite, scalars)
        )

    def _compare_call(self, call: _Call, history: History, point: Magnitudes) -> Any:
        """Run both versions from the same state. Keep what the fast one did only if it is accurate."""
        if self._comparisons > _FREE_COMPARISONS + self._calls / _CALLS_PER_COMPARISON:
            return self._accurate(call)
        self._comparisons += 1
        start, before, events = time.perf_counter(), Snapshot(call.state), set(history.events)
        try:
            fast_start = time.perf_counter()
            result = self._fast(call, events, may_add=True)
            is_finite = self._is_finite(call, result)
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
        changed = before.changes(now := walk(call.roots))
        after = Snapshot(now, changed)
        ours = self._outputs(result, now, changed)
        before.restore(changed)
        reference = self._accurate(call)
        also_changed = before.changes(now := walk(call.roots))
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
        history.gives_infinity = history.gives_infinity or not is_finite
        history.space_out(time.perf_counter() - start - fast_seconds, fast_seconds)
        if changed or also_changed:
            self._written |= {*changed, *also_changed}
            self._verified = self._verified._replace(has_effects=True)
        after.restore()
        return result

    def _after_long_loop(self, call: _Call, history: History, point: Magnitudes, fast_seconds: float) -> Any:
        """Run the accurate version. If that takes long too, the loop may go on next time."""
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
        return [type_of(value) for value in values if is_array(value)], numbers_in(values)
