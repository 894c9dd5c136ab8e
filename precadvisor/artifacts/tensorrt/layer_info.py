"""Reads the JSON of `trtexec --exportLayerInfo` and of the engine inspector, TensorRT 8.2 to 11."""

from typing import BinaryIO

from precadvisor.artifacts.tensorrt.commands import FOR_LAYER_INFO
from precadvisor.artifacts.tensorrt.engine import Engine
from precadvisor.artifacts.tensorrt.json_text import fields, json_text, parse
from precadvisor.artifacts.tensorrt.layers import EngineTensor, RawLayer, check_layer_count, operand, type_in
from precadvisor.core.errors import BadInput


def read_layer_info(stream: BinaryIO) -> Engine:
    """Read an engine's layers from its layer-information JSON."""
    root = parse(json_text(stream))
    entries = root if isinstance(root, list) else fields(root).get("layers")
    if "layertype" in fields(root):  # The inspector was asked for one layer.
        entries = [root]
    if not isinstance(entries, list):
        raise BadInput(f"this JSON has no list of Layers, so it is not TensorRT's. {FOR_LAYER_INFO}")
    if not entries:
        raise BadInput(f"it lists no layers. {FOR_LAYER_INFO}")
    check_layer_count(len(entries))
    if any("averagems" in fields(entry) for entry in entries[:2]):
        raise BadInput(
            "it is a profile, which has no precisions; give it as --times with the layer information"
        )
    layers = [_parse_layer(number, entry) for number, entry in enumerate(entries, start=1)]
    if not any(layer.inputs or layer.outputs or layer.tactic or layer.weights for layer in layers):
        raise BadInput(f"it has only the layers' names, which say nothing of precision. {FOR_LAYER_INFO}")
    return Engine("tensorrt-layers", layers)


def _parse_layer(number: int, entry: object) -> RawLayer:
    """Parse one entry of the list of layers. `number` is its position, for error messages."""
    if isinstance(entry, str):
        return RawLayer(entry, "", (), ())
    layer = fields(entry)
    if not isinstance(layer.get("name"), str):
        raise BadInput(f"entry {number} has no Name, so it is not a TensorRT layer. {FOR_LAYER_INFO}")
    weights = fields(layer.get("weights"))
    return RawLayer(
        name=layer["name"],
        type=_as_str(layer.get("layertype")) or _as_str(layer.get("parametertype")),
        inputs=[_parse_tensor(tensor) for tensor in _as_list(layer.get("inputs"))],
        outputs=[_parse_tensor(tensor) for tensor in _as_list(layer.get("outputs"))],
        weights=type_in(_as_str(weights.get("type"))) if weights.get("count") != 0 else None,
        tactic=_as_str(layer.get("tacticname")),
    )


def _parse_tensor(entry: object) -> EngineTensor:
    """Parse one input or output tensor of a layer."""
    tensor = fields(entry)
    # Version 11 splits the one key in two.
    description = tensor.get("datatype") or tensor.get("format/datatype") or tensor.get("format")
    sizes = _as_list(tensor.get("dimensions"))[:16]
    return operand(_as_str(description), (size for size in sizes if isinstance(size, int)))


def _as_str(value: object) -> str:
    """Return `value` if it is a string, or else an empty one."""
    return value if isinstance(value, str) else ""


def _as_list(value: object) -> list[object]:
    """Return `value` if it is a list, or else an empty one."""
    return value if isinstance(value, list) else []
