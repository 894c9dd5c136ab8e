"""Validates a file of records that a user has added. Import it late, as it loads pydantic."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from precadvisor.core.bounds import SECONDS, Bound
from precadvisor.core.devices import Device
from precadvisor.core.errors import BadInput
from precadvisor.core.validation import faulty_fields, validate, within

# What estimates compute with. A fault in another optional field does not cost a device its records.
_NEEDED = {
    "id",
    "kind",
    "name",
    "compute_capability",
    "peaks",
    "bandwidth_bytes_per_second",
    "one_thread_bandwidth_bytes_per_second",
    "sm_count",
}
# A workload's entries become a question's keywords, and a record must not name a file to read.
_WORKLOAD = Bound(
    lambda work: isinstance(work.get("name"), str) and not work.keys() & {"workload", "sample"},
    "a workload's name and its parameters, and nothing else",
)


class _Version(NamedTuple):
    schema_version: int


class _Header(NamedTuple):
    product: str | None
    device: Mapping[str, Any]
    source: str | None = None


class _Row(NamedTuple):
    family: str
    workload: Annotated[Mapping[str, Any], within(_WORKLOAD)]
    times: list[tuple[str, str, str | None, Annotated[float, within(SECONDS)]]]
    source: str | None = None
    relative: bool | None = None


def check_header(line: object, newest_version: int) -> dict[str, Any]:
    """Validate the first line of a file of recorded timings, and return its product, source and device.

    Raise `BadInput` if it is faulty, or if its format is newer than `newest_version`.
    """
    if validate(_Version, line).schema_version > newest_version:
        raise BadInput("a newer release of precadvisor wrote it")
    header = validate(_Header, line)
    dropped = faulty_fields(Device, header.device) - _NEEDED
    fields = {name: value for name, value in header.device.items() if name not in dropped}
    device = validate(Device, fields, "device")
    return {"product": header.product, "source": header.source, "device": device.to_dict()}


def check_row(line: object) -> None:
    """Raise `BadInput` unless a parsed line of a file of recorded timings holds one workload's times."""
    validate(_Row, line)
