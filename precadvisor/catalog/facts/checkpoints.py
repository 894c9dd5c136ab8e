"""Quantisation schemes of language models, and the tensor names in their checkpoints."""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from precadvisor.core.resources import DATABASE, read_toml

_TOP1_PER_ROOT_KL = 0.45


class Scheme(NamedTuple):
    """A way to store a language model's weights, with its size and quality. See schemes.toml."""

    name: str
    precision: str
    form: str
    bits: float
    kl: float
    top1: float
    head_bits: float = 16
    embedding_bits: float = 16
    uneven_bits: Sequence[float] = ()
    computes_from: str | None = None
    runs_from: str = "7.5"
    slow: bool = False
    on_request: bool = False
    converts: bool = True  # Whether llama.cpp can make a GGUF file from the checkpoint that is in it.


class Place(NamedTuple):
    """The part and layer of a model that a tensor's name refers to. What the name leaves open is None."""

    part: str | None
    layer: int | None
    last: bool | None  # Whether it is the matrix that ends its part.


@cache
def schemes() -> tuple[Scheme, ...]:
    """Return every weight format in schemes.toml, such as Q4_K_M or W4A16."""
    return tuple(
        Scheme(**{"form": group["form"], "top1": _TOP1_PER_ROOT_KL * math.sqrt(row["kl"]), **row})
        for group in read_toml(DATABASE / "schemes.toml")["source"]
        for row in group["schemes"]
    )


def find_scheme(precision: str, *names: str) -> Scheme | None:
    """Return the first weight format in that precision that has one of the names, or None."""
    return next((each for each in schemes() if each.precision == precision and each.name in names), None)


def plain_scheme(precision: str, weight_only: bool) -> Scheme:
    """Return the weight format of a model that is cast or quantised to the precision as it loads.

    For 8 bits, `weight_only` gives W8A16 in place of W8A8.
    """
    name = "W8A16" if weight_only else "W8A8"
    precision = {"fp64": "fp32", "tf32": "fp16"}.get(precision, precision)
    return find_scheme(precision, name, "W4A16") or next(s for s in schemes() if s.precision == precision)


def gguf_scheme(name: str, bits: float) -> Scheme:
    """Return the size and quality figures of a GGUF type, such as Q4_K_M.

    An unlisted type gets those of the type that is nearest to `bits` per weight.
    """
    if name.startswith("F8_"):  # By size it would pass for 8-bit integers.
        return plain_scheme("fp8", weight_only=True)._replace(name=name, form="gguf")
    known = [scheme for scheme in schemes() if scheme.form == "gguf" or scheme.precision == "fp4"]
    nearest = min(known, key=lambda each: (each.name != name, each.form != "gguf", abs(each.bits - bits)))
    return nearest._replace(name=name, form="gguf")


def gguf_facts() -> dict[str, Any]:
    """Return the constants of the GGUF file format, such as its tensor types, from checkpoints.toml."""
    facts: dict[str, Any] = read_toml(DATABASE / "checkpoints.toml")["gguf"]
    return facts


def place_of(name: str) -> Place:
    """Return the model component ("attention", "mlp" and so on) and layer number of a tensor's name.

    `name` may also be a regular expression for names. It is only searched for words, because running a user's
    regular expression could take for ever.
    """
    text = _plain(name)
    layer = re.search(_names()["layer"], text)
    part, last = _part_of(re.sub(r"\.\d+", ".0", text))
    return Place(part, int(layer[1]) if layer else None, last)


def places_under(name: str) -> list[Place]:
    """Return the model components, such as "attention" or "mlp", that a module's name or a regex covers.

    Each has the layer number in the name, if any. ".*attn.*" covers both ordinary and linear attention.
    """
    place, text = place_of(name), _plain(name)
    inner = [part for part, pattern in _names()["inner_parts"] if re.search(pattern, text)]
    return [place._replace(part=part) for part in (place.part, *inner) if part or place.layer is not None]


def picks_layers(name: str) -> bool:
    """Return whether a pattern of module names selects only some layers, and we cannot tell which."""
    part, layer, _ = place_of(name)
    if layer is not None or part in ("draft", "tower", "small"):
        return False
    return bool(re.search(_names()["some_layers"], _plain(name)))


def _plain(name: str) -> str:
    """Put a module's name or regex in lower case, without backslashes or a prefix such as "re:"."""
    return re.sub(r"^(re|[+-]):", "", name[:300].lower().replace("\\", ""))


@cache
def _part_of(text: str) -> tuple[str | None, bool | None]:
    """Return a tensor name's model component, such as "mlp", and whether it is its output projection.

    Either is None if the name does not show it.
    """
    names = _names()
    part = next((part for part, pattern in names["parts"] if re.search(pattern, text)), None)
    first, last = (bool(re.search(names[side], text)) for side in ("first_matrices", "last_matrix"))
    return part, None if first == last else last


def _names() -> dict[str, Any]:
    """Return the patterns for tensor names from checkpoints.toml."""
    names: dict[str, Any] = read_toml(DATABASE / "checkpoints.toml")["names"]
    return names
