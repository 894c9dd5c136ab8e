"""The checked wrapper: runs a fast version of some code, and compares it with an accurate one when needed."""

import math
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from operator import le
from typing import Any

from precadvisor.arrays.adapter import ArrayAdapter, adapter_of
from precadvisor.core.setting import Setting
from precadvisor.core.units import describe_exception
from precadvisor.runners.operation import OperationRunner

_LONGEST_INTERVAL = 1024  # Calls. Without a limit, a long run would be checked ever more rarely.
_MOST_HISTORIES = 1024
# In powers of two: how far a comparison's result holds around the magnitudes that were checked.
_PASS_MARGIN, _MISS_MARGIN, _MERGE_DISTANCE = 1 / 3, 1.0, 1.0
# Reading a few values from a GPU takes up to 0.1 ms, which should be a small part of the call.
_LEAST_SECONDS_TO_READ_VALUES = 1e-3
# Periodic comparisons may take this share of a function's time. One of under a millisecond counts as free.
_CHECKING_SHARE, _FREE_SECONDS = 0.01, 1e-3
_SMALLEST, _LARGEST = 5e-324, 1.7e308

Magnitudes = Sequence[float]
Arrays = Sequence[tuple[ArrayAdapter, Any]]


class Guard(Enum):
    """What the wrapper inspects on every call, to decide whether the call needs a comparison."""

    FULL = "the arguments' magnitudes, and whether the result is finite; on a GPU this waits for the result"
    MAGNITUDES = "the arguments' magnitudes; on a GPU this waits for earlier work"
    UNLESS_BUSY = "the arguments' magnitudes, unless that would mean waiting for earlier work on a GPU"
    NONE = "only types, shapes and scalars"


def _leaves(value: object) -> Iterator[object]:
    """Yield the values inside nested tuples, lists, mappings and dataclasses, in order."""
    if isinstance(value, Mapping):
        value = tuple(value.items())
    elif is_dataclass(value):
        value = [getattr(value, each.name, None) for each in fields(value)]
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _arrays_in(value: object) -> Arrays:
    """Return the arrays inside a nested value, each with its adapter."""
    return [(adapter, leaf) for leaf in _leaves(value) if (adapter := adapter_of(leaf))]


def _floating(arrays: Arrays) -> Arrays:
    """Return the arrays that are floating-point and not empty."""
    return [(adapter, x) for adapter, x in arrays if adapter.is_floating(x) and 0 not in x.shape]


def worst_error(result: object, reference: object) -> float:
    """Return the largest relative L2 error among the floating-point arrays of a result."""
    found, wanted = _floating(_arrays_in(result)), _floating(_arrays_in(reference))
    if [tuple(x.shape) for _, x in found] != [tuple(x.shape) for _, x in wanted]:
        return math.inf
    pairs = zip(found, wanted, strict=True)
    return max((adapter.relative_error(x, truth) for (adapter, x), (_, truth) in pairs), default=0)


def magnitudes(arrays: Arrays) -> Magnitudes:
    """Return log2(max) and log2(max / (max - min)) of each float array's magnitudes, in one flat list.

    Both come from a sample of the array's values.
    """
    return [each for adapter, x in _floating(arrays) for each in magnitudes_of(*adapter.sampled_range(x))]


def magnitudes_of(least: float, largest: float) -> tuple[float, float]:
    """Return log2(largest) and log2(largest / (largest - least)), clamped so that both are finite.

    The arguments are an array's least and largest magnitude.
    """
    largest = min(max(_SMALLEST, largest), _LARGEST)  # NaN counts as zero.
    # Where all values are close to the largest, their differences have few digits left.
    offset = largest / max(largest * 1e-9, _SMALLEST, largest - least)
    return math.log2(largest), math.log2(offset)


def non_finite_part(arrays: Arrays) -> float:
    """Return 0 for arrays that are finite, and otherwise infinity or NaN."""
    peaks = [float(adapter.largest(x)) for adapter, x in _floating(arrays)]
    return sum(peak for peak in peaks if not math.isfinite(peak))


def _stack_level_of_caller() -> int:
    """Return the `stacklevel` at which a warning points to the first line outside this package."""
    names = (frame.f_globals.get("__package__") or "" for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, name in enumerate(names, 1) if name.split(".")[0] != "precadvisor"), 1)


def guard_for(runner: OperationRunner[Any], setting: Setting, arrays: str, call_seconds: float = 0) -> Guard:
    """Choose what to inspect on each call of a reduced-precision operation, to notice inaccurate results.

    `arrays` is the precision of the caller's arrays. `call_seconds`, the time of one call, decides whether
    reading values back from a GPU is affordable.
    """
    if not runner.workload.scale_free:
        return Guard.MAGNITUDES if runner.is_range_safe(setting, arrays) else Guard.FULL
    # Its range is safe and its error does not depend on the scale, so only a new offset can show.
    affordable = not runner.on_accelerator or call_seconds > _LEAST_SECONDS_TO_READ_VALUES
    return Guard.UNLESS_BUSY if affordable else Guard.NONE


def with_cost_of(guard: Guard, call: Callable[[], Any], arguments: object) -> Callable[[], Any]:
    """Wrap `call` so that it also does the per-call inspection that `guard` names, for timing both together.

    That reads the magnitudes of `arguments`, and for `Guard.FULL` checks that the result is finite.
    """

    def guarded() -> Any:
        magnitudes(_arrays_in(arguments))
        result = call()
        if guard is Guard.FULL:
            non_finite_part(_arrays_in(result))
        return result

    return call if guard is Guard.NONE else guarded


@dataclass
class _Region:
    """A box in the space of magnitudes: a lower and an upper limit for each."""

    low: Magnitudes
    high: Magnitudes

    @classmethod
    def around(cls, point: Magnitudes, margin: float) -> "_Region":
        """Return the box that reaches `margin` to each side of the point."""
        return cls([value - margin for value in point], [value + margin for value in point])

    def holds(self, point: Magnitudes) -> bool:
        """Return whether the point is inside the box."""
        return all(map(le, self.low, point)) and all(map(le, point, self.high))

    def overlaps(self, other: "_Region") -> bool:
        """Return whether the two boxes have a point in common."""
        return all(map(le, self.low, other.high)) and all(map(le, other.low, self.high))

    def extend(self, other: "_Region") -> None:
        """Grow the box to cover the other one."""
        self.low, self.high = list(map(min, self.low, other.low)), list(map(max, self.high, other.high))


@dataclass
class History:
    """The results of the comparisons so far, for calls with the same types, shapes and scalars."""

    passed: list[_Region] = field(default_factory=list)
    missed: list[_Region] = field(default_factory=list)
    unreliable: bool = False  # It failed at magnitudes where it had passed, so they predict nothing.
    gives_infinity: bool = False  # The accurate version does too, as for masked logits.
    events: set[Hashable] = field(default_factory=set)  # The branches and floating-point errors that passed.
    calls: int = 0
    next_check: int = 1

    def has_missed(self, point: Magnitudes | None) -> bool:
        """Return whether the fast version failed a comparison at these magnitudes. None means at any."""
        return self.unreliable or any(point is None or region.holds(point) for region in self.missed)

    def has_passed(self, point: Magnitudes | None) -> bool:
        """Return whether the fast version passed a comparison at these magnitudes. None means at any."""
        for region in self.passed:  # noqa: SIM110 - This runs on every call, and a generator is slower.
            if point is None or region.holds(point):
                return True
        return False

    def is_due(self) -> bool:
        """Count a call, and return whether it is time to compare the fast version with the accurate one."""
        self.calls += 1
        return self.calls >= self.next_check

    def add_pass(self, point: Magnitudes, margin: float) -> None:
        """Record that the fast version was accurate for inputs within `margin` of these log2 magnitudes."""
        region = _Region.around(point, margin)
        if near := next(filter(_Region.around(point, _MERGE_DISTANCE).overlaps, self.passed), None):
            near.extend(region)
        else:
            self.passed.append(region)
        if self.calls >= self.next_check:
            self.schedule_check()

    def schedule_check(self) -> None:
        """Schedule the next comparison of the fast and accurate versions, at a doubling interval."""
        self.next_check = self.calls + min(self.calls, _LONGEST_INTERVAL)

    def space_out(self, check_seconds: float, call_seconds: float) -> None:
        """Delay the next accuracy check, so that checking takes about 1% of the time spent in calls.

        `check_seconds` is the cost of one check, and `call_seconds` that of one ordinary call.
        """
        interval = (check_seconds - _FREE_SECONDS) / (_CHECKING_SHARE * max(call_seconds, 1e-6))
        self.next_check = max(self.next_check, self.calls + min(int(interval), _LONGEST_INTERVAL))

    def add_miss(self, point: Magnitudes) -> None:
        """Record that the fast version was wrong at these magnitudes."""
        if self.has_passed(point):
            self.unreliable = True
        self.missed.append(_Region.around(point, _MISS_MARGIN))


class Checked:
    """Calls `fast`, and falls back to `accurate` for calls on which the two differ by over the tolerance.

    The two are compared on the first call, on any call outside what has passed, and at doubling intervals.
    Calls differ by their arrays' types, shapes and rough magnitudes, by their other arguments, and by
    `state()`. Neither version may change its arguments. `error(result, reference)` compares the results,
    whose arrays must be of one library. A `fast` that raises counts as a miss.

    While a CUDA graph is captured nothing can be compared, so `fast` runs only if it has always passed.
    """

    def __init__(
        self,
        fast: Callable[..., Any],
        accurate: Callable[..., Any],
        tolerance: float,
        *,
        name: str,
        error: Callable[[Any, Any], float] = worst_error,
        state: Callable[[], Hashable] = tuple,
        guard: Guard = Guard.FULL,
    ) -> None:
        self.fast, self.accurate, self._tolerance, self._name = fast, accurate, tolerance, name
        self._error, self._state, self._guard = error, state, guard
        self._histories: dict[Hashable, History] = {}
        self._lock, self._warned = threading.Lock(), False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        history, arrays = self._history_of((args, kwargs) if kwargs else args)
        due = history.is_due()
        if (due or self._guard is not Guard.NONE) and any(adapter.is_capturing(x) for adapter, x in arrays):
            reliable = history.has_passed(None) and not history.has_missed(None)
            return (self.fast if reliable else self.accurate)(*args, **kwargs)
        point = magnitudes(arrays) if due or self._reads_magnitudes(arrays) else None
        if history.has_missed(point):
            if due:
                history.schedule_check()
            return self.accurate(*args, **kwargs)
        try:
            result = self.fast(*args, **kwargs)
        except Exception as error:
            reference = self.accurate(*args, **kwargs)  # Where the call itself is wrong, this raises too.
            self._record_miss(history, magnitudes(arrays), f"failed ({describe_exception(error)})")
            return reference
        peak = non_finite_part(_arrays_in(result)) if self._guard is Guard.FULL else 0
        expected = peak == 0 or (peak == math.inf and history.gives_infinity)
        if expected and not due and history.has_passed(point):
            return result
        return self._compare(history, point or magnitudes(arrays), result, self.accurate(*args, **kwargs))

    def for_one_signature(self) -> Callable[..., Any]:
        """Return a callable with less overhead, for a caller whose arrays never change in type or shape."""
        if self._guard is not Guard.NONE:
            return self
        fast, histories = self.fast, self._histories

        def call(*arrays: Any) -> Any:
            for history in tuple(histories.values()):
                if history.calls + 1 < history.next_check and not history.missed:
                    history.calls += 1
                    return fast(*arrays)
            return self(*arrays)

        return call

    def _history_of(self, arguments: object) -> tuple[History, Arrays]:
        """Return the past accuracy checks of calls with these types, shapes and scalars, and the arrays."""
        key: list[Hashable] = [self._state()]
        arrays = []
        for leaf in _leaves(arguments):
            if adapter := adapter_of(leaf):
                key.append(adapter.signature(leaf))
                arrays.append((adapter, leaf))
            else:
                is_scalar = isinstance(leaf, int | float | complex | str | Enum) or hasattr(leaf, "dtype")
                key.append(repr(leaf) if is_scalar else type(leaf).__qualname__)
        return self._history_for(tuple(key)), arrays

    def _history_for(self, key: Hashable) -> History:
        """Return the `History` of accuracy checks for a call signature, creating an empty one if needed."""
        if (history := self._histories.get(key)) is None:
            with self._lock:
                if len(self._histories) >= _MOST_HISTORIES:
                    del self._histories[next(iter(self._histories))]
                history = self._histories.setdefault(key, History())
        return history

    def _reads_magnitudes(self, arrays: Arrays) -> bool:
        """Return whether to read these inputs' magnitudes on a call for which no accuracy check is due."""
        if self._guard is Guard.UNLESS_BUSY:
            return all(adapter.is_idle(x) for adapter, x in arrays)
        return self._guard is not Guard.NONE

    def _compare(self, history: History, point: Magnitudes, result: Any, reference: Any) -> Any:
        """Return the fast version's `result` if it is close enough to `reference`, and else `reference`.

        The outcome is added to `history`, under the inputs' magnitudes, `point`.
        """
        if not self._judge(history, point, self._error(result, reference)):
            return reference
        if self._guard is Guard.FULL and non_finite_part(_arrays_in(reference)) == math.inf:
            history.gives_infinity = True
        return result

    def _judge(self, history: History, point: Magnitudes, error: float) -> bool:
        """Return whether the fast version's error is within the tolerance, and add that to `history`.

        `point` holds the log2 magnitudes of the call's inputs.
        """
        if not error <= self._tolerance:  # NaN misses too.
            problem = f"had an error of {error:.1e}, over the tolerance of {self._tolerance:g}"
            self._record_miss(history, point, problem if math.isfinite(error) else "gave infinity or NaN")
            return False
        with self._lock:
            history.add_pass(point, self._pass_margin(error))
        return True

    def _pass_margin(self, error: float) -> float:
        """Return how far, in log2 of the inputs' magnitudes, a passed accuracy check is trusted to extend.

        It is 0 for an error above half of the tolerance, which says nothing about larger values.
        """
        return _PASS_MARGIN if error <= self._tolerance / 2 else 0

    def _record_miss(self, history: History, point: Magnitudes, problem: str) -> None:
        """Record that the fast version was wrong, and warn the first time."""
        with self._lock:
            history.add_miss(point)
            warned, self._warned = self._warned, True
        if not warned:
            message = f"precadvisor: {self._name} {problem}. Such calls now run the accurate version."
            warnings.warn(message, RuntimeWarning, stacklevel=_stack_level_of_caller())
