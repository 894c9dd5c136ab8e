"""The general rules, which register themselves on import. A library's own are listed by its runners."""

from collections.abc import Callable
from functools import partial

from precadvisor.core.results import Candidate
from precadvisor.libraries import LIBRARIES
from precadvisor.runners.rule import Check, Rule

CANDIDATE_RULES: list[Rule] = []  # Each takes the case, a candidate, and the trial behind it if there is one.
ANSWER_RULES: list[Rule] = []  # Each takes the case and the outcome.


def _register(
    rules: list[Rule], id: str, *families: str, source: str, fix: str | None = None
) -> Callable[[Check], Check]:
    """Return a decorator that appends a check function to `rules`, as a `Rule` with this `id`.

    `families` limits it to kinds of workload, such as "fft". `source` is where the rule's claim comes from,
    and `fix` is the advice shown when it fires.
    """

    def add(check: Check) -> Check:
        rules.append(Rule(id, families, fix, source, check))
        return check

    return add


candidate_rule = partial(_register, CANDIDATE_RULES)
answer_rule = partial(_register, ANSWER_RULES)


def title(candidate: Candidate) -> str:
    """Return the display name of a candidate's library, such as "cuFFT"."""
    return LIBRARIES[candidate.library].title
