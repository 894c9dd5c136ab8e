"""A config.json as a structure, with a word on whatever in it we do not know."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from precadvisor.catalog.facts.models import config_terms
from precadvisor.core.errors import BadInput
from precadvisor.core.units import join_words, quote
from precadvisor.workloads.models.config_blocks import Layer, is_gated
from precadvisor.workloads.models.config_quantisation import Quantised
from precadvisor.workloads.models.config_values import Config, size, text_part, value_of
from precadvisor.workloads.models.structure import Matrix, Structure, grouped

MOST_BLOCKS = 2000


def structure_of(whole: Config) -> Structure:
    config = text_part(whole)
    width, depth = size(config, "width"), _depth(config)
    config = {**config, "num_hidden_layers": depth}
    layers = [Layer(_of_layer(config, index), index) for index in range(depth)]
    stored = Quantised(config)
    blocks = [
        block._replace(matrices=tuple(stored.matrix(matrix, index) for matrix in block.matrices))
        for index, block in enumerate(layer.block() for layer in layers)
    ]
    experts = size(config, "experts", 1)
    structure = Structure(
        width=width,
        blocks=grouped(blocks),
        outer=tuple(stored.matrix(matrix, None) for matrix in (*_tables(config, depth), *_towers(whole))),
        gated=is_gated(config),
        active_share=min(size(config, "active_experts", 1) / experts, 1),
        longest=size(config, "longest", 0) or None,
        draft_bytes=size(config, "draft_depth", 0) * stored.draft_bytes(layers[-1].block(), depth),
    )
    unknown = _unknown_keys(config) or ["the kinds of its layers"] * any(not layer.kind for layer in layers)
    activation = value_of(config, "activation")
    if activation and not re.search(config_terms().activations, str(activation).lower()):
        unknown.append(f"the activation {quote(activation)}")  # It tells whether there is a gate.
    doubt = f"we do not know what to make of {join_words(unknown[:3])}" if unknown else stored.doubt
    return structure._replace(scheme=stored.scheme(structure), doubt=doubt)


def _of_layer(config: Config, index: int) -> Config:
    overrides = value_of(config, "layer_overrides")
    spellings = (f"{index:0{digits}}" for digits in (1, 2, 3))
    own = next(filter(None, map(overrides.get, spellings)), None) if isinstance(overrides, Mapping) else None
    return {**config, **own} if isinstance(own, Mapping) else config


def _depth(config: Config) -> int:
    kinds = value_of(config, "layer_kinds")
    depth = size(config, "depth", len(kinds) if isinstance(kinds, list | str) else None)
    if depth > MOST_BLOCKS:
        raise BadInput(f"it is over the limit of {MOST_BLOCKS:,} layers")
    return depth


def _tables(config: Config, depth: int) -> Iterator[Matrix]:
    width, vocabulary = size(config, "width"), size(config, "vocabulary", 0)
    yield Matrix("head", width, vocabulary)
    if config.get("tie_word_embeddings") is False:
        yield Matrix("embedding", width, vocabulary)
    if own := size(config, "layer_embedding", 0):
        yield Matrix("embedding", own * depth, size(config, "layer_vocabulary", vocabulary) + 3 * width)


def _towers(whole: Config) -> Iterator[Matrix]:
    """The encoders of images and sound, which take memory and no part in the text."""
    for tower in (whole.get(key) for key in config_terms().keys["towers"]):
        with suppress(BadInput):  # One that gives no sizes is small beside the rest.
            if isinstance(tower, Mapping):
                width = size(tower, "tower_width")
                inner = size(tower, "inner", 4 * width) * (2 + is_gated(tower))
                yield Matrix("tower", width, 4 * width + inner, size(tower, "tower_depth"))


def _unknown_keys(config: Config) -> list[str]:
    terms = config_terms()
    known = {key for keys in terms.keys.values() for key in keys}
    return [
        quote(key)
        for key, value in config.items()
        if value and key not in known
        if re.search(terms.structural_keys, key[:100]) and not re.search(terms.harmless_keys, key[:100])
    ]
