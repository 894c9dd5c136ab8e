"""Reads input from outside within a size limit: as bytes, then as text, then as JSON."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from precadvisor.core.errors import BadInput
from precadvisor.core.units import format_bytes

DEEPEST = 100
MOST_VALUES = 5_000_000  # Each takes far more memory than its text.
LARGEST_SYSTEM_FILE = 16 * 2**20
_MIB = 2**20
_PIECE_BYTES = 2**16  # The kernel allocates this much for each read of a file in /proc/sys.
# Where several fit, the lowest wins: by its own ranking, charset-normalizer takes short or coloured UTF-8
# for Chinese in UTF-16. Latin-1 lets in the other code pages, whose bytes Windows-1252 does not all have.
_ENCODINGS = {"utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1, "latin_1": 2, "utf_16_le": 3, "utf_16_be": 3}
_MOST_NOISE = 3  # Its score for tables and colour codes is below this, and for UTF-16 read by the byte, 4.
_TERMINAL_CODE = r"\x1b\[[0-9;?]{0,40}[A-Za-z]|\x1b\][^\x07\x1b\n]{0,400}\x07"


class Source(Protocol):
    """A binary file, pipe or HTTP response."""

    def read(self, size: int, /) -> bytes | None:
        """Return up to `size` bytes, or none at the end of the data."""


class Decoded(NamedTuple):
    """Text, and the encoding that it was found to be in."""

    text: str
    encoding: str


def check_size(size: int, limit: int, what: str) -> None:
    """Raise `BadInput` if `size` is over `limit` bytes. `what` names the input in the message."""
    if size > limit:
        stated = format_bytes(limit) if limit % _MIB else f"{limit // _MIB} MiB"
        raise BadInput(f"it is over the limit of {stated} for {what}")


def read_bytes(source: Source, limit: int, what: str) -> bytes:
    """Read a source to its end, raising `BadInput` as soon as it passes `limit` bytes.

    A pipe, a device or a reply states no size that can be trusted, so the bytes are counted as they arrive.
    """
    pieces, size = [], 0
    # A read gives None where sysfs says "try again", as a sleeping GPU's sensor does.
    while piece := source.read(_PIECE_BYTES):
        size += len(piece)
        check_size(size, limit, what)
        pieces.append(piece)
    return b"".join(pieces)


def read_text(source: Source, limit: int, what: str) -> str:
    """Read at most `limit` bytes of text in any supported encoding."""
    return decode(read_bytes(source, limit, what)).text


def decode(data: bytes) -> Decoded:
    """Decode a user's file, whose encoding is unknown. Raises `BadInput` for a binary file."""
    from charset_normalizer import from_bytes

    fitting = from_bytes(data, threshold=_MOST_NOISE, cp_isolation=[*_ENCODINGS], preemptive_behaviour=False)
    match = min(fitting, key=lambda match: _ENCODINGS[match.encoding], default=None)
    # A file may end in padding, or in the end mark of DOS's `copy`.
    if match is None or "\0" in (text := tidy_text(str(match)).rstrip("\0\x1a")):
        raise BadInput("it is a binary file, or its text is damaged")
    return Decoded(text, match.encoding)


def read_system_file(path: str | os.PathLike[str]) -> str:
    """Return the text of a UTF-8 file, or "" if it is missing, unreadable or too large."""
    with suppress(OSError, BadInput), open(path, "rb") as file:
        return read_bytes(file, LARGEST_SYSTEM_FILE, "a system file").decode(errors="replace").rstrip("\0")
    return ""


def tidy_text(text: str) -> str:
    """Remove terminal codes and byte order marks, and normalise line ends and no-break spaces."""
    if "\x1b" in text:
        text = re.sub(_TERMINAL_CODE, "", text)
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text if text.isascii() else text.replace("\ufeff", "").replace("\xa0", " ")


def parse_json(data: str | bytes, decode: Callable[[Any], Any] = json.loads, deepest: int = DEEPEST) -> Any:
    """Parse JSON with `decode`, or raise `BadInput` if it is invalid, too large or nested too deeply."""
    text = data if isinstance(data, str) else data.decode("latin-1")  # Only to count its punctuation.
    containers = text.count("{") + text.count("[")
    if containers + text.count(",") > MOST_VALUES:
        raise BadInput(f"it is over the limit of {MOST_VALUES:,} JSON values")
    try:
        value = decode(data)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        raise BadInput(f"it is not valid JSON, or is cut short, at {place}: {error.msg}") from None
    except UnicodeDecodeError:
        raise BadInput("it is not UTF-8 text") from None
    except RecursionError:
        raise too_deep(deepest) from None
    except ValueError:
        raise BadInput("it holds a number of thousands of digits") from None
    if containers > deepest:
        check_depth(value, deepest)
    return value


def check_depth(value: object, deepest: int = DEEPEST) -> None:
    """Raise `BadInput` if a value is nested so deeply that walking it might overflow the stack."""
    level = [value]
    for _ in range(deepest + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [x for item in containers for x in (item.values() if isinstance(item, dict) else item)]
    raise too_deep(deepest)


def too_deep(deepest: int = DEEPEST) -> BadInput:
    """Return the error for input that is nested too deeply."""
    return BadInput(f"it is nested more than {deepest} deep")
