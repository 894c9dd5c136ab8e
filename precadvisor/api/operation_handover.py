"""Delivers the pick for a single operation: as a function, or as an example program in a saved folder."""

from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.advice.answer import Advice
from precadvisor.backends import backend_of
from precadvisor.core.devices import Device
from precadvisor.core.errors import NoAnswer
from precadvisor.core.setting import Setting
from precadvisor.libraries import LIBRARIES
from precadvisor.workloads.base import Workload

_EXAMPLE_FILE = "example"


class OperationHandover(NamedTuple):
    workload: Workload
    data_on: str
    range_known: bool = False
    language: str = "python"
    by_daemon: bool = False  # Which was taken to run on this machine, and numbers the devices in its own way.

    def function(self, advice: Advice, setting: Setting, *, check: bool) -> Any:
        return self.on(_own_device(advice.device) if self.by_daemon else advice.device, setting)

    def on(self, device: Device, setting: Setting) -> Any:
        from precadvisor.libraries.function import make_function

        return make_function(
            self.workload, device, setting, data_on=self.data_on, range_known=self.range_known
        )

    def write(self, advice: Advice, setting: Setting, folder: Path) -> None:
        languages = LIBRARIES[setting.library].runner(self.workload, advice.device).languages
        ending = "cu" if self.language == "cpp" and "cpp" in languages else "py"
        (folder / f"{_EXAMPLE_FILE}.{ending}").write_text(advice.snippet or "", encoding="utf-8")


def _own_device(theirs: Device) -> Device:
    found = (each for each in backend_of(theirs).detect() if isinstance(each, Device))
    if alike := [device for device in found if device.name == theirs.name]:
        return min(alike, key=lambda device: device.id != theirs.id)
    raise NoAnswer(f"The advice is for {theirs.name}, which is not a device of this machine.")
