"""Reads each device's history from the store: how old its measurements are, and whether it has slowed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from precadvisor.core.devices import Device
from precadvisor.core.digest import digest
from precadvisor.core.restore import restore
from precadvisor.core.results import Finding
from precadvisor.core.units import format_rate
from precadvisor.trials.fingerprint import device_identity
from precadvisor.trials.store import Store

_FALLEN_SHARE = 0.7
_MOST_WORKLOADS = 100


class Measurement(NamedTuple):
    """When a device's peaks, or a workload on it, were last measured."""

    device: str
    workload: Mapping[str, Any] | None  # None for the device's peaks.
    time: float


def measurements(store: Store, device: Device) -> Iterator[Measurement]:
    """Yield when the device's peak rates were measured, and then its most recently timed workloads.

    Trials on a user's data are left out.
    """
    identity = device_identity(device)
    if peaks := store.get("peaks", identity):
        yield Measurement(device.id, None, peaks.created)
    latest = {
        json.dumps(entry.value["workload"]): Measurement(device.id, entry.value["workload"], entry.created)
        for entry in store.entries("trial", identity)
        if entry.value["seconds"] and not entry.value["sample"]
    }
    yield from sorted(latest.values(), key=lambda measurement: -measurement.time)[:_MOST_WORKLOADS]


def track_peaks(store: Store, device: Device) -> Sequence[Finding]:
    """Update the device's best-ever peak rates in the store, and return a warning if it has slowed.

    It has slowed if one of its latest measured rates is under 70% of the best. Otherwise the list is empty.
    """
    entry = store.get("peaks", device_identity(device))
    if entry is None:
        return []
    # The history outlives a new driver or power limit, since those are just what can slow a card.
    own = digest([getattr(device, name, None) for name in ("name", "uuid", "threads", "power_mode")])
    peaks = [peak for peak in restore(Device, entry.value["device"]).peaks if peak.evidence == "measured"]
    now: dict[str, float] = {}
    for peak in sorted(peaks, key=lambda peak: peak.ops_per_second):
        now[f"{peak.precision} {peak.unit}"] = peak.ops_per_second
    before = history.value if (history := store.get("best-peaks", own)) else {}
    best = before | {name: max(rate, before.get(name, 0)) for name, rate in now.items()}
    if best != before:
        store.put("best-peaks", own, "", best)
    worst = min(now, key=lambda name: now[name] / best[name], default=None)
    if worst is None or now[worst] >= _FALLEN_SHARE * best[worst]:
        return []
    message = (
        f"The {worst} peak of {device.id} has fallen to {format_rate(now[worst])}, "
        f"{now[worst] / best[worst]:.0%} of its best, {format_rate(best[worst])}."
    )
    return [Finding("peak-fallen", "warning", message, "Check its cooling, power limit and clocks.")]
