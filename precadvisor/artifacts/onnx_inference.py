"""Infers the types and shapes of one ONNX node's outputs.

onnx's inference for a whole graph stops at the first non-standard operator, and at the shape arithmetic that
exporters write for dynamic axes. Working node by node gets past both, and lets us check sizes between nodes.
"""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from precadvisor.core.errors import BadInput

MOST_DIMENSIONS = 64
MOST_ELEMENTS = 2**63  # onnx counts them in 64 bits.
NEWEST = onnx.defs.onnx_opset_version()
_SMALL = 64  # Up to this many elements, contents are kept: shapes, axes and scales.
_LONG_LIST = 4096  # Longer attributes are really weights, as in tree ensembles.
_SHAPE_ARITHMETIC = re.compile(
    "Shape|Size|Constant|ConstantOfShape|Range|Identity|Cast|CastLike|Gather|Slice|Split|Concat|Reshape|Squeeze|"
    "Unsqueeze|Transpose|Expand|Add|Sub|Mul|Div|Mod|Neg|Floor|Ceil|Min|Max|ReduceProd|Equal|Less|Greater|Not|Where"
)
# Runtimes name their fused and quantised operators after the standard ones whose shapes they share.
_VARIANT = re.compile("^(Fused|QLinear|DynamicQuantize(?=MatMul)|Q(?=Gemm))|IntegerToFloat$")
_TYPED_LIKE_INPUT = {
    **dict.fromkeys(("Where", "CastLike", "DequantizeLinear", "TRT_FP8DequantizeLinear"), 1),
    **dict.fromkeys(("QuantizeLinear", "MatMulIntegerToFloat", "QAttention", "EmbedLayerNormalization"), 2),
    "GatherBlockQuantized": 2,
    "QGemm": 8,
}
_TYPE_WITHOUT_THAT_INPUT = {"QuantizeLinear": TensorProto.UINT8, "QGemm": TensorProto.FLOAT}


@dataclass(frozen=True, eq=False)
class Value:
    """One tensor of a graph."""

    dtype: int = 0  # A TensorProto.DataType, where 0 is unknown.
    shape: tuple[int, ...] | None = None  # A negative size is unknown.
    contents: Any = None  # An array, if it is small and the same in every run.

    def __post_init__(self) -> None:
        """Raise `BadInput` if the tensor has too many dimensions or elements."""
        if len(self.shape or ()) > MOST_DIMENSIONS:
            raise BadInput(f"a tensor has more dimensions than the limit of {MOST_DIMENSIONS}")
        if math.prod(size for size in self.shape or () if size > 0) >= MOST_ELEMENTS:
            raise BadInput("a tensor of the ONNX model is over the limit of 2^63 elements")

    @property
    def elements(self) -> int:
        """The number of elements, ignoring axes of unknown size."""
        return math.prod(size for size in self.shape or () if size >= 0)

    @property
    def is_small(self) -> bool:
        """Whether the tensor is small enough to keep its contents."""
        sizes = self.shape or ()
        return self.shape is not None and self.elements <= _SMALL and all(0 <= n <= _SMALL for n in sizes)


class Node(NamedTuple):
    """One node of a graph, with its input and output tensors."""

    name: str
    operator: str
    node: onnx.NodeProto
    attributes: Mapping[str, onnx.AttributeProto]  # In a function, with those that the caller sets.
    inputs: list[Value]
    outputs: list[Value]

    def input(self, index: int) -> Value:
        """Return the input at `index`, or an unknown tensor if there is none."""
        return self.inputs[index] if -len(self.inputs) <= index < len(self.inputs) else Value()

    def integer(self, attribute: str) -> int:
        """Return an integer attribute, or 0 if it is not set."""
        return self.attributes[attribute].i if attribute in self.attributes else 0


def declared(info: onnx.ValueInfoProto | None) -> Value:
    """Return the type and shape that the file declares for a tensor."""
    return _value_of_type(info.type) if info else Value()


def _value_of_type(kind: onnx.TypeProto) -> Value:
    """Convert an ONNX tensor type to a `Value`."""
    tensor = kind.tensor_type
    shape = tuple(size.dim_value if size.HasField("dim_value") else -1 for size in tensor.shape.dim)
    return Value(tensor.elem_type, shape if tensor.HasField("shape") else None)


def stored(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Value:
    """Return the type and shape of a stored tensor, with its contents if it is small."""
    if min(tensor.dims, default=0) < 0:
        raise BadInput("a stored tensor has a negative size")
    if isinstance(tensor, onnx.SparseTensorProto):
        return Value(tensor.values.data_type, tuple(tensor.dims))
    value = Value(tensor.data_type, tuple(tensor.dims))
    if value.is_small and tensor.data_location != TensorProto.EXTERNAL:
        with suppress(Exception):  # Bytes that do not match the type or the shape.
            return Value(value.dtype, value.shape, numpy_helper.to_array(tensor))
    return value


def infer(step: Node, version: int, stated: Sequence[Value], sized: bool) -> list[Value]:
    """Infer the types and shapes of the outputs of the ONNX node `step`, under opset `version`.

    `stated` is what the file declares for them. Shapes are inferred only if `sized` is true.
    """
    for attribute in step.attributes.values() if step.operator == "Constant" else ():
        if attribute.HasField("t"):  # Passing it through inference would copy its bytes.
            return [stored(attribute.t)]
    inputs = step.inputs if sized else [Value(value.dtype) for value in step.inputs]
    # Runtimes take operators and types that the standard added after the file's version.
    found = _infer_with_onnx(step, step.operator, inputs, version) or _infer_with_onnx(
        step, step.operator, inputs, NEWEST
    )
    results = []
    for index, given in enumerate(stated):
        value = found[index] if found else Value()
        dtype = given.dtype or value.dtype or _likely_type(step)
        results.append(Value(dtype, _complete_shape(step, value.shape, given.shape) if sized else None))
    if sized and found and _SHAPE_ARITHMETIC.fullmatch(step.operator) and all(v.is_small for v in found):
        return _evaluate(step, results, version) or results
    return results


def _standalone_node(
    step: Node, operator: str, inputs: Sequence[Value], schema: onnx.defs.OpSchema
) -> onnx.NodeProto:
    """Copy a node, with generated tensor names and only the short attributes that `schema` knows."""
    names = [f"in{index}" if value.dtype else "" for index, value in enumerate(inputs)]
    node = helper.make_node(operator, names, [f"out{index}" for index in range(len(step.node.output))])
    for name, attribute in step.attributes.items():
        length = len(attribute.ints) + len(attribute.floats) + len(attribute.strings)
        if name in schema.attributes and length <= _LONG_LIST:
            node.attribute.append(attribute)
            node.attribute[-1].name = name
    return node


def _infer_with_onnx(step: Node, operator: str, inputs: Sequence[Value], version: int) -> list[Value] | None:
    """Run onnx's own inference on one node, and return its outputs, or None if that fails."""
    if operator in ("Expand", "Reshape", "ConstantOfShape") and step.input(-1).elements > MOST_DIMENSIONS:
        return None  # Inference would list an axis for each element of the shape, however many.
    domain = step.node.domain if operator == step.operator else ""
    try:
        schema = onnx.defs.get_schema(operator, version, domain)
        node = _standalone_node(step, operator, inputs, schema)
        named = [(name, value) for name, value in zip(node.input, inputs, strict=True) if name]
        types = {name: helper.make_tensor_type_proto(value.dtype, value.shape) for name, value in named}
        data = {name: numpy_helper.from_array(v.contents) for name, v in named if v.contents is not None}
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except Exception:  # An unknown operator or an invalid node, for which onnx has many errors.
        return None
    return [_value_of_type(found.get(name, onnx.TypeProto())) for name in node.output]


def _evaluate(step: Node, results: Sequence[Value], version: int) -> list[Value] | None:
    """Compute the contents of a shape-arithmetic node's outputs, or return None if that fails."""
    from onnx.reference import ReferenceEvaluator

    with suppress(Exception), np.errstate(all="ignore"):
        arrays = [value.contents for value in step.inputs]
        if step.operator in ("Shape", "Size"):
            arrays = [np.broadcast_to(False, step.inputs[0].shape or ())]
        if all(array is not None for array, name in zip(arrays, step.node.input, strict=True) if name):
            node = _standalone_node(
                step, step.operator, step.inputs, onnx.defs.get_schema(step.operator, version)
            )
            feeds = dict(zip(node.input, arrays, strict=True))
            graph = helper.make_graph([node], "", [], [onnx.ValueInfoProto(name=n) for n in node.output])
            outputs = ReferenceEvaluator(graph, opsets={"": version}).run(None, feeds)
            pairs = zip(results, outputs, strict=True)
            return [Value(value.dtype, value.shape, np.reshape(array, value.shape)) for value, array in pairs]
    return None


def _likely_type(step: Node) -> int:
    """Guess the output type of an operator that onnx cannot infer."""
    if step.operator == "TRT_FP8QuantizeLinear":
        return int(TensorProto.FLOAT8E4M3FN)
    like = step.input(_TYPED_LIKE_INPUT.get(step.operator, 0)).dtype
    return step.integer("to") or like or _TYPE_WITHOUT_THAT_INPUT.get(step.operator, 0)


def _complete_shape(
    step: Node, inferred: tuple[int, ...] | None, stated: tuple[int, ...] | None
) -> tuple[int, ...]:
    """Return an output shape with no unknown size, guessing any that is neither inferred nor stated."""
    for shape in (inferred, stated):
        if shape is not None and min(shape, default=0) >= 0:
            return shape
    like = _likely_shape(step)
    shape = like if inferred is None else inferred
    return tuple(
        n if n >= 0 else like[axis] if len(like) == len(shape) else 1 for axis, n in enumerate(shape)
    )


def _likely_shape(step: Node) -> tuple[int, ...]:
    """Guess the output shape of an operator that onnx cannot infer."""
    first, second, third = (step.input(index).shape or () for index in range(3))
    if step.operator == "EmbedLayerNormalization":
        return first + third[-1:]
    if step.operator == "GatherBlockQuantized":
        return second + first[1:]
    if step.integer("N") > 0:  # A product with packed weights.
        return (*first[:-1], step.integer("N"))
    if (standard := _VARIANT.sub("", step.operator)) != step.operator:
        operands = step.inputs[:2]
        if step.operator.startswith("Q"):  # A scale and a zero point follow each operand.
            operands = step.inputs[2::3] if standard == "Concat" else step.inputs[:-2:3][:2]
        floats = [Value(TensorProto.FLOAT, value.shape) for value in operands]
        found = _infer_with_onnx(step, standard, floats, NEWEST)
        if found and found[0].shape and min(found[0].shape) >= 0:
            return found[0].shape
    return first
