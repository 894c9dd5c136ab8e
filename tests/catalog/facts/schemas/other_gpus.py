"""other_architectures.toml."""

from re import Pattern
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from precadvisor.core.devices import OTHER_GPU_KINDS
from tests.catalog.facts.schemas.common import Precision, Share, Sourced, Strict, Text

Kind = Literal[OTHER_GPU_KINDS]
Gfx = Annotated[str, Field(pattern=r"^gfx\d{2,3}[0-9a-f]$")]


class Architecture(Sourced):
    name: Text
    kind: Kind
    gfx: Pattern[str] | None = None
    names: Pattern[str] | None = None
    like: Text
    torch: Text | None = None
    vector: dict[Precision, PositiveInt]
    matrix: dict[Precision, PositiveInt] = {}
    fp8_fnuz: bool = False
    attainable: Share
    unconfirmed: list[str] = []


class SharedMemory(Sourced):
    kind: Kind
    up_to_gib: PositiveFloat | None = None
    share: Share
    who: Text
    fix: Text


class Architectures(Strict):
    shared_memory: list[SharedMemory]
    brands: dict[Kind, Pattern[str]]
    code_names: dict[Pattern[str], Gfx]
    architecture: list[Architecture]
