"""The answer of `run` as one HTML page that has no script and loads nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from precadvisor.core.templates import render_template
from precadvisor.core.version import __version__


class SourceLine(NamedTuple):
    """A line of the user's, with what is known of it."""

    number: int
    text: str
    share: float  # Of the run's time.
    precision: str
    notes: Sequence[str]


class Listing(NamedTuple):
    """One of the user's files."""

    name: str
    lines: Sequence[SourceLine]


def render_page(
    headline: str,
    rows: Sequence[Sequence[str]],
    notes: Sequence[str],
    listings: Sequence[Listing],
    patch: str,
) -> str:
    """Return the HTML report of `precadvisor run`: a table of hot spots, the annotated source, and the patch.

    `rows` is the table's cells, and `listings` the user's source files with their notes.
    """
    page = render_template(Path(__file__).with_name("script.html"), version=__version__, **locals())
    return "".join(c if c.isprintable() or c in "\n\t" else " " for c in page)  # Escaping leaves controls.
