"""schemes.toml, checkpoints.toml and language_runtimes.toml."""

from re import Pattern
from typing import Literal

import pytest
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.resources import DATABASE, read_toml
from precadvisor.libraries import LIBRARIES
from tests.catalog.facts.schemas.common import Capability, Sourced, Strict, Text

Precision = Literal[tuple(PRECISIONS)]


class Scheme(Strict):
    name: Text
    precision: Precision
    bits: PositiveFloat
    kl: NonNegativeFloat
    top1: NonNegativeFloat = 0
    head_bits: PositiveFloat = 16
    embedding_bits: PositiveFloat = 16
    uneven_bits: tuple[PositiveFloat, PositiveFloat] | None = None
    computes_from: Capability | None = None
    runs_from: Capability | None = None
    slow: bool = False
    on_request: bool = False


class SchemeSource(Sourced):
    form: Literal["gguf", "hub"]
    schemes: list[Scheme]


class Schemes(Strict):
    source: list[SchemeSource]


class Names(Sourced):
    parts: list[tuple[Text, Pattern[str]]]
    inner_parts: list[tuple[Text, Pattern[str]]]
    last_matrix: Pattern[str]
    first_matrices: Pattern[str]
    layer: Pattern[str]
    some_layers: Pattern[str]


class Gguf(Sourced):
    types: dict[int, tuple[Text, PositiveInt, PositiveInt]]
    mixtures: dict[int, Text]
    window_patterns: dict[Text, PositiveInt]
    converted_methods: list[Text]


class Checkpoints(Strict):
    names: Names
    gguf: Gguf


class Row(Sourced):
    library: list[Literal[tuple(LIBRARIES)]] | None = None
    kind: list[Literal[LIBRARIES["llama.cpp"].kinds]] | None = None
    precision: list[Precision] | None = None
    integrated: list[bool] | None = None


class Memory(Row):
    reserved_bytes: PositiveFloat = 1
    reserved_share: PositiveFloat = 1
    runtime_bytes: PositiveFloat = 1
    table_on_host: bool = False


class Speed(Row):
    bandwidth: PositiveFloat = 1
    layer_seconds: PositiveFloat = 1
    own_peak: PositiveFloat = 1
    fp32_peak: PositiveFloat = 1
    uncertainty: tuple[PositiveFloat, PositiveFloat] = (1, 1)
    timed: bool = False


class Runtimes(Strict):
    memory: list[Memory]
    speed: list[Speed]


@pytest.mark.parametrize(
    ("name", "schema"), [("schemes", Schemes), ("checkpoints", Checkpoints), ("language_runtimes", Runtimes)]
)
def test_the_table_fits_its_schema(name, schema):
    assert schema.model_validate(read_toml(DATABASE / f"{name}.toml"))
