"""A rule is a function: its docstring explains it, and its decorator gives its id, fix and source."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from precadvisor.core.results import Candidate, Finding

OUR_MEASUREMENTS = "our own measurements: see docs/figures.md"
OUR_METHOD = "our method: see docs/measuring.md"


class Verdict(NamedTuple):
    message: str
    severity: str = "info"
    status: str | None = None  # What the candidate's status becomes.
    fix: str | None = None  # In place of the rule's general one.
    scale: float | None = None


def unsupported(message: str, fix: str | None = None) -> Verdict:
    return Verdict(message, "error", "unsupported", fix)


def inaccurate(message: str, fix: str | None = None, scale: float | None = None) -> Verdict:
    return Verdict(message, "error", "inaccurate", fix, scale)


class Outcome(NamedTuple):
    candidates: Sequence[Candidate]
    contenders: Sequence[Candidate]
    best: Candidate | None
    baseline: Candidate | None

    def fastest(self, precision: str, library: str | None = None) -> Candidate | None:
        timed = [c for c in self.candidates if c.seconds and c.precision == precision]
        own = [candidate for candidate in timed if library in (None, candidate.library)]
        return min(own, key=lambda candidate: candidate.seconds or 0, default=None)


Check = Callable[..., Verdict | None]


class Rule(NamedTuple):
    id: str
    families: tuple[str, ...]  # Empty for every workload.
    fix: str | None
    source: str
    check: Check

    @property
    def explanation(self) -> str:
        return " ".join((self.check.__doc__ or "").split())

    def finding(self, verdict: Verdict) -> Finding:
        return Finding(self.id, verdict.severity, verdict.message, verdict.fix or self.fix)

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "workloads": list(self.families),
            "explanation": self.explanation,
            "fix": self.fix,
            "source": self.source,
        }


def rule(id: str, *families: str, source: str, fix: str | None = None) -> Callable[[Check], Rule]:
    """For a library's own rule, which its runner lists."""
    return lambda check: Rule(id, families, fix, source, check)
