"""Well-known models. The head of models.toml says what each field means."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from precadvisor.core.resources import DATABASE, read_toml


class Convolution(NamedTuple):
    """One convolution in a block of a CNN."""

    kernel: int
    width: float = 1
    expand: float | None = None
    depthwise: bool = False


class Block(NamedTuple):
    """The layers that a stage of a CNN repeats."""

    convolutions: Sequence[Convolution] = ()
    pointwise: int = 2
    residual: bool = False
    projects: bool = False


class Stage(NamedTuple):
    """A run of identical blocks in a CNN."""

    block: str
    channels: int
    repeats: int
    stride: float


class Outline(NamedTuple):
    """The stages and classifier of a family of CNNs."""

    stages: Sequence[Stage]
    classifier: Sequence[int] = ()
    approximate: bool = False


class KnownCnn(NamedTuple):
    """A convolutional network that can be asked for by name."""

    name: str
    outline: str
    million_parameters: float
    gmacs: float
    source: str
    aliases: Sequence[str] = ()
    size: int = 224
    width: float = 1
    repeats: Sequence[int] = ()
    builders: Mapping[str, str] = {}
    config: Mapping[str, Any] = {}
    part_timed: str | None = None
    confirmed: bool = True


class KnownTransformer(NamedTuple):
    """A transformer that can be asked for by name."""

    name: str
    million_parameters: float
    config: Mapping[str, Any]
    source: str
    aliases: Sequence[str] = ()
    buildable: bool = True
    runs_in_fp16: bool = False
    confirmed: bool = True


class ConfigTerms(NamedTuple):
    """The keys and values that are understood in a Hugging Face config.json."""

    keys: Mapping[str, Sequence[str]]
    decoders: Sequence[str]
    shared_keys: Sequence[str]
    structural_keys: str
    harmless_keys: str
    activations: str
    layer_kinds: Mapping[str, Sequence[str]]
    defaults: Mapping[str, Mapping[str, Any]]
    convolutional_blocks: Mapping[str, str]
    same_size_endings: Sequence[str]
    source: str
    confirmed: bool = True


def _table() -> dict[str, Any]:
    """Read models.toml."""
    return read_toml(DATABASE / "models.toml")


@cache
def known_models() -> tuple[KnownCnn | KnownTransformer, ...]:
    """Return the database's models: the CNNs, and then the transformers."""
    cnns = (KnownCnn(**row) for row in _table()["cnn"])
    return (*cnns, *(KnownTransformer(**row) for row in _table()["transformer"]))


def block_named(name: str) -> Block:
    """Look up a CNN building block and its convolutions in models.toml, by name."""
    row = _table()["block"][name]
    return Block(**row | {"convolutions": [Convolution(**conv) for conv in row.get("convolutions", ())]})


def outline_named(name: str) -> Outline:
    """Look up the approximate sequence of stages of a CNN family in models.toml, by name."""
    row = _table()["outline"][name]
    return Outline(**row | {"stages": [Stage(*stage) for stage in row["stages"]]})


@cache
def config_terms() -> ConfigTerms:
    """Return the keys and values of a Hugging Face config.json that precadvisor understands."""
    return ConfigTerms(**_table()["terms"])
