"""How the commands print: results to stdout, progress to stderr."""

import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from precadvisor.advice.reasons import reason_of
from precadvisor.core.plain import SCHEMA_VERSION, plain
from precadvisor.core.results import Finding
from precadvisor.core.units import printable
from precadvisor.trials.worker.pool import Progress

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def json_text(document: object) -> str:
    """Format a result as indented JSON, with its `schema_version`."""
    return json.dumps({"schema_version": SCHEMA_VERSION, **plain(document)}, indent=2, allow_nan=False)


def print_json(document: object) -> None:
    print(json_text(document))


def bold(text: str) -> str:
    """Make text bold, if stdout is a terminal that allows it."""
    styled = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return typer.style(text, bold=True) if styled else text


def columns() -> int:
    """Return the terminal's width."""
    return shutil.get_terminal_size((100, 24)).columns


def paragraph(text: str, indent: str = "", hanging: str | None = None) -> str:
    """Wrap text to the terminal. `hanging` is the indent of the lines after the first."""
    return textwrap.fill(
        printable(text),
        min(columns(), 110),
        initial_indent=indent,
        subsequent_indent=indent if hanging is None else hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """Return rows as aligned lines, without the columns that are empty below the heading."""
    kept = [i for i in range(len(rows[0])) if len(rows) == 1 or any(row[i] for row in rows[1:])]
    cells = [[printable(row[i]) for i in kept] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in cells
    ]


def join_blocks(blocks: Iterable[Sequence[str]]) -> str:
    """Join blocks of lines with a blank line between them, skipping empty blocks."""
    return "\n\n".join("\n".join(block) for block in blocks if block)


def finding_lines(findings: Iterable[Finding]) -> list[str]:
    """Format findings as a bulleted list."""
    return [paragraph(str(reason_of(finding)), "- ", "  ") for finding in findings]


@contextmanager
def progress_line() -> Iterator[Progress | None]:
    """Yield a function that shows a progress message beside a spinner, or None if stderr is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.text import Text

    status = Console(stderr=True).status("", refresh_per_second=4)

    def show(message: str) -> None:
        status.update(Text(printable(message)))
        status.start()

    try:
        yield show
    finally:
        status.stop()
