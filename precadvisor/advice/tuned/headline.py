"""The first sentences of the answer of `tune`."""

from collections.abc import Sequence

from precadvisor.advice.choose import FUNCTION_TIE
from precadvisor.advice.tuned.ranking import Ranking
from precadvisor.core.results import Candidate
from precadvisor.core.units import join_words
from precadvisor.tuning.diagnosis import describe_step
from precadvisor.tuning.report import Diagnosis, StepDetail, TuningReport


def headline(ranking: Ranking, steps: Sequence[StepDetail], *, complete: bool) -> str:
    """Write `tune`'s headline: what to run and what it gains, or why the user's code should stay as it is.

    `steps` are the operations in the answer's table. `complete` is false if time ran out.
    """
    best, name = ranking.best, ranking.report.name
    cause = _cause(ranking.report, steps)
    if best is None:
        asked = join_words(ranking.request.precisions or ["any precision"], "or")
        sentences = [f"No way was found to run {name} in {asked} within the tolerance{cause}."]
        sentences += [each.finding.message for each in ranking.report.diagnoses if each.is_about_the_result]
        if ranking.original.status == "failed":
            sentences.append(_original_problem(ranking))
        elif not cause and (failed := [each for each in ranking.report.proposals if each.trial.failure]):
            sentences.append(f"The trial in {failed[0].setting.precision} failed: {failed[0].trial.failure}.")
    elif best is ranking.original:
        sentences = _keep(ranking, cause, complete=complete)
    else:
        sentences = [
            f"Run {name} in {_describe_choice(ranking, best, steps)}.",
            _gain(ranking, best),
            _original_problem(ranking),
        ]
    kept = ranking.on_fp32_arguments()
    if best and kept and (kept.speedup or 0) > (best.speedup or 1) * FUNCTION_TIE:
        sentences.append(
            f"With its arguments kept in fp32, it is {kept.speedup:.2f}× as fast as the original."
        )
    if not complete:
        sentences.append("The time ran out, so this is the best so far.")
    return " ".join(filter(None, sentences))


def shown_diagnoses(report: TuningReport, steps: Sequence[StepDetail]) -> list[Diagnosis]:
    """Return the report's explanations of the problems, such as overflow, that `steps` are marked with.

    `steps` are the operations of the tuned code, as listed in the answer's table.
    """
    problems = {(detail.step.name, detail.step.problem) for detail in steps}
    return [each for each in report.diagnoses if (each.step, each.problem) in problems]


def _cause(report: TuningReport, steps: Sequence[StepDetail]) -> str:
    """Return a clause such as ", because of `x`", naming the operation that fails in low precision, or ""."""
    by_name = {detail.step.name: detail.step for detail in steps}
    blamed = shown_diagnoses(report, steps)
    return f", because of {describe_step(by_name[blamed[0].step])}" if blamed else ""


def _keep(ranking: Ranking, cause: str, *, complete: bool) -> list[str]:
    """Return the sentences that advise leaving the user's code as it is. `cause` is a "because" clause."""
    report, why = ranking.report, _why_kept(ranking, complete=complete)
    if cause and not any(proposal.may_gain for proposal in report.proposals[1:] if not proposal.accurate):
        elsewhere = f"Elsewhere, {report.diagnoses[0].precision} would fail{cause}."
        return [f"Keep {report.name} as it is.", why, elsewhere]
    return [f"Keep {report.name} as it is{cause}.", why]


def _why_kept(ranking: Ranking, *, complete: bool) -> str:
    """Return a sentence on why no lower precision beats the user's original code, or an empty string.

    `complete` is false if time ran out.
    """
    original, *others = ranking.candidates
    rivals = [candidate.seconds for candidate in others if candidate.status == "ok" and candidate.seconds]
    if original.seconds and rivals:
        ratio = min(rivals) / original.seconds
        return f"The fastest alternative that is accurate takes {ratio:.2f}× its time."
    if any(c.seconds or c.status == "failed" for c in others) or not (complete and ranking.request.is_local):
        return ""
    return f"No lower precision is faster in {original.library} on {ranking.request.device.name}."


def _describe_choice(ranking: Ranking, best: Candidate, steps: Sequence[StepDetail]) -> str:
    """Name the best candidate's precision, and the operations that it keeps in a higher one.

    An example is "fp32, with `x` and 2 more steps in fp64".
    """
    label = best.precision if best.library == ranking.original.library else f"{best.library} {best.precision}"
    if best.variant:
        label += f" ({best.variant})"
    if not (kept := [detail.step for detail in steps if detail.step.name in best.overrides]):
        return f"{label} throughout" if ranking.report.kind == "function" else label
    blamed = [each.step for each in shown_diagnoses(ranking.report, steps)]
    named = describe_step(min(kept, key=lambda step: (step.name not in blamed, not step.problem)))
    if len(kept) > 1:
        named += " and 1 more step" if len(kept) == 2 else f" and {len(kept) - 1} more steps"
    return f"{label}, with {named} in {join_words(sorted({step.precision for step in kept}), 'or')}"


def _gain(ranking: Ranking, best: Candidate) -> str:
    """Return a sentence that gives the best candidate's speed-up over the original code, and its error."""
    error = f"an error of {best.error:.1e}" if best.error else _no_error(ranking)
    if gain := best.speedup:
        speed = f"is {gain:.2f}× as fast as" if gain >= 1 else f"takes {1 / gain:.2f}× as long as"
        return f"It {speed} the original, with {error}."
    if ranking.request.is_local:
        return f"It has {error}, and could not be timed against the original."
    return f"It has {error}, and was not timed, as {ranking.request.device.name} is not on this machine."


def _no_error(ranking: Ranking) -> str:
    """Return the phrase for a measured error of zero, such as "the same result".

    The wording is weaker for a metric that can be zero even when the results differ.
    """
    metric = ranking.request.metric
    is_exact = metric.name in ("l2", "relative", "max-abs") and not metric.pickled
    if is_exact and ranking.original.error == 0:
        return "the same result"
    return f"no error against {ranking.report.reference}" if is_exact else f"an error of 0 by {metric.name}"


def _original_problem(ranking: Ranking) -> str:
    """Return a sentence on how the user's original code fails or is inaccurate, or "" if it is fine."""
    original, proposal = ranking.original, ranking.report.proposals[0]
    if original.status == "ok":
        return ""
    if proposal.trial.failure and ranking.report.kind == "function":
        return f"The original raises {proposal.trial.failure.rstrip('.')}."
    if original.status == "failed":
        reasons = [finding.message for finding in original.findings if finding.severity == "error"]
        return " ".join(["The original could not be timed.", *reasons[:1]])
    if proposal.objection and proposal.trial.meets(ranking.request.tolerance):
        return "The original absorbs an update, which a longer run would show."
    return f"The original has {original.error:.1e}." if original.error else "The original is not finite."
