"""Copies the values that a region starts from into a private file, for a few of its runs."""

import inspect
import io
import marshal
import os
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations, count, pairwise
from time import thread_time
from typing import IO, Any

import cloudpickle

from precadvisor.arrays.adapter import HOST, imported_adapters
from precadvisor.arrays.values import adapter_for, is_array, size_of, spec_of
from precadvisor.core.units import describe_exception, format_bytes
from precadvisor.scripts.names import PLOTS
from precadvisor.scripts.record import FUNCTION, Capture, RegionRecord
from precadvisor.scripts.source import Region, Statement
from precadvisor.scripts.watching.modules import is_module, without_spare_storage
from precadvisor.scripts.watching.run import Allowance, Run
from precadvisor.tuning.functions.program import is_users_function
from precadvisor.tuning.functions.state import NUMBERS, is_record, type_of

_LARGEST_CAPTURE, _LARGEST_TOTAL = 512 * 10**6, 2 * 10**9  # Bytes.
_MOST_CAPTURES, _MOST_TIMED_ROUNDS, _MOST_COMPARED = 3, 16, 64
_LONGEST_COPY = 1.0  # Seconds. A million small objects take longer than their size suggests.
_BYTES_PER_SECOND, _LEAST_BYTES_PER_SECOND = 1e9, 2e8  # In copying arrays.


class _CannotCapture(Exception):
    """Raised with the reason that values are not copied."""


@dataclass(eq=False)
class OpenCapture:
    """A run of a region that has begun. Its values are in a file, or else only held."""

    region: Region
    kind: str
    start: float
    held: Mapping[str, Any] | None
    capture: Capture | None = None
    details: dict[str, Any] = field(default_factory=dict)  # More fields of the capture.
    rounds: dict[int, list[float]] = field(default_factory=dict)  # When each loop's first rounds began.
    counts_rounds: bool = True  # False once the tracer may have missed one.

    def times_a_round_at(self, statement: Statement | None) -> bool:
        """Return whether a statement is a loop of this code region whose next iteration should be timed."""
        is_own_loop = statement is not None and self.counts_rounds and statement in self.region.loops
        return is_own_loop and len(self.rounds.get(getattr(statement, "first", 0), ())) < _MOST_TIMED_ROUNDS


class Capturer:
    """Decides which runs are worth a capture, and keeps the captures within their limits."""

    def __init__(self, run: Run) -> None:
        self._run, self._time = run, Allowance(run, 0.6, 0.06)
        self._numbers, self._total = count(), 0

    def open(self, region: Region, kind: str, values: Mapping[str, Any], run: int) -> OpenCapture | None:
        """Start recording a code region's run: snapshot its input `values`, and start timing it.

        `run` counts its executions from 1, and `kind` is FUNCTION, INFERENCE or TRAINING. Return None if this
        run is skipped, as later runs are unless the region has taken much time.
        """
        known = self._run.record.regions.setdefault((region.span, kind), RegionRecord())
        if kind == FUNCTION:
            known.signatures.add(tuple(map(_kind_of, values.values())))
        spacing = 4 if len(known.captures) >= _MOST_CAPTURES else 2
        is_due = not known.captures or run >= spacing * known.captures[-1].run
        if known.problem or not is_due or (run > 1 and not self._run.is_hot(self._run.seconds_in(region))):
            return None
        if run == 1 and kind == FUNCTION and not _may_be_changed(region, values):
            return OpenCapture(region, kind, self._run.now(), values)  # Copied only if it proves slow.
        if self._time.left < 0 and (run == 1 or known.captures):
            return None
        if known.captures and self._total + known.captures[-1].size > _LARGEST_TOTAL:
            return None  # Its earlier copies will do, and a failure would rule them out.
        capture = self._copy(known, kind, values, run)
        return capture and OpenCapture(region, kind, self._run.now(), None, capture)

    def hold(self, region: Region, values: Mapping[str, Any]) -> OpenCapture | None:
        """Start recording a code region that is already running, keeping references to its input `values`.

        Return None if it may have changed them already, or a snapshot was taken or has failed before.
        """
        known = self._run.record.regions.setdefault((region.span, FUNCTION), RegionRecord())
        if known.captures or known.problem or _may_be_changed(region, values):
            return None
        return OpenCapture(region, FUNCTION, self._run.now(), values)

    def close(self, opened: OpenCapture) -> None:
        """Finish recording a code region's run, and keep the snapshot of its inputs if it was slow enough."""
        run, capture = self._run, opened.capture
        known, seconds = run.record.regions[opened.region.span, opened.kind], run.now() - opened.start
        is_worth_it = run.is_hot(seconds) or (capture and capture.run > 1)
        if opened.held is not None and is_worth_it:
            size = sum(getattr(x, "nbytes", 0) for x in opened.held.values() if spec_of(x))
            if size / _BYTES_PER_SECOND < max(self._time.left, seconds / 10):
                capture = self._copy(known, opened.kind, opened.held, 1)
        if capture:
            rounds = {line: _round_seconds(times) for line, times in opened.rounds.items() if times[1:]}
            known.captures.append(capture._replace(seconds=seconds, round_seconds=rounds, **opened.details))
            if not is_worth_it or len(known.captures) > _MOST_CAPTURES:
                self._remove(known.captures.pop(1 if is_worth_it else -1))

    def _copy(self, known: RegionRecord, kind: str, values: Mapping[str, Any], run: int) -> Capture | None:
        """Pickle a code region's input variables to a new file, and return that snapshot's description.

        If that fails, store the reason in `known.problem` and return None.
        """
        path, start = os.path.join(self._run.folder, f"capture{next(self._numbers)}"), thread_time()
        settings = {each.module: found for each in imported_adapters() if (found := each.settings())}
        registered = cloudpickle.list_registry_pickle_by_value()
        own = [module for name, module in self._run.own_modules().items() if name not in registered]
        try:
            for module in own:  # A worker that imported them would run their top level again.
                cloudpickle.register_pickle_by_value(module)
            with open(path, "wb") as stream:
                pickle.dump(settings, stream)
                copier = _Copier(_LimitedFile(stream, self._total), kind)
                overlapping, size = copier.copy(values), stream.tell()
        except Exception as error:
            is_explained = isinstance(error, _CannotCapture)
            known.problem = (
                str(error) if is_explained else f"its values cannot be copied ({describe_exception(error)})"
            )
            with suppress(OSError):
                os.remove(path)
            return None
        finally:
            for module in own:
                with suppress(ValueError):
                    cloudpickle.unregister_pickle_by_value(module)
            self._time.used += thread_time() - start
        self._total += size
        parameters = tuple(name for name, value in values.items() if not _is_code(value))
        return Capture(path, size, run, 0, parameters, copier.place, overlapping, {})

    def _remove(self, capture: Capture) -> None:
        """Delete the file of a snapshot of variables, and take its size off the total."""
        self._total -= capture.size
        os.remove(capture.path)


class _LimitedFile:
    """A file that refuses to grow too large, or to be written to for too long.

    `others` is the bytes of the copies that exist already.
    """

    def __init__(self, stream: IO[bytes], others: int) -> None:
        self._stream, self._others, self._deadline = stream, others, thread_time() + _LONGEST_COPY
        self._written = 0

    def check(self, size: int) -> None:
        """Raise `_CannotCapture` unless there is room and time for so many bytes."""
        if self._written + size > _LARGEST_CAPTURE:
            raise _CannotCapture(f"its data is over the {format_bytes(_LARGEST_CAPTURE)} that is captured")
        if self._others + self._written + size > _LARGEST_TOTAL:
            raise _CannotCapture(
                f"its data would exceed the {format_bytes(_LARGEST_TOTAL)} that all copies may have"
            )
        if thread_time() > self._deadline:
            raise _CannotCapture("its data takes too long to copy")

    def expect_array(self, size: int) -> None:
        """Check that there is room for an array of so many bytes, and allow more time for copying it."""
        self.check(size)
        self._deadline += size / _LEAST_BYTES_PER_SECOND

    def write(self, data: Any) -> int:
        """Write some of a pickle."""
        self.check(size := memoryview(data).nbytes)
        self._written += size
        return self._stream.write(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _Copier(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that refuses what cannot be copied harmlessly, and notes the arrays that pass."""

    def __init__(self, file: _LimitedFile, kind: str) -> None:
        self._file, self._kind, self.place = file, kind, HOST
        self._arrays: list[Any] = []
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        """Raise `_CannotCapture` for an object that is unsafe to snapshot, and otherwise pickle it.

        Open files, plots and arrays over the size limit are among those refused. Arrays are noted in passing.
        """
        if inspect.iscode(value):  # cloudpickle would drop its file's name, by which `tune` finds the source.
            return marshal.loads, (marshal.dumps(value),)
        if self._kind == FUNCTION and is_module(value):
            raise _CannotCapture("it calls a torch module")
        if str(type(value).__module__).startswith("matplotlib"):
            raise _CannotCapture(f"it {PLOTS}")
        if isinstance(value, io.IOBase) and value not in (sys.stdout, sys.stderr):
            raise _CannotCapture("it uses an open file")
        if not inspect.isclass(value) and is_users_function(getattr(type(value), "__del__", None)):
            raise _CannotCapture(f"a copy of a {type(value).__name__} would run its __del__")
        if (spec := spec_of(value)) and not spec.scalar:
            adapter = adapter_for(value)
            if self._kind == FUNCTION and adapter.needs_gradient(value):
                raise _CannotCapture("it computes gradients")
            if adapter.is_capturing(value):  # Reading its values would break that.
                raise _CannotCapture("it runs while a graph is being captured")
            self._file.expect_array(getattr(value, "nbytes", 0))
            self.place = self.place if self.place != HOST else adapter.place(value)
            if not (adapter.is_container or adapter.is_read_only(value)) and size_of(value):
                self._arrays.append(value)
            if (alone := without_spare_storage(value)) is not value:
                return alone.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)

    def copy(self, values: Mapping[str, Any]) -> bool:
        """Pickle the values, keep none of them, and return whether two arrays among them may share memory."""
        try:
            self.dump(dict(values))
            return any(
                adapter_for(a).overlaps(a, b) for a, b in combinations(self._arrays[:_MOST_COMPARED], 2)
            )
        finally:
            self._arrays.clear()
            self.clear_memo()


def _is_code(value: object) -> bool:
    """Return whether a value is a module, a class or a function, which a replay keeps as a global."""
    return inspect.ismodule(value) or (callable(value) and hasattr(value, "__name__"))


def _kind_of(value: object) -> str:
    """Return a value's type as a label: "number", "sequence", "other", or an array's own type.

    A cast that is written for one value also suits others with the same label.
    """
    if isinstance(value, NUMBERS):
        return "number"
    if is_array(value):
        return " ".join(type_of(value))
    return "other" if not isinstance(value, list | tuple) else "sequence"


def _may_be_changed(region: Region, values: Mapping[str, Any]) -> bool:
    """Return whether a code region's inputs must be copied before it runs, and not only referenced.

    That is so if it may modify them, or if a reference would keep them alive longer than the script does.
    """
    calls_own_code = any(is_users_function(x) or is_record(x) for x in values.values())
    return bool(region.writes_in_place or region.loops or calls_own_code)


def _round_seconds(starts: list[float]) -> float:
    """Return the median duration of a loop's iterations, given the time at which each started."""
    gaps = sorted(later - earlier for earlier, later in pairwise(starts))
    return gaps[(len(gaps) - 1) // 2]
