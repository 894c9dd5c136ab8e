"""What one SM of each compute capability does in one clock."""

import re
from collections.abc import Mapping
from itertools import dropwhile
from typing import Any, NamedTuple

from precadvisor.core.devices import Device
from precadvisor.core.resources import DATABASE, read_toml
from precadvisor.core.units import version_numbers

_PATH = DATABASE / "architectures.toml"


class Rates(NamedTuple):
    """Operations per SM per clock, by precision. A multiply-add counts as two."""

    architecture: str
    vector: Mapping[str, float]
    matrix: Mapping[str, float]
    emulated: Mapping[str, float]  # Precisions that have no instruction.
    attainable: float  # The share of the spec sheet's bandwidth that a copy reaches.

    def scaled(self, vector: Mapping[str, float], matrix: Mapping[str, float]) -> "Rates":
        return self._replace(vector=_scale(self.vector, vector), matrix=_scale(self.matrix, matrix))


def _scale(rates: Mapping[str, float], factors: Mapping[str, float]) -> dict[str, float]:
    scaled = {precision: rate * factors.get(precision, 1) for precision, rate in rates.items()}
    return {precision: rate for precision, rate in scaled.items() if rate}


def _rows() -> dict[str, dict[str, Any]]:
    return {row["compute_capability"]: row for row in read_toml(_PATH)["architecture"]}


def architecture_names() -> dict[str, str]:
    """Every known compute capability, oldest first, with its architecture."""
    return {capability: row["name"] for capability, row in _rows().items()}


def nearest_capability(compute_capability: str) -> str:
    """The newest known capability that is not newer than this one: features are seldom taken away."""
    known, asked = sorted(_rows(), key=version_numbers), version_numbers(compute_capability)
    older = [capability for capability in known if version_numbers(capability) <= asked]
    return older[-1] if older else known[0]


def shared_memory_bytes(gpu: Device) -> int:
    """The most that a block can ask for. A GPU that is not known gets what all of them have."""
    return 1024 * int(_rows().get(gpu.compute_capability or "", {}).get("shared_kib", 48))


def _has_instruction(precision: str) -> dict[str, bool]:
    return {name: precision in row["vector"] | row.get("matrix", {}) for name, row in _rows().items()}


def first_capability(precision: str) -> str:
    return next(name for name, has in _has_instruction(precision).items() if has)


def later_capabilities_without(precision: str) -> list[str]:
    since = dropwhile(lambda row: not row[1], _has_instruction(precision).items())
    return [name for name, has in since if not has]


def rates_of(name: str, compute_capability: str, pci_device_id: int | None = None) -> Rates:
    """The architecture's rates, with the exceptions that concern a GPU of this name or PCI id."""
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
    ranges = exception.get("pci_device_ids", ())
    if pci_device_id is not None and any(first <= pci_device_id <= last for first, last in ranges):
        return True
    return re.search(exception.get("names", ""), name, re.IGNORECASE) is not None
