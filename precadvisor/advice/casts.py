"""The type that a caller of each array library should cast to."""

from collections.abc import Sequence

from precadvisor.advice.case import Case
from precadvisor.advice.choose import choose
from precadvisor.core.precisions import loses_range, range_of, stored_as
from precadvisor.core.results import Candidate, setting_of
from precadvisor.libraries import LIBRARIES

_HEADROOM = 64  # Typical values lie well below the largest.


def _fits_unscaled(case: Case, candidate: Candidate) -> bool:
    """Return whether the user's inputs and outputs fit the range of the candidate's dtype with no scaling."""
    question = case.question
    if not (question.dtype and loses_range(candidate.precision, question.dtype)):
        return True
    least, most = range_of(stored_as(candidate.precision))
    sizes = [question.max_abs] if question.max_abs else [operand.max_abs for operand in question.sample]
    outputs = map(case.workload.largest_output, sizes)
    return bool(sizes) and all(least * _HEADROOM <= size <= most for size in (*sizes, *outputs))


def best_casts(case: Case, candidates: Sequence[Candidate]) -> dict[str, str]:
    """Return the name of the best type to cast to, for each array library.

    A library that cannot do the work itself gets the type that is best for the others.
    """
    plain = [c for c in candidates if case.runners[c.library].is_plain_cast(setting_of(c))]
    plain = [candidate for candidate in plain if _fits_unscaled(case, candidate)]
    casts = {}
    for name, library in LIBRARIES.items():
        if library.array_types:
            types = library.array_types.complex if case.workload.complex_input else library.array_types.real
            own = [c for c in plain if c.library == name] if library.offers(case.workload) else plain
            if best := choose(case, [candidate for candidate in own if candidate.precision in types]):
                casts[name] = types[best.precision]
    return casts
