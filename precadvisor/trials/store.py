"""Keeps measurements between runs, in SQLite. A store that cannot be used never stops an answer."""

import json
import math
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.core.devices import Device
from precadvisor.core.errors import Error
from precadvisor.core.restore import restore
from precadvisor.core.results import Finding
from precadvisor.core.trial import Trial
from precadvisor.core.units import tidy_message
from precadvisor.core.user_files import NOWHERE, store_file

FORMAT_VERSION = 1
PASSING = "passing-"  # The prefix of the kinds of entry that are only kept for a short time.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    kind TEXT NOT NULL, scope TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, created REAL NOT NULL,
    PRIMARY KEY (kind, scope, key)
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_LEAST_WAIT, _MOST_WAIT = 0.2, 2.0  # Seconds, for a store that another program has locked.
_POLL_SECONDS = 0.05
_DECODER = json.JSONDecoder(parse_constant=lambda name: None)  # Our own JSON never holds NaN.
_ROW_DAMAGE = (TypeError, ValueError, LookupError, OverflowError, RecursionError)
# The fields that each kind of entry must have, and their types.
_FIELDS: dict[str, dict[str, Any]] = {
    "devices": {"devices": list[Device], "findings": list[Finding]},
    "peaks": {"device": Device, "findings": list[Finding]},
    "library": {"version": str | None, "path": str | None, "modified": int | None, "kinds": list[str] | None},
    "trial": {
        "workload": Mapping[str, Any],
        "library": str,
        "precision": str,
        "sample": list[Any],
        "fingerprint": str,
        "seconds": float | None,
    },
}


class Entry(NamedTuple):
    """A stored value, and when it was stored, in seconds since the epoch."""

    value: Any
    created: float


class _UnusableError(Exception):
    """The store cannot be used, for a reason that SQLite does not report."""


# SQLite's message may quote damaged text, which Python then fails to decode.
_FAULTS = (OSError, sqlite3.Error, UnicodeDecodeError, _UnusableError)


class Store:
    """A persistent map from (kind, scope, key) to JSON values.

    The file is opened at the first use. After a failure an in-memory store takes over, and `problem` says
    why.
    """

    def __init__(self, seconds_left: Callable[[], float] = lambda: math.inf) -> None:
        """Work out the store's path. The database is not opened until it is needed."""
        self.path = store_file()
        self.problem: Finding | None = None
        self._seconds_left = seconds_left
        self._db: sqlite3.Connection | None = None
        self._opened: int | None = None  # Which file was at the path.

    def close(self) -> None:
        """Close the SQLite connection, if one was opened."""
        if self._db:
            self._db.close()

    def get(self, kind: str, scope: str, key: str = "") -> Entry | None:
        """Return the entry under a key, or None if it is missing or damaged."""
        found = self._select(kind, "AND scope = ? AND key = ?", scope, key)
        return found[0] if found else None

    def entries(self, kind: str, scope: str | None = None) -> list[Entry]:
        """List the entries of a kind, in one scope or in all, oldest first."""
        if scope is None:
            return self._select(kind, "ORDER BY created")
        return self._select(kind, "AND scope = ? ORDER BY created", scope)

    def put(self, kind: str, scope: str, key: str, value: Any) -> None:
        """Store a JSON value, replacing any under the same key."""
        self._run(
            "REPLACE INTO entries VALUES (?, ?, ?, ?, ?)", kind, scope, key, json.dumps(value), time.time()
        )

    def forget(self, kind: str, *, before: float) -> None:
        """Delete the entries of a kind that were stored before a time."""
        self._run("DELETE FROM entries WHERE kind = ? AND created < ?", kind, before)

    def clear(self) -> None:
        """Delete every entry. Raises `Error` if the file cannot be used."""
        self._run("DELETE FROM entries")
        self._run("VACUUM")
        if self.problem and self.problem.rule == "store-unavailable":
            raise Error(self.problem.message)

    @contextmanager
    def lock(self, name: str, wait_seconds: float) -> Iterator[bool]:
        """Hold a named lock across processes and threads. Yield False if it is still taken after the wait.

        SQLite's file lock is portable, and the system releases it when its holder dies.
        """
        with ExitStack() as stack:
            try:
                self._make_folder()
                db = sqlite3.connect(self.path.with_name(f"{name}.lock"), timeout=0)
                free = _acquire(stack.enter_context(closing(db)), time.monotonic() + wait_seconds)
            except _FAULTS:
                free = True  # With nowhere to put the lock, go ahead without it.
            yield free

    @property
    def _wait_seconds(self) -> float:
        """How long to wait for a locked store: half of the time left, so the rest can go to measuring."""
        return min(max(self._seconds_left() / 2, _LEAST_WAIT), _MOST_WAIT)

    def _make_folder(self) -> None:
        """Create the store's folder, or raise `_UnusableError` if there is no home folder."""
        if self.path.parent == NOWHERE:
            raise _UnusableError("there is no home folder")
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def _open(self) -> sqlite3.Connection:
        """Open the file, creating its table if it is new."""
        self._make_folder()
        self._opened = _file_number(self.path)
        db = sqlite3.connect(self.path, timeout=self._wait_seconds, isolation_level=None)
        try:
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT_VERSION:
                raise _UnusableError("a newer release of precadvisor wrote it")
            if version < FORMAT_VERSION:
                db.executescript(_SCHEMA)
        except BaseException:
            db.close()
            raise
        return db

    def _select(self, kind: str, condition: str, *values: str) -> list[Entry]:
        """Return the undamaged entries of a kind that meet an SQL condition."""
        columns = "CAST(value AS BLOB), CAST(created AS REAL)"
        rows = self._run(f"SELECT {columns} FROM entries WHERE kind = ? {condition}", kind, *values)
        entries = []
        for text, created in rows:
            with suppress(*_ROW_DAMAGE):  # A damaged row counts as a missing one.
                value = _DECODER.decode(str(text, "utf-8"))
                _check_value(kind.removeprefix(PASSING), value)
                entries.append(Entry(value, float(created)))
        return entries

    def _run(self, statement: str, *values: object) -> list[Any]:
        """Run an SQL statement and return its rows, repairing or replacing the store if that fails."""
        try:
            self._db = self._db or self._open()
            self._db.execute(f"PRAGMA busy_timeout = {self._wait_seconds * 1000:.0f}")
            return self._db.execute(statement, values).fetchall()
        except _FAULTS as error:
            # A store that is full or read-only still has its measurements to give.
            readable = self._readable_rows()
            self.close()
            self._db = self._repair(error) or self._open_in_memory(error)
        with suppress(*_FAULTS):
            self._db.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, ?)", readable)
            return self._db.execute(statement, values).fetchall()
        return []

    def _readable_rows(self) -> list[Any]:
        """Return the rows that can still be read from a failing store."""
        with suppress(*_FAULTS):
            if self._db:
                self._db.execute("PRAGMA busy_timeout = 0")
                return self._db.execute("SELECT * FROM entries").fetchall()
        return []

    def _repair(self, error: Exception) -> sqlite3.Connection | None:
        """Rename a corrupt database file and return a connection to a new one.

        Return None if `error` does not point to a corrupt or replaced file, or if the repair fails.
        """
        # While another caller replaces the file, the old one can fail in any way.
        if not _means_corrupt(error) and self._opened in (None, _file_number(self.path)):
            return None
        with suppress(*_FAULTS), self.lock("repairing", self._wait_seconds) as free:
            # Another caller may have replaced it, and theirs must not be set aside too.
            if free and _is_corrupt(self.path, self._wait_seconds):
                aside = self.path.with_name(f"store.corrupt-{time.time_ns()}.sqlite")
                self.path.rename(aside)
                message = f"The store was corrupt ({_reason(error)}). It is kept as {aside.name}"
                self.problem = Finding("store-corrupt", "warning", f"{message}, beside a new one.")
            return self._open()
        return None

    def _open_in_memory(self, error: Exception) -> sqlite3.Connection:
        """Open a store in memory, and record in `problem` why the file cannot be used."""
        self.problem = Finding(
            "store-unavailable",
            "warning",
            f"The store cannot be used ({_reason(error)}), so measurements are not kept.",
            "Set PRECADVISOR_CACHE_DIR to another folder, which you can write to.",
        )
        db = sqlite3.connect(":memory:", isolation_level=None)
        db.executescript(_SCHEMA)
        return db


def _check_value(kind: str, value: Any) -> None:
    """Raise one of `_ROW_DAMAGE` unless a stored value has the fields of its kind."""
    for name, hint in _FIELDS.get(kind, {}).items():
        restore(hint, value[name])
    if kind == "trial":
        restore(Trial, value)
        restore(str, value["workload"]["name"])
        restore(str | None, value.get("variant"))
    elif kind == "library":
        restore(str, value.get("fault", ""))
        if bool(value["kinds"]) != bool(value["version"]):
            raise ValueError("an installed library has both a version and kinds of device")


def _file_number(path: Path) -> int | None:
    """Return the file's inode number, or None if there is no file."""
    with suppress(OSError):
        return path.stat().st_ino
    return None


def _acquire(lock: sqlite3.Connection, deadline: float) -> bool:
    """Try to take the lock until the deadline, and return whether it was taken.

    It polls, because SQLite's own wait ignores Ctrl-C.
    """
    while True:
        try:
            lock.execute("PRAGMA journal_mode = OFF")  # A full disk has no room for a journal.
            lock.execute("BEGIN EXCLUSIVE")
            return True
        except sqlite3.OperationalError as error:
            if "locked" not in str(error):
                raise
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)


def _reason(error: Exception) -> str:
    """Return a short cause of a failure, for a message."""
    if isinstance(error, UnicodeDecodeError):
        return "malformed database schema"
    return tidy_message((isinstance(error, OSError) and error.strerror) or str(error))


def _means_corrupt(error: Exception) -> bool:
    """Return whether an error shows a corrupt file, rather than one that is locked, full or read-only."""
    if isinstance(error, sqlite3.OperationalError):  # Most of these mean locked, full or read-only.
        return str(error).startswith(("no such table", "no such column", "unsupported file format"))
    return type(error) in (sqlite3.DatabaseError, UnicodeDecodeError)


def _is_corrupt(path: Path, wait_seconds: float) -> bool:
    """Return whether the file fails SQLite's integrity check or lacks our table."""
    with closing(sqlite3.connect(path, timeout=wait_seconds)) as db:
        try:
            if db.execute("PRAGMA user_version").fetchone()[0]:  # A new one has no table yet.
                db.execute("SELECT kind, scope, key, value, created FROM entries LIMIT 0")
            return db.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]
        except _FAULTS as error:
            return _means_corrupt(error)
