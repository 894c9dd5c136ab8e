"""Advises on a run that has ended."""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from precadvisor.core.devices import Device
from precadvisor.core.errors import Error
from precadvisor.scripts.advising import Adviser
from precadvisor.scripts.answer import ScriptAdvice, conclude
from precadvisor.scripts.findings import findings_of
from precadvisor.scripts.patch import as_patch, patch_root
from precadvisor.scripts.profile import Profile
from precadvisor.scripts.record import Record
from precadvisor.trials.detection import select_device
from precadvisor.trials.machine import Machine

_DETECTING_SECONDS = 10
_REPORTING_SECONDS = 4  # For our own imports, for ending the last worker, and for writing the files.


class Outcome(NamedTuple):
    """The answer, with what the patch and the page are made from."""

    advice: ScriptAdvice
    patch: bytes
    root: str  # The folder that the patch is applied in.
    profile: Profile


def advise_on_run(
    record: Record,
    status: int,
    folder: Path,
    tolerance: object,
    timeout: float,
    progress: Callable[[str], None] | None,
) -> Outcome:
    """Tune the slow code of a finished script run, and return the advice, the patch and the profile.

    `status` is the script's exit status, and `folder` holds the snapshots of its variables. After Ctrl-C, the
    advice so far is returned.
    """
    profile = Profile(record)
    with closing(Machine(min(timeout, _DETECTING_SECONDS))) as machine:

        @cache
        def device_at(place: str) -> Device | None:
            with suppress(Error):
                return select_device(machine, place)
            return None

        findings = list(findings_of(profile, device_at))
        spent = min(timeout, _DETECTING_SECONDS) - machine.workers.seconds_left
    adviser = Adviser(profile, folder, tolerance, progress)
    with suppress(KeyboardInterrupt):
        adviser.advise(max(timeout - spent - _REPORTING_SECONDS, timeout / 2))
    edits = [edit for each in adviser.advised for edit in each.verdict.edits]
    root = patch_root(edits, os.getcwd())
    return Outcome(conclude(profile, adviser, findings, status), as_patch(edits, root), root, profile)
