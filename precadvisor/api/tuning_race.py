"""Enters the settings that `tune` proposes for a model in the race of runtimes, which times them."""

from precadvisor.advice.answer import Advice
from precadvisor.api.advising import advise_here
from precadvisor.core.setting import Setting
from precadvisor.libraries import Runners
from precadvisor.runners.network import NetworkRunner
from precadvisor.trials.machine import Machine
from precadvisor.tuning.report import TuningReport
from precadvisor.tuning.request import TuningRequest
from precadvisor.workloads.question import Question

_CHOOSES_ITS_OWN = "autocast"  # It sets each operation's type itself.


def race(machine: Machine, request: TuningRequest, question: Question, report: TuningReport) -> Advice:
    """Time a model as `recommend` would, adding its original setting and the accurate ones `tune` found."""
    original, *others = report.proposals
    runner = Runners(question.workload, request.device, {}).model(original.setting.library)
    accurate = [proposal.setting for proposal in others if proposal.accurate and proposal.may_gain]
    entries = dict.fromkeys(entry for setting in accurate for entry in (setting, *_variants(runner, setting)))
    question = question._replace(
        original=original.setting,
        proposed=tuple(entry for entry in entries if entry not in runner.settings()),
        timeout=machine.workers.seconds_left,
        refresh=machine.refresh,
    )
    return advise_here(machine, question)


def _variants(runner: NetworkRunner, proposed: Setting) -> list[Setting]:
    """Return `proposed` combined with each set of library options that needs no slow compilation.

    Each keeps the precision and the per-layer precision overrides of `proposed`.
    """
    return [
        setting._replace(overrides=proposed.overrides)
        for setting in runner.settings()
        if setting.precision == proposed.precision and set(proposed.options) <= set(setting.options)
        if _CHOOSES_ITS_OWN not in setting.options and not runner.slow_build_seconds(setting)
    ]
