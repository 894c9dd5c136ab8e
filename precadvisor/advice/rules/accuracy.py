"""Rules for rounding error and range."""

import math
from collections.abc import Sequence
from typing import Any

from precadvisor.advice.case import Case
from precadvisor.advice.choose import NEEDED
from precadvisor.advice.rules.registry import candidate_rule
from precadvisor.core.precisions import FOUR_BIT, FP16_MAX, FP16_SMALLEST_NORMAL, QUANTISED, range_of
from precadvisor.core.results import Candidate, setting_of
from precadvisor.core.trial import Trial
from precadvisor.core.units import format_magnitude
from precadvisor.runners.base import Runner
from precadvisor.runners.rule import OUR_METHOD, Verdict, inaccurate, unsupported
from precadvisor.workloads.base import power_of_two_below
from precadvisor.workloads.metric import GRADIENTS

_IEEE = "IEEE 754 binary16; https://github.com/pytorch/pytorch/issues/33485"
_TYPICAL_SHARE = 2.0**-10  # Values this far below the largest must keep their digits too.


def least_fp16_input(runner: Runner[Any], tolerance: float) -> float:
    """Return how small the largest input may be before FP16 underflow exceeds the tolerance."""
    # Below the normal range the step is fixed, and typical values are a few times under the largest.
    step = FP16_SMALLEST_NORMAL / 1024
    shrinkage: float = runner.workload.fp16_shrinkage
    return shrinkage * min(FP16_SMALLEST_NORMAL, step / tolerance)


def _scale_advice(scale: float) -> str:
    """Write the advice to scale the input by this power of two."""
    factor = f"2^{math.log2(scale):.0f} ({scale:.3g})"
    return f"Multiply the input by {factor} before the cast, and divide the result by it."


def _working_scale(case: Case, trial: Trial | None) -> float | None:
    """Return the factor to scale the input by, if `trial` showed that this meets the tolerance, or None."""
    cured = trial and trial.scaled_error is not None and trial.scaled_error <= case.question.tolerance
    return trial.scale if trial and cured and (trial.scale or 0) > 0 else None


def _largest_input(case: Case, candidate: Candidate, precisions: Sequence[str] = ("fp16",)) -> float | None:
    """Return the user's largest input magnitude, if it is known and no trial has checked their data.

    Return None too unless the type that limits the range is one of `precisions`.
    """
    question = case.question
    # Wider arrays are scaled into range, so only the range of their own type matters.
    limiting = question.dtype if question.dtype and case.workload.scale_free else candidate.precision
    if case.fit or limiting not in precisions or candidate.status != "ok" or candidate.error_data == "sample":
        return None
    return question.max_abs or max((operand.max_abs for operand in question.sample), default=None)


@candidate_rule("overflow", source=_IEEE, fix="Scale the input down, or use a type with FP32's range.")
def overflow(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """FP16 ends at 65504. An FFT's zero-frequency bin is the number of points times the mean, so a
    256×256 image of ones overflows, which zero-mean test data never shows. Sums in matrix products and
    filters grow likewise. Scaling the input by a power of two avoids it and adds no error, and
    `Advice.function` does that for wider arrays. With the norm "forward", only an FFT's input has to fit."""
    if trial and not trial.finite:
        data = "your data" if case.question.sample else "standard normal data"
        narrow = "fp16" if case.question.dtype == "fp16" else candidate.precision
        message = f"{narrow} overflows on {data}: the output holds infinity or NaN."
        if scale := _working_scale(case, trial):
            return inaccurate(
                message, f"{_scale_advice(scale)} The error is then {trial.scaled_error:.1e}.", scale
            )
        if trial.scale:
            return inaccurate(message, "Scaling does not bring it within the tolerance. Use a wider type.")
        return inaccurate(message)
    largest, workload = _largest_input(case, candidate), case.workload
    runner = case.runners[candidate.library]
    if largest is None or largest <= runner.safe_max_abs:
        return None
    safe = format_magnitude(runner.safe_max_abs)
    message = f"Inputs up to {largest:g} can overflow fp16; up to {safe} is safe."
    scale = workload.fp16_scale(largest, workload.largest_output(largest))
    if scale and largest * max(workload.operand_scales(scale)) > FP16_MAX:
        scale = None  # An operand that is not scaled would still overflow.
    return inaccurate(message, _scale_advice(scale) if scale else None, scale)


@candidate_rule("underflow", source=_IEEE, fix="Scale the input up, or use a type with FP32's range.")
def underflow(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """FP16 loses digits below 6.1e-5 and is zero below 3e-8. Scaling the input up by a power of two
    restores them."""
    tolerance = case.question.tolerance
    if trial and (trial.error or 0) > tolerance and (scale := _working_scale(case, trial)) and scale > 1:
        message = "Your values are so small that fp16 loses their digits or rounds them to zero."
        return inaccurate(
            message, f"{_scale_advice(scale)} The error is then {trial.scaled_error:.1e}.", scale
        )
    largest, runner = _largest_input(case, candidate), case.runners[candidate.library]
    if not largest or largest >= least_fp16_input(runner, tolerance):
        return None
    scale = power_of_two_below(min(case.workload.fp16_shrinkage, runner.safe_max_abs / 2) / largest)
    return inaccurate(f"Inputs up to {largest:g} underflow in fp16.", _scale_advice(scale), scale)


@candidate_rule("beyond-fp32", source="IEEE 754 binary32", fix="Scale the input, or use fp64.")
def beyond_fp32(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """FP32, TF32 and BF16 share one range, from 1.2e-38 to 3.4e38. A sum of products can leave it even
    where its operands do not."""
    largest = _largest_input(case, candidate, ("fp32", "tf32", "bf16"))
    if not (largest and case.workload.fp16_range_known):
        return None
    least, most = range_of("fp32")
    output = case.workload.largest_output(largest)
    term = output / case.workload.largest_output(1)  # In a product, of one pair of values.
    if min(largest, term) * _TYPICAL_SHARE >= least and max(largest, output) <= most:
        return None
    return inaccurate(f"With inputs up to {largest:g}, values can leave this type's range.")


@candidate_rule(
    "four-bit-weights-only", source=OUR_METHOD, fix="Ask with --workload llm-decode or llm-prefill."
)
def four_bit_weights_only(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """A 4-bit type holds a weight only beside its group's scale, in a layout that is packed beforehand. We
    advise on it for whole language models, and on int4 for a single product in PyTorch."""
    if candidate.precision not in FOUR_BIT or case.fit or case.runners.offer(setting_of(candidate)):
        return None
    return unsupported("4-bit types are for language models, and int4 for one product in PyTorch.")


def _tolerance_is_waived(case: Case, candidate: Candidate) -> bool:
    """Return whether the default tolerance is waived, as the model needs this quantised type."""
    question, precision = case.question, candidate.precision
    if question.given_tolerance is not None or precision not in QUANTISED:
        return False
    if case.fit:
        return precision in question.precisions or case.fit.is_needed(setting_of(candidate))
    return case.needs_narrow(precision)


@candidate_rule(NEEDED, source=OUR_METHOD, fix="Check the task's own accuracy, or give --tolerance.")
def narrow_by_need(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """An 8-bit or 4-bit type is considered by default if the model comes in it, or if no higher precision
    fits. Unless you give a tolerance, its error is then a warning and does not rule it out. The same holds
    for a type that you name for a language model."""
    if not _tolerance_is_waived(case, candidate):
        return None
    if not candidate.error:
        return Verdict(f"The model comes in {candidate.precision}.")
    if case.fit:
        error = f"{case.question.judged_by.name} error is {candidate.error:.2g}"
        if candidate.error_evidence == "estimated":
            return Verdict(f"Going by figures published for other models, its {error}.", "warning")
        return Verdict(f"Its {error}.", "warning")
    error = "an estimated error" if candidate.error_evidence == "estimated" else "an error"
    return Verdict(f"{candidate.precision} has {error} of {candidate.error:.1e}.", "warning")


@candidate_rule("refuted-by-trial", source=OUR_METHOD)
def refuted_by_trial(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """Once every trial in a precision has overflowed or missed the tolerance, an estimate for another
    library cannot make that precision the answer."""
    ran = [each for each in case.trials_in(candidate.precision) if not each.failure]
    limit = math.inf if _tolerance_is_waived(case, candidate) else case.question.tolerance
    if (
        not ran
        or (trial and trial.seconds)
        or any(each._replace(likely_error=None).meets(limit) for each in ran)
    ):
        return None
    return inaccurate(f"It was not tried, and every trial in {candidate.precision} was inaccurate.")


@candidate_rule("tolerance", source=OUR_METHOD, fix="Use a wider type, or raise --tolerance.")
def tolerance(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """A candidate is inaccurate if its relative L2 error against FP64 exceeds the tolerance. For an FFT
    the error is the worse of those with and without the zero-frequency bin, which can hide a ruined
    spectrum."""
    if (
        candidate.error is None
        or candidate.error <= case.question.tolerance
        or _tolerance_is_waived(case, candidate)
        or case.question.judged_by == GRADIENTS  # Their own rule names the parameter.
        or (case.workload.error_is_inherent and candidate.precision == "fp64")
    ):
        return None
    error = "estimated error" if candidate.error_evidence == "estimated" else "error"
    data = " on your data" if candidate.error_data == "sample" else ""
    message = (
        f"The {error}{data}, {candidate.error:.1e}, is over the tolerance of {case.question.tolerance:g}."
    )
    if (
        candidate.error_data == "sample"
        and not (case.question.metric or case.fit)
        and candidate.error > 10 * case.workload.expected_error(candidate.precision)
    ):
        return inaccurate(
            message, "If the data has a large mean, subtract it first. Otherwise use a wider type."
        )
    return inaccurate(message)
