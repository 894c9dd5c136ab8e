"""Reads the layer times of `trtexec --exportProfile`."""

import json
import re
from collections import defaultdict

from precadvisor.artifacts.files import FilePath, open_file
from precadvisor.artifacts.inspection import clean
from precadvisor.artifacts.tensorrt.commands import FOR_PROFILE
from precadvisor.artifacts.tensorrt.json_text import fields, json_text, parse
from precadvisor.artifacts.tensorrt.layers import check_layer_count
from precadvisor.core.errors import BadInput
from precadvisor.core.units import quote

_LONGEST_MS = 1e12
_TIMED_LINE = re.compile(r'^.*"timeMs".*', re.MULTILINE)
_NAME_START = re.compile(r'"name"\s*:\s*"')
_NAME_END = re.compile(r'"\s*,\s*"timeMs"')


def read_profile(path: FilePath) -> dict[str, float]:
    """Return each layer's seconds per run, by name."""
    with open_file(path) as stream:
        root = _parse_profile(json_text(stream))
        entries = root if isinstance(root, list) else []
        check_layer_count(len(entries))
        rows = [fields(entry) for entry in entries]
        if rows and "latencyms" in rows[0]:
            raise BadInput(f"it comes from --exportTimes, and has no times of layers. {FOR_PROFILE}")
        seconds: dict[str, float] = defaultdict(float)
        for row in rows:
            if isinstance(name := row.get("name"), str):
                seconds[clean(name)] += _milliseconds(row, rows[0].get("count")) / 1000
        if not any(seconds.values()):
            raise BadInput(f"it holds no times of layers. {FOR_PROFILE}")
        return dict(seconds)


def _parse_profile(text: str) -> object:
    """Parse a profile's JSON, repairing unescaped layer names if necessary."""
    try:
        return parse(text)
    except BadInput:
        # trtexec does not escape names, so a quote or a backslash in one breaks its JSON.
        return parse(_TIMED_LINE.sub(lambda line: _escape_name(line[0]), text))


def _escape_name(line: str) -> str:
    """Escape the layer name in one line of a profile's JSON."""
    start = _NAME_START.search(line)
    end = start and _NAME_END.search(line, start.end())
    if not start or not end:
        return line
    return line[: start.end()] + json.dumps(line[start.end() : end.start()])[1:-1] + line[end.start() :]


def _milliseconds(row: dict[str, object], runs: object) -> float:
    """Return a layer's milliseconds per run, from its row of a `trtexec` profile.

    If the row gives only a total time, it is divided by `runs`, the profile's number of runs.
    """
    key = next((key for key in ("averagems", "medianms", "timems") if key in row), None)
    value = row[key] if key else None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < _LONGEST_MS:
        raise BadInput(f"layer {quote(row['name'])} has no usable averageMs: {quote(value)}. {FOR_PROFILE}")
    if key == "timems" and isinstance(runs, int) and 0 < runs < 2**63:  # The total over all runs.
        return value / runs
    return value
