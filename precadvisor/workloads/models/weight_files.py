"""Reads the files beside a config.json, which show more exactly how the model is stored."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from precadvisor.artifacts.files import open_file
from precadvisor.artifacts.weights.safetensors import read_safetensors, tensors_of_header
from precadvisor.artifacts.weights.tensor import LARGEST_HEADER, Tensor
from precadvisor.catalog.facts.checkpoints import place_of
from precadvisor.core.errors import BadInput
from precadvisor.core.reading import parse_json, read_text
from precadvisor.core.units import quote
from precadvisor.workloads.models.config_values import Config
from precadvisor.workloads.models.structure import Structure

FOLDER_MARKS = ("config.json", "model_index.json")  # Those of transformers and of diffusers.
HEADER_SUFFIX = ".header"  # Added to the name of a safetensors file of which only the header was fetched.
LARGEST_BYTES = 20_000_000  # Label tables make up the large configs.
_LARGEST_INDEX_BYTES = 100_000_000  # It has a line for each tensor of each expert.
_SHARD = re.compile(r"model-[0-9]{1,5}-of-([0-9]{1,5})\.safetensors")


def read_json(path: Path) -> object:
    """Parse a configuration file, up to the size limit."""
    with open_file(path) as stream:
        return parse_json(read_text(stream, LARGEST_BYTES, "a config.json"))


def with_quantisation(config: Config, path: Path) -> Config:
    """Add the quantisation settings that ModelOpt and AutoGPTQ keep in a separate file."""
    if not path.name.endswith("config.json"):
        return config
    for name in ("hf_quant_config.json", "quantize_config.json"):
        beside = path.with_name(path.name.removesuffix("config.json") + name)
        if not config.get("quantization_config") and beside.is_file():
            given = read_json(beside)
            if isinstance(given, Mapping):
                usual = {"quant_method": "gptq"} if "bits" in given else {}
                return {**config, "quantization_config": given.get("quantization") or usual | dict(given)}
    return config


def _shards_in(folder: Path) -> list[Path]:
    """List the safetensors files that make up the model, whether or not they have been downloaded.

    A folder can also hold the shards of an earlier save, so the index decides, as it does for the loaders.
    """
    index, single = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if index.is_file():
        shards = [folder / name for name in _indexed_names(index)]
        return shards if all(map(os.path.isfile, shards)) or not single.is_file() else [single]
    if _has_header(single):
        return [single]
    # Without an index, the names must agree on how many shards there are.
    numbered = (_SHARD.fullmatch(path.name) for path in _safetensors_in(folder))
    totals = {found[1] for found in numbered if found}
    if len(totals) != 1:
        return []
    total = totals.pop()
    return [folder / f"model-{n:0{len(total)}}-of-{total}.safetensors" for n in range(1, int(total) + 1)]


def _safetensors_in(folder: Path) -> list[Path]:
    """List the folder's safetensors files, with those of which it has only the header."""
    headers = folder.glob(f"*.safetensors{HEADER_SUFFIX}")
    return sorted({*folder.glob("*.safetensors"), *(path.with_suffix("") for path in headers)})


def _has_header(path: Path) -> bool:
    """Return whether a safetensors file is there, or at least its header."""
    return path.suffix == ".safetensors" and any(os.path.isfile(f"{path}{x}") for x in ("", HEADER_SUFFIX))


def _has_all_headers(folder: Path) -> bool:
    """Return whether the folder describes every tensor of a transformers model."""
    shards = _shards_in(folder)
    return bool(shards) and all(map(_has_header, shards))


def has_all_shards(folder: Path) -> bool:
    """Return whether the folder has the whole of a transformers model in safetensors files."""
    return _has_all_headers(folder) and all(map(Path.is_file, _shards_in(folder)))


def tensors_in(folder: Path) -> list[Tensor]:
    """List the tensors in a folder's safetensors files. A variant such as x.fp16.safetensors counts once."""
    files = _shards_in(folder)
    if not _has_all_headers(folder):
        by_variant: dict[str, list[Path]] = {}
        for path in _safetensors_in(folder):
            variant = re.search(r"\.([a-z]\w*)(-\d+-of-\d+)?$", path.stem)
            by_variant.setdefault(variant[1] if variant else "", []).append(path)
        files = by_variant[min(by_variant)] if by_variant else []
    return [tensor for path in files for tensor in _tensors_of(path)]


def _tensors_of(path: Path) -> list[Tensor]:
    """List the tensors of a safetensors file, reading its saved header if the file was not downloaded."""
    is_whole = os.path.lexists(path)
    with open_file(path if is_whole else f"{path}{HEADER_SUFFIX}") as stream:
        return read_safetensors(stream) if is_whole else tensors_of_header(stream.read(LARGEST_HEADER))


def _indexed_names(index: Path) -> list[str]:
    """Return the shards' file names from a safetensors index, and check that none leaves the folder."""
    with open_file(index) as stream:
        contents = parse_json(read_text(stream, _LARGEST_INDEX_BYTES, "an index of shards"))
        places = contents.get("weight_map") if isinstance(contents, Mapping) else None
        if not (isinstance(places, Mapping) and all(isinstance(name, str) for name in places.values())):
            raise BadInput("it has no weight_map from tensors to the names of files")
        names = sorted(set(places.values()))
        if outside := next((n for n in names if Path(n).anchor or ".." in Path(n).parts), None):
            raise BadInput(f"the shard {quote(outside)} is outside the model's folder")
        return names


def with_exact_size(structure: Structure, config_path: Path) -> Structure:
    """Scale the structure to the sizes in the safetensors headers, if all of them are there."""
    folder = config_path.parent
    if config_path.name != "config.json":
        return structure
    if any(folder.glob("*.safetensors")):
        structure = structure._replace(path=str(folder))
    if not (_safetensors_in(folder) and _has_all_headers(folder)):
        return structure
    tied = all(matrix.part != "embedding" for matrix in structure.outer)
    tensors = [(tensor, place_of(tensor.name)) for tensor in tensors_in(folder)]
    # A tied table may be saved twice.
    tied = tied and any(place.part == "embedding" for _, place in tensors)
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
    return scaled._replace(draft_bytes=draft_bytes, uncertainty=None)
