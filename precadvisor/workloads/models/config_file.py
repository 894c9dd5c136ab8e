"""Reads a model from a Hugging Face config.json."""

import hashlib
import json
from pathlib import Path

from precadvisor.artifacts.files import open_file
from precadvisor.catalog.facts.models import Stage, config_terms
from precadvisor.core.errors import BadInput, UnknownArchitecture, WrongWorkload
from precadvisor.core.units import printable, quote
from precadvisor.workloads.models.base import (
    DEFAULT_IMAGE,
    Input,
    Model,
    ModelUse,
    total_weights,
    with_recipe,
)
from precadvisor.workloads.models.config_structure import MOST_BLOCKS, structure_of
from precadvisor.workloads.models.config_values import Config, whole_number
from precadvisor.workloads.models.convolutional import convolutional_layers
from precadvisor.workloads.models.named import find_known, named_model
from precadvisor.workloads.models.transformer import trained_in, transformer_model, transformers_recipe
from precadvisor.workloads.models.weight_files import read_json, with_exact_size, with_quantisation


def config_model(path: Path, use: ModelUse) -> Model:
    """Read the model that a config.json describes."""
    config = read_json(path)
    with open_file(path):  # This puts the file's name in front of any error.
        if not isinstance(config, dict):
            raise BadInput("a config.json holds one JSON object, with keys such as hidden_size")
        if "_diffusers_version" in config:
            raise UnknownArchitecture(
                "it is a diffusers config, which does not give the model's layers. From Python, give the "
                "module itself with a sample; to size it, give the folder with its safetensors weights"
            )
        name = printable(str(config.get("model_type") or config.get("architecture") or path.stem))[:60]
        model = _model_from_config(name, with_quantisation(config, path), path, use)
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:24]
    return model._replace(origin="config", digest=digest, trained_in=trained_in(config) or model.trained_in)


def _model_from_config(name: str, config: Config, path: Path, use: ModelUse) -> Model:
    """Build a CNN or a transformer from a parsed config, and check that it suits the workload."""
    block = config_terms().convolutional_blocks.get(str(config.get("layer_type") or config.get("model_type")))
    if block and not use.convolutional:
        raise WrongWorkload("it describes a cnn; ask with --workload cnn")
    if block:
        return _staged_cnn(name, block, config, use)
    has_width = any(key in config for key in (*config_terms().keys["width"], *config_terms().keys["text"]))
    if not has_width and find_known(name):  # timm's files, and MobileNet's, give little but a name.
        return named_model(name, use)
    if use.convolutional:
        if has_width:
            raise WrongWorkload("it describes a transformer; ask with --workload transformer")
        raise UnknownArchitecture(
            f"the layers of {quote(name)} cannot be told from it; give the model as an ONNX file"
        )
    known = with_exact_size(structure_of(config), path) if use.generating else None
    return transformer_model(name, "config", config, use, known=known)


def _stage_sizes(config: Config, key: str) -> list[int]:
    """Read a list of whole numbers, one for each stage of a CNN."""
    if not isinstance(config.get(key), list):
        raise BadInput(f"{key} must be a list of whole numbers, one for each stage")
    return [whole_number(value, f"each of {key}") for value in config[key]]


def _staged_cnn(name: str, block: str, config: Config, use: ModelUse) -> Model:
    """Build a ResNet or ConvNeXt: a stem that shrinks the image 4×, then stages that each halve it."""
    widths, depths = _stage_sizes(config, "hidden_sizes"), _stage_sizes(config, "depths")
    if not widths or len(widths) != len(depths) or sum(depths) > MOST_BLOCKS:
        raise BadInput(
            f"hidden_sizes and depths must be equally long, with up to {MOST_BLOCKS} blocks in all"
        )
    shape, channels = use.shape_or(DEFAULT_IMAGE), whole_number(config.get("num_channels", 3), "num_channels")
    if len(shape) != 2:
        raise BadInput("a sample for it is batch × channels × height × width")
    stem = whole_number(config.get("embedding_size", widths[0]), "embedding_size")
    stages = [Stage("conv7", stem, 1, 2), Stage("resample", 0, 1, 2)]
    stages += [Stage(block, w, d, 2 if i else 1) for i, (w, d) in enumerate(zip(widths, depths, strict=True))]
    layers = tuple(convolutional_layers(stages, shape, channels))
    model = Model(
        name, "config", shape, layers, total_weights(layers), inputs=(Input(None, (channels, *shape)),)
    )
    return with_recipe(model, transformers_recipe(config))
