"""The GPUs of cloud instances. The head of instances.toml says what each field means."""

import re
from functools import cache
from typing import NamedTuple

from precadvisor.core.resources import DATABASE, read_toml
from precadvisor.core.units import squash

_PATH = DATABASE / "instances.toml"


class Instance(NamedTuple):
    """A type of cloud instance."""

    name: str
    count: int  # type: ignore[assignment]
    cloud: str
    gpu: str
    source: str
    confirmed: bool = True


@cache
def instances() -> dict[str, Instance]:
    """Return the database's cloud GPU instance types, such as g5.xlarge, by normalised name."""
    return {
        squash(name): Instance(name, count, **{key: value for key, value in row.items() if key != "counts"})
        for row in read_toml(_PATH)["instances"]
        for name, count in row["counts"].items()
    }


def instance_spelling(text: str) -> str:
    """Normalise an instance's name, and drop the words around it such as "AWS" and "GPU"."""
    prefixes = "|".join(read_toml(_PATH)["prefixes"])
    return squash(re.sub(rf"^(({prefixes})[ ._:-]+)+|\b(gpu|instance|pro|tesla|nvidia)\b", "", text.lower()))
