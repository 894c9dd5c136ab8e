"""Says which precision each ONNX node computes in, which for a quantised model is not its tensors' type."""

from collections.abc import Mapping, Sequence

from onnx import TensorProto

from precadvisor.artifacts.inspection import Layer, clean
from precadvisor.artifacts.onnx_inference import Node, Value

WEIGHT_ONLY = "quantised weights, float arithmetic"
BETWEEN_QDQ = "between quantise and dequantise nodes"

_FLOATS = {
    TensorProto.DOUBLE: "fp64",
    TensorProto.FLOAT: "fp32",
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
}
_NARROW = {
    number: precision
    for name, number in TensorProto.DataType.items()
    for start, precision in {"INT8": "int8", "INT4": "int4", "FLOAT8": "fp8", "FLOAT4": "fp4"}.items()
    if name.removeprefix("U").startswith(start)
}


def _operator_set(text: str) -> frozenset[str]:
    """Split a space-separated list of operator names into a set."""
    return frozenset(text.split())


# The standard operators, with those that ONNX Runtime's optimiser and quantiser add.
_INTEGER_MATRIX = _operator_set(
    "ConvInteger MatMulInteger QLinearConv QLinearConvTranspose QLinearMatMul QGemm QAttention "
    "DynamicQuantizeMatMul DynamicQuantizeLSTM MatMulIntegerToFloat"
)
_PACKED_WEIGHTS = _operator_set("MatMulNBits MatMulBnb4 MatMulFpQ4 QMoE")
_MATRIX = _operator_set(
    "Conv ConvTranspose DeformConv FusedConv NhwcConv Gemm FusedGemm MatMul FusedMatMul Einsum LSTM GRU RNN "
    "Attention MultiHeadAttention GroupQueryAttention MoE"
)
_QUANTISE = _operator_set("QuantizeLinear DynamicQuantizeLinear TRT_FP8QuantizeLinear")
_DEQUANTISE = _operator_set("DequantizeLinear TRT_FP8DequantizeLinear")
_CASTS = _operator_set("Cast CastLike")
_MOVES = _operator_set(
    "Identity Reshape Transpose Flatten Squeeze Unsqueeze Slice Split Concat Gather GatherND GatherElements "
    "Expand Tile Pad Dropout DepthToSpace SpaceToDepth"
)
_SOURCES = _operator_set("Constant ConstantOfShape Shape Size Range")


def layers_of(steps: Sequence[Node]) -> list[Layer]:
    """Describe each ONNX node in `steps` as a `Layer`, with the precision that it computes in."""
    dequantised: dict[Value, str | None] = {}  # The precision that each was dequantised from.
    for step in steps:
        if step.operator in _DEQUANTISE:
            dequantised |= dict.fromkeys(step.outputs, _NARROW.get(step.input(0).dtype))
        elif step.operator in _MOVES or step.operator in _CASTS:
            dequantised |= dict.fromkeys(step.outputs, dequantised.get(step.input(0)))
    requantised = {step.input(0) for step in steps if step.operator in _QUANTISE}
    return [_classify_node(step, dequantised, not requantised.isdisjoint(step.outputs)) for step in steps]


def _classify_node(step: Node, dequantised: Mapping[Value, str | None], requantised: bool) -> Layer:
    """Classify an ONNX node as "matrix", "compute", "reformat" or "other", and find its precision.

    `dequantised` gives the type that a tensor was dequantised from. `requantised` says that the output is
    quantised again.
    """
    name, operator, inputs = clean(step.name), step.operator, step.inputs

    def layer(role: str, precision: str | None = None, note: str | None = None) -> Layer:
        """Build this node's `Layer`, with the given role, precision and note."""
        inferred = note == BETWEEN_QDQ  # The runtime decides whether to fuse them.
        return Layer(
            name=name, type=clean(operator), role=role, precision=precision, inferred=inferred, note=note
        )

    first, output = step.input(0), step.outputs[0] if step.outputs else Value()
    if operator in _CASTS:
        ends = [_FLOATS.get(value.dtype) for value in (first, output)]
        changes_float = None not in ends and ends[0] != ends[1]
        return layer("reformat", note=f"{ends[0]} to {ends[1]}") if changes_float else layer("other")
    if operator in _QUANTISE or operator in _DEQUANTISE:
        return layer("reformat")
    if operator in _MOVES or operator in _SOURCES:
        return layer("other")
    if operator in _INTEGER_MATRIX or operator.startswith("QLinear"):
        return layer("matrix" if operator in _INTEGER_MATRIX else "compute", _NARROW.get(first.dtype, "int8"))

    floats = [value for value in inputs if value.dtype in _FLOATS]
    precision = _FLOATS.get((floats[0] if floats else output).dtype)
    is_matrix = operator in _MATRIX or operator in _PACKED_WEIGHTS
    if precision is None and first.dtype:  # Arithmetic on shapes and indices.
        return layer("other")
    origins = [dequantised.get(value) for value in (inputs[:2] if is_matrix else floats)]
    if origins and all(origins) and (is_matrix or requantised):
        return layer("matrix" if is_matrix else "compute", origins[0], BETWEEN_QDQ)
    if not is_matrix:
        return layer("compute", precision)
    return layer(
        "matrix", precision, WEIGHT_ONLY if any(origins[1:]) or operator in _PACKED_WEIGHTS else None
    )
