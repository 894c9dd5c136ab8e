"""Puts the answer of `tune` together."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from precadvisor.advice.answer import Advice, Handover
from precadvisor.advice.tuned.full_accuracy import full_accuracy_hint
from precadvisor.advice.tuned.headline import headline, shown_diagnoses
from precadvisor.advice.tuned.ranking import Ranking
from precadvisor.core.results import DISTURBED, Candidate, Finding, OnArrays
from precadvisor.tuning.diagnosis import describe_step
from precadvisor.tuning.report import StepDetail


class TunedAnswer(NamedTuple):
    """An answer, with what the terminal and the page show beside it."""

    advice: Advice
    name: str
    steps: tuple[StepDetail, ...]
    reference: str  # The precision that errors are measured against.


def conclude(
    ranking: Ranking, findings: Sequence[Finding], handover: Handover | None, snippet: str | None
) -> TunedAnswer:
    """Build the result of `tune` from the ranked candidates: the advice, and the details to display.

    `findings` are notes about the machine. `handover` is what `Advice.function` and `Advice.save` will call,
    and `snippet` is the code that runs the best candidate.
    """
    request, report, best, race = ranking.request, ranking.report, ranking.best, ranking.race
    steps = ranking.steps_of(best) if best else _most_telling_steps(ranking)
    explaining = {each.precision for each in shown_diagnoses(report, steps)} if best else set()
    diagnoses = sorted(report.diagnoses, key=lambda each: each.precision not in explaining)
    disturbed = [finding for finding in (race.findings if race else ()) if finding.rule == DISTURBED]
    kept = ranking.on_fp32_arguments()
    own_findings = (*report.findings, *([_fp32_arguments(kept)] if kept else []), *disturbed[:1])
    hints = (*_wide_for_speed(ranking), *full_accuracy_hint(steps, request.device), *_loss_scaling(ranking))
    complete = report.complete and (race is None or race.complete)
    sentences = [headline(ranking, steps, complete=complete)]
    if any(finding.rule == DISTURBED for finding in own_findings):
        sentences.append("Timings may be unreliable: the device was busy.")
    workload: dict[str, object] = {"name": report.kind, "shape": list(report.shape), "batch": 1}
    if report.kind != "function":
        workload |= {"model": report.name, "training": request.objective is not None}
    libraries = dict.fromkeys(candidate.library for candidate in ranking.candidates)
    advice = Advice(
        headline=" ".join(sentences),
        workload=workload,
        device=request.device,
        tolerance=request.tolerance,
        complete=complete,
        best=best,
        baseline=ranking.original,
        best_by_library={name: ranking.choose(request._replace(libraries=(name,))) for name in libraries},
        candidates=tuple(sorted(ranking.candidates, key=lambda c: (c.status != "ok", c.seconds or math.inf))),
        findings=(*(each.finding for each in diagnoses), *hints, *own_findings, *findings),
        snippet=snippet,
        metric=request.metric.name,
        steps=tuple(detail.step for detail in steps),
        on_arrays={
            "fp32": OnArrays(tolerance=request.tolerance, best=kept, baseline=kept, candidates=(kept,))
        }
        if kept
        else {},
        _handover=handover,
    )
    return TunedAnswer(advice, report.name, steps, report.reference)


def _fp32_arguments(kept: Candidate) -> Finding:
    """Return a note on how much faster the user's unchanged code runs when given FP32 arguments.

    `kept` is the candidate that holds that measurement.
    """
    message = f"On FP32 arrays your own code is {kept.speedup:.2f}× as fast, and within the tolerance."
    fix = "To save the casts, keep the arguments in FP32 from the start. function() takes them too."
    return Finding("fp32-arguments", "info", message, fix)


def _loss_scaling(ranking: Ranking) -> list[Finding]:
    """Return a note that loss scaling is needed if FP16 training is recommended, or else an empty list."""
    if not (ranking.request.objective and ranking.best and ranking.best.precision == "fp16"):
        return []
    fix = "The step from `function()` does that. In your own loop, use torch.amp.GradScaler."
    return [Finding("loss-scaling", "info", "fp16 training needs loss scaling.", fix)]


def _most_telling_steps(ranking: Ranking) -> tuple[StepDetail, ...]:
    """Return the per-operation results of the tried setting with the most problems, such as overflow.

    They are displayed when no setting can be recommended.
    """
    everyones = [proposal.steps for proposal in ranking.report.proposals]
    return max(everyones, key=lambda steps: sum(bool(detail.step.problem) for detail in steps))


def _wide_for_speed(ranking: Ranking) -> list[Finding]:
    """Return a note if the best candidate keeps operations in higher precision, but not for accuracy.

    The list is empty otherwise.
    """
    if (best := ranking.best) is None or best is ranking.original:
        return []
    wide = [detail.step for detail in ranking.steps_of(best) if detail.step.name in best.overrides]
    if not (steps := [step for step in wide if not step.problem]):
        return []
    others = f" and {len(steps) - 1} more" if len(steps) > 1 else ""
    message = f"Accuracy is not what keeps {describe_step(steps[0])}{others} wide"
    why = f"casts would cost more than they save, or the library has no {best.precision} there"
    return [Finding("wide-for-speed", "info", f"{message}: {why}.")]
