"""Parses numbers and shapes as people type them. `what` names the value in an error message."""

import math
import operator
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from precadvisor.core.errors import BadInput
from precadvisor.core.units import quote

LARGEST_SIZE = 2**40
WIDEST_NUMBER = 1e100
_LONGEST_SHAPE = 200  # Characters.

# Binary, as in "a 4k FFT". The patterns are left as text, since most questions never need them compiled.
_MULTIPLES = {"k": 2**10, "m": 2**20, "g": 2**30}
_SCALED = r"(\d{1,13})(?:\.(\d{1,12}))?(?:([kmg])i?|e\+?(\d{1,2}))"
_POWER = r"(\d{1,13})(?:\^|\*\*)(\d{1,2})"
_THOUSANDS = r"(?<![\d.^])[1-9]\d{0,2}([,\s])\d{3}(?:\1\d{3})*(?![\d.^])"
_ZERO_GROUP = r"\d[,\s]0\d"
_BETWEEN_SIZES = r"\s*(?:[xX×,]|(?<!\*)\*(?!\*))\s*|\s+"


def items_of(value: Any) -> Iterator[object]:
    """Iterate over a collection's items, or else over the one value."""
    with suppress(TypeError):  # Also from an array of no dimensions.
        if isinstance(value, Iterable) and not isinstance(value, str | bytes):
            return iter(value)
    return iter([value])


def parse_size(what: str, value: Any) -> int:
    """Parse a positive whole number, also in forms such as "4k", "2^12" and "4,096"."""
    size = 0
    with suppress(TypeError, ValueError):
        if isinstance(value, str):
            size = _parse_size_text(value.strip().lower())
        else:
            size = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    if isinstance(value, bool) or not 1 <= size <= LARGEST_SIZE:
        raise BadInput(f"{what} must be a whole number from 1 to 2^40, not {quote(value)}")
    return size


def _parse_size_text(text: str) -> int:
    """Parse a size written as text, or raise ValueError.

    4.096 and 1.000 are rejected, as their point may mark thousands.
    """
    with suppress(ValueError):
        return int(text.removesuffix(".0"))
    if power := re.fullmatch(_POWER, text):
        return int(int(power[1]) ** int(power[2]))
    if scaled := re.fullmatch(_SCALED, text):
        whole, decimals, suffix, exponent = scaled.groups("")
        factor = _MULTIPLES[suffix] if suffix else 10 ** int(exponent)
        size, fraction = divmod(int(whole + decimals) * factor, int(10 ** len(decimals)))
        return 0 if fraction else size
    return int(_without_thousands(text))


def _without_thousands(text: str) -> str:
    """Remove thousands separators from the numbers in a text."""
    return re.sub(_THOUSANDS, lambda number: number[0].replace(number[1], ""), text)


def split_shape(value: object, rank: int) -> list[object]:
    """Split a shape into its sizes, without parsing them.

    Commas and spaces separate sizes, unless a group of digits starts with 0, as in 4,096.
    """
    if not isinstance(value, str):
        return list(islice(items_of(value), rank + 1))
    if len(value) > _LONGEST_SHAPE:
        return [value]
    text = value.strip().strip("()[]").strip().removesuffix(",")
    if not re.search(_ZERO_GROUP, text):
        return list(re.split(_BETWEEN_SIZES, text))
    joined = _without_thousands(text)
    may_be_several = rank > 1 and joined.isdigit() and len(text) - len(joined) > 1  # Such as 1,024,512.
    if may_be_several or re.search(_ZERO_GROUP, joined):
        raise BadInput(
            f"the shape {quote(value)} can be read in more than one way; put x between its sizes, "
            "and no commas or spaces within them"
        )
    return list(re.split(_BETWEEN_SIZES, joined))


def parse_positive(what: str, value: Any) -> float:
    """Parse a positive number from 1e-100 to 1e100."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not 1 / WIDEST_NUMBER <= number <= WIDEST_NUMBER:
        raise BadInput(f"{what} must be a positive number from 1e-100 to 1e100, not {quote(value)}")
    return number


def parse_share(what: str, value: object) -> float:
    """Parse a positive number, or a percentage such as "0.1%"."""
    if isinstance(value, str) and value.rstrip().endswith("%"):
        with suppress(BadInput):  # Written out, as 0.7 / 100 is not the float 0.007.
            return parse_positive(what, f"{parse_positive(what, value.rstrip()[:-1]) / 100:.15g}")
    return parse_positive(what, value)
