"""A model's arguments: the user's samples or made-up ones, to time on, to calibrate on and to judge on."""

from dataclasses import replace
from typing import Any

import numpy as np

from precadvisor.workloads.models.base import Input
from precadvisor.workloads.network import Arguments, Network
from precadvisor.workloads.question import Question
from precadvisor.workloads.sample import Sample

_MOST_CALIBRATING = 32  # Samples. More would lengthen the build, and barely move the ranges.


def make_arguments(network: Network, sample: Sample, items: range | None = None, seed: int = 0) -> Arguments:
    """Build one call's arguments at the network's batch, from the sample or else at random.

    The sample's `items`, or all of them, are repeated or dropped to fill the batch.
    """
    model, random = network.model, np.random.default_rng(seed)
    own = sample if model.has_weights else ()
    if not own:
        return [
            (given.name, _made_up(given, network.batch, model.vocabulary, random)) for given in model.inputs
        ]
    chosen = np.resize(items or range(own[0].shape[0]), network.batch)
    rows = [_items(operand.values(), own[0].shape[0], chosen) for operand in own]
    if model.origin == "module":
        return [(operand.name, values) for operand, values in zip(own, rows, strict=True)]
    # An ONNX file needs every input, by name and in its own type. A sample without names fills them in order.
    named = {o.name or given.name: values for o, given, values in zip(own, model.inputs, rows, strict=False)}
    made_up = make_arguments(network, ())
    return [(name, np.asarray(named.get(name, values), values.dtype)) for name, values in made_up]


def at_own_size(network: Network, sample: Sample, items: range | None = None) -> Arguments:
    """Build one call's arguments at the sample's own batch, unless the model's batch is fixed."""
    sized = replace(network, batch=network.model.fixed_batch or sample[0].shape[0])
    return make_arguments(sized, sample, items)


def calibrating_samples(question: Question) -> int:
    """Return how many samples, from the first on, calibrate INT8. The error is measured on the rest."""
    return min((1 + len(question.more_samples)) // 2, _MOST_CALIBRATING)


def calibration(network: Network, question: Question) -> list[Arguments]:
    """Return the model inputs to calibrate INT8 on: half of the samples, or half of a single one's batch.

    Without a sample or real weights, they are random.
    """
    if not (question.sample and network.model.has_weights):
        return [make_arguments(network, (), seed=1)]
    if count := calibrating_samples(question):
        return [at_own_size(network, each) for each in (question.sample, *question.more_samples)[:count]]
    return [at_own_size(network, question.sample, range(question.sample[0].shape[0] // 2))]


def uncalibrated_items(network: Network, question: Question) -> Arguments | None:
    """Return the half of a single sample that calibration has not seen, or None if there is none."""
    size = question.sample[0].shape[0] if question.sample and not question.more_samples else 0
    return make_arguments(network, question.sample, range(size // 2, size)) if size > 1 else None


def _items(values: Any, sample_batch: int, chosen: Any) -> Any:
    """Copy the `chosen` rows of an array, or all of it if its length is not the sample's batch size."""
    rows = chosen if len(values) == sample_batch else np.arange(len(values))
    return np.array(values[rows], values.dtype.newbyteorder("="), order="C")


def _made_up(given: Input, batch: int, vocabulary: int, random: np.random.Generator) -> Any:
    """Make up values that suit an input's name and type."""
    shape, name = (batch, *given.shape), (given.name or "").lower()
    if "mask" in name or given.dtype == "bool":
        return np.ones(shape, given.dtype)
    if given.dtype.startswith("float"):
        return random.standard_normal(shape).astype(given.dtype)
    if "position" in name:
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(given.dtype, order="C")
    if "type" in name or "segment" in name:
        return np.zeros(shape, given.dtype)
    return random.integers(0, vocabulary or 2, shape).astype(given.dtype)
