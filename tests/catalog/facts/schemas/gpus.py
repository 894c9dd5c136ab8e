"""architectures.toml, gpus.jsonl and gpu_families.toml."""

from re import Pattern
from typing import Annotated

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from tests.catalog.facts.schemas.common import Capability, Precision, Share, Sourced, Strict, Text
from tests.catalog.facts.schemas.other_gpus import Gfx

PciDeviceId = Annotated[int, Field(ge=0, le=0xFFFF)]
PciId = Annotated[str, Field(pattern="^[0-9a-f]{4}$")]
Factors = dict[Precision, NonNegativeFloat]


class Architecture(Strict):
    compute_capability: Capability
    name: Text
    vector: dict[Precision, PositiveInt]
    matrix: dict[Precision, PositiveInt] = {}
    shared_kib: Annotated[int, Field(ge=48)] = 48
    attainable: Share
    unconfirmed: list[str] = []
    source: Text

    @model_validator(mode="after")
    def _rates_exist(self) -> "Architecture":
        rates = {f"vector.{name}" for name in self.vector} | {f"matrix.{name}" for name in self.matrix}
        if missing := {"vector.fp32", "vector.fp64", *self.unconfirmed} - rates:
            raise ValueError(f"no rate for {sorted(missing)}")
        return self


class FamilyException(Sourced):
    reason: Text
    compute_capabilities: list[Capability]
    names: Pattern[str] | None = None
    pci_device_ids: list[tuple[PciDeviceId, PciDeviceId]] = []
    vector: Factors = {}
    matrix: Factors = {}
    emulated: dict[Precision, Share] = {}


class Architectures(Strict):
    architecture: list[Architecture]
    exception: list[FamilyException]


class Product(Sourced):
    name: Text  # As drivers print it, without "NVIDIA" but with any other maker.
    aliases: list[Text] = []  # Several products may share one.
    compute_capability: Capability | None = None  # For NVIDIA's GPUs.
    architecture: Text | None = None  # For the others: a name in other_architectures.toml.
    gfx_target: Gfx | None = None
    pci_ids: list[PciId] = []  # Shared with the other products of its gfx target.
    units: Annotated[
        int, Field(ge=1, le=1000)
    ]  # SMs, compute units or cores, of one die where each is a device.
    clock_mhz: Annotated[float, Field(ge=300, le=5000)]  # The advertised boost clock.
    tensor_clock_mhz: PositiveFloat | None = None  # Where the tensor peak assumes a lower one.
    # If it is integrated, the whole system's memory. Left out where that is not soldered on.
    memory_gb: Annotated[float, Field(gt=0, le=2000)] | None = None
    bandwidth_gb_per_second: Annotated[float, Field(ge=5, le=50_000)]  # The spec sheet's.
    l2_mib: Annotated[float, Field(gt=0, le=1000)] | None = None
    other_memory_gb: list[PositiveFloat] = []  # Other sizes that are sold under this very name.
    laptop: bool = False
    integrated: bool = False  # It shares the CPU's memory.
    cpu: Text | None = None  # The CPU on the same chip or module, by its name in cpus.toml.
    chips: Pattern[str] | None = None  # The names of the processors that hold it.
    leads: bool = False  # The processor's name alone asks for this GPU.
    mig_slices: PositiveInt = 7
    vector: Factors = {}  # Factors on the architecture's rates.
    matrix: Factors = {}
    confirmed: bool  # False where the figures were recalled.
    unconfirmed: list[str] = []  # The fields of a confirmed row that its source does not give.

    @model_validator(mode="after")
    def _unconfirmed_fields_exist(self) -> "Product":
        if unknown := set(self.unconfirmed) - self.model_fields_set:
            raise ValueError(f"the row has no {sorted(unknown)}")
        return self

    @model_validator(mode="after")
    def _has_its_makers_fields(self) -> "Product":
        if bool(self.compute_capability) == bool(self.architecture):
            raise ValueError("give either a compute_capability or an architecture")
        if self.compute_capability and not (self.memory_gb and self.l2_mib):
            raise ValueError("an NVIDIA GPU needs memory_gb and l2_mib")
        if not (self.memory_gb or self.integrated):
            raise ValueError("a graphics card needs memory_gb")
        return self


class Family(Strict):
    name: Text
    pattern: Pattern[str]
    like: Text


class Chip(Strict):
    name: Text
    first: PciDeviceId
    last: PciDeviceId
    like: Text


class Families(Strict):
    source: Text
    too_old: Pattern[str]
    families: list[Family]
    chips: list[Chip]
    typical: dict[Capability, Text]
