"""`precadvisor doctor`."""

import platform
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import typer

from precadvisor.api.config import load_config
from precadvisor.backends import BACKENDS, HOST, backend_of
from precadvisor.backends.cuda.faults import NO_DRIVER
from precadvisor.catalog.facts.records import DAMAGE, read_records, user_folder
from precadvisor.cli.output import JsonFlag, bold, join_blocks, paragraph, print_json, progress_line
from precadvisor.core.devices import OTHER_GPU_KINDS, Device
from precadvisor.core.errors import BadInput, WorkerError
from precadvisor.core.results import Finding
from precadvisor.core.units import describe_exception
from precadvisor.core.version import __version__
from precadvisor.libraries import LIBRARIES
from precadvisor.runners.base import Library
from precadvisor.runners.locate import reinstall_command
from precadvisor.trials.detection import find_devices
from precadvisor.trials.installations import find_libraries
from precadvisor.trials.machine import Machine

_SECONDS_PER_CHECK = 60
_MEASURING_PACKAGES = ("llvmlite.binding", "psutil")
_HEADINGS = {"found": "Found", "missing": "Missing, and optional", "broken": "Broken"}


class Check(NamedTuple):
    """The result of checking one part of the installation."""

    name: str
    status: str  # One of _HEADINGS.
    detail: str
    fix: str | None = None


_SEND_A_PROFILE = Check(
    "profile",
    "missing",
    "our figures for such GPUs come from public sources, as we own none",
    "Run `precadvisor recommend --workload gemm --shape 4096x4096x4096`, then `precadvisor probe --json > "
    "profile.json`, and attach that file to an issue in the project's tracker. Nothing in it names you.",
)


def doctor(as_json: JsonFlag = False) -> None:
    """Say what was found, what is missing or broken, and how to fix it. Exit with 1 if any is broken."""
    with (
        progress_line() as progress,
        closing(Machine(_SECONDS_PER_CHECK, refresh=True, progress=progress)) as machine,
    ):
        checks = list(_run_checks(machine))
    if as_json:
        print_json({"checks": checks})
    else:
        print(_render(checks))
    if any(check.status == "broken" for check in checks):
        raise typer.Exit(1)


def _render(checks: list[Check]) -> str:
    """Format the checks for the terminal, grouped by status."""
    blocks = []
    for status, heading in _HEADINGS.items():
        lines = []
        for check in checks:
            if check.status == status:
                lines.append(paragraph(f"{check.name}: {check.detail}", "  ", "    "))
                lines += [paragraph(check.fix, "    → ", "      ")] if check.fix else []
        blocks += [[bold(heading), *lines]] if lines else []
    if all(check.status != "broken" for check in checks):
        blocks.append(["Nothing is broken."])
    return join_blocks(blocks)


def _run_checks(machine: Machine) -> Iterator[Check]:
    """Check the user's config and data files, the devices, the cache of measurements and each library."""
    yield Check("precadvisor", "found", f"{__version__}, Python {platform.python_version()}, {sys.platform}")
    yield from _check_user_files()
    devices = find_devices(machine, *BACKENDS)
    for kind in BACKENDS.keys() - {HOST.kind}:
        machine.workers.dismiss(kind)
    yield from (Check(device.id, "found", _describe(device)) for device in devices)
    if any(device.kind in OTHER_GPU_KINDS for device in devices):
        yield _SEND_A_PROFILE
    machine.store.entries("trial")  # Damage shows only when it is read.
    yield from map(_from_finding, machine.findings)
    if not machine.store.problem:
        yield Check("store", "found", str(machine.store.path))
    for module in _MEASURING_PACKAGES:
        if failure := _import_failure(machine, module):
            package = module.partition(".")[0]
            yield Check(package, "broken", failure, reinstall_command(f"pip install {package}"))
    for library in LIBRARIES.values():
        if served := [device for device in devices if device.kind in library.kinds]:
            yield _check_library(
                machine, library, max(served, key=lambda device: backend_of(device).accelerator)
            )


def _check_user_files() -> Iterator[Check]:
    """Check that the user's config file, and the files of measurements that they added, can be read."""
    try:
        if path := load_config().path:
            yield Check("config", "found", str(path))
    except BadInput as error:
        yield Check("config", "broken", str(error), "Correct it, or set PRECADVISOR_CONFIG to another file.")
    for path in sorted(user_folder().glob("*.jsonl")):
        try:
            yield Check("records", "found", f"{len(list(read_records(path)))} in {path}")
        except DAMAGE as error:
            detail = f"{path} is not used: {describe_exception(error)}"
            yield Check("records", "broken", detail, "Move it away, and run `precadvisor records add` again.")


def _describe(device: Device) -> str:
    """Return a device's name and its driver's versions."""
    versions = backend_of(device).versions(device)
    return ", ".join([device.name, *(f"{name} {number}" for name, number in versions.items() if number)])


def _from_finding(finding: Finding) -> Check:
    """Convert a note or warning from device detection or the measurement cache to a `doctor` result."""
    if finding.rule in (NO_DRIVER.rule, "gpu-without-driver", "gpu-unreachable", "gpu-unseen-by-torch"):
        return Check("gpu", "missing", finding.message, finding.fix)
    status = "found" if finding.severity == "info" else "broken"
    return Check(finding.rule, status, finding.message, finding.fix)


def _check_library(machine: Machine, library: Library, device: Device) -> Check:
    """Check that a library is installed, can be imported and can use the device."""
    machine.next_question(_SECONDS_PER_CHECK)
    install, before = library.install_command(device), machine.findings
    located = find_libraries(machine, [library.name], HOST.kind)
    if library.name not in located:
        cause = " ".join(finding.message for finding in machine.findings if finding not in before)
        return Check(library.name, "broken", cause, reinstall_command(install))
    if (found := located[library.name]) is None:
        return Check(library.name, "missing", "not installed", install)
    # NVIDIA's libraries were loaded to read their version. A package has only been seen on the disk.
    if (module := _module_name(found.path)) and (failure := _import_failure(machine, module)):
        detail = f"{found.version} is installed, but {failure}"
        return Check(library.name, "broken", detail, reinstall_command(install))
    if device.kind in found.kinds:
        return Check(library.name, "found", found.version)
    if tuple(found.kinds) == (HOST.kind,):
        return Check(
            library.name, "found", f"{found.version}, built for the CPU only", reinstall_command(install)
        )
    return Check(library.name, "found", f"{found.version}, which does not reach {device.id}")


def _module_name(path: str | None) -> str | None:
    """Return the name of the package whose __init__.py this is, or None for any other file."""
    file = Path(path or "")
    return file.parent.name if file.name == "__init__.py" else None


def _import_failure(machine: Machine, module: str) -> str | None:
    """Import a module in a new subprocess, and return why that fails, or None if it works."""
    machine.next_question(_SECONDS_PER_CHECK)
    machine.workers.report(f"importing {module}")
    try:
        list(machine.workers.start(HOST.kind, "import_package", module))
    except WorkerError as error:
        return f"importing {module} fails: {error}"
    finally:
        machine.workers.dismiss(HOST.kind)  # What one package leaves behind must not be blamed on the next.
    return None
