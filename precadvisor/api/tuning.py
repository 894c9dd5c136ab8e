"""The part of `tune` that runs in the caller's process. The user's code runs only in a worker."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from precadvisor.advice.answer import Advice, Handover
from precadvisor.advice.tuned.conclude import TunedAnswer, conclude
from precadvisor.advice.tuned.ranking import Ranking
from precadvisor.advice.tuned.wording import notebook_text
from precadvisor.api.advising import find_target
from precadvisor.api.config import load_config
from precadvisor.api.question import checked_samples
from precadvisor.api.remote import is_url
from precadvisor.api.tuning_race import race
from precadvisor.arrays.adapter import imported_adapters
from precadvisor.arrays.values import adapter_for, is_array
from precadvisor.backends import HOST, backend_of, is_local_device
from precadvisor.core.devices import Device
from precadvisor.core.errors import BadInput, DeadlineError, NoAnswer, WorkerError
from precadvisor.core.results import Candidate, Finding, setting_of
from precadvisor.core.units import join_words
from precadvisor.libraries import LIBRARIES, onnxruntime, parse_library, torch
from precadvisor.libraries.torch.tensors import device_name
from precadvisor.trials.detection import select_device
from precadvisor.trials.installations import find_libraries
from precadvisor.trials.machine import Machine
from precadvisor.trials.metrics import call_error
from precadvisor.trials.worker.pool import Progress
from precadvisor.tuning.functions.handover import TunedFunction, program_as_tuned
from precadvisor.tuning.functions.program import needs_arguments
from precadvisor.tuning.functions.state import walk
from precadvisor.tuning.module_handover import TunedModule, module_snippet
from precadvisor.tuning.packing import PackedTarget, method_of, module_of, pack_target, pickle_for_worker
from precadvisor.tuning.report import FunctionGlobals, ModelSource, TuningReport
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.samples import SampleCall, parse_call
from precadvisor.tuning.step_handover import TunedStep, step_code
from precadvisor.workloads.fields import FIELDS, parse_several
from precadvisor.workloads.metric import Metric
from precadvisor.workloads.models.base import Objective, Original
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import DEFAULT_TOLERANCE, Question

TUNING_TIMEOUT = 300.0
_SEARCHING_SHARE = 0.75  # Of a model's time. The rest is for the race of runtimes.


def tune(
    target: Any,
    samples: list[Any] | None = None,
    *,
    loss: Callable[[Any, Any], Any] | None = None,
    optimizer: Any = None,
    training: bool = False,
    tolerance: float | None = None,
    metric: str | Callable[[Any, Any], float] | None = None,
    device: str | os.PathLike[str] = "auto",
    libraries: str | Iterable[str] | None = None,
    precisions: str | Iterable[Any] | None = None,
    timeout: float = 300.0,
    refresh: bool = False,
) -> Advice:
    """Find which operations of your function or model need high precision, and run the rest in a lower one.

    `samples` has one item for each call: an array, a tuple of arguments or a dict of keywords. The target is
    run many times, on copies, in another process. Raises `BadInput` if it cannot be tuned, as when it raises
    or is random, and `NoAnswer` if it does not finish in time.

    With `loss(output, target)`, it tunes a torch module's training step, and each sample ends with its
    target. `training=True` does so for a module that returns its own loss.
    """
    tuned = run_tuning(**locals())
    return replace(tuned.advice, _layout=partial(_fixed_text, notebook_text(tuned)))


def _fixed_text(text: str, advice: Advice) -> str:
    """Return `text` and ignore `advice`. It lets an `Advice` show ready-made text in a notebook."""
    return text


def run_tuning(target: Any, samples: object, progress: Progress | None = None, **given: Any) -> TunedAnswer:
    """Run `tune` with the keywords `given`, and return its advice with the details for display."""
    loss, optimizer = given.pop("loss", None), given.pop("optimizer", None)
    options = {name: FIELDS[name].parse(value) for name, value in given.items() if value is not None}
    config, calls = load_config(), list(map(parse_call, checked_samples(_or_one_call(target, samples))))
    packed = pack_target(target, calls[0])
    trains = options.get("training") or loss is not None or optimizer is not None
    objective = _objective_of(target, calls[0], loss, optimizer) if trains else None
    libraries = parse_several(options.get("libraries", ()), parse_library)
    precisions = options.get("precisions", ())
    config.check_allowed([*libraries, *precisions])
    timeout, named = options.get("timeout", TUNING_TIMEOUT), options.get("device", "auto")
    wants_int8 = "int8" in precisions or config.tolerance or options.keys() & {"tolerance", "metric"}
    with closing(Machine(timeout, refresh=options.get("refresh", False), progress=progress)) as machine:
        device, findings = _select_device(machine, named, packed, calls)
        homes = [getattr(value, "__module__", "") for call in calls for value in call.values]
        request = TuningRequest(
            kind=packed.kind,
            target=packed.target,
            samples=pickle_for_worker(calls, homes, "a sample"),
            folders=packed.folders,
            tolerance=options.get("tolerance") or config.tolerance or DEFAULT_TOLERANCE,
            metric=options.get("metric", Metric()),
            device=device,
            is_local=is_local_device(named),
            precisions=precisions,
            libraries=libraries,
            banned=config.banned + (() if wants_int8 else ("int8",)),
            defaults=tuple({"tolerance", "metric"} - {*options, config.tolerance and "tolerance"}),
            settings={} if packed.kind in ("module", "onnx") else _array_settings(),
            objective=objective,
        )
        request = request.for_training() if trains else request
        with machine.workers.limited_to(1 if packed.kind == "function" or trains else _SEARCHING_SHARE):
            report = _run_worker(machine, request)
        request = request._replace(tolerance=report.tolerance, metric=report.metric)
        original = Original(module_of(target))  # The worker had only a copy, which later edits do not reach.
        ranking = Ranking(request, report, _race_if_possible(machine, request, report, original))
        handover, snippet = _handover_and_snippet(ranking, original, packed, calls)
        return conclude(ranking, (*findings, *machine.findings), handover, snippet)


def _objective_of(target: object, call: SampleCall, loss: object, optimizer: object) -> Objective:
    """Validate the loss and optimiser for training the torch module `target`, and return an `Objective`.

    `call` is the first sample batch. Raise `BadInput` if `target` is not a module.
    """
    if (module := module_of(target)) is None or method_of(target) != "forward":
        raise BadInput("a training step needs the torch.nn.Module itself as the target")
    from precadvisor.workloads.models.objective import read_objective

    return read_objective(
        module, loss, optimizer, None if loss is None else next(reversed(call.kwargs), None)
    )


def _or_one_call(target: object, samples: object) -> object:
    """Return `samples`, or `[()]` (one call with no arguments) if it is empty and `target` may need none."""
    if not (samples is None or (isinstance(samples, list) and not samples)):
        return samples
    if isinstance(target, str):
        return [()] if ":" in target and not target.lower().endswith(".onnx") else samples
    return [()] if callable(target) and not (module_of(target) or needs_arguments(target)) else samples


def _array_settings() -> dict[str, dict[str, Any]]:
    """Return the settings of this process's array libraries that a worker must share, by library."""
    return {adapter.module: settings for adapter in imported_adapters() if (settings := adapter.settings())}


def _race_if_possible(
    machine: Machine, request: TuningRequest, report: TuningReport, original: Original
) -> Advice | None:
    """Time a tuned model's proposed settings in each runtime, as `recommend` does, and return the advice.

    Return None for a plain function, a model that cannot be timed that way, or a device that is not here.
    """
    question = report.context.question if isinstance(report.context, ModelSource) else None
    if not (question and request.is_local):
        own = report.proposals[0].setting.library
        if own not in (request.libraries or [own]):
            wanted = join_words(request.libraries, "or")
            raise BadInput(f"{report.name} runs in {own}, and cannot be moved to {wanted}")
        return None
    network = question.workload
    assert isinstance(network, Network)
    question = question._replace(workload=replace(network, model=network.model._replace(original=original)))
    machine.workers.dismiss(request.device.kind)  # It holds the model, and has run the user's code.
    return race(machine, request, question, report)


def _handover_and_snippet(
    ranking: Ranking, original: Original, packed: PackedTarget, calls: list[SampleCall]
) -> tuple[Handover | None, str | None]:
    """Return the object behind `Advice.function` and `Advice.save` for `tune`'s pick, and the pick's code."""
    best, context, request = ranking.best, ranking.report.context, ranking.request
    if best is None or context is None:
        return None, None
    if isinstance(context, FunctionGlobals):
        proposal = ranking.proposal_of(best)
        if not (proposal and proposal.source):
            return None, None
        proposals = ranking.report.proposals
        widest = next((each.source for each in proposals if each.is_widest), None)
        function = TunedFunction(
            source=proposal.source,
            globals=context,
            program=program_as_tuned(packed.program, context, calls),
            error=partial(call_error, request.metric),
            is_original=best is ranking.original,
            wide_source=None if proposals[0].accurate else widest,
        )
        return function, function.snippet
    if context.question:
        handover = ranking.race._handover if ranking.race else None
        return handover, _model_snippet(ranking, best, context.question)
    place = backend_of(request.device).place(request.device)
    if request.objective:
        step = TunedStep(original.get(), request.objective, place) if request.is_local else None
        return step, str(step_code(setting_of(best), device_name(request.device)))
    module = TunedModule(context, place, original) if request.is_local else None
    return module, module_snippet(setting_of(best))


def _model_snippet(ranking: Ranking, best: Candidate, question: Question) -> str | None:
    """Return example code that runs a tuned model in the `best` setting.

    Return None if that is an ONNX graph rewritten in mixed or higher precision, which is delivered as a file.
    """
    is_new_graph = best is not ranking.original and (best.overrides or ranking.original.status != "ok")
    if ranking.report.kind == "onnx" and is_new_graph:
        return None
    if best.overrides:
        return module_snippet(setting_of(best))
    runner = LIBRARIES[best.library].runner(question.workload, ranking.request.device)
    return str(runner.snippet(setting_of(best), "python"))


def _select_device(
    machine: Machine, name: str, packed: PackedTarget, calls: list[SampleCall]
) -> tuple[Device, tuple[Finding, ...]]:
    """Return the device to tune for, with any findings about its name.

    By default a function runs where its arrays are, and a model on the first accelerator.
    """
    if is_url(name):
        raise BadInput("a daemon never runs your code; tune on that machine, or name its device")
    if not is_local_device(name):
        target = find_target(name)
        devices = target.profile.devices
        return next((d for d in devices if backend_of(d).accelerator), devices[0]), target.findings
    if name.lower() == "auto":
        held = [*packed.program.owner, *packed.program.values.values()] if packed.program else []
        state = walk({f"x{place}": value for place, value in enumerate([*calls[0].values, *held])})
        places = [adapter_for(value).place(value) for value in state.values() if is_array(value)]
        placed = next((each for each in (packed.place, *places) if each not in (None, HOST.kind)), None)
        name = placed or (name if packed.kind in ("onnx", "module") else HOST.kind)
    library = (onnxruntime if packed.kind == "onnx" else torch).LIBRARY
    device = select_device(machine, name, [library.name])
    if packed.kind != "function" and not (device.kind in library.kinds and library.sees(device)):
        raise BadInput(
            f"tune needs {library.title}, which does not reach the {device.name}; see `precadvisor doctor`"
        )
    if packed.kind == "onnx" and backend_of(device).accelerator:
        installed = find_libraries(machine, [library.name], device.kind).get(library.name)
        if installed and device.kind not in installed.kinds:
            raise BadInput(f"this {library.title} cannot use {device.id}; ask for cpu, or name the device")
    return device, ()


def _run_worker(machine: Machine, request: TuningRequest) -> TuningReport:
    """Run the tuning worker and return its latest report."""
    workers = machine.workers
    report: TuningReport | None = None
    if not workers.take_turn():
        raise NoAnswer("Another process was measuring on this machine for the whole timeout.")
    try:
        request = request._replace(seconds=workers.seconds_left)
        for result in workers.start(request.device.kind if request.is_local else HOST.kind, "tune", request):
            if isinstance(result, BadInput):
                raise result
            if isinstance(result, str):
                workers.report(result)
            else:
                report = result._replace(context=(report or result).context)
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
