"""The caller's end of a worker process, which contains every crash, hang and CUDA context."""

import getpass
import os
import pickle
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from precadvisor.core.errors import CannotStartError, DeadlineError, KilledError, WorkerError
from precadvisor.core.units import tidy_message
from precadvisor.runners.scratch import temporary_folder
from precadvisor.trials.fingerprint import library_search_path
from precadvisor.trials.worker.serve import GREETING, kill_descendants, python_arguments

# These come out of the one second that a call may take past its timeout.
_SECONDS_TO_DIE, _SECONDS_FOR_THREADS = 0.6, 0.1
_ENDED_FROM_OUTSIDE = (-9, -15)  # SIGKILL and SIGTERM.


def _python() -> str:
    """Return the Python interpreter to start workers with.

    In a frozen or embedding program, running sys.executable would start that program again.
    """
    if getattr(sys, "frozen", False):  # No other Python can import from its archive either.
        raise CannotStartError("this program is frozen, so it has no Python to measure with")
    if "python" in Path(sys.executable or "").name.lower():
        return sys.executable
    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    if found := shutil.which(name, path=Path(sys.exec_prefix, "bin")) or shutil.which(name):
        return found
    raise CannotStartError(f"this program embeds Python, and there is no {name} on PATH to measure with")


def _working_directory() -> str | None:
    """Return None to keep the caller's working directory, or the root if that has been deleted.

    Some libraries, and Python 3.13.0 itself, fail in a deleted directory.
    """
    try:
        os.getcwd()
    except OSError:
        return os.sep
    return None


def _environment(cleanup: ExitStack) -> dict[str, str]:
    """Return a worker's environment, with its own temporary folder, as libraries copy the model there."""
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    with suppress(OSError):
        folder = cleanup.enter_context(temporary_folder())
        environment |= dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(folder))
        # PyTorch's cache of compiled code stays where the user's own programs find it. Its precompiled
        # headers ignore the variable, hence the link.
        cache = Path(tempfile.gettempdir(), f"torchinductor_{_user_name()}")
        environment.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))
        if cache.is_dir():
            (folder / cache.name).symlink_to(cache)
    return environment


def _temporary_root() -> str | None:
    """Return the system's temporary folder, or None if it has no usable one."""
    with suppress(OSError):
        return tempfile.gettempdir()
    return None


def _user_name() -> str:
    """Return the user's name as PyTorch writes it in the name of its cache."""
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, ImportError, OSError):  # A container's user may have no name.
        return f"uid_{os.getuid()}" if hasattr(os, "getuid") else "unknown_user"


def _join(thread: threading.Thread, deadline: float) -> None:
    """Wait until the thread has ended, also as far as the operating system is concerned."""
    thread.join(max(deadline - time.monotonic(), 0))
    # Before Python 3.13 the system's thread outlives the join, and a fork just then draws a warning.
    while os.path.exists(f"/proc/self/task/{thread.native_id}") and time.monotonic() < deadline:
        time.sleep(1e-4)


class Worker:
    """A process that runs tasks in order. A task is a generator function in `tasks.py`."""

    def __init__(self, kind: str = "", device_id: str | None = None) -> None:
        """Start the process. It initialises the back end and the device while it is still importing."""
        path = [*library_search_path(), str(Path(__file__).parents[3])]
        command = [_python(), *python_arguments(path, "serve", kind, device_id, _temporary_root())]
        pipe, self._cleanup = subprocess.PIPE, ExitStack()
        try:
            self._process = subprocess.Popen(
                command,
                env=_environment(self._cleanup),
                cwd=_working_directory(),
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError as error:
            self._cleanup.close()
            raise CannotStartError(f"the worker process could not start: {error.strerror}") from None
        self._greeted = self._closed = False
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._last_words = b""
        # Pipes have no portable timeout, so a thread waits on each.
        self._threads = [
            threading.Thread(target=target, args=(stream,), daemon=True)
            for target, stream in (
                (self._write_requests, self._process.stdin),
                (self._read_replies, self._process.stdout),
                (self._read_log, self._process.stderr),
            )
        ]
        for thread in self._threads:
            thread.start()

    @property
    def alive(self) -> bool:
        """Whether the process is still running and has not been closed."""
        return not self._closed and self._process.poll() is None

    def start(self, task: str, *arguments: object, deadline: float) -> Iterator[Any]:
        """Send a task, and return an iterator over its results. Exhaust it before reading a later task's."""
        seconds = deadline - time.monotonic()
        self._requests.put(pickle.dumps((task, arguments, seconds), pickle.HIGHEST_PROTOCOL))
        return self._results(deadline)

    def close(self) -> None:
        """Kill the process and whatever it started, and remove its temporary folder."""
        if self._closed:  # By now the number may be another process's.
            return
        kill_descendants(self._process.pid)
        self._process.kill()
        self._requests.put(None)
        self._closed = True
        self._reap(_SECONDS_TO_DIE)  # No longer, as a process stuck in a driver call never ends.
        deadline = time.monotonic() + _SECONDS_FOR_THREADS
        for thread in self._threads:
            _join(thread, deadline)
        self._cleanup.close()

    def _reap(self, seconds: float) -> None:
        """Wait for the process to exit. Popen.wait would sleep for up to 50 ms longer than needed."""
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(1e-3)

    def _results(self, deadline: float) -> Iterator[Any]:
        """Yield a task's results. Raises a `WorkerError` if it fails, dies or passes the deadline."""
        while True:
            try:
                kind, value = self._replies.get(timeout=min(max(deadline - time.monotonic(), 0), 86400))
            except queue.Empty:
                kind, value = "late", None
            # If this process was suspended, the worker has ended itself, and no library has crashed.
            if kind == "late" or (kind == "died" and time.monotonic() > deadline):
                self.close()
                raise DeadlineError("the time ran out")
            if kind == "result":
                yield value
            elif kind == "done":
                return
            elif kind == "raised":
                raise WorkerError(value)
            elif kind == "unable":
                raise CannotStartError(value)
            else:
                self._replies.put((kind, value))  # Tasks queued behind this one meet the same end.
                raise self._death()

    def _death(self) -> WorkerError:
        """Clean up after the process has died, and return an error that names the cause."""
        self._reap(0.5)
        killed = not self._closed and self._process.returncode in _ENDED_FROM_OUTSIDE
        self.close()
        status = self._process.returncode
        cause = (status and status < 0 and signal.strsignal(-status)) or f"exit status {status}"
        last_words = tidy_message(self._last_words.decode(errors="replace"))
        kind = CannotStartError if not self._greeted else KilledError if killed else WorkerError
        return kind(f"the worker process died ({cause})" + (f": {last_words}" if last_words else ""))

    def _write_requests(self, stream: IO[bytes]) -> None:
        """Write queued requests to the worker's pipe, until a None arrives or the pipe breaks."""
        with suppress(OSError), stream:
            while (request := self._requests.get()) is not None:
                stream.write(request)
                stream.flush()

    def _read_replies(self, stream: IO[bytes]) -> None:
        """Skip output up to the worker's greeting, then queue its replies, and "died" when they end."""
        with suppress(Exception), stream:
            # Skips whatever a sitecustomize printed before the worker took over its output.
            while (line := stream.readline()) and not line.endswith(GREETING):
                pass
            self._greeted = bool(line)
            while True:
                self._replies.put(pickle.load(stream))
        self._replies.put(("died", None))

    def _read_log(self, stream: IO[bytes]) -> None:
        """Keep the last line that the worker wrote to stderr, to explain a crash."""
        with suppress(OSError), stream:
            while line := stream.readline(4096):
                if line.strip():
                    self._last_words = line
