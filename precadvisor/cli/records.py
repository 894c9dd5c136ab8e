"""`precadvisor records`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from precadvisor.api.advising import make_profile
from precadvisor.catalog.facts.records import DAMAGE, read_records, record_files, user_folder
from precadvisor.cli.output import JsonFlag, print_json, progress_line, table
from precadvisor.core.errors import BadInput
from precadvisor.core.results import DISTURBED
from precadvisor.core.units import printable, quote


def records(
    action: Annotated[str, typer.Argument(metavar="ACTION", help="list or add.")] = "list",
    profile: Annotated[
        str | None,
        typer.Argument(metavar="PROFILE", help="To add: a saved profile. Default: this machine's."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the recorded measurements behind the estimates, or add a profile's trials to them."""
    if action not in ("list", "add"):
        raise BadInput(f"unknown action {quote(action)}; choose from list, add")
    if profile and action == "list":
        raise BadInput("list takes no profile; `precadvisor records add PROFILE` adds one")
    paths = record_files()
    if action == "add":
        from precadvisor.api.recording import save_records

        with progress_line() as progress:
            given = make_profile(profile, progress)
            paths = list(save_records(given, user_folder(), "a profile that you added"))
        for disturbance in (finding for finding in given.findings if finding.rule == DISTURBED):
            print(printable(f"precadvisor: {disturbance.message} That device is left out."), file=sys.stderr)
    files = [_summary(path) for path in paths]
    if as_json:
        print_json({"files": files})
        return
    rows = [
        (f["device"] or "", str(f["workloads"]), f["path"] if f["added"] else "built in", f["problem"] or "")
        for f in files
    ]
    print(*table([("device", "workloads", "file", "problem"), *rows]), sep="\n")


def _summary(path: Path) -> dict[str, Any]:
    """Summarise a file of recorded benchmark results: its device, its number of workloads, and any damage."""
    found, problem = [], None
    try:
        found = list(read_records(path))
    except DAMAGE as error:
        problem = f"not used: {printable(str(error))}"
    return {
        "path": str(path),
        "added": path.parent == user_folder(),
        "device": printable(found[0].device.name) if found else None,
        "workloads": len(found),
        "problem": problem,
    }
