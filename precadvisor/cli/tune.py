"""`precadvisor tune`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from precadvisor.advice.wording import SCREEN_COLUMNS
from precadvisor.cli.output import JsonFlag, bold, columns, join_blocks, json_text, progress_line
from precadvisor.core.errors import BadInput, NoAnswer
from precadvisor.core.units import printable
from precadvisor.workloads.metric import NAMES
from precadvisor.workloads.question import DEFAULT_TOLERANCE, FP64_TOLERANCE

_TARGET = "file.py:name or module:name, of a function, a torch module or its method; or an ONNX file."
_INPUT = "One call: a .npy, .csv or .wav file, or a .npz or .mat file of keywords. Three or more are best."
_TOLERANCE = (
    f"The largest error, such as 1e-3. Default {DEFAULT_TOLERANCE}; {FP64_TOLERANCE:g} for FP64 results."
)
_METRIC = f"What the tolerance bounds: {', '.join(NAMES)}. Default relative; l2 for a model."
_DEVICE = (
    "auto (the default), cpu or cuda:N; or a product's name, a profile or a capture, which is not timed."
)


def tune(
    target: Annotated[str, typer.Argument(metavar="TARGET", help=_TARGET)],
    inputs: Annotated[list[str] | None, typer.Option("--input", metavar="FILE", help=_INPUT)] = None,
    tolerance: Annotated[str | None, typer.Option(metavar="X", help=_TOLERANCE)] = None,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help=_METRIC)] = None,
    device: Annotated[str | None, typer.Option("--device", metavar="DEVICE", help=_DEVICE)] = None,
    libraries: Annotated[
        list[str] | None,
        typer.Option("--library", metavar="NAME", help="For a model, only these; repeatable."),
    ] = None,
    precisions: Annotated[
        list[str] | None,
        typer.Option("--precision", metavar="NAME", help="Lower to these, even if it is slower; repeatable."),
    ] = None,
    timeout: Annotated[
        str | None,
        typer.Option(
            metavar="SECONDS", help="Stop after this long, with the best answer so far. Default 300."
        ),
    ] = None,
    refresh: Annotated[bool, typer.Option("--refresh", help="Measure again, whatever is stored.")] = False,
    save: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Write the result to a new folder.")
    ] = None,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a page with each step's range.")
    ] = None,
    code: Annotated[bool, typer.Option("--code", help="Print only the code.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Find the steps of your own function or model that need precision, and lower the rest."""
    from precadvisor.advice.tuned.wording import blocks
    from precadvisor.api.tuning import run_tuning
    from precadvisor.cli.html_file import check_writable, write_page
    from precadvisor.pages.tuned import render_page
    from precadvisor.runners.saved import unused_folder

    if not inputs and target.lower().endswith(".onnx"):
        raise BadInput("give --input FILE: a .npy file, or a .npz file of keywords, for each call")
    if code and as_json:
        raise BadInput("--code prints only the code, so it does not go with --json")
    if save is not None:
        unused_folder(save)
    if html is not None:
        check_writable(html)
    given = {"tolerance": tolerance, "metric": metric, "device": device, "timeout": timeout}
    with progress_line() as progress:
        samples = list(map(Path, inputs or ()))
        tuned = run_tuning(
            target, samples, progress, libraries=libraries, precisions=precisions, refresh=refresh, **given
        )
    advice = tuned.advice
    try:
        if not code:
            headline, *rest = blocks(tuned, min(columns(), SCREEN_COLUMNS))
            print(json_text(advice) if as_json else join_blocks([list(map(bold, headline)), *rest]))
        elif advice.snippet is None:
            raise NoAnswer("The result is a model file; use --save." if advice.best else advice.headline)
        else:
            print(printable(advice.headline), file=sys.stderr)
            print(advice.snippet.rstrip())
    finally:  # A closed pipe must not cost the measurements.
        if html is not None:
            write_page(html, render_page(tuned))
        if save is not None and advice.best:
            print(printable(f"Saved in {advice.save(save)}"), file=sys.stderr)
    if advice.best is None:
        raise typer.Exit(1)
