"""The JSON that a client and a daemon exchange."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, NamedTuple

from precadvisor.advice.answer import Advice
from precadvisor.advice.conclude import notebook_text
from precadvisor.api.remote import LONGEST_TIMEOUT
from precadvisor.core.bounds import Bound
from precadvisor.core.devices import Device
from precadvisor.core.results import Candidate, Finding, OnArrays
from precadvisor.core.validation import within
from precadvisor.workloads.fields import FIELDS
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import Question

_WORKLOAD = Bound(lambda work: isinstance(work.get("batch", 1), int), "a workload")


class Versioned(NamedTuple):
    """What every successful reply has."""

    schema_version: int


class Problem(NamedTuple):
    """A daemon's reply to a request that failed."""

    detail: str


class Status(NamedTuple):
    """The part of a daemon's status that a client uses."""

    devices: list[Device]
    findings: tuple[Finding, ...]


class _DeviceName(NamedTuple):
    id: str
    kind: str
    name: str


class Answer(NamedTuple):
    """An `Advice` as a daemon sends it, with the device only named."""

    headline: str
    workload: Annotated[Mapping[str, Any], within(_WORKLOAD)]
    device: _DeviceName
    tolerance: float
    complete: bool
    best: Candidate | None
    baseline: Candidate | None
    best_by_library: Mapping[str, Candidate | None]
    candidates: tuple[Candidate, ...]
    findings: tuple[Finding, ...]
    snippet: str | None
    casts: Mapping[str, str]
    usage: str | None
    metric: str
    on_arrays: Mapping[str, OnArrays]

    def to_advice(self, devices: Mapping[str, Device]) -> Advice:
        """Build the advice, taking the device's details from the daemon's `devices`, by id."""
        device = devices.get(self.device.id) or Device(**self.device._asdict())
        return Advice(**{**self._asdict(), "device": device}, _layout=notebook_text)


def question_to_dict(question: Question) -> dict[str, Any]:
    """Return the question as the parameters of `/v1/recommend`."""
    work = question.workload
    plain = {field.name: getattr(work, field.name) for field in fields(work)} | question._asdict()
    plain.update(workload=work.name, tolerance=question.given_tolerance)
    plain["timeout"] = min(question.timeout, LONGEST_TIMEOUT)
    if isinstance(work, Network):
        plain["model"] = work.model.name if work.model.origin == "name" else None
        if work.model.runs_in_fp16:  # Stating how it was trained would override that knowledge.
            del plain["trained_in"]
    return {field.flag: plain[name] for name, field in FIELDS.items() if field.travels and plain.get(name)}
