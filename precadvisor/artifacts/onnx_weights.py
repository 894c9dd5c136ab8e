"""Reads the weights that an ONNX file keeps in other files.

The onnx package refuses any that is a link, and in Hugging Face's cache every file is one.
"""

import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import onnx

from precadvisor.artifacts.files import FilePath, open_file, read_at, size_of
from precadvisor.artifacts.onnx_graph import load_model
from precadvisor.core.errors import BadInput
from precadvisor.core.units import quote


def load_with_weights(path: FilePath) -> onnx.ModelProto:
    """Load an ONNX model, and read any weights that it keeps in external files into memory."""
    with open_file(path) as stream:
        model = load_model(stream)
    for location, tensors in _external_tensors_by_file(model).items():
        with open_file(_checked_file(Path(path), location, tensors)) as stream:
            for tensor in tensors:
                offset, length = _offset_and_length(tensor, size_of(stream))
                tensor.raw_data = read_at(stream, offset, length)
                tensor.data_location = onnx.TensorProto.DEFAULT
                del tensor.external_data[:]
    return model


def weight_locations(model: onnx.ModelProto) -> list[str]:
    """Return the relative paths of an ONNX model's external weight files, except any outside its folder."""
    return sorted(filter(_is_inside, _external_tensors_by_file(model)))


def _is_inside(location: str) -> bool:
    """Return whether a relative path stays inside the model's folder."""
    path = PureWindowsPath(location)  # It splits at either kind of slash.
    return bool(path.parts) and not (path.anchor or ".." in path.parts or "\0" in location)


def _checked_file(model: Path, location: str, tensors: list[onnx.TensorProto]) -> Path:
    """Return the path of a weights file, and reject one that does not belong to the model.

    A downloaded model must not be able to pull an unrelated file into a build or a saved folder.
    """
    if not _is_inside(location):
        raise BadInput(f"{quote(model.name)} has weights at {quote(location)}, which is outside its folder")
    file = model.parent / location
    target = Path(os.path.realpath(file))
    homes = Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent
    if target.is_file() and not any(map(target.is_relative_to, homes)):
        size = target.stat().st_size
        stated = [tensor for tensor in tensors if "length" in _external_fields(tensor)]
        if size not in (sum(_offset_and_length(tensor, size)) for tensor in stated):
            raise BadInput(
                f"{quote(location)} links to a file elsewhere that does not match the model's weights"
            )
    return file


def _external_fields(tensor: onnx.TensorProto) -> dict[str, str]:
    """Return a tensor's external-data entries: its location, offset and length."""
    return {entry.key: entry.value for entry in tensor.external_data}


def _offset_and_length(tensor: onnx.TensorProto, size: int) -> tuple[int, int]:
    """Return where a tensor's bytes are, in a file of `size` bytes."""
    fields = _external_fields(tensor)
    try:
        offset = int(fields.get("offset", 0))
        length = int(fields.get("length", size - offset))
    except ValueError:
        offset = length = -1
    if min(offset, length) < 0 or offset + length > size:
        raise BadInput(f"the weights of {quote(tensor.name)} are cut short, or their position is damaged")
    return offset, length


def _external_tensors_by_file(model: onnx.ModelProto) -> dict[str, list[onnx.TensorProto]]:
    """Group the tensors that are stored outside the model by their file's name."""
    found: dict[str, list[onnx.TensorProto]] = {}
    for graph in (model.graph, *model.functions):
        for tensor in _stored_tensors(graph):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                location = _external_fields(tensor).get("location", "")
                found.setdefault(location if isinstance(location, str) else "", []).append(tensor)
    return found


def _stored_tensors(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    """Yield every tensor stored in a graph, in its nodes' attributes and in its subgraphs."""
    yield from getattr(graph, "initializer", ())
    for sparse in getattr(graph, "sparse_initializer", ()):
        yield from (sparse.values, sparse.indices)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        for inner in (attribute.g, *attribute.graphs) if attribute.HasField("g") else attribute.graphs:
            yield from _stored_tensors(inner)
