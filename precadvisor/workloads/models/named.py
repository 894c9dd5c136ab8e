"""Well-known models, by name."""

import difflib
import re
from functools import cache

from precadvisor.catalog.facts.models import (
    KnownCnn,
    KnownTransformer,
    config_terms,
    known_models,
    outline_named,
)
from precadvisor.catalog.facts.ollama import OllamaTag, find_tag
from precadvisor.core.errors import BadInput, WrongWorkload
from precadvisor.core.units import join_words, quote, squash
from precadvisor.workloads.models.base import (
    Input,
    Model,
    ModelUse,
    Recipe,
    total_operations,
    total_weights,
    with_recipe,
)
from precadvisor.workloads.models.convolutional import classifier_layers, convolutional_layers
from precadvisor.workloads.models.transformer import generating_model, transformer_model, transformers_recipe

Known = KnownCnn | KnownTransformer
_LEAST_SIMILARITY = 0.7


@cache
def _by_spelling() -> dict[str, Known]:
    """Map each normalised name and alias to its model."""
    return {squash(name): row for row in known_models() for name in (row.name, *row.aliases)}


def find_known(text: str) -> Known | None:
    """Find a well-known model by name, or return None.

    A hub's owner, timm's weights tag and endings that change no size, such as -instruct, are ignored.
    """
    name = re.sub(r"^.*/(?=\D)|\.\w*(in1k|in2[12]k)\w*$", "", text.strip().lower()[:200])
    ending = re.compile(rf"[-_ .]({'|'.join(config_terms().same_size_endings)})$")
    while squash(name) not in _by_spelling() and ending.search(name):
        name = ending.sub("", name)
    return _by_spelling().get(squash(name))


def named_model(text: str, use: ModelUse) -> Model:
    """Build a well-known model, or raise `BadInput` with the nearest names."""
    known = find_known(text)
    if (known is None or ":" in text) and (tag := find_tag(text)):
        return _ollama_model(text.strip(), tag, use)
    if known is None:
        nearest = _nearest_names(text)
        raise BadInput(
            f"unknown model {quote(text)}; "
            + (f"the nearest names are {join_words(nearest)}; " if nearest else "")
            + "an ONNX or GGUF file, or a Hugging Face folder or Hub id, also works"
        )
    if isinstance(known, KnownCnn) != use.convolutional:
        right = "transformer" if use.convolutional else "cnn"
        raise WrongWorkload(f"{known.name} is a {right}; ask with --workload {right}")
    if isinstance(known, KnownCnn):
        return _build_cnn(known, use)
    try:
        model = transformer_model(known.name, "name", known.config, use, buildable=known.buildable)
    except BadInput as error:
        raise type(error)(f"{known.name}: {error}") from None
    return model._replace(runs_in_fp16=known.runs_in_fp16)


def _ollama_model(name: str, tag: OllamaTag, use: ModelUse) -> Model:
    """Build the model that one of Ollama's tags holds, in its quantisation."""
    if not use.generating:
        raise WrongWorkload(f"{name} is a tag of Ollama's; ask with --workload llm-decode or llm-prefill")
    plain = named_model(tag.model, use)
    assert plain.structure
    structure = plain.structure
    if not structure.scheme:  # Otherwise the model comes in its scheme, which Ollama keeps.
        structure = structure.changed(lambda matrix: matrix._replace(bits=matrix.bits_in(tag.scheme)))
    model = generating_model(name, "name", structure._replace(scheme=tag.scheme), use)
    return with_recipe(model._replace(in_ollama=True), [])


def _nearest_names(text: str) -> list[str]:
    """Return up to four names of models that are close to `text`, the closest first."""
    asked = squash(text.rpartition("/")[2])[:100]

    def similarity(row: Known) -> float:
        """Score how closely a model's best-matching name resembles the requested one, from 0 to 1."""
        return max(difflib.SequenceMatcher(None, asked, squash(n)).ratio() for n in (row.name, *row.aliases))

    close = [row for row in known_models() if similarity(row) >= _LEAST_SIMILARITY]
    return [row.name for row in sorted(close, key=similarity, reverse=True)[:4]]


def _build_cnn(known: KnownCnn, use: ModelUse) -> Model:
    """Describe a well-known CNN's layers, scaling approximate ones to its published FLOPs and parameters."""
    outline, usual = outline_named(known.outline), (known.size, known.size)
    shape = use.shape_or(usual)
    if len(shape) != 2:
        raise BadInput(f"a sample for {known.name} is batch × channels × height × width")
    repeats = iter(known.repeats)
    stages = [
        stage._replace(channels=round(stage.channels * known.width), repeats=stage.repeats or next(repeats))
        for stage in outline.stages
    ]
    head = list(classifier_layers(outline.classifier))
    layers = [*convolutional_layers(stages, shape), *head]
    if outline.approximate:
        at_usual_size = [*convolutional_layers(stages, usual), *head]
        work = 2e9 * known.gmacs / total_operations(at_usual_size)
        size = 1e6 * known.million_parameters / total_weights(at_usual_size)
        layers = [x._replace(operations=x.operations * work, weights=x.weights * size) for x in layers]
    model = Model(
        known.name, "name", shape, tuple(layers), total_weights(layers), part_timed=known.part_timed
    )
    recipes = [Recipe(package, name) for package, name in known.builders.items()]
    return with_recipe(
        model._replace(inputs=(Input(None, (3, *shape)),)), [*recipes, *transformers_recipe(known.config)]
    )
