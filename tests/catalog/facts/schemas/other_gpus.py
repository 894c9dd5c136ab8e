"""other_architectures.toml and other_gpus.jsonl."""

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


class Product(Sourced):
    name: Text  # With its maker.
    aliases: list[Text] = []
    architecture: Text
    gfx_target: Gfx | None = None
    pci_ids: list[
        Annotated[str, Field(pattern="^[0-9a-f]{4}$")]
    ] = []  # Shared with its target's other products.
    units: Annotated[int, Field(ge=1, le=1000)]  # Of one die, where each die is a device.
    clock_mhz: Annotated[float, Field(ge=300, le=5000)]  # The advertised boost clock.
    memory_gb: PositiveFloat | None = None  # The smallest size sold. If it is integrated, the whole system's.
    larger_memory_gb: list[PositiveFloat] = []  # The other sizes that are sold under this name.
    bandwidth_gb_per_second: Annotated[float, Field(ge=5, le=50_000)]  # The spec sheet's.
    integrated: bool = False
    cpu: Text | None = None  # The CPU on the same chip, by its name in cpus.toml.
    chips: Pattern[str] | None = None  # The names of the processors that hold it.
    leads: bool = False  # The processor's name alone asks for this GPU.
    vector: dict[Precision, PositiveFloat] = {}  # Factors on the architecture's rates.
    confirmed: bool
    unconfirmed: list[str] = []  # The fields of a confirmed row that its source does not give.
