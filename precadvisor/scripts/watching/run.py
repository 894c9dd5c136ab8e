"""The state that the sampler and the tracer share: the user's files, the record, and the script's clock."""

import os
import sys
from collections import Counter
from contextlib import suppress
from importlib import import_module
from time import perf_counter
from types import FrameType, ModuleType
from typing import Any

from precadvisor.core.library_files import is_library_file
from precadvisor.scripts.record import Line, Record, Stack
from precadvisor.scripts.source import Region, SourceFile
from precadvisor.scripts.watching.variables import stored_attributes

_HOT_SECONDS, _HOT_SHARE = 0.015, 0.015


class Allowance:
    """The time that one kind of our work may take: some seconds, and a share of the script's own time."""

    def __init__(self, run: "Run", seconds: float, share: float) -> None:
        self._run, self._seconds, self._share = run, seconds, share
        self.used = 0.0

    @property
    def left(self) -> float:
        """The seconds of profiling overhead that may still be spent. This grows as the script runs."""
        return self._seconds + self._share * self._run.now() - self.used


class Run:
    """One run of a script, seen from inside."""

    def __init__(self, folder: str) -> None:
        self.folder, self.record = folder, Record()
        self.inclusive: Counter[Line] = Counter()  # The seconds in each line, with all that it called.
        self.files: dict[str, SourceFile | None] = {}  # By the name that code has for it.
        self.busy_since = 0.0  # When the main thread began work of ours, if it is at some.
        self._start, self._package = perf_counter(), "\0"

    def now(self) -> float:
        """Return the seconds that the script has run for, without our own work."""
        return (self.busy_since or perf_counter()) - self._start

    def __enter__(self) -> None:
        """Pause the script's clock, so that the profiler's own work in the block is not counted."""
        self.busy_since = perf_counter()

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        """Resume the script's clock, and suppress any `Exception` from the profiler's work in the block."""
        self._start, self.busy_since = self._start + perf_counter() - self.busy_since, 0
        return isinstance(error, Exception)

    def file_of(self, frame: FrameType) -> SourceFile | None:
        """Return the file of a frame's code if that is the user's own."""
        path = frame.f_code.co_filename
        if path not in self.files:
            self.files[path] = None
            is_main = frame.f_globals.get("__name__") == "__main__" and path == frame.f_globals.get(
                "__file__"
            )
            if is_main and (package := frame.f_globals.get("__package__")):  # It may be installed.
                self._package = os.path.dirname(sys.modules[package.partition(".")[0]].__file__ or path)
            if is_main or path.startswith(self._package + os.sep) or not is_library_file(path):
                with suppress(OSError, SyntaxError, ValueError, RecursionError):
                    self.files[path] = self._read(os.path.abspath(path), is_main=is_main)
        return self.files[path]

    def _read(self, path: str, *, is_main: bool) -> SourceFile | None:
        """Parse a file, and keep its text in the record. Generated code is not the user's."""
        if not (is_main or path.endswith(".py")) or "torchinductor" in path or path.startswith(self.folder):
            return None
        with open(path, "rb") as stream:
            file = SourceFile(path, stream.read(), is_main=is_main)
        self.record.sources[path] = file.data
        self.record.main_file = self.record.main_file or (path if is_main else None)
        return file

    def own_modules(self) -> dict[str, ModuleType]:
        """Return the user's modules by name, and keep the text of those that were not seen to run."""
        found, sources = {}, self.record.sources
        home = os.path.dirname(self.record.main_file or self.folder) + os.sep
        for name, module in list(sys.modules.items()):
            stored = stored_attributes(module)
            path = str(stored.get("__file__"))
            is_own = path.startswith(home) and path.endswith(".py") and not is_library_file(path)
            if is_own and path not in sources:
                with suppress(OSError), open(path, "rb") as stream:
                    sources[path] = stream.read()
            if path in sources and stored.get("__name__") == name:
                found[name] = module
        return found

    def stack(self, frame: FrameType | None) -> Stack:
        """Return the user's statements that are running in a frame and its callers."""
        lines = []
        while frame:
            if (file := self.file_of(frame)) and (statement := file.by_line.get(frame.f_lineno)):
                lines.append((file.path, statement.first))
            frame = frame.f_back
        return tuple(reversed(dict.fromkeys(lines)))

    def is_hot(self, seconds: float) -> bool:
        """Return whether `seconds` is worth optimising: over 15 ms, and over 1.5% of the run so far."""
        return seconds > max(_HOT_SECONDS, _HOT_SHARE * self.now())

    def seconds_in(self, region: Region) -> float:
        """Return the time that a region has taken so far, or more if its lines call each other."""
        return sum(self.inclusive[region.file.path, line] for line in range(region.first, region.last + 1))


def import_unseen(name: str) -> Any:
    """Import a module of ours so that it neither runs nor displaces a module in the script's folder."""
    if isinstance(module := sys.modules.get(name), ModuleType):
        return module
    own_path, before = sys.path, set(sys.modules)
    sys.path = own_path[1:]
    try:
        return import_module(name)
    finally:
        sys.path = own_path
        for new in set(sys.modules) - before:
            if "." not in new and os.path.exists(os.path.join(own_path[0], f"{new}.py")):
                del sys.modules[new]
