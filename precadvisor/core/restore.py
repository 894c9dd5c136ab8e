"""Rebuilds our classes from JSON that we wrote or have already validated: the reverse of `plain`.

A stored answer must not load pydantic, so this only notices damage. `validation` is for JSON from outside.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin

from precadvisor.core.bounds import bounds_of
from precadvisor.core.devices import GPU_MAKERS, NVIDIA_KIND, Cpu, Device, Gpu, without_other_makers_fields


def device_class(kind: object) -> type[Device]:
    """Return the class for a device's `kind`. An unknown kind is a plain `Device`."""
    if str(kind) in GPU_MAKERS:
        return Gpu
    return Cpu if kind == "cpu" else Device


@cache
def field_types(cls: Any) -> dict[str, Any]:
    """Return the annotation of each field of a dataclass or named tuple."""
    return {field.name: field.type for field in fields(cls)} if is_dataclass(cls) else cls.__annotations__


def restore(hint: Any, value: Any) -> Any:
    """Convert a JSON value to the annotated type, ignoring unknown fields.

    Raises `TypeError`, `ValueError` or `OverflowError` if the value is damaged.
    """
    if hint is Any or type(value) is hint:
        return value
    if type(hint) is UnionType:  # Always of one type and None.
        return None if value is None else restore(hint.__args__[0], value)
    if hint is float and type(value) is int:
        return float(value)
    container = get_origin(hint)
    if container in (list, tuple) and type(value) is list:
        return container(restore(get_args(hint)[0], item) for item in value)
    if container is Mapping and type(value) is dict:
        return {key: restore(get_args(hint)[1], item) for key, item in value.items()}
    if container is None and hint not in (str, bool, int, float) and type(value) is dict:
        return _restore_object(device_class(value.get("kind")) if hint is Device else hint, value)
    raise TypeError(f"a {type(value).__name__} cannot be read as {hint}")


def _restore_object(cls: type, value: dict[str, Any]) -> Any:
    """Build a dataclass or named tuple from a JSON object."""
    if cls is Gpu:
        value = without_other_makers_fields(value)
        if value["kind"] == NVIDIA_KIND:
            restore(str, value.get("compute_capability"))
    known = {name: restore(hint, value[name]) for name, hint in field_types(cls).items() if name in value}
    for name, bound in bounds_of(cls).items():
        if known.get(name) is not None and not bound.holds(known[name]):
            raise ValueError(f"{name} must be {bound.description}")
    return cls(**known)
