"""One way to run a workload."""

from enum import Enum
from typing import NamedTuple


class Option(str, Enum):
    """The base of each library's options. One equals its name, as files and later releases give it."""

    def __str__(self) -> str:
        return str(self.value)


class Setting(NamedTuple):
    library: str
    precision: str
    options: tuple[Option | str, ...] = ()
    overrides: tuple[tuple[str, str], ...] = ()  # Steps that run in another precision: (step, precision).
    cast_from: str | None = (
        None  # In a trial: the type of the caller's arrays, if it needs casts to and from it.
    )

    @staticmethod
    def parse(library: str, precision: str, variant: str | None = None) -> "Setting":
        return Setting(library, precision, tuple(variant.split("+")) if variant else ())

    @property
    def variant(self) -> str | None:
        """How the options are printed."""
        return "+".join(self.options) or None

    def to_dict(self) -> dict[str, object]:
        plain = {"library": self.library, "precision": self.precision, "variant": self.variant}
        return {**plain, "overrides": dict(self.overrides)} if self.overrides else {**plain}

    def __str__(self) -> str:
        details = filter(None, [self.variant, *(f"{step} in {other}" for step, other in self.overrides)])
        details = filter(None, [*details, self.cast_from and f"on {self.cast_from} arrays"])
        return f"{self.library} {self.precision} ({', '.join(details)})".removesuffix(" ()")
