"""Picks the answer from the candidates."""

from collections.abc import Callable, Sequence

from precadvisor.advice.case import Case
from precadvisor.core.devices import has_fast
from precadvisor.core.precisions import QUANTISED, TIE, accuracy_rank
from precadvisor.core.results import Candidate, setting_of
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import Question

# Findings that bear on the choice, so that it can be made again from an answer's JSON.
GUESS, NEEDED = "unrecorded-library", "narrow-by-need"


def is_guess(candidate: Candidate) -> bool:
    return any(finding.rule == GUESS for finding in candidate.findings)


def is_needed(candidate: Candidate) -> bool:
    return any(finding.rule == NEEDED for finding in candidate.findings)


def wants_quantised(question: Question, precision: str) -> bool:
    return (
        precision in question.precisions
        or question.given_tolerance is not None
        or question.metric is not None
    )


def contenders(question: Question, candidates: Sequence[Candidate]) -> list[Candidate]:
    """The `ok` candidates whose precision the user can be taken to want."""
    fp32 = [candidate for candidate in candidates if candidate.precision == "fp32" and candidate.seconds]
    # An estimate for a library that was not tried does not outvote a measured miss.
    fp32 = [candidate for candidate in fp32 if candidate.error_evidence != "estimated"] or fp32
    fp32_misses = bool(fp32) and all(candidate.status == "inaccurate" for candidate in fp32)
    # FP64 is also needed where no installed library can do the work in FP32.
    fp32_misses |= {c.status for c in candidates if c.precision == "fp32" and c.installed} == {"unsupported"}

    def wanted(candidate: Candidate) -> bool:
        if candidate.precision == "fp64":
            return "fp64" in (*question.precisions, question.dtype) or fp32_misses
        narrow = candidate.precision in QUANTISED
        return not narrow or is_needed(candidate) or wants_quantised(question, candidate.precision)

    return [c for c in candidates if c.status == "ok" and c.seconds is not None and wanted(c)]


def choose(case: Case, candidates: Sequence[Candidate]) -> Candidate | None:
    """Among the contenders close to the fastest, the most accurate precision, and its fastest candidate."""
    usable = [
        c for c in candidates if c.status == "ok" and c.seconds is not None and not _only_failed(case, c)
    ]
    # A language model may come in a form, or fit only in one, that no installed library reads.
    if any(c.installed and (c.status != "unsupported" or not case.fit) for c in candidates):
        usable = [candidate for candidate in usable if candidate.installed]
    wanted, baseline = contenders(case.question, candidates), case.baseline()
    grounds: tuple[Callable[[Candidate], object], ...] = (
        lambda c: (trial := case.trial(c)) and trial.seconds,
        lambda c: (trial := case.evidence_for(setting_of(c))) and trial.seconds,
        lambda c: not is_guess(c),
        lambda c: baseline and c.library == baseline.library,
        lambda c: True,
    )
    for holds in grounds:  # What is less well known never beats what is better known.
        field = list(filter(holds, usable))
        if pool := [candidate for candidate in field if candidate in wanted]:
            return _pick(case, pool, field)
    return None


def _pick(case: Case, pool: list[Candidate], field: Sequence[Candidate]) -> Candidate:
    fastest = min(candidate.seconds or 0 for candidate in pool)
    close = [candidate for candidate in pool if (candidate.seconds or 0) <= fastest * TIE]
    pick = min(close, key=lambda c: (_accuracy(case, c), c.seconds, c.error or 0))
    # A type that nobody asked for wins all the same where it is both clearly faster and more accurate.
    faster = [c for c in field if (c.seconds or 0) * TIE < (pick.seconds or 0) and c.error is not None]
    better = [candidate for candidate in faster if (candidate.error or 0) < (pick.error or 0)]
    return _pick(case, pool + better, field) if better else pick


def _accuracy(case: Case, candidate: Candidate) -> tuple[object, ...]:
    """A language model's schemes differ as precisions do, and a model trained in BF16 is safer in BF16."""
    precision, work = candidate.precision, case.workload
    if not case.fit:
        recast = precision == "fp16" and isinstance(work, Network) and work.trained_in == "bf16"
        return accuracy_rank("bf16" if recast else precision), recast
    network = case.fit.network
    loss = network.nearest_scheme(setting_of(candidate)).kl if precision in QUANTISED else 0
    recast = precision == "fp16" and network.trained_in == "bf16" and bool(has_fast(case.device, "bf16"))
    return loss, recast, accuracy_rank(precision)


def _only_failed(case: Case, candidate: Candidate) -> bool:
    trials = case.trials_in(candidate.precision)
    return bool(trials) and all(trial.failure for trial in trials)
