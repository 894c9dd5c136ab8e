"""The cache of what libraries compile or convert, a folder for each build.

The least recently used builds are removed first. For files that are not kept, see `scratch.py`.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from precadvisor.core.digest import digest
from precadvisor.core.errors import Error
from precadvisor.core.setting import Setting
from precadvisor.core.units import format_bytes
from precadvisor.core.user_files import store_directory
from precadvisor.core.version import __version__
from precadvisor.runners.scratch import sweep, temporary_folder

LARGEST_BYTES = 4 * 2**30
_SPARE_BYTES = 2**30
_SECONDS_FILE = ".seconds"  # Written last, so a folder without it is unfinished.


class Build(NamedTuple):
    """A finished build."""

    folder: Path
    seconds: float  # How long it took to make.


class NoRoom(Error):
    """The error for a build that would fill the disk."""


def check_room(folder: Path, size: int) -> None:
    """Raise `NoRoom` unless a build of about that size leaves the folder's disk some room."""
    if (free := shutil.disk_usage(folder).free) < size + _SPARE_BYTES:
        raise NoRoom(
            f"a converted copy takes {format_bytes(size)}, and the store's disk has only "
            f"{format_bytes(free)} free; PRECADVISOR_CACHE_DIR moves the store"
        )


def _builds_folder() -> Path:
    """Return the folder of cached builds, inside the store's directory."""
    return store_directory() / "builds"


def build_name(library_version: str | None, setting: Setting, key: object) -> str:
    """Return the name of a build's folder, a hash of everything that the build depends on."""
    return digest(__version__, library_version, setting, key)


@contextmanager
def kept_or_temporary(name: str | None, make: Callable[[Path], None]) -> Iterator[Path]:
    """Yield the cached build of that name, or else a temporary one that `make` fills.

    The cache is not changed, so this needs no measuring lock. A name of None means that there is no build.
    """
    if name is None:
        yield Path()
    elif kept := _cached_build(_builds_folder() / name):
        yield kept.folder
    else:
        with temporary_folder() as folder:
            make(folder)
            yield folder


def is_kept(name: str) -> bool:
    """Return whether the cache holds a finished build of that name."""
    return _cached_build(_builds_folder() / name) is not None


def kept_builds() -> dict[Path, int]:
    """Return the size in bytes of each cached build, by folder, most recently used first."""
    with suppress(OSError):
        folders = sorted(_builds_folder().iterdir(), key=os.path.getmtime, reverse=True)
        return {
            folder: sum(map(os.path.getsize, filter(Path.is_file, folder.rglob("*")))) for folder in folders
        }
    return {}


def trim_builds() -> None:
    """Remove unfinished builds and those beyond the size limit. The caller must hold the measuring lock."""
    total = 0
    for folder, size in kept_builds().items():
        if total + size > LARGEST_BYTES or not os.path.exists(folder / _SECONDS_FILE):
            shutil.rmtree(folder, ignore_errors=True)
        else:
            total += size


def clear_builds() -> None:
    """Remove every cached build, and the temporary folders of dead processes."""
    sweep()
    shutil.rmtree(_builds_folder(), ignore_errors=True)
    if kept_builds():
        raise Error(f"the builds in {_builds_folder()} cannot be removed")


class Builds:
    """One question's access to the cache. It holds the measuring lock, so nobody else builds meanwhile."""

    def __init__(self, *, made_after: float = 0) -> None:
        """Open the cache of compiled kernels and models, ignoring those from before the time `made_after`."""
        self._made_after = made_after
        self._used: dict[str, Build] = {}
        self._temporary = ExitStack()

    def get(self, key: str, make: Callable[[Path], None]) -> Build:
        """Return the cached build of that name, calling `make` to fill its folder if there is none."""
        if key not in self._used:
            try:
                kept = _cached_build(_builds_folder() / key, self._made_after)
                self._used[key] = kept or _make_build(_builds_folder() / key, make)
            except OSError:  # A store that is full or read-only costs only the keeping.
                self._used[key] = _make_build(self._temporary.enter_context(temporary_folder()), make)
        return self._used[key]

    def close(self) -> None:
        """Remove the temporary builds, and trim the cache to its size limit."""
        self._temporary.close()
        if self._used:
            trim_builds()


def _cached_build(folder: Path, made_after: float = 0) -> Build | None:
    """Return the folder's build if it is finished and new enough, and mark it as recently used."""
    with suppress(OSError):  # A read-only store still serves.
        os.utime(folder)
    with suppress(OSError, ValueError):
        if (folder / _SECONDS_FILE).stat().st_mtime >= made_after:
            return Build(folder, float((folder / _SECONDS_FILE).read_text(encoding="utf-8")))
    return None


def _make_build(folder: Path, make: Callable[[Path], None]) -> Build:
    """Have `make` fill the folder afresh, and time it. A build that fails leaves nothing."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700, parents=True)  # A converted model holds the user's weights.
    start = time.perf_counter()
    try:
        make(folder)
        seconds = time.perf_counter() - start
        (folder / _SECONDS_FILE).write_text(repr(seconds), encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return Build(folder, seconds)
