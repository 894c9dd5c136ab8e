"""Locates and reads the data that ships with the package."""

import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from precadvisor.core.memo import memoised
from precadvisor.core.user_files import store_file

_PACKAGE = Path(__file__).parents[1]
# A wheel holds probes/ and database/ inside the package; a checkout has them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "database").is_dir() else _PACKAGE.parent
DATABASE = _ROOT / "database"
PROBES = _ROOT / "probes"


@cache
def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file that ships with the package.

    If the user has a cache of measurements, the result is cached there as JSON, as tomllib is slow to import.
    """
    text = path.read_text(encoding="utf-8")
    if not os.path.exists(store_file()):
        return _parse_toml(text)
    table: dict[str, Any] = memoised(f"{path.parent.name}-{path.stem}", text, lambda: _parse_toml(text))
    return table


def _parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML with tomllib, or with tomli before Python 3.11."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    return tomllib.loads(text)
