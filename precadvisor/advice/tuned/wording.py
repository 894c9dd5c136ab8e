"""The answer of `tune` for a terminal: the user's own lines, the gain and the reasons, on one screen."""

import os
from collections.abc import Sequence

from precadvisor.advice.reasons import reason_of
from precadvisor.advice.tuned.conclude import TunedAnswer
from precadvisor.advice.wording import SCREEN_COLUMNS, SCREEN_LINES, _aligned, _wrapped
from precadvisor.core.results import DISTURBED, Candidate
from precadvisor.core.units import format_seconds, format_speed, printable
from precadvisor.tuning.report import StepDetail
from precadvisor.workloads.metric import GRADIENTS

_MOST_REASONS = 3
_USUAL_STEPS, _LEAST_STEPS = 10, 4  # The rows that a remark, and a warning, must leave room for.


def blocks(tuned: TunedAnswer, width: int) -> list[list[str]]:
    """Return the paragraphs that a terminal shows, each as a list of lines, with the headline first."""
    advice, reasons = tuned.advice, reasons_of(tuned)[:_MOST_REASONS]
    shown = shown_candidates(tuned)
    table = _aligned([("setting", "time", "speed", "error", ""), *(cells_of(tuned, c) for c in shown)])
    marks = ["  ", *("▸ " if candidate is advice.best else "  " for candidate in shown)]
    rest = [[*map(str.__add__, marks, table), *_wrapped(legend_of(tuned), width, "  ", "  ")]]
    flags = [
        "--code prints the code" if advice.snippet else None,
        "--save writes the result" if advice._handover else None,
        "--html draws every step's range.",
    ]
    more = "; ".join(filter(None, flags))
    while True:
        explained = [line for reason in reasons for line in _wrapped(reason, width, "- ", "  ")]
        others = [_wrapped(advice.headline, width), *rest, explained, [more]]
        room = SCREEN_LINES - sum(len(block) + 1 for block in others if block)
        wanted = min(
            _LEAST_STEPS if reasons and reasons[-1].startswith("Warning") else _USUAL_STEPS, len(tuned.steps)
        )
        if room > wanted or len(reasons) < 2:
            return [others[0], _step_table(tuned, max(room, _LEAST_STEPS), width), *others[1:]]
        reasons.pop()


def notebook_text(tuned: TunedAnswer) -> str:
    """Format the result of `tune` as plain text for a notebook: with every finding, and no hint on flags."""
    headline, steps, table, *_ = blocks(tuned, SCREEN_COLUMNS)
    reasons = [line for each in reasons_of(tuned) for line in _wrapped(each, SCREEN_COLUMNS, "- ", "  ")]
    return "\n\n".join("\n".join(lines) for lines in (headline, steps, table, reasons) if lines)


def reasons_of(tuned: TunedAnswer) -> list[str]:
    """Return the findings as sentences, in the order to display them.

    A diagnosis of the operation that limits the precision comes first, then warnings, then other notes.
    """
    disturbed = [finding for finding in tuned.advice.findings if finding.rule == DISTURBED]
    findings = [f for f in tuned.advice.findings if f.rule != "no-gpu-driver" and f not in disturbed[1:]]
    first = [finding for finding in findings[:1] if finding.rule.startswith("step-")]
    rest = sorted(findings[len(first) :], key=lambda finding: finding.severity == "info")
    return [str(reason_of(finding)) for finding in (*first, *rest)]


def shown_candidates(tuned: TunedAnswer) -> list[Candidate]:
    """Return up to four candidates for the table, fastest first.

    They are the best one, the user's original code, one that was rejected, and the fastest usable ones.
    """
    advice = tuned.advice
    lost = [c for c in advice.candidates if c.status != "ok"]
    faster = [c for c in advice.candidates if c.status == "ok" and c.seconds]
    rows = [advice.best, advice.baseline, *lost[:1], *faster[:2]]
    return sorted(list(dict.fromkeys(filter(None, rows)))[:4], key=lambda c: c.seconds or float("inf"))


def cells_of(tuned: TunedAnswer, candidate: Candidate) -> tuple[str, ...]:
    """Return a candidate's row of the table: its setting, time, speed, error and remarks."""
    label = printable(" ".join(filter(None, [candidate.library, candidate.precision, candidate.variant])))
    if wide := len(candidate.overrides):
        label += ", 1 step wider" if wide == 1 else f", {wide} steps wider"
    remarks = ["the original"] if candidate is tuned.advice.baseline else []
    if candidate.status != "ok":
        overflows = any(finding.rule == "overflow" for finding in candidate.findings)
        remarks.append("not finite" if overflows else candidate.status)
    return (
        label,
        format_seconds(candidate.seconds) if candidate.seconds else "not timed",
        format_speed(candidate.speedup),
        f"{candidate.error:.1e}" if candidate.error else "",
        ", ".join(remarks),
    )


def legend_of(tuned: TunedAnswer) -> str:
    """Return the sentence that says how the errors were measured."""
    advice = tuned.advice
    if advice.metric == GRADIENTS.name:
        errors = "Errors are the worst parameter's gradient against fp32's, over the noise between batches"
        return f"{errors}; the tolerance is {advice.tolerance:g}."
    kind = "relative," if advice.metric == "relative" else f"by {advice.metric}"
    errors = f"Errors are {kind} against {tuned.reference}, on your samples"
    return f"{errors}; the tolerance is {advice.tolerance:g}."


def _step_table(tuned: TunedAnswer, room: int, width: int) -> list[str]:
    """Format the tuned code's operations as a table of at most `room` lines and `width` characters.

    If not all fit, those with a problem such as overflow are kept first, and a last line counts the rest.
    """
    rows, wide = list(tuned.steps), tuned.advice.best.overrides if tuned.advice.best else {}
    in_source = "model" not in tuned.advice.workload and any(row.step.line for row in rows)
    if len(rows) >= room:
        named = " ".join(finding.message for finding in tuned.advice.findings[:1])
        order = sorted(
            rows, key=lambda r: (f"`{r.step.name}`" not in named, not r.step.problem, r.step.name not in wide)
        )
        order = order if in_source else [r for r in order if r.step.problem or r.step.name in wide]
        rows = [row for row in rows if row in order[: room - 2]]
    cells: list[tuple[str, ...]] = [
        ("line" if in_source else "step", "precision", "reaches", "problem", "" if in_source else "kind")
    ]
    cells += [_step_cells(row, tuned.steps, in_source=in_source) for row in rows]
    lines = [f"  {line}" for line in _aligned(cells)] if rows else []
    lines = [line if len(line) <= width else f"{line[: width - 3]}..." for line in lines]
    if hidden := [row.step for row in tuned.steps if row not in rows]:
        kinds = " or ".join(sorted({step.precision for step in hidden}))
        count = f"and {len(hidden):,} more" if rows else f"{len(hidden):,}"
        lines.append(f"  {count} steps in {kinds}")
    return lines


def _step_cells(row: StepDetail, all_steps: Sequence[StepDetail], *, in_source: bool) -> tuple[str, ...]:
    """Return one operation's table row: location, precision, largest magnitude, problem and source text.

    With `in_source` the location is a line number, and otherwise the operation's name.
    """
    step = row.step
    file = "" if step.file == all_steps[-1].step.file else f"{os.path.basename(step.file or '')}:"
    name = step.name if len(step.name) <= 50 else f"...{step.name[-47:]}"
    place = f"{file}{step.line}" if in_source and step.line else name
    problem = f"{step.problem} (backward)" if step.phase == "backward" else step.problem or ""
    return printable(place), step.precision, f"{step.max_abs:.3g}", problem, printable(row.text)
