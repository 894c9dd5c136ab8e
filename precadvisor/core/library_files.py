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
    return "-packages" in path or path.startswith(_STDLIB) or _is_installed_package(os.path.dirname(path))


@cache
def _is_installed_package(folder: str) -> bool:
    """Return whether a folder is in a package beside pip's metadata, as `pip install --target` leaves it."""
    outer = os.path.dirname(folder)
    if outer == folder or not os.path.isfile(os.path.join(folder, "__init__.py")):
        return False
    # A namespace package, such as mpl_toolkits, has no __init__.py.
    return any(map(_holds_metadata, (outer, os.path.dirname(outer)))) or _is_installed_package(outer)


def _holds_metadata(folder: str) -> bool:
    """Return whether pip has installed packages into a folder."""
    with suppress(OSError):
        return any(name.endswith(".dist-info") for name in os.listdir(folder))
    return False
