"""Locates the user's cache, config and data folders, and writes files in them."""

import os
import sys
from contextlib import suppress
from pathlib import Path

NOWHERE = Path(os.devnull)  # Nothing exists, or can be made, below it.
_XDG_DEFAULTS = {"cache": "~/.cache", "config": "~/.config", "data": "~/.local/share"}


def user_directory(kind: str, variable: str = "") -> Path:
    """Return precadvisor's per-user "cache", "config" or "data" folder.

    If the environment variable named `variable` is set, return the folder in it instead.
    """
    with suppress(RuntimeError):  # The user has no home folder.
        if chosen := os.environ.get(variable):
            return Path(chosen).expanduser()
        if sys.platform == "linux":  # platformdirs would give the same, but it slows a stored answer.
            base = os.environ.get(f"XDG_{kind.upper()}_HOME", "")
            return Path(base if os.path.isabs(base) else _XDG_DEFAULTS[kind], "precadvisor").expanduser()
        import platformdirs

        folder: Path = getattr(platformdirs, f"user_{kind}_path")("precadvisor", appauthor=False)
        return folder.expanduser()
    return NOWHERE


def store_directory() -> Path:
    """Return the folder of the stored measurements and builds."""
    return user_directory("cache", "PRECADVISOR_CACHE_DIR")


def store_file() -> Path:
    """Return the path of the SQLite file that caches measurements."""
    return store_directory() / "store.sqlite"


def replace_file(path: Path, text: str) -> None:
    """Write a text file atomically, so that no reader ever sees half of it."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("x", encoding="utf-8", newline="\n") as file:
            file.write(text)
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()
