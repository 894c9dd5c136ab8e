"""The state of one caller's use of this machine: the store, the workers, the deadline and any findings."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from precadvisor.backends import BACKENDS, HOST
from precadvisor.core.devices import Device
from precadvisor.core.errors import CannotStartError, DeadlineError, WorkerError
from precadvisor.core.plain import plain
from precadvisor.core.restore import restore
from precadvisor.core.results import Finding
from precadvisor.trials.fingerprint import machine_fingerprint
from precadvisor.trials.store import PASSING, Entry, Store
from precadvisor.trials.worker.pool import Progress, Workers

DAY = 86400
_MOST_ATTEMPTS = 3  # In a day, on a device that looks idle and still disturbs its measurements.
_INCOMPLETE = "measurement-incomplete"


class Policy(NamedTuple):
    """Hooks for a long-running caller, such as the daemon, which shares the machine with other work."""

    objection: Callable[[Device], Finding | None] = lambda device: None  # To measuring the device now.
    on_failure: Callable[[str], None] = lambda message: None  # Hears of each worker that fails.
    store_only: bool = False  # Raises `NeedsWorker` where a worker would look at the machine.
    # Outlives the Machine. It holds what the store will not keep, such as a driver's fault.
    recent: dict[tuple[str, str, str], Entry] | None = None


class Machine:
    """One caller's store, workers and deadline, with the devices and findings gathered so far."""

    def __init__(
        self,
        timeout: float,
        *,
        refresh: bool = False,
        progress: Progress | None = None,
        policy: Policy | None = None,
    ) -> None:
        """Set up the result store and worker pool, start the deadline, and hash the machine's setup."""
        self._policy = policy = policy or Policy()
        self.store = Store(lambda: self.workers.seconds_left)
        self.workers = Workers(self.store, timeout, progress, policy.on_failure, policy.store_only)
        self.refresh = refresh
        self.fingerprint = machine_fingerprint()
        self.complete = True
        self.detected: dict[str, list[Device]] = {}  # By kind.
        self.probed: dict[str, Device] = {}  # By id.
        self._asked_at = time.time()
        self._findings: list[Finding] = []
        self._busy: dict[str, bool] = {}
        self._objections: dict[str, Finding | None] = {}

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The findings so far without repeats, and any problem with the store."""
        return tuple(dict.fromkeys([*self._findings, *filter(None, [self.store.problem])]))

    def next_question(self, timeout: float) -> None:
        """Reset the deadline for another question. Devices stay known, and workers stay running."""
        self.workers.deadline = time.monotonic() + timeout
        self._asked_at = time.time()
        self.complete = True
        self.withdraw(_INCOMPLETE)

    def close(self) -> None:
        """Stop the workers and close the store."""
        self.workers.close()
        self.store.close()

    def note(self, *findings: Finding) -> None:
        """Add notes or warnings, to be shown to the user with the answer."""
        self._findings += findings

    def withdraw(self, rule: str) -> None:
        """Remove the notes and warnings that have this rule id from the answer."""
        self._findings = [finding for finding in self._findings if finding.rule != rule]

    def note_failure(self, what: str, error: WorkerError | str, fix: str | None = None) -> None:
        """Mark the answer as incomplete, with a warning. `what` completes the sentence "Could not ..."."""
        self.complete = False
        late = isinstance(error, DeadlineError)
        # Every step after the deadline fails too, so only the one that was cut short is named.
        cut_short = f"The time ran out while {self.workers.activity}."
        if (late or self.workers.seconds_left <= 0) and all(f.message != cut_short for f in self._findings):
            advice = f"Allow more time. If that does not help, it hangs. {fix or 'Run `precadvisor doctor`.'}"
            self.note(Finding(_INCOMPLETE, "warning", cut_short, advice))
        if not late:
            fix = None if isinstance(error, CannotStartError) else fix
            self.note(Finding(_INCOMPLETE, "warning", f"Could not {what}: {error}.", fix))

    def may_measure(self, device: Device) -> bool:
        """Return whether the policy allows measuring the device. If not, mark the answer as incomplete."""
        if device.id not in self._objections:  # Asked once: afterwards the load would be our own.
            self._objections[device.id] = self._policy.objection(device)
        if objection := self._objections[device.id]:
            self.complete = False
            self.note(objection)
        return objection is None

    def keep(self, kind: str, scope: str, key: str, value: Mapping[str, object], *, lasting: bool) -> None:
        """Save a result in the on-disk store. One that is not `lasting`, as from a busy device, expires."""
        if not lasting:
            earlier = self.unreliable(kind, scope, key)
            value = {**value, "attempts": 1 + (_attempts(earlier) if earlier else 0)}
            self.store.forget(PASSING + kind, before=time.time() - DAY)
        self.store.put(kind if lasting else PASSING + kind, scope, key, plain(value))
        if self._policy.recent is not None and kind != "trial":
            self._policy.recent[kind, scope, key] = Entry(plain(value), time.time())

    def recall(
        self,
        kind: str,
        scope: str,
        key: str = "",
        lifetime: float | None = None,
        device: Device | None = None,
    ) -> Entry | None:
        """Return the stored result under this key if it is younger than `lifetime` seconds, or None.

        A result measured while the device was busy is returned only if it is newer than the current question,
        if `device` is still busy, or if repeated attempts did no better. A refresh always gets None.
        """
        if self.refresh:
            return None
        stored = self.store.get(kind, scope, key)
        if stored and (lifetime is None or abs(time.time() - stored.created) < lifetime):
            return stored
        if unreliable := self.unreliable(kind, scope, key):
            fresh = self._asked_at <= unreliable.created
            if fresh or (device and (_attempts(unreliable) >= _MOST_ATTEMPTS or self._still_busy(device))):
                return unreliable
        return (self._policy.recent or {}).get((kind, scope, key))

    def recall_devices(self, kind: str) -> bool:
        """Load the stored devices of one kind into `detected`, and return whether they are known."""
        # The fingerprint misses some changes, such as a new power limit, so detection is repeated daily.
        entry = kind not in self.detected and self.recall("devices", self.fingerprint, kind, DAY)
        if entry and (entry.value["devices"] or not BACKENDS[kind].undetected):
            self.detected[kind] = restore(list[Device], entry.value["devices"])
            self.note(*restore(list[Finding], entry.value["findings"]))
        return kind in self.detected

    def unreliable(self, kind: str, scope: str, key: str) -> Entry | None:
        """Return the temporary result under this key, as from a busy device, if under a day old, or None."""
        entry = self.store.get(PASSING + kind, scope, key)
        return entry if entry and 0 <= time.time() - entry.created < DAY else None

    def _still_busy(self, device: Device) -> bool:
        """Return whether other programs are using the device. A worker checks once for each device."""
        if device.id not in self._busy and not self._policy.store_only:
            self.workers.report(f"seeing whether {device.name} is still busy")
            self._busy[device.id] = True  # With no way to look, there is no way to measure either.
            with suppress(WorkerError):
                [self._busy[device.id]] = self.workers.start(HOST.kind, "is_busy", device)
        return self._busy.get(device.id, False)

    def collect(
        self, results: Iterator[Any], what: str, fix: str | None = None
    ) -> tuple[list[Device], list[Finding], bool]:
        """Read a worker task's results, and return its devices, its findings and whether it finished."""
        received: list[Any] = []
        finished = True
        try:
            received.extend(results)
        except WorkerError as error:
            self.note_failure(what, error, fix)
            finished = False
        findings = [item for item in received if isinstance(item, Finding)]
        self.note(*findings)
        return [item for item in received if isinstance(item, Device)], findings, finished


def _attempts(entry: Entry) -> int:
    """Return how many measurements in a row have given an unreliable result."""
    attempts = entry.value.get("attempts")
    return attempts if isinstance(attempts, int) else 1
