"""Fills in the code templates in snippets/."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.core.templates import render_template

_FOLDER = Path(__file__).parent / "snippets"


def render(name: str, /, *, when: Iterable[str] = (), **values: object) -> str:
    """Return a template filled in, as code that needs no precadvisor.

    In the template, `when.fp16` is true if `when` holds that tag. Values are not escaped, so a user's text
    must be quoted first. What the template imports from precadvisor is copied into the result.
    """
    from precadvisor.runners.inlining import inline_imports

    return inline_imports(_fill_in(name, when, values))


def _fill_in(name: str, tags: Iterable[str], values: Mapping[str, object]) -> str:
    """Render the named Jinja template with the values. In it, `when.TAG` is true for each tag given."""
    when = defaultdict(bool, dict.fromkeys(tags, True))
    return render_template(_FOLDER / f"{name}.tmpl", when=when, **values)


def true_tags(**conditions: object) -> list[str]:
    """Return the names of the conditions that are true, as tags for a template."""
    return [name for name, holds in conditions.items() if holds]


class Snippet(NamedTuple):
    """A template and its values. `str` fills it in, so a stored answer need not wait for Jinja to load."""

    template: str
    tags: Sequence[str]
    values: Mapping[str, object]

    def adding(self, *tags: str, **values: object) -> "Snippet":
        """Return a copy with further tags and values."""
        return Snippet(self.template, [*self.tags, *tags], {**self.values, **values})

    def execute(self) -> dict[str, Any]:
        """Run the code in this process, where it can import from precadvisor, and return its globals."""
        names: dict[
            str, Any
        ] = {}  # With a `__name__`, torch.compile would look its globals up in that module.
        exec(compile(_fill_in(*self), self.template, "exec"), names)
        return names

    def __str__(self) -> str:
        """Render the template into the program's text."""
        return render(self.template, when=self.tags, **self.values)
