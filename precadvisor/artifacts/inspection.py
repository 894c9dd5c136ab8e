"""What `inspect` returns, whatever the kind of file."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from precadvisor.core.plain import Headlined, Plain
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.results import Finding
from precadvisor.core.units import join_words, printable

_MOST_ACCURATE_FIRST = tuple(PRECISIONS)
ARITHMETIC = ("matrix", "compute")


@dataclass(frozen=True, kw_only=True)
class Layer(Plain):
    """A layer of an engine, a node of a model or a function of a library."""

    name: str
    type: str
    role: str  # "matrix" (convolutions and products), "compute", "reformat" (with casts) or "other"
    precision: str | None = None  # The precision of its arithmetic.
    inferred: bool = False  # The file suggests this precision, but does not state it.
    tensor_cores: bool | None = None
    tactic: str | None = None
    seconds: float | None = None
    instructions: int | None = None  # The number of arithmetic instructions in a function.
    note: str | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Inspection(Headlined):
    """What precision one file runs in."""

    kind: str  # "tensorrt-layers", "tensorrt-log", "onnx", "elf", "gguf" or "safetensors"
    headline: str
    dominant_precision: str | None
    share: Mapping[str, float]  # Largest first; adds up to 1.
    share_of: str  # "time", "layers", "matrix layers", "instructions" or "weights"
    inferred: bool = False  # Most of the dominant share is inferred.
    tensor_core_share: float | None = None
    reformat_time_share: float | None = None
    fp16_arithmetic: str | None = None  # For compiled code: "native", "emulated" or "mixed".
    layers: tuple[Layer, ...]
    findings: tuple[Finding, ...]


def shares(weights: Iterable[tuple[str | None, float]]) -> dict[str, float]:
    """Sum the weights by precision, and return each precision's fraction, largest first.

    A tie goes to the more accurate precision, so that `--expect fp16` needs a clear lead.
    """
    totals: dict[str, float] = {}
    for precision, weight in weights:
        if precision and weight > 0:
            totals[precision] = totals.get(precision, 0) + weight
    order = sorted(totals, key=lambda precision: (-totals[precision], _MOST_ACCURATE_FIRST.index(precision)))
    return {precision: totals[precision] / sum(totals.values()) for precision in order}


def dominant(share: Mapping[str, float]) -> str | None:
    """Return the first precision of a mapping sorted by largest share first, or None if it is empty."""
    return next(iter(share), None)


def mostly_inferred(precision: str | None, weighted: Iterable[tuple[Layer, float]]) -> bool:
    """Return whether the layers in `precision` mostly had it inferred, and not stated by the file.

    Each layer counts by the number paired with it.
    """
    return sum(w if layer.inferred else -w for layer, w in weighted if layer.precision == precision) > 0


def percent(fraction: float) -> str:
    """Format a fraction as a percentage, without rounding it to 0% or 100%."""
    if 0 < fraction < 0.01 or 0.99 < fraction < 1:
        return "<1%" if fraction < 0.5 else ">99%"
    return f"{fraction:.0%}"


def count(number: int, noun: str) -> str:
    """Format a number with a noun in the singular or plural, as in "3 layers"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def clean(name: str) -> str:
    """Make a name from a file safe to print, and limit its length."""
    name = name[:1000]
    return name.strip() if name.isprintable() else printable(name)


def shorten(name: str, width: int = 60) -> str:
    """Shorten a name by cutting out its middle, since generated names often differ only at the end."""
    half = (width - 3) // 2
    return name if len(name) <= width else f"{name[:half]}...{name[-half:]}"


def name_layers(layers: Sequence[Layer]) -> str:
    """List the first three layers' names for a message, and say how many more there are."""
    names = [f"'{shorten(layer.name)}'" for layer in layers[:3]]
    return join_words([*names, f"{len(layers) - 3:,} more"] if len(layers) > 3 else names)
