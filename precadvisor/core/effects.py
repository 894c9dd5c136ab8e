"""Recognises the outside effects of the user's code among Python's audit events, and refuses them.

It guards against accidents, and is no sandbox: a compiled extension that opens a file itself is not seen.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

from precadvisor.core.library_files import is_library_file

# With this variable set, a worker guards all that it runs, and not only a target of `tune`.
GUARD_VARIABLE = "PRECADVISOR_GUARD_WORKERS"
READS, WRITES, CONNECTS, STARTS = "reads a file", "writes a file", "uses the network", "starts a process"
_CHANGES = "chmod chown link mkdir remove rename rmdir symlink truncate utime"
EFFECTS = {
    "open": READS,
    **dict.fromkeys((*(f"os.{name}" for name in _CHANGES.split()), "shutil.rmtree"), WRITES),
    "sqlite3.connect": WRITES,
    **{f"socket.{name}": CONNECTS for name in ("bind", "connect", "getaddrinfo", "sendmsg", "sendto")},
    **{f"os.{name}": STARTS for name in ("exec", "fork", "forkpty", "posix_spawn", "spawn", "system")},
    **dict.fromkeys(("subprocess.Popen", "os.startfile", "_winapi.CreateProcess"), STARTS),
}
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
# What these do is a library's own business: importing, compiling, keeping caches and counting cores.
_HOUSEKEEPERS = (
    *("importlib.", "_frozen_importlib", "linecache.", "platform.", "ctypes.util.", "threadpoolctl."),
    *(
        "cupy.cuda.",
        "cupy_backends.",
        "cupy._environment.",
        "cuda.",
        "jax._src.",
        "numba.",
        "triton.",
        "torch._inductor.",
    ),
    *("torch._dynamo.", "torch.utils.cpp_extension.", "joblib.externals.loky.backend.context."),
    *("tempfile._get_default_tempdir", "matplotlib.font_manager."),
)
# Functions that hand a path to compiled code, which raises no event.
_SILENT_WRITERS = {"torch.serialization": "_open_zipfile_writer_file", "cv2": "imwrite"}
_guards: list[str | None] = []  # For each `refusing_effects` that is open, the folder that it spares.


class Refused(PermissionError):
    """Raised in the user's code in place of an outside effect."""


def effect_of(event: str, arguments: tuple[Any, ...]) -> str | None:
    """Name the side effect of a Python audit event, such as "writes a file", or return None for none."""
    if event == "open":
        path, _, flags = arguments
        if isinstance(path, int) or os.fsdecode(path).startswith((os.devnull, "/proc/", "/sys/", "/dev/std")):
            return None
        return WRITES if flags & _WRITING_FLAGS else READS
    if event == "sqlite3.connect" and arguments[0] in (":memory:", ""):
        return None
    if event == "os.mkdir" and os.path.isdir(arguments[0]):
        return None
    return EFFECTS.get(event)


def is_housekeeping(frame: FrameType) -> bool:
    """Return whether a stack frame is library code that imports, compiles or caches, whose I/O is allowed."""
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}".startswith(_HOUSEKEEPERS)


@contextmanager
def refusing_effects(spared_folder: str | None = None) -> Iterator[None]:
    """Make file writes, network connections and new processes in the user's code raise `Refused`.

    Writes inside `spared_folder` are allowed.
    """
    _install_hook()
    for module, name in _SILENT_WRITERS.items():
        if module in sys.modules:
            _announce_writes(module, name)
    _guards.append(spared_folder and os.path.realpath(spared_folder) + os.sep)
    try:
        yield
    finally:
        _guards.pop()


@cache
def _install_hook() -> None:
    """Install, once and for good, the Python audit hook that blocks side effects of the user's code."""
    sys.addaudithook(_refuse)


@cache
def _announce_writes(module: str, name: str) -> None:
    """Patch `module.name`, which writes to the path in its first argument, to raise an "open" audit event."""
    write = getattr(sys.modules[module], name, None)

    def announced(path: Any, *args: Any, **kwargs: Any) -> Any:
        sys.audit("open", path, "w", os.O_WRONLY)
        return write(path, *args, **kwargs)  # type: ignore[misc]

    if write:
        setattr(sys.modules[module], name, announced)


def _refuse(event: str, arguments: tuple[Any, ...]) -> None:
    """Raise `Refused` if an audit event is a file write, network use or process start by the user's code.

    It does nothing outside a `refusing_effects` context.
    """
    if event not in EFFECTS or not _guards or (effect := effect_of(event, arguments)) in (None, READS):
        return
    if effect == WRITES and _is_spared(event, arguments):
        return
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_housekeeping(frame):
        # A library's function may itself be the target, and then `pass_to` has called it.
        is_users = not is_library_file(frame.f_code.co_filename) or frame.f_code.co_name == "pass_to"
        if is_users and frame.f_code.co_filename != "<string>":  # A worker is started by `python -c`.
            raise Refused(f"it {effect}, and tuning would do that many times; move that out of it")
        frame = frame.f_back


def _is_spared(event: str, arguments: tuple[Any, ...]) -> bool:
    """Return whether every path that an audit event changes is in the folder where writes are allowed."""
    folder = _guards[-1]
    paths = arguments[: 2 if event in ("os.rename", "os.link", "os.symlink") else 1]
    if event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1):
        return True  # Relative to an open folder, as in `shutil.rmtree`, whose own event came first.
    return bool(folder) and all(
        not isinstance(path, int) and (os.path.realpath(os.fsdecode(path)) + os.sep).startswith(str(folder))
        for path in paths
    )
