"""The words of the report on a script, for the terminal and the page."""

import os
import shlex
from collections.abc import Sequence

from precadvisor.core.units import format_speed, printable
from precadvisor.scripts.answer import ScriptAdvice, Site
from precadvisor.scripts.outcome import Outcome
from precadvisor.scripts.profile import place_of

_MOST_SITES, _MOST_NOTES = 8, 4


def cells_of(site: Site) -> list[str]:
    """Return the table cells for a slow place in a script: time share, precision, change, speed-up, error."""
    change = site.change or site.activity or ("keep" if site.advice else "not tried" if site.reason else "")
    error = "" if site.error is None else f"{site.error:.1e}"
    return [f"{site.share:.0%}".rjust(4), site.precision or "", change, format_speed(site.speedup), error]


def rows(advice: ScriptAdvice) -> list[list[str]]:
    """Return the report's table of the script's slowest functions and statements, heading row first."""
    found = [[place_of((s.file, s.line)), s.name, *cells_of(s)] for s in advice.sites[:_MOST_SITES]]
    return [["line", "place", "time", "ran in", "change", "gain", "error"], *found]


def notes(advice: ScriptAdvice) -> list[str]:
    """Return the distinct explanations of the advice on the script's slowest places, each with its line."""
    found: dict[str, Site] = {}
    for site in advice.sites[:_MOST_SITES]:
        if site.reason:
            found.setdefault(site.reason, site)
    return [f"{place_of((s.file, s.line))}: {reason}" for reason, s in found.items()][:_MOST_NOTES]


def how_to_check(outcome: Outcome, arguments: Sequence[str], diff: str | None) -> tuple[str, list[str]]:
    """Return the caveat about a run's changes, and the commands that check them on the whole program."""
    if not outcome.patch:
        return "", []
    caveat = "Each error is that of one call or loop, not of the program's final result."
    if diff is None:
        caveat += " With --diff FILE, the changes are written as a patch."
    python = printable(shlex.join(["python", *arguments]).replace("python -- ", "python ", 1))
    elsewhere = "" if outcome.root == os.getcwd() else f" -d {shlex.quote(outcome.root)}"
    patch = printable(f"patch -p1{elsewhere} < {'FILE' if diff is None else shlex.quote(diff)}")
    return f"{caveat} To check the whole:", [f"{python} > before.txt; {patch}; {python} | diff before.txt -"]
