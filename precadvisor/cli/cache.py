"""`precadvisor cache`."""

import shutil
from collections import Counter
from contextlib import closing
from typing import Annotated, Any

import typer

from precadvisor.cli.output import JsonFlag, finding_lines, print_json, table
from precadvisor.core.errors import BadInput
from precadvisor.core.units import format_bytes, format_shape, printable, quote
from precadvisor.runners.builds import clear_builds, kept_builds
from precadvisor.trials.store import Store
from precadvisor.workloads.models.onnx_file import MEMO_FOLDER


def cache(
    action: Annotated[str, typer.Argument(metavar="ACTION", help="show or clear.")] = "show",
    as_json: JsonFlag = False,
) -> None:
    """Show or clear the stored measurements and builds."""
    if action not in ("show", "clear"):
        raise BadInput(f"unknown action {quote(action)}; choose from show, clear")
    with closing(Store()) as store:
        if action == "clear":
            clear_builds()
            shutil.rmtree(store.path.with_name(MEMO_FOLDER), ignore_errors=True)
            store.clear()
        devices = [entry.value["device"]["name"] for entry in store.entries("peaks")]
        trials = [entry.value for entry in store.entries("trial")]
        findings = [store.problem] if store.problem else []
    sizes = kept_builds().values()
    if as_json:
        stored = {"path": str(store.path), "devices": devices, "trials": len(trials), "measurements": trials}
        print_json(stored | {"builds": len(sizes), "build_bytes": sum(sizes), "findings": findings})
        return
    verb = "Cleared" if action == "clear" else "Store"
    lines = [printable(f"{verb}: {store.path}"), printable(f"Probed devices: {', '.join(devices) or 'none'}")]
    lines += [f"Builds: {len(sizes)}, taking {format_bytes(sum(sizes))}"] if sizes else []
    if workloads := Counter(_describe(trial["workload"]) for trial in trials):
        lines += table([("trials", "workload"), *((str(count), name) for name, count in workloads.items())])
    print(*lines, *finding_lines(findings), sep="\n")


def _describe(workload: dict[str, Any]) -> str:
    """Describe a workload from its stored fields alone, since its model may no longer exist."""
    details = "".join(
        f", {name}" if value is True else f", {name} {value}"
        for name, value in workload.items()
        if name not in ("name", "shape", "model_digest") and value and (value is True or value != 1)
    )
    shape = workload.get("shape")
    size = f" {format_shape(shape)}" if isinstance(shape, list) else ""
    return f"{workload['name']}{size}{details}"
