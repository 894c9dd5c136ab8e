"""Builds a transformer's `Structure` from a config.json, and notes any part that we do not understand."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from precadvisor.catalog.facts.models import config_terms
from precadvisor.core.errors import BadInput
from precadvisor.core.units import join_words, quote
from precadvisor.workloads.models.config_blocks import LayerConfig, is_gated
from precadvisor.workloads.models.config_quantisation import CheckpointQuantisation
from precadvisor.workloads.models.config_values import Config, size, text_part, value_of
from precadvisor.workloads.models.structure import Matrix, Structure, count_blocks

MOST_BLOCKS = 2000


def structure_of(whole: Config) -> Structure:
    """Build the structure of the language model in a config."""
    config = text_part(whole)
    width, depth = size(config, "width"), _depth(config)
    config = {**config, "num_hidden_layers": depth}
    layers = [LayerConfig(_config_for_layer(config, index), index) for index in range(depth)]
    stored = CheckpointQuantisation(config)
    blocks = [
        block._replace(matrices=tuple(stored.matrix(matrix, index) for matrix in block.matrices))
        for index, block in enumerate(layer.block() for layer in layers)
    ]
    experts = size(config, "experts", 1)
    structure = Structure(
        width=width,
        blocks=count_blocks(blocks),
        outer=tuple(
            stored.matrix(matrix, None) for matrix in (*_embedding_tables(config, depth), *_towers(whole))
        ),
        gated=is_gated(config),
        active_share=min(size(config, "active_experts", 1) / experts, 1),
        longest=size(config, "longest", 0) or None,
        draft_bytes=size(config, "draft_depth", 0) * stored.draft_bytes(layers[-1].block(), depth),
    )
    unknown = _unknown_keys(config)
    if not unknown and any(not layer.kind for layer in layers):
        unknown.append("the kinds of its layers")
    activation = value_of(config, "activation")
    if activation and not re.search(config_terms().activations, str(activation).lower()):
        unknown.append(f"the activation {quote(activation)}")  # It tells whether there is a gate.
    uncertainty = f"we do not understand {join_words(unknown[:3])}" if unknown else stored.uncertainty
    return structure._replace(scheme=stored.scheme(structure), uncertainty=uncertainty)


def _config_for_layer(config: Config, index: int) -> Config:
    """Return the config with one layer's own overrides applied."""
    overrides = value_of(config, "layer_overrides")
    spellings = (f"{index:0{digits}}" for digits in (1, 2, 3))
    own = next(filter(None, map(overrides.get, spellings)), None) if isinstance(overrides, Mapping) else None
    return {**config, **own} if isinstance(own, Mapping) else config


def _depth(config: Config) -> int:
    """Return the number of layers, and check it against the limit."""
    kinds = value_of(config, "layer_kinds")
    depth = size(config, "depth", len(kinds) if isinstance(kinds, list | str) else None)
    if depth > MOST_BLOCKS:
        raise BadInput(f"it is over the limit of {MOST_BLOCKS:,} layers")
    return depth


def _embedding_tables(config: Config, depth: int) -> Iterator[Matrix]:
    """Yield the output head, and any embedding tables that are not tied to it."""
    width, vocabulary = size(config, "width"), size(config, "vocabulary", 0)
    yield Matrix("head", width, vocabulary)
    if config.get("tie_word_embeddings") is False:
        yield Matrix("embedding", width, vocabulary)
    if own := size(config, "layer_embedding", 0):
        yield Matrix("embedding", own * depth, size(config, "layer_vocabulary", vocabulary) + 3 * width)


def _towers(whole: Config) -> Iterator[Matrix]:
    """Yield the image and audio encoders, which take memory but do no work on text."""
    for tower in (whole.get(key) for key in config_terms().keys["towers"]):
        with suppress(BadInput):  # One that gives no sizes is small beside the rest.
            if isinstance(tower, Mapping):
                width = size(tower, "tower_width")
                inner = size(tower, "inner", 4 * width) * (3 if is_gated(tower) else 2)
                yield Matrix("tower", width, 4 * width + inner, size(tower, "tower_depth"))


def _unknown_keys(config: Config) -> list[str]:
    """List the keys that look as if they change the model's size, but that we do not read."""
    terms = config_terms()
    known = {key for keys in terms.keys.values() for key in keys}
    return [
        quote(key)
        for key, value in config.items()
        if value and key not in known
        if re.search(terms.structural_keys, key[:100]) and not re.search(terms.harmless_keys, key[:100])
    ]
