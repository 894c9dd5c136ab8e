"""Fills in Jinja templates: snippets, microkernels, pages and deployment files."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jinja2 import Environment


def render_template(path: Path, /, **values: object) -> str:
    """Render a template, which may include the others in its folder. In *.html, every value is escaped."""
    return _environment(path.parent).get_template(path.name).render(values)


@cache
def _environment(folder: Path) -> "Environment":
    """Return the Jinja environment for the templates in a folder."""
    import jinja2

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html"]),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
