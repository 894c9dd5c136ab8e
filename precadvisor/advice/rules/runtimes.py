"""Rules about the comparison of a model's runtimes: what ran, and what was left out."""

from precadvisor.advice.case import Case
from precadvisor.advice.choose import wants_quantised
from precadvisor.advice.rules.registry import answer_rule, candidate_rule, title
from precadvisor.advice.slow_builds import could_repay_build
from precadvisor.core.precisions import QUANTISED
from precadvisor.core.results import Candidate, setting_of
from precadvisor.core.trial import EXPORT_FAILED, Trial
from precadvisor.core.units import join_words
from precadvisor.runners.rule import OUR_METHOD, Outcome, Verdict, inaccurate

_LARGEST_GRADIENT_ERROR = 0.5
_THOROUGH = "--effort thorough --timeout 300"


@candidate_rule("what-ran", "network", source=OUR_METHOD)
def what_ran(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """TensorRT may ignore a precision flag, so each engine is inspected to see what it really runs in."""
    return Verdict(trial.remark) if trial and trial.remark else None


@candidate_rule("gradients", "network", source=OUR_METHOD, fix="Train in bf16 or fp32.")
def gradients(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """A training step's gradients are compared with the reference's. Training tolerates far more error in
    them than in an output, so a setting is ruled out only if they are not finite or over 50% off."""
    if not (trial and trial.gradient_error):
        return None
    if trial.gradient_error > _LARGEST_GRADIENT_ERROR:
        return inaccurate(f"Its gradients are lost: their relative error is {trial.gradient_error:.2g}.")
    return Verdict(f"Its gradients have a relative error of {trial.gradient_error:.1e}.")


@candidate_rule(
    "too-few-rows", "network", source=OUR_METHOD, fix="Give over 500 rows to judge on, or raise --tolerance."
)
def too_few_rows(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """On few rows, a setting can meet `top1` by luck. So with 500 rows or fewer, each row's error is also
    tried on every other row. The setting is ruled out if it then changes more than the tolerance allows."""
    if not (trial and (trial.error or 0) <= case.question.tolerance < (trial.likely_error or 0)):
        return None
    return inaccurate(
        f"It changed {trial.error:.1%} of the few rows given, but errors of its size should change about "
        f"{trial.likely_error:.1%} of fresh ones, which is over the tolerance of {case.question.tolerance:g}."
    )


@answer_rule("export-to-onnx", "network", source=OUR_METHOD, fix="Export it yourself, and give the file.")
def export_to_onnx(case: Case, outcome: Outcome) -> Verdict | None:
    """A torch module reaches the other runtimes as an ONNX file. If the export fails, none is tried."""
    failures = (trial.failure or "" for trial in case.trials.values())
    cause = next((failure for failure in failures if failure.startswith(EXPORT_FAILED)), None)
    return Verdict(f"{cause[0].upper()}{cause[1:].removesuffix('.')}.", "warning") if cause else None


@answer_rule("more-to-try", "network", source=OUR_METHOD)
def more_to_try(case: Case, outcome: Outcome) -> Verdict | None:
    """Compiling and calibrating take 20 s or more each, so the default effort leaves them out. It also leaves
    out a runtime that there is no time for."""
    if not any(trial.seconds for trial in case.trials.values()):
        return None
    names = []
    for candidate in outcome.candidates:
        setting, trial = setting_of(candidate), case.trial(candidate)
        runner = case.runners.model(candidate.library)
        narrow = candidate.precision in QUANTISED
        if not candidate.seconds or (narrow and not wants_quantised(case.question, candidate.precision)):
            continue
        if runner.slow_build_seconds(setting):
            left_out = (
                (not trial or trial.untried) and case.can_try(setting) and could_repay_build(case, setting)
            )
        else:
            own = [each.seconds for other, each in case.trials.items() if other.library == candidate.library]
            left_out = trial and trial.part_reason == "time" and not any(own)
        if left_out:
            kind = "compiled " if runner.is_refinement(setting) else ""
            # A library that was timed in another precision is named with the one that is left.
            timed = any(t.seconds for other, t in case.trials.items() if other.library == candidate.library)
            precision = f" in {candidate.precision}" if narrow or (timed and not kind) else ""
            names.append(kind + title(candidate) + precision)
    if not names:
        return None
    enough = case.question.effort == "thorough" and case.question.timeout >= 300
    return Verdict(
        f"Not tried, to save time: {join_words(dict.fromkeys(names))}.",
        fix="A --timeout over twice as long tries them." if enough else f"{_THOROUGH} tries them.",
    )
