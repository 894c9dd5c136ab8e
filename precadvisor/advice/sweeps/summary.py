"""Reads the rungs as a whole: where the answer flips, the roofline, and what to warn of."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from precadvisor.advice.answer import Advice, findings_of
from precadvisor.advice.headline import describe_pick, describe_subject
from precadvisor.advice.sweeps.ladder import growing_axes
from precadvisor.advice.sweeps.result import GRADES, Ceiling, Roofline, Rung, Stretch, Sweep, weakest
from precadvisor.core.devices import Device, kind_in_words
from precadvisor.core.precisions import PRECISIONS, TIE
from precadvisor.core.results import Finding, find_candidate, setting_of
from precadvisor.core.units import format_shape, join_words
from precadvisor.workloads.base import Workload
from precadvisor.workloads.question import Question


def summarise(question: Question, rungs: Sequence[Rung], opening: Advice) -> Sweep:
    """Combine the answers at each size (`rungs`, smallest first) into a `Sweep`.

    `opening` is the estimate made before the sweep began, which shows whether device detection timed out.
    """
    device = next(rung.advice.device for rung in rungs if rung.given)
    subject = describe_subject(_without_size(question.workload), join_words(_device_names(rungs)))
    stretches = _stretches(rungs)
    return Sweep(
        headline=_headline(subject, rungs, stretches),
        subject=subject,
        workload=question.workload.to_dict(),
        varies="shape" if growing_axes(question.workload) else "batch",
        device=device,
        tolerance=question.tolerance,
        complete=opening.complete and all(rung.advice.complete and not rung.out_of_time for rung in rungs),
        rungs=tuple(rungs),
        stretches=stretches,
        roofline=_roofline(question.workload, device, rungs),
        findings=(*_time_findings(question, rungs), *_warnings(rungs, opening)),
    )


def _without_size(workload: Workload) -> str:
    """Describe the workload, leaving out the size that the sweep varies."""
    if growing_axes(workload):
        return workload.describe().replace(f" {format_shape(workload.shape)}", "", 1)
    return replace(workload, batch=1).describe()


def _stretches(rungs: Sequence[Rung]) -> tuple[Stretch, ...]:
    """Group a sweep's consecutive sizes into ranges that have the same recommended setting."""
    stretches: list[Stretch] = []
    held = rungs[0].advice  # The answer since the last flip.
    for pick, group in groupby(range(len(rungs)), key=lambda index: _pick_of(rungs[index].advice)):
        indices = list(group)
        along = [rungs[index].advice for index in indices]
        flip = not all(_still_holds(held, advice) for advice in along)
        if flip:
            held = along[0]
        best = along[0].best
        picks = [advice.best for advice in along if advice.best]
        grades = Counter(each.evidence for each in picks)
        stretches.append(
            Stretch(
                first=indices[0],
                last=indices[-1],
                sizes=_describe_sizes(rungs[indices[0]], rungs[indices[-1]]),
                answer=_describe_answer(along[0], rungs),
                library=best.library if best else None,
                precision=best.precision if best else None,
                variant=best.variant if best else None,
                evidence={grade: grades[grade] for grade in GRADES if grade in grades},
                safe_max_abs=min((each.safe_max_abs for each in picks if each.safe_max_abs), default=None),
                flip=flip,
                near_tie=None if pick == _pick_of(held) else _describe_answer(held, rungs),
            )
        )
    return tuple(stretches)


def _pick_of(advice: Advice) -> tuple[str | None, ...] | None:
    """Return an answer's device and best setting as a tuple to compare, or None if it has no pick."""
    best = advice.best
    return (advice.device.id, best.library, best.precision, best.variant) if best else None


def _still_holds(earlier: Advice, later: Advice) -> bool:
    """Return whether the setting recommended at one size is still about as fast as the best at a larger one.

    This keeps timing noise between near-equal settings from counting as a change of recommendation.
    """
    if _pick_of(earlier) == _pick_of(later):
        return True
    if earlier.best is None or later.best is None:
        return False
    if (earlier.device.id, earlier.best.precision) != (later.device.id, later.best.precision):
        return False
    kept = find_candidate(later.candidates, setting_of(earlier.best))
    if not (kept and kept.status == "ok" and kept.seconds and later.best.seconds):
        return False
    if kept.evidence == "estimated" and later.best.evidence != "estimated":
        return False  # An estimate cannot show a tie with a trial.
    return 1 / TIE <= kept.seconds / later.best.seconds <= TIE


def _describe_answer(advice: Advice, rungs: Sequence[Rung]) -> str:
    """Name the setting that `advice` recommends, with its device if the sweep's `rungs` use several."""
    if advice.best is None:
        return "no allowed setting"
    if len(_device_names(rungs)) > 1:
        return f"{describe_pick(advice.best)} on the {kind_in_words(advice.device)}"
    return describe_pick(advice.best)


def _describe_sizes(first: Rung, last: Rung) -> str:
    """Name a range of sizes, as in "64×64 to 512×512"."""
    return first.label if first is last else f"{first.label} to {last.label.removeprefix('batch ')}"


def _device_names(rungs: Sequence[Rung]) -> list[str]:
    """Return the devices that the sweep used. With host data, small sizes may go to the CPU."""
    return list(dict.fromkeys(rung.advice.device.name for rung in rungs))


def _headline(subject: str, rungs: Sequence[Rung], stretches: Sequence[Stretch]) -> str:
    """Write the sweep's headline: one answer for every size, or the sizes where it changes."""
    span = _describe_sizes(rungs[0], rungs[-1])
    grades = {grade for stretch in stretches for grade in stretch.evidence}
    if not grades:
        return f"No allowed setting meets the request for {subject}, at {span}."
    flips = [stretch.first for stretch in stretches if stretch.flip]
    # Where trials meet estimates, a flip may be only the model's error.
    guesses = [rungs[flip].label for flip in flips if len(grades) > 1 and _is_guess(rungs, flip)]
    firm = [rungs[flip].label for flip in flips if rungs[flip].label not in guesses]
    if len(stretches) == 1:
        headline = f"Use {stretches[0].answer} for {subject}, at every size from {span}."
    elif not flips:
        headline = (
            f"Use {stretches[0].precision} for {subject}, at every size from {span}. "
            f"The pick changes, but {stretches[0].answer} stays within {TIE - 1:.0%} of it."
        )
    elif firm:
        headline = f"For {subject}, the answer flips at {join_words(firm)}."
    else:
        return f"For {subject}, estimates suggest that the answer flips at {join_words(guesses)}."
    if guesses:
        return f"{headline} Estimates suggest that it also flips at {join_words(guesses)}."
    if "estimated" not in grades:
        return headline
    return (
        f"{headline} This is partly an estimate." if len(grades) > 1 else f"{headline} This is an estimate."
    )


def _is_guess(rungs: Sequence[Rung], flip: int) -> bool:
    """Return whether a change of recommendation at size index `flip` rests on an estimated time.

    That is so if the best setting's time is estimated at that size, or at the one before.
    """
    picks = [rung.advice.best for rung in rungs[flip - 1 : flip + 1]]
    return any(pick and pick.evidence == "estimated" for pick in picks)


def _roofline(workload: Workload, device: Device, rungs: Sequence[Rung]) -> Roofline | None:
    """Build the device's roofline for the precisions shown, or return None if its peaks are unknown."""
    shown = {point.precision for rung in rungs for point in rung.points}
    units = ("vector", "matrix") if workload.uses_matrix_units else ("vector",)
    ceilings = []
    # FP32 is always drawn: a precision with no peak of its own is computed in it.
    for precision in (p for p in PRECISIONS if p in shown or p == "fp32"):
        if peaks := [peak for unit in units if (peak := device.peak(precision, unit))]:
            peak = max(peaks, key=lambda peak: peak.ops_per_second)
            ceilings.append(
                Ceiling(
                    precision=precision,
                    unit=peak.unit,
                    ops_per_second=peak.ops_per_second,
                    lower_bound=peak.lower_bound,
                    evidence=peak.evidence,
                )
            )
    if not (ceilings and device.bandwidth_bytes_per_second):
        return None
    return Roofline(
        bandwidth_bytes_per_second=device.bandwidth_bytes_per_second,
        # The bandwidth comes from the same probe, profile or table as the peaks.
        bandwidth_evidence=weakest(*(ceiling.evidence for ceiling in ceilings)),
        ceilings=tuple(ceilings),
    )


def _time_findings(question: Question, rungs: Sequence[Rung]) -> list[Finding]:
    """Warn about the sizes that there was no time to try."""
    late = [rung.label for rung in rungs if rung.out_of_time]
    if not late:
        return []
    message = f"The {question.timeout:g} s ran out before any trial at {join_words(late)}."
    fix = "The figures there are estimates; a longer --timeout measures them."
    return [Finding("sweep-out-of-time", "warning", message, fix)]


def _warnings(rungs: Sequence[Rung], opening: Advice) -> list[Finding]:
    """Merge the findings from all sizes of a sweep into one per rule, saying at which sizes each applies.

    The wording at the user's own size is preferred. `opening` is the estimate made before the sweep began,
    whose warning of incomplete measurement is added.
    """
    found: dict[str, dict[str, Finding]] = {}
    for rung in sorted(rungs, key=lambda rung: not rung.given):
        for finding in findings_of(rung.advice):
            everywhere = all(finding in other.advice.findings for other in rungs)
            if finding.severity != "info" or everywhere:
                found.setdefault(finding.rule, {}).setdefault(rung.label, finding)
    warnings = []
    for by_label in found.values():
        (label, finding), *others = by_label.items()
        if list(by_label.values()) != [finding] * len(rungs):
            sizes = "sizes" if len(others) > 1 else "size"
            also = f" (and {len(others)} more {sizes})" if others else ""
            finding = replace(finding, message=f"At {label}{also}: {finding.message}")
        warnings.append(finding)
    cut_short = [finding for finding in opening.findings if finding.rule == "measurement-incomplete"]
    return list(dict.fromkeys([*warnings, *cut_short]))
