"""The description of a model that every reader produces."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from precadvisor.core.errors import BadInput
from precadvisor.core.units import format_shape
from precadvisor.workloads.base import Shape
from precadvisor.workloads.metric import Metric
from precadvisor.workloads.sample import Sample

if TYPE_CHECKING:
    from precadvisor.workloads.models.structure import Structure

DEFAULT_IMAGE = (224, 224)
DEFAULT_TOKENS = 128
DEFAULT_CONTEXT = 512


class LayerWork(NamedTuple):
    """The data and arithmetic of one library call, for one item of the batch."""

    # "convolution", "depthwise", "product", "attention", "pointwise" (which a compiler fuses with its
    # neighbour) or "copy" (which it cannot).
    kind: str
    inputs: float  # Values read, not counting weights.
    outputs: float
    operations: float = 0
    weights: float = 0
    repeats: int = 1


def pointwise(values: float, operands: int = 1, repeats: int = 1) -> LayerWork:
    """Describe a pointwise layer that reads `operands` arrays of `values` elements, and writes one."""
    return LayerWork("pointwise", operands * values, values, repeats=repeats)


class Input(NamedTuple):
    """One argument of a model."""

    name: str | None  # None for a positional argument.
    shape: Shape  # Without the batch axis.
    dtype: str = "float32"  # As NumPy names it.


class Recipe(NamedTuple):
    """Instructions for a worker to build or load the model."""

    package: str  # torchvision, timm, transformers, cloudpickle or onnx
    argument: str | bytes  # A name, a configuration in JSON, a pickle or a path.


class Original:
    """A weak reference to the user's own module. A copy of it in another process refers to nothing."""

    def __init__(self, module: object = None) -> None:
        """Keep a weak reference to the user's torch module, if one is given."""
        self._reference = None if module is None else weakref.ref(module)

    def get(self) -> Any:
        """Return the module, or None if it is gone or belongs to another process."""
        return self._reference() if self._reference else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as an empty reference, without the module."""
        return Original, ()


@dataclass(frozen=True, eq=False)
class Held:
    """What is known of a transformers network that is raced as its pipeline or other holder calls it."""

    metric: Metric  # The one that suits its task.
    generates: bool  # Whether a call is a whole `generate`.
    encoder_is_raced: bool  # Whether other runtimes may run its encoder, under `generate` in PyTorch.
    has_head: bool  # Whether its first output is a SentenceTransformer's embeddings.
    sizes_vary: bool  # Whether each call has its own length, as for texts.
    judged_on: str  # Such as "8 of your 20 images".
    built_in: bool  # Whether those inputs are ours.
    network: Original
    processors: Sequence[Any]  # For a saved folder.

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the processors, as a worker would have to import transformers for them."""
        return {**vars(self), "processors": ()}


@dataclass(frozen=True, eq=False)
class Objective:
    """The loss and the optimiser of a training step."""

    pickled: bytes  # Both of them, for a worker.
    digest: str
    has_loss: bool  # Without one, the model must return its own.
    target: str | None  # The target's key, if batches are dicts.
    fuses: bool  # Whether the optimiser has a fused kernel.
    reference: str  # The precision that gradients are held to: "fp64" for a model in it, and else "fp32".
    loss: Any  # The user's own objects, which stay in their process.
    optimizer: Any

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the user's own objects, which may refer to their model."""
        return {**vars(self), "loss": None, "optimizer": None}


class Model(NamedTuple):
    """A model's layers, size and inputs, and how to build it."""

    name: str
    origin: str  # "typical", "name", "config", "gguf", "onnx" or "module"
    shape: Shape
    layers: tuple[LayerWork, ...]
    parameters: float
    cache_values: int = 0  # Keys and values kept for each token.
    vocabulary: int = 0
    inputs: tuple[Input, ...] = ()
    fixed_batch: int | None = None
    stored_in: str = "fp32"
    trained_in: str | None = None
    runs_in_fp16: bool = False  # Known to work in FP16, although it was trained in BF16.
    digest: str | None = None
    recipe: Recipe | None = None
    obstacle: str | None = None  # Why there is no recipe.
    structure: "Structure | None" = None  # Set for a language model that generates text.
    weight_files: tuple[str, ...] = ()  # The external data of an ONNX file, relative to its folder.
    original: Original | None = None
    part_timed: str | None = None  # What one call covers, if that is not the whole model.
    held: Held | None = None
    in_ollama: bool = False  # Whether its name is one of Ollama's tags.
    weights_hint: str | None = None  # Why a folder's or a Hub id's own weights are not used.
    objective: Objective | None = None  # Set for a training step, unless the model is only named.

    @property
    def generates(self) -> bool:
        """Whether one call is a whole `generate`, which runs in PyTorch."""
        return bool(self.held and self.held.generates)

    @property
    def encoder_is_raced(self) -> bool:
        """Whether it is an encoder-decoder model whose encoder is also timed outside PyTorch."""
        return bool(self.held and self.held.encoder_is_raced)

    @property
    def sizes_vary(self) -> bool:
        """Whether its calls will each have another size, so that a build for one size is of no use."""
        return bool(self.held and self.held.sizes_vary)

    @property
    def judged_outputs(self) -> int | None:
        """How many of the model's outputs, from the first on, the error is measured on. None means all."""
        return 1 if self.held and self.held.has_head else None

    @property
    def has_weights(self) -> bool:
        """Whether the model has real weights. Otherwise a trial runs on random ones."""
        return self.origin in ("onnx", "module", "gguf")

    @property
    def path(self) -> str | None:
        """The path of the model's ONNX file, if it came from one."""
        return str(self.recipe.argument) if self.recipe and self.origin == "onnx" else None


class ModelUse(NamedTuple):
    """How the question wants the model to be run."""

    shape: Shape | None
    sample: Sample
    convolutional: bool
    decoding: bool
    prefill: bool = False
    training: bool = False

    @property
    def generating(self) -> bool:
        """Whether the model generates text, either decoding or reading the prompt."""
        return self.decoding or self.prefill

    def agreed_shape(self, implied: Shape, by: str) -> Shape:
        """Return `implied`, or raise `BadInput` if the user gave another shape. `by` names its source."""
        if self.shape not in (None, implied):
            given = format_shape(self.shape or ())
            raise BadInput(f"{by} implies shape {format_shape(implied)}, not {given}; leave shape out")
        return implied

    def shape_or(self, default: Shape) -> Shape:
        """Return the sample's shape, or else the shape that the user gave, or else `default`."""
        return (
            self.agreed_shape(shape_of(self.sample[0].shape), "the sample")
            if self.sample
            else self.shape or default
        )


def shape_of(batch: Shape) -> Shape:
    """Return the height and width from an image batch's shape, or the length from a sequence batch's."""
    return batch[-2:] if len(batch) >= 4 else batch[1:2] or (1,)


def total_weights(layers: Iterable[LayerWork]) -> float:
    """Count the weights in all the layers."""
    return sum(layer.weights * layer.repeats for layer in layers)


def total_operations(layers: Iterable[LayerWork]) -> float:
    """Count the arithmetic operations in all the layers, for one item of the batch."""
    return sum(layer.operations * layer.repeats for layer in layers)


def with_recipe(model: Model, recipes: Iterable[Recipe]) -> Model:
    """Attach to the model the first way to build it whose package, such as timm, is installed.

    If there is none, attach the reason that it cannot be built.
    """
    recipes = list(recipes)
    if not recipes:
        return model._replace(obstacle="we know only its sizes, and cannot build it")
    if usable := next((recipe for recipe in recipes if find_spec(recipe.package)), None):
        return model._replace(recipe=usable)
    return model._replace(obstacle=f"building it needs {' or '.join(recipe.package for recipe in recipes)}")
