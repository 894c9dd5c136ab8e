"""Fills in the snippet templates in snippets/."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from precadvisor.core.templates import render_template

_FOLDER = Path(__file__).parent / "snippets"


def render(name: str, /, *, when: Iterable[str] = (), **values: object) -> str:
    """Fills in a template. The values are our own numbers and names, never a user's text.

    In the template, `when.fp16` is true if `when` holds that tag.
    """
    tags = defaultdict(bool, dict.fromkeys(when, True))
    return render_template(_FOLDER / f"{name}.tmpl", when=tags, **values)


class Snippet(NamedTuple):
    """A program that is written out only when it is read, as a stored answer would notice loading Jinja."""

    template: str
    tags: Sequence[str]
    values: Mapping[str, object]

    def adding(self, *tags: str, **values: object) -> "Snippet":
        return Snippet(self.template, [*self.tags, *tags], {**self.values, **values})

    def __str__(self) -> str:
        return render(self.template, when=self.tags, **self.values)
