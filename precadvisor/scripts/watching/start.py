"""Sets up the watching of a script, and writes the record."""

import atexit
import os
import pickle
import sys
import warnings
from contextlib import suppress
from time import time
from types import FrameType
from typing import Any

from precadvisor.core.effects import EFFECTS, READS, effect_of, is_housekeeping
from precadvisor.core.library_files import is_library_file
from precadvisor.scripts.record import INFINITY, NAN, RECORD_FILE, NotFinite, Stack
from precadvisor.scripts.watching.run import Run
from precadvisor.scripts.watching.sampler import Sampler
from precadvisor.scripts.watching.tracer import Tracer

_SAVING_SECONDS = 1  # A script may end without running anything of ours, as by a signal or `os._exit`.
_NUMPY_WARNINGS = {"invalid value": NAN, "overflow": INFINITY, "divide by zero": INFINITY}


def start(folder: str) -> None:
    """Profile this process until it exits, saving the results and snapshots of variables in `folder`."""
    _Watch(Run(folder))


class _Watch:
    """Ties the sampler, the tracer and Python's own hooks to one run."""

    def __init__(self, run: Run) -> None:
        self._run, self._tracer, self._next_save = run, Tracer(run), _SAVING_SECONDS / 4
        self._show_warning = vars(warnings)["_showwarnmsg"]
        vars(warnings)["_showwarnmsg"] = self._on_warning
        self._sampler = Sampler(run, self._after_sample)
        sys.addaudithook(self._on_audit)
        atexit.register(self._end)  # As the first, it runs after the script's own.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_child_alone)
        self._tracer.start()

    def _after_sample(self, frame: FrameType, stack: Stack) -> None:
        """After each stack sample, save the profile if that is due, and let paused tracing resume."""
        if (now := self._run.now()) > self._next_save:
            self._next_save = now + _SAVING_SECONDS + now / 100
            self._save()
        self._tracer.after_sample(frame, stack)

    def _save(self) -> None:
        """Pickle the profiling data to its file atomically, so that a reader never sees half of it."""
        path, data = os.path.join(self._run.folder, RECORD_FILE), pickle.dumps(self._run.record)
        with open(f"{path}.new", "wb") as stream:
            stream.write(data)
        os.replace(f"{path}.new", path)

    def _end(self) -> None:
        """Stop the sampler and the tracer at exit, and save the profiling data for the last time."""
        self._sampler.stop()
        self._tracer.end()
        with suppress(Exception):
            self._run.own_modules()
            self._run.record.ended_at = time()
            self._save()

    def _leave_child_alone(self) -> None:
        """Stop watching in a forked child, so that it does not overwrite the parent's record."""
        self._tracer.has_ended = True
        atexit.unregister(self._end)
        sys.settrace(None)

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Handle a Python audit event: record which of the user's lines used a file, socket or subprocess."""
        if event not in EFFECTS or self._tracer.has_ended:
            return
        with suppress(Exception):
            effect, frame = effect_of(event, arguments), sys._getframe(1)
            if not effect or (effect == READS and is_library_file(os.fsdecode(arguments[0]))):
                return
            inner: Any = frame
            while is_library_file(inner.f_code.co_filename) and not self._run.files.get(
                inner.f_code.co_filename
            ):
                if is_housekeeping(inner) or ".watching." in str(inner.f_globals.get("__name__")):
                    return
                inner = inner.f_back
            stack, effects = self._run.stack(inner), self._run.record.effects
            if effects.get(stack, READS) == READS:
                effects[stack] = effect

    def _on_warning(self, warning: warnings.WarningMessage) -> None:
        """Show a warning, unless our own work caused it. NumPy's say exactly where a NaN was made."""
        if self._run.busy_since:
            return
        with suppress(Exception):
            found, cause = self._run.record.not_finite, str(warning.message).partition(" encountered")[0]
            if (kind := _NUMPY_WARNINGS.get(cause)) and (kind not in found or found[kind].source):
                found[kind] = NotFinite(self._run.stack(sys._getframe())[-1])
        self._show_warning(warning)
