"""Sizes a folder of safetensors files whose architecture is unknown, from its headers alone."""

import math
from pathlib import Path

from precadvisor.core.digest import digest
from precadvisor.core.units import printable
from precadvisor.workloads.models.base import DEFAULT_IMAGE, DEFAULT_TOKENS, Input, Model, ModelUse
from precadvisor.workloads.models.layout import layers_from_shapes
from precadvisor.workloads.models.weight_files import tensors_in


def sized_model(folder: Path, use: ModelUse) -> Model | None:
    """Return a model with the folder's exact size and guessed layers, or None if it has no weights.

    A diffusers pipeline has a folder for each of its parts.
    """
    parts = [folder]
    if (folder / "model_index.json").is_file():
        parts = sorted(filter(Path.is_dir, folder.iterdir())) or parts
    if not (tensors := [tensor for part in parts for tensor in tensors_in(part) if tensor.values]):
        return None
    shape = use.shape or (DEFAULT_IMAGE if use.convolutional else (DEFAULT_TOKENS,))
    shapes = [tensor.shape for tensor in tensors]
    return Model(
        name=printable(folder.name)[:60],
        origin="config",
        shape=shape,
        layers=tuple(layers_from_shapes(shapes, math.prod(shape), convolutional=use.convolutional)),
        parameters=sum(tensor.values for tensor in tensors),
        inputs=(Input(None, (3, *shape)) if use.convolutional else Input("input_ids", shape, "int64"),),
        digest=digest(shapes),
        obstacle="we know only its weights' shapes, so its size is exact and its layers are guessed",
        part_timed="a guess at one pass through all its weights",
    )
