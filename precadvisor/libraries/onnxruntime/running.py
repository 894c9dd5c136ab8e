"""The trial of an ONNX file in ONNX Runtime."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from precadvisor.artifacts.onnx_weights import load_with_weights
from precadvisor.core.precisions import FP16_MAX
from precadvisor.core.setting import Setting
from precadvisor.core.units import printable
from precadvisor.libraries.onnxruntime.imitation import imitation_of
from precadvisor.libraries.onnxruntime.sessions import (
    Providers,
    SessionFunction,
    host_session,
    import_quietly,
)
from precadvisor.runners.base import Run, TrialInputs
from precadvisor.runners.nvidia import ordinal
from precadvisor.runners.onnx_runners import Feeds, OnnxRunner, make_run

_MASK_MAGNITUDE = 1e30  # Attention masks are near the type's limit on purpose, and the converter clamps them.


def prepare_run(
    runner: OnnxRunner, path: Path, providers: Providers, setting: Setting, given: TrialInputs
) -> Run:
    """Open an ONNX Runtime session on the file, and return the call that the trial times."""
    function = SessionFunction(path, providers)
    feeds = function.used_inputs(runner.feeds(given.operands))
    run = make_run(function, feeds, runner.signature)
    if runner.on_accelerator and given.data_on == "device":
        run = run._replace(call=_call_on_gpu(function, feeds, ordinal(runner.device)), checked_call=run.call)
    elif (
        setting.precision == "fp16"
        and runner.workload.model.stored_in == "fp32"
        and not runner.on_accelerator
    ):
        run = _checked_in_true_fp16(run, runner, function, path, feeds)
    return run._replace(first_overflow=partial(_first_node_beyond_fp16, runner, feeds))


def _call_on_gpu(function: SessionFunction, feeds: Feeds, gpu: int) -> Callable[[], object]:
    """Return a call of the session whose inputs and outputs stay on the GPU."""
    session, to_ort_value = function.session, import_quietly().OrtValue.ortvalue_from_numpy
    binding = session.io_binding()
    for name, values in feeds.items():
        binding.bind_ortvalue_input(name, to_ort_value(values, "cuda", gpu))
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda", gpu)
    return partial(session.run_with_iobinding, binding)


def _checked_in_true_fp16(
    run: Run, runner: OnnxRunner, function: SessionFunction, path: Path, feeds: Feeds
) -> Run:
    """Return a copy of the benchmark `run` whose accuracy is checked with every node rounded to FP16.

    ONNX Runtime's CPU provider computes in FP32, which hides overflow. The checked calls return their inputs,
    and `output` simulates FP16 on those, so that the simulation adds to neither time nor memory.
    """
    simulate, evaluate = imitation_of(path, runner.threads), run.evaluate
    assert evaluate
    return run._replace(
        checked_call=lambda: function(feeds) and feeds,
        evaluate=lambda others: evaluate(others) and function.used_inputs(runner.feeds(others)),
        output=lambda inputs: run.output(simulate(inputs)),
    )


def _first_node_beyond_fp16(runner: OnnxRunner, feeds: Feeds) -> str | None:
    """Return the first node of the original model whose result is outside FP16's range, if any."""
    import onnx

    model = load_with_weights(runner.source)
    nodes = {name: node for node in model.graph.node for name in node.output if name}
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in nodes)
    results = host_session(model, runner.threads).run(None, feeds)
    for (name, node), values in zip(nodes.items(), results, strict=True):
        if isinstance(values, np.ndarray) and values.dtype.kind == "f":
            magnitudes = np.abs(values)
            if ((magnitudes > FP16_MAX) & (magnitudes < _MASK_MAGNITUDE)).any():
                return printable(f"{node.name or name} ({node.op_type})")[:120]
    return None
