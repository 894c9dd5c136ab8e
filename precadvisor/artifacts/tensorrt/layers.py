"""Works out the precision of a TensorRT layer from its kernel's name, or else from its tensors."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from precadvisor.artifacts.inspection import Layer, clean
from precadvisor.core.errors import BadInput
from precadvisor.core.resources import DATABASE, read_toml

MOST_LAYERS = 200_000
INDEX = "index"  # Integers and booleans that carry shapes, indices or masks.
OPAQUE = "fused subgraph; its inside may differ"
STORAGE_ONLY = "fp16 tensors, fp32 arithmetic"

_NAMES = read_toml(DATABASE / "tensorrt_names.toml")
_TYPE_WORDS: dict[str, str] = {word: name for name, words in _NAMES["tensor_types"].items() for word in words}
_KERNEL_WORDS = {str(name): re.compile(word) for name, word in _NAMES["kernel_precisions"].items()}
_TENSOR_CORE_WORD = re.compile(_NAMES["tensor_core_kernel"])
_ORDINARY_CORE_WORD = re.compile(_NAMES["ordinary_core_kernel"])
_MATRIX_TYPE = re.compile(_NAMES["matrix_layer"])
# The compiler behind newer engines names its kernels after their operations.
_ONLY_MOVES = re.compile(r"__myl_(Cast|Move|Tran|Resh)+(_|$)")


class EngineTensor(NamedTuple):
    """An input or output of a layer."""

    type: str | None  # A precision, INDEX, or None where the file gives none that we know.
    elements: int


class RawLayer(NamedTuple):
    """A layer as the layer information or the build log describes it."""

    name: str
    type: str
    inputs: Sequence[EngineTensor]
    outputs: Sequence[EngineTensor]
    weights: str | None = None
    tactic: str | None = None


def check_layer_count(layers: int) -> None:
    """Raise `BadInput` if there are too many layers to read."""
    if layers > MOST_LAYERS:
        raise BadInput(f"it has more layers than the limit of {MOST_LAYERS:,}")


def type_in(description: str) -> str | None:
    """Find the data type named in text such as 'Channel major FP16 format where channel % 8 == 0'."""
    text = description[:200].lower()
    if "n/a" in text:
        return None
    return next((_TYPE_WORDS[word] for word in re.findall(r"[a-z0-9]+", text) if word in _TYPE_WORDS), None)


def operand(description: str, dimensions: Iterable[int]) -> EngineTensor:
    """Build a tensor from the text that describes its type, and its dimensions."""
    # A negative size is dynamic.
    return EngineTensor(type_in(description), math.prod(min(max(size, 1), 2**32) for size in dimensions))


def classify_layer(raw: RawLayer) -> Layer:
    """Work out a layer's role and precision, and whether it uses tensor cores."""
    name, kind, tactic = clean(raw.name), clean(raw.type), clean(raw.tactic or "") or None
    role = _role(raw, kind.lower(), tactic or name)
    if role in ("reformat", "other"):
        ends = [side[0].type for side in (raw.inputs, raw.outputs) if side and side[0].type]
        note = " to ".join(ends) if role == "reformat" and len(set(ends)) == 2 else None
        return Layer(name=name, type=kind, role=role, tactic=tactic, note=note)

    words = (tactic or kind).lower().split("_")  # Version 7 gives the kernel's family as the layer's type.
    stored = _stored_precision(raw, role)
    tensor_cores = _uses_tensor_cores(words)
    stated = _kernel_precision(words)
    precision = stated or ("tf32" if stored == "fp32" and tensor_cores else stored)
    note = STORAGE_ONLY if (stored, stated) == ("fp16", "fp32") else None
    return Layer(
        name=name,
        type=kind,
        role=role,
        precision=precision,
        inferred=precision is not None and stated is None,
        tensor_cores=tensor_cores,
        tactic=tactic,
        note=OPAQUE if kind.lower() in _NAMES["fused_layers"] else note,
    )


def _role(raw: RawLayer, kind: str, kernel: str) -> str:
    """Classify a layer as "matrix", "compute", "reformat" or "other"."""
    if "reformat" in kind or _ONLY_MOVES.match(kernel):
        return "reformat"
    types = {tensor.type for tensor in (*raw.inputs, *raw.outputs)}
    if kind in _NAMES["idle_layers"] or (types == {INDEX} and kind not in _NAMES["fused_layers"]):
        return "other"
    return "matrix" if _MATRIX_TYPE.search(kind) or "_mha_" in kernel else "compute"


def _stored_precision(raw: RawLayer, role: str) -> str | None:
    """Return the dtype of a TensorRT layer's main input, or else of its weights, or else of its output.

    Outputs come last because INT8 kernels often write FP16 or FP32.
    """
    inputs, outputs = ([t for t in side if t.type not in (None, INDEX)] for side in (raw.inputs, raw.outputs))
    if inputs:  # A convolution's later inputs are residuals; elsewhere, small inputs are scales and biases.
        return (inputs[0] if role == "matrix" else max(inputs, key=lambda tensor: tensor.elements)).type
    if raw.weights not in (None, INDEX):
        return raw.weights
    return outputs[0].type if outputs else None


def _kernel_precision(words: Sequence[str]) -> str | None:
    """Return the precision that the words of a kernel's name state, if any."""
    for precision, pattern in _KERNEL_WORDS.items():
        if any(map(pattern.fullmatch, words)):
            return precision
    return "fp32" if words.count("f32f32") == 2 else None  # Once for storage, once for the arithmetic.


def _uses_tensor_cores(words: Sequence[str]) -> bool | None:
    """Return whether a kernel's name shows tensor cores, or None if it does not say."""
    if any(map(_ORDINARY_CORE_WORD.fullmatch, words)):
        return False
    return True if any(map(_TENSOR_CORE_WORD.fullmatch, words)) else None
