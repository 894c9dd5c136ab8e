"""Finds where the time goes, by looking at the stack from another thread many times a second."""

import _thread
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from precadvisor.scripts.record import IMPORTING, PLOTTING, WAITING, Stack
from precadvisor.scripts.watching.run import Run

_INTERVAL = 0.004
# With Python's own 5 ms, most looks would fall where a library releases the interpreter's lock.
_SWITCH_INTERVAL = 2e-4
_WAITERS = (
    "subprocess",
    "multiprocessing",
    "selectors",
    "threading",
    "concurrent",
    "joblib",
    "queue",
    "socket",
)
_PLOTTERS = ("matplotlib", "seaborn", "plotly")


class Sampler:
    """Charges the time between two looks to the user's lines that are running at the second."""

    def __init__(self, run: Run, after_each: Callable[[FrameType, Stack], None]) -> None:
        """Start a background thread that samples the script's call stacks every few milliseconds.

        After each sample, `after_each` gets the main thread's frame and its stack of the user's lines.
        """
        self._run, self._after_each, self._main = run, after_each, _thread.get_ident()
        self._usual_interval, self._short_interval = sys.getswitchinterval(), 0.0
        self._running, self._sleep = _thread.allocate_lock(), time.sleep
        self._stopped = False
        # Unlike one from `threading`, this thread is not among those that the script can list and join.
        _thread.start_new_thread(self._loop, ())

    def stop(self) -> None:
        """Stop the sampling thread, waiting up to a second for a stack sample in progress to finish."""
        self._stopped = True
        self._running.acquire(timeout=1)

    def _loop(self) -> None:
        """Sample the call stacks every few milliseconds until `stop` is called."""
        last = 0.0
        with self._running:
            while not self._stopped:
                self._sleep(_INTERVAL)
                if not self._run.busy_since:
                    with suppress(Exception):
                        seconds, last = (now := self._run.now()) - last, now
                        self._look(seconds)

    def _look(self, seconds: float) -> None:
        """Take one stack sample, and add `seconds` to the user's lines that the main thread is running.

        If it is waiting, the time is shared among the other threads that are running the user's code.
        """
        frames, run = sys._current_frames(), self._run
        main = frames.pop(self._main)
        del frames[_thread.get_ident()]
        stack, activity = self._observe(main)
        others = [seen for seen in map(self._observe, frames.values()) if seen[0] and seen[1] != WAITING]
        charged = [(stack + inner, doing) for inner, doing in others if activity == WAITING]
        for key in charged or [(stack, activity)]:
            run.record.seconds[key] += seconds / (len(charged) or 1)
        run.inclusive.update(dict.fromkeys(stack, seconds))
        if sys.getswitchinterval() in (self._usual_interval, self._short_interval):  # Or the script set it.
            sys.setswitchinterval(self._usual_interval if others else _SWITCH_INTERVAL)
            self._short_interval = self._short_interval if others else sys.getswitchinterval()
        self._after_each(main, stack)

    def _observe(self, frame: FrameType) -> tuple[Stack, str]:
        """Return the user's lines on a thread's call stack, and what the library that they called is doing.

        The latter is IMPORTING, WAITING, PLOTTING, or "" for computing.
        """
        modules, inner = [], frame
        while not (file := self._run.file_of(inner)) and inner.f_back:
            modules.append(str(inner.f_globals.get("__name__")))
            inner = inner.f_back
        stack = self._run.stack(inner)
        if modules and modules[-1].endswith("watching.tracer"):  # The frame is at its next line already.
            ended = getattr(inner.f_trace, "statement", None)
            return ((*stack[:-1], (file.path, ended.first)) if file and ended else stack), ""
        if any("importlib" in name for name in modules):
            return stack, IMPORTING
        if modules and modules[0].partition(".")[0] in _WAITERS:
            return stack, WAITING
        return stack, PLOTTING if any(name.startswith(_PLOTTERS) for name in modules) else ""
