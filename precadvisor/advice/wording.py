"""An answer in words and rows, for the terminal and the service's page alike."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from precadvisor.advice.answer import Advice
from precadvisor.advice.choose import is_guess, is_needed
from precadvisor.advice.reasons import Reason, every_reason, main_reasons, never_ran
from precadvisor.advice.rules.arrays import CHANNELS_LAST
from precadvisor.core.precisions import QUANTISED, TIE
from precadvisor.core.results import Candidate, setting_of
from precadvisor.core.units import (
    format_bytes,
    format_seconds,
    format_seconds_range,
    format_speed,
    join_words,
    printable,
)
from precadvisor.estimates.estimator import WRAPPER
from precadvisor.workloads.metric import GRADIENTS
from precadvisor.workloads.question import DEFAULT_TOLERANCE

SCREEN_LINES, SCREEN_COLUMNS = 24, 100
_MOST_ROWS, _MOST_REASONS = 5, 3
_SHORT_VARIANT = 16  # Characters.
_HEADINGS = ("library", "precision", "variant", "time", "range", "per item", "speed", "error", "evidence", "")
_MODEL_ERRORS = {
    "l2": "those of the model's output",
    GRADIENTS.name: "the worst gradient's share of its noise",
}


class Row(NamedTuple):
    """One candidate's row of the table."""

    cells: tuple[str, ...]  # The last says why a faster row lost, or that this one is the baseline.
    picked: bool
    usable: bool
    speedup: float | None


class Description(NamedTuple):
    """An answer laid out for display: its headline, table, reasons and code."""

    headline: str
    summary: str  # The gain, and any caveats.
    headings: tuple[str, ...]
    rows: tuple[Row, ...]
    legend: str
    reasons: tuple[Reason, ...]
    code: str
    more: str  # What is left out, and how to get it.

    def blocks(self, width: int = SCREEN_COLUMNS) -> list[list[str]]:
        """Return the lines to print, grouped into paragraphs, the headline first."""
        cells = [self.headings, *(row.cells for row in self.rows)]
        marks = ["  ", *("▸ " if row.picked else "  " for row in self.rows)]
        table = [mark + line for mark, line in zip(marks, _aligned(cells), strict=True)] if self.rows else []
        return [
            [*_wrapped(self.headline, width), *_wrapped(self.summary, width)],
            [*table, *_wrapped(self.legend, width, "  ", "  ")],
            [line for reason in self.reasons for line in _wrapped(str(reason), width, "- ", "  ")],
            [f"    {line}" for line in self.code.splitlines()],
            _wrapped(self.more, width),
        ]


def describe(advice: Advice, explain: bool = False) -> Description:
    """Lay out the advice for display, as a headline, a table of candidates, bullet points and code.

    Unless `explain` is set, table rows and bullet points are dropped until it fits one terminal screen.
    """
    everyone = _timed_candidates(advice)
    if explain:
        return _lay_out(advice, everyone, every_reason(advice), 0, per_item=True)
    # Estimates for work that does not run would only hide the failure.
    rows, essential = ([], 0) if never_ran(advice) else _rows_that_matter(advice, everyone)
    reasons = [r for n, r in enumerate(main_reasons(advice, rows)) if n < _MOST_REASONS or r.essential]
    while True:
        shown = [candidate for candidate in everyone if candidate in rows]
        description = _lay_out(advice, shown, reasons, len(everyone) - len(shown), per_item=False)
        if sum(len(block) + 1 for block in description.blocks() if block) - 1 <= SCREEN_LINES:
            return description
        spare_reason = bool(reasons) and not reasons[-1].essential
        if len(rows) > essential + 1 or (len(rows) > essential and (len(reasons) < 2 or not spare_reason)):
            rows.pop()
        elif spare_reason:
            reasons.pop()
        else:
            return description


def _timed_candidates(advice: Advice) -> list[Candidate]:
    """Return the candidates that have a time, fastest first, always including the baseline."""
    known = {setting_of(c): c for c in (advice.baseline, *advice.candidates) if c and c.seconds}
    return sorted(known.values(), key=lambda candidate: candidate.seconds or 0)


def _rows_that_matter(advice: Advice, everyone: Sequence[Candidate]) -> tuple[list[Candidate], int]:
    """Choose which candidates in `everyone` the table shows, the most useful first.

    Also return how many leading rows, the best and the baseline, must stay even if space is short.
    """
    best = advice.best
    kept = [setting_of(candidate) for candidate in (best, advice.baseline) if candidate]
    rows = [candidate for candidate in everyone if setting_of(candidate) in kept]
    essential, solid = len(rows), [c for c in everyone if c.installed is not False and not is_guess(c)]
    # Once something has been timed, estimates for the other libraries add little.
    timed = {c.library for c in solid if c.evidence == "measured" or c.error_evidence == "measured"}
    own = [c for c in everyone if best and c.library == best.library]
    pool = [c for c in everyone if c in own or (c in solid and (c.library in timed or not timed))] or everyone
    pool = [c for c in pool if c in own or WRAPPER not in (c.source or "")] or pool  # They repeat a row.
    rows += [c for c in pool if best and (c.seconds or 0) < (best.seconds or 0)][:1]
    for wanted in ("fp16", "fp32"):  # What people come to ask about.
        rows += [c for c in pool if c.precision == wanted and all(r.precision != wanted for r in rows)][:1]
    if best and advice.baseline and best.library != advice.baseline.library:
        # The pick's precision may be of no use in the library that people know.
        rows += [c for c in pool if (c.library, c.precision) == (advice.baseline.library, best.precision)][:1]
    for trait in ("library", "precision"):
        for candidate in pool:
            if all(getattr(row, trait) != getattr(candidate, trait) for row in rows):
                rows.append(candidate)
    return list(dict.fromkeys(rows))[:_MOST_ROWS], essential


def _lay_out(
    advice: Advice, shown: Sequence[Candidate], reasons: Sequence[Reason], hidden: int, *, per_item: bool
) -> Description:
    """Build the printed answer from these rows and reasons, dropping detail until the table fits.

    `hidden` counts the rows left out. `per_item` is for --explain, which adds times per item of the batch.
    """
    headline, *summary = re.split(r"(?<=\.) (?=[A-Z])", advice.headline, maxsplit=1)
    batch = advice.workload.get("batch", 1) if per_item else 1
    # A wide table first loses its times' ranges, then its speeds', and then its long variants' ends.
    for detail in (3, 2, 1, 0):
        cells = [
            _cells(advice, candidate, batch, max(detail, 2) if per_item else detail) for candidate in shown
        ]
        kept = [index for index in range(len(_HEADINGS)) if any(row[index] for row in cells)]
        headings, *cells = [tuple(row[index] for index in kept) for row in (_HEADINGS, *cells)]
        if max(map(len, _aligned([headings, *cells]))) + 2 <= SCREEN_COLUMNS:
            break
    rows = [
        Row(own, candidate == advice.best, candidate.status == "ok", candidate.speedup)
        for own, candidate in zip(cells, shown, strict=True)
    ]
    offers = ["--code prints the whole program"] if advice.best else []
    if not per_item:
        noun = "rows" if hidden > 1 else "row"
        also = f"{hidden} more {noun} and " if hidden else ""
        offers.append(f"--explain gives {also}every reason")
    more = f"{'; '.join(offers)}." if offers else ""
    legend = _legend(advice, shown, in_full=per_item) if shown else ""
    return Description(
        headline, "".join(summary), headings, tuple(rows), legend, tuple(reasons), advice.usage or "", more
    )


def _cells(advice: Advice, candidate: Candidate, batch: int, detail: int) -> tuple[str, ...]:
    """Format a candidate's row of the results table. A `batch` over 1 adds the time per item.

    `detail` is 3 for everything. 2 drops the time's range, 1 also the speed-up's, and 0 also shortens the
    variant's name.
    """
    speed, span, variant = format_speed(candidate.speedup), candidate.speedup_range, candidate.variant or ""
    return (
        printable(candidate.library),
        printable(candidate.precision),
        printable(variant if detail else _shortened(variant)),
        format_seconds(candidate.seconds or 0),
        format_seconds_range(candidate.seconds_range) if detail > 2 else "",
        format_seconds((candidate.seconds or 0) / batch) if batch > 1 else "",
        f"{speed} ({_two_digits(span[0])} to {_two_digits(span[1])})"
        if speed and span and detail > 1
        else speed,
        _format_error(candidate),
        printable(candidate.evidence),
        _remark(advice, candidate),
    )


def _shortened(variant: str) -> str:
    """Shorten a variant name, which is options joined by "+", to fit a narrow table column.

    The last option is kept if it fits, as that is usually where rows differ.
    """
    if len(variant) <= _SHORT_VARIANT:
        return variant
    ending = f"...+{variant.rpartition('+')[2]}"
    return ending if len(ending) <= _SHORT_VARIANT else f"{variant[: _SHORT_VARIANT - 3]}..."


def _remark(advice: Advice, candidate: Candidate) -> str:
    """Say in a word or two why a faster candidate was not picked, or mark the baseline."""
    best = advice.best
    if candidate.status != "ok":
        return "overflows" if any(f.rule == "overflow" for f in candidate.findings) else candidate.status
    if candidate == best:
        return ""
    if not best or (candidate.seconds or 0) >= (best.seconds or 0):
        return "baseline" if advice.baseline and setting_of(candidate) == setting_of(advice.baseline) else ""
    causes = {
        "not allowed": candidate not in advice.candidates,
        "needs channels_last": any(finding.rule == CHANNELS_LAST for finding in candidate.findings),
        "not installed": candidate.installed is False and best.installed is not False,
        "a guess": is_guess(candidate) and candidate.library != best.library,
        "near tie": (candidate.seconds or 0) * TIE >= (best.seconds or 0),
        "no tolerance given": candidate.precision in QUANTISED
        and (advice.tolerance == DEFAULT_TOLERANCE or advice.metric == GRADIENTS.name)
        and (best.precision not in QUANTISED or (is_needed(best) and not is_needed(candidate))),
    }
    return next((cause for cause, holds in causes.items() if holds), "not timed")


def _two_digits(value: float) -> str:
    """Format a number to two significant digits, or as a whole number from 10 up."""
    return f"{value:.2g}" if value < 10 else f"{value:.0f}"  # .2g would write 120 as 1.2e+02.


def _format_error(candidate: Candidate) -> str:
    """Format a candidate's error, with "~" in front if it is estimated."""
    if not candidate.error or candidate.precision == "fp64":
        return ""
    return ("~" if candidate.error_evidence == "estimated" else "") + f"{candidate.error:.1e}"


def waiver(tolerance: float, precisions: Sequence[str]) -> str:
    """Return the clause "the tolerance of ... is waived for ...", for precisions allowed to exceed it.

    It says "default tolerance" unless FP64 is listed, as only an FP64 solve may exceed one that the user
    gave.
    """
    kind = "tolerance" if "fp64" in precisions else "default tolerance"
    return f"the {kind} of {tolerance:g} is waived for {join_words(precisions)}"


def _legend(advice: Advice, shown: Sequence[Candidate], *, in_full: bool) -> str:
    """Write the note under the table on how errors are measured, and on the tolerance.

    `in_full` adds the baseline, the noise floor and any build costs.
    """
    best, on_sample = advice.best, any(c.error_data == "sample" for c in advice.candidates)
    if "model" in advice.workload:  # Not every model runs in fp64, or takes random numbers.
        errors = _MODEL_ERRORS.get(advice.metric, f"by {advice.metric}") + (
            " on your data" if on_sample else ""
        )
    else:
        errors = "against fp64 on " + ("your data" if on_sample else "standard normal data")
    estimates = " (~ is estimated)" if any(_format_error(c).startswith("~") for c in shown) else ""
    over = {c.precision: c for c in shown if c.status == "ok" and (c.error or 0) > advice.tolerance}
    limit = f"the tolerance is {advice.tolerance:g}"
    if over:
        limit = waiver(advice.tolerance, list(over))
    parts = [f"Errors are {errors}{estimates}; {limit}."]
    if in_full and advice.baseline and advice.baseline.seconds:
        parts.insert(0, f"Speed is against {setting_of(advice.baseline)}.")
    if in_full and best and best.noise_floor_db is not None and best.error_evidence == "measured":
        parts.append(f"The pick's noise floor is {best.noise_floor_db:.0f} dB.")
    costs = [(c, _format_build_cost(c)) for c in shown] if in_full and "model" in advice.workload else []
    if listed := "; ".join(f"{setting_of(c)} {cost}" for c, cost in costs if cost):
        parts.append(f"Build time and peak memory: {listed}.")
    return " ".join(parts)


def _format_build_cost(candidate: Candidate) -> str:
    """Format a candidate's build time and peak memory, where they are known."""
    seconds, size = candidate.build_seconds, candidate.memory_bytes
    parts = [format_seconds(seconds) if seconds else None, format_bytes(size) if size else None]
    return ", ".join(filter(None, parts))


def _aligned(rows: Sequence[Sequence[str]]) -> Iterable[str]:
    """Pad the cells into columns, and return the lines."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _wrapped(text: str, width: int, first: str = "", later: str = "") -> list[str]:
    """Wrap text to `width`, with these indents for the first line and the later ones."""
    indents = {"initial_indent": first, "subsequent_indent": later}
    return textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]
