"""Puts the answer together: candidates, choice, reasons and code."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from precadvisor.advice.answer import Advice, Handover
from precadvisor.advice.assess import assess, with_speedup
from precadvisor.advice.case import Case
from precadvisor.advice.casts import best_casts
from precadvisor.advice.choose import choose, contenders
from precadvisor.advice.headline import headline
from precadvisor.advice.on_arrays import in_ordinary_layout, on_arrays
from precadvisor.advice.rules import explain
from precadvisor.advice.rules.resources import part_that_fits
from precadvisor.advice.usage import usage
from precadvisor.core.precisions import QUANTISED, accuracy_rank, loses_range, range_of, stored_as
from precadvisor.core.results import Candidate, Finding, setting_of
from precadvisor.core.units import format_seconds
from precadvisor.libraries import LIBRARIES
from precadvisor.runners.operation import OperationRunner
from precadvisor.runners.rule import Outcome
from precadvisor.runners.self_timed import SelfTimedRunner
from precadvisor.runners.templates import Snippet

_STATUS_ORDER = ("ok", "inaccurate", "failed", "unsupported")


def conclude(
    case: Case, findings: Sequence[Finding] = (), *, complete: bool = True, handover: Handover | None = None
) -> Advice:
    """Assess every setting, choose the best, and build the `Advice` with its findings and code.

    `findings` are extra notes and warnings to include. `complete` is false if time ran out. `handover` is
    what `Advice.function` and `Advice.save` will call.
    """
    default = case.baseline()
    baseline = default and assess(case, default)
    candidates = sorted(
        (with_speedup(case, assess(case, s), baseline) for s in case.settings()), key=_table_order
    )
    competing = in_ordinary_layout(candidates) if case.question.dtype else candidates
    best = choose(case, competing)
    baseline = baseline and with_speedup(case, baseline, baseline)
    outcome = Outcome(candidates, contenders(case.question, competing), best, baseline)
    findings = (*explain(case, outcome), *findings)
    if best and case.fit and isinstance(server := case.runners[best.library], SelfTimedRunner):
        server.longest_context = case.fit.stated_context(setting_of(best))
    by_type = on_arrays(case, candidates, best, baseline)
    return Advice(
        headline=headline(case, outcome, findings, by_type, complete=complete),
        workload=case.workload.to_dict(),
        device=case.device,
        tolerance=case.question.tolerance,
        complete=complete,
        best=best,
        baseline=baseline,
        best_by_library={
            library.name: choose(case, [c for c in competing if c.library == library.name])
            for library in case.libraries
        },
        candidates=tuple(candidates),
        findings=findings,
        on_arrays=by_type,
        usage=usage(case, setting_of(best)) if best else None,
        metric=case.question.judged_by.name,
        _handover=handover,
        casts=best_casts(case, competing),
        snippet=cast(str, _snippet(case, best)) if best else None,
        _layout=notebook_text,
    )


def notebook_text(advice: Advice) -> str:
    """Format the advice as the terminal's plain text, without the closing hint about command-line flags."""
    from precadvisor.advice.wording import describe

    return "\n\n".join("\n".join(lines) for lines in describe(advice).blocks()[:-1] if lines)


def faster_of(on_gpu: Advice, on_cpu: Advice) -> Advice:
    """Return whichever of the GPU's and the CPU's advice is faster, with a note giving the other's time."""
    gpu, cpu = on_gpu.best, on_cpu.best
    complete = on_gpu.complete and on_cpu.complete
    if not (gpu and gpu.seconds and cpu and cpu.seconds):
        return on_gpu if gpu or not cpu else on_cpu
    # A library that is not there cannot win.
    ranks = [(best.installed is False, best.seconds) for best in (gpu, cpu)]
    winner, loser, lost = (on_gpu, on_cpu, cpu) if ranks[0] <= ranks[1] else (on_cpu, on_gpu, gpu)
    time = f"{format_seconds(lost.seconds or 0)} ({lost.evidence})"
    copies = ", copies included" if lost is gpu else ""
    message = f"On {loser.device.name}, the best is {setting_of(lost)} at {time}{copies}."
    return replace(
        winner, complete=complete, findings=(Finding("host-copies", "info", message), *winner.findings)
    )


def _table_order(candidate: Candidate) -> tuple[object, ...]:
    """Return the sort key for candidates: usable ones first, then installed ones, then the fastest."""
    status = _STATUS_ORDER.index(candidate.status)
    return status, candidate.installed is False, candidate.seconds or 0, accuracy_rank(candidate.precision)


def _snippet(case: Case, best: Candidate) -> Snippet:
    """Return example code that runs the best candidate, with the batch reduced to fit in device memory."""
    runner = LIBRARIES[best.library].runner(part_that_fits(case, best.precision), case.device)
    if isinstance(runner, SelfTimedRunner):  # This one knows the installed build, and the room for context.
        runner = case.runners[best.library]
    language = case.question.language if case.question.language in runner.languages else "python"
    setting, dtype = setting_of(best), case.question.dtype
    if isinstance(runner, OperationRunner):
        setting = runner.built_as(setting, dtype)
    snippet = runner.snippet(setting, language)
    if (
        dtype
        and loses_range(best.precision, dtype)
        and not (setting.cast_from or best.precision in QUANTISED)
    ):
        return snippet.adding(checked_range=range_of(stored_as(best.precision)))
    return snippet
