"""models.toml and toolchains.toml."""

from re import Pattern
from typing import Literal

from pydantic import (
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from tests.catalog.facts.schemas.common import Capability, Sourced, Strict, Text

Config = dict[str, str | int | float | bool | list[int]]


class Terms(Sourced):
    keys: dict[str, list[Text]]
    decoders: list[Text]
    shared_keys: list[Text]
    structural_keys: Pattern[str]
    harmless_keys: Pattern[str]
    activations: Pattern[str]
    layer_kinds: dict[Literal["full", "sliding", "recurrent", "mlp", "moe"], list[Text]]
    defaults: dict[str, Config]
    convolutional_blocks: dict[str, Text]
    same_size_endings: list[Text]


class Convolution(Strict):
    kernel: PositiveInt
    width: PositiveFloat = 1
    expand: PositiveFloat | None = None
    depthwise: bool = False


class Block(Strict):
    convolutions: list[Convolution] = []
    pointwise: NonNegativeInt = 2
    residual: bool = False
    projects: bool = False


class Outline(Strict):
    stages: list[tuple[Text, NonNegativeInt, NonNegativeInt, PositiveFloat]]
    classifier: list[PositiveInt] = []
    approximate: bool = False


class _Known(Sourced):
    name: Text
    aliases: list[Text] = []
    million_parameters: PositiveFloat


class Cnn(_Known):
    outline: Text
    gmacs: PositiveFloat
    size: PositiveInt = 224
    width: PositiveFloat = 1
    repeats: list[PositiveInt] = []
    builders: dict[Literal["torchvision", "timm"], Text] = {}
    config: Config = {}
    part_timed: Text | None = None


class Transformer(_Known):
    config: Config
    buildable: bool = True
    runs_in_fp16: bool = False


class Models(Strict):
    terms: Terms
    block: dict[str, Block]
    outline: dict[str, Outline]
    cnn: list[Cnn]
    transformer: list[Transformer]

    @model_validator(mode="after")
    def _repeats_fill_the_outlines(self) -> "Models":
        for cnn in self.cnn:
            if len(cnn.repeats) != sum(stage[2] == 0 for stage in self.outline[cnn.outline].stages):
                raise ValueError(f"the repeats of {cnn.name} do not fill its outline")
        return self


class LastTensorrt(Sourced):
    capabilities: list[Capability]
    last: Text
    why: Text


class Level(Strict):
    needs: list[Text]
    gcc: Text
    mcpu: Text | None = None
    mabi: Text | None = None
    mattr: list[Text] = []


class Target(Sourced):
    triple: Text
    levels: list[Level]
    extensions: dict[str, tuple[Text, Text]] = {}

    @model_validator(mode="after")
    def _suits_every_cpu(self) -> "Target":
        if self.levels[-1].needs:
            raise ValueError("the last level must need nothing")
        return self


class Toolchains(Strict):
    tensorrt: list[LastTensorrt]
    target: dict[str, Target]
