"""What running a language model takes. The head of language_runtimes.toml explains the fields."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from precadvisor.core.resources import DATABASE, read_toml


class Conditions(NamedTuple):
    """The properties of a case that select rows of language_runtimes.toml."""

    library: str
    kind: str
    precision: str
    integrated: bool


class MemoryUse(NamedTuple):
    """The memory that a runtime needs beyond the model's weights and cache."""

    reserved_bytes: float
    reserved_share: float
    runtime_bytes: float
    table_on_host: bool = False


class Speed(NamedTuple):
    """The shares of a device's bandwidth and peaks that a runtime reaches, and their uncertainty."""

    bandwidth: float
    layer_seconds: float
    own_peak: float
    fp32_peak: float
    uncertainty: Sequence[float]
    timed: bool


def _figures(table: str, conditions: Conditions, names: Sequence[str]) -> dict[str, Any]:
    """Read the fields `names` from the rows of a language_runtimes.toml table that fit the conditions.

    Later rows override earlier ones.
    """
    rows, asked = read_toml(DATABASE / "language_runtimes.toml")[table], conditions._asdict().items()
    holding = [row for row in rows if all(value in row.get(name, [value]) for name, value in asked)]
    return {name: row[name] for row in holding for name in names if name in row}


def memory_use(conditions: Conditions) -> MemoryUse:
    """Look up how much memory an LLM runtime, such as llama.cpp, needs beyond the weights and KV cache."""
    return MemoryUse(**_figures("memory", conditions, MemoryUse._fields))


def speed(conditions: Conditions) -> Speed | None:
    """Look up an LLM runtime's speed figures in language_runtimes.toml, or return None if it has none."""
    figures = _figures("speed", conditions, Speed._fields)
    return Speed(**figures) if figures else None
