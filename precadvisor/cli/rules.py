"""`precadvisor rules`."""

import difflib
from typing import Annotated

import typer

from precadvisor.advice.rules import all_rules
from precadvisor.cli.output import JsonFlag, bold, paragraph, print_json
from precadvisor.core.errors import BadInput
from precadvisor.core.units import quote
from precadvisor.runners.rule import Rule


def rules(
    rule_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="Only this rule, with its source.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List and explain the rules behind the advice."""
    chosen = all_rules() if rule_id is None else [_find(rule_id)]
    if as_json:
        print_json({"rules": chosen})
        return
    for rule in chosen:
        print(bold(rule.id), paragraph(rule.explanation, "  "), sep="\n")
        if rule_id is not None:
            details = (("Fix", rule.fix), ("Source", rule.source))
            print(*(paragraph(f"{label}: {text}", "  ") for label, text in details if text), sep="\n")


def _find(rule_id: str) -> Rule:
    """Return the rule with this id, or raise `BadInput` with the nearest ids."""
    known = {rule.id: rule for rule in all_rules()}
    name = rule_id.strip().lower().replace("_", "-")
    if name not in known:
        nearest = ", ".join(difflib.get_close_matches(name[:100], known, cutoff=0))
        raise BadInput(
            f"unknown rule {quote(rule_id)}; the nearest are {nearest}; `precadvisor rules` lists all"
        )
    return known[name]
