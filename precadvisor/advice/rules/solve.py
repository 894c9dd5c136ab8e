"""Rules for linear solves, whose error depends on the matrix."""

import math

from precadvisor.advice.case import Case
from precadvisor.advice.rules.registry import answer_rule, candidate_rule
from precadvisor.core.precisions import unit_roundoff
from precadvisor.core.results import Candidate, setting_of
from precadvisor.core.trial import Trial
from precadvisor.runners.rule import OUR_METHOD, Outcome, Verdict, inaccurate, unsupported
from precadvisor.runners.solving import is_refined
from precadvisor.workloads.solve import DEFAULT_CONDITION, Solve

_REFINEMENT = "Haidar and others, doi 10.1098/rspa.2020.0110; LAPACK's dsgesv"
_ALL_DIGITS_LOST = 0.1


@candidate_rule("solve-refinement", "solve", source=_REFINEMENT)
def refinement(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """A refined solve factors the matrix in FP32, and corrects the solution with residuals in
    FP64. That converges only if the condition number is well under the inverse of FP32's
    rounding error. Each call checks, and runs the plain FP64 solve if it does not converge."""
    work = case.workload_as(Solve)
    if not is_refined(setting_of(candidate)):
        return None
    if work.condition * unit_roundoff("fp32") > 1:
        return unsupported(f"fp32 factors cannot be refined at a condition number of {work.condition:g}.")
    return Verdict(
        "It factors in fp32 and refines to fp64's accuracy. Where that fails, it solves again in fp64."
    )


@candidate_rule("solve-in-lower-precision", "solve", source=OUR_METHOD)
def lower_precision(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """Arrays are not cast down for a plain solve, unless you name the precision. The error would depend on
    each matrix's condition number, and one call says nothing about the next. Refinement checks every call."""
    dtype, precision = case.question.dtype, candidate.precision
    if (dtype, precision) != ("fp64", "fp32") or precision in case.question.precisions:
        return None
    return inaccurate(f"Unrefined {precision} would silently lose digits on a worse-conditioned matrix.")


def _error_on_sample(case: Case, best: Candidate, outcome: Outcome) -> float | None:
    """Return the best candidate's error in solving the user's sample matrix, or None if that is not known.

    FP64 is the reference, so its error is estimated by scaling down FP32's.
    """
    if best.error_data == "sample" and best.precision != "fp64":
        return best.error
    errors = [c.error for c in outcome.candidates if c.precision == "fp32" and c.error_data == "sample"]
    worst = max(filter(None, errors), default=math.inf)
    return worst * unit_roundoff("fp64") / unit_roundoff("fp32") if worst < _ALL_DIGITS_LOST else None


@answer_rule("solve-digits", "solve", source="Higham, Accuracy and Stability of Numerical Algorithms")
def digits(case: Case, outcome: Outcome) -> Verdict | None:
    """A solve loses about as many digits as its condition number has. No type has more than FP64, so an
    FP64 solve is the answer even where it misses the tolerance, with a warning."""
    best, work = outcome.best, case.workload_as(Solve)
    if best is None:
        return None
    assumed = work.condition == DEFAULT_CONDITION
    error, where = best.error, f"at a condition number of {work.condition:g}"
    fix = "Give your own with --condition." if assumed else None
    if case.question.sample and (measured := _error_on_sample(case, best, outcome)):
        error, where, fix = measured, "with your matrix", None
    elif case.question.sample and assumed and any(trial.seconds for trial in case.trials.values()):
        return Verdict("The trials do not show how many digits survive with your matrix.", "warning", fix=fix)
    if error is None:
        return None
    count = max(0, math.floor(-math.log10(error)))
    message = f"About {count} {'digit survives' if count == 1 else 'digits survive'} {where}."
    if error > case.question.tolerance:
        return Verdict(f"{message} That misses the tolerance, as any plain solve would.", "warning", fix=fix)
    return Verdict(message, fix=fix)
