"""An ONNX file in a worker: converted, and run by ONNX Runtime."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from precadvisor.artifacts.onnx_weights import load_with_weights
from precadvisor.core.errors import Error
from precadvisor.core.precisions import FP16_MAX
from precadvisor.core.setting import Setting
from precadvisor.core.units import printable
from precadvisor.libraries.onnxruntime.imitation import imitation_of
from precadvisor.libraries.onnxruntime.sessions import host_session, import_quietly
from precadvisor.runners.base import Run, TrialInputs
from precadvisor.runners.network import Quantisation
from precadvisor.runners.nvidia import ordinal
from precadvisor.runners.onnx_runners import Feeds, OnnxRunner, run_of

onnxruntime = import_quietly()

_PER_CHANNEL_OPSET = 13
_LARGEST_SERIALISED_BYTES = 2**31 - 2**24


class _Calibration:
    def __init__(self, calls: list[Feeds]) -> None:
        self._calls = iter(calls)

    def get_next(self) -> Feeds | None:
        return next(self._calls, None)


def convert(runner: OnnxRunner, setting: Setting, calls: list[Feeds], target: Path) -> None:
    import onnx
    from onnxruntime import quantization
    from onnxruntime.transformers.float16 import convert_float_to_float16

    from precadvisor.libraries.onnxruntime import mixed

    # Given a path, the quantiser would write beside it, in the user's folder.
    model, seven_bits = load_with_weights(runner.source), runner.seven_bits
    if setting.overrides or setting.precision == "fp32":  # The latter widens a file that is in FP16.
        runner.save_onnx(mixed.convert(model, setting), target)
    elif setting.precision == "fp16":
        # Its shape inference serialises the model, which protobuf cannot do beyond 2 GB.
        too_large = 4 * runner.workload.model.parameters > _LARGEST_SERIALISED_BYTES
        half = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=too_large)
        runner.save_onnx(half, target)
    elif Quantisation.STATIC in setting.options:
        if any(each.version < _PER_CHANNEL_OPSET for each in model.opset_import if not each.domain):
            model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
        used = {given.name for given in model.graph.input}
        reader = _Calibration([{name: x for name, x in feeds.items() if name in used} for feeds in calls])
        unsigned = quantization.QuantType.QUInt8  # x86's integer kernels take unsigned activations.
        quantization.quantize_static(
            model, target, reader, per_channel=True, reduce_range=seven_bits, activation_type=unsigned
        )
    else:  # A quantised table of embeddings adds error, and ConvInteger is slower than FP32.
        products = ["MatMul", "Attention", "LSTM"]
        quantization.quantize_dynamic(model, target, products, per_channel=True, reduce_range=seven_bits)


class Sessions:
    def __init__(self, runner: OnnxRunner, providers: Callable[[str], Any]) -> None:
        self._runner, self._device, self._providers = runner, runner.device, providers

    def run(self, path: Path, setting: Setting, given: TrialInputs) -> Run:
        session = self._session(str(path), setting.precision)
        names = [each.name for each in session.get_inputs()]  # An export leaves out one that nothing reads.

        def used(feeds: Feeds) -> Feeds:
            return {name: feeds[name] for name in names}

        feeds = used(self._runner.feeds(given.operands))
        run = run_of(lambda feeds: session.run(None, used(feeds)), feeds, self._runner.signature)
        if self._device.kind == "gpu" and given.data_on == "device":
            run = run._replace(call=self._bound(session, feeds), checked_call=run.call)
        elif setting.precision == "fp16" and self._hides_overflow:
            # The feeds stand for their results, so that imitating is not counted as time or as memory.
            true_results, floats = imitation_of(path, self._runner.threads), run.output
            evaluate = run.evaluate
            assert evaluate
            run = run._replace(
                checked_call=lambda: session.run(None, feeds) and feeds,
                evaluate=lambda others: evaluate(others) and used(self._runner.feeds(others)),
                output=lambda held: floats(true_results(held)),
            )
        return run._replace(first_overflow=partial(self._first_beyond_fp16, feeds))

    @property
    def _hides_overflow(self) -> bool:
        """A file that comes in FP16 is its own reference."""
        return self._runner.workload.model.stored_in == "fp32" and not self._runner.on_accelerator

    def _session(self, model: Any, precision: str) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # Idle threads would otherwise spin through the rival's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.intra_op_num_threads = self._runner.threads
        session = onnxruntime.InferenceSession(model, options, providers=self._providers(precision))
        if self._device.kind == "gpu" and "CUDAExecutionProvider" not in session.get_providers():
            raise Error("its CUDA provider did not load, so it would run on the CPU")
        session.disable_fallback()  # Otherwise a failure on the GPU moves the session to the CPU.
        return session

    def _bound(self, session: Any, feeds: Feeds) -> Callable[[], object]:
        binding, gpu = session.io_binding(), ordinal(self._device)
        for name, values in feeds.items():
            binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(values, "cuda", gpu))
        for output in session.get_outputs():
            binding.bind_output(output.name, "cuda", gpu)
        return partial(session.run_with_iobinding, binding)

    def _first_beyond_fp16(self, feeds: Feeds) -> str | None:
        """Runs the original with every node's result as an output."""
        import onnx

        model = load_with_weights(self._runner.source)
        nodes = {name: node for node in model.graph.node for name in node.output if name}
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in nodes)
        results = host_session(model, self._runner.threads).run(None, feeds)
        for (name, node), values in zip(nodes.items(), results, strict=True):
            if isinstance(values, np.ndarray) and values.dtype.kind == "f":
                # Attention masks are near the type's limit on purpose, and the converter clamps them.
                magnitudes = np.abs(values)
                if ((magnitudes > FP16_MAX) & (magnitudes < 1e30)).any():
                    return printable(f"{node.name or name} ({node.op_type})")[:120]
        return None
