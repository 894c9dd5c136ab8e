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
    """Return the result of `compute()`, cached on disk as JSON under `name`.

    It is computed again if the text `source` or precadvisor's version has changed, or the file is damaged.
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
