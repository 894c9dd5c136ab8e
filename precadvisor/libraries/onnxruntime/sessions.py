"""Starts ONNX Runtime without its telemetry, and runs a model that is in memory on the host."""

import os
from typing import Any

from precadvisor.runners.onnx_runners import SMALLEST_APART_BYTES


def import_quietly() -> Any:
    """Import ONNX Runtime, which reports each model's name and hash to Microsoft unless it is told not to."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # In case the program has imported it already.
    return onnxruntime


def host_session(model: Any, threads: int, *, optimised: bool = False) -> Any:
    """Return a CPU session for a model of any size, which loses its weights to the session.

    By default it is not optimised, as that may drop the casts which round values to FP16.
    """
    onnxruntime = import_quietly()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
    weights = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in _take_weights(model).items()}
    if weights:
        options.add_external_initializers(list(weights), list(weights.values()))
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)
    session.weights = weights  # It may go on reading their memory.
    return session


def _take_weights(model: Any) -> dict[str, Any]:
    """Move the large tensors out of the model, as protobuf cannot serialise more than 2 GB."""
    from onnx import TensorProto, external_data_helper, numpy_helper

    weights, read = {}, {name for node in model.graph.node for name in node.input}
    for tensor in model.graph.initializer:
        plain = tensor.data_type in (
            TensorProto.FLOAT,
            TensorProto.FLOAT16,
            TensorProto.INT8,
            TensorProto.UINT8,
        )
        if plain and tensor.name in read and len(tensor.raw_data) >= SMALLEST_APART_BYTES:
            weights[tensor.name] = numpy_helper.to_array(tensor)
            external_data_helper.set_external_data(tensor, "in-memory")
            tensor.ClearField("raw_data")
    return weights
