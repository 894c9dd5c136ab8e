"""Checks a saved profile, which may come from anywhere."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from precadvisor.core.devices import has_cuda
from precadvisor.core.errors import BadInput
from precadvisor.core.forms import Bound, check_trial, read
from precadvisor.core.plain import SCHEMA_VERSION
from precadvisor.core.reading import parse_json, too_deep
from precadvisor.core.results import Profile
from precadvisor.core.units import printable, quote

DEEPEST = 32
MOST_DEVICES = 256
MOST_ITEMS = 50_000
LONGEST_TEXT = 2000

_DEVICES = Bound(list[Any], lambda listed: 1 <= len(listed) <= MOST_DEVICES, f"a list of 1 to {MOST_DEVICES}")
_SHAPE = Bound(list[int], lambda sizes: all(size >= 1 for size in sizes), "a list of sizes from 1")


def profile_from_json(text: str, start: int) -> Profile:
    """Reads the object that begins at `start`. What follows it, such as a shell's prompt, is ignored."""
    return profile_from_data(
        parse_json(text, lambda _: json.JSONDecoder().raw_decode(text, start)[0], DEEPEST)
    )


def profile_from_data(data: object) -> Profile:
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
    read({"devices": _DEVICES}, plain)
    profile: Profile = read(Profile, plain)
    for i, device in enumerate(profile.devices):
        if has_cuda(device) and device.capability < (3, 0):
            raise BadInput(f"devices.{i}.compute_capability is wrong: it must be 3.0 or later")
    for i, trial in enumerate(plain.get("trials", ())):
        read({"device": str, "workload": {"name": str, "shape": _SHAPE}}, trial, f"trials.{i}")
        check_trial(trial, f"trials.{i}")
    libraries = {
        name: None if found is None else _library(name, found) for name, found in profile.libraries.items()
    }
    devices = (replace(device, uuid=None) if has_cuda(device) else device for device in profile.devices)
    return replace(profile, devices=tuple(devices), libraries=libraries)


def _library(name: str, found: Mapping[str, Any]) -> Mapping[str, Any]:
    found = {**found, "kinds": found.get("kinds", ["cpu", "gpu"])}
    read({"version": str, "kinds": list[str]}, found, f"libraries.{name[:40]}")
    return found


def _check_version(version: object) -> None:
    if not isinstance(version, int) or isinstance(version, bool) or version < 1:
        raise BadInput(f"the profile's schema_version must be a whole number from 1, not {quote(version)}")
    if version > SCHEMA_VERSION:
        raise BadInput(
            f"the profile has schema_version {quote(version)}, from a newer precadvisor; "
            f"this one reads up to {SCHEMA_VERSION}, so upgrade it"
        )


def _cleaned(value: object, depth: int) -> Any:
    """A copy of plain JSON values that are safe to print and to compute with."""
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
