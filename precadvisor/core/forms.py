"""The one way to check JSON from outside, and to read it into our classes, whose annotations say most of it.

It does without pydantic, which a stored answer must not load.
"""

import inspect
import re
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from functools import cache
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args, get_origin

from precadvisor.core.devices import (
    GPU_MAKERS,
    NVIDIA_KIND,
    Cpu,
    Device,
    Gpu,
    Peak,
    without_other_makers_fields,
)
from precadvisor.core.errors import BadInput
from precadvisor.core.results import Candidate, Finding
from precadvisor.core.trial import Trial
from precadvisor.core.units import quote

PASSING = "passing-"  # Before a kind of stored value: results that hold only for the moment.
# A device of any other kind is a plain `Device`.
_DEVICE_CLASSES = {"cpu": Cpu, **dict.fromkeys(GPU_MAKERS, Gpu)}
_WORDS = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}


class Bound(NamedTuple):
    form: Any
    holds: Callable[[Any], object]
    wanted: str


# The bounds keep every time and ratio that is worked out from these figures finite.
_RATE = Bound(float, lambda rate: 1 <= rate <= 1e24, "from 1 to 1e24")
_SECONDS = Bound(float, lambda seconds: 1e-12 <= seconds <= 1e12, "from 1e-12 to 1e12")
_COUNT = Bound(int, lambda count: 1 <= count <= 1e24, "from 1 to 1e24")
_SHARE = Bound(float, lambda share: share >= 0, "0 or more")
_GRADE = Bound(str, ("measured", "recorded", "estimated").__contains__, "measured, recorded or estimated")
_BOUNDS: dict[type, dict[str, Bound]] = {
    Device: {
        "memory_bytes": _COUNT,
        "memory_sizes_bytes": Bound(
            tuple[int, ...],
            lambda sizes: len(sizes) <= 16 and all(map(_COUNT.holds, sizes)),
            "a list of at most 16 sizes from 1 to 1e24",
        ),
        "bandwidth_bytes_per_second": _RATE,
        "peaks": Bound(tuple[Peak, ...], lambda peaks: len(peaks) <= 1000, "a list of at most 1,000"),
    },
    Cpu: {"cores": _COUNT, "threads": _COUNT, "one_thread_bandwidth_bytes_per_second": _RATE},
    Gpu: {
        "compute_capability": Bound(
            str, lambda text: re.fullmatch(r"[1-9]\d?\.\d", text, re.ASCII), "of the form 8.6"
        ),
        "sm_count": _COUNT,
        "compute_units": _COUNT,
        "usable_memory_bytes": _COUNT,
        "launch_seconds": _SECONDS,
        # It is written into snippets.
        "torch_device": Bound(str, lambda text: re.fullmatch(r"[a-z]+(:[0-9]+)?", text), "of the form xpu:0"),
    },
    Peak: {"ops_per_second": _RATE, "evidence": _GRADE},
    Trial: {"seconds": _SECONDS, "error": _SHARE, "spread": _SHARE},
    Candidate: {"speedup": Bound(float, lambda speedup: speedup > 0, "above 0")},
}
_STORED = {
    "devices": {"devices": list[Device], "findings": list[Finding]},
    "peaks": {"device": Device, "findings": list[Finding]},
    "library": {"version": str | None, "path": str | None, "modified": int | None, "kinds": list[str] | None},
    "trial": {"workload": {"name": str}, "sample": list[Any], "fingerprint": str, "seconds": float | None},
}


def read(form: Any, plain: Any, place: str = "", needed: Container[str] | None = None) -> Any:
    """Raises `BadInput` with the path of the faulty field, below `place`. Unknown fields are ignored.

    A form is an annotation, a `Bound`, or a dict of the forms of required fields.
    With `needed`, any other field that is faulty takes its default, if it has one.
    """
    if form is Any or type(plain) is form:
        return plain
    if isinstance(form, Bound):
        value = read(form.form, plain, place, needed)
        if form.holds(value):
            return value
        raise _wrong(place, form.wanted, plain)
    if (form is float and type(plain) is int) or (form is int and type(plain) is float and plain % 1 == 0):
        with suppress(OverflowError):
            return form(plain)  # Some tools write 8.0 as 8, and others 8 as 8.0.
    if form in (str, bool, int, float):
        raise _wrong(place, _WORDS[form], plain)
    origin, parts = get_origin(form), get_args(form)
    if origin is UnionType:  # One form, or None.
        return None if plain is None else read(parts[0], plain, place, needed)
    if origin in (list, tuple):
        length = len(parts) if origin is tuple and ... not in parts else None
        if not isinstance(plain, list) or length not in (None, len(plain)):
            raise _wrong(place, f"a list of {length}" if length else "a list", plain)
        return origin(read(parts[0], item, f"{place}.{i}", needed) for i, item in enumerate(plain))
    if not isinstance(plain, dict):
        raise _wrong(place, "an object", plain)
    if origin is Mapping:
        return {key: read(parts[1], item, f"{place}.{key[:40]}", needed) for key, item in plain.items()}
    if isinstance(form, dict):
        return {name: _field(inner, plain, name, place, needed) for name, inner in form.items()}
    if form is Device:
        form = _DEVICE_CLASSES.get(_field(str, plain, "kind", place), Device)
    if form is Gpu:
        plain = without_other_makers_fields(plain)
        if plain["kind"] == NVIDIA_KIND:
            _field(_BOUNDS[Gpu]["compute_capability"], plain, "compute_capability", place)
    known = {}
    for name, inner, as_it_is, required in _fields_of(form):
        if name in plain and type(plain[name]) in as_it_is:  # Most are, and a stored answer reads thousands.
            known[name] = plain[name]
        elif name in plain or required:
            try:
                known[name] = _field(inner, plain, name, place, needed)
            except BadInput:
                if required or needed is None or name in needed:
                    raise
    return form(**known)


def check_trial(plain: dict[str, Any], place: str = "") -> None:
    """A trial is kept in one object with the setting that it tried."""
    read({"library": str, "precision": str, "variant": str | None}, {"variant": None} | plain, place)
    read(Trial, plain, place)


def is_well_formed(kind: str, value: Any) -> bool:
    """Whether a stored value has the form of its kind."""
    kind = kind.removeprefix(PASSING)
    try:
        read(_STORED.get(kind, Any), value)
        if kind == "trial":
            check_trial(value)
    except BadInput:
        return False
    if kind == "library":
        return isinstance(value.get("fault", ""), str) and bool(value["kinds"]) == bool(value["version"])
    return True


def _field(
    form: Any, plain: dict[str, Any], name: str, place: str, needed: Container[str] | None = None
) -> Any:
    place = f"{place}.{name}" if place else name
    if name not in plain:
        raise BadInput(f"{place} is missing")
    return read(form, plain[name], place, needed)


@cache
def _fields_of(record: type) -> list[tuple[str, Any, tuple[Any, ...], bool]]:
    """Each field's name and form, the types that need no further check, and whether it is required."""
    bounds = {name: bound for base in record.__mro__ for name, bound in _BOUNDS.get(base, {}).items()}
    fields = []
    for name, field in inspect.signature(record, eval_str=True).parameters.items():
        types = get_args(field.annotation) if isinstance(field.annotation, UnionType) else (field.annotation,)
        as_it_is = tuple(kind for kind in types if kind is NoneType or name not in bounds)
        fields.append((name, bounds.get(name, field.annotation), as_it_is, field.default is field.empty))
    return fields


def _wrong(place: str, wanted: str, plain: object) -> BadInput:
    return BadInput(f"{place or 'the whole'} is wrong: it must be {wanted}, not {quote(plain)}")
