"""Runs a graph on a CPU with the results of true FP16 arithmetic, which the CPU provider does not give."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from precadvisor.artifacts.onnx_weights import load_with_weights
from precadvisor.libraries.onnxruntime.mixed import MixedGraph
from precadvisor.libraries.onnxruntime.sessions import host_session


def widened(feeds: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x.astype("float32") if x.dtype == np.float16 else x for name, x in feeds.items()}


def imitation_of(path: Path, threads: int) -> Callable[[Mapping[str, Any]], Any]:
    """Of a file with FP16 nodes. It is made at the first call."""

    @cache
    def session() -> Any:
        graph = MixedGraph(load_with_weights(path))
        return host_session(graph.model(dict.fromkeys(graph.halved, "fp16"), imitated=True), threads)

    return lambda feeds: session().run(None, widened(feeds))
