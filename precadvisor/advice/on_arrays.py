"""The best setting for ordinary FP32 and FP64 arrays, beside the answer on which type to store data in."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from precadvisor.advice.assess import assess, with_speedup
from precadvisor.advice.case import Case
from precadvisor.advice.choose import choose, contenders, wants_quantised
from precadvisor.core.precisions import FOUR_BIT, PRECISIONS, QUANTISED, WIDE, stored_as
from precadvisor.core.results import Candidate, OnArrays, setting_of
from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial
from precadvisor.estimates.casts import conversion_seconds
from precadvisor.runners.matrix_options import is_channels_last

# Casts are timed only where they promise this gain. A pick then rests on two timings, and not on one's noise.
_LEAST_GAIN = 1.15


def _cases_by_type(case: Case) -> Iterator[Case]:
    """Yield two copies of the case, one for FP32 input arrays and one for FP64.

    Yield nothing for a whole model, or if the user has given a `dtype`.
    """
    if not (case.workload.is_model or case.question.dtype):
        yield from map(case.for_arrays, WIDE)


def _is_worth_casting_to(case: Case, setting: Setting) -> bool:
    """Return whether the setting's precision has fewer bits than the caller's dtype, and may be cast to.

    4-bit types never qualify, and other quantised ones only if the user opted in.
    """
    precision, dtype = setting.precision, case.question.dtype
    if PRECISIONS[precision].bits >= PRECISIONS[str(dtype)].bits or precision in FOUR_BIT:
        return False
    return precision not in QUANTISED or wants_quantised(case.question, precision)


def plan_casts(case: Case) -> list[PlannedTrial]:
    """Plan trials that include casting the caller's FP32 or FP64 arrays to a lower precision and back.

    Only settings that could still win despite the casts get one.
    """
    return [plan for typed in _cases_by_type(case) for plan in _promising_casts(typed)]


def _promising_casts(case: Case) -> Iterator[PlannedTrial]:
    """Yield benchmarks to run that include casting the caller's arrays to a lower precision and back.

    Each precision's fastest setting gets one, if it should still beat the settings that need no cast.
    """
    times = {
        setting: trial.seconds
        for setting, trial in case.trials.items()
        if trial.seconds and not setting.cast_from and trial.meets(case.question.tolerance)
    }
    with_casts = {
        setting: seconds + conversion_seconds(case.runners.operation(setting.library), case.timed_as(setting))
        for setting, seconds in times.items()
        if _is_worth_casting_to(case, setting) and case.can_try(setting) and case.suits_arrays(setting)
    }
    leaders: dict[tuple[str, bool], Setting] = {}
    for setting in sorted(with_casts, key=with_casts.__getitem__):
        leaders.setdefault((setting.precision, is_channels_last(setting)), setting)
    for setting in leaders.values():
        timed, seconds = case.timed_as(setting), with_casts[setting]
        if timed not in case.trials and seconds * _LEAST_GAIN < _uncast_seconds(case, times, setting):
            yield PlannedTrial(timed, seconds)


def _uncast_seconds(case: Case, times: Mapping[Setting, float], rival: Setting) -> float:
    """Return the best time of the settings that need no cast, for comparison with `rival`.

    Channels-last settings count only if the rival is one too.
    """
    own = [
        seconds
        for setting, seconds in times.items()
        if stored_as(setting.precision) == case.question.dtype
        and is_channels_last(setting) <= is_channels_last(rival)
    ]
    baseline = case.baseline()
    return min(own) if own else case.estimate(baseline).seconds if baseline else math.inf


def in_ordinary_layout(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return the candidates that do not need channels-last (NHWC) data, as converting to that takes time."""
    return [candidate for candidate in candidates if not is_channels_last(setting_of(candidate))]


def on_arrays(
    case: Case, candidates: Sequence[Candidate], best: Candidate | None, baseline: Candidate | None
) -> dict[str, OnArrays]:
    """Return the best settings for a caller whose arrays have a given dtype, keyed by that dtype.

    It is the question's `dtype`, or if there is none, both FP32 and FP64.
    """
    if dtype := case.question.dtype:
        return {dtype: _build_on_arrays(case, candidates, best, baseline)}
    return {str(typed.question.dtype): _answer_for_dtype(typed, candidates) for typed in _cases_by_type(case)}


def _answer_for_dtype(case: Case, stored: Sequence[Candidate]) -> OnArrays:
    """Choose the best setting for arrays of the case's dtype, counting the time of any casts.

    `stored` are the candidates as timed on data that is already in their own precision.
    """
    stored = [c for c in stored if c.seconds and c.installed is not False]
    own = [c for c in stored if stored_as(c.precision) == case.question.dtype]
    narrower = [c for c in stored if c.status != "failed" and _is_worth_casting_to(case, setting_of(c))]
    if any(trial.seconds for trial in case.trials.values()):  # Then an estimate cannot win.
        narrower = [c for c in narrower if case.trial(c)]
    # The plain call competes even where the user named another precision, as it is what they have now.
    plain = case.baseline()
    settings = dict.fromkeys([*map(setting_of, (*own, *narrower)), *filter(None, [plain])])
    assessed = {setting: assess(case, setting) for setting in settings}
    baseline = assessed[plain] if plain else None
    candidates = [with_speedup(case, candidate, baseline) for candidate in assessed.values()]
    best = choose(case, in_ordinary_layout(candidates))
    return _build_on_arrays(case, candidates, best, baseline and with_speedup(case, baseline, baseline))


def _build_on_arrays(
    case: Case, candidates: Sequence[Candidate], best: Candidate | None, baseline: Candidate | None
) -> OnArrays:
    """Collect the pick, the baseline and the usable candidates, fastest first, for one array dtype."""
    usable = [c for c in contenders(case.question, candidates) if c.installed is not False]
    # The findings of each are in the answer already, or say only that casts are counted.
    bare = [replace(candidate, findings=()) for candidate in sorted(usable, key=lambda c: c.seconds or 0)]
    return OnArrays(tolerance=case.question.tolerance, best=best, baseline=baseline, candidates=tuple(bare))
