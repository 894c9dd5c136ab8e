"""`precadvisor sweep`."""

from typing import Annotated, Any

import typer

from precadvisor.advice.sweeps.result import Point, Rung, Sweep
from precadvisor.advice.sweeps.wording import (
    bar_share,
    caveats_of,
    evidence_of,
    library_of,
    remarks_on,
    speed_legend,
    speed_of,
)
from precadvisor.api.sweeping import DEFAULT_TIMEOUT, parse_sweep, run_sweep
from precadvisor.cli.html_file import check_writable, write_page
from precadvisor.cli.output import (
    JsonFlag,
    bold,
    columns,
    finding_lines,
    join_blocks,
    paragraph,
    print_json,
    progress_line,
    table,
)
from precadvisor.cli.question import given_flags, takes_question
from precadvisor.core.units import format_seconds, format_seconds_range
from precadvisor.pages.sweep import render_page

_BLOCKS = {"measured": "█", "recorded": "▓", "estimated": "░"}
_SHORTEST_BAR, _LONGEST_BAR = 8, 40


@takes_question
def sweep(
    *,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="SECONDS", help=f"For the whole sweep. Default {DEFAULT_TIMEOUT:g}."),
    ] = None,
    sample: Annotated[list[str] | None, typer.Option("--input", hidden=True)] = None,  # Only to say why not.
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write a page with the curves and the roofline.")
    ] = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Answer at a range of sizes, and show where the answer changes."""
    question = parse_sweep(**given_flags(flags | {"timeout": timeout, "sample": sample}))
    if html is not None:
        check_writable(html)
    with progress_line() as progress:
        result = run_sweep(question, progress)
    # Each is made even if the other fails: a full disk or a closed pipe must not cost the measurements.
    try:
        if as_json:
            print_json(result.to_dict())
        else:
            print(render_sweep(result))
    finally:
        if html is not None:
            write_page(html, render_page(result))
    if not any(rung.advice.best for rung in result.rungs):
        raise typer.Exit(1)


def render_sweep(result: Sweep) -> str:
    """Format the advice across a range of problem sizes for the terminal, as a table and a bar chart."""
    stretches = [("sizes", "use", "evidence")]
    for stretch in result.stretches:
        stretches.append((stretch.sizes, stretch.answer, evidence_of(stretch)))
        stretches += [("", caveat, "") for caveat in caveats_of(stretch)]
    blocks = [
        [bold(line) for line in paragraph(result.headline).splitlines()],
        table(stretches, "  "),
        _bars(result),
        [paragraph(_legend(result))],
        finding_lines(result.findings),
    ]
    return join_blocks(blocks)


def _bars(result: Sweep) -> list[str]:
    """Return the bar chart of each precision's speed at each size, fitted to the terminal."""
    heading = ("precision", "library", "time", "speed", "evidence")
    points = [point for rung in result.rungs for point in rung.points]
    cells = [heading, *map(_cells, points)]
    spans = ["range", *(format_seconds_range(point.seconds_range) for point in points)]
    with_spans = [(*row[:3], span, *row[3:]) for row, span in zip(cells, spans, strict=True)]
    fits = max(map(len, table(with_spans))) + len("  ▸ " + "  ") + _SHORTEST_BAR <= columns()
    title, *rows = table(with_spans if fits and any(spans[1:]) else cells)
    used = max(map(len, [title, *rows]))
    room = columns() - used - len("  ▸ " + "  ")
    width = min(max(room, _SHORTEST_BAR), _LONGEST_BAR)
    flips = {stretch.first for stretch in result.stretches if stretch.flip}
    lines, row = [f"    {title}"] if points else [], iter(rows)
    for index, rung in enumerate(result.rungs):
        lines.append(_rung_title(rung, flips=index in flips))
        for point in rung.points:
            bar = _BLOCKS[point.evidence] * round(bar_share(point, rung) * width) or "·"
            lines.append(f"  {'▸' if point.picked else ' '} {next(row).ljust(used)}  {bar}")
    return lines


def _rung_title(rung: Rung, *, flips: bool) -> str:
    """Return the heading for one size of a sweep. `flips` says that the recommendation changes there."""
    remarks = ["the answer flips"] if flips else []
    remarks += remarks_on(rung)
    if not rung.points:
        remarks.append("nothing can run it")
    return bold(rung.label) + (f"  ({'; '.join(remarks)})" if remarks else "")


def _cells(point: Point) -> tuple[str, ...]:
    """Format one precision's library, time and speed-up at one problem size as the cells of a table row."""
    evidence = point.evidence + ("" if point.status == "ok" else f", {point.status}")
    return point.precision, library_of(point), format_seconds(point.seconds), speed_of(point), evidence


def _legend(result: Sweep) -> str:
    """Return the sentence that explains the chart's symbols."""
    grades = ", ".join(f"{block} {grade}" for grade, block in _BLOCKS.items())
    return f"▸ is the pick. The fastest at each size has a full bar: {grades}. {speed_legend(result)}"
