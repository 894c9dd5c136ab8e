"""Runs a forward pass as a CUDA graph. Snippets and saved folders hold a copy of this code."""

import threading
from typing import Any

import torch
from torch.utils._pytree import TreeSpec, tree_leaves

from precadvisor.libraries.torch.forward import ForwardPass

_MOST_GRAPHS = 4  # Each keeps its own activations, so further shapes run without a graph.
_WARM_UP_CALLS = 2
_PLAIN_TYPES = (int, float, str, type(None))
_GRAPH_LOCK = threading.Lock()  # A graph has one set of buffers.


class CudaGraphs:
    """Captures a CUDA graph for each of the first few input shapes, and replays it."""

    def __init__(self) -> None:
        self._captured: dict[tuple[object, ...], tuple[torch.cuda.CUDAGraph, list[Any], Any]] = {}

    def __call__(
        self, forward: ForwardPass, leaves: list[Any], structure: TreeSpec, names: tuple[str, ...]
    ) -> Any:
        """Replay the CUDA graph for these arguments' shapes, capturing it first if need be.

        `leaves` and `structure` are the flattened arguments, and `names` their keywords. Return the outputs,
        or None if the call must run without a graph.
        """
        caller_device, device = forward.devices(leaves)
        shapes = [(x.shape, x.dtype) if torch.is_tensor(x) else x for x in leaves]
        if device.type != "cuda" or not all(isinstance(shape, (tuple, *_PLAIN_TYPES)) for shape in shapes):
            return None
        key = (structure.num_nodes, *names, *shapes)
        if key not in self._captured and len(self._captured) >= _MOST_GRAPHS:
            return None
        with _GRAPH_LOCK, torch.cuda.device(device):
            if key not in self._captured:
                # Buffers made in inference mode could not be filled outside it.
                with torch.inference_mode(False), torch.no_grad():
                    self._captured[key] = capture_graph(forward, leaves, structure, device)
            graph, inputs, outputs = self._captured[key]
            for index, x in enumerate(leaves):
                if torch.is_tensor(x):
                    inputs[index].copy_(x)
            graph.replay()
            return forward.casts.restore(outputs, caller_device, copy=True)


def capture_graph(
    forward: ForwardPass, leaves: list[Any], structure: TreeSpec, device: torch.device
) -> tuple[torch.cuda.CUDAGraph, list[Any], Any]:
    """Capture one call, and return the graph with the buffers of its inputs and outputs."""
    inputs = [forward.casts.convert(x, device, copy=True) if torch.is_tensor(x) else x for x in leaves]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_CALLS):
            outputs = forward.run(inputs, structure, device)
        if not all(isinstance(x, (torch.Tensor, *_PLAIN_TYPES)) for x in tree_leaves(outputs)):
            raise RuntimeError("a CUDA graph cannot return objects such as a KV cache")
        stream.synchronize()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            outputs = forward.run(inputs, structure, device)
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph, inputs, outputs
