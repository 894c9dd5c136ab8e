"""Reduces one size's advice to a point for each precision."""

from precadvisor.advice.answer import Advice
from precadvisor.advice.choose import wants_quantised
from precadvisor.advice.sweeps.ladder import growing_axes
from precadvisor.advice.sweeps.result import GRADES, Point, Rung, weakest
from precadvisor.core.precisions import PRECISIONS, QUANTISED
from precadvisor.core.results import Candidate
from precadvisor.core.units import format_shape
from precadvisor.workloads.base import Workload
from precadvisor.workloads.question import Question


def label_of(workload: Workload, given: Workload) -> str:
    """Label one size of a sweep of `given`, as in "512×512" or "batch 8"."""
    return format_shape(workload.shape) if growing_axes(given) else f"batch {workload.batch}"


def make_rung(question: Question, advice: Advice, given: Workload, *, out_of_time: bool = False) -> Rung:
    """Build one row of a size sweep from its advice: the best time in each precision at that size.

    `given` is the size that the user asked about. `out_of_time` says that this size's trials were skipped.
    """
    workload = question.workload
    picked = advice.best and advice.best.precision
    wanted = [p for p in PRECISIONS if p not in QUANTISED or wants_quantised(question, p) or p == picked]
    leaders = filter(None, (_leader(advice, precision) for precision in wanted))
    # Stored trials cost no time, and a device that is not on this machine has none to run.
    could_be_tried = any(c.installed and c.status == "ok" for c in advice.candidates)
    untried = not any(c.evidence != "estimated" for c in advice.candidates)
    return Rung(
        label=label_of(workload, given),
        size=max((workload.shape[axis] for axis in growing_axes(given)), default=workload.batch),
        given=workload == given,
        out_of_time=(out_of_time or not advice.complete) and could_be_tried and untried,
        points=tuple(_point(workload, advice, candidate) for candidate in leaders),
        advice=advice,
    )


def _leader(advice: Advice, precision: str) -> Candidate | None:
    """Return the best candidate in a precision, or None. A measured time ranks above an estimated one."""
    if advice.best and advice.best.precision == precision:
        return advice.best
    any_installed = any(candidate.installed for candidate in advice.candidates)
    timed = [
        candidate
        for candidate in advice.candidates
        if candidate.precision == precision and candidate.seconds
        if candidate.installed or not any_installed
    ]
    return min(timed, key=lambda c: (c.status != "ok", GRADES.index(c.evidence), c.seconds), default=None)


def _point(workload: Workload, advice: Advice, candidate: Candidate) -> Point:
    """Build a chart point from a timed candidate: its time, speed-up, rate and arithmetic intensity."""
    assert candidate.seconds
    baseline = advice.baseline if candidate.speedup else None
    return Point(
        precision=candidate.precision,
        library=candidate.library,
        variant=candidate.variant,
        status=candidate.status,
        picked=candidate == advice.best,
        seconds=candidate.seconds,
        ops_per_second=workload.operations / candidate.seconds,
        ops_per_byte=workload.operations / workload.traffic(candidate.precision),
        evidence=candidate.evidence,
        speedup=candidate.speedup,
        speedup_evidence=weakest(candidate.evidence, baseline.evidence) if baseline else None,
        seconds_range=candidate.seconds_range,
        speedup_range=candidate.speedup_range,
    )
