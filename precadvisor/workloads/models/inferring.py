"""Infers the workload from the model, for a question that names none."""

import sys
from collections.abc import Iterable
from typing import Any

from precadvisor.core.errors import BadInput, WrongWorkload
from precadvisor.workloads.models import read_model
from precadvisor.workloads.models.base import LayerWork, Model, ModelUse, total_operations
from precadvisor.workloads.models.transformer import generates_text
from precadvisor.workloads.network import Cnn, LlmDecode, Network, Transformer


def workload_for(given: object, *, training: bool) -> type[Network]:
    """Return a model's default workload: `LlmDecode` if it generates text, else `Cnn` or `Transformer`.

    With `training`, it is always one of the last two.
    """
    if isinstance(given, Model):
        return _by_layers(given.layers)
    torch = sys.modules.get("torch")
    if torch and isinstance(given, torch.nn.Module):
        return _for_module(given, training=training)
    for kind in (Transformer, Cnn) if training else (LlmDecode, Transformer, Cnn):
        try:
            model = read_model(given, ModelUse(None, (), kind.convolutional, kind.decoding))
        except WrongWorkload:
            continue
        except BadInput:  # It may only lack a shape or a sample. If not, the same error comes again.
            return kind
        if model.origin == "onnx":
            return _by_layers(model.layers)
        if model.structure or kind is Cnn or kind is _by_layers(model.layers):
            return kind
    return Transformer


def _by_layers(layers: Iterable[LayerWork]) -> type[Network]:
    """Return `Cnn` if most of the layers' arithmetic is in convolutions, and otherwise `Transformer`."""
    layers = list(layers)
    convolutions = (layer for layer in layers if layer.kind in ("convolution", "depthwise"))
    return Cnn if total_operations(convolutions) > total_operations(layers) / 2 else Transformer


def _for_module(module: Any, *, training: bool) -> type[Network]:
    """Return a torch module's workload, by its config or by the shapes of its weights."""
    config = getattr(module, "config", None)
    if hasattr(config, "to_dict") and hasattr(module, "generate") and not training:
        settings = config.to_dict() | {"architectures": [type(module).__name__]}  # type: ignore[union-attr]
        if generates_text(settings) and not settings.get("is_encoder_decoder"):
            return LlmDecode
    ranks = [weight.ndim for weight in module.parameters() if not hasattr(weight, "materialize")]
    # A vision transformer has one convolution, and a CNN seldom has more than a few linear layers.
    return Cnn if 2 * (ranks.count(4) + ranks.count(5)) >= max(ranks.count(2), 1) else Transformer
