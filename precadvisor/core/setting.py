"""The `Setting`: one way to run a workload."""

from enum import Enum
from typing import NamedTuple


class Option(str, Enum):
    """The base class of each library's options. A member equals its name as a string."""

    def __str__(self) -> str:
        """Return the option's value, without the name of its class."""
        return str(self.value)


class Setting(NamedTuple):
    """One way to run a workload: a library, a precision and the library's options."""

    library: str
    precision: str
    options: tuple[Option | str, ...] = ()
    overrides: tuple[tuple[str, str], ...] = ()  # Steps that run in another precision: (step, precision).
    # In a trial: the type of the caller's arrays, if the setting needs casts to and from it.
    cast_from: str | None = None

    @staticmethod
    def parse(library: str, precision: str, variant: str | None = None) -> "Setting":
        """Build a setting from its printed form, in which "+" joins the options."""
        return Setting(library, precision, tuple(variant.split("+")) if variant else ())

    @property
    def variant(self) -> str | None:
        """The options joined by "+", or None if there are none."""
        return "+".join(self.options) or None

    def to_dict(self) -> dict[str, object]:
        """Return the library, precision, options and any per-layer precisions as a dict for JSON."""
        plain = {"library": self.library, "precision": self.precision, "variant": self.variant}
        return {**plain, "overrides": dict(self.overrides)} if self.overrides else {**plain}

    def __str__(self) -> str:
        """Return the library and precision, with any options, overrides and cast in parentheses."""
        details = filter(None, [self.variant, *(f"{step} in {other}" for step, other in self.overrides)])
        details = filter(None, [*details, self.cast_from and f"on {self.cast_from} arrays"])
        return f"{self.library} {self.precision} ({', '.join(details)})".removesuffix(" ()")
