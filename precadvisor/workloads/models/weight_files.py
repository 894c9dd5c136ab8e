"""The files beside a config.json, which know better than it how the model is stored."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from precadvisor.artifacts.files import open_file
from precadvisor.artifacts.weights.safetensors import read_safetensors
from precadvisor.catalog.facts.checkpoints import place_of
from precadvisor.core.reading import parse_json, read_text
from precadvisor.workloads.models.config_values import Config
from precadvisor.workloads.models.structure import Structure

LARGEST_BYTES = 20_000_000  # Label tables make up the large configs.


def read_json(path: Path) -> Any:
    with open_file(path) as stream:
        return parse_json(read_text(stream, LARGEST_BYTES, "a config.json"))


def with_quantisation(config: Config, path: Path) -> Config:
    """ModelOpt and AutoGPTQ keep theirs in a file of its own."""
    for name in ("hf_quant_config.json", "quantize_config.json") * path.name.endswith("config.json"):
        beside = path.with_name(path.name.removesuffix("config.json") + name)
        if not config.get("quantization_config") and beside.is_file():
            given = read_json(beside)
            if isinstance(given, Mapping):
                usual = {"quant_method": "gptq"} if "bits" in given else {}
                return {**config, "quantization_config": given.get("quantization") or usual | dict(given)}
    return config


def with_exact_size(structure: Structure, config_path: Path) -> Structure:
    """Scaled to the safetensors headers, if all the shards are there."""
    folder = config_path.parent
    shards = sorted(folder.glob("model-*-of-*.safetensors")) or sorted(folder.glob("model.safetensors"))
    stated = shards and shards[0].stem.rpartition("-of-")[2]
    if config_path.name != "config.json" or not shards:
        return structure
    structure = structure._replace(path=str(folder))
    if str(stated).isdigit() and int(str(stated)) != len(shards):
        return structure
    tied = all(matrix.part != "embedding" for matrix in structure.outer)
    tensors = []
    for shard in shards:
        with open_file(shard) as stream:
            tensors += [(tensor, place_of(tensor.name)) for tensor in read_safetensors(stream)]
    # A tied table may be saved twice.
    tied &= any(place.part == "embedding" for _, place in tensors)
    loaded, draft_bytes = [], 0
    for tensor, (part, layer, _) in tensors:
        if part == "draft" or (part != "tower" and (layer or 0) >= structure.depth):
            draft_bytes += tensor.bytes
        elif not (tied and part == "head"):
            loaded.append(tensor)
    if structure.scheme:
        scale = sum(tensor.bytes for tensor in loaded) / structure.stored_bytes(lambda matrix: matrix.bits)
    else:
        scale = sum(tensor.values for tensor in loaded) / structure.parameters
    if not scale:
        return structure
    scaled = structure.changed(lambda matrix: matrix._replace(copies=matrix.copies * scale))
    return scaled._replace(draft_bytes=draft_bytes, doubt=None)
