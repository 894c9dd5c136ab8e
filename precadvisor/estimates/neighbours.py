"""Finds the recorded timings that are most like a workload on a device."""

from collections.abc import Iterable
from functools import cached_property

from precadvisor.backends import backend_of
from precadvisor.catalog.facts.records import DAMAGE, Record
from precadvisor.core.devices import Device
from precadvisor.core.errors import BadInput
from precadvisor.core.setting import Setting
from precadvisor.estimates.factors import modelled_timing
from precadvisor.estimates.roofline import TimeParts
from precadvisor.estimates.similarity import device_weight, is_same_model, workload_weight
from precadvisor.libraries import wrapped_library
from precadvisor.workloads.base import Workload
from precadvisor.workloads.question import parse_workload


class Neighbour:
    """A record, and its weight for the workload that is being estimated.

    Most neighbours are too far to be used, so the costly parts are computed on demand.
    """

    def __init__(self, weight: float, record: Record, family: str) -> None:
        self.weight, self.record, self.family = weight, record, family
        self.identical = False  # The same device model and workload, with true times.
        self.device, self.same_model = record.device, False
        self._timings: dict[Setting, TimeParts] = {}

    def timing(self, setting: Setting) -> TimeParts:
        """Return the time that the fitted roofline model predicts for the recorded workload in a setting."""
        if setting not in self._timings:
            assert self.workload
            self._timings[setting] = modelled_timing(self.workload, setting, self.device)
        return self._timings[setting]

    @cached_property
    def times(self) -> dict[Setting, float]:
        """The recorded seconds of each setting.

        A wrapper's times also stand for the library that it calls, where that has none of its own.
        """
        inner = {
            setting._replace(library=wrapped): seconds
            for setting, seconds in self.record.times.items()
            if (wrapped := wrapped_library(setting.library, self.family, self.record.device.kind))
        }
        return inner | dict(self.record.times)

    @cached_property
    def workload(self) -> Workload | None:
        """The record's workload, or None if this release cannot build it."""
        parameters = {name: value for name, value in self.record.workload.items() if name != "name"}
        try:
            return parse_workload(self.record.workload["name"], parameters)
        except BadInput:  # Recorded by a later release, or of a model that only its owner has.
            return None


def find_neighbours(workload: Workload, device: Device, records: Iterable[Record]) -> list[Neighbour]:
    """Return the records that are relevant to the workload and device, the most similar first."""
    wanted, family, found = workload.to_dict(), workload.family, []
    for record in records:
        try:
            weight = device_weight(family, device, record)
            weight = weight and weight * workload_weight(family, wanted, record.workload)
        except (*DAMAGE, ArithmeticError):  # A line that someone has edited.
            continue
        if weight:
            found.append(neighbour := Neighbour(weight, record, family))
            if is_same_model(device, record):
                neighbour.same_model = True
                neighbour.identical = record.workload == wanted and not record.relative
                if backend_of(device).accelerator:  # Two probes of one model differ more than its times do.
                    neighbour.device = device
    return sorted(found, key=lambda neighbour: -neighbour.weight)
