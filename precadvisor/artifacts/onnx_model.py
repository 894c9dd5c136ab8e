"""What an ONNX model asks its runtime to compute in."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from onnx import TensorProto

from precadvisor.artifacts.inspection import (
    ARITHMETIC,
    Inspection,
    Layer,
    count,
    dominant,
    mostly_inferred,
    name_layers,
    percent,
    shares,
)
from precadvisor.artifacts.onnx_graph import GraphWalk, load_model
from precadvisor.artifacts.onnx_hazards import hazards
from precadvisor.artifacts.onnx_inference import Value
from precadvisor.artifacts.onnx_types import BETWEEN_QDQ, WEIGHT_ONLY, layers_of
from precadvisor.core.results import Finding
from precadvisor.core.units import join_words

_QUANTISED = ("int8", "fp8", "int4", "fp4")
_RUNTIME_DECIDES = Finding(
    "runtime-decides",
    "info",
    "These are the model's own types. A runtime may choose others: TF32 for FP32 on recent GPUs, or FP32 "
    "where it has no FP16 kernel.",
    "For TensorRT, inspect the built engine's layer information.",
)


def inspect_onnx(stream: BinaryIO) -> Inspection:
    """Report the precisions that an ONNX model's nodes compute in."""
    walk = GraphWalk(model := load_model(stream))
    layers = layers_of(walk.steps)
    working = [layer for layer in layers if layer.role in ARITHMETIC]
    # Exporters write one normalisation as a dozen cheap nodes, which would outnumber the costly ones.
    matrix = [layer for layer in working if layer.role == "matrix" and layer.precision]
    weighted = [(layer, 1.0) for layer in matrix or working]
    share = shares((layer.precision, weight) for layer, weight in weighted)
    precision = dominant(share)
    inferred = mostly_inferred(precision, weighted)
    headline = "This ONNX model has no floating-point or quantised arithmetic of a known type."
    if precision:
        verb = "is quantised to" if inferred else "computes in"
        unit = "convolutions and matrix products" if matrix else "computing nodes"
        headline = f"This ONNX model {verb} {precision}: {percent(share[precision])} of its {unit}."
    findings = (
        *hazards(model, walk.steps),
        *_quantisation_findings(working, matrix),
        *_half_storage_findings(walk.weights, precision),
        *_cast_findings(layers, len(working)),
        *_other_precision_findings(working, precision),
        _RUNTIME_DECIDES,
    )
    return Inspection(
        kind="onnx",
        headline=headline,
        dominant_precision=precision,
        share=share,
        share_of="matrix layers" if matrix else "layers",
        inferred=inferred,
        layers=tuple(layers),
        findings=findings,
    )


def _quantisation_findings(working: Sequence[Layer], matrix: Sequence[Layer]) -> Iterator[Finding]:
    """Report the ONNX nodes with quantised arithmetic, and those with only quantised weights.

    `working` is the nodes that do arithmetic, and `matrix` the convolutions and matrix products among them.
    """
    if quantised := [layer for layer in working if layer.precision in _QUANTISED]:
        message = f"Quantised arithmetic covers {count(len(quantised), 'node')}."
        if any(layer.note == BETWEEN_QDQ for layer in quantised):
            message += (
                " Nodes between Q/DQ pairs run quantised only if the runtime fuses the pairs into them."
            )
        if left := [layer for layer in matrix if layer.precision not in _QUANTISED]:
            message += f" Convolutions and matrix products left in floating point: {name_layers(left)}."
        yield Finding("quantised-regions", "info", message)
    if weight_only := [layer for layer in working if layer.note == WEIGHT_ONLY]:
        message = (
            f"Only the weights are quantised in {count(len(weight_only), 'node')}. That saves memory and "
            "bandwidth; the model still asks for floating-point arithmetic."
        )
        yield Finding("weight-only-quantisation", "info", message)


def _half_storage_findings(weights: Sequence[Value], precision: str | None) -> Iterator[Finding]:
    """Warn if the weights are mostly 16-bit while the arithmetic is FP32."""
    halves = sum(w.elements for w in weights if w.dtype in (TensorProto.FLOAT16, TensorProto.BFLOAT16))
    if precision == "fp32" and 2 * halves > sum(weight.elements for weight in weights):
        yield Finding(
            "fp16-storage-only",
            "warning",
            "The weights are stored in 16 bits, but the arithmetic is FP32: the file is smaller, not faster.",
            "Convert the operators as well as the weights.",
        )


def _cast_findings(layers: Sequence[Layer], working: int) -> Iterator[Finding]:
    """Report an ONNX model's casts between floating-point types, as a warning if there are many.

    Many means over four, and over a quarter of `working`, the number of nodes that do arithmetic.
    """
    casts = Counter(layer.note for layer in layers if layer.role == "reformat" and layer.note)
    if not casts:
        return
    kinds = join_words(f"{number:,} from {direction}" for direction, number in casts.most_common())
    message = f"It has {count(casts.total(), 'cast')} between floating-point types: {kinds}."
    # A few casts at the inputs and outputs are normal.
    if casts.total() > max(4, working / 4):
        fix = "Each is a pass over its tensor unless the runtime fuses it; keep neighbours in one type."
        yield Finding("casts", "warning", message, fix)
    else:
        yield Finding("casts", "info", message)


def _other_precision_findings(working: Sequence[Layer], precision: str | None) -> Iterator[Finding]:
    """Report the arithmetic nodes (`working`) whose precision is unknown or not the main `precision`."""
    for other in shares((layer.precision, 1) for layer in working if layer.precision != precision):
        operators = Counter(layer.type for layer in working if layer.precision == other)
        commonest = join_words(operator for operator, _ in operators.most_common(4))
        message = f"It also has {count(operators.total(), 'node')} in {other}, mostly {commonest}."
        yield Finding("mixed-precision", "info", message)
    if unknown := [layer for layer in working if layer.precision is None]:
        yield Finding(
            "precision-unknown",
            "warning",
            f"Left out of the shares, since their types cannot be followed: {name_layers(unknown)}.",
            "Record the types with onnx.shape_inference.infer_shapes_path.",
        )
