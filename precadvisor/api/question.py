"""Turns what a user typed or passed into a checked question."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from precadvisor.api.config import load_config
from precadvisor.api.training import inputs_of, read_batch, with_objective
from precadvisor.backends import is_local_device
from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import widest
from precadvisor.libraries import framework_calling, libraries_for, parse_library
from precadvisor.workloads import WORKLOADS
from precadvisor.workloads.base import Workload
from precadvisor.workloads.fields import FIELDS, OPTIONS, parse_several
from precadvisor.workloads.metric import TEXT_METRICS, Metric
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import Question, operand_count, parse_workload, workload_named
from precadvisor.workloads.sample import Sample, read_sample
from precadvisor.workloads.text import TEXT, read_text_sample

if TYPE_CHECKING:
    from precadvisor.workloads.held.resolving import Resolved

MOST_SAMPLES = 1000


def parse_question(workload: object = None, *, loads_weights: bool = True, **given: object) -> Question:
    """Validate a workload's name and the keywords of `recommend`, and return the question.

    Without `loads_weights`, a model's folder is read by its config and its headers alone.
    """
    samples, options = _take_samples(given), {}
    loss, optimizer = given.pop("loss", None), given.pop("optimizer", None)
    trains = FIELDS["training"].parse(given.get("training") or False)
    if not trains and (loss is not None or optimizer is not None):
        raise BadInput("loss and optimizer are for a training step; add training=True")
    kind, resolved = _resolve_model(workload, given, samples, loads_weights=loads_weights)
    if resolved:
        given["model"], samples = resolved.model, resolved.samples
    given["sample"], *others = samples
    for field in OPTIONS:
        value = given.pop(field.name, field.default) if field.local else None
        if value is not None or field.default:  # None stands only for a default that is empty.
            options[field.name] = field.parse(value)
    if "sample" in options and trains:
        options["sample"] = read_batch(options["sample"])
    elif "sample" in options:
        text = issubclass(kind, Network) and kind.generating and read_text_sample(options["sample"])
        options["sample"] = text or read_sample(
            options["sample"], operand_count(kind), free_form=kind.free_form_sample
        )
    sample = options.get("sample", ())
    work, config = parse_workload(kind.name, given, inputs_of(sample, loss)), load_config()
    if resolved and isinstance(work, Network):
        work = replace(work, model=resolved.annotate(work.model))
    if isinstance(work, Network) and work.training:
        work = with_objective(work, sample, loss, optimizer)
    options["libraries"] = parse_several(
        options.get("libraries", ()), lambda name: _parse_library_for(name, work)
    )
    options["given_tolerance"] = options.pop("tolerance", config.tolerance)
    options["more_samples"] = tuple(
        read_batch(other) if trains else read_sample(other, free_form=True) for other in others
    )
    options["dtype"] = _dtype(work, options.get("dtype"), sample)
    question = Question(work, banned=config.banned, **options)
    _check_metric_and_samples(question)
    config.check_allowed([*question.libraries, *question.precisions])
    return question


def _resolve_model(
    workload: object, given: dict[str, object], samples: Sequence[object], *, loads_weights: bool
) -> tuple[type[Workload], "Resolved | None"]:
    """Return the workload's class, inferred from the model if none is named, and the loaded model or None.

    Without `loads_weights`, a model's folder is read by its config and its headers alone.
    """
    download = FIELDS["download"].parse(given.pop("download", None) or False)
    kind = None if workload is None else workload_named(workload)
    if kind is not None and (given.get("model") is None or not issubclass(kind, Network)):
        return kind, None
    if given.get("model") is None:
        raise BadInput(f"--workload is required; choose from {', '.join(WORKLOADS)}, or give a --model")
    assert kind is None or issubclass(kind, Network)
    from precadvisor.workloads.held import Wanted
    from precadvisor.workloads.held.resolving import resolve
    from precadvisor.workloads.models.base import Model

    device, effort, timeout = (
        FIELDS[name].parse(given.get(name, FIELDS[name].default)) for name in ("device", "effort", "timeout")
    )
    with_weights = loads_weights and effort != "estimate" and is_local_device(device)
    resolved = resolve(given["model"], samples, Wanted(kind, given, timeout, download, with_weights))
    is_whole_call = isinstance(resolved.model, Model) and resolved.model.held
    if kind is None or (is_whole_call and kind.generating):
        from precadvisor.workloads.models.inferring import workload_for

        kind = workload_for(resolved.model, training=given.get("training") is True)
    return kind, resolved


def _dtype(workload: Workload, named: str | None, sample: Sample) -> str | None:
    """Return the type of the caller's arrays: the one that is named, or else the sample's."""
    if workload.is_model:
        if named:
            raise BadInput("dtype is for single operations; a model keeps the types of its own inputs")
        return None
    types = [operand.precision for operand in sample if operand.precision]
    return named or (widest(types) if types else None)


def _take_samples(given: dict[str, object]) -> Sequence[object]:
    """Remove "samples" from the keywords `given` and return it, or else a list of just their "sample".

    Each item is the arguments of one call. Raise `BadInput` if both were given.
    """
    samples = given.pop("samples", None)
    if samples is None:
        return [given.get("sample")]
    if given.get("sample") is not None:
        raise BadInput("give sample or samples, not both")
    return checked_samples(samples)


def checked_samples(samples: object) -> Sequence[object]:
    """Return `samples` if it is a list of an allowed length, or raise `BadInput`."""
    if not (isinstance(samples, list) and 0 < len(samples) <= MOST_SAMPLES):
        raise BadInput(
            f"samples must be a list of 1 to {MOST_SAMPLES} calls: each an array, a tuple or a dict"
        )
    return samples


def _check_metric_and_samples(question: Question) -> None:
    """Raise `BadInput` if the metric or the samples do not suit the workload."""
    work = question.workload
    if isinstance(work, Network) and work.model.generates and question.metric:
        raise BadInput(f"{work.model.name} is judged by the tokens that it generates; leave metric out")
    in_gguf = isinstance(work, Network) and work.model.origin == "gguf"
    if question.sample and (question.sample[0].name == TEXT) != in_gguf:
        raise BadInput("a text is the input of a GGUF file, and of nothing else; other models take token ids")
    if in_gguf and (question.judged_by not in TEXT_METRICS or question.more_samples):
        raise BadInput("a GGUF file is judged on one text, by the metric kl or top1")
    is_language_model = isinstance(work, Network) and bool(work.structure)
    is_text_metric = is_language_model and question.metric in TEXT_METRICS
    usual_metric = is_text_metric or question.metric in (None, Metric())
    if usual_metric and not question.more_samples:
        return
    if not (isinstance(work, Network) and work.model.has_weights and question.sample):
        what = "several samples need" if usual_metric else "a metric other than l2 needs"
        raise BadInput(f"{what} a model with its weights (a module or an ONNX file), and its input")
    form = [(operand.name, len(operand.shape)) for operand in question.sample]
    for number, other in enumerate(question.more_samples, 2):
        if sorted(form, key=str) != sorted(
            ((operand.name, len(operand.shape)) for operand in other), key=str
        ):
            raise BadInput(f"sample {number} must have the arguments of the first, with as many axes")


def _parse_library_for(value: object, workload: Workload) -> str:
    """Return the name of a library that offers the workload, or raise `BadInput`."""
    offering = [library.name for library in libraries_for(workload)]
    name = parse_library(value, choices=offering)
    if workload.is_model:
        name = framework_calling(name, workload) or name
    if name not in offering:
        raise BadInput(f"{name} does not offer {workload.describe()}; choose from {', '.join(offering)}")
    return name
