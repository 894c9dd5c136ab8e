"""Finds problems that show in an ONNX file without running it: FP16 overflow, and a slow kind of INT8."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from precadvisor.artifacts.inspection import clean, count, shorten
from precadvisor.artifacts.onnx_inference import Node, Value
from precadvisor.core.precisions import FP16_MAX
from precadvisor.core.results import Finding
from precadvisor.core.units import join_words

_TUNE = "`precadvisor tune FILE --input X.npy --precision fp16` finds the nodes to keep in FP32."
_ROUNDS_TO_ZERO = 2.0**-25
_ROOTS = ("Sqrt", "Pow")


def hazards(model: onnx.ModelProto, steps: Sequence[Node]) -> Iterator[Finding]:
    """Yield warnings about an ONNX model's normalisations and constants that do not fit in FP16.

    Also warn about ConvInteger nodes, which are often slow. `steps` is the model's nodes.
    """
    yield from _unfused_norms(steps)
    yield from _out_of_range_constants(model, steps)
    if slow := [step.name for step in steps if step.operator == "ConvInteger"]:
        yield Finding(
            "conv-integer",
            "warning",
            f"It has {count(len(slow), 'ConvInteger node')}: {_list_names(slow)}. Dynamic quantisation "
            "writes these, and they are often slower than FP32 convolutions.",
            "Quantise convolutions statically, and time both files with `precadvisor recommend`.",
        )


def _list_names(names: Sequence[str]) -> str:
    """List the first three names for a message, and count the rest."""
    shown = [f"'{shorten(clean(name))}'" for name in names[:3]]
    return join_words([*shown, f"{len(names) - 3:,} more"] if len(names) > 3 else shown)


def _is_square(step: Node) -> bool:
    """Return whether a node computes `x * x` or may compute `x ** 2`."""
    if step.operator == "Mul":
        return len(step.inputs) == 2 and step.inputs[0] is step.inputs[1]
    power = step.input(1).contents
    return step.operator == "Pow" and (power is None or np.array_equal(np.ravel(power), [2]))


def _unfused_norms(steps: Sequence[Node]) -> Iterator[Finding]:
    """Warn about norms built from separate square, mean and root nodes, as the square overflows in FP16."""
    consumers: dict[Value, list[Node]] = defaultdict(list)
    for step in steps:
        for value in step.inputs[:2]:
            consumers[value].append(step)

    def consumers_of(producers: Sequence[Node], *operators: str) -> list[Node]:
        """Return the nodes with one of these operators that read the given nodes' outputs."""
        return [
            t
            for step in producers
            for out in step.outputs[:1]
            for t in consumers[out][:8]
            if t.operator in operators
        ]

    widened = {
        out
        for s in steps
        if s.operator == "Cast" and s.input(0).dtype == TensorProto.FLOAT16
        for out in s.outputs
    }
    norms: dict[int, list[str]] = defaultdict(list)
    for step in filter(_is_square, steps):
        means = consumers_of([step], "ReduceMean", "ReduceSum")
        if (
            consumers_of([*means, *consumers_of(means, "Add", "Max", "Clip", "Div")], *_ROOTS)
            and step.input(0) not in widened
        ):
            norms[step.input(0).dtype].append(step.name)
    # In a model that is already FP16, any FP32 norms were kept in FP32 on purpose.
    has_fp16 = any(value.dtype == TensorProto.FLOAT16 for value in consumers)
    in_fp16 = " in FP16" if has_fp16 else ""
    for dtype, verb in ((TensorProto.FLOAT16, "overflows"), (TensorProto.FLOAT, "would overflow in FP16")):
        if (names := norms[dtype]) and (dtype == TensorProto.FLOAT16 or not has_fp16):
            what = f"A norm is built from basic nodes{in_fp16}, and its square {verb} for values over 256"
            yield Finding("fp16-norm", "warning", f"{what}: {_list_names(names)}.", _TUNE)


def _out_of_range_constants(model: onnx.ModelProto, steps: Sequence[Node]) -> Iterator[Finding]:
    """Warn about FP32 constants that would overflow or become zero in FP16."""
    tensors = [(tensor.name, tensor) for tensor in model.graph.initializer]
    nodes = [step for step in steps if step.operator in ("Constant", "ConstantOfShape")]
    tensors += [(s.name, a.t) for s in nodes for a in s.attributes.values() if a.HasField("t")]
    scales = {
        name
        for step in steps
        if "Q" in step.operator or "uantize" in step.operator
        for name in step.node.input
    }
    large, small = {}, {}
    for name, tensor in {id(tensor): (name, tensor) for name, tensor in tensors}.values():
        if tensor.data_type == TensorProto.FLOAT and tensor.data_location != TensorProto.EXTERNAL:
            with suppress(Exception):  # Bytes that do not match the shape.
                values = numpy_helper.to_array(tensor)
                largest = max(float(values.max()), -float(values.min()))
                if FP16_MAX < largest < np.inf:
                    large[name] = largest
                elif 0 < largest <= _ROUNDS_TO_ZERO and name not in scales:
                    small[name] = largest
    parts = []
    if large:
        parts.append(f"{_list_names(list(large))} would overflow, at up to {max(large.values()):.3g}")
    if small:
        parts.append(
            f"{_list_names(list(small))} would become zero, from as little as {min(small.values()):.3g}"
        )
    if parts:
        yield Finding(
            "fp16-constants", "warning", f"Some constants do not fit in FP16: {'; '.join(parts)}.", _TUNE
        )
