"""Rules about the trials and the libraries themselves."""

from precadvisor.advice.case import Case
from precadvisor.advice.choose import GUESS, is_guess
from precadvisor.advice.rules.registry import answer_rule, candidate_rule, title
from precadvisor.backends import HOST
from precadvisor.core.devices import kind_in_words
from precadvisor.core.precisions import accuracy_rank
from precadvisor.core.results import DISTURBED, Candidate, setting_of
from precadvisor.core.trial import Trial
from precadvisor.core.units import join_words
from precadvisor.libraries import LIBRARIES
from precadvisor.runners.locate import install_hint
from precadvisor.runners.rule import OUR_METHOD, Outcome, Verdict, unsupported

_CLEARLY_FASTER = 1.5
_HEAVY_HANDICAP = 3  # How much faster a framework must be than a light library, to be worth installing.


def _a_device(case: Case) -> str:
    """Name the kind of device with its article, as in "a CPU" or "an AMD GPU"."""
    kind = kind_in_words(case.device)
    return f"an {kind}" if kind[0] in "AI" else f"a {kind}"


@candidate_rule("not-offered", source="each library's own documentation")
def not_offered(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """The library has no routine for this workload in this precision, on this kind of device."""
    if candidate.status != "unsupported":
        return None
    if candidate.precision in ("tf32", "fp8") and case.workload.family in ("fft", "elementwise"):
        return unsupported(
            f"TF32 and FP8 exist only in matrix units, which {case.workload.name} does not use."
        )
    where = _a_device(case)
    return unsupported(f"{title(candidate)} has no {candidate.precision} {case.workload.name} on {where}.")


@candidate_rule("trial-failed", source=OUR_METHOD, fix="Fix the cause, and ask again with --refresh.")
def trial_failed(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """The library rejected the work, raised an error or crashed. The other libraries are still tried."""
    if trial is None or candidate.status != "failed":
        return None
    return Verdict(f"{title(candidate)} failed: {str(trial.failure).removesuffix('.')}.", "error")


@candidate_rule("partial-trial", source=OUR_METHOD)
def partial_trial(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """Work that is too large for the free memory or the deadline is tried at a smaller batch. The time
    is scaled up and graded as an estimate. So is that of a slow candidate that has clearly lost."""
    if trial is None or trial.part is None:
        return None
    checked = " Only that much of your data was checked." if case.question.sample else ""
    if trial.part_reason == "memory":
        return Verdict(f"Tried as {trial.part}, to fit the free memory.{checked}")
    fix = "--effort thorough with a longer --timeout tries the full size."
    return Verdict(f"Tried as {trial.part}, to save time.{checked}", fix=fix)


@candidate_rule(GUESS, source=OUR_METHOD)
def unrecorded_library(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """An estimate with no recorded timing of its library behind it is a guess. It is listed, and is the pick
    only if you name the library, or if no library has a record and this one is the baseline's."""
    if candidate.evidence != "estimated" or not candidate.seconds or (trial and trial.seconds):
        return None
    if candidate.library in case.question.libraries or case.estimator.has_records(candidate.library):
        return None
    return Verdict(f"This estimate is a guess: there is no recorded timing of {title(candidate)}.")


@answer_rule(DISTURBED, source=OUR_METHOD, fix="Ask again when the device is idle.")
def disturbed(case: Case, outcome: Outcome) -> Verdict | None:
    """Times taken on a busy or throttled device are unreliable. They are marked, and used only until a
    later question finds the device idle."""
    cause = next((trial.disturbance for trial in case.trials.values() if trial.disturbance), None)
    if cause is None:
        return None
    return Verdict(f"During the trials {cause}. The times may be too long.", "warning")


@answer_rule("not-installed", source=OUR_METHOD)
def not_installed(case: Case, outcome: Outcome) -> Verdict | None:
    """On this machine only installed libraries compete. A missing one is named if it should be clearly
    faster, or if the device has no library at all, in which case the answer is an estimate."""
    best = outcome.best
    missing = [candidate for candidate in outcome.contenders if candidate.installed is False]
    if not (missing and best and best.seconds):
        return None
    if best.installed is False:
        message = f"{title(best)} is not installed for this device, so nothing was timed."
        return Verdict(message, "warning", fix=_install_command(case, best))
    # A wrapper is no faster than the library that it calls.
    missing = [c for c in missing if not case.runners.wrapped(setting_of(c))]
    faster = [c for c in missing if (c.seconds or 0) * _CLEARLY_FASTER <= best.seconds and not is_guess(c)]
    rival = min(faster, key=_with_handicap, default=None)
    if not (rival and rival.seconds):
        return None
    return Verdict(
        f"{title(rival)} is not installed. It should be {best.seconds / rival.seconds:.1f}× as fast.",
        fix=_install_command(case, rival),
    )


def _install_command(case: Case, missing: Candidate) -> str:
    """Say how to install a missing candidate's library."""
    return install_hint(LIBRARIES[missing.library], case.device, case.installations.get(missing.library))


def _with_handicap(missing: Candidate) -> float:
    """Return the run time by which to rank a library that is not installed, inflated for a large install."""
    if not LIBRARIES[missing.library].heavy:
        return missing.seconds or 0
    return _HEAVY_HANDICAP * max(missing.seconds_range or [missing.seconds or 0])


@answer_rule("wrong-device", source="each library's own documentation")
def wrong_device(case: Case, outcome: Outcome) -> Verdict | None:
    """Some libraries run only on CPUs, and some only on NVIDIA's GPUs."""
    others = [
        LIBRARIES[name] for name in case.question.libraries if case.device.kind not in LIBRARIES[name].kinds
    ]
    if not others:
        return None
    fix = "Ask about a GPU with --device."
    if case.on_accelerator:
        on_host = any(HOST.kind in library.kinds for library in others)
        fix = "Ask with --device cpu." if on_host else "Leave --library out, to see those that can."
    return Verdict(
        f"{join_words(library.title for library in others)} cannot run on {_a_device(case)}.",
        "warning",
        fix=fix,
    )


@answer_rule("near-tie", source=OUR_METHOD)
def near_tie(case: Case, outcome: Outcome) -> Verdict | None:
    """Accuracy is not traded for less than 10% of speed: among the candidates within 10% of the
    fastest, the most accurate precision is chosen."""
    best = outcome.best
    if not (best and best.seconds):
        return None
    quicker = [
        candidate
        for candidate in outcome.contenders
        if candidate.evidence == best.evidence and candidate.installed == best.installed
        if accuracy_rank(candidate.precision) > accuracy_rank(best.precision)
        if (candidate.seconds or 0) < best.seconds
    ]
    if not quicker:
        return None
    return Verdict(
        f"{quicker[0].precision} is less than 10% faster, so the more accurate {best.precision} is chosen."
    )


@answer_rule("snippet-language", source=OUR_METHOD)
def snippet_language(case: Case, outcome: Outcome) -> Verdict | None:
    """C++ snippets exist for NVIDIA's libraries. For any other, the snippet is in Python."""
    best = outcome.best
    if best is None or case.question.language in case.runners[best.library].languages:
        return None
    return Verdict(f"There is no C++ snippet for {title(best)}, so the snippet is in Python.", "warning")
