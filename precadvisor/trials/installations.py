"""Finds this machine's installed libraries with a worker, or reads them from the store."""

import time
from collections.abc import Iterable
from typing import Any

from precadvisor.backends import BACKENDS
from precadvisor.core.errors import CannotStartError, DeadlineError, KilledError, WorkerError
from precadvisor.core.results import Finding
from precadvisor.core.trial import Installation
from precadvisor.libraries import LIBRARIES
from precadvisor.runners.locate import reinstall_command
from precadvisor.trials.fingerprint import modified
from precadvisor.trials.machine import DAY, Machine

_FAULT_LIFETIME = 3600  # A library's failure to load may have a passing cause.

Installations = dict[str, Installation | None]


def find_libraries(machine: Machine, names: Iterable[str], kind: str) -> Installations:
    """Return each library's installation, or None if it is not installed.

    A library that is broken, or that there was no time to look for, is left out.
    """
    found: Installations = {}
    if unknown := [name for name in names if not _recall(machine, name, found)]:
        with machine.workers.looking():
            try:
                for name in unknown:
                    if not _recall(machine, name, found):
                        _locate(machine, name, kind, found)
            except WorkerError as error:
                machine.note_failure("look for libraries", error)
    return found


def _recall(machine: Machine, name: str, found: Installations) -> bool:
    """Add a library's stored installation to `found`, and return whether the store had a current answer."""
    entry = machine.recall("library", machine.fingerprint, name, DAY)
    if entry is None or (row := entry.value)["modified"] != modified(row["path"]):
        return False
    if "fault" not in row:
        fields = {field: row[field] for field in Installation._fields if field in row}
        found[name] = row["version"] and Installation(**fields)
    elif time.time() - entry.created < _FAULT_LIFETIME:
        _note_broken(machine, name, row["fault"])
    else:
        return False
    return True


def _locate(machine: Machine, name: str, kind: str, found: Installations) -> None:
    """Look for a library in a worker, add it to `found`, and store the outcome.

    Each library is a task of its own, as NVIDIA's are loaded for their version, and one may crash.
    """
    machine.workers.report(f"looking for {LIBRARIES[name].title}")
    row: dict[str, Any] = dict.fromkeys(Installation._fields)
    try:
        [found[name]] = machine.workers.start(kind, "locate", name)
    except (DeadlineError, CannotStartError, KilledError):
        raise
    except WorkerError as error:
        row["fault"] = str(error)
        _note_broken(machine, name, row["fault"])
    row = installation._asdict() if (installation := found.get(name)) else row
    machine.store.put("library", machine.fingerprint, name, row | {"modified": modified(row["path"])})


def _note_broken(machine: Machine, name: str, cause: str) -> None:
    """Add a warning that an installed library does not load, with the command that reinstalls it."""
    # Which package to install depends on the accelerator, but that is not worth a worker.
    kinds = [BACKENDS[kind].kind for kind in LIBRARIES[name].kinds if BACKENDS[kind].accelerator]
    known = [machine.detected[kind] for kind in kinds if machine.recall_devices(kind)]
    stand_ins = filter(None, (backend.undetected for backend in BACKENDS.values()))
    library, device = LIBRARIES[name], next((devices[0] for devices in known if devices), next(stand_ins))
    message = f"Cannot load {library.title}, although it is installed: {cause}."
    machine.note(
        Finding("library-broken", "warning", message, reinstall_command(library.install_command(device)))
    )
