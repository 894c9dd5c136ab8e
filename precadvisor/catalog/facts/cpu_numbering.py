"""What a CPU's product number, or a cloud instance's name, says of it."""

import difflib
import re
from typing import Any

from precadvisor.catalog.facts.cpus import Core, known_cores
from precadvisor.core.resources import DATABASE, read_toml

_PATH = DATABASE / "cpu_numbering.toml"
_SLIP = 0.75  # One wrong letter in four.


def core_by_number(name: str) -> Core | None:
    """Return the core design that a CPU's model number or a cloud instance's name implies, or None."""
    design, _ = _first("design", name)
    return known_cores()[design["core"]] if design else None


def chip_by_number(name: str) -> Core | None:
    """Return the core design that a CPU's model number or a cloud instance's name implies, or None.

    Unlike `core_by_number`, it sets the core count, clock and bandwidth to those usual for that model.
    """
    design, _ = _first("design", name)
    if not design:
        return None
    core, (size, groups), (platform, _) = (
        known_cores()[design["core"]],
        _first("size", name),
        _first("platform", name),
    )
    count = size["cores"] * int(groups.get("count", 1)) // design.get("threads", 1) if size else core.cores
    return core._replace(
        cores=max(count, 1),
        vector={precision: rate * design.get("vector_share", 1) for precision, rate in core.vector.items()},
        ghz=platform.get("ghz", core.ghz),
        gb_per_second=platform.get("gb_per_second", core.gb_per_second),
    )


def is_written_like_a_cpu(name: str) -> bool:
    """Return whether a name looks like a CPU's, even with a small typing error."""
    table, text = read_toml(_PATH), _tidy(name)
    has_its_word = any(difflib.get_close_matches(word, table["words"], 1, _SLIP) for word in text.split())
    return has_its_word or re.search(table["form"], text) is not None


def _tidy(name: str) -> str:
    """Put a name in lower case, with single spaces and no trademark signs."""
    return re.sub(r"(\((r|tm)\)|[®™\s_-])+", " ", name.lower()).strip()


def _first(table: str, name: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the first row of a table in cpu_numbering.toml whose regex matches a CPU's name.

    Also return the match's named groups. Both are empty if no row matches.
    """
    text = _tidy(name)
    matches = ((row, re.search(row["pattern"], text)) for row in read_toml(_PATH)[table])
    return next(((row, found.groupdict()) for row, found in matches if found), ({}, {}))
