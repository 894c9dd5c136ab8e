"""Converts our classes to plain JSON values. `restore` is the reverse."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

SCHEMA_VERSION = 1


def plain(value: Any) -> Any:
    """Convert a value to the dicts, lists and scalars that `json.dumps` accepts."""
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if is_dataclass(value):
        return _fields_of(value)
    items = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(items, Mapping):
        return {name: plain(item) for name, item in items.items()}
    return [plain(item) for item in items]


def _fields_of(value: Any) -> dict[str, Any]:
    """Return a dataclass's public fields as plain JSON values."""
    return {field.name: plain(getattr(value, field.name)) for field in fields(value) if field.name[0] != "_"}


class Plain:
    """The base of the frozen dataclasses that can be written as JSON.

    Those that a stored answer loads pass `eq=False, repr=False` and inherit the methods below, because
    `dataclass` would compile the same three for each class at every import.
    """

    def __eq__(self, other: object) -> bool:
        """Return whether the other object has the same class and equal fields."""
        return vars(self) == vars(other) if type(other) is type(self) else NotImplemented

    def __hash__(self: Any) -> int:
        """Hash the fields, apart from those declared with `hash=False`."""
        return hash(tuple(getattr(self, field.name) for field in fields(self) if field.hash is not False))

    def __repr__(self) -> str:
        """Return the class name with every field and its value."""
        listed = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({listed})"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain JSON values."""
        return _fields_of(self)


class Document(Plain):
    """A result whose `to_dict` gives the JSON that the command line prints."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON, plus `schema_version`, with only the device's id, kind and name."""
        document = {"schema_version": SCHEMA_VERSION, **super().to_dict()}
        if device := document.get("device"):  # A profile has the rest of it.
            document["device"] = {name: device[name] for name in ("id", "kind", "name")}
        return document


class Headlined(Document):
    """A result that prints as its one-sentence headline."""

    headline: str

    def __str__(self) -> str:
        """Return the headline."""
        return self.headline

    def __repr__(self) -> str:
        """Return the class name and the headline."""
        return f"<{type(self).__name__}: {self.headline}>"
