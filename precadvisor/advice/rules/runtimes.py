"""Rules about the comparison of a model's runtimes: what ran, and what was left out."""

from precadvisor.advice.case import Case
from precadvisor.advice.choose import wants_quantised
from precadvisor.advice.rules.registry import answer_rule, candidate_rule, title
from precadvisor.advice.slow_builds import could_repay_build
from precadvisor.core.precisions import QUANTISED
from precadvisor.core.results import Candidate, setting_of
from precadvisor.core.trial import EXPORT_FAILED, Trial
from precadvisor.core.units import join_words
from precadvisor.libraries import EXPORTER
from precadvisor.runners.onnx_runners import CompilingRunner
from precadvisor.runners.rule import OUR_METHOD, Outcome, Verdict, inaccurate, unsupported
from precadvisor.workloads.network import Network

_THOROUGH = "--effort thorough --timeout 300"


@candidate_rule("what-ran", "network", source=OUR_METHOD)
def what_ran(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """TensorRT may ignore a precision flag, so each engine is inspected to see what it really runs in."""
    return Verdict(trial.remark) if trial and trial.remark else None


@candidate_rule(
    "too-few-rows", "network", source=OUR_METHOD, fix="Give over 500 rows to judge on, or raise --tolerance."
)
def too_few_rows(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """On few rows, a setting can meet `top1` by luck. So with 500 rows or fewer, each row's error is also
    tried on every other row. The setting is ruled out if it then changes more than the tolerance allows.
    For a model that generates, a row is a sequence, and a changed token counts for those after it too."""
    if not (trial and (trial.error or 0) <= case.question.tolerance < (trial.likely_error or 0)):
        return None
    return inaccurate(
        f"It changed {trial.error:.1%} of the few rows given, but errors of its size should change about "
        f"{trial.likely_error:.1%} of fresh ones, which is over the tolerance of {case.question.tolerance:g}."
    )


@answer_rule("export-to-onnx", "network", source=OUR_METHOD, fix="Export it yourself, and give the file.")
def export_to_onnx(case: Case, outcome: Outcome) -> Verdict | None:
    """A torch module reaches the other runtimes as an ONNX file. If the export fails, none is tried."""
    failures = (trial.failure or "" for trial in case.trials.values())
    cause = next((failure for failure in failures if failure.startswith(EXPORT_FAILED)), None)
    return Verdict(f"{cause[0].upper()}{cause[1:].removesuffix('.')}.", "warning") if cause else None


@candidate_rule("encoder-on-gpu", "network", source=OUR_METHOD)
def encoder_on_gpu(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """A model that generates runs in PyTorch. On a CPU, another runtime may run its encoder. On a GPU that
    is not offered, as the encoder's output would be copied to the host and back."""
    is_other_runtime = case.workload_as(Network).model.generates and candidate.library != EXPORTER
    if not (is_other_runtime and case.on_accelerator):
        return None
    return unsupported("On a GPU, only PyTorch runs a model that generates.")


@answer_rule("runtime-left-out", "network", source=OUR_METHOD)
def runtime_left_out(case: Case, outcome: Outcome) -> Verdict | None:
    """Some runtimes are not tried at any effort. Only PyTorch has `generate`. TVM and TensorRT compile for
    one input size, so for texts nearly every call would need a build of its own: to try them, give the module
    itself, with tensors padded to one size. A slow build is also skipped if it should lose by over 2×."""
    model = case.workload_as(Network).model
    if not any(trial.seconds for trial in case.trials.values()):
        return None
    if model.generates:
        if model.encoder_is_raced and not case.on_accelerator:
            return Verdict("Only PyTorch has generate, so others run only the encoder, and TVM is not tried.")
        return Verdict("Only PyTorch has generate, so no other runtime was tried.")
    tried = {setting.library for setting in case.trials}
    untried = [each for each in case.libraries if case.can_measure(each.name) and each.name not in tried]
    if model.sizes_vary:
        names = [each.title for each in untried if isinstance(case.runners[each.name], CompilingRunner)]
        why = "the inputs vary in size and a build takes only one"
        return Verdict(f"Not tried, as {why}: {join_words(names)}.") if names else None
    if not (losers := [each for each in untried if _should_lose(case, each.name)]):
        return None
    return Verdict(
        f"Not tried, as a slow build should lose by over 2×: {join_words(each.title for each in losers)}.",
        fix=f"--library {losers[0].name} --timeout 300 tries {losers[0].title}.",
    )


def _should_lose(case: Case, library: str) -> bool:
    """Return whether each of the library's runnable settings looks too slow to be worth its build time."""
    own = [s for s in case.settings() if s.library == library and case.runners.offer(s) and case.can_try(s)]
    return bool(own) and not any(could_repay_build(case, setting) for setting in own)


@answer_rule("int8-not-tried", "network", source=OUR_METHOD, fix="Give a --tolerance, and it competes.")
def int8_not_tried(case: Case, outcome: Outcome) -> Verdict | None:
    """On a CPU, INT8 is often the fastest type for a Hugging Face model. It also changes more results than a
    few inputs can show, so it is tried only if you give a tolerance or a metric, or name it."""
    best = outcome.best
    if case.on_accelerator or not (case.workload_as(Network).model.held and best and case.trial(best)):
        return None
    offered = any(
        s.precision == "int8" and case.runners.offer(s) and case.can_try(s) for s in case.settings()
    )
    if not offered or wants_quantised(case.question, "int8") or case.trials_in("int8"):
        return None
    return Verdict("int8 may be faster, but changes more results, so it was not tried.")


@answer_rule("more-to-try", "network", source=OUR_METHOD)
def more_to_try(case: Case, outcome: Outcome) -> Verdict | None:
    """Compiling and calibrating take 20 s or more each, so the default effort leaves them out. It also leaves
    out a runtime that there is no time for."""
    if not any(trial.seconds for trial in case.trials.values()):
        return None
    names = []
    for candidate in outcome.candidates:
        setting, trial = setting_of(candidate), case.trial(candidate)
        runner = case.runners.model(candidate.library)
        narrow = candidate.precision in QUANTISED
        if not candidate.seconds or (narrow and not wants_quantised(case.question, candidate.precision)):
            continue
        if runner.slow_build_seconds(setting):
            left_out = (
                (not trial or trial.untried) and case.can_try(setting) and could_repay_build(case, setting)
            )
        else:
            own = [each.seconds for other, each in case.trials.items() if other.library == candidate.library]
            left_out = trial and trial.part_reason == "time" and not any(own)
        if left_out:
            kind = "compiled " if runner.is_refinement(setting) else ""
            # A library that was timed in another precision is named with the one that is left.
            timed = any(t.seconds for other, t in case.trials.items() if other.library == candidate.library)
            precision = f" in {candidate.precision}" if narrow or (timed and not kind) else ""
            names.append(kind + title(candidate) + precision)
    if not names:
        return None
    enough = case.question.effort == "thorough" and case.question.timeout >= 300
    return Verdict(
        f"Not tried, to save time: {join_words(dict.fromkeys(names))}.",
        fix="A --timeout over twice as long tries them." if enough else f"{_THOROUGH} tries them.",
    )
