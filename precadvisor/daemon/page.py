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
    """Return the page's HTML, and a Content-Security-Policy that allows only its own style and script."""
    style = _read(_HERE.parent / "pages" / "page.css") + _read(_HERE / "page.css")
    script = _read(_HERE / "page.js")
    inputs = [_form_input(field) for field in FIELDS.values() if field.travels and field.local]
    html = render_template(
        _HERE / "page.html", style=style, script=script, workloads=WORKLOADS, inputs=inputs
    )
    return html, (
        f"default-src 'none'; style-src {_csp_hash(style)}; script-src {_csp_hash(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )


def present_advice(advice: Advice) -> dict[str, Any]:
    """Return the advice as the terminal prints it by default, with --explain and with --code."""
    return {
        "short": plain(describe(advice)),
        "explained": plain(describe(advice, explain=True)),
        "program": advice.snippet,
    }


def _form_input(field: Field) -> dict[str, Any]:
    """Return the template values for one input of the web page's form: its name, default, choices and so on.

    "workloads" lists the workloads for which the input is shown.
    """
    workloads = [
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
        "workloads": workloads,
    }


def _read(path: Path) -> str:
    """Return the text of one of the page's files."""
    return path.read_text(encoding="utf-8")


def _csp_hash(text: str) -> str:
    """Return the source expression that allows this inline text in a Content-Security-Policy."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
