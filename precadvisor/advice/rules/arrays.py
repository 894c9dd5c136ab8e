"""Rules for the type of the caller's arrays."""

from precadvisor.advice.case import Case
from precadvisor.advice.rules.registry import answer_rule, candidate_rule, title
from precadvisor.core.precisions import QUANTISED, stored_as
from precadvisor.core.results import Candidate, setting_of
from precadvisor.core.trial import Trial
from precadvisor.runners.matrix_options import is_channels_last
from precadvisor.runners.rule import OUR_METHOD, Outcome, Verdict, inaccurate, unsupported
from precadvisor.workloads.question import DEFAULT_TOLERANCE

CHANNELS_LAST = "needs-channels-last"
_WORTH_TELLING = 1.5


@candidate_rule("array-type", source=OUR_METHOD)
def array_type(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """With `dtype`, a library must be able to hold arrays of that type. On a GPU, attention must also keep
    their range, unless you name the precision: scaling its operands would change the softmax."""
    setting, dtype = setting_of(candidate), case.question.dtype
    if candidate.status == "unsupported" or case.suits_arrays(setting):
        return None
    if not case.holds_arrays(setting):
        return unsupported(f"{title(candidate)} has no {dtype} arrays.")
    return inaccurate(f"It lacks the range of {dtype} arrays, and attention cannot be scaled into it.")


@candidate_rule("sample-cast", source=OUR_METHOD)
def sample_cast(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """`dtype`, or a sample, gives the type of your arrays. The time of any other type then includes the
    casts to it and back, and the scaling into its range, which `Advice.function` makes."""
    timed, stored = case.timed_as(setting_of(candidate)), stored_as(candidate.precision)
    if candidate.status == "unsupported" or not timed.cast_from:
        return None
    scaled = case.runners.operation(candidate.library).needs_scaling(timed, timed.cast_from)
    steps = "scaling and casting" if scaled else "casting"
    message = f"The time includes {steps} your {timed.cast_from} data to {stored} and back."
    return Verdict(message, fix=f"Keep your data in {stored} to avoid the casts.")


@candidate_rule(CHANNELS_LAST, "conv2d", source=OUR_METHOD)
def needs_channels_last(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """`nhwc` is timed on data in that layout. With `dtype` the pick is for ordinary arrays, so it does not
    compete. `Advice.function` still uses it for arrays that come in that layout."""
    if not (case.question.dtype and candidate.status == "ok" and is_channels_last(setting_of(candidate))):
        return None
    return Verdict("This is the time for channels_last arrays.")


@answer_rule("looser-tolerance", source=OUR_METHOD)
def looser_tolerance(case: Case, outcome: Outcome) -> Verdict | None:
    """FP64 arrays get a tolerance of 1e-5 by default. The answer says what one of up to 0.01 would gain."""
    best, tolerance = outcome.best, case.question.tolerance
    if case.question.given_tolerance or case.workload.error_is_inherent or not (best and best.seconds):
        return None
    rivals = [
        candidate
        for candidate in outcome.candidates
        if candidate.evidence == best.evidence and candidate.installed == best.installed
        if candidate.precision not in QUANTISED and tolerance < (candidate.error or 0) <= DEFAULT_TOLERANCE
        if case.suits_arrays(setting_of(candidate)) and not is_channels_last(setting_of(candidate))
    ]
    rival = min(rivals, key=lambda candidate: candidate.seconds or 0, default=None)
    if not (rival and rival.seconds and rival.seconds * _WORTH_TELLING <= best.seconds):
        return None
    return Verdict(
        f"If an error of {rival.error:.0e} is acceptable, {setting_of(rival)} is "
        f"{best.seconds / rival.seconds:.1f}× as fast as the pick.",
        fix=f"Ask with --tolerance {DEFAULT_TOLERANCE:g}.",
    )
