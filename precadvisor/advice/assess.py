"""Turns each setting into a candidate, with the best evidence for its time and error, and its findings."""

import math
from dataclasses import replace

from precadvisor.advice.case import Case
from precadvisor.advice.rules import review
from precadvisor.advice.rules.estimates import speedup_range
from precadvisor.core.precisions import unit_roundoff
from precadvisor.core.results import Candidate, setting_of
from precadvisor.core.setting import Setting
from precadvisor.core.trial import OUT_OF_MEMORY, Trial
from precadvisor.estimates.estimator import WRAPPER, Estimate
from precadvisor.estimates.ranges import SCALED
from precadvisor.libraries import LIBRARIES
from precadvisor.runners.network import decoder_setting
from precadvisor.workloads.metric import TEXT_METRICS, Metric
from precadvisor.workloads.network import Network

_ROUNDING_SHARE = 0.4  # The L2 error of rounding a result once, as a fraction of the unit roundoff.


def is_unsupported(case: Case, setting: Setting) -> bool:
    """Return whether the library or a rule says that the setting cannot run."""
    return _without_figures(case, setting).status == "unsupported"


def _without_figures(case: Case, setting: Setting) -> Candidate:
    """Build a candidate with no time or error, marked unsupported if a rule says so."""
    from_tune = setting in (case.question.original, *case.question.proposed)
    status = "ok" if from_tune or case.runners.offer(setting) else "unsupported"
    candidate = Candidate(
        library=setting.library,
        precision=setting.precision,
        variant=setting.variant,
        overrides=dict(setting.overrides),
        installed=case.installed(setting.library),
        status=status,
    )
    reviewed = review(case, candidate, case.trial_of(setting))
    return reviewed if reviewed.status == "unsupported" else candidate


def assess(case: Case, setting: Setting) -> Candidate:
    """Build a setting's candidate: its time, its error and the rules' findings."""
    candidate, trial = _without_figures(case, setting), case.evidence_for(setting)
    if candidate.status == "unsupported":
        return candidate
    if case.fit:
        candidate = replace(candidate, memory_bytes=case.fit.needed(setting))
    if trial and trial.failure and trial.failure != OUT_OF_MEMORY:
        return review(case, replace(candidate, status="failed", evidence=_trial_evidence(case)), trial)
    return review(case, _with_error(case, _with_time(case, candidate, setting, trial), trial), trial)


def with_speedup(case: Case, candidate: Candidate, baseline: Candidate | None) -> Candidate:
    """Return the candidate with its speed-up over the baseline filled in."""
    if not (baseline and baseline.seconds and candidate.seconds):
        return candidate
    speedup = baseline.seconds / candidate.seconds
    return replace(candidate, speedup=speedup, speedup_range=speedup_range(case, candidate, baseline))


def _trial_evidence(case: Case) -> str:
    """Return "measured" for trials on this machine, or "recorded" for those from a saved profile."""
    return "recorded" if case.elsewhere else "measured"


def _with_time(case: Case, candidate: Candidate, setting: Setting, trial: Trial | None) -> Candidate:
    """Return the candidate with its run time filled in: measured by `trial` if possible, or else estimated.

    `trial` may be a benchmark of the library that this one wraps, or of only part of the workload.
    """
    if trial is None or trial.seconds is None:
        return _with_estimate(candidate, _estimate(case, setting))
    if not case.trial_of(setting) and (inner := case.runners.wrapped(setting)):
        source = f"the {_trial_evidence(case)} time of {LIBRARIES[inner.library].title}, {WRAPPER}"
        inner_time = Estimate(trial.seconds, _trial_evidence(case), source)
        return _with_estimate(candidate, case.estimator.through(setting, inner, inner_time))
    candidate = replace(candidate, build_seconds=trial.build_seconds)
    if trial.part:
        source = f"scaled from a trial of {trial.part}"
        return _with_estimate(candidate, Estimate(trial.seconds, "estimated", source, SCALED))
    return replace(
        candidate,
        evidence=_trial_evidence(case),
        source="the device's saved profile" if case.elsewhere else None,
        seconds=trial.seconds,
        spread=trial.spread,
        first_call_seconds=trial.first_call_seconds,
        memory_bytes=trial.memory_bytes or candidate.memory_bytes,
    )


def _estimate(case: Case, setting: Setting) -> Estimate:
    """Estimate a setting's run time from the performance model.

    For a GGUF file or a `generate` call, the estimate is scaled by the ratio of measured to estimated time of
    a setting that was benchmarked, if there is one.
    """
    generates = isinstance(case.workload, Network) and case.workload.model.generates

    def modelled(setting: Setting) -> Estimate:
        # Only a trial shows what another runtime gains on an encoder.
        return case.estimate(decoder_setting(setting) if generates else setting)

    found = modelled(setting)
    timed = next(((other, trial.seconds) for other, trial in case.trials.items() if trial.seconds), None)
    if not (timed and (generates or (case.fit and case.fit.structure.in_gguf))):
        return found
    seconds = found.seconds * timed[1] / modelled(timed[0]).seconds
    return found._replace(seconds=seconds, source=f"{found.source}, scaled by the trial of {timed[0]}")


def _with_estimate(candidate: Candidate, found: Estimate) -> Candidate:
    """Fill in the candidate's time from an estimate."""
    return replace(
        candidate,
        seconds=found.seconds,
        seconds_range=found.range,
        evidence=found.evidence,
        source=found.source,
    )


def _with_error(case: Case, candidate: Candidate, trial: Trial | None) -> Candidate:
    """Fill in the candidate's error, from its trial or by prediction, and its safe input range."""
    workload, timed = case.workload, case.timed_as(setting_of(candidate))
    if workload.fp16_range_known and case.runners.operation(candidate.library).given_as(timed) == "fp16":
        candidate = replace(candidate, safe_max_abs=case.runners[candidate.library].safe_max_abs)
    error: float | None
    if trial and (trial.error is not None or not trial.finite):
        error, data = trial.error, "sample" if case.question.sample else "synthetic"
        evidence = _trial_evidence(case) if case.trial(candidate) else "estimated"
    else:  # FP64 is the reference, so its own error can only be estimated.
        error, evidence, data = _predicted_error(case, setting_of(candidate)), "estimated", "synthetic"
        if error is None:
            return candidate
    noise_floor = 20 * math.log10(error) if error and workload.zero_frequency_period else None
    return replace(
        candidate, error=error, error_evidence=evidence, error_data=data, noise_floor_db=noise_floor
    )


def _predicted_error(case: Case, setting: Setting) -> float | None:
    """Predict a setting's error without running it, or return None if the metric does not allow that.

    An L2 error is calculated, and a language model's comes from published figures for its quantisation.
    """
    metric = case.question.judged_by
    if metric == Metric():
        cast_from = case.timed_as(setting).cast_from
        rounding = _ROUNDING_SHARE * unit_roundoff(cast_from) if cast_from else 0
        return math.hypot(case.runners[setting.library].expected_error(setting), rounding)
    if not case.fit or metric not in TEXT_METRICS:
        return None
    # What is made from a quantised checkpoint keeps that one's loss too.
    network, given = case.fit.network, case.fit.structure.scheme
    inherited = [given] if given and given.converts and not network.comes_in(setting) else []
    return sum(
        float(getattr(scheme, metric.name)) for scheme in (network.nearest_scheme(setting), *inherited)
    )
