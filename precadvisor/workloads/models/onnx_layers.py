"""An ONNX model's inputs and weights, and the work of each node at the sizes that it is asked about."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from onnx import TensorProto, helper

from precadvisor.artifacts.files import open_file
from precadvisor.artifacts.onnx_graph import GraphWalk, load_model
from precadvisor.artifacts.onnx_inference import Node, Value, declared, stored
from precadvisor.artifacts.onnx_weights import weight_locations
from precadvisor.core.errors import BadInput
from precadvisor.core.units import format_shape, join_words, printable, quote
from precadvisor.workloads.base import Shape
from precadvisor.workloads.models.base import (
    DEFAULT_CONTEXT,
    DEFAULT_IMAGE,
    DEFAULT_TOKENS,
    Input,
    LayerWork,
    Model,
    ModelUse,
    Recipe,
    shape_of,
)

_DTYPES = {n: helper.tensor_dtype_to_np_dtype(n).name for n in helper.get_all_tensor_dtypes()}
_DTYPES[TensorProto.STRING] = "string"
_STORED = {"float16": "fp16", "bfloat16": "bf16", "int8": "int8", "uint8": "int8"}
_STORED |= dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), "fp8")
_NO_DATA = ("Shape", "Size", "ConstantOfShape", "Range")
_FREE = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout")
_COPIES = ("Concat", "Transpose", "Softmax", "Resize", "Upsample", "Gather", "LayerNormalization")


def read_onnx(path: Path, use: ModelUse) -> Model:
    """Parse an ONNX file, and work out its inputs, its size and the work of each node."""
    with open_file(path) as stream:
        model = load_model(stream)
    name, graph = printable(path.name)[:60], model.graph
    weights = {tensor.name: stored(tensor) for tensor in graph.initializer}
    weights |= {tensor.values.name: stored(tensor) for tensor in graph.sparse_initializer}
    # Old exporters list the weights among the inputs.
    given = {str(info.name): declared(info) for info in graph.input if info.name not in weights}
    cached = {key: value for key, value in given.items() if use.decoding and "past" in key}
    fed = {key: value for key, value in given.items() if key not in cached}
    if not fed:
        raise BadInput(f"{name} has no input")
    inputs = _resolve_inputs(fed, use, name)
    shape = use.shape or (DEFAULT_CONTEXT,) if use.decoding else shape_of((1, *inputs[0].shape))
    if use.shape and len(use.shape) == len(shape):
        use.agreed_shape(shape, "the sample" if use.sample else name)
    batch = max(1, _axis_size(next(iter(fed.values())), 0))
    shapes = {key: _concrete_shape(value, batch, shape[0]) for key, value in cached.items()}
    for (key, value), item in zip(fed.items(), inputs, strict=True):
        if use.decoding and "mask" in key:  # It covers the context and the new token.
            shapes[key] = _concrete_shape(value, batch, shape[0] + 1)
        else:
            shapes[key] = _concrete_shape(value, batch, 1)[:1] + item.shape
    sizes: Counter[str] = Counter()
    for weight in weights.values():
        sizes[_STORED.get(_DTYPES.get(weight.dtype, ""), "fp32")] += weight.elements
    walk = GraphWalk(model, shapes)
    # With Q/DQ nodes the weights may be stored wide, and be quantised only when the runtime loads them.
    quantisers = [step for step in walk.steps if step.operator == "QuantizeLinear"]
    quantised = [_DTYPES.get(value.dtype, "") for step in quantisers for value in step.outputs]
    types = Counter(_STORED[dtype] for dtype in quantised if dtype in _STORED) or sizes
    tables = [weights.get(node.input[0]) for node in graph.node if node.op_type == "Gather" and node.input]
    return Model(
        name=name,
        origin="onnx",
        shape=shape,
        layers=tuple(_layers(walk, batch)),
        parameters=sizes.total(),
        cache_values=sum(value.elements for value in cached.values()),
        vocabulary=max((table.shape[0] for table in tables if table and table.shape), default=0),
        inputs=inputs,
        fixed_batch=batch if (next(iter(fed.values())).shape or ())[:1] == (batch,) else None,
        stored_in=types.most_common(1)[0][0] if types else "fp32",
        recipe=Recipe("onnx", str(path)),
        obstacle="decoding with an ONNX file is only estimated" if use.decoding else None,
        weight_files=tuple(weight_locations(model)),
    )


def _concrete_shape(value: Value, batch: int, length: int) -> Shape:
    """Fill in a tensor's dynamic axes: the first with `batch`, and any other with `length`."""
    sizes = (-1,) if value.shape is None else value.shape
    return tuple(size if size >= 0 else length if axis else batch for axis, size in enumerate(sizes))


def _resolve_inputs(fed: Mapping[str, Value], use: ModelUse, name: str) -> tuple[Input, ...]:
    """Give each input a shape and type, from the sample or the defaults, and check that the sample fits.

    `fed` holds the ONNX graph's declared inputs by name. `name` is the file's, for error messages.
    """
    names = list(fed)
    given = {operand.name or known: operand.shape for operand, known in zip(use.sample, names, strict=False)}
    if len(use.sample) > len(names) or given.keys() - set(names):
        listed = [quote(each) for each in names[:10]]
        if len(names) > 10:
            listed.append("others")
        raise BadInput(f"the sample does not suit {name}, whose inputs are {join_words(listed)}")
    usual = use.shape_or(DEFAULT_IMAGE if use.convolutional else (DEFAULT_TOKENS,))
    inputs = []
    for key, value in fed.items():
        shape = given.get(key)
        if shape and value.shape is not None and not _fits(shape, value.shape):
            wanted = "×".join(str(size) if size > 0 else "any" for size in value.shape)
            raise BadInput(f"{name} takes {quote(key)} as {wanted}, not {format_shape(shape)}")
        item = shape[1:] if shape else _item_shape((value.shape or ())[1:], (1,) if use.decoding else usual)
        inputs.append(Input(key, item, _DTYPES.get(value.dtype, "float32")))
    return tuple(inputs)


def _fits(shape: Shape, wanted: Shape) -> bool:
    """Return whether a shape matches the declared one, apart from the batch and any dynamic axis."""
    return len(shape) == len(wanted) and all(
        b < 0 or a == b for a, b in zip(shape[1:], wanted[1:], strict=True)
    )


def _item_shape(wanted: Shape, usual: Shape) -> Shape:
    """Fill in the dynamic axes of one item's shape from the `usual` image size or sequence length."""
    image = (3, *(usual if len(usual) == 2 else DEFAULT_IMAGE))
    open_sizes = image if len(wanted) == 3 else usual[:1] * len(wanted)
    return tuple(size if size >= 0 else other for size, other in zip(wanted, open_sizes, strict=True))


def _layers(walk: GraphWalk, batch: int) -> Iterator[LayerWork]:
    """Yield the work of each node that depends on the inputs. A runtime precomputes the others."""
    varying = set(walk.inputs)
    for step in walk.steps:
        operands = [value for value in step.inputs if value in varying]
        if operands and step.outputs and step.operator not in _NO_DATA:
            varying.update(step.outputs[:1], (value for value in step.outputs if value.elements > 1))
            if step.operator not in _FREE:
                kind, operations, weights = _node_work(step, operands)
                inputs, outputs = sum(value.elements for value in operands), step.outputs[0].elements
                yield LayerWork(kind, inputs / batch, outputs / batch, operations / batch, weights)


def _node_work(step: Node, operands: list[Value]) -> tuple[str, int, int]:
    """Return a node's kind of layer, its number of operations and its number of weights."""
    operator, output = step.operator, step.outputs[0]
    left, right = step.input(0), step.input(3 if operator.startswith(("QLinear", "QGemm")) else 1)
    if "Conv" in operator and len(right.shape or ()) >= 3:
        positions = math.prod(_shape_without_axis(left if "Transpose" in operator else output, axis=1))
        depthwise = _axis_size(right, 1) == 1 and _axis_size(left, 1) > 1
        return "depthwise" if depthwise else "convolution", 2 * right.elements * positions, right.elements
    if "Attention" in operator:
        keys = max(_axis_size(value, -2) for value in operands)
        weights = 0 if right in operands or len(right.shape or ()) != 2 else right.elements
        operations = 4 * output.elements * keys + 2 * weights * math.prod(_shape_without_axis(left, axis=-1))
        return "product" if weights else "attention", operations, weights
    if "MatMul" in operator or "Gemm" in operator:
        depth = _axis_size(left, -2 if step.integer("transA") else -1)
        weights = sum(value.elements for value in (left, right) if value not in operands)
        weights = step.integer("K") * step.integer("N") or weights  # Packed ones are fewer bytes.
        return "product" if weights else "attention", 2 * output.elements * depth, abs(weights)
    return "copy" if operator in _COPIES or "Pool" in operator else "pointwise", 0, 0


def _axis_size(value: Value, axis: int) -> int:
    """Return a tensor's size along an axis, or 1 if it has no such axis."""
    return next(iter((value.shape or ())[axis:]), 1)


def _shape_without_axis(value: Value, axis: int) -> tuple[int, ...]:
    """Return a tensor's shape with one axis left out."""
    shape = value.shape or ()
    return shape[:axis] + shape[axis:][1:]
