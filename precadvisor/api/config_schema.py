"""Validates the config file. Import it late: pydantic is slow to load."""

import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, ValidationError

from precadvisor.api.remote.hosts import parse_token_host
from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import parse_precision
from precadvisor.core.reading import DEEPEST, check_depth, decode, too_deep
from precadvisor.core.units import join_words, quote
from precadvisor.libraries import parse_library

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# tomllib needs time and memory as the square of the parts in a dotted key, so these are found beforehand.
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{DEEPEST}}}""")


def _check_host(text: str) -> str:
    """Return an entry of `token_hosts` unchanged, or raise `BadInput` if it is malformed."""
    parse_token_host(text)
    return text


class _File(BaseModel):
    """The keys of the config file."""

    model_config = ConfigDict(extra="forbid", strict=True)

    tolerance: Annotated[float, Field(gt=0, le=1e100)] | None = None
    banned_precisions: list[Annotated[str, AfterValidator(parse_precision)]] = []
    banned_libraries: list[Annotated[str, AfterValidator(parse_library)]] = []
    token_hosts: list[Annotated[str, AfterValidator(_check_host)]] = []
    ca_file: str | None = None
    workloads: list[dict[str, JsonValue]] = []


def check_config(contents: bytes) -> dict[str, Any]:
    """Return the settings in a config file's contents, or raise `BadInput` naming the faulty key."""
    try:
        settings = _File.model_validate(_parse_toml(contents)).model_dump()
    except ValidationError as error:
        raise BadInput(_describe_error(error.errors()[0])) from None
    # TOML gives a key to the table above it, so a ban at the end of the file would silently not hold.
    for workload in settings["workloads"]:
        for key in ("banned_precisions", "banned_libraries", "token_hosts", "ca_file"):
            if key in workload:
                raise BadInput(f"{key} must come before the first [[workloads]]")
    return settings


def _parse_toml(contents: bytes) -> dict[str, Any]:
    """Parse TOML in any supported encoding, within the limit on nesting."""
    text = decode(contents).text
    if _DEEP_KEY.search(text):
        raise too_deep()
    try:
        table: dict[str, Any] = tomllib.loads(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise BadInput(f"it is not valid TOML: {error}") from None
    check_depth(table)
    return table


def _describe_error(error: Mapping[str, Any]) -> str:
    """Return one of pydantic's errors as a message that names the key."""
    key = error["loc"][0]
    if error["type"] == "extra_forbidden":
        return f"unknown key {quote(key)}; the keys are {join_words(_File.model_fields)}"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}"
    return f"{key}: {error['msg'].lower()}, not {quote(error['input'])}"
