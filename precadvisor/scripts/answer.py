"""The answer of `precadvisor run`, put together from the profile and the verdicts."""

import ast
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from precadvisor.advice.answer import Advice
from precadvisor.core.plain import Headlined, Plain
from precadvisor.core.units import format_seconds, printable
from precadvisor.scripts.advising import WORTH_ASKING, Advised, Adviser
from precadvisor.scripts.findings import LineFinding
from precadvisor.scripts.profile import IN_CHILDREN, Profile
from precadvisor.scripts.record import IMPORTING, Line, Stack
from precadvisor.scripts.source import Statement

_LEAST_SHARE, _LONGEST_NAME = 0.01, 40
_MOST_UNTRIED = 0.1  # With more of the time in code that was not replayed, a gain may have been missed.


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Site(Plain):
    """A slow function or top-level statement. Its time leaves out the user's functions that it calls."""

    name: str
    file: str
    line: int
    share: float
    precision: str | None
    activity: str | None
    change: str | None
    speedup: float | None
    error: float | None
    reason: str | None
    advice: Advice | None


@dataclass(frozen=True, kw_only=True, repr=False)
class ScriptAdvice(Headlined):
    """The advice on one run of a script."""

    headline: str
    exit_status: int
    seconds: float
    speedup: float
    complete: bool
    findings: tuple[LineFinding, ...]
    sites: tuple[Site, ...]


def conclude(
    profile: Profile, adviser: Adviser, findings: Sequence[LineFinding], status: int
) -> ScriptAdvice:
    """Build the final advice on a script: its headline, projected speed-up, findings and slowest places.

    `status` is the script's exit status.
    """
    changed = [each for each in adviser.advised if each.verdict.edits]
    saved = sum(each.steady_seconds * (1 - 1 / (each.verdict.speedup or 1)) for each in changed)
    speedup, sites = profile.wall_seconds / (profile.wall_seconds - saved), _sites(profile, adviser)
    return ScriptAdvice(
        headline=_headline(profile, sites, speedup, len(changed)),
        exit_status=status,
        seconds=profile.wall_seconds,
        speedup=speedup,
        complete=adviser.complete,
        findings=tuple(findings),
        sites=tuple(sites),
    )


def _sites(profile: Profile, adviser: Adviser) -> list[Site]:
    """Return the functions and top-level statements that took over 1% of the time, the slowest first.

    Time spent on imports is left out.
    """
    verdicts = {stack: place for place, each in enumerate(adviser.advised) for stack in each.stacks}
    groups: dict[tuple[Statement, str, int | None], Counter[Stack]] = defaultdict(Counter)
    for (stack, activity), seconds in profile.seconds.items():
        if activity != IMPORTING:
            statement = profile.statement(stack[-1])
            place = None if activity else verdicts.get(stack)
            groups[statement.function or statement, activity, place].update({stack: seconds})
    least = _LEAST_SHARE * profile.seconds_after_imports
    sites = [
        _site(profile, stacks, activity, None if place is None else adviser.advised[place], adviser.reasons)
        for (_, activity, place), stacks in groups.items()
        if stacks.total() > least
    ]
    return sorted(sites, key=lambda site: -site.share)


def _site(
    profile: Profile,
    stacks: Counter[Stack],
    activity: str,
    advised: Advised | None,
    reasons: dict[Stack, str],
) -> Site:
    """Build the report's entry for one function or top-level statement: its time, precision and advice.

    `stacks` has the seconds of each call stack that ends there. `activity` is what it did other than
    computing, such as "reading files", or "". `reasons` says why a stack's code was not replayed.
    """
    lines: Counter[Line] = Counter()
    for stack, seconds in stacks.items():
        lines[stack[-1]] += seconds
    [(line, _)], heaviest = lines.most_common(1), stacks.most_common(1)[0][0]
    types = [found for each, _ in lines.most_common() if (found := profile.types_of(each))]
    verdict = advised.verdict if advised else None
    is_large = stacks.total() > WORTH_ASKING * profile.seconds_after_imports
    why_not = reasons.get(heaviest) if is_large and not activity else None
    return Site(
        name=_name_of(profile.statement(line)),
        file=line[0],
        line=line[1],
        share=stacks.total() / profile.total,
        precision=types[0].precision if types and not activity else None,
        activity=activity or None,
        change=verdict and verdict.change,
        speedup=verdict and verdict.speedup,
        error=verdict and verdict.error,
        reason=verdict.reason if verdict else why_not and f"Not replayed: {why_not.rstrip('.')}.",
        advice=verdict and verdict.advice,
    )


def _name_of(statement: Statement) -> str:
    """Return the name of a statement's function, or at the top level the statement's own first words."""
    if statement.function:
        return statement.function.qualified_name
    value = getattr(statement.node, "value", None)
    text = ast.unparse(value.func) if isinstance(value, ast.Call) else ""
    if not text.replace(".", "").isidentifier() or text in ("print", "float"):
        text = printable(statement.text)
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 3]}..."


def _headline(profile: Profile, sites: Sequence[Site], speedup: float, changes: int) -> str:
    """Say what the whole program would gain, or why it would gain nothing."""
    name, total = os.path.basename(profile.record.main_file or "the script"), profile.wall_seconds
    if changes:
        count = "one change" if changes == 1 else f"{changes} changes"
        times = f"{format_seconds(total / speedup)} in place of {format_seconds(total)}"
        return f"With {count}, {printable(name)} is projected to run {speedup:.2f}× as fast: {times}."
    shares = {activity: profile.share_of(activity) for _, activity in profile.seconds if activity}
    activity = max(shares, key=lambda each: shares[each], default="")
    kept = sum(site.share for site in sites if site.advice)
    untried = sum(site.share for site in sites if not (site.advice or site.activity) and site.precision)
    outcome = "No gain was found" if untried > _MOST_UNTRIED else "Nothing to gain"
    if shares.get(activity, 0) > max(kept, untried, 0.3):
        if activity == IN_CHILDREN:
            return f"No advice: {shares[activity]:.0%} of the time is {activity}, which are not followed."
        return f"{outcome}: {shares[activity]:.0%} of the time is {activity}."
    if kept > untried:
        return f"{outcome}: {kept:.0%} of the time is in code that no lower precision makes faster safely."
    if untried > _LEAST_SHARE:
        return f"No gain was found: {untried:.0%} of the time is in code that was not replayed."
    return "Nothing to gain: no hot place was seen to work on floating-point arrays."
