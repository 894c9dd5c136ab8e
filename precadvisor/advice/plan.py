"""Decides which candidates are worth a trial."""

import math
from collections.abc import Mapping

from precadvisor.advice.assess import is_unsupported
from precadvisor.advice.case import Case
from precadvisor.advice.choose import wants_quantised
from precadvisor.advice.slow_builds import is_worth_building
from precadvisor.core.devices import has_fast
from precadvisor.core.precisions import HALVES, QUANTISED
from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial
from precadvisor.libraries import LIBRARIES, libraries_for
from precadvisor.workloads.network import Network

# Importing a framework takes seconds, so a quick answer does that only for one that could win.
_FRAMEWORK_MARGIN = 2
# One call of even the smallest part can take too long: this share of the timeout, or for a candidate
# that should lose by this ratio, these seconds.
_LONGEST_SHARE, _HOPELESS_RATIO, _HOPELESS_SECONDS = 0.5, 5, 0.5
_LARGE_MODEL = 1e7  # Weights.


def _untried(case: Case) -> list[Setting]:
    """Return the settings that still need a trial at this effort, in the order to run them.

    It makes no estimates, so that a stored answer is quick.
    """
    settings = case.settings_with_baseline()
    # The baseline of `tune` may be in a library that the user has ruled out.
    libraries = [*(library.name for library in case.libraries), *LIBRARIES]
    wanted = [
        s for s in settings if case.can_try(s) and not _has_enough_trials(case, s) and _worth_trying(case, s)
    ]
    # Within a library FP64 goes last: by then it is known to have lost, and gets less time.
    return sorted(wanted, key=lambda s: (libraries.index(s.library), s.precision == "fp64"))


def plan_trials(case: Case) -> list[PlannedTrial]:
    """Return the trials to run: those that are still needed and should finish in time."""
    if not (untried := _untried(case)):
        return []
    failed = {s for s in case.settings() if (trial := case.trial_of(s)) and trial.failure}
    offered = [s for s in case.settings() if case.can_try(s) and case.runners.offer(s)]
    working = [s for s in offered if s not in failed and not is_unsupported(case, s)]
    seconds = {setting: case.estimate(setting).seconds for setting in {*untried, *working}}
    times = {setting: seconds[setting] for setting in working}
    plans = [PlannedTrial(setting, seconds[setting]) for setting in untried]
    return [
        PlannedTrial(case.timed_as(p.setting), p.expected_seconds)
        for p in plans
        if _affordable(case, p, times)
    ]


def plan_references(case: Case) -> list[PlannedTrial]:
    """Return the settings that could compute the accurate result that errors are measured against.

    They are grouped by library, with each library's fastest first.
    """
    references = []
    for library in libraries_for(case.workload, case.device.kind):
        settings = case.runners[library.name].references() if case.can_measure(library.name) else ()
        plans = [PlannedTrial(setting, case.estimator.estimate(setting).seconds) for setting in settings]
        references += sorted(plans, key=lambda plan: plan.expected_seconds)
    return references


def _has_enough_trials(case: Case, setting: Setting) -> bool:
    """Return whether the setting's stored benchmark result can be reused at this effort and timeout."""
    trial, question = case.trial_of(setting), case.question
    if trial is None or (trial.seconds is None and trial.part_reason != "time"):
        return trial is not None
    cut_short = trial.part_reason == "time" and question.timeout > 2 * (trial.timeout or 0)
    return not cut_short and (trial.thorough or question.effort != "thorough")


def _affordable(case: Case, plan: PlannedTrial, times: Mapping[Setting, float]) -> bool:
    """Return whether a planned benchmark fits the timeout, and is promising enough to be worth its time.

    `times` holds the estimated seconds of each working setting, for comparison. Only estimates are used, so
    that asking again gives the same verdict and starts no new benchmark.
    """
    question, setting, workload = case.question, plan.setting, case.workload
    least_seconds = plan.expected_seconds * workload.part(0).operations / workload.operations
    if least_seconds > _LONGEST_SHARE * question.timeout:
        return False
    if question.effort == "thorough" or setting == case.baseline():
        return True
    fp32 = min((seconds for other, seconds in times.items() if other.precision == "fp32"), default=math.inf)
    needs_fp64 = question.tolerance < workload.expected_error("fp32")
    if least_seconds > _HOPELESS_SECONDS and plan.expected_seconds > _HOPELESS_RATIO * fp32:
        return setting.precision == "fp64" and needs_fp64
    # FP64 on narrower arrays has to beat FP32 too, unless that is too coarse.
    is_needlessly_wide = (
        setting.precision == "fp64" and question.dtype not in (None, "fp64") and not needs_fp64
    )
    rivals = ("fp64", "fp32") if is_needlessly_wide else (setting.precision,)
    alike = {other: seconds for other, seconds in times.items() if other.precision in rivals}
    direct = [seconds for other, seconds in alike.items() if LIBRARIES[other.library].direct]
    needs_import = not LIBRARIES[setting.library].direct and setting.library not in question.libraries
    return not needs_import or plan.expected_seconds <= _FRAMEWORK_MARGIN * min(direct, default=math.inf)


def _worth_trying(case: Case, setting: Setting) -> bool:
    """Return whether to benchmark a setting: it can run, and could be picked or the effort is "thorough"."""
    question = case.question
    if is_unsupported(case, setting) or not case.suits_arrays(setting):
        return False
    wanted = wants_quantised(question, setting.precision) or case.needs_narrow(setting.precision)
    could_win = setting.precision not in QUANTISED or wanted
    if case.runners.slow_build_seconds(setting):
        # What FP8 would gain in training is worth knowing, even if it may not be picked.
        return (could_win or case.trains) and is_worth_building(case, setting)
    if question.effort == "thorough":
        return True
    if not could_win or _is_costly_emulation(case, setting):
        return False
    return setting.library in question.libraries or not _timed_through_its_library(case, setting)


def _is_costly_emulation(case: Case, setting: Setting) -> bool:
    """Return whether a large model would run in a 16-bit type that the CPU lacks, and nobody asked for that.

    It cannot win, and converting and checking it would take the time that the other runtimes need.
    """
    work, precision = case.workload, setting.precision
    if case.on_accelerator or not isinstance(work, Network) or work.model.parameters < _LARGE_MODEL:
        return False
    is_wanted = precision in (*case.question.precisions, work.model.stored_in) or case.fit
    return precision in HALVES and not (is_wanted or has_fast(case.device, precision))


def _timed_through_its_library(case: Case, setting: Setting) -> bool:
    """Return whether the setting only wraps another library, whose trial can stand in for it."""
    inner = case.runners.wrapped(setting)
    if inner is None or not case.installed(inner.library) or inner not in case.settings():
        return False
    trial = case.trial_of(inner)
    return trial is None or trial.failure is None
