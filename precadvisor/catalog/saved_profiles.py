"""Validates a saved profile, which may come from anywhere. Import it late, as it loads pydantic."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from precadvisor.core.bounds import Bound
from precadvisor.core.devices import has_cuda
from precadvisor.core.errors import BadInput
from precadvisor.core.plain import SCHEMA_VERSION
from precadvisor.core.reading import parse_json, too_deep
from precadvisor.core.results import Profile
from precadvisor.core.trial import Trial
from precadvisor.core.units import printable, quote
from precadvisor.core.validation import validate, within

DEEPEST = 32
MOST_DEVICES = 256
MOST_ITEMS = 50_000
LONGEST_TEXT = 2000

_DEVICE_COUNT = Bound(lambda listed: 1 <= len(listed) <= MOST_DEVICES, f"a list of 1 to {MOST_DEVICES}")
_SHAPE = Bound(lambda sizes: all(size >= 1 for size in sizes), "a list of sizes from 1")


class _Outline(NamedTuple):
    """What is checked before the devices are read."""

    devices: Annotated[list[Any], within(_DEVICE_COUNT)]


class _Workload(NamedTuple):
    name: str
    shape: Annotated[list[int], within(_SHAPE)]


class _TrialConditions(NamedTuple):
    """The fields beside a trial's results that say what was tried."""

    device: str
    workload: _Workload
    library: str
    precision: str
    variant: str | None = None
    cast_from: str | None = None


class _Library(NamedTuple):
    version: str
    kinds: tuple[str, ...] = ("cpu", "gpu")


def profile_from_json(text: str, start: int) -> Profile:
    """Parse the output of `precadvisor probe --json` that begins at index `start` of the text.

    Whatever follows the JSON, such as a shell's prompt, is ignored.
    """
    return profile_from_data(
        parse_json(text, lambda _: json.JSONDecoder().raw_decode(text, start)[0], DEEPEST)
    )


def profile_from_data(data: object) -> Profile:
    """Validate the parsed output of `precadvisor probe --json`, and convert it to a `Profile`.

    Raise `BadInput`, which names the faulty field.
    """
    if not isinstance(data, Mapping) or "schema_version" not in data:
        raise BadInput(
            "a profile is a JSON object with a schema_version, as `precadvisor probe --json` prints"
        )
    _check_version(_cleaned(data["schema_version"], 1))
    if "devices" not in data:
        raise BadInput("it has no devices, so it is not what `precadvisor probe --json` prints")
    plain = _cleaned(data, 1)
    try:
        profile = _read_profile(plain)
    except BadInput as error:
        raise BadInput(f"the profile's {error}") from None
    if len({device.id for device in profile.devices}) < len(profile.devices):
        raise BadInput("two of the profile's devices have the same id")
    return profile


def _read_profile(plain: Any) -> Profile:
    """Build a `Profile` from JSON data, validating its devices, benchmark results and libraries.

    The UUIDs of NVIDIA's GPUs are dropped.
    """
    validate(_Outline, plain)
    profile: Profile = validate(Profile, plain)
    for i, device in enumerate(profile.devices):
        if has_cuda(device) and device.capability < (3, 0):
            raise BadInput(f"devices.{i}.compute_capability is wrong: it must be 3.0 or later")
    for i, trial in enumerate(plain.get("trials", ())):
        validate(_TrialConditions, trial, f"trials.{i}")
        validate(Trial, trial, f"trials.{i}")
    libraries = {
        name: None if found is None else _library(name, found) for name, found in profile.libraries.items()
    }
    devices = (replace(device, uuid=None) if has_cuda(device) else device for device in profile.devices)
    return replace(profile, devices=tuple(devices), libraries=libraries)


def _library(name: str, found: Mapping[str, Any]) -> Mapping[str, Any]:
    """Validate an installed library's entry in a saved profile, and return it with "kinds" filled in.

    "kinds" lists the kinds of device that the library can use. It defaults to "cpu" and "gpu".
    """
    return {**found, "kinds": list(validate(_Library, found, f"libraries.{name[:40]}").kinds)}


def _check_version(version: object) -> None:
    """Raise `BadInput` unless this release can read the `schema_version`."""
    if not isinstance(version, int) or isinstance(version, bool) or version < 1:
        raise BadInput(f"the profile's schema_version must be a whole number from 1, not {quote(version)}")
    if version > SCHEMA_VERSION:
        raise BadInput(
            f"the profile has schema_version {quote(version)}, from a newer precadvisor; "
            f"this one reads up to {SCHEMA_VERSION}, so upgrade it"
        )


def _cleaned(value: object, depth: int) -> Any:
    """Return a copy of an untrusted JSON value, with strings shortened and made printable, and 8.0 as 8.

    Raise `BadInput` for NaN, infinity, an integer beyond 64 bits, a non-JSON type, too many items or too deep
    a nesting. `depth` is the value's own level of nesting.
    """
    if depth > DEEPEST:
        raise too_deep(DEEPEST)
    if isinstance(value, Mapping | list | tuple) and len(value) > MOST_ITEMS:
        raise BadInput(f"the profile has a list or object of more than {MOST_ITEMS:,} items")
    if isinstance(value, Mapping):
        return {printable(str(key)[:LONGEST_TEXT]): _cleaned(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_cleaned(item, depth + 1) for item in value]
    if isinstance(value, str):
        return printable(value[:LONGEST_TEXT])
    if isinstance(value, float) and math.isfinite(value):
        # Some tools write 8 as 8.0.
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    if value is None or (isinstance(value, int) and abs(value) < 2**63):
        return value
    raise BadInput(f"the profile holds {quote(value)}, which is not a usable JSON value")
