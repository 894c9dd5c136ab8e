"""Converts an ONNX model to FP16 or INT8 with ONNX Runtime's tools. Snippets hold a copy of this code."""

import math
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx

from precadvisor.libraries.onnxruntime.sessions import import_quietly

_PER_CHANNEL_OPSET = 13  # The first with a scale for each channel.
_LARGEST_SERIALISED_BYTES = 2**31 - 2**24


def convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model in FP16, with its inputs and outputs still in FP32."""
    import_quietly()
    from onnxruntime.transformers.float16 import convert_float_to_float16

    # Shape inference serialises the model, which protobuf cannot do beyond 2 GB.
    too_large = 4 * sum(math.prod(x.dims) for x in model.graph.initializer) > _LARGEST_SERIALISED_BYTES
    return convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=too_large)


def quantise_statically(
    model: onnx.ModelProto, target: str | Path, calls: Sequence[dict[str, Any]], *, seven_bits: bool
) -> None:
    """Quantise the model to INT8 and write it to `target`, calibrated on the input dicts in `calls`.

    `seven_bits` limits the weights to 7 bits, which x86 CPUs without VNNI need to avoid saturating.
    """
    import_quietly()
    from onnxruntime.quantization import QuantType, quantize_static

    if any(each.version < _PER_CHANNEL_OPSET for each in model.opset_import if not each.domain):
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    names = {given.name for given in model.graph.input}
    batches = ({name: x for name, x in feeds.items() if name in names} for feeds in calls)
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    unsigned = QuantType.QUInt8  # x86's integer kernels take unsigned activations.
    quantize_static(
        model, target, reader, per_channel=True, reduce_range=seven_bits, activation_type=unsigned
    )


def quantise_dynamically(model: onnx.ModelProto, target: str | Path, *, seven_bits: bool) -> None:
    """Write the model to `target` with its matrix products dynamically quantised to INT8.

    `seven_bits` limits the weights to 7 bits, which x86 CPUs without VNNI need to avoid saturating.
    """
    import_quietly()
    from onnxruntime.quantization import quantize_dynamic

    # A quantised embedding table adds error, and ConvInteger is slower than FP32.
    operators = ["MatMul", "Attention", "LSTM"]
    quantize_dynamic(model, target, operators, per_channel=True, reduce_range=seven_bits)
