"""Turns a request, or a standing workload of the config, into a job. Nothing here opens a path or a URL."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model

from precadvisor.api.advising import PROBE_TIMEOUT, advise_for_target, advise_here, profile_here
from precadvisor.api.config import Config
from precadvisor.api.question import parse_question
from precadvisor.api.remote import LONGEST_TIMEOUT
from precadvisor.api.remote.wire import question_to_dict
from precadvisor.backends import is_local_device
from precadvisor.catalog.targets import resolve_name
from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.reading import parse_json
from precadvisor.core.units import quote
from precadvisor.daemon.jobs import QueuedJob
from precadvisor.libraries import LIBRARIES
from precadvisor.workloads import WORKLOADS
from precadvisor.workloads.fields import FIELDS
from precadvisor.workloads.models import ModelName
from precadvisor.workloads.question import Question

_LONGEST_NAME = 200
_NOT_A_NAME = re.compile(r"(?i)^[~./{]|\\|://|[\r\n\0]|\.\.|\.(json|onnx|txt|csv|xml|log|out)$")
_FLAGS = {field.flag: field for field in FIELDS.values() if field.travels}


def _not_boolean(value: object) -> object:
    """Refuse true and false, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


_Size = Annotated[int, BeforeValidator(_not_boolean)]
# The pydantic type for each field type. True is not the number 1, and one name is a list of one.
_TYPES: dict[object, Any] = {
    int: _Size,
    float: Annotated[float, BeforeValidator(_not_boolean)],
    list[str]: Annotated[
        list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)
    ],
    str | int | list[int]: str | _Size | list[str | _Size],
}
_ONLY_OVER_HTTP: dict[str, dict[str, Any]] = {
    "workload": {"examples": list(WORKLOADS), "default": ...},
    "shape": {"examples": ["2048x2048"]},
    "model": {"description": "A well-known name, never a path."},
    "device": {"description": "auto, cpu, gpu:N, cuda:N, xpu:N, mps, a UUID or a product's name."},
    "banned": {"description": FIELDS["banned"].help},
    "timeout": {"le": LONGEST_TIMEOUT},
}


def _field_definition(flag: str) -> Any:
    """Return the type and the pydantic field for one parameter of `/v1/recommend`."""
    field = _FLAGS[flag]
    details = {"alias": flag, "default": field.default} | _ONLY_OVER_HTTP.get(flag, {})
    kind = _TYPES.get(field.kind.json, field.kind.json)
    return kind | None if details["default"] is None else kind, Field(**details)


Asked: type[BaseModel] = create_model(
    "Asked",
    __doc__="The flags of `precadvisor recommend`. An underscore may stand for a dash.",
    __config__=ConfigDict(extra="forbid"),
    **{field.name: _field_definition(flag) for flag, field in _FLAGS.items()},
)


def from_query(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Convert a query string's pairs to a question's parameters.

    A repeated parameter becomes a list. An empty one is left out, unless it is a boolean flag.
    """
    values: dict[str, list[str]] = {}
    for name, value in pairs:
        if value or (name in _FLAGS and _FLAGS[name].kind.json is bool):
            values.setdefault(name, []).append(value or "true")
    return {name: listed if len(listed) > 1 else listed[0] for name, listed in values.items()}


def from_json(body: bytes) -> dict[str, Any]:
    """Parse a request's body as a JSON object, or raise `BadInput`."""
    try:
        plain = parse_json(body)
    except BadInput as error:
        raise BadInput(f"the body is not JSON: {error}") from None
    if not isinstance(plain, dict):
        raise BadInput('the body must be a JSON object, such as {"workload": "gemm"}')
    return plain


def read_question(plain: Mapping[str, Any]) -> Question:
    """Validate the parameters of `/v1/recommend`, and return the question."""
    flags = {_flag(name): value for name, value in plain.items() if value is not None}
    for flag, value in flags.items():
        if isinstance(value, str) and flag in _FLAGS and _FLAGS[flag].kind.json in (int, float):
            flags[flag] = _FLAGS[flag].parse(value)  # Such as 2k or 0.1%, which pydantic would refuse.
    try:
        asked = dict(Asked.model_validate(flags))
    except ValidationError as error:
        raise BadInput(_describe_error(error.errors()[0], flags)) from None
    banned = asked.pop("banned")
    if unknown := [name for name in banned if name not in (*PRECISIONS, *LIBRARIES)]:
        raise BadInput(f"banned takes precisions and libraries, not {quote(unknown[0])}")
    asked["device"] = _checked_name("device", asked["device"])
    if asked["model"] is not None:
        asked["model"] = ModelName(_checked_name("model", asked["model"]))
    question = parse_question(**asked)
    return question._replace(banned=tuple(dict.fromkeys([*question.banned, *banned])))


def advice_job(question: Question) -> QueuedJob:
    """Return the job that computes the precision advice for a question.

    The timeout is part of the job's key, so a client with more time does not share a hurried answer.
    """
    asked = question_to_dict(question)
    job = partial(
        QueuedJob, json.dumps(asked), question.workload.describe(), timeout=question.timeout, asked=asked
    )
    if is_local_device(question.device):
        return job(lambda here: advise_here(here, question), refresh=question.refresh)
    target = resolve_name(question.device)
    return job(lambda _: advise_for_target(question, target))


def profile_job(device: str | None = None, *, refresh: bool = False) -> QueuedJob:
    """Return the job that reports the features and peak rates of one local device, or of all if None.

    With `refresh` the job measures them again, and does not use stored results.
    """
    if device is not None and not is_local_device(device):
        raise BadInput(f"only this machine's devices can be probed (auto, cpu, gpu:N), not {quote(device)}")
    key = f"profile {refresh} {device}"
    job = QueuedJob(key, "the profile", lambda machine: profile_here(machine, device), PROBE_TIMEOUT, refresh)
    return job if refresh else job.unrequested()  # Reading the stored profile is no request to measure.


def standing_jobs(config: Config) -> list[QueuedJob]:
    """Return a job for each workload that the config tells the daemon to keep answered in the background."""
    jobs = []
    for number, plain in enumerate(config.workloads, 1):
        try:
            jobs.append(advice_job(read_question(plain)._replace(refresh=False)))
        except BadInput as error:
            raise BadInput(f"cannot use the config file {config.path}: workload {number}: {error}") from None
    return jobs


def _flag(name: str) -> str:
    """Return the command-line spelling of a parameter's name, such as "max-abs" for "max_abs"."""
    return FIELDS[name].flag if name in FIELDS else name.replace("_", "-")


def _checked_name(what: str, text: str) -> str:
    """Return a device's or model's name, or raise `BadInput` if it looks like a path or a URL."""
    if len(text) > _LONGEST_NAME or _NOT_A_NAME.search(text.strip()):
        raise BadInput(f"for the daemon a {what} is a name, never a file or a URL, so not {quote(text)}")
    return text.strip()


def _describe_error(error: Mapping[str, Any], flags: Mapping[str, Any]) -> str:
    """Return one of pydantic's errors as a message that names the parameter."""
    if not error["loc"]:
        return f"the question cannot be read: {error['msg'].lower()}"
    flag = error["loc"][0]
    if error["type"] == "missing":
        return f"workload is required; choose from {', '.join(WORKLOADS)}"
    if flag == "input":
        return "the daemon takes no sample; give max-abs, or run `precadvisor recommend --input` there"
    if error["type"] == "extra_forbidden":
        return f"unknown parameter {quote(flag)}; choose from {', '.join(_FLAGS)}"
    if flag == "shape":
        return f"shape is like 2048x2048 or [2048, 2048], not {quote(flags[flag])}"
    return f"{flag} cannot be {quote(flags[flag])}: {error['msg'].removeprefix('Value error, ').lower()}"
