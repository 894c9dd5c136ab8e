"""Language models' schemes, and the names in their files. The heads of the two tables explain the fields."""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from precadvisor.core.resources import DATABASE, read_toml

_TOP1_PER_ROOT_KL = 0.45


class Scheme(NamedTuple):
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
    """Where in a model a name points. What it leaves open is None."""

    part: str | None
    layer: int | None
    last: bool | None  # Whether it is the matrix that ends its part.


@cache
def schemes() -> tuple[Scheme, ...]:
    return tuple(
        Scheme(**{"form": group["form"], "top1": _TOP1_PER_ROOT_KL * math.sqrt(row["kl"]), **row})
        for group in read_toml(DATABASE / "schemes.toml")["source"]
        for row in group["schemes"]
    )


def find_scheme(precision: str, *names: str) -> Scheme | None:
    return next((each for each in schemes() if each.precision == precision and each.name in names), None)


def plain_scheme(precision: str, weight_only: bool) -> Scheme:
    """For weights that are rounded as they are loaded."""
    name = "W8A16" if weight_only else "W8A8"
    precision = {"fp64": "fp32", "tf32": "fp16"}.get(precision, precision)
    return find_scheme(precision, name, "W4A16") or next(s for s in schemes() if s.precision == precision)


def gguf_scheme(name: str, bits: float) -> Scheme:
    """One that is not in the table gets the figures of the nearest in size."""
    if name.startswith("F8_"):  # By size it would pass for 8-bit integers.
        return plain_scheme("fp8", weight_only=True)._replace(name=name, form="gguf")
    known = [scheme for scheme in schemes() if scheme.form == "gguf" or scheme.precision == "fp4"]
    nearest = min(known, key=lambda each: (each.name != name, each.form != "gguf", abs(each.bits - bits)))
    return nearest._replace(name=name, form="gguf")


def gguf_facts() -> dict[str, Any]:
    facts: dict[str, Any] = read_toml(DATABASE / "checkpoints.toml")["gguf"]
    return facts


def place_of(name: str) -> Place:
    """The name may be a pattern, which is only searched for words: running a user's could take for ever."""
    text = _plain(name)
    layer = re.search(_names()["layer"], text)
    part, last = _part_of(re.sub(r"\.\d+", ".0", text))
    return Place(part, int(layer[1]) if layer else None, last)


def places_under(name: str) -> list[Place]:
    """Those that a pattern covers: ".*attn.*" also matches linear attention."""
    place, text = place_of(name), _plain(name)
    inner = [part for part, pattern in _names()["inner_parts"] if re.search(pattern, text)]
    return [place._replace(part=part) for part in (place.part, *inner) if part or place.layer is not None]


def picks_layers(name: str) -> bool:
    """Whether a pattern is for some of the layers, in a way that we do not read."""
    part, layer, _ = place_of(name)
    if layer is not None or part in ("draft", "tower", "small"):
        return False
    return bool(re.search(_names()["some_layers"], _plain(name)))


def _plain(name: str) -> str:
    return re.sub(r"^(re|[+-]):", "", name[:300].lower().replace("\\", ""))


@cache
def _part_of(text: str) -> tuple[str | None, bool | None]:
    names = _names()
    part = next((part for part, pattern in names["parts"] if re.search(pattern, text)), None)
    first, last = (bool(re.search(names[side], text)) for side in ("first_matrices", "last_matrix"))
    return part, None if first == last else last


def _names() -> dict[str, Any]:
    names: dict[str, Any] = read_toml(DATABASE / "checkpoints.toml")["names"]
    return names
