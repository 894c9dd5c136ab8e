"""The rule engine. Rules live in a file for each topic, and register themselves on import."""

from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module

from precadvisor.advice.case import Case
from precadvisor.advice.rules import (  # noqa: F401
    accuracy,
    arrays,
    convolution,
    estimates,
    fft,
    general,
    input,
    matrix,
    other_gpus,
    resources,
    solve,
)
from precadvisor.advice.rules.registry import ANSWER_RULES, CANDIDATE_RULES
from precadvisor.core.results import Candidate, Finding, setting_of
from precadvisor.core.trial import Trial
from precadvisor.libraries import LIBRARIES
from precadvisor.runners.rule import Outcome, Rule, Verdict

_SEVERITIES = ("error", "warning", "info")


def all_rules() -> list[Rule]:
    """Return every rule, including the libraries' own, sorted by id."""
    import_module(f"{__name__}.memory_sizes")
    import_module(f"{__name__}.networks")
    runners = [runner for library in LIBRARIES.values() for runner in library.runners]
    own = {rule for runner in runners for rule in (*runner.candidate_rules, *runner.answer_rules)}
    return sorted([*CANDIDATE_RULES, *ANSWER_RULES, *own], key=lambda rule: rule.id)


def _verdicts(case: Case, rules: Iterable[Rule], *arguments: object) -> list[tuple[Rule, Verdict]]:
    """Call each rule for this workload family on `arguments`, and return (rule, verdict) where it fires."""
    if case.workload.is_model:  # Only now, as every stored answer pays for an import.
        import_module(f"{__name__}.networks")
    applying = [rule for rule in rules if not rule.families or case.workload.family in rule.families]
    return [(rule, verdict) for rule in applying if (verdict := rule.check(*arguments))]


def review(case: Case, candidate: Candidate, trial: Trial | None) -> Candidate:
    """Run the checks that apply to one candidate, and return it with the resulting status and findings.

    `trial` is its benchmark result, if any. A setting that has been timed is never marked as unsupported.
    """
    runner = case.runners[candidate.library]
    own = _verdicts(case, runner.candidate_rules, runner, setting_of(candidate))
    common = _verdicts(case, CANDIDATE_RULES, case, candidate, trial)
    # What an operation's library refuses is the first cause. For a model, that is the hardware.
    verdicts = common + own if case.workload.is_model else own + common
    if trial is not None and trial.seconds is not None and case.trial(candidate) is trial:
        verdicts = [(rule, verdict) for rule, verdict in verdicts if verdict.status != "unsupported"]
    refusals = [(rule, verdict) for rule, verdict in verdicts if verdict.status == "unsupported"]
    if refusals or candidate.status == "unsupported":
        # The catch-all speaks only where no rule knows better.
        refusals = [(r, v) for r, v in refusals if r.check is not general.not_offered] or refusals
        return Candidate(
            library=candidate.library,
            precision=candidate.precision,
            variant=candidate.variant,
            installed=candidate.installed,
            status="unsupported",
            findings=tuple(rule.finding(verdict) for rule, verdict in refusals),
        )
    if not verdicts:
        return candidate
    statuses = [verdict.status for _, verdict in verdicts if verdict.status]
    return replace(
        candidate,
        status=statuses[0] if statuses and candidate.status == "ok" else candidate.status,
        scale=next((verdict.scale for _, verdict in verdicts if verdict.scale), None),
        findings=_worst_first([rule.finding(verdict) for rule, verdict in verdicts]),
    )


def explain(case: Case, outcome: Outcome) -> tuple[Finding, ...]:
    """Apply the rules about the whole answer, and return their findings, the most severe first."""
    verdicts = _verdicts(case, ANSWER_RULES, case, outcome)
    for library in case.libraries:
        if library.name in case.question.libraries or (outcome.best and outcome.best.library == library.name):
            runner = case.runners[library.name]
            verdicts += _verdicts(case, runner.answer_rules, runner, outcome)
    return _worst_first([rule.finding(verdict) for rule, verdict in verdicts])


def _worst_first(findings: list[Finding]) -> tuple[Finding, ...]:
    """Sort findings by severity, errors first."""
    return tuple(sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity)))
