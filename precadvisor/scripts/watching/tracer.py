"""Follows the main thread from statement to statement, for as long as that stays cheap.

Tracing slows all Python code. So it pauses inside a library's long call until that returns, and whenever it
has used up its allowance. The sampler starts it again.
"""

import ctypes
import sys
from _thread import get_ident
from collections import Counter
from contextlib import suppress
from time import perf_counter
from types import FrameType
from typing import Any

from precadvisor.scripts.record import Stack
from precadvisor.scripts.source import SourceFile, Statement
from precadvisor.scripts.watching.gpu_clock import GpuClock
from precadvisor.scripts.watching.run import Allowance, Run, import_unseen

_CALL_SECONDS, _LINE_SECONDS, _PAUSE_SECONDS = 1e-6, 2.5e-6, 2e-5  # About what each costs the script.
_MOST_LIBRARY_CALLS = 50
_RESUMING_SECONDS = 0.005
# Under these, the user's code runs on stand-ins or is being compiled, and a tracer would be compiled too.
_COMPILERS = ("torch._dynamo", "torch.jit", "torch.fx", "torch.export", "torch._functorch", "jax.", "numba.")


def _is_followed(frame: FrameType) -> bool:
    """Return whether a frame of the user's is traced. Lambdas and comprehensions have no statements."""
    code = frame.f_code
    # Python 3.10 copies a traced function's variables, and NumPy will not resize an array that is held twice.
    may_break = sys.version_info < (3, 11) and "resize" in code.co_names
    return code.co_name == "<module>" or not (code.co_name.startswith("<") or may_break)


def _is_numpy_ready() -> bool:
    """Return whether the script has imported NumPy to the end. That import may itself run the user's code."""
    spec = getattr(sys.modules.get("numpy"), "__spec__", None)
    return "numpy.linalg" in sys.modules and not getattr(spec, "_initializing", False)


class Visit:
    """One call of the user's function, or the run of a module. It is that frame's trace function."""

    def __init__(self, tracer: "Tracer", file: SourceFile, frame: FrameType) -> None:
        self.tracer, self.file = tracer, file
        caller = frame.f_back
        self.caller = caller and (caller.f_code, caller.f_lasti)
        self.statement: Statement | None = None
        self.look: Any = None  # What the statement started with, if it is being looked at.
        self.is_searched = False  # Whether the statement's results are to be searched for NaN.
        self.open: list[Any] = []  # The captures of the regions that are running.

    def forget_statement(self) -> None:
        """Cancel the dtype and NaN checks that were planned for the running statement's results."""
        self.look, self.is_searched = None, False

    def __call__(self, frame: FrameType, event: str, argument: Any) -> "Visit":
        """Pass a new statement or the function's end on to the tracer."""
        if event == "line":
            statement = self.file.by_line.get(frame.f_lineno)
            if statement is not self.statement:
                self.tracer.advance(self, frame, statement, None)
            else:
                self.tracer.spend(_LINE_SECONDS)
        elif event == "return":
            self.tracer.advance(self, frame, None, argument)
        elif event == "exception":
            self.forget_statement()
        return self


class _Resumer:
    """Starts the tracer again: as a frame's trace function when that frame ends, or as a pending call."""

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer, self._frame = tracer, sys._getframe

    def __call__(self, *event: object) -> None:
        return

    def __del__(self) -> None:
        with suppress(Exception):
            self._tracer.resume(self._frame(1))

    def __bool__(self) -> bool:
        self._tracer.is_asked = False
        self.__del__()
        return False


class Tracer:
    """Decides which runs of a statement are looked at, and has the observer look."""

    def __init__(self, run: Run) -> None:
        self._run, self._events = run, Allowance(run, 0.3, 0.05)
        self._runs: Counter[tuple[Statement, object]] = Counter()
        self._library_calls = self._unchecked = 0
        self._thread = get_ident()
        self._visits: list[Visit] = []  # Those with open captures.
        self._pending, self._last_stack = _Resumer(self), Stack()
        self.observer: Any = None  # It needs NumPy, so it is made once the script has imported that.
        self.clock: GpuClock | None = None
        self.is_on = self.is_asked = self.has_ended = self._missed_lines = False

    def start(self) -> None:
        """Begin to trace the frames that start from now on."""
        self.is_on, self._missed_lines, self._library_calls = True, False, 0
        sys.settrace(self._on_call)

    def end(self) -> None:
        """Stop tracing for good, and finish recording the code regions that were still running."""
        self.has_ended = True
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        with self._run:
            if self.clock:
                self.clock.mark(())
                self.clock.wait()
        for visit in self._visits:
            with self._run:
                self.observer.close_regions(visit, None)

    def spend(self, seconds: float) -> None:
        """Count a trace event's overhead in seconds, and pause tracing if its time budget is used up."""
        self._events.used += seconds
        self._unchecked += 1
        if self._unchecked > 100:
            self._unchecked = 0
            if self._events.left < 0:
                self._pause()

    def _pause(self) -> None:
        """Stop tracing until the sampler starts it again."""
        self.is_on, self._missed_lines = False, True
        sys.settrace(None)
        self._mark(None)

    def _on_call(self, frame: FrameType, event: str, argument: None) -> Any:
        """Return the trace function for a frame that starts, which is none for a library's."""
        code = frame.f_code
        if file := self._run.file_of(frame):
            self.spend(_LINE_SECONDS)
            if not _is_followed(frame) or self._is_compiling(frame):
                return None
            return Visit(self, file, frame)
        self.spend(_CALL_SECONDS)
        self._library_calls += 1
        if code.co_name == "_wrapped_call_impl" and self.observer and self.observer.expected_call:
            visit = self.observer.expected_call.visit
            self._mark(None)
            with self._run:
                trace = self.observer.on_module_call(frame)
                self._note_open(visit)
                self._mark(frame)
                return trace
        if self._library_calls > _MOST_LIBRARY_CALLS or "_dynamo" in code.co_filename:
            return self._pause_in_library(frame)
        return None

    def _is_compiling(self, frame: FrameType | None) -> bool:
        """Return whether a compiler is among the nearest callers of a frame."""
        while frame and (frame := frame.f_back) and not self._run.file_of(frame):
            if str(frame.f_globals.get("__name__")).startswith(_COMPILERS):
                return True
        return bool(frame and not isinstance(frame.f_trace, Visit))

    def _pause_in_library(self, frame: FrameType) -> Any:
        """Pause until the library returns to the user's code. Return the new frame's trace function."""
        self._library_calls, outermost = 0, frame
        while (caller := outermost.f_back) and not self._run.file_of(caller):
            outermost = caller
        if not caller or outermost.f_trace:  # The script has not started, or this call was resumed in.
            return None
        self._events.used += _PAUSE_SECONDS
        self.is_on = False
        sys.settrace(None)
        outermost.f_trace_lines, outermost.f_trace = False, _Resumer(self)
        return frame.f_trace

    def after_sample(self, frame: FrameType, stack: Stack) -> None:
        """Ask the main thread to resume paused tracing, if that is due. The sampler's thread calls this."""
        is_slow, self._last_stack = stack == self._last_stack, stack
        if self.is_on or self.is_asked or not stack:
            return
        inner: Any = frame
        while not (file := self._run.file_of(inner)):
            if str(inner.f_globals.get("__name__")).startswith(("torch._dynamo", "torch._inductor")):
                return
            inner = inner.f_back
        visit, statement = inner.f_trace, file.by_line.get(stack[-1][1])
        is_known = isinstance(visit, Visit) and visit.statement is statement
        if is_known and inner is not frame and not self._missed_lines:
            return  # The library's return will do it.
        can_capture = is_slow and not is_known and _is_followed(inner)
        if can_capture and self.observer and statement and not self._is_inside_compiler(inner):
            if not isinstance(visit, Visit):
                inner.f_trace = visit = Visit(self, file, inner)
            self.observer.open_late(visit, inner, statement)
            self._note_open(visit)
        elif self._events.left < _RESUMING_SECONDS:
            return
        self.is_asked = True
        # The main thread calls this between two instructions. It takes no signal away from the script.
        ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(self._pending))

    def _is_inside_compiler(self, frame: FrameType | None) -> bool:
        """Return whether a compiler is anywhere among a frame's callers."""
        while frame and not str(frame.f_globals.get("__name__")).startswith(_COMPILERS):
            frame = frame.f_back
        return frame is not None

    def resume(self, frame: FrameType | None) -> None:
        """Resume paused tracing in the user's running frames. It has effect only in the main thread."""
        if get_ident() != self._thread:  # The sampler was the last to hold the frame whose end was awaited.
            self._missed_lines = True
            return
        if self.is_on or self.has_ended or self._run.busy_since or sys.gettrace():
            return
        if self._is_inside_compiler(frame):
            return
        running = set()
        while frame:
            if (file := self._run.file_of(frame)) and _is_followed(frame):
                if not isinstance(visit := frame.f_trace, Visit):
                    frame.f_trace = visit = Visit(self, file, frame)
                if self._missed_lines or not visit.statement:
                    visit.statement = file.by_line.get(frame.f_lineno)
                    visit.forget_statement()
                    for capture in visit.open:
                        capture.counts_rounds = False
                running.add(visit)
            frame = frame.f_back
        for visit in [each for each in self._visits if each not in running]:
            with self._run:
                self.observer.close_regions(visit, None)
            self._note_open(visit)
        self.start()

    def advance(self, visit: Visit, frame: FrameType, statement: Statement | None, returned: Any) -> None:
        """Handle a frame's move to `statement`, or its return of `returned` if `statement` is None.

        It counts the statement's executions, and has the observer inspect values when that is due.
        """
        self._library_calls, previous, run = 0, visit.statement, self._run
        is_new = statement and not (previous and statement.first < previous.first <= statement.last)
        count = 0
        if statement and is_new:
            count = self._runs[statement, visit.caller] = self._runs[statement, visit.caller] + 1
        is_due = count > 0 and count & (count - 1) == 0
        if self.observer is None and is_due and _is_numpy_ready():
            self._load_observer()
        observer = self.observer
        if observer and previous and observer.waits_by_result:
            with suppress(Exception):
                self._events.used += observer.wait_for_results(frame, previous, returned)
        spare = observer and (visit.is_searched or (count and observer.nan_search.has_time()))
        if observer and (
            is_due or spare or visit.look or (visit.open and observer.concerns(visit, statement))
        ):
            self._mark(None)
            with run:
                observer.between(visit, frame, statement, returned, count)
            self._note_open(visit)
            self.clock = observer.clock
        self._mark(frame if statement else frame.f_back)
        visit.statement = statement
        self.spend(_LINE_SECONDS)
        if statement and statement.counts_references:  # A traced call of a method holds one more.
            self._pause()

    def _load_observer(self) -> None:
        """Import and create the `Observer` that inspects arrays. If that fails, it is not tried again."""
        self.observer = False
        with self._run:
            self.observer = import_unseen("precadvisor.scripts.watching.observer").Observer(self._run)

    def _note_open(self, visit: Visit) -> None:
        """List a frame's trace state in `_visits` while one of its code regions is being recorded."""
        if bool(visit.open) != (visit in self._visits):
            (self._visits.append if visit.open else self._visits.remove)(visit)

    def _mark(self, frame: FrameType | None) -> None:
        """Attribute the GPU work launched from now on to a frame's call stack, or to nothing for None."""
        if self.clock:
            start = perf_counter()
            with suppress(Exception):
                if self.clock.mark(self._run.stack(frame)):
                    return  # The host would only have waited.
            self._events.used += perf_counter() - start
