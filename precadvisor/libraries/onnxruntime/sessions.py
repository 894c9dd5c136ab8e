"""Opens ONNX Runtime sessions. Snippets and saved folders hold a copy of `SessionFunction`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from precadvisor.runners.onnx_runners import SMALLEST_EXTERNAL_BYTES
from precadvisor.runners.threads import usable_threads

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxruntime import InferenceSession, SessionOptions

Providers = Sequence[str | tuple[str, Mapping[str, int]]]


def import_quietly() -> ModuleType:
    """Import ONNX Runtime with its telemetry off. It would report each model's name and hash to Microsoft."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # In case the program has imported it already.
    return onnxruntime  # type: ignore[no-any-return]


def open_session(
    model: str | bytes, providers: Providers, options: "SessionOptions | None" = None
) -> "InferenceSession":
    """Return a session for a path or a serialised model. One for a GPU never falls back to the CPU."""
    onnxruntime, on_gpu = import_quietly(), providers[0] != "CPUExecutionProvider"
    if on_gpu and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()  # The CUDA libraries from pip are not on the loader's path.
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.intra_op_num_threads or usable_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle threads leave the cores free.
    session = onnxruntime.InferenceSession(model, options, providers=providers)
    if on_gpu and "CUDAExecutionProvider" not in session.get_providers():
        raise RuntimeError("ONNX Runtime's CUDA provider did not load, so the model would run on the CPU")
    session.disable_fallback()  # Otherwise a failure on the GPU moves the session to the CPU.
    return session


class SessionFunction:
    """Runs an ONNX file. It takes a dict of NumPy arrays by name, and returns the list of outputs."""

    def __init__(self, path: str | Path, providers: Providers) -> None:
        """Open an ONNX Runtime session on the file, with these execution providers."""
        self.session = open_session(str(path), providers)
        self._names = [given.name for given in self.session.get_inputs()]

    def used_inputs(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Return the inputs that the graph has. An export drops any that nothing reads."""
        return {name: feeds[name] for name in self._names}

    def __call__(self, feeds: Mapping[str, Any]) -> Any:
        """Run the session on the inputs that its graph has, and return all of its outputs."""
        return self.session.run(None, self.used_inputs(feeds))


def host_session(model: "ModelProto", threads: int, *, optimised: bool = False) -> "InferenceSession":
    """Return a CPU session for a model of any size. The model's large weights move into the session.

    By default the graph is not optimised, as that may drop the casts which round values to FP16.
    """
    onnxruntime = import_quietly()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
    weights = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in _take_weights(model).items()}
    if weights:
        options.add_external_initializers(list(weights), list(weights.values()))
    session = open_session(model.SerializeToString(), ["CPUExecutionProvider"], options)
    session.weights = weights  # The session may go on reading their memory.
    return session


def _take_weights(model: "ModelProto") -> dict[str, Any]:
    """Remove the large tensors from the model and return them, as protobuf cannot serialise over 2 GB."""
    from onnx import TensorProto, external_data_helper, numpy_helper

    movable_types = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT8, TensorProto.UINT8
    weights, used = {}, {name for node in model.graph.node for name in node.input}
    for tensor in model.graph.initializer:
        large = len(tensor.raw_data) >= SMALLEST_EXTERNAL_BYTES
        if large and tensor.data_type in movable_types and tensor.name in used:
            weights[tensor.name] = numpy_helper.to_array(tensor)
            external_data_helper.set_external_data(tensor, "in-memory")
            tensor.ClearField("raw_data")
    return weights
