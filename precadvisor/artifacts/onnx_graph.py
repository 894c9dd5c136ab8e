"""Lists an ONNX model's nodes in execution order, with their input and output tensors."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from precadvisor.artifacts.files import size_of
from precadvisor.artifacts.onnx_inference import NEWEST, Node, Value, declared, infer, stored
from precadvisor.core.errors import BadInput
from precadvisor.core.reading import check_size

LARGEST_BYTES = 2**31  # Protobuf's own limit, which is why larger models keep their weights beside them.
MAX_DEPTH = 64
MOST_STEPS = 2_000_000  # Nodes and their tensors, with every call of a function expanded.


def load_model(stream: BinaryIO) -> onnx.ModelProto:
    """Parse an ONNX model, without loading weights that are kept in other files."""
    check_size(size_of(stream), LARGEST_BYTES, "an ONNX file")
    stream.seek(0)
    try:
        model = onnx.load(stream, format="protobuf", load_external_data=False)
    except (DecodeError, MemoryError):
        causes = "it is cut short, damaged, nested too deeply or too large for the free memory"
        raise BadInput(f"not a readable ONNX model: {causes}") from None
    if not model.HasField("graph"):
        raise BadInput("not a readable ONNX model: it holds no graph")
    return model


class GraphWalk:
    """A flat list of a model's nodes (`steps`), with subgraphs and called functions expanded in place.

    Given the inputs' shapes, it also infers every tensor's shape, and follows one branch of each `If`.
    """

    def __init__(self, model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]] | None = None) -> None:
        """List all of an ONNX model's nodes, with subgraphs and function calls expanded in place.

        Given the inputs' `shapes`, infer every tensor's shape too. Raises `BadInput` for a huge model.
        """
        self.steps: list[Node] = []
        self.weights: list[Value] = []
        self._sized = shapes is not None
        self._functions = {(function.domain, function.name): function for function in model.functions}
        imports = [opset for part in (*model.functions, model) for opset in part.opset_import]
        self._opsets = {opset.domain or "ai.onnx": opset.version for opset in imports}
        self._sizes: dict[tuple[str, str], int] = {}
        if self._expanded_size(model.graph, 0) > MOST_STEPS:
            raise BadInput(
                f"with its functions expanded, it is over the limit of {MOST_STEPS:,} nodes and edges"
            )
        self.inputs = [Value(declared(i).dtype, (shapes or {}).get(i.name)) for i in model.graph.input]
        self._visit_graph(model.graph, self.inputs, ChainMap(), {}, "", 0)

    def _expanded_size(self, graph: onnx.GraphProto | onnx.FunctionProto, depth: int) -> int:
        """Count a graph's nodes and edges as if every function call were expanded.

        This is done before the walk, since a few functions that each call the next twice expand
        exponentially.
        """
        _check_depth(depth)
        size = sum(map(len, (graph.input, graph.output, graph.value_info, getattr(graph, "initializer", ()))))
        for node in graph.node:
            if (key := (node.domain, node.op_type)) in self._functions and key not in self._sizes:
                self._sizes[key] = self._expanded_size(self._functions[key], depth + 1)
            size += 1 + len(node.input) + len(node.output) + len(node.attribute) + self._sizes.get(key, 0)
            size += sum(self._expanded_size(inner, depth + 1) for inner in subgraphs(node))
            if size > MOST_STEPS:
                break
        return size

    def _visit_graph(
        self,
        graph: onnx.GraphProto,
        arguments: Sequence[Value],
        outer: ChainMap[str, Value],
        caller: Mapping[str, onnx.AttributeProto],
        prefix: str,
        depth: int,
    ) -> list[Value]:
        """Walk a graph or subgraph on the given input tensors, recording its nodes, and return its outputs.

        `outer` has the enclosing tensors by name, and `caller` the calling node's attributes. `prefix` starts
        each node's name.
        """
        scope = outer.new_child()
        for parameter, argument in zip(graph.input, arguments, strict=False):
            dtype = declared(parameter).dtype or argument.dtype
            scope[parameter.name] = argument if dtype == argument.dtype else Value(dtype, argument.shape)
        weights = {tensor.name: stored(tensor) for tensor in graph.initializer}
        weights |= {tensor.values.name: stored(tensor) for tensor in graph.sparse_initializer}
        self.weights += weights.values()
        scope.update(weights)
        self._visit_nodes(graph, scope, caller, prefix, depth)
        return [scope.get(output.name, Value()) for output in graph.output]

    def _visit_nodes(
        self,
        graph: onnx.GraphProto | onnx.FunctionProto,
        scope: ChainMap[str, Value],
        caller: Mapping[str, onnx.AttributeProto],
        prefix: str,
        depth: int,
    ) -> None:
        """Infer each node's output types and shapes, and append it to `steps`, expanding functions.

        `scope` maps names to tensors, and gains the outputs. `caller` has the calling node's attributes, and
        `prefix` starts each node's name.
        """
        _check_depth(depth)
        outputs = graph.output if isinstance(graph, onnx.GraphProto) else ()
        stated = {info.name: info for info in (*graph.value_info, *outputs)}
        for index, node in enumerate(graph.node):
            name = f"{prefix}{node.name or f'{node.op_type}_{index}'}"
            inputs = [scope.get(tensor, Value()) for tensor in node.input]
            bound = {a.name: caller.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
            attributes = {key: attribute for key, attribute in bound.items() if attribute}
            if function := self._functions.get((node.domain, node.op_type)):
                local = ChainMap(dict(zip(function.input, inputs, strict=False)))
                defaults = {attribute.name: attribute for attribute in function.attribute_proto}
                self._visit_nodes(function, local, defaults | attributes, f"{name}/", depth + 1)
                results = [local.get(output, Value()) for output in function.output]
            elif inner := list(subgraphs(node)):
                for subgraph in [_taken_branch(inputs, attributes) or inner[0]] if self._sized else inner:
                    results = self._visit_graph(subgraph, inputs, scope, caller, f"{name}/", depth + 1)
                if node.op_type == "Loop":
                    results = results[1:]  # A loop's body returns its condition first.
            else:
                step = Node(name, str(node.op_type), node, attributes, inputs, [])
                version = self._opsets.get(node.domain or "ai.onnx", NEWEST)
                results = infer(step, version, [declared(stated.get(o)) for o in node.output], self._sized)
                self.steps.append(step._replace(outputs=results))
                self.weights += results if node.op_type == "Constant" else ()
            scope.update(
                {tensor: value for tensor, value in zip(node.output, results, strict=False) if tensor}
            )


def _check_depth(depth: int) -> None:
    """Raise `BadInput` if functions and subgraphs are nested too deeply."""
    if depth > MAX_DEPTH:
        raise BadInput(f"its functions and subgraphs nest deeper than the limit of {MAX_DEPTH}")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the graphs in a node's attributes, such as the body of a `Loop`."""
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _taken_branch(
    inputs: Sequence[Value], attributes: Mapping[str, onnx.AttributeProto]
) -> onnx.GraphProto | None:
    """Return an `If` node's `then` branch, or its `else` branch if the condition is known to be false."""
    is_false = inputs and inputs[0].contents is not None and not inputs[0].contents.any()
    branch = attributes.get("else_branch" if is_false else "then_branch")
    return branch.g if branch else None


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names of the tensors that an ONNX node reads, including those read in its subgraphs."""
    yield from node.input
    for graph in subgraphs(node):
        yield from (name for inner in graph.node for name in names_read(inner))
        yield from (output.name for output in graph.output)


def drop_last_output(graph: onnx.GraphProto) -> None:
    """Remove a graph's last output, and the nodes that only it needs. The nodes must be in running order."""
    del graph.output[-1]
    needed = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[index].output):
            needed.update(names_read(graph.node[index]))
        else:
            del graph.node[index]
