"""An ONNX graph with each node in a precision of its own, and a cast only where two differ.

Every tensor keeps its name for its FP32 form, so inputs, outputs and subgraphs are as they were.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from precadvisor.artifacts.onnx_graph import GraphWalk, names_read, subgraphs
from precadvisor.core.precisions import FP16_MAX
from precadvisor.core.setting import Setting

_FLOAT, _HALF = TensorProto.FLOAT, TensorProto.FLOAT16
_SHAPE_READERS = ("Shape", "Size")
_MASKS_FROM = 1e30  # A mask is near its type's limit on purpose.
_INT8_LIMIT = 63  # With all eight bits, sums of pairs saturate on CPUs without VNNI.


def convert(model: onnx.ModelProto, setting: Setting) -> onnx.ModelProto:
    """Return the model in the setting's precision, with the nodes in its overrides left in FP32."""
    graph = MixedGraph(model)
    nodes = graph.lowerable(setting.precision)
    return graph.model({name: setting.precision for name in nodes if name not in dict(setting.overrides)})


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Sort the nodes topologically, in place. Converters append their casts, and runtimes allow that."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    earlier = [{makers[name] for name in names_read(node) if name in makers} for node in graph.node]
    if any(max(sources, default=-1) >= index for index, sources in enumerate(earlier)):
        nodes = [copy.copy(graph.node[i]) for i in TopologicalSorter(dict(enumerate(earlier))).static_order()]
        del graph.node[:]
        graph.node.extend(nodes)


def _widen(graph: onnx.GraphProto) -> None:
    """Change every FP16 tensor and type in the graph to FP32, in place."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == _HALF:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype("float32"), tensor.name)
            )
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type == _HALF:
            info.type.tensor_type.elem_type = _FLOAT
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == _HALF:
            attribute.i = _FLOAT
        if attribute.HasField("g"):
            _widen(attribute.g)


class MixedGraph:
    """An ONNX model from which versions with any mix of FP32, FP16 and INT8 nodes can be written."""

    def __init__(self, model: onnx.ModelProto) -> None:
        """Analyse the model, and change it in place: each node gets a unique name, and FP16 becomes FP32."""
        self._model = model = onnx.inliner.inline_local_functions(model) if model.functions else model
        graph, names = model.graph, Counter(node.name for node in model.graph.node)
        for index, node in enumerate(graph.node):
            if not node.name or names[node.name] > 1:
                node.name = f"{node.name or node.op_type}_{index}"
        _sort_nodes(graph)
        types = {
            name: value.dtype
            for step in GraphWalk(model).steps
            for name, value in zip(
                [*step.node.input, *step.node.output], [*step.inputs, *step.outputs], strict=False
            )
        }
        self.halves = {name for name, dtype in types.items() if dtype == _HALF}  # FP16 in the file.
        self.floats = {name for name, dtype in types.items() if dtype in (_FLOAT, _HALF)}
        _widen(graph)
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self._constants[node.output[0]] = node.attribute[0].t
        self.inputs = [info for info in graph.input if info.name not in self._constants]
        self._opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
        self._lowered: dict[tuple[str, str], list[TensorProto]] = {}
        # What depends on shapes alone stays as it is: rounding it would go wrong only at other sizes.
        live, self.nodes = {info.name for info in self.inputs}, {}
        for node in graph.node:
            if node.op_type not in _SHAPE_READERS and live.intersection(names_read(node)):
                live.update(filter(None, node.output))
                if self.floats.intersection(node.output):
                    self.nodes[node.name] = node

    @property
    def halved(self) -> list[str]:
        """The names of the nodes that are FP16 in the original file."""
        return [name for name in self.lowerable("fp16") if self.halves.intersection(self.nodes[name].output)]

    def constant(self, name: str) -> Any:
        """Return a constant tensor as a NumPy array, or None if the name is not a constant's."""
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None

    def lowerable(self, precision: str) -> list[str]:
        """Return the names of the nodes that can run in the precision."""
        if precision == "int8":
            products = (
                node for node in self.nodes.values() if node.op_type == "MatMul" and self._opset >= 11
            )
            return [
                n.name for n in products if len(getattr(self._constants.get(n.input[1]), "dims", ())) == 2
            ]
        return [
            name for name, node in self.nodes.items() if precision == "fp16" and self._half_places(node)[1]
        ]

    def _half_places(self, node: onnx.NodeProto) -> tuple[list[int], list[int]]:
        """Return the positions of the node's inputs and of its outputs that are FP16 when it runs in FP16."""
        with suppress(onnx.defs.SchemaError):
            schema = onnx.defs.get_schema(node.op_type, self._opset, node.domain.replace("ai.onnx", ""))
            open_types = {
                c.type_param_str for c in schema.type_constraints if "tensor(float16)" in c.allowed_type_strs
            }

            def places(names: Iterable[str], formal: Any, allowed: set[str]) -> dict[int, str]:
                kinds = {
                    p: formal[min(p, len(formal) - 1)].type_str
                    for p, n in enumerate(names)
                    if n in self.floats
                }
                return {place: kind for place, kind in kinds.items() if kind in allowed}

            inputs = places(node.input, schema.inputs, open_types)
            outputs = places(node.output, schema.outputs, set(inputs.values()))
            if not (any(subgraphs(node)) or node.op_type.endswith("QuantizeLinear")):
                return list(inputs), list(outputs)
        return [], []

    def model(
        self, precisions: Mapping[str, str], *, imitated: bool = False, also: Iterable[str] = ()
    ) -> onnx.ModelProto:
        """Return a new model with the nodes in `precisions` in those types, and the others in FP32.

        `also` names further tensors to output. With `imitated`, an FP16 node computes in FP32 and its inputs
        and outputs are rounded to FP16, as on a GPU.
        """
        old, writer = self._model.graph, _Writer(self, imitated)
        narrow_ends = set() if imitated else self.halves
        for info in self.inputs:
            if info.name in narrow_ends:
                writer.mark_half(info.name)
        for node in old.node:
            if precisions.get(node.name) == "int8":
                writer.add_int8(node)
            elif precisions.get(node.name) == "fp16":
                writer.add_half(node, *self._half_places(node))
            elif not (node.output and node.output[0] in self._constants):
                writer.add_wide(node)
        outputs = [writer.add_output(info, half=info.name in narrow_ends) for info in old.output]
        extra = [name for name in also if name not in {info.name for info in old.output}]
        outputs += [onnx.ValueInfoProto(name=writer.wide(name)) for name in extra]
        inputs = [_with_type(info, _HALF) if info.name in narrow_ends else info for info in self.inputs]
        new = onnx.ModelProto(
            ir_version=max(self._model.ir_version, 4), opset_import=self._model.opset_import
        )
        new.metadata_props.extend(self._model.metadata_props)
        new.graph.name = old.name
        for field, items in (("node", writer.nodes), ("input", inputs), ("output", outputs)):
            getattr(new.graph, field).extend(items)
        new.graph.initializer.extend(writer.weights.values())
        new.graph.sparse_initializer.extend(old.sparse_initializer)
        _swap_names(new.graph, {info.name for info in (*self.inputs, *old.output)} & narrow_ends)
        return new

    def stored(self, name: str, form: str) -> list[TensorProto]:
        """Return the ONNX tensors that store a weight in this form, or [] if `name` is not a constant.

        `form` is "fp32", "fp16", "int8" (with its scales) or "rounded" (FP16 values held in FP32).
        """
        if name in self._constants and (name, form) not in self._lowered:
            values = self.constant(name)
            if form == "int8":
                scales = np.maximum(np.abs(values).max(axis=0), 1e-30) / _INT8_LIMIT
                arrays = {f"{name}:int8": np.round(values / scales).astype("int8"), f"{name}:scales": scales}
            elif form == "fp32":
                arrays = {name: values}
            else:
                masked = np.isfinite(values) & (np.abs(values) > _MASKS_FROM)
                half = np.where(masked, np.sign(values) * FP16_MAX, values).astype("float16")
                arrays = {f"{name}:{form}": half if form == "fp16" else half.astype("float32")}
            self._lowered[name, form] = [numpy_helper.from_array(each, key) for key, each in arrays.items()]
        return self._lowered.get((name, form), [])


def _with_type(info: onnx.ValueInfoProto, dtype: int) -> onnx.ValueInfoProto:
    """Return a copy of a graph input or output with another element type."""
    new = onnx.ValueInfoProto()
    new.CopyFrom(info)
    new.type.tensor_type.elem_type = dtype
    return new


def _swap_names(graph: onnx.GraphProto, ends: set[str]) -> None:
    """Rename tensors in place, so that the graph's FP16 inputs and outputs have their original names.

    For each name in `ends`, "name:fp16" becomes "name", and the FP32 tensor "name" becomes "name:fp32".
    """
    swap = {name: f"{name}:fp32" for name in ends} | {f"{name}:fp16": name for name in ends}
    for node in graph.node if ends else ():
        node.input[:], node.output[:] = (
            [swap.get(n, n) for n in names] for names in (node.input, node.output)
        )
        for inner in subgraphs(node):
            _swap_names(inner, ends)


class _Writer:
    """Collects the nodes and weights of a mixed graph, adding each cast once, where it is first needed."""

    def __init__(self, graph: MixedGraph, imitated: bool) -> None:
        """Start an empty graph. With `imitated`, FP16 nodes will compute in FP32 on rounded values."""
        self._graph, self._imitated = graph, imitated
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, TensorProto] = {}
        self._only_half: set[str] = set()
        self._made: set[str] = set()

    def _add(self, operator: str, inputs: list[str], *outputs: str, **attributes: Any) -> str:
        """Add a node unless its first output already exists, and return that output's name."""
        if outputs[0] not in self._made:
            self._made.add(outputs[0])
            self.nodes.append(helper.make_node(operator, inputs, outputs, f"to {outputs[0]}", **attributes))
        return outputs[0]

    def _add_constant(self, name: str, form: str) -> list[str]:
        """Add a weight to the new graph in a form such as "fp16", and return its tensors' names.

        Return [] if `name` is not a constant.
        """
        tensors = self._graph.stored(name, form)
        self.weights |= {tensor.name: tensor for tensor in tensors}
        return [tensor.name for tensor in tensors]

    def mark_half(self, name: str) -> None:
        """Note that a tensor exists only in FP16, so that reading it in FP32 needs a cast."""
        self._only_half.add(name)
        self._made.add(f"{name}:fp16")

    def wide(self, name: str) -> str:
        """Return the name of a tensor's FP32 form, adding a cast if needed."""
        self._add_constant(name, "fp32")
        return self._add("Cast", [f"{name}:fp16"], name, to=_FLOAT) if name in self._only_half else name

    def _half(self, name: str) -> str:
        """Return the name of a tensor's FP16 form, adding a cast if needed."""
        if stored := self._add_constant(name, "rounded" if self._imitated else "fp16"):
            return stored[0]
        if self._imitated and name in self._only_half:
            return self.wide(name)
        half = self._add("Cast", [name], f"{name}:fp16", to=_HALF)
        return self._add("Cast", [half], f"{name}:rounded", to=_FLOAT) if self._imitated else half

    def add_output(self, info: onnx.ValueInfoProto, *, half: bool) -> onnx.ValueInfoProto:
        """Make sure that a graph output exists in FP16 or in FP32, and return its description."""
        (self._half if half else self.wide)(info.name)
        return _with_type(info, _HALF) if half else info

    def _add_like(self, node: onnx.NodeProto, inputs: list[str], outputs: Iterable[str]) -> None:
        """Add a copy of the node with other inputs and outputs."""
        self.nodes.append(new := onnx.NodeProto())
        new.CopyFrom(node)
        new.input[:], new.output[:] = inputs, outputs

    def add_wide(self, node: onnx.NodeProto) -> None:
        """Add a node that runs in FP32."""
        if node.op_type in _SHAPE_READERS and node.input[0] in self._only_half:
            return self._add_like(node, [self._half(node.input[0])], node.output)
        for name in names_read(node):
            self.wide(name)
        return self.nodes.append(node)

    def add_half(self, node: onnx.NodeProto, inputs: list[int], outputs: list[int]) -> None:
        """Add a node that runs in FP16, given the positions of its FP16 inputs and outputs."""
        given = [
            self._half(name) if place in inputs else self.wide(name) for place, name in enumerate(node.input)
        ]
        ending = ":exact" if self._imitated else ":fp16"
        self._add_like(
            node,
            given,
            [name + ending if place in outputs else name for place, name in enumerate(node.output)],
        )
        for name in (node.output[place] for place in outputs):
            if self._imitated:
                self._add("Cast", [name + ending], f"{name}:fp16", to=_HALF)
            self.mark_half(name)

    def add_int8(self, node: onnx.NodeProto) -> None:
        """Add a MatMul in INT8, in the pattern of ONNX Runtime's dynamic quantisation, which it fuses."""
        given, result = self.wide(node.input[0]), node.output[0]
        weights, scales = self._add_constant(node.input[1], "int8")
        values, scale, zero = (f"{given}:{part}" for part in ("uint8", "scale", "zero"))
        self._add("DynamicQuantizeLinear", [given], values, scale, zero)
        self.nodes.append(
            helper.make_node("MatMulInteger", [values, weights, zero], [f"{result}:int32"], node.name)
        )
        both = self._add("Mul", [scale, scales], f"{result}:scales")
        self._add("Mul", [self._add("Cast", [f"{result}:int32"], f"{result}:sums", to=_FLOAT), both], result)
