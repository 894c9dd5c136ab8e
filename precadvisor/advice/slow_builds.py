"""Which of a model's slow builds are worth their time."""

from collections.abc import Mapping

from precadvisor.advice.case import Case
from precadvisor.core.precisions import HALVES, TIE, accuracy_rank
from precadvisor.core.setting import Setting

_LONGEST_SHARE = 0.5  # The fraction of the timeout that one build may take.
# A build of over these seconds is not begun if its result should be this much slower than the baseline.
_HOPELESS_SECONDS, _HOPELESS_RATIO = 10, 2


def is_worth_building(case: Case, setting: Setting) -> bool:
    """Return whether a setting with a long build, such as torch.compile, should be tried.

    At the default effort it is tried only if there is nothing else to try.
    """
    question = case.question
    if case.runners.slow_build_seconds(setting) > _LONGEST_SHARE * question.timeout:
        return False
    if question.effort == "thorough":
        return could_repay_build(case, setting)
    others = (s for s in case.settings() if case.can_try(s) and case.runners.offer(s))
    return all(case.runners.slow_build_seconds(other) for other in others)


def could_repay_build(case: Case, setting: Setting) -> bool:
    """Return whether a slow build could be fast enough to justify its build time.

    Estimates are compared with estimates, so that a busy machine does not change the verdict.
    """
    runner, question = case.runners.model(setting.library), case.question
    if runner.is_refinement(setting):
        return setting.precision in _leading_precisions(case, setting.library)
    if setting.library in question.libraries or runner.slow_build_seconds(setting) <= _HOPELESS_SECONDS:
        return True
    usual = case.baseline() or setting
    return (
        case.estimator.estimate(setting).seconds <= _HOPELESS_RATIO * case.estimator.estimate(usual).seconds
    )


def _leading_precisions(case: Case, library: str) -> set[str]:
    """Return the precisions for which slow builds, such as torch.compile, are worth trying in `library`.

    Going by the uncompiled timings, they are the fastest accurate one and the one that would be recommended.
    """
    runner, tolerance = case.runners.model(library), case.question.tolerance
    refinable = {s.precision for s in case.settings() if s.library == library and runner.is_refinement(s)}
    times = {
        setting: trial.seconds
        for setting, trial in case.trials.items()
        if setting.library == library and trial.seconds and not runner.slow_build_seconds(setting)
        if setting.precision in refinable and trial.meets(tolerance)
    }
    ranked = sorted(times, key=times.__getitem__)
    close = [setting.precision for setting in ranked if times[setting] <= TIE * times[ranked[0]]]
    chosen = sorted(close, key=accuracy_rank)[:1]
    leading = set(chosen if set(close) <= set(HALVES) else chosen + close[:1])
    return _leading_in_training(leading, times) if case.trains and times else leading


def _leading_in_training(leading: set[str], times: Mapping[Setting, float]) -> set[str]:
    """Return the precisions worth compiling for a training step, given the uncompiled `times`.

    They are those in `leading`, the best so far, but with only the better of FP16 and BF16, and with FP8
    added. An eager step is often CPU-bound, so a 16-bit type's gain may show only once it is compiled.
    """
    halves = [setting for setting in times if setting.precision in HALVES]
    half = min(halves, key=lambda s: times[s] * (TIE if s.precision == "fp16" else 1), default=None)
    return leading - set(HALVES) | ({half.precision, "fp8"} if half else {"fp8"})
