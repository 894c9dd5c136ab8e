"""`precadvisor compare`."""

from typing import Annotated, Any

import typer

from precadvisor.advice.answer import Advice, findings_of
from precadvisor.api.comparing import Comparison, compare_devices, parse_comparison
from precadvisor.cli.output import (
    JsonFlag,
    bold,
    finding_lines,
    join_blocks,
    json_text,
    paragraph,
    progress_line,
    table,
)
from precadvisor.cli.question import given_flags, takes_question
from precadvisor.core.results import Candidate, Finding, find_candidate, setting_of
from precadvisor.core.setting import Setting
from precadvisor.core.units import format_seconds, format_speed, join_words, printable


@takes_question
def compare(
    *,
    device: Annotated[
        list[str] | None,
        typer.Option("--device", metavar="DEVICE", help="Repeat it, with anything that recommend takes."),
    ] = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Put several devices side by side for one workload, and find the best setting common to all."""
    devices = [text.strip() for text in device or ()]
    question = parse_comparison(devices, **given_flags(flags))
    with progress_line() as progress:
        comparison = compare_devices(question, devices, progress)
    print(json_text(comparison) if as_json else render_comparison(comparison, question.workload.describe()))
    if not any(advice.best for advice in comparison.advice):
        raise typer.Exit(1)


def render_comparison(comparison: Comparison, work: str) -> str:
    """Format a comparison for the terminal. `work` describes the workload."""
    if not comparison.advice:
        return join_blocks([[bold("No machine answered.")], finding_lines(comparison.findings)])
    common = comparison.common and Setting.parse(*comparison.common)
    headline = f"For {work}, " + (
        f"the best setting common to all is {common}." if common else "no setting suits all."
    )
    rows = [("device", "best", "time", "speed", "evidence", "with the common setting")]
    for advice, urls in zip(comparison.advice, comparison.urls, strict=True):
        best, shared = advice.best, find_candidate(advice.candidates, common) if common else None
        pick = (
            (str(setting_of(best)), _time(best), format_speed(best.speedup), best.evidence)
            if best
            else ("none", "", "", "")
        )
        name = advice.device.name + (f" ({len(urls)} machines)" if len(urls) > 1 else "")
        rows.append((name, *pick, f"{_time(shared)}, {shared.evidence}" if shared else ""))
    any_speed = any(advice.best and advice.best.speedup for advice in comparison.advice)
    first, *others = map(findings_of, comparison.advice)
    everywhere = [finding for finding in first if others and all(finding in other for other in others)]
    blocks = [
        [bold(printable(headline))],
        table(rows, "  "),
        [paragraph("Speed is against what each device does by default.")] if any_speed else [],
        finding_lines([*comparison.findings, *everywhere]),
        *(_notes(*answer, everywhere) for answer in zip(comparison.advice, comparison.urls, strict=True)),
    ]
    return join_blocks(blocks)


def _time(candidate: Candidate) -> str:
    """Format a candidate's time."""
    return format_seconds(candidate.seconds or 0)


def _notes(advice: Advice, urls: tuple[str, ...], already_said: list[Finding]) -> list[str]:
    """Return one device's lines in a comparison: its one-line advice, its servers' URLs and its warnings.

    Findings in `already_said` are left out.
    """
    findings = [finding for finding in findings_of(advice) if finding not in already_said]
    places = [paragraph(f"At {join_words(urls)}.")] if urls else []
    return [printable(advice.headline), *places, *finding_lines(findings)]
