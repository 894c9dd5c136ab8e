"""JSON as TensorRT and its users write it."""

import json
import re
from typing import Any, BinaryIO

from precadvisor.core.reading import parse_json, read_text

LARGEST_BYTES = 100_000_000
_VALUE_START = re.compile(r"[^\s,\x1a]")


def json_text(stream: BinaryIO) -> str:
    """Read a whole JSON file as text, up to the size limit."""
    stream.seek(0)
    return read_text(stream, LARGEST_BYTES, "JSON")


def parse(text: str) -> Any:
    """Parse JSON that may hold several values in a row, or unescaped control characters."""
    return parse_json(text, _one_or_several)


def _one_or_several(text: str) -> Any:
    """Decode one JSON value, or several in a row as a list, as from printing layers one by one."""
    decoder = json.JSONDecoder(strict=False)  # Some releases write control characters unescaped.
    values, position = [], 0
    while start := _VALUE_START.search(text, position):
        if start[0] not in "{[":
            raise json.JSONDecodeError("Expecting an object or a list", text, start.start())
        value, position = decoder.raw_decode(text, start.start())
        values.append(value)
    return values[0] if len(values) == 1 else values


def fields(value: object) -> dict[str, Any]:
    """Return a JSON object with lower-case keys, or {} for any other value. Releases differ in case."""
    return {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
