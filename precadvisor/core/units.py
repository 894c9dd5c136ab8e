"""Formats numbers and text for people to read."""

import re
from collections.abc import Iterable


def _three_digits(value: float) -> str:
    """Format a number to three significant digits, without an exponent if it is large."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _with_prefix(value: float, steps: Iterable[tuple[float, str]]) -> str:
    """Format a value in the largest unit that it reaches. `steps` lists (size, unit), largest first."""
    *larger, smallest = steps
    size, unit = next((step for step in larger if value >= step[0] * 0.9995), smallest)
    return f"{_three_digits(value / size)} {unit}"


def format_seconds(seconds: float) -> str:
    """Format a duration in s, ms, µs or ns, whichever suits its size."""
    return _with_prefix(seconds, [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")])


def format_bytes(count: float) -> str:
    """Format a size in decimal units, from kB to TB."""
    return _with_prefix(count, [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")])


def format_seconds_range(span: tuple[float, float] | None) -> str:
    """Format a range of times to two digits, with the unit once if both ends share it."""
    if span is None:
        return ""
    (low, low_unit), (high, unit) = (format_seconds(float(f"{end:.2g}")).split() for end in span)
    start = f"{float(low):g}" if low_unit == unit else f"{float(low):g} {low_unit}"
    return f"{start} to {float(high):g} {unit}"


def format_rate(ops_per_second: float) -> str:
    """Format operations per second in Mop/s, Gop/s or Top/s."""
    return _with_prefix(ops_per_second, [(1e12, "Top/s"), (1e9, "Gop/s"), (1e6, "Mop/s")])


def format_speed(speedup: float | None) -> str:
    """Format a speed-up, such as "1.50×" or "1/20×". None gives ""."""
    if speedup is None:
        return ""
    if speedup < 0.1:
        return f"1/{1 / speedup:.0f}×"
    return f"{speedup:.2f}×" if speedup < 10 else f"{speedup:.0f}×"


def format_magnitude(value: float) -> str:
    """Format a magnitude to three significant digits, or five from 1000."""
    return f"{value:.{3 if value < 1000 else 5}g}"  # .3g would write 60000 as 6e+04.


def format_shape(shape: Iterable[int]) -> str:
    """Format a shape as in "1024×768"."""
    return "×".join(map(str, shape))


def join_words(words: Iterable[str], last: str = "and") -> str:
    """Join words as a list in prose: "a, b and c"."""
    *rest, final = words
    return f"{', '.join(rest)} {last} {final}" if rest else final


def squash(name: str) -> str:
    """Normalise a device's name for comparison, dropping case, spaces, punctuation and trade marks."""
    return re.sub(r"\((r|tm)\)|[\W_]", "", name.lower()).removeprefix("nvidia")


def version_numbers(version: str) -> tuple[int, ...]:
    """Return a version's leading numbers, such as (2, 11, 0) for "2.11.0+cu130", or () if it has none."""
    found = re.match(r"\d{1,9}(\.\d{1,9})*", version)
    return tuple(map(int, found[0].split("."))) if found else ()


def printable(text: str) -> str:
    """Return text from outside with control characters replaced, so that it is safe on one line."""
    if text.isprintable():
        return text.strip()
    return "".join(c if c.isprintable() else " " for c in text).strip()


def quote(value: object) -> str:
    """Return a user's value for an error message, escaped and shortened."""
    try:
        text = repr(value)
    except ValueError:  # Python refuses to print integers of thousands of digits.
        return "a huge number"
    return text if len(text) <= 60 else f"{text[:57]}..."


def tidy_message(text: str) -> str:
    """Shorten a library's message to one line, without folder names, which could identify the user."""
    line = printable(text.strip().split("\n")[0])[:1000]
    return re.sub(r"(?<![\w/:])(?:[A-Za-z]:)?(?:[/\\][^\s/\\]+)+[/\\]", "", line)[:240]


def describe_exception(error: BaseException) -> str:
    """Return an exception's type and message as one short line."""
    return tidy_message(f"{type(error).__name__}: {error}")
