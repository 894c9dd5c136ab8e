"""Whole models: a pass over a batch, a training step, a prompt, or the decoding of one token."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import FP16_MAX, PRECISIONS, QUANTISED, parse_precision, unit_roundoff
from precadvisor.core.setting import Setting
from precadvisor.core.units import format_shape
from precadvisor.workloads.base import Shape, Workload
from precadvisor.workloads.text import TEXT

# The arguments of one call of a model: each one's name, if it has one, and its NumPy array.
Arguments = list[tuple[str | None, Any]]

if TYPE_CHECKING:
    from precadvisor.catalog.facts.checkpoints import Scheme
    from precadvisor.workloads.models.base import Model
    from precadvisor.workloads.models.structure import Bits, Structure
    from precadvisor.workloads.sample import Sample

# FP32 weights, their gradients and Adam's two moments. Mixed precision keeps them all.
_TRAINING_BYTES_PER_WEIGHT = 16
_LONGEST_PIECE = 2048


@dataclass(frozen=True)
class Network(Workload):
    """A whole model, whose layers come from a name, a file or a module."""

    family = "network"
    fp16_range_known = False
    free_form_sample = True
    is_model = True
    typical_model: ClassVar[str]
    convolutional: ClassVar[bool] = False
    generating: ClassVar[bool] = False  # Whether it generates text: decoding or prefill.
    decoding: ClassVar[bool] = False

    model: Model = field(kw_only=True, repr=False)
    training: bool = False
    trained_in: str | None = None

    @classmethod
    def create(cls, given: Mapping[str, Any], sample: Sample) -> Network:
        """Read the model, and build the workload at the given batch, or else the model's or the sample's."""
        from precadvisor.workloads.models import ModelName, read_model
        from precadvisor.workloads.models.base import ModelUse

        sample = tuple(operand for operand in sample if operand.name != TEXT)  # It implies no shape.
        prefill = cls.generating and not cls.decoding
        use = ModelUse(given.get("shape"), sample, cls.convolutional, cls.decoding, prefill)
        use = use._replace(training=given.get("training", False))
        model = read_model(given.get("model", ModelName(cls.typical_model)), use)
        if "model" not in given:  # How a stand-in was trained says nothing of the user's model.
            model = model._replace(origin="typical", trained_in=None)
        if "trained_in" in given:
            model = model._replace(trained_in=parse_precision(given["trained_in"]), runs_in_fp16=False)
        batch = given.get("batch") or model.fixed_batch or (sample[0].shape[0] if sample else 1)
        if model.fixed_batch not in (None, batch):
            raise BadInput(
                f"{model.name} is fixed at batch {model.fixed_batch}; export it with a dynamic batch"
            )
        training = given.get("training", False)
        if training and cls.generating:
            raise BadInput("generating text is inference; for training ask with --workload transformer")
        if training and model.origin == "onnx":
            raise BadInput("an ONNX file is for inference; for training give a name or a torch.nn.Module")
        return cls(model.shape, batch, training, model.trained_in, model=model)

    @classmethod
    def parameters_of_sample(cls, shapes: Sequence[Shape]) -> dict[str, Any]:
        """Return {}: what a sample's shapes imply depends on the model, so `create` works it out."""
        return {}

    @property
    def operations(self) -> float:
        """The operations of all layers over the batch, tripled for training."""
        forward = self.batch * sum(layer.operations * layer.repeats for layer in self.model.layers)
        return max(forward, self.batch) * (3 if self.training else 1)

    @property
    def operand_shapes(self) -> tuple[Shape, ...]:
        """The shape of each of the model's inputs, with the batch in front."""
        return tuple((self.batch, *given.shape) for given in self.model.inputs)

    @property
    def output_shape(self) -> Shape:
        """The batch by the number of values that the last layer puts out."""
        return self.batch, math.ceil(self.model.layers[-1].outputs) if self.model.layers else 1

    @property
    def uses_matrix_units(self) -> bool:
        """True, as a model's work is taken to be mostly matrix products and convolutions."""
        return True

    @property
    def safe_max_abs(self) -> float:
        """FP16's largest value, as no tighter bound is known for a whole model."""
        return FP16_MAX

    def largest_output(self, max_abs: float) -> float:
        """Return infinity, as a model's outputs have no known bound."""
        return math.inf

    def fp16_scale(self, input_max: float, output_max: float) -> None:
        """Return None, since a network is not linear and its input cannot be scaled."""

    def expected_error(self, precision: str) -> float:
        """Return a typical error. For image networks we measured one to five times the unit roundoff."""
        if precision == "int8" and not (self.convolutional or self.generating):
            return 0.2  # A few large activations set each scale. We have measured 0.16 and more.
        if precision in QUANTISED:
            return 0.05 if PRECISIONS[precision].bits == 8 else 0.2  # Guesses.
        return (15 if precision == "fp32" else 2) * unit_roundoff(precision)

    @property
    def structure(self) -> Structure | None:
        """The structure of a language model that generates text, unless it is ONNX or has an encoder."""
        return self.model.structure

    @property
    def is_packed(self) -> bool:
        """Whether it is a GGUF file or a quantised checkpoint, which few runtimes read."""
        return bool(self.structure and self.structure.scheme)

    @property
    def tokens(self) -> int:
        """The number of tokens that one call takes in."""
        return self.batch * (1 if self.decoding else self.shape[0])

    def comes_in(self, setting: Setting) -> bool:
        """Return whether the checkpoint is already quantised in the scheme of this setting."""
        given = self.structure and self.structure.scheme
        return bool(given and given.precision == setting.precision and given.name in setting.options)

    def scheme_of(self, setting: Setting) -> Scheme | None:
        """Return the quantisation scheme that a language model has under this setting, if any."""
        if not self.structure or self.comes_in(setting):
            return self.structure and self.structure.scheme
        from precadvisor.catalog.facts.checkpoints import find_scheme

        return find_scheme(setting.precision, *setting.options)

    def is_on_request(self, setting: Setting) -> bool:
        """Return whether the setting's weight format is a candidate only if the user names its precision."""
        return bool((scheme := self.scheme_of(setting)) and scheme.on_request and not self.comes_in(setting))

    def nearest_scheme(self, setting: Setting) -> Scheme:
        """Return the quantisation scheme whose published accuracy best represents this setting."""
        from precadvisor.catalog.facts.checkpoints import plain_scheme

        return self.scheme_of(setting) or plain_scheme(setting.precision, "weight_only" in setting.options)

    def bits(self, setting: Setting) -> Bits:
        """Return a function that gives each matrix's bits per weight under this setting.

        Without a quantisation scheme, the embeddings, the output head and any image or audio encoders keep at
        least 16 bits.
        """
        if self.comes_in(setting):
            return lambda matrix: matrix.bits
        if scheme := self.scheme_of(setting):
            return lambda matrix: matrix.bits_in(scheme)
        bits = PRECISIONS[setting.precision].bits
        return lambda matrix: max(bits, 16) if matrix.part in ("head", "embedding", "tower") else bits

    def bytes_per_weight(self, setting: Setting) -> float:
        """Return the bytes that a call reads, per weight that one token uses."""
        if not self.structure:
            return PRECISIONS[setting.precision].bytes
        read = self.structure.bytes_read(self.bits(setting), self.tokens)
        return read / max(self.structure.active_parameters, 1)

    def phase(self, tokens: int, *, decoding: bool) -> Network:
        """Return the same model and batch, decoding in a context of `tokens`, or reading such a prompt."""
        from precadvisor.workloads.models.layout import generating_layers

        assert self.structure
        layers = generating_layers(self.structure, tokens, decoding=decoding)
        model = self.model._replace(shape=(tokens,), layers=layers)
        return (LlmDecode if decoding else LlmPrefill)(
            (tokens,), self.batch, False, self.trained_in, model=model
        )

    def weight_bytes(self, precision: str) -> int:
        """Return the memory for the weights, with gradients and optimiser state when training."""
        each = _TRAINING_BYTES_PER_WEIGHT if self.training else PRECISIONS[precision].bytes
        return round(self.model.parameters * each)

    def cache_bytes(self, precision: str) -> int:
        """Return the size of the KV cache, which stays in 16 bits when the weights are quantised."""
        each = max(2, PRECISIONS[precision].bytes)
        if self.structure:
            return self.batch * self.structure.cache_bytes(self.shape[0], each)
        if not self.decoding:
            return 0
        return round(self.model.cache_values * self.shape[0] * self.batch * each)

    def activation_bytes(self, precision: str) -> int:
        """Estimate the peak memory for intermediate results."""
        each = PRECISIONS[precision].bytes
        if not self.structure:
            return round(self.batch * self._live_values * each)
        # The cache is counted apart, and runtimes read a long prompt in pieces.
        widest = max((m.inputs + m.outputs for m in self.structure.matrices() if m.last), default=0)
        return round(min(self.tokens, _LONGEST_PIECE) * 2 * widest * max(each, 2))

    @cached_property
    def _live_values(self) -> float:
        """The peak number of intermediate values held for one item of the batch."""
        layers = self.model.layers
        if self.training:  # Autograd keeps about two results for each layer that computes.
            return 2 * sum(layer.outputs * layer.repeats for layer in layers if layer.operations)
        return max((layer.inputs + layer.outputs for layer in layers), default=0)

    def memory(self, precision: str) -> int:
        """Return the bytes for the weights, the KV cache and the activations."""
        return self.weight_bytes(precision) + self.cache_bytes(precision) + self.activation_bytes(precision)

    def part(self, fraction: float) -> Network:
        """Return about this fraction of the batch, unless the model's batch size is fixed."""
        return self if self.model.fixed_batch else super().part(fraction)

    def describe(self) -> str:
        """Name the workload and the model, with its input size, its batch and whether it trains."""
        size = format_shape(self.shape)
        if len(self.shape) == 1:
            tokens = "1 token" if size == "1" else f"{size} tokens"
            size = f"a context of {size}" if self.decoding else tokens
        name = f"{self.model.name} ({self.model.part_timed})" if self.model.part_timed else self.model.name
        parts = [f"{self.name} {name}", size]
        if self.batch > 1:
            parts.append(f"batch {self.batch}")
        if self.training:
            parts.append("training")
        return ", ".join(filter(None, parts))

    def to_dict(self) -> dict[str, Any]:
        """Return the parameters as JSON values, with the model's name and digest."""
        return super().to_dict() | {"model": self.model.name, "model_digest": self.model.digest}


class Cnn(Network):
    """A convolutional network on a batch of images."""

    name = "cnn"
    default_shape = (224, 224)
    shape_meaning = "H×W"
    can_be_square = True
    typical_model = "resnet50"
    convolutional = True


class Transformer(Network):
    """A pass of a transformer over a batch of whole sequences."""

    name = "transformer"
    default_shape = (128,)
    shape_meaning = "tokens"
    typical_model = "bert-base"


class LlmDecode(Network):
    """A language model generating one token for each sequence."""

    name = "llm-decode"
    default_shape = (512,)
    shape_meaning = "tokens of context"
    typical_model = "llama-3.2-1b"
    generating = decoding = True


class LlmPrefill(Network):
    """A language model reading its prompt."""

    name = "llm-prefill"
    default_shape = (512,)
    shape_meaning = "tokens of the prompt"
    typical_model = "llama-3.2-1b"
    generating = True
