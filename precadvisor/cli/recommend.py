"""`precadvisor recommend`."""

import sys
from typing import Annotated, Any

import typer

from precadvisor.advice.answer import Advice
from precadvisor.advice.wording import SCREEN_COLUMNS, describe
from precadvisor.api.advising import advise
from precadvisor.api.handover import require_weights
from precadvisor.api.requirements import parse_requirements
from precadvisor.cli.output import JsonFlag, bold, columns, join_blocks, json_text, progress_line
from precadvisor.cli.question import question_from, takes_question
from precadvisor.core.errors import BadInput, NoAnswer
from precadvisor.core.units import printable
from precadvisor.runners.saved import unused_folder


@takes_question
def recommend(
    *,
    explain: Annotated[bool, typer.Option("--explain", help="Print every row and every reason.")] = False,
    code: Annotated[bool, typer.Option("--code", help="Print only the whole program.")] = False,
    require: Annotated[
        str | None,
        typer.Option(metavar="measured", help="Exit with 1 unless the pick's time and error are measured."),
    ] = None,
    expect: Annotated[
        str | None,
        typer.Option(metavar="PRECISION", help="Exit with 1 unless the pick is in this precision."),
    ] = None,
    save: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Write the pick to this new folder, ready to ship.")
    ] = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Say which library and precision a workload should use, with the reason and the code."""
    if code and (explain or as_json):
        raise BadInput("--code prints only the program, so it does not go with --explain or --json")
    question, requirements = question_from(flags), parse_requirements(require, expect)
    if save is not None:
        unused_folder(save)  # Refused now, and not after the trials.
        require_weights(question)
    with progress_line() as progress:
        advice = advise(question, progress)
    if not code:
        print(json_text(advice) if as_json else render_advice(advice, explain=explain))
    elif advice.snippet is None:
        raise NoAnswer(advice.headline)
    else:
        print(printable(advice.headline), file=sys.stderr)
        print(advice.snippet.rstrip())
    if advice.best is None:
        raise typer.Exit(1)
    requirements.check(advice)
    if save is not None:
        print(printable(f"Saved in {advice.save(save)}."), file=sys.stderr)


def render_advice(advice: Advice, *, explain: bool = False) -> str:
    """Format advice for the terminal. With `explain`, list every library and precision, and every reason."""
    headline, *rest = describe(advice, explain).blocks(min(columns(), SCREEN_COLUMNS))
    return join_blocks([list(map(bold, headline)), *rest])
