"""`precadvisor run`."""

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from precadvisor.cli.html_file import check_writable, write_page
from precadvisor.cli.output import finding_lines, join_blocks, json_text, paragraph, progress_line, table
from precadvisor.core.errors import BadInput
from precadvisor.core.units import quote
from precadvisor.runners.scratch import temporary_folder
from precadvisor.workloads.fields import FIELDS
from precadvisor.workloads.question import DEFAULT_TOLERANCE, FP64_TOLERANCE

if TYPE_CHECKING:
    from precadvisor.scripts.outcome import Outcome

_TIMEOUT = 60.0
_COMMAND = "The script and its own arguments. Our flags go before it."
_TOLERANCE = (
    f"The largest error of one call. Default {DEFAULT_TOLERANCE}; {FP64_TOLERANCE:g} for FP64 results."
)
_SECONDS = f"How long the advice may take, once the script has ended. Default {_TIMEOUT:g}."


def run(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help=_COMMAND)],
    as_module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as for python -m.")] = False,
    tolerance: Annotated[str | None, typer.Option(metavar="X", help=_TOLERANCE)] = None,
    timeout: Annotated[str | None, typer.Option(metavar="SECONDS", help=_SECONDS)] = None,
    json: Annotated[
        str | None, typer.Option("--json", metavar="FILE", help="Write the report as JSON.")
    ] = None,
    diff: Annotated[str | None, typer.Option(metavar="FILE", help="Write the changes as a patch.")] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write the source with its notes.")] = None,
) -> None:
    """Run a Python script once, unchanged, and say by line what a lower precision would gain."""
    from precadvisor.scripts.launch import watch

    limit = FIELDS["tolerance"].parse(tolerance) if tolerance is not None else None
    seconds = FIELDS["timeout"].parse(timeout) if timeout is not None else _TIMEOUT
    if not (as_module or os.path.exists(command[0])):
        raise BadInput(f"there is no file {quote(command[0])}")
    _check_outputs({"JSON": json, "patch": diff, "page": html}, command[0])
    arguments = ["-m", *command] if as_module else ["--", *command]
    with temporary_folder() as folder:
        status, record = watch(arguments, folder)
        from precadvisor.scripts.outcome import advise_on_run

        with progress_line() as progress:
            outcome = advise_on_run(record, status, folder, limit, seconds, progress)
    with suppress(BrokenPipeError):
        print(f"\n{_report(outcome, arguments, diff)}", file=sys.stderr)
    if json is not None:
        write_page(json, json_text(outcome.advice) + "\n", "JSON")
    if diff is not None:
        write_page(diff, outcome.patch, "patch")
    if html is not None:
        from precadvisor.scripts.page import page_of

        write_page(html, page_of(outcome))
    raise typer.Exit(status)


vars(run)["context_settings"] = {"allow_interspersed_args": False}  # All after the script is the script's.


def _check_outputs(paths: dict[str, str | None], script: str) -> None:
    """Raise `BadInput` if an output path is unwritable, is given twice, or would overwrite Python source.

    `paths` maps each kind of output, such as "JSON", to its path or None. `script` is the user's script.
    """
    taken = {os.path.realpath(script)}
    for what, path in paths.items():
        if path is not None:
            if path.endswith(".py") or (real := os.path.realpath(os.path.expanduser(path))) in taken:
                raise BadInput(f"the {what} would replace {quote(path)}; give it a file of its own")
            taken.add(real)
            check_writable(path, what)


def _report(outcome: "Outcome", arguments: list[str], diff: str | None) -> str:
    """Format the precision advice on a profiled script for the terminal, with commands to verify it.

    `arguments` is the script's command line, and `diff` the path of the patch file, if one was asked for.
    """
    from precadvisor.scripts import wording

    advice, rows = outcome.advice, wording.rows(outcome.advice)
    notes = [paragraph(note, "- ", "  ") for note in wording.notes(advice)]
    caveat, commands = wording.how_to_check(outcome, arguments, diff)
    return join_blocks(
        [
            [paragraph(f"precadvisor: {advice.headline}")],
            table(rows, "  ") if rows[1:] else [],
            [*notes, *finding_lines(advice.findings)],
            [paragraph(caveat), *(f"  {line}" for line in commands)] if caveat else [],
        ]
    )
