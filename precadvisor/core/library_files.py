"""Tells the source files of libraries from the user's own."""

import os
import sysconfig
from contextlib import suppress
from functools import cache

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = sysconfig.get_path("stdlib")


def is_library_file(path: str) -> bool:
    """Return whether a file is part of Python, of an installed package or of precadvisor."""
    return path.startswith((_PACKAGE, "<frozen")) or is_installed(path)


def is_installed(path: str) -> bool:
    """Return whether a file is part of Python or of an installed package."""
    if "-packages" in path or path.startswith(_STDLIB):
        return True
    folder, name = os.path.split(path)
    return _is_installed_package(folder) or name in _installed_files(folder)


@cache
def _installed_files(folder: str) -> frozenset[str]:
    """Return the relative paths of the files that pip installed into a folder, from its RECORD files."""
    found: set[str] = set()
    for name in _metadata_in(folder):
        with suppress(OSError), open(os.path.join(folder, name, "RECORD"), "rb") as record:
            found.update(os.fsdecode(line).partition(",")[0] for line in record)
    return frozenset(found)


@cache
def _is_installed_package(folder: str) -> bool:
    """Return whether a folder is part of a pip-installed package, judging by a .dist-info folder beside that.

    This recognises packages outside site-packages, as from `pip install --target`.
    """
    outer = os.path.dirname(folder)
    if outer == folder or not os.path.isfile(os.path.join(folder, "__init__.py")):
        return False
    # A namespace package, such as mpl_toolkits, has no __init__.py.
    return any(map(_metadata_in, (outer, os.path.dirname(outer)))) or _is_installed_package(outer)


def _metadata_in(folder: str) -> list[str]:
    """List the metadata folders of the packages that pip has installed into a folder."""
    with suppress(OSError):
        return [name for name in os.listdir(folder) if name.endswith(".dist-info")]
    return []
