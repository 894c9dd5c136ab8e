"""Picks the answer from the candidates."""

from collections.abc import Callable, Sequence

from precadvisor.advice.case import Case
from precadvisor.core.devices import has_fast
from precadvisor.core.precisions import PRECISIONS, QUANTISED, TIE, accuracy_rank
from precadvisor.core.results import Candidate, setting_of
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import Question

# Findings that bear on the choice, so that it can be made again from an answer's JSON.
GUESS, NEEDED = "unrecorded-library", "narrow-by-need"
FUNCTION_TIE = 1.05  # Half the usual, so that with the clock's noise no more than a tenth is given away.
_MIXED_PENALTY = 1.03  # Within this, a setting with no wider steps wins, as it is simpler to read.


def is_guess(candidate: Candidate) -> bool:
    """Return whether a candidate's time was estimated with no recorded benchmark of its library to go by."""
    return any(finding.rule == GUESS for finding in candidate.findings)


def is_needed(candidate: Candidate) -> bool:
    """Return whether a candidate must be quantised: nothing wider fits, or the checkpoint is stored so."""
    return any(finding.rule == NEEDED for finding in candidate.findings)


def wants_quantised(question: Question, precision: str) -> bool:
    """Return whether the user opted in to a quantised precision: named it, or gave a tolerance or metric."""
    return (
        precision in question.precisions
        or question.given_tolerance is not None
        or question.metric is not None
    )


def contenders(question: Question, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the candidates that may be recommended: those with status "ok" and a run time.

    FP64 and quantised ones are left out unless the user asked for them or the workload needs them.
    """
    fp32 = [candidate for candidate in candidates if candidate.precision == "fp32" and candidate.seconds]
    # An estimate for a library that was not tried does not outvote a measured miss.
    fp32 = [candidate for candidate in fp32 if candidate.error_evidence != "estimated"] or fp32
    fp32_misses = bool(fp32) and all(candidate.status == "inaccurate" for candidate in fp32)
    # FP64 is also needed where no installed library can do the work in FP32.
    if {c.status for c in candidates if c.precision == "fp32" and c.installed} == {"unsupported"}:
        fp32_misses = True

    def wanted(candidate: Candidate) -> bool:
        if candidate.precision == "fp64":
            return "fp64" in (*question.precisions, question.dtype) or fp32_misses
        narrow = candidate.precision in QUANTISED
        return not narrow or is_needed(candidate) or wants_quantised(question, candidate.precision)

    return [c for c in candidates if c.status == "ok" and c.seconds is not None and wanted(c)]


def choose(case: Case, candidates: Sequence[Candidate]) -> Candidate | None:
    """Pick the candidate to recommend: the most accurate precision among those close to the fastest.

    An estimated time never beats a measured one. Return None if no candidate is usable.
    """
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
    """Return the most accurate candidate in `pool` among those that are close to the fastest.

    `field` is `pool` plus candidates in precisions that the user did not ask for. One of those can win only
    if it is both clearly faster and more accurate.
    """
    pick = min(_close_to_fastest(pool, TIE), key=lambda c: (_accuracy(case, c), c.seconds, c.error or 0))
    # A type that nobody asked for wins all the same where it is both clearly faster and more accurate.
    faster = [c for c in field if (c.seconds or 0) * TIE < (pick.seconds or 0) and c.error is not None]
    better = [candidate for candidate in faster if (candidate.error or 0) < (pick.error or 0)]
    return _pick(case, pool + better, field) if better else pick


def _close_to_fastest(pool: Sequence[Candidate], tie: float) -> list[Candidate]:
    """Return the candidates whose time is at most `tie` times the fastest one's."""
    fastest = min(candidate.seconds or 0 for candidate in pool)
    return [candidate for candidate in pool if (candidate.seconds or 0) <= fastest * tie]


def choose_tuned(timed: Sequence[Candidate], original: Candidate, tie: float = TIE) -> Candidate:
    """Return the most accurate of the candidates whose time is at most `tie` times the fastest one's.

    `original`, the user's unchanged code, wins whenever it is among those.
    """

    def rank(candidate: Candidate) -> tuple[object, ...]:
        seconds = (candidate.seconds or 0) * (_MIXED_PENALTY if candidate.overrides else 1)
        return candidate is not original, accuracy_rank(candidate.precision), seconds

    return min(_close_to_fastest(timed, tie), key=rank)


def choose_lowest(untimed: Sequence[Candidate]) -> Candidate | None:
    """Pick among candidates that have no times: the one with the fewest bits, or None if there are none.

    Ties go to fewer operations kept in a higher precision, and then to the least error.
    """
    return min(
        untimed, key=lambda c: (PRECISIONS[c.precision].bits, len(c.overrides), c.error or 0), default=None
    )


def _accuracy(case: Case, candidate: Candidate) -> tuple[object, ...]:
    """Return a sort key that puts the more accurate candidate first.

    Quantised language models rank by their published KL divergence. BF16 ranks above FP16 for training, and
    for a model that was trained in BF16.
    """
    precision, work = candidate.precision, case.workload
    if not case.fit:
        prefers_bf16 = case.trains or (isinstance(work, Network) and work.trained_in == "bf16")
        recast = precision == "fp16" and prefers_bf16
        return accuracy_rank("bf16" if recast else precision), recast
    network = case.fit.network
    loss = network.nearest_scheme(setting_of(candidate)).kl if precision in QUANTISED else 0
    recast = precision == "fp16" and network.trained_in == "bf16" and bool(has_fast(case.device, "bf16"))
    return loss, recast, accuracy_rank(precision)


def _only_failed(case: Case, candidate: Candidate) -> bool:
    """Return whether the candidate's precision was benchmarked, and failed in every run."""
    trials = case.trials_in(candidate.precision)
    return bool(trials) and all(trial.failure for trial in trials)
