"""Simulates true FP16 arithmetic on a CPU, where ONNX Runtime would compute in FP32."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from precadvisor.artifacts.onnx_weights import load_with_weights
from precadvisor.libraries.onnxruntime.mixed import MixedGraph
from precadvisor.libraries.onnxruntime.sessions import host_session


def widened(feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs with any FP16 array cast to FP32."""
    return {name: x.astype("float32") if x.dtype == np.float16 else x for name, x in feeds.items()}


def imitation_of(path: Path, threads: int) -> Callable[[Mapping[str, Any]], Any]:
    """Return a function that runs an FP16 file with each node rounded to FP16. It loads on first use."""

    @cache
    def session() -> Any:
        graph = MixedGraph(load_with_weights(path))
        return host_session(graph.model(dict.fromkeys(graph.halved, "fp16"), imitated=True), threads)

    return lambda feeds: session().run(None, widened(feeds))
