"""Recorded measurements: those in database/records/, and those that the user has added.

A file is JSON Lines. Its first line describes the device, and each other line is one workload's times.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.core.devices import Device
from precadvisor.core.digest import digest
from precadvisor.core.errors import BadInput
from precadvisor.core.memo import memoised
from precadvisor.core.reading import parse_json, read_text
from precadvisor.core.resources import DATABASE
from precadvisor.core.restore import restore
from precadvisor.core.setting import Setting
from precadvisor.core.units import printable
from precadvisor.core.user_files import user_directory

FORMAT_VERSION = 1
LARGEST_BYTES = 64 * 2**20
# What reading or using a damaged file raises.
DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError)


class Record(NamedTuple):
    """The times of one workload on one device, for each setting that was measured."""

    device: Device
    product: str | None  # The database's name for the device.
    workload: Mapping[str, Any]
    times: Mapping[Setting, float]
    source: str
    relative: bool  # Only the ratios between the times are known.


def user_folder() -> Path:
    """Return the folder that holds the recorded timings that the user has added."""
    return user_directory("data", "PRECADVISOR_DATA_DIR") / "records"


def record_files() -> list[Path]:
    """List the files of recorded timings. The user's come first, so that they take priority over ours."""
    return [*sorted(user_folder().glob("*.jsonl")), *sorted((DATABASE / "records").glob("*.jsonl"))]


def records(family: str, kind: str) -> list[Record]:
    """Return the recorded timings of a workload family, from the files that mention this kind of device."""
    found: list[Record] = []
    for path in record_files():
        with suppress(*DAMAGE):  # A damaged file costs only its own records. `precadvisor records` names it.
            found += _records_in(path, path.stat().st_mtime_ns, family, kind)
    return found


def read_records(path: Path) -> Iterator[Record]:
    """Read all the recorded timings in a JSON Lines file, as one `Record` for each workload.

    A faulty file raises one of the exceptions in `DAMAGE`, which names the first faulty line.
    """
    return _parse(path, _read_text(path), "")


def read_lines(path: Path) -> list[Any]:
    """Parse each non-blank line of a JSON Lines file of timings, without validating or dropping fields."""
    return [parse_json(line) for _, line in _numbered_lines(_read_text(path))]


@cache
def _records_in(path: Path, modified: int, family: str, kind: str) -> list[Record]:
    """Return a file's timings of one workload family, or none if it does not mention the device `kind`.

    `modified` is only part of the cache's key.
    """
    text = _read_text(path)
    # Searching for the names first avoids parsing most files, which would slow a stored answer.
    return list(_parse(path, text, family)) if f'"{kind}"' in text and f'"{family}"' in text else []


def _read_text(path: Path) -> str:
    """Read a file of recorded timings. One outside our database must be a regular file of limited size."""
    if path.is_relative_to(DATABASE):
        return path.read_text(encoding="utf-8")
    if not path.is_file():  # Opening a pipe can block for ever.
        raise BadInput("it is not a regular file")
    with path.open("rb") as file:
        return read_text(file, LARGEST_BYTES, "a file of records")


def _numbered_lines(text: str) -> list[tuple[int, str]]:
    """Return the lines that are not blank, each with its line number."""
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _parse(path: Path, text: str, family: str) -> Iterator[Record]:
    """Parse a file's text into recorded timings of one workload family, or of all if `family` is empty."""
    lines = _numbered_lines(text)
    if path.is_relative_to(DATABASE):
        header = json.loads(lines[0][1])
    else:
        header = memoised(f"records-{digest(str(path))}", text, lambda: _validate(lines))
        if "fault" in header:
            raise BadInput(header["fault"])
    device = restore(Device, header["device"])
    device = replace(device, name=printable(device.name))
    product = header["product"] and printable(header["product"])
    for row in (json.loads(line) for _, line in lines[1:] if family in line):
        if family in ("", row["family"]):
            source = printable(row.get("source") or header.get("source") or "")
            times = {Setting.parse(*setting): float(seconds) for *setting, seconds in row["times"]}
            yield Record(device, product, row["workload"], times, source, bool(row.get("relative")))


def _validate(lines: list[tuple[int, str]]) -> dict[str, Any]:
    """Validate the numbered lines of a user's file of recorded timings, and return its header.

    If a line is faulty, return `{"fault": message}` for the first such line.
    """
    from precadvisor.catalog.facts.record_checks import check_header, check_row

    number, line = lines[0] if lines else (1, "")
    try:
        header = check_header(parse_json(line), FORMAT_VERSION)
        for number, line in lines[1:]:  # noqa: B007 - the message below names it
            check_row(parse_json(line))
    except BadInput as error:
        return {"fault": f"line {number}: {error}"}
    return header
