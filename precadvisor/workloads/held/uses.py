"""Chooses how a loaded model is raced: as its holder calls it, or as a plain module."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from precadvisor.core.errors import BadInput
from precadvisor.workloads.fields import FIELDS
from precadvisor.workloads.held import Wanted
from precadvisor.workloads.held.capture import capture, needs_capture
from precadvisor.workloads.held.holders import Holder, holder_of
from precadvisor.workloads.held.loading import NotLoaded
from precadvisor.workloads.held.raw_inputs import TEXTS, built_in, is_raw, read_raw
from precadvisor.workloads.models import read_model
from precadvisor.workloads.models.base import ModelUse
from precadvisor.workloads.models.torch_module import with_module

ToRace = tuple[object, Sequence[object]]  # What `read_model` takes, and its samples.


def use_object(owner: object, samples: Sequence[object], wanted: Wanted) -> ToRace:
    """Return the model and samples to time for a transformers or sentence-transformers object."""
    holder = holder_of(owner)
    if holder is None or not needs_capture(holder, samples):
        return owner, samples
    has_tensors = samples[0] is None or not is_raw(samples[0], TEXTS)
    if holder.owner is holder.network and has_tensors and not _is_whole_call(wanted):
        return owner, samples
    return _captured(holder, samples, wanted)


def use_loaded(owner: Any, folder: Path, samples: Sequence[object], wanted: Wanted) -> ToRace | None:
    """Return the model and samples to time for a loaded folder, or None to estimate from its config."""
    holder = holder_of(owner)
    assert holder
    network = holder.network
    if wanted.workload and wanted.workload.generating:
        return None if network.config.is_encoder_decoder else _one_phase(holder, folder, samples, wanted)
    if _is_whole_call(wanted) and (samples[0] is not None or _has_processor(holder)):
        return _captured(holder, samples, wanted)
    if network.config.is_encoder_decoder and samples[0] is None:
        return None  # Its decoder's input cannot be made up.
    network.config.use_cache = False  # An export cannot return a cache.
    return network, samples


def _is_whole_call(wanted: Wanted) -> bool:
    """Return whether the question is about ordinary inference: not training, one LLM phase or a set shape."""
    is_one_phase = wanted.workload and wanted.workload.generating
    return not (is_one_phase or wanted.parameters.get("training") or wanted.parameters.get("shape"))


def _has_processor(holder: Holder) -> bool:
    """Return whether the model has a tokenizer or processor that loads, and so can take raw inputs."""
    with suppress(NotLoaded):
        return bool(holder.processors)
    return False


def _captured(holder: Holder, samples: Sequence[object], wanted: Wanted) -> ToRace:
    """Return the model and the tensors that a pipeline or processor would pass to it for these samples."""
    if wanted.parameters.get("training"):
        raise BadInput("a training step takes the torch module itself, and tensors")
    if wanted.parameters.get("shape"):
        raise BadInput("the inputs decide the shape; leave shape out")
    batch = wanted.parameters.get("batch")
    return capture(holder, samples, batch and FIELDS["batch"].parse(batch), wanted)


def _one_phase(holder: Holder, folder: Path, samples: Sequence[object], wanted: Wanted) -> ToRace:
    """Return a language model set up for only decoding or only prefill, with tokens that fill the context."""
    from precadvisor.workloads.question import parse_shape

    assert wanted.workload
    given, decoding = wanted.parameters.get("shape"), wanted.workload.decoding
    shape = parse_shape(given, wanted.workload) if given else None
    if samples[0] is not None and not is_raw(samples[0], TEXTS):
        return holder.network, samples
    model = read_model(folder, ModelUse(shape, (), False, decoding, not decoding))
    model = with_module(model._replace(origin="module"), holder.network)
    if not _has_processor(holder):
        return model, [None]
    import numpy as np

    texts = built_in(TEXTS, 0) if samples[0] is None else read_raw(samples[0], TEXTS, 0)
    tokenizer = getattr(holder.processors[0], "tokenizer", holder.processors[0])
    tokens = tokenizer(" ".join(map(str, texts))[: 100 * model.shape[0]], verbose=False)["input_ids"]
    return model, [{"input_ids": np.resize(np.array(tokens, np.int64), (1, *model.shape))}]
