"""The form of database/cpus.toml, cpu_flags.toml and cpu_numbering.toml."""

import re
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, RootModel

from tests.catalog.facts.schemas.common import Sourced, Strict

_Rates = dict[Literal["fp64", "fp32", "fp16", "bf16", "int8"], PositiveFloat]
_Share = Annotated[float, Field(gt=0, lt=1)]
_Gigahertz = Annotated[float, Field(gt=0.1, lt=7)]
_CoreId = Annotated[str, Field(pattern=r"^(0x[0-9a-f]{2}:0x[0-9a-f]{3}|[A-Za-z]+:\d+:\d+(-\d+)?)$")]


class Flag(Strict):
    gives: list[Literal["fp16_convert", "fp16_arithmetic", "bf16", "int8_dot", "amx"]] = []
    llvm: str | None = None
    hwcap: tuple[Literal[1, 2], Annotated[int, Field(ge=0, lt=64)]] | None = None
    sysctl: list[str] = []
    windows: PositiveInt | None = None
    always: bool = False


class Architecture(Sourced):
    flags: dict[str, Flag]


class Flags(RootModel[dict[str, Architecture]]):
    pass


class Core(Sourced):
    name: str
    aliases: list[str] = []
    architecture: str
    ids: list[_CoreId] = []
    flags: list[str]
    vector: _Rates
    matrix: _Rates = {}
    ghz: _Gigahertz
    cores: PositiveInt
    gb_per_second: PositiveFloat
    thread_gb_per_second: PositiveFloat


class Chip(Sourced):
    name: str
    aliases: list[str] = []
    clusters: Annotated[list[tuple[str, PositiveInt, _Gigahertz]], Field(min_length=1)]
    gb_per_second: PositiveFloat
    memory_sizes_gb: list[PositiveFloat] = []


class Emulation(Sourced):
    fp16_converted: _Share
    fp16_in_software: _Share
    bf16: _Share


class Cpus(Strict):
    emulation: Emulation
    flag_sets: dict[str, list[str]]
    core: list[Core]
    chip: list[Chip]


class Design(Strict):
    pattern: re.Pattern[str]
    core: str
    vector_share: _Share | None = None
    threads: PositiveInt = 1


class Size(Strict):
    pattern: re.Pattern[str]
    cores: PositiveInt


class Platform(Strict):
    pattern: re.Pattern[str]
    ghz: _Gigahertz
    gb_per_second: PositiveFloat | None = None


class Numbering(Sourced):
    words: list[str]
    form: re.Pattern[str]
    design: list[Design]
    size: list[Size]
    platform: list[Platform]
