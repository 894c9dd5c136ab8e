"""What is known of CPU flags, cores and chips."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from precadvisor.core.resources import DATABASE, read_toml


class Flag(NamedTuple):
    """A CPU flag: the features that it gives, and its name or number on each system."""

    gives: Sequence[str] = ()
    llvm: str | None = None
    hwcap: Sequence[int] = ()
    sysctl: Sequence[str] = ()
    windows: int | None = None
    always: bool = False


class Core(NamedTuple):
    """A design of core. Its clock, count and bandwidth are those of a typical chip."""

    name: str
    architecture: str
    flags: frozenset[str]
    vector: Mapping[str, float]  # Operations per clock, by precision.
    ghz: float
    cores: int
    gb_per_second: float
    thread_gb_per_second: float
    source: str
    matrix: Mapping[str, float] = {}
    aliases: Sequence[str] = ()
    ids: Sequence[str] = ()
    confirmed: bool = True


class Cluster(NamedTuple):
    """A number of identical cores at one clock."""

    core: Core
    cores: int
    ghz: float


class Chip(NamedTuple):
    """A processor product, made of clusters of cores."""

    name: str
    clusters: tuple[Cluster, ...]
    gb_per_second: float
    source: str
    aliases: Sequence[str] = ()
    memory_sizes_gb: Sequence[float] = ()  # Where memory is soldered on: the sizes that it is sold with.
    confirmed: bool = True


class Emulation(NamedTuple):
    """The rates of emulated precisions, as shares of the FP32 rate."""

    fp16_converted: float
    fp16_in_software: float
    bf16: float
    source: str


def _table() -> dict[str, Any]:
    """Read cpus.toml."""
    return read_toml(DATABASE / "cpus.toml")


@cache
def known_flags(architecture: str) -> dict[str, Flag]:
    """Return a CPU architecture's known feature flags, such as "avx2", by name. An unknown one has none."""
    rows = read_toml(DATABASE / "cpu_flags.toml").get(architecture, {}).get("flags", {})
    return {name: Flag(**row) for name, row in rows.items()}


def _expand(names: Sequence[str]) -> frozenset[str]:
    """Return the CPU feature flags in `names`, replacing the name of a set in cpus.toml by its flags."""
    sets = _table()["flag_sets"]
    return frozenset(flag for name in names for flag in (_expand(sets[name]) if name in sets else [name]))


@cache
def known_cores() -> dict[str, Core]:
    """Return the database's CPU cores by name, with their flags expanded."""
    return {row["name"]: Core(**row | {"flags": _expand(row["flags"])}) for row in _table()["core"]}


@cache
def known_chips() -> tuple[Chip, ...]:
    """Return the database's processor products, each with its groups of identical CPU cores."""

    def clusters(row: dict[str, Any]) -> tuple[Cluster, ...]:
        return tuple(Cluster(known_cores()[core], count, ghz) for core, count, ghz in row["clusters"])

    return tuple(Chip(**row | {"clusters": clusters(row)}) for row in _table()["chip"])


def emulation() -> Emulation:
    """Return the database's figures for how fast a CPU with no FP16 or BF16 arithmetic emulates it."""
    return Emulation(**_table()["emulation"])


def cores_with_id(identifier: str) -> list[Core]:
    """Return the cores that match a CPU id. A core's id may end in a range: AuthenticAMD:25:16-31."""
    family, _, model = identifier.rpartition(":")

    def matches(pattern: str) -> bool:
        start, _, models = pattern.rpartition(":")
        low, dash, high = models.partition("-")
        in_range = bool(dash) and model.isdecimal() and len(model) < 4 and int(low) <= int(model) <= int(high)
        return start == family and (models == model or in_range)

    return [core for core in known_cores().values() if any(map(matches, core.ids))]
