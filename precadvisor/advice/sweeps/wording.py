"""Wording that a sweep's text and its HTML page share."""

from precadvisor.advice.sweeps.result import Point, Rung, Stretch, Sweep
from precadvisor.advice.wording import waiver
from precadvisor.core.results import DISTURBED, setting_of
from precadvisor.core.units import format_magnitude, format_speed, join_words


def library_of(point: Point) -> str:
    """Name a point's library, with its variant."""
    return point.library + (f" ({point.variant})" if point.variant else "")


def speed_of(point: Point) -> str:
    """Format a point's speed-up, with "~" if the baseline's time is less reliable than its own."""
    weakened = point.speedup and point.speedup_evidence != point.evidence
    return ("~" if weakened else "") + format_speed(point.speedup)


def evidence_of(stretch: Stretch) -> str:
    """Say how the times in a range of sizes are known, as in "measured" or "3 measured, 1 estimated"."""
    mixed = len(stretch.evidence) > 1
    return ", ".join(f"{count} {grade}" if mixed else grade for grade, count in stretch.evidence.items())


def caveats_of(stretch: Stretch) -> list[str]:
    """List the caveats on the best setting for a range of sizes: a near tie, and FP16's input limit."""
    caveats = [f"a near tie with {stretch.near_tie}"] if stretch.near_tie else []
    if stretch.safe_max_abs:
        caveats.append(f"for magnitudes under {format_magnitude(stretch.safe_max_abs)}")
    return caveats


def speed_legend(sweep: Sweep) -> str:
    """Write the note on what the speeds are compared with, and on the tolerance."""
    baselines = [rung.advice.baseline for rung in sweep.rungs]
    names = dict.fromkeys(
        str(setting_of(baseline)) for baseline in baselines if baseline and baseline.seconds
    )
    parts = [f"Speed is against {join_words(names, 'or')} at the same size."] if names else []
    if any(speed_of(point).startswith("~") for rung in sweep.rungs for point in rung.points):
        parts.append("~ marks a speed against a baseline whose time was not measured.")
    picks = filter(None, (rung.advice.best for rung in sweep.rungs))
    if waived := dict.fromkeys(pick.precision for pick in picks if (pick.error or 0) > sweep.tolerance):
        parts.append(f"{waiver(sweep.tolerance, list(waived)).capitalize()}.")
    else:
        parts.append(f"The tolerance is {sweep.tolerance:g}.")
    return " ".join(parts)


def remarks_on(rung: Rung) -> list[str]:
    """List the short notes to show beside one size."""
    remarks = {
        "asked about": rung.given,
        "no time for trials": rung.out_of_time,
        "device busy": any(finding.rule == DISTURBED for finding in rung.advice.findings),
    }
    return [remark for remark, applies in remarks.items() if applies]


def bar_share(point: Point, rung: Rung) -> float:
    """Return a point's bar length from 0 to 1, relative to the fastest at the same size.

    With one scale for all sizes, one huge speed-up would flatten every other bar.
    """
    return min(other.seconds for other in rung.points) / point.seconds
