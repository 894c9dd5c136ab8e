"""The trials of one question on one device, as they are read from the store and written to it."""

import math
import time
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from precadvisor.backends import backend_of
from precadvisor.core.devices import Device
from precadvisor.core.digest import digest
from precadvisor.core.precisions import QUANTISED
from precadvisor.core.restore import restore
from precadvisor.core.setting import Setting
from precadvisor.core.trial import OUT_OF_MEMORY, Installation, Trial
from precadvisor.trials.fingerprint import device_identity
from precadvisor.trials.machine import Machine
from precadvisor.workloads.metric import Metric
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import Question

# A failure may have a passing cause, so it is believed only for so long, and only on an unchanged machine.
_FAILURE_LIFETIME = 3600


def worth_keeping(trial: Trial) -> bool:
    """Return whether to cache a trial for good: not if it was provisional, disturbed or out of memory."""
    return not (trial.provisional or trial.disturbance or trial.failure == OUT_OF_MEMORY)


def stored_trials(machine: Machine, device: Device) -> list[dict[str, Any]]:
    """Return the device's stored benchmark results as dicts, except those measured on a user's data."""
    entries = machine.store.entries("trial", device_identity(device))
    return [
        {"device": device.id} | {name: value for name, value in entry.value.items() if name != "fingerprint"}
        for entry in entries
        if not entry.value["sample"]
    ]


class TrialLog:
    """The trials that are known for one question on one device, backed by the store."""

    def __init__(
        self,
        machine: Machine,
        question: Question,
        device: Device,
        installations: Mapping[str, Installation | None],
    ) -> None:
        self.machine, self.question, self.device = machine, question, device
        self.installations = installations
        self._scope = device_identity(device)
        self._trials: dict[Setting, Trial] = {}

    def snapshot(self) -> Mapping[Setting, Trial]:
        """Return a read-only copy of the trials so far."""
        return MappingProxyType(dict(self._trials))

    def recall(self, settings: Iterable[Setting]) -> None:
        """Load those settings' stored benchmark results into this log, except for old failures."""
        for setting in settings:
            entry = self.machine.recall(*self._key(setting), device=self.device)
            if entry is None:
                continue
            trial, recent = restore(Trial, entry.value), time.time() - entry.created < _FAILURE_LIFETIME
            if not trial.failure or (recent and entry.value["fingerprint"] == self.machine.fingerprint):
                self._trials[setting] = trial

    def add(self, setting: Setting, trial: Trial) -> None:
        """Record a new trial, and store it if a later question can use it."""
        machine, key = self.machine, self._key(setting)
        earlier = machine.unreliable(*key) if trial.disturbance and not machine.refresh else None
        if earlier and (earlier.value["seconds"] or math.inf) < (trial.seconds or 0):
            trial = restore(Trial, earlier.value)  # Other work only ever adds time.
        self._trials[setting] = trial
        # A worker that was killed while measuring again must not cost the earlier result.
        would_erase = trial.failure and (stored := machine.store.get(*key)) and stored.value["seconds"]
        value = self._conditions(setting) | trial._asdict() | {"fingerprint": machine.fingerprint}
        if (lasting := worth_keeping(trial) and not would_erase) or trial.disturbance:
            machine.keep(*key, value, lasting=lasting)

    def has_failed(self, setting: Setting) -> bool:
        """Return whether the setting has failed, other than for a lack of memory."""
        return setting in self._trials and self._trials[setting].failure not in (None, OUT_OF_MEMORY)

    def seconds_to_beat(self) -> float:
        """Return the best time so far of an accurate setting, other than FP64 or quantised, or infinity."""
        times = [
            trial.seconds
            for setting, trial in self._trials.items()
            if trial.seconds and trial.meets(self.question.tolerance)
            if setting.precision not in ("fp64", *QUANTISED)  # These compete only in some questions.
        ]
        return min(times, default=math.inf)

    def _key(self, setting: Setting) -> tuple[str, str, str]:
        """Return the store's key for the setting's trial: the device, and a digest of its conditions."""
        return "trial", self._scope, digest(self._conditions(setting))

    def _conditions(self, setting: Setting) -> dict[str, Any]:
        """Return everything besides the device that a setting's trial depends on."""
        installation = self.installations.get(setting.library)
        return {
            "workload": self.question.workload.to_dict(),
            **setting.to_dict(),
            "cast_from": setting.cast_from,
            "version": installation and installation.version,
            "data_on": self.question.data_on if backend_of(self.device).accelerator else "device",
            "sample": [operand.digest for operand in self.question.sample] + self._metric_digests(),
        }

    def _metric_digests(self) -> list[str]:
        """Return [a hash of the error metric and extra samples], or [] if they cannot affect the error."""
        question, metric = self.question, self.question.judged_by
        has_weights = isinstance(question.workload, Network) and question.workload.model.has_weights
        if not ((question.workload.is_model and question.sample) or (has_weights and metric != Metric())):
            return []
        others = [[operand.digest for operand in sample] for sample in question.more_samples]
        return [digest(metric.name, metric.pickled.hex(), others)]
