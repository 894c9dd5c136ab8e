"""`tune`: the flow in the caller. All that runs the user's code is in a worker."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

from precadvisor.advice.answer import Advice, Handover
from precadvisor.advice.tuned.conclude import Tuned, choose, conclude
from precadvisor.api.advising import find_target
from precadvisor.api.config import load_config
from precadvisor.api.question import checked_samples
from precadvisor.api.remote import is_url
from precadvisor.api.tuning_race import race
from precadvisor.backends import HOST, backend_of, is_local_device
from precadvisor.core.devices import Device
from precadvisor.core.errors import BadInput, DeadlineError, NoAnswer, WorkerError
from precadvisor.core.results import Finding
from precadvisor.core.units import join_words
from precadvisor.libraries import LIBRARIES, onnxruntime, parse_library, torch
from precadvisor.trials.detection import select_device
from precadvisor.trials.machine import Machine
from precadvisor.trials.worker.pool import Progress
from precadvisor.tuning.arrays import leaves
from precadvisor.tuning.functions.handover import TunedFunction
from precadvisor.tuning.job import FunctionGlobals, Job, ModelNeeds, Report, Tried
from precadvisor.tuning.kinds import Packed, copied, module_of, pack
from precadvisor.tuning.module_handover import TunedModule, module_snippet
from precadvisor.tuning.samples import Call, call_of
from precadvisor.workloads.fields import FIELDS, parse_several
from precadvisor.workloads.metric import Metric
from precadvisor.workloads.models.base import Original
from precadvisor.workloads.question import DEFAULT_TOLERANCE, Question

TUNING_TIMEOUT = 300.0
_SEARCHING_SHARE = 0.75  # Of a model's time. The rest is for the race of runtimes.


def tune(
    target: Any,
    samples: list[Any],
    *,
    tolerance: float | None = None,
    metric: str | Callable[[Any, Any], float] | None = None,
    device: str | os.PathLike[str] = "auto",
    libraries: str | Iterable[str] | None = None,
    precisions: str | Iterable[Any] | None = None,
    timeout: float = 300.0,
    refresh: bool = False,
) -> Advice:
    """Finds the steps of your own function or model that need precision, and lowers the rest.

    `samples` has one item for each call: an array, a tuple of arguments or a dict of keywords. The target is
    run many times, on copies, in another process. Raises `BadInput` if it cannot be tuned, as when it raises
    or is random, and `NoAnswer` if it does not finish in time.
    """
    return run_tuning(**locals()).advice


def run_tuning(target: Any, samples: object, progress: Progress | None = None, **given: Any) -> Tuned:
    options = {name: FIELDS[name].parse(value) for name, value in given.items() if value is not None}
    config, calls, packed = load_config(), list(map(call_of, checked_samples(samples))), pack(target)
    libraries, precisions = (
        parse_several(options.get("libraries", ()), parse_library),
        options.get("precisions", ()),
    )
    config.check_allowed([*libraries, *precisions])
    timeout, named = options.get("timeout", TUNING_TIMEOUT), options.get("device", "auto")
    wants_int8 = "int8" in precisions or config.tolerance or options.keys() & {"tolerance", "metric"}
    with closing(Machine(timeout, refresh=options.get("refresh", False), progress=progress)) as machine:
        device, findings = _device(machine, named, packed, calls)
        job = Job(
            packed.kind,
            packed.target,
            copied(calls, [getattr(v, "__module__", "") for call in calls for v in call.values], "a sample"),
            packed.folders,
            options.get("tolerance") or config.tolerance or DEFAULT_TOLERANCE,
            options.get("metric", Metric()),
            device,
            is_local_device(named),
            precisions,
            libraries,
            config.banned + (() if wants_int8 else ("int8",)),
        )
        with machine.workers.limited_to(1 if packed.kind == "function" else _SEARCHING_SHARE):
            report = _report(machine, job)
        own, question = report.tried[0].setting.library, getattr(report.needs, "question", None)
        original = Original(module_of(target))  # The worker had only a copy, which later edits do not reach.
        if question and job.at_hand:
            model = question.workload.model._replace(original=original)
            question = question._replace(workload=replace(question.workload, model=model))
            machine.workers.dismiss(device.kind)  # It holds the model, and has run the user's code.
            report, raced = race(machine, job, question, report)
            handover, snippet = raced._handover, _model_snippet(job, report, question)
        elif own not in (libraries or [own]):
            raise BadInput(
                f"{report.name} runs in {own}, and cannot be moved to {join_words(libraries, 'or')}"
            )
        else:
            handover, snippet = _result(job, report, choose(job, report), original)
        return conclude(job, report, (*findings, *machine.findings), handover, snippet)


def _result(
    job: Job, report: Report, pick: Tried | None, original: Original
) -> tuple[Handover | None, str | None]:
    """Build the callable and snippet for a target that skipped the runtime comparison."""
    if pick and pick.source and isinstance(report.needs, FunctionGlobals):
        function = TunedFunction(pick.source, report.needs)
        return function, function.snippet
    if not (pick and isinstance(report.needs, ModelNeeds)):
        return None, None
    if report.needs.question:
        return None, _model_snippet(job, report, report.needs.question)
    place = backend_of(job.device).place(job.device)
    return TunedModule(report.needs, place, original) if job.at_hand else None, module_snippet(pick.setting)


def _model_snippet(job: Job, report: Report, question: Question) -> str | None:
    """An ONNX graph that we have mixed or widened has none, as it is a file."""
    if (pick := choose(job, report)) is None:
        return None
    if job.kind == "onnx" and not pick.original and (pick.setting.overrides or not report.tried[0].accurate):
        return None
    if pick.setting.overrides:
        return module_snippet(pick.setting)
    runner = LIBRARIES[pick.setting.library].runner(question.workload, job.device)
    return str(runner.snippet(pick.setting, "python"))


def _device(
    machine: Machine, name: str, packed: Packed, calls: list[Call]
) -> tuple[Device, tuple[Finding, ...]]:
    """Left to itself, a function runs where its arrays are, and a model on the first accelerator."""
    if is_url(name):
        raise BadInput("a daemon never runs your code; tune on that machine, or name its device")
    if not is_local_device(name):
        target = find_target(name)
        devices = target.profile.devices
        return next((d for d in devices if backend_of(d).accelerator), devices[0]), target.findings
    if name.lower() == "auto":
        places = [getattr(value, "device", HOST.kind) for value in leaves(calls[0].values)]
        names = [f"cuda:{place.id}" if hasattr(place, "id") else str(place) for place in places]
        placed = next((each for each in (packed.place, *names) if each not in (None, HOST.kind)), None)
        name = placed or (name if packed.kind in ("onnx", "module") else HOST.kind)
    library = (onnxruntime if packed.kind == "onnx" else torch).LIBRARY
    device = select_device(machine, name, [library.name])
    if not (device.kind in library.kinds and library.sees(device)):
        raise BadInput(
            f"tune needs {library.title}, which does not reach the {device.name}; see `precadvisor doctor`"
        )
    return device, ()


def _report(machine: Machine, job: Job) -> Report:
    """The last that the worker got to."""
    workers = machine.workers
    report: Report | None = None
    if not workers.take_turn():
        raise NoAnswer("Another process was measuring all the while.")
    try:
        job = job._replace(seconds=workers.seconds_left)
        for result in workers.start(job.device.kind if job.at_hand else HOST.kind, "tune", job):
            if isinstance(result, BadInput):
                raise result
            if isinstance(result, str):
                workers.report(result)
            else:
                report = result._replace(needs=(report or result).needs)
    except WorkerError as error:
        if report is not None:
            machine.note_failure("finish tuning", error, "Use smaller samples.")
        elif isinstance(error, DeadlineError):
            raise NoAnswer(
                f"The time ran out while {workers.activity}. Allow more. If that does not help, it hangs."
            ) from None
        else:
            raise NoAnswer(f"Tuning failed while {workers.activity}: {error}.") from None
    assert report is not None
    return report
