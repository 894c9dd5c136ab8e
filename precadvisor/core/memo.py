"""Keeps small JSON results between processes, so that a stored answer can skip a slow import."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from precadvisor.core.digest import digest
from precadvisor.core.reading import parse_json, read_system_file
from precadvisor.core.user_files import replace_file, store_directory
from precadvisor.core.version import __version__


def memoised(name: str, source: str, compute: Callable[[], Any]) -> Any:
    """Return what `compute` gave for this source text in this release, calling it only if that is not kept.

    The latest result under each name is kept in the cache folder. A damaged one is computed again.
    """
    path = store_directory() / "memos" / f"{name}.json"
    with suppress(ValueError, TypeError):
        key, result = parse_json(read_system_file(path))
        if key == digest(__version__, source, result):
            return result
    result = compute()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, json.dumps([digest(__version__, source, result), result]))
    return result
