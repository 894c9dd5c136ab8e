"""Keeps the daemon's view of the machine up to date: its devices, standing advice, labels and warnings."""

import logging
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.advice.answer import Advice
from precadvisor.advice.reasons import reason_of
from precadvisor.api.advising import PROBE_TIMEOUT, profile_here
from precadvisor.backends.cuda.faults import lost_gpu
from precadvisor.core.devices import LIVE_FIELDS, Device, Gpu, has_cuda
from precadvisor.core.errors import Error, NeedsWorker, Stopping
from precadvisor.core.plain import SCHEMA_VERSION, plain
from precadvisor.core.results import Finding
from precadvisor.core.units import describe_exception
from precadvisor.core.version import __version__
from precadvisor.daemon import history
from precadvisor.daemon.asking import advice_job
from precadvisor.daemon.jobs import JobQueue, QueuedJob
from precadvisor.daemon.labels import label_question, labels_of, write_labels
from precadvisor.daemon.live import Live, read_live
from precadvisor.daemon.page import present_advice
from precadvisor.trials.fingerprint import device_identity
from precadvisor.trials.machine import Machine
from precadvisor.trials.peaks import with_peaks
from precadvisor.trials.store import Store

LOOK_SECONDS = 2.0
_ROUND_SECONDS = 600  # Then what a busy GPU or a fault prevented is tried again.
_PEAK_LIFETIME = 86400  # Without new probes, a peak could never be seen to fall.
_FAILURE_SHOWN_SECONDS = 3600
_LABEL_LIFETIME = 3600
_STALE_SECONDS = 30
_log = logging.getLogger("precadvisor")


class _Survey(NamedTuple):
    """The devices and findings of the latest detection."""

    devices: Sequence[Device] = ()
    findings: Sequence[Finding] = ()


class _Standing(NamedTuple):
    """A standing workload's advice, as JSON and as the page shows it."""

    document: dict[str, Any]
    for_page: dict[str, Any]


def _standing(job: QueuedJob, advice: Advice) -> _Standing:
    """Convert the advice for a workload listed in the config to JSON for /v1/status and the web page."""
    return _Standing(advice.to_dict(), present_advice(advice) | {"asked": job.asked})


class Service:
    """The daemon's state, and the background threads that keep it up to date.

    The threads replace whole attributes and never change them in place, so `status` needs no lock.
    """

    def __init__(self, standing: Sequence[QueuedJob], labels_file: Path | None) -> None:
        """Start the job queue, with no devices, measurements or advice known yet."""
        self.jobs = JobQueue(after_job=self._read_history)
        self._standing, self._labels_file = standing, labels_file
        self._survey = _Survey()
        self._most_gpus: Sequence[Gpu] = ()
        self._measurements: Sequence[history.Measurement] = ()
        self._fallen_peaks: Sequence[Finding] = ()
        self._advice: dict[int, _Standing] = {}
        self._upkeep_failure: Finding | None = None
        self._live = Live({}, (), frozenset(), time.monotonic())
        self._wake, self._changed = threading.Event(), threading.Event()

    @property
    def ready(self) -> bool:
        """Whether the devices are known."""
        return bool(self._survey.devices)

    def start(self) -> None:
        """Load the stored results into the status, then start the background threads."""
        with suppress(NeedsWorker):
            self.jobs.from_store(self._survey_job(), excuse="The daemon has just started")
            self._read_history()
        for index, job in enumerate(self._standing):
            with suppress(Error):
                self._advice[index] = _standing(job, self.jobs.from_store(job))
        for target in (self._keep_current, self._watch):
            threading.Thread(target=target, daemon=True).start()

    def review_soon(self) -> None:
        """Wake the background thread, so that it refreshes the devices, node labels and advice now."""
        self._wake.set()

    def status(self) -> dict[str, Any]:
        """Return the document of `/v1/status`."""
        now, current = time.time(), self.jobs.current
        return {
            "schema_version": SCHEMA_VERSION,
            "version": __version__,
            "ready": self.ready,
            "measuring": current.title if current else None,
            "queued": self.jobs.waiting,
            "devices": [self._with_readings(device) for device in self._survey.devices],
            "measurements": [
                {"device": m.device, "workload": m.workload, "age_seconds": round(max(now - m.time, 0), 1)}
                for m in self._measurements
            ],
            "advice": [advice.document for _, advice in sorted(self._advice.items())],
            "findings": [finding.to_dict() for finding in dict.fromkeys(self._findings())],
        }

    def status_for_page(self) -> dict[str, Any]:
        """Return the status with its advice and findings worded for the page."""
        standing = [advice.for_page for _, advice in sorted(self._advice.items())]
        findings = plain([reason_of(finding) for finding in dict.fromkeys(self._findings())])
        return self.status() | {"advice": standing, "findings": findings, "machine": socket.gethostname()}

    @property
    def _stale(self) -> bool:
        """Whether the live readings are too old to show."""
        return time.monotonic() - self._live.time > _STALE_SECONDS

    def _with_readings(self, device: Device) -> dict[str, Any]:
        """Return a device's JSON with its live readings, and without its UUID."""
        readings = {} if self._stale else self._live.readings.get(device.id, {})
        listed = device.to_dict() | {name: readings.get(name) for name in LIVE_FIELDS}
        listed.pop("uuid", None)
        return listed

    def _findings(self) -> Iterator[Finding]:
        """Yield the notes and warnings from device detection, then the daemon's own, such as a lost GPU."""
        yield from self._survey.findings
        yield from self._fallen_peaks
        if failure_finding := self._upkeep_failure:
            yield failure_finding
        if all(finding.rule != "gpu-lost" for finding in self._survey.findings):
            present = [gpu.uuid for gpu in _whole_gpus(self._survey.devices)]
            gone = [gpu for gpu in self._most_gpus if gpu.uuid not in present]
            yield from (lost_gpu(f"What was {gpu.id}", "the driver no longer lists it") for gpu in gone)
        failure = self.jobs.last_failure
        if failure and time.time() - failure.time < _FAILURE_SHOWN_SECONDS:
            yield Finding("worker-failed", "warning", failure.message)
        if self._stale:
            message = "The driver has stopped answering, so there are no live readings."
            yield Finding("readings-stalled", "warning", message, "Run nvidia-smi, and read the kernel log.")

    def _survey_job(self) -> QueuedJob:
        """Return the job that detects and probes the devices."""
        return QueuedJob("survey", "the devices", self._take_survey, PROBE_TIMEOUT)

    def _take_survey(self, machine: Machine) -> None:
        """Detect the devices and get their peak rates, and keep both for the daemon's status."""
        profile = profile_here(machine, None)
        self._survey = _Survey(profile.devices, profile.findings)
        self._most_gpus = max(_whole_gpus(profile.devices), self._most_gpus, key=len)

    def _read_history(self) -> None:
        """Read from the store when each device was measured, and whether its peaks have fallen."""
        devices = self._survey.devices
        with closing(Store()) as store:
            self._measurements = [m for device in devices for m in history.measurements(store, device)]
            self._fallen_peaks = [
                finding for device in devices for finding in history.track_peaks(store, device)
            ]

    def _watch(self) -> None:
        """Read the devices' state for ever, and wake the background thread when it changes.

        It has its own thread, since a failing driver can block any call to NVML.
        """
        while True:
            before, self._live = self._live, read_live(self._survey.devices)
            moved = before.environment and before.environment != self._live.environment
            if moved or self._live.altered - before.altered:
                self._changed.set()
                self._wake.set()
            time.sleep(LOOK_SECONDS)

    def _keep_current(self) -> None:
        """Refresh the devices, labels and advice every ten minutes, or when woken, until the daemon stops."""
        while True:
            try:
                self._update()
                self._upkeep_failure = None
            except Stopping:
                return
            except Exception as error:  # The service must outlive any one round.
                cause = error if isinstance(error, Error) else describe_exception(error)
                self._upkeep_failure = Finding(
                    "upkeep-failed", "warning", f"The daemon's background update failed: {cause}."
                )
                _log.warning("%s", self._upkeep_failure.message, exc_info=not isinstance(error, Error))
            if not self._wake.wait(_ROUND_SECONDS):
                self.jobs.recent.clear()
            self._wake.clear()

    def _update(self) -> None:
        """Refresh the device list, day-old peak rates, node labels and the configured workloads' advice."""
        if self._changed.is_set():
            self._changed.clear()
            self._run(QueuedJob("forget", "the devices", self._forget_detection, PROBE_TIMEOUT))
        self._run(self._survey_job())
        if old := self._devices_with_old_peaks():
            self._run(
                QueuedJob("renew", "the devices", lambda here: with_peaks(here, old), PROBE_TIMEOUT, True)
            )
            self._run(self._survey_job())
        if self._labels_file:
            labels = labels_of(self._run(advice_job(label_question())))
            write_labels(self._labels_file, labels, lifetime=_LABEL_LIFETIME)
        self._renew_standing_advice()

    def _renew_standing_advice(self) -> None:
        """Answer every workload listed in the config again, then raise the first error if there was one."""
        errors = []
        for index, job in enumerate(self._standing):
            try:
                self._advice = self._advice | {index: _standing(job, self._run(job))}
            except Error as error:
                self._advice = {other: advice for other, advice in self._advice.items() if other != index}
                errors.append(error)
        if errors:
            raise errors[0]

    def _forget_detection(self, machine: Machine) -> None:
        """Delete the stored list of devices, so that they are detected again."""
        machine.store.forget("devices", before=time.time())
        self.jobs.recent.clear()

    def _devices_with_old_peaks(self) -> list[Device]:
        """List the devices whose peaks were measured over a day ago."""
        with closing(Store()) as store:
            stored = [(d, store.get("peaks", device_identity(d))) for d in self._survey.devices]
        return [device for device, entry in stored if entry and time.time() - entry.created > _PEAK_LIFETIME]

    def _run(self, job: QueuedJob) -> Any:
        """Queue a background job and wait for its result."""
        return self.jobs.submit(job.unrequested(), bounded=False).result()


def _whole_gpus(devices: Sequence[Device]) -> list[Gpu]:
    """List the NVIDIA GPUs that are not MIG slices, since slices come and go on purpose."""
    return [device for device in devices if has_cuda(device) and not device.mig]
