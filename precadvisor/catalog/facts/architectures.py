"""The operations that one SM of each NVIDIA compute capability does in one clock."""

import re
from collections.abc import Mapping
from itertools import dropwhile
from typing import Any, NamedTuple

from precadvisor.core.devices import Device
from precadvisor.core.resources import DATABASE, read_toml
from precadvisor.core.units import version_numbers

_PATH = DATABASE / "architectures.toml"


class Rates(NamedTuple):
    """Operations per SM or compute unit per clock, by precision. A multiply-add counts as two."""

    architecture: str
    vector: Mapping[str, float]
    matrix: Mapping[str, float]
    emulated: Mapping[str, float]  # Precisions that have no instruction.
    attainable: float  # The share of the spec sheet's bandwidth that a copy reaches.

    def scaled(self, vector: Mapping[str, float], matrix: Mapping[str, float]) -> "Rates":
        """Return a copy with the vector and matrix rates multiplied by the given factors, by precision.

        A factor of 0 removes the precision.
        """
        return self._replace(vector=_scale(self.vector, vector), matrix=_scale(self.matrix, matrix))


def _scale(rates: Mapping[str, float], factors: Mapping[str, float]) -> dict[str, float]:
    """Multiply each rate by its precision's factor, and drop those that become 0."""
    scaled = {precision: rate * factors.get(precision, 1) for precision, rate in rates.items()}
    return {precision: rate for precision, rate in scaled.items() if rate}


def _rows() -> dict[str, dict[str, Any]]:
    """Return the rows of architectures.toml by compute capability."""
    return {row["compute_capability"]: row for row in read_toml(_PATH)["architecture"]}


def architecture_names() -> dict[str, str]:
    """Return the architecture's name for every known compute capability, oldest first."""
    return {capability: row["name"] for capability, row in _rows().items()}


def nearest_capability(compute_capability: str) -> str:
    """Return the newest compute capability in the database that is not newer than the given one.

    If all are newer, return the oldest.
    """
    known, asked = sorted(_rows(), key=version_numbers), version_numbers(compute_capability)
    older = [capability for capability in known if version_numbers(capability) <= asked]
    return older[-1] if older else known[0]


def shared_memory_bytes(gpu: Device) -> int:
    """Return the most shared memory that a block can have. An unknown GPU gets 48 KiB, as all have."""
    return 1024 * int(_rows().get(gpu.compute_capability or "", {}).get("shared_kib", 48))


def _has_instruction(precision: str) -> dict[str, bool]:
    """Return, for each compute capability, whether it has an instruction for the precision."""
    return {name: precision in row["vector"] | row.get("matrix", {}) for name, row in _rows().items()}


def first_capability(precision: str) -> str:
    """Return the oldest compute capability that has an instruction for the precision."""
    return next(name for name, has in _has_instruction(precision).items() if has)


def later_capabilities_without(precision: str) -> list[str]:
    """Return the compute capabilities with no instruction for the precision, though an older one has one."""
    since = dropwhile(lambda row: not row[1], _has_instruction(precision).items())
    return [name for name, has in since if not has]


def rates_of(name: str, compute_capability: str, pci_device_id: int | None = None) -> Rates:
    """Return an NVIDIA GPU's arithmetic rates by precision, from its compute capability.

    The name and PCI id select exceptions, such as a GTX 16xx's lack of tensor cores.
    """
    capability = nearest_capability(compute_capability)
    row = _rows()[capability]
    rates = Rates(row["name"], row["vector"], row.get("matrix", {}), {}, row["attainable"])
    for exception in read_toml(_PATH)["exception"]:
        if capability in exception["compute_capabilities"] and _concerns(exception, name, pci_device_id):
            shares = exception.get("emulated", {})
            emulated = {precision: share * rates.vector["fp32"] for precision, share in shares.items()}
            rates = rates.scaled(exception.get("vector", {}), exception.get("matrix", {}))
            rates = rates._replace(emulated={**rates.emulated, **emulated})
    return rates


def _concerns(exception: Mapping[str, Any], name: str, pci_device_id: int | None) -> bool:
    """Return whether an exception in architectures.toml applies to a GPU of this name or PCI id."""
    ranges = exception.get("pci_device_ids", ())
    if pci_device_id is not None and any(first <= pci_device_id <= last for first, last in ranges):
        return True
    return re.search(exception.get("names", ""), name, re.IGNORECASE) is not None
