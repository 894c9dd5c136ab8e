"""Enters a model's mixed settings in the race of runtimes, and brings the race's results back."""

from dataclasses import replace

from precadvisor.advice.answer import Advice
from precadvisor.api.advising import advise_here
from precadvisor.core.results import DISTURBED, Candidate, setting_of
from precadvisor.core.setting import Setting
from precadvisor.libraries import Runners
from precadvisor.trials.machine import Machine
from precadvisor.tuning.job import Job, Report, Tried
from precadvisor.workloads.question import Question

_CHOOSES_ITS_OWN = "autocast"  # It sets each operation's type itself.


def race(machine: Machine, job: Job, question: Question, report: Report) -> tuple[Report, Advice]:
    mixed = [t.setting for t in report.tried if t.accurate and t.pays and t.setting.overrides]
    entries = tuple(variant for setting in mixed for variant in _variants(job, question, setting))
    question = question._replace(mixed=entries, timeout=machine.workers.seconds_left, refresh=machine.refresh)
    advice = advise_here(machine, question)
    timed = {setting_of(c): c for c in filter(None, (advice.baseline, *advice.candidates)) if _is_known(c)}
    own = [_with_time(tried, timed.pop(tried.setting, None)) for tried in report.tried]
    # A runtime that computes FP16 in FP32 would pass here, and fail where FP16 is real.
    overflows = {fault.precision for fault in report.faults if fault.problem == "overflow"}
    others = [
        c for s, c in timed.items() if s.precision not in overflows or s.library == own[0].setting.library
    ]
    tried = (*own, *(_as_tried(candidate, report) for candidate in others))
    disturbed = tuple(finding for finding in advice.findings if finding.rule == DISTURBED)
    report = report._replace(findings=(*report.findings, *disturbed[:1]))
    return report._replace(tried=tried, complete=report.complete and advice.complete), advice


def _variants(job: Job, question: Question, mixed: Setting) -> list[Setting]:
    runner = Runners(question.workload, job.device, {}).model(mixed.library)
    return [
        setting._replace(overrides=mixed.overrides)
        for setting in runner.settings()
        if setting.precision == mixed.precision and set(mixed.options) <= set(setting.options)
        if _CHOOSES_ITS_OWN not in setting.options and not runner.slow_build_seconds(setting)
    ]


def _is_known(candidate: Candidate) -> bool:
    return candidate.evidence == candidate.error_evidence == "measured" and bool(candidate.seconds)


def _with_time(tried: Tried, raced: Candidate | None) -> Tried:
    """Its verdict stays the search's, which is in true arithmetic."""
    return tried._replace(seconds=raced.seconds, spread=raced.spread, raced=raced) if raced else tried


def _as_tried(candidate: Candidate, report: Report) -> Tried:
    setting = setting_of(candidate)
    alike = [
        t
        for t in report.tried
        if (t.setting.precision, t.setting.overrides) == (setting.precision, setting.overrides)
    ]
    uniform = (
        row._replace(step=replace(row.step, precision=setting.precision, problem=None))
        for row in report.tried[0].rows
    )
    rows = alike[0].rows if alike else tuple(uniform)
    tried = Tried(setting, candidate.error, candidate.status == "ok", rows)
    return _with_time(tried, candidate)
