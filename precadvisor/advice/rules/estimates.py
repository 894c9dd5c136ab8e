"""Rules on how certain an estimated answer is."""

import math
import shlex

from precadvisor.advice.case import Case
from precadvisor.advice.choose import is_guess
from precadvisor.advice.rules.registry import answer_rule
from precadvisor.core.precisions import HALVES
from precadvisor.core.results import Candidate, setting_of
from precadvisor.estimates.estimator import Span, span
from precadvisor.runners.rule import OUR_METHOD, Outcome, Verdict
from precadvisor.workloads.network import Network


def speedup_range(case: Case, candidate: Candidate, other: Candidate) -> Span | None:
    """Return the likely range of the candidate's speed-up over `other`, if either time is an estimate."""
    spans = [each.seconds_range for each in (candidate, other) if each.seconds_range]
    settings = setting_of(candidate), setting_of(other)
    if not (spans and candidate.seconds and other.seconds) or settings[0] == settings[1]:
        return None
    log_width = math.hypot(*(math.log(high / low) / 2 for low, high in spans))
    if not any((trial := case.evidence_for(setting)) and trial.seconds for setting in settings):
        log_width = min(log_width, case.estimator.ratio_uncertainty(*settings) or log_width)
    return span(other.seconds / candidate.seconds, log_width)


def _trial_command(case: Case, *candidates: Candidate) -> str:
    """Write the command that would time these candidates on the real device."""
    work, question = case.workload, case.question
    given = {
        name: value
        for name, value in work.to_dict().items()
        if name not in ("name", "model_digest")
        and value not in (None, False)
        and (value is True or value != 1)
    }
    given["shape"] = "x".join(map(str, work.shape))
    if isinstance(work, Network) and work.model.origin not in ("name", "typical"):
        given["model"] = work.model.path or "MODEL"
    given |= {"tolerance": question.given_tolerance} if question.given_tolerance else {}
    given |= {name: value for name in ("dtype", "max_abs") if (value := getattr(question, name))}
    given |= {"data_on": question.data_on} if question.data_on != "device" else {}
    words = ["precadvisor", "recommend", "--workload", work.name]
    for name, value in given.items():
        words.append(f"--{name.replace('_', '-')}")
        if value is not True:
            words.append(str(value))
    for library in dict.fromkeys(candidate.library for candidate in candidates):
        words += ["--library", library]
    for precision in question.precisions:
        words += ["--precision", precision]
    if not case.on_accelerator:
        words += ["--device", "cpu"]
    return shlex.join(words)


@answer_rule("too-close-to-call", source=OUR_METHOD)
def too_close_to_call(case: Case, outcome: Outcome) -> Verdict | None:
    """Where the range of one setting's speed over another's includes 1, the estimates cannot tell which is
    faster. The pick still follows the usual rules of choice. Only a trial on the device can decide."""
    best = outcome.best
    if not (best and best.seconds_range) or any(trial.seconds for trial in case.trials.values()):
        return None
    rivals = [c for c in outcome.contenders if _differ_in_speed(c, best) and c.installed == best.installed]
    rivals = [c for c in rivals if c.library == best.library or not is_guess(c)]
    for rival in sorted(
        rivals, key=lambda c: (c != outcome.baseline, c.library != best.library, c.seconds or 0)
    ):
        low, high = speedup_range(case, best, rival) or (1, 1)
        if low < 1 < high:
            message = (
                f"The estimates cannot tell {setting_of(best)} from {setting_of(rival)}: "
                f"it may be {low:.2f} to {high:.2f} times as fast."
            )
            untried = not all(case.runners[c.library].can_try(setting_of(c)) for c in (best, rival))
            if untried and case.workload.is_model:
                return Verdict(message, fix="Build both on the device, and time them.")
            return Verdict(
                message, fix=f"To find out, run this on the device: {_trial_command(case, best, rival)}"
            )
    return None


def _differ_in_speed(one: Candidate, other: Candidate) -> bool:
    """Return whether two precisions could differ in speed. FP16 and BF16 run on the same units."""
    return one.precision != other.precision and not {one.precision, other.precision} <= set(HALVES)
