"""Does the work between two statements: looks at their values, and opens and closes captures."""

import sys
from collections.abc import Callable
from time import thread_time
from types import FrameType
from typing import Any, NamedTuple

from precadvisor.arrays.values import adapter_for, spec_of
from precadvisor.scripts.record import FUNCTION, INFERENCE, OPTIMIZER, TRAINING
from precadvisor.scripts.source import Region, Statement
from precadvisor.scripts.watching import modules
from precadvisor.scripts.watching.capturing import Capturer, OpenCapture
from precadvisor.scripts.watching.gpu_clock import GpuClock
from precadvisor.scripts.watching.looking import Looker, arrays_in, results_of
from precadvisor.scripts.watching.nan_search import NanSearch
from precadvisor.scripts.watching.run import Allowance, Run
from precadvisor.scripts.watching.variables import read_variables

_TYPED_RUNS = 4  # After this many runs of a statement, its types are taken to stay the same.
_LOST_OVERLAP = 1e-4  # About the seconds that a wait costs a program which would have run ahead.


class _ExpectedCall(NamedTuple):
    """A call of a torch module that the running statement is about to make."""

    visit: Any
    statement: Statement
    run: int
    callee: str
    module: Any


class Observer:
    """What the tracer calls at the statements that it has chosen. A `visit` is the tracer's."""

    def __init__(self, run: Run) -> None:
        self._run, self._looks = run, Allowance(run, 0.2, 0.01)
        self._looker, self._capturer, self.nan_search = Looker(run), Capturer(run), NanSearch(run)
        self.expected_call: _ExpectedCall | None = None
        self.clock: GpuClock | None = None
        self.waits_by_result = False

    def concerns(self, visit: Any, statement: Statement | None) -> bool:
        """Return whether reaching a statement ends a recorded code region, or starts a timed loop iteration.

        `visit` is the tracer's state for the running frame.
        """
        return any(_has_left(each, statement) or each.times_a_round_at(statement) for each in visit.open)

    def between(
        self, visit: Any, frame: FrameType, statement: Statement | None, returned: Any, run: int
    ) -> None:
        """Inspect the results of the statement that just ended, and the inputs of `statement`, which is next.

        This also starts and ends the recording of code regions. `visit` is the tracer's state for the frame,
        and `run` counts the executions of `statement`, which is None when the frame returns `returned`.
        """
        look, searched = visit.look, visit.is_searched and visit.statement
        visit.forget_statement()
        is_due, self.expected_call = run > 0 and run & (run - 1) == 0, None
        self.waits_by_result = "jax" in sys.modules
        if self.clock and (is_due or look or searched or self.concerns(visit, statement)):
            self.clock.wait()
        self.close_regions(visit, statement)
        if searched:
            self.nan_search.check(searched, frame, returned)
        start = thread_time()
        if look:
            self._looker.after(look, frame, returned)
        if statement and is_due and run <= _TYPED_RUNS:
            self.nan_search.note_intent(statement)
            if self._looks.left > 0 or statement.exit_tests:
                visit.look = self._looker.before(statement, frame)
        self._looks.used += thread_time() - start
        if statement and run and not statement.is_compound:
            visit.is_searched = self.nan_search.has_time(is_due=is_due)
        if self._looker.events and not self.clock:
            self.clock = GpuClock(self._run, self._looker.events)
        if statement and is_due and not modules.is_in_a_module(frame):
            visit.open += filter(None, self._open_regions(visit, frame, statement, run))
        for each in visit.open:
            if statement and each.times_a_round_at(statement):
                each.rounds.setdefault(statement.first, []).append(self._run.now())

    def _open_regions(
        self, visit: Any, frame: FrameType, statement: Statement, run: int
    ) -> list[OpenCapture | None]:
        """Start recording the inputs and time of each code region that begins at this statement.

        `run` counts the statement's executions. A torch module's inference is recorded later, at its call.
        """
        begin = self._capturer.open
        is_in_a_step = any(each.kind == TRAINING for each in visit.open)
        if "torch" in sys.modules and (step := statement.step) and modules.starts_a_step(statement, frame):
            if is_in_a_step:
                return []
            values = read_variables(frame, step.inputs) | {OPTIMIZER: modules.optimizer_of(step, frame)}
            return [begin(step, TRAINING, values, run)]
        if not (called := modules.network_called(statement, frame)):
            return [
                begin(each, FUNCTION, read_variables(frame, each.inputs), run) for each in statement.regions
            ]
        if modules.autocast_precision() or is_in_a_step:
            return []
        if not (modules.has_gradients() and any(b"backward" in x for x in self._run.record.sources.values())):
            self.expected_call = _ExpectedCall(visit, statement, run, *called)
        return []

    def on_module_call(self, frame: FrameType) -> Callable[..., None] | None:
        """Snapshot a torch module and its arguments, if `frame` is the call that `expected_call` awaits.

        Return a trace function that notes whether the result is a floating-point tensor, or else None.
        """
        values, expected = read_variables(frame, ["self", "args", "kwargs"]), self.expected_call
        if not expected or values["self"] is not expected.module:
            return None
        self.expected_call = None
        if not (opened := self._capturer.open(Region([expected.statement]), INFERENCE, values, expected.run)):
            return None
        expected.visit.open.append(opened)
        opened.details = {"callee": expected.callee, "weights": modules.weights_version(expected.module)}

        def note_result(frame: FrameType, event: str, result: Any) -> None:
            opened.details["gives_tensor"] = bool((spec := spec_of(result)) and spec.precision)

        frame.f_trace_lines = False
        return note_result

    def open_late(self, visit: Any, frame: FrameType, statement: Statement) -> None:
        """Start recording the inputs and time of a slow statement that began while tracing was paused.

        The sampling thread calls this. `visit` is the tracer's state for the frame.
        """
        visit.statement = statement
        visit.forget_statement()
        for region in statement.regions[-1:]:
            values = read_variables(frame, region.inputs, is_paused=False)
            visit.open += filter(None, [self._capturer.hold(region, values)])

    def close_regions(self, visit: Any, statement: Statement | None) -> None:
        """Finish recording a frame's code regions that do not contain `statement`, or all for None."""
        for each in [each for each in visit.open if _has_left(each, statement)]:
            visit.open.remove(each)
            self._capturer.close(each)

    def wait_for_results(self, frame: FrameType, statement: Statement, returned: Any) -> float:
        """Wait for what a statement has launched in JAX, and return about how much that cost the script."""
        arrays = arrays_in(results_of(statement, frame, returned)).values()
        launched = [x for x in arrays if adapter_for(x).waits_by_result]
        for array in launched:
            adapter_for(array).wait_for(array)
        return _LOST_OVERLAP if launched else _LOST_OVERLAP / 10


def _has_left(opened: OpenCapture, statement: Statement | None) -> bool:
    """Return whether execution has left the code region being recorded. `statement` is None on a return."""
    return not (statement and opened.region.holds(statement.file.path, statement.first))
