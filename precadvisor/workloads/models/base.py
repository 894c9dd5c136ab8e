"""What is known of a model, wherever it came from."""

import weakref
from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from precadvisor.core.errors import BadInput
from precadvisor.core.units import format_shape
from precadvisor.workloads.base import Shape
from precadvisor.workloads.sample import Sample

if TYPE_CHECKING:
    from precadvisor.workloads.models.structure import Structure

DEFAULT_IMAGE = (224, 224)
DEFAULT_TOKENS = 128
DEFAULT_CONTEXT = 512


class LayerWork(NamedTuple):
    """One call of a library, for one item of the batch."""

    # "convolution", "depthwise", "product", "attention", "pointwise" (which a compiler fuses with its
    # neighbour) or "copy" (which it cannot).
    kind: str
    inputs: float  # Values read, weights apart.
    outputs: float
    operations: float = 0
    weights: float = 0
    repeats: int = 1


def pointwise(values: float, operands: int = 1, repeats: int = 1) -> LayerWork:
    return LayerWork("pointwise", operands * values, values, repeats=repeats)


class Input(NamedTuple):
    name: str | None  # None for a positional argument.
    shape: Shape  # Of one item.
    dtype: str = "float32"  # As NumPy names it.


class Recipe(NamedTuple):
    """How a worker gets the model."""

    package: str  # torchvision, timm, transformers, cloudpickle or onnx
    argument: str | bytes  # A name, a configuration in JSON, a pickle or a path.


class Original:
    """A weak reference to the user's own module. A copy of it in another process refers to nothing."""

    def __init__(self, module: object = None) -> None:
        self._reference = None if module is None else weakref.ref(module)

    def get(self) -> Any:
        return self._reference() if self._reference else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Original, ()


class Model(NamedTuple):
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
    runs_in_fp16: bool = False  # Known to, although it was trained in BF16.
    digest: str | None = None
    recipe: Recipe | None = None
    obstacle: str | None = None  # Why there is no recipe.
    structure: "Structure | None" = None  # Of a language model that is asked to generate.
    weight_files: tuple[str, ...] = ()  # The external data of an ONNX file, relative to its folder.
    original: Original | None = None
    part_timed: str | None = None  # What one call covers, if that is not the whole model.

    @property
    def has_weights(self) -> bool:
        """Otherwise a trial runs on random ones."""
        return self.origin in ("onnx", "module", "gguf")

    @property
    def path(self) -> str | None:
        return str(self.recipe.argument) if self.recipe and self.origin == "onnx" else None


class Use(NamedTuple):
    """What the question says of how the model is run."""

    shape: Shape | None
    sample: Sample
    convolutional: bool
    decoding: bool
    prefill: bool = False

    @property
    def generating(self) -> bool:
        return self.decoding or self.prefill

    def agreed_shape(self, implied: Shape, by: str) -> Shape:
        if self.shape not in (None, implied):
            given = format_shape(self.shape or ())
            raise BadInput(f"{by} implies shape {format_shape(implied)}, not {given}; leave shape out")
        return implied

    def shape_or(self, default: Shape) -> Shape:
        return (
            self.agreed_shape(shape_of(self.sample[0].shape), "the sample")
            if self.sample
            else self.shape or default
        )


def shape_of(batch: Shape) -> Shape:
    """The height and width of a batch of images, or the length of a batch of sequences."""
    return batch[-2:] if len(batch) >= 4 else batch[1:2] or (1,)


def total_weights(layers: Iterable[LayerWork]) -> float:
    return sum(layer.weights * layer.repeats for layer in layers)


def total_operations(layers: Iterable[LayerWork]) -> float:
    return sum(layer.operations * layer.repeats for layer in layers)


def with_recipe(model: Model, recipes: Iterable[Recipe]) -> Model:
    """Takes the first whose package is installed."""
    recipes = list(recipes)
    if not recipes:
        return model._replace(obstacle="we know only its sizes, and cannot build it")
    if usable := next((recipe for recipe in recipes if find_spec(recipe.package)), None):
        return model._replace(recipe=usable)
    return model._replace(obstacle=f"building it needs {' or '.join(recipe.package for recipe in recipes)}")
