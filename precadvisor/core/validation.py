"""Validates JSON from outside with pydantic, and converts it to our classes.

pydantic is slow to load, so nothing that a stored answer needs may import this module.
"""

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import cache, reduce
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    AllowInfNan,
    BaseModel,
    BeforeValidator,
    PlainValidator,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    TypeAdapter,
    ValidationError,
    create_model,
)

from precadvisor.core.bounds import Bound, bounds_of
from precadvisor.core.devices import NVIDIA_KIND, Device, Gpu, without_other_makers_fields
from precadvisor.core.errors import BadInput
from precadvisor.core.restore import device_class, field_types
from precadvisor.core.units import quote

_LONGEST_KEY = 40  # In a message.
# What a value must be, by the type of pydantic's error.
_EXPECTED = {
    "string_type": "text",
    "string_unicode": "text",
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "an object",
    "model_type": "an object",
}


def validate(hint: Any, value: object, path: str = "") -> Any:
    """Check a JSON value against a type annotation, and return it as that type.

    Our dataclasses and named tuples are read from objects, whose unknown fields are ignored.
    Raises `BadInput`, with one line that names the first faulty field below `path`.
    """
    try:
        return _adapter(hint).validate_python(value)
    except ValidationError as error:
        raise BadInput(_describe(error.errors()[0], path)) from None


def faulty_fields(hint: Any, value: object) -> set[int | str]:
    """Return the names of the fields of a JSON object that do not match the type annotation `hint`."""
    try:
        _adapter(hint).validate_python(value)
    except ValidationError as error:
        return {each["loc"][0] for each in error.errors() if each["loc"]}
    return set()


def within(bound: Bound) -> AfterValidator:
    """Return a pydantic validator, for use in `Annotated`, that refuses a value outside the bound."""

    def check(value: object) -> object:
        if value is not None and not bound.holds(value):
            raise ValueError(bound.description)
        return value

    return AfterValidator(check)


def map_types(hint: Any, convert: Callable[[Any], Any]) -> Any:
    """Return the annotation with `convert` applied to each class in it, such as `X` in `list[X] | None`."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is None:
        return convert(hint)
    if origin is Annotated:
        return Annotated[(map_types(arguments[0], convert), *arguments[1:])]
    converted = tuple(map_types(argument, convert) for argument in arguments)
    return reduce(operator.or_, converted) if origin in (Union, UnionType) else origin[converted]


@cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    """Build pydantic's validator for one of our annotations."""
    return TypeAdapter(map_types(hint, _pydantic_type))


def _pydantic_type(cls: Any) -> Any:
    """Return the type that pydantic checks in place of one of ours. No text or boolean counts as a number."""
    if cls is int:
        return Annotated[StrictInt, BeforeValidator(_drop_decimal_point)]
    if cls is float:
        return Annotated[StrictFloat, AllowInfNan(False)]
    if cls is Device:
        return Annotated[Any, PlainValidator(_validate_device)]
    if is_dataclass(cls) or hasattr(cls, "_fields"):
        return Annotated[_model(cls), AfterValidator(lambda model: _build(cls, model))]
    return {str: StrictStr, bool: StrictBool}.get(cls, cls)


def _drop_decimal_point(value: object) -> object:
    """Convert a whole float to an int, as some tools write 8 as 8.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


class _AnyDevice(BaseModel):
    """The field that decides a device's class."""

    kind: StrictStr


class _NvidiaGpu(BaseModel):
    """The field that an NVIDIA GPU must have, though `Gpu` lets others omit it."""

    compute_capability: StrictStr


def _validate_device(value: Any) -> Any:
    """Validate a device as the class that its `kind` names."""
    kind = _AnyDevice.model_validate(value).kind
    cls: type = device_class(kind)
    if kind == NVIDIA_KIND:
        _NvidiaGpu.model_validate(value)
    if cls is Gpu:
        value = without_other_makers_fields(value)
    return _build(cls, _model(cls).model_validate(value))


@cache
def _model(cls: type) -> type[BaseModel]:
    """Build the pydantic model of a dataclass or named tuple, with the bounds on its fields."""
    bounds, fields = bounds_of(cls), dict[str, Any]()
    for name, parameter in inspect.signature(cls).parameters.items():
        hint = map_types(field_types(cls)[name], _pydantic_type)
        if name in bounds:
            hint = Annotated[hint, within(bounds[name])]
        fields[name] = hint, ... if parameter.default is parameter.empty else None
    return create_model(cls.__name__, **fields)


def _build(cls: Any, model: BaseModel) -> Any:
    """Build a `cls` from the fields set in a validated pydantic model, with defaults for the rest."""
    return cls(**{name: getattr(model, name) for name in model.model_fields_set})


def _describe(error: Mapping[str, Any], path: str) -> str:
    """Return one of pydantic's errors as a plain sentence."""
    steps = [str(step)[:_LONGEST_KEY] for step in error["loc"]]
    field = ".".join([path, *steps] if path else steps) or "the JSON"
    if error["type"] == "missing":
        return f"{field} is missing"
    if error["type"] == "value_error":
        expected = str(error["ctx"]["error"])
    elif error["type"] == "too_long":
        expected = f"a list of {error['ctx']['max_length']}"
    else:
        expected = _EXPECTED.get(error["type"], "of another type")
    return f"{field} is wrong: it must be {expected}, not {quote(error['input'])}"
