"""Temporary and draft folders that do not outlast their process, even when it is killed.

They hold copies of the user's weights. The owner of each keeps a lock on it, which the system releases when
the owner dies, and `sweep` removes those whose lock is free. The lock is SQLite's, which is portable.
"""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

_PREFIX = "precadvisor-"
_LOCK, _CONTENT = "lock", "tmp"
# Written once the lock is held. It may name another folder, in which the owner has a draft.
_MARK = "owned"


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield a new folder that only this user can read, in the system's temporary folder."""
    with _owned_folder(Path(tempfile.gettempdir()), _PREFIX) as folder:
        yield folder


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Yield a temporary folder hidden in `parent`, for files to be written and then renamed into place.

    Whatever is still there when the block ends is removed.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # This one only tells a later sweep where to look.
            stack.enter_context(_owned_folder(Path(tempfile.gettempdir()), _PREFIX, parent.absolute()))
        yield stack.enter_context(_owned_folder(parent, f".{_PREFIX}"))


def sweep() -> None:
    """Remove the temporary and draft folders of this user's processes that have died."""
    with suppress(OSError):
        _sweep(Path(tempfile.gettempdir()), _PREFIX)


@contextmanager
def _owned_folder(parent: Path, prefix: str, drafts_in: Path | None = None) -> Iterator[Path]:
    """Yield a new folder that is locked while in use, and removed afterwards.

    `drafts_in` names another folder in which to look for leftovers if this process is killed.
    """
    _sweep(parent, prefix)
    folder, owner = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).absolute(), os.getpid()
    lock = ExitStack()
    try:
        with suppress(sqlite3.Error):  # On a file system without locks, the folder is never swept.
            lock.enter_context(_locked(folder))
            (folder / _MARK).write_bytes(os.fsencode(drafts_in or ""))
        (folder / _CONTENT).mkdir()
        yield folder / _CONTENT
    finally:
        if os.getpid() == owner:  # A forked child leaves the folder to its parent.
            _remove(folder, lock)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, or raise `sqlite3.Error` if another process holds it."""
    with closing(sqlite3.connect(folder / _LOCK, timeout=0, check_same_thread=False)) as lock:
        lock.execute("PRAGMA journal_mode = OFF")
        lock.execute("BEGIN EXCLUSIVE")
        yield


def _remove(folder: Path, lock: ExitStack) -> None:
    """Remove a temporary folder and release its lock.

    The lock file goes last, so that a later clean-up can finish if this one is interrupted.
    """
    with lock:  # Windows cannot remove the lock's file while it is open.
        shutil.rmtree(folder / _CONTENT, ignore_errors=True)
    if not os.path.lexists(folder / _CONTENT):
        shutil.rmtree(folder, ignore_errors=True)


def _sweep(parent: Path, prefix: str) -> None:
    """Remove this user's folders in `parent` that have the prefix, and whose owner has died."""
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError, ValueError, sqlite3.Error), ExitStack() as lock:
            if folder.is_symlink() or (hasattr(os, "getuid") and folder.stat().st_uid != os.getuid()):
                continue
            drafts_in = os.fsdecode((folder / _MARK).read_bytes())
            if (folder / _LOCK).is_file():
                lock.enter_context(_locked(folder))
                if drafts_in:
                    _sweep(Path(drafts_in), f".{_PREFIX}")
                _remove(folder, lock)
