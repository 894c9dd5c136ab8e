"""The status page. It holds no data: its script asks for it, and shows it as text."""

import base64
import hashlib
from dataclasses import fields
from pathlib import Path
from typing import Any

from precadvisor.advice.answer import Advice
from precadvisor.advice.wording import describe
from precadvisor.core.plain import plain
from precadvisor.core.templates import render_template
from precadvisor.libraries import LIBRARIES
from precadvisor.workloads import WORKLOADS
from precadvisor.workloads.fields import FIELDS, PARAMETERS, Field

_HERE = Path(__file__).parent


def render_page() -> tuple[str, str]:
    """The HTML, and a Content-Security-Policy that allows its own style and script alone."""
    style = _read(_HERE.parent / "pages" / "page.css") + _read(_HERE / "page.css")
    script = _read(_HERE / "page.js")
    inputs = [_input(field) for field in FIELDS.values() if field.travels and field.local]
    html = render_template(
        _HERE / "page.html", style=style, script=script, workloads=WORKLOADS, inputs=inputs
    )
    return html, (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )


def present_advice(advice: Advice) -> dict[str, Any]:
    """What the terminal prints by default, with --explain and with --code."""
    return {
        "short": plain(describe(advice)),
        "explained": plain(describe(advice, explain=True)),
        "program": advice.snippet,
    }


def _input(field: Field) -> dict[str, Any]:
    """A workload's parameter is shown only with the workloads that take it."""
    takers = [
        name
        for name, workload in WORKLOADS.items()
        if field not in PARAMETERS or field.name in {each.name for each in fields(workload)}
    ]
    return {
        "name": field.flag,
        "switch": field.kind.json is bool,
        "several": field.kind.json == list[str],
        "default": f"{field.default:g}" if isinstance(field.default, float) else field.default or "",
        "choices": LIBRARIES if field.name == "libraries" else field.kind.choices,
        "workloads": takers,
    }


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
