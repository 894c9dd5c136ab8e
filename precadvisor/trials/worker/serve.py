"""The worker's end: runs the tasks that arrive on standard input."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from importlib import import_module
from typing import IO, Any

from precadvisor.backends import BACKENDS
from precadvisor.backends.base import Backend
from precadvisor.core.effects import GUARD_VARIABLE, refusing_effects
from precadvisor.core.units import describe_exception

GREETING = b"precadvisor worker\n"
_SECONDS_OF_GRACE = 3
# The path is replaced before any import, so nothing in the working directory can shadow a library.
# Its last folder holds the caller's copy of this package, which another copy must not shadow either.
_BOOTSTRAP = """
import sys
sys.path[:] = sys.argv[1:]
from importlib import machinery, util
spec = machinery.PathFinder.find_spec("precadvisor", sys.path[-1:])
spec.loader.exec_module(sys.modules.setdefault("precadvisor", util.module_from_spec(spec)))
from precadvisor.trials.worker import serve
serve.%s(*%a)
"""


def python_arguments(path: Sequence[str], function: str, *arguments: object) -> list[str]:
    """Return the arguments that make a new Python call a function of this module, with that import path."""
    return ["-c", _BOOTSTRAP % (function, arguments), *path]


def serve(kind: str, device_id: str | None, temporary_root: str | None) -> None:
    """Run a worker's main loop: read pickled tasks from stdin, and write their results to stdout."""
    cleaner = [sys.executable, *python_arguments(sys.path, "clean_up", temporary_root)]
    # The pipes move to private descriptors, so that a library that prints or reads cannot touch them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller, which then ends this process.
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # What a library starts joins this group, and is ended with it.
    replies.write(GREETING)
    replies.flush()
    backend = BACKENDS.get(kind) or Backend()
    threading.Thread(target=_start_quietly, args=(backend, device_id), daemon=True).start()

    def reply(kind: str, value: object = None) -> None:
        replies.write(pickle.dumps((kind, value)))
        replies.flush()

    waiting: queue.SimpleQueue[tuple[str, tuple[Any, ...], float]] = queue.SimpleQueue()
    tasks = import_module("precadvisor.trials.worker.tasks")
    threading.Thread(target=_receive, args=(requests, waiting, cleaner), daemon=True).start()
    while True:
        task, arguments, seconds = waiting.get()
        begun = False
        try:
            with _dying_after(seconds + _SECONDS_OF_GRACE), _guard():
                for result in getattr(tasks, task)(*arguments):
                    begun = True
                    reply("result", result)
        except Exception as error:
            reply(
                "raised" if begun or not backend.is_unusable(error) else "unable", describe_exception(error)
            )
        else:
            reply("done")


def _guard() -> AbstractContextManager[None]:
    """Return a context that blocks side effects of the user's code, such as writing files.

    It does nothing unless the environment variable named by `GUARD_VARIABLE` is set.
    """
    return refusing_effects(os.environ.get("TMPDIR")) if GUARD_VARIABLE in os.environ else nullcontext()


@contextmanager
def _dying_after(seconds: float) -> Iterator[None]:
    """Have the kernel end this process if the block takes that long.

    If the caller is killed while a library hangs with the interpreter's lock, nothing else can.
    """
    alarm = getattr(signal, "alarm", lambda seconds: 0)  # Windows has none.
    alarm(int(min(max(seconds, 1), 2**31 - 1)))
    try:
        yield
    finally:
        alarm(0)


def _start_quietly(backend: Backend, device_id: str | None) -> None:
    """Initialise the back end early, ignoring any error."""
    with suppress(Exception):  # A task that meets the same fault reports it.
        backend.start(device_id)


def _receive(requests: IO[bytes], waiting: queue.SimpleQueue[Any], cleaner: Sequence[str]) -> None:
    """Queue the caller's tasks. Once the caller has gone, start the clean-up process and exit."""
    try:
        while True:
            waiting.put(pickle.load(requests))
    except Exception as error:
        with suppress(OSError):  # These become the cause of death, if the caller is still there to read it.
            os.write(2, f"{describe_exception(error)}\n".encode())
    finally:
        # The caller has gone, so stop even in mid-trial.
        try:
            successor = None
            with suppress(OSError):
                successor = subprocess.Popen(
                    cleaner,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                )
            kill_descendants(os.getpid(), spare=successor.pid if successor else None)
        finally:
            os._exit(0)


def clean_up(temporary_root: str | None) -> None:
    """Remove the temporary folders and unfinished builds that a killed caller and its worker have left.

    It runs in a process that outlives both.
    """
    import tempfile

    from precadvisor.runners.builds import kept_builds, trim_builds
    from precadvisor.runners.scratch import sweep
    from precadvisor.trials.store import Store

    sys.stdin.read()  # It ends when the worker has died, and can write no more.
    tempfile.tempdir = temporary_root
    sweep()
    if not kept_builds():
        return
    with closing(Store()) as store, store.lock("measuring", 0) as has_turn:
        if has_turn:  # Otherwise whoever has it does the same when they finish.
            trim_builds()


def kill_descendants(worker: int, spare: int | None = None) -> None:
    """Kill the child processes, such as compilers, of the process whose id is `worker`.

    On POSIX its whole process group is killed, itself included. Elsewhere the process `spare` is left
    running.
    """
    if hasattr(os, "killpg"):
        with suppress(OSError):
            os.killpg(worker, signal.SIGKILL)
        return
    import psutil

    with suppress(psutil.Error):
        for process in psutil.Process(worker).children(recursive=True):
            with suppress(psutil.Error):
                if spare not in (process.pid, process.ppid()):  # A venv's Python may be only a launcher.
                    process.kill()
