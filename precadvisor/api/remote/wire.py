"""Questions and answers as they travel."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from precadvisor.advice.answer import Advice
from precadvisor.api.remote import LONGEST_TIMEOUT
from precadvisor.core.devices import Device
from precadvisor.core.forms import Bound, read
from precadvisor.core.results import Candidate, Finding, OnArrays
from precadvisor.workloads.fields import FIELDS
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import Question

_ANSWER = {
    "headline": str,
    "workload": Bound(Mapping[str, Any], lambda work: isinstance(work.get("batch", 1), int), "a workload"),
    "device": {"id": str, "kind": str, "name": str},
    "tolerance": float,
    "complete": bool,
    "best": Candidate | None,
    "baseline": Candidate | None,
    "best_by_library": Mapping[str, Candidate | None],
    "candidates": tuple[Candidate, ...],
    "findings": tuple[Finding, ...],
    "snippet": str | None,
    "casts": Mapping[str, str],
    "usage": str | None,
    "metric": str,
    "on_arrays": Mapping[str, OnArrays],
}


def question_to_dict(question: Question) -> dict[str, Any]:
    work = question.workload
    plain = {field.name: getattr(work, field.name) for field in fields(work)} | question._asdict()
    plain.update(workload=work.name, tolerance=question.given_tolerance)
    plain["timeout"] = min(question.timeout, LONGEST_TIMEOUT)
    if isinstance(work, Network):
        plain["model"] = work.model.name if work.model.origin == "name" else None
        if work.model.runs_in_fp16:  # Stating how it was trained would override that knowledge.
            del plain["trained_in"]
    return {field.flag: plain[name] for name, field in FIELDS.items() if field.travels and plain.get(name)}


def read_advice(plain: Any, devices: Mapping[str, Device]) -> Advice:
    """The JSON only names the device, so the rest of it comes from `devices`."""
    known = read(
        _ANSWER, {"usage": None, "metric": "l2", "on_arrays": {}} | plain
    )  # An earlier daemon gives none.
    named = Device(**known.pop("device"))
    return Advice(**known, device=devices.get(named.id, named))
