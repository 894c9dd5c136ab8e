"""A rule is a function: its docstring explains it, and its decorator gives its id, fix and source."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from precadvisor.core.results import Candidate, Finding

OUR_MEASUREMENTS = "our own measurements: see docs/figures.md"
OUR_METHOD = "our method: see docs/measuring.md"


class Verdict(NamedTuple):
    """What a rule has to say about a candidate or an answer."""

    message: str
    severity: str = "info"
    status: str | None = None  # What the candidate's status becomes.
    fix: str | None = None  # Replaces the rule's usual fix.
    scale: float | None = None


def unsupported(message: str, fix: str | None = None) -> Verdict:
    """Return a verdict that rules a candidate out because it cannot run."""
    return Verdict(message, "error", "unsupported", fix)


def inaccurate(message: str, fix: str | None = None, scale: float | None = None) -> Verdict:
    """Return a verdict that rules a candidate out because its error is too large."""
    return Verdict(message, "error", "inaccurate", fix, scale)


class Outcome(NamedTuple):
    """The assessed candidates and the pick, as the rules about a whole answer see them."""

    candidates: Sequence[Candidate]
    contenders: Sequence[Candidate]
    best: Candidate | None
    baseline: Candidate | None

    def fastest(self, precision: str, library: str | None = None) -> Candidate | None:
        """Return the fastest candidate in a precision, from one library or from any."""
        timed = [c for c in self.candidates if c.seconds and c.precision == precision]
        own = [candidate for candidate in timed if library in (None, candidate.library)]
        return min(own, key=lambda candidate: candidate.seconds or 0, default=None)


Check = Callable[..., Verdict | None]


class Rule(NamedTuple):
    """A check that can add a finding, with its id, its source and its usual fix."""

    id: str
    families: tuple[str, ...]  # Empty for every workload.
    fix: str | None
    source: str
    check: Check

    @property
    def explanation(self) -> str:
        """The docstring of the rule's function, on one line."""
        return " ".join((self.check.__doc__ or "").split())

    def finding(self, verdict: Verdict) -> Finding:
        """Return the note or warning that reports this rule's verdict to the user, with its fix."""
        return Finding(self.id, verdict.severity, verdict.message, verdict.fix or self.fix)

    def to_dict(self) -> dict[str, Any]:
        """Return the rule's id, workloads, explanation, fix and source, as JSON values."""
        return {
            "id": self.id,
            "workloads": list(self.families),
            "explanation": self.explanation,
            "fix": self.fix,
            "source": self.source,
        }


def rule(id: str, *families: str, source: str, fix: str | None = None) -> Callable[[Check], Rule]:
    """Return a decorator that turns a checking function into a `Rule`, for a library's runner to list.

    `families` are the kinds of workload that it applies to, or all if empty. `source` cites the evidence, and
    `fix` is the usual advice to the user.
    """
    return lambda check: Rule(id, families, fix, source, check)
