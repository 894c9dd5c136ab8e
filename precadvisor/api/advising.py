"""The public functions `recommend` and `probe`. `_advise_on` is the pipeline for one device."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from precadvisor.advice.answer import Advice
from precadvisor.advice.case import Case
from precadvisor.advice.conclude import conclude, faster_of
from precadvisor.advice.elsewhere import case_elsewhere, distinct_devices, wanted_libraries
from precadvisor.advice.on_arrays import plan_casts
from precadvisor.advice.plan import plan_references, plan_trials
from precadvisor.api.handover import handover
from precadvisor.api.question import parse_question
from precadvisor.api.remote import is_url
from precadvisor.api.remote.connecting import OwnDaemon, connect
from precadvisor.api.requirements import parse_requirements
from precadvisor.backends import BACKENDS, HOST, backend_of, is_local_device
from precadvisor.catalog.facts.records import records
from precadvisor.core.devices import Device, lacks
from precadvisor.core.results import Finding, Profile
from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial, Trial
from precadvisor.core.units import join_words
from precadvisor.core.version import __version__
from precadvisor.libraries import LIBRARIES, libraries_for
from precadvisor.trials.detection import find_devices, select_device
from precadvisor.trials.installations import find_libraries
from precadvisor.trials.log import TrialLog, stored_trials
from precadvisor.trials.machine import Machine
from precadvisor.trials.peaks import with_peaks
from precadvisor.trials.scheduling import Scheduler
from precadvisor.trials.worker.pool import Progress
from precadvisor.workloads.question import DEFAULT_TIMEOUT, Question

if TYPE_CHECKING:
    from precadvisor.catalog.targets import Target

PROBE_TIMEOUT = 2 * DEFAULT_TIMEOUT


def recommend(
    workload: str | None = None,
    *,
    shape: str | int | Sequence[int] | None = None,
    batch: int | None = None,
    device: str | os.PathLike[str] = "auto",
    dtype: Any = None,
    libraries: str | Iterable[str] | None = None,
    precisions: str | Iterable[Any] | None = None,
    tolerance: float | None = None,
    max_abs: float | None = None,
    sample: Any = None,
    samples: list[Any] | None = None,
    metric: str | Callable[[Any, Any], float] | None = None,
    loss: Callable[[Any, Any], Any] | None = None,
    optimizer: Any = None,
    language: str = "python",
    data_on: str = "device",
    effort: str = "quick",
    timeout: float = DEFAULT_TIMEOUT,
    refresh: bool = False,
    download: bool = False,
    require: str | None = None,
    expect: Any = None,
    **parameters: Any,
) -> Advice:
    """Say which library and precision the workload should use on the device.

    The keywords are the command line's flags. `parameters` are those of the workload, such as `real=True`.
    With a `model`, the workload may be left out. With `training=True`, `loss(output, target)` is the loss
    function, and `optimizer` is a callable from parameters to an optimiser.
    Raises `BadInput` for a question that cannot be answered as asked, and `NoAnswer` for an answer that
    falls short of `require` or `expect`.
    """
    keywords = dict(locals())
    del keywords["parameters"]
    requirements = parse_requirements(keywords.pop("require"), keywords.pop("expect"))
    advice = advise(parse_question(**keywords, **parameters))
    requirements.check(advice)
    return advice


def probe(device: str | os.PathLike[str] | None = None) -> Profile:
    """Detect and measure one of this machine's devices, or all of them. It always measures afresh.

    Given a product's name, a file of saved tool output such as nvidia-smi's, a saved profile or a daemon's
    URL, it returns what is already known instead.
    """
    return make_profile(None if device is None else str(device))


def advise(question: Question, progress: Progress | None = None) -> Advice:
    """Answer one question, on this machine, through a daemon or for a named device."""
    with adviser(question, progress) as ask:
        return ask(question)


@contextmanager
def adviser(first: Question, progress: Progress | None = None) -> Iterator[Callable[[Question], Advice]]:
    """Yield a function from `Question` to `Advice` whose calls share worker processes, to start the GPU once.

    `first` is the first question that will be asked, and supplies the initial `timeout` and `refresh`.
    """
    own_daemon = OwnDaemon()
    with ExitStack() as stack:

        @cache
        def this_machine() -> Machine:
            return stack.enter_context(
                closing(Machine(first.timeout, refresh=first.refresh, progress=progress))
            )

        def ask(question: Question) -> Advice:
            if is_url(question.device):
                return connect(question.device).advise(question._replace(device="auto"))
            if not is_local_device(question.device):
                return advise_for_target(question, find_target(question.device))
            advice = own_daemon.advise(question) or advise_here(this_machine(), question)
            return (
                replace(advice, findings=(*advice.findings, *own_daemon.findings))
                if own_daemon.findings
                else advice
            )

        yield ask


def find_target(text: str) -> Target:
    """Look up a device that is not on this machine, by product name, saved tool output or profile file."""
    from precadvisor.catalog.targets import resolve_target

    return resolve_target(text)


def advise_for_target(question: Question, target: Target) -> Advice:
    """Answer for the first device of a machine that was only named or described."""
    device, *others = distinct_devices(target.profile, question)
    if others:
        message = f"This is for the first device; there is also {join_words(d.name for d in others)}."
        note = Finding("several-devices", "info", message, "`precadvisor compare` answers for each.")
        target = target._replace(findings=(note, *target.findings))
    return advise_elsewhere(question, target, device)


def advise_elsewhere(question: Question, target: Target, device: Device) -> Advice:
    """Answer for a device that is not on this machine, from the database and any saved profile.

    No worker starts, and no driver is needed.
    """

    def advise_on(device: Device) -> Advice:
        case = case_elsewhere(
            question, target.profile, device, records(question.workload.family, device.kind)
        )
        return conclude(case, (*target.findings, *_bans(question)))

    host = next((other for other in target.profile.devices if not backend_of(other).accelerator), None)
    advice = advise_on(device)
    return faster_of(advice, advise_on(host)) if host and _cpu_competes(question, advice) else advice


def advise_here(machine: Machine, question: Question) -> Advice:
    """Answer by measuring on this machine, on the CPU too where that competes with the GPU."""
    machine.next_question(question.timeout)
    automatic = question.device.lower() == "auto"
    device = select_device(machine, question.device, wanted_libraries(question))
    advice = _advise_on(machine, device, question)
    if automatic and _cpu_competes(question, advice):
        return faster_of(advice, _advise_on(machine, select_device(machine, HOST.kind), question))
    return advice


def _cpu_competes(question: Question, advice: Advice) -> bool:
    """Return whether to try the CPU too: the data starts on the host, or only the CPU has FP64."""
    device = advice.device
    needs_fp64 = advice.best is None and lacks(device, "fp64") and not question.workload.is_model
    usable = [library.name for library in libraries_for(question.workload, HOST.kind)]
    usable = [name for name in usable if name not in question.banned]
    allowed = any(name in usable for name in question.libraries or usable)
    return (needs_fp64 or question.data_on == "host") and backend_of(device).accelerator and allowed


def _advise_on(machine: Machine, device: Device, question: Question) -> Advice:
    """Return the advice for one local device: find its libraries, measure its peak rates, then benchmark."""
    names = [library.name for library in libraries_for(question.workload, device.kind)]
    installations = find_libraries(machine, names, device.kind)
    [device] = with_peaks(machine, [device])
    log = TrialLog(machine, question, device, installations)
    case = Case(question, device, installations, {}, records(question.workload.family, device.kind))
    _run_trials(case, log)
    return conclude(
        case.with_trials(log.snapshot()),
        (*machine.findings, *_bans(question)),
        complete=machine.complete,
        handover=handover(question, installations),
    )


def _run_trials(case: Case, log: TrialLog) -> None:
    """Fill `log` with the benchmark results that the case needs, reusing stored ones and running the rest."""

    def plan_settings(trials: Mapping[Setting, Trial]) -> list[PlannedTrial]:
        return plan_trials(case.with_trials(trials))

    def plan_with_casts(trials: Mapping[Setting, Trial]) -> list[PlannedTrial]:
        return plan_casts(case.with_trials(trials))

    machine, scheduler = log.machine, Scheduler(log, partial(plan_references, case))
    log.recall(map(case.timed_as, case.settings_with_baseline()))
    scheduler.run(plan_settings)
    # Where a library called directly has failed, the frameworks that wrap it get their turn. So do the
    # refinements of a model's leading precision.
    if machine.complete and (case.workload.is_model or any(t.failure for t in log.snapshot().values())):
        scheduler.run(plan_settings)
    scheduler.repeat_close_rivals()
    if machine.complete and (with_casts := plan_with_casts(log.snapshot())):
        log.recall(plan.setting for plan in with_casts)
        scheduler.run(plan_with_casts)


def _bans(question: Question) -> tuple[Finding, ...]:
    """Return a finding that lists what the config has banned, if anything."""
    if not question.banned:
        return ()
    return (Finding("banned", "info", f"Left out as banned: {join_words(question.banned)}."),)


def make_profile(device: str | None, progress: Progress | None = None) -> Profile:
    """Return the profile of a local device, a daemon's machine or a named device."""
    name = None if device is None else device.strip()
    if name is not None and is_url(name):
        return connect(name).profile()
    if name is not None and not is_local_device(name):
        target = find_target(str(device))
        return replace(
            target.profile, findings=tuple(dict.fromkeys((*target.findings, *target.profile.findings)))
        )
    own_daemon = OwnDaemon()
    if profile := own_daemon.probe(name):
        return profile
    with closing(Machine(PROBE_TIMEOUT, refresh=True, progress=progress)) as machine:
        profile = profile_here(machine, name)
    return replace(profile, findings=(*profile.findings, *own_daemon.findings))


def profile_here(machine: Machine, device: str | None) -> Profile:
    """Detect and probe one local device, or all of them, and list their libraries and trials."""
    import platform

    devices = find_devices(machine, *BACKENDS) if device is None else [select_device(machine, device)]
    installations = find_libraries(machine, LIBRARIES, HOST.kind)
    devices = with_peaks(machine, devices)
    return Profile(
        devices=tuple(devices),
        versions={"precadvisor": __version__, "python": platform.python_version(), "system": sys.platform},
        libraries={
            name: found and {"version": found.version, "kinds": list(found.kinds)}
            for name, found in installations.items()
        },
        trials=tuple(trial for device in devices for trial in stored_trials(machine, device)),
        findings=machine.findings,
    )
