"""Starts the script as Python would, with the watching added, and waits for it."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from precadvisor.core.templates import render_template
from precadvisor.scripts.record import RECORD_FILE, Record

_STOPPING_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


def watch(arguments: Sequence[str], folder: Path) -> tuple[int, Record]:
    """Run `python ARGUMENTS` under the profiler, and return its shell exit status and the recorded data.

    `folder` receives the start-up hook, the recorded data and the snapshots of the script's variables.
    """
    own_path, here = os.environ.get("PYTHONPATH"), Path(__file__)
    values = {"own_path": ascii(own_path), "package_folder": ascii(str(here.parents[2]))}
    start = render_template(here.with_name("watching") / "sitecustomize.py.tmpl", **values)
    (folder / "sitecustomize.py").write_text(start, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), own_path]))}
    # Without a terminal, a signal may come to us alone or to our whole group. The script must get it once.
    is_apart = os.name == "posix" and _foreground_group() is None
    command = [sys.executable, *arguments]
    script = subprocess.Popen(command, env=environment, close_fds=False, start_new_session=is_apart)
    with _passing_signals_to(script, is_apart=is_apart):
        status = script.wait()
    record, now = Record(), time.time()
    with suppress(FileNotFoundError):  # It ended at once, by a signal or by `os._exit`.
        record = pickle.loads((folder / RECORD_FILE).read_bytes())
    record.exit_seconds = max(now - (record.ended_at or now), 0)
    return (128 - status if status < 0 else status), record


def _foreground_group() -> int | None:
    """Return the process group that this terminal's Ctrl-C goes to, or None if there is no terminal."""
    with suppress(OSError, AttributeError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno())
    return None


@contextmanager
def _passing_signals_to(script: subprocess.Popen[bytes], *, is_apart: bool) -> Iterator[None]:
    """Within the block, forward SIGINT, SIGTERM and SIGHUP to the script instead of stopping here.

    `is_apart` means that the script has its own process group, all of which gets the signal.
    """

    def pass_on(number: int, frame: object) -> None:
        with suppress(ProcessLookupError):
            if is_apart:
                os.killpg(script.pid, number)
            elif number != signal.SIGINT or (os.name == "posix" and _foreground_group() != os.getpgrp()):
                script.send_signal(number)

    can_handle = threading.current_thread() is threading.main_thread()
    heeded = [each for each in _STOPPING_SIGNALS if can_handle and signal.getsignal(each) != signal.SIG_IGN]
    before = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
