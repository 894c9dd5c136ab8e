"""Delivers the pick for a single operation: as a function, or as an example program in a saved folder."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from precadvisor.advice.answer import Advice
from precadvisor.backends import backend_of
from precadvisor.core.devices import Device
from precadvisor.core.errors import NoAnswer
from precadvisor.core.precisions import HALVES, WIDE, accuracy_rank, loses_accuracy, stored_as
from precadvisor.core.results import Candidate, OnArrays, setting_of
from precadvisor.core.setting import Setting
from precadvisor.libraries import LIBRARIES, parse_library
from precadvisor.trials.detection import select_device
from precadvisor.trials.machine import Machine
from precadvisor.workloads.base import Workload
from precadvisor.workloads.fft import Fft
from precadvisor.workloads.question import DEFAULT_TIMEOUT, Question, parse_workload

if TYPE_CHECKING:
    from precadvisor.binding.selection import Choices

_EXAMPLE_FILE, _FUNCTION_FILE = "example", "function.json"


class _SavedAnswer(NamedTuple):
    """The fields of a saved folder's advice.json that its function is built from."""

    tolerance: float
    best: Candidate
    candidates: tuple[Candidate, ...]
    on_arrays: Mapping[str, OnArrays] | None = None  # Release 0.1 did not save it.


class OperationHandover(NamedTuple):
    """Builds the function and the saved folder for a question about a single operation."""

    question: Question
    by_daemon: bool = False  # A daemon on this machine answered. It may number the devices differently.

    def function(self, advice: Advice, setting: Setting, *, check: bool) -> Any:
        """Build the callable that runs the setting on the caller's arrays."""
        from precadvisor.binding.function import Function

        assert advice.best is not None
        device = _own_device(advice.device) if self.by_daemon else advice.device
        choices = _choices(advice.best, advice.candidates, advice.tolerance, advice.on_arrays)
        keywords: dict[str, Any] = {"data_on": self.question.data_on, "fits_fp16": self._fits_fp16}
        return Function(self.question.workload, device, setting, choices, check=check, **keywords)

    def write(self, advice: Advice, setting: Setting, folder: Path) -> None:
        """Write the example program, and what `load` needs, into the folder."""
        languages = LIBRARIES[setting.library].runner(self.question.workload, advice.device).languages
        ending = "cu" if self.question.language == "cpp" and "cpp" in languages else "py"
        (folder / f"{_EXAMPLE_FILE}.{ending}").write_text(advice.snippet or "", encoding="utf-8")
        (folder / _FUNCTION_FILE).write_text(json.dumps({"fits_fp16": self._fits_fp16}), encoding="utf-8")

    @property
    def _fits_fp16(self) -> bool:
        """Whether the returned function may accept FP16 arrays. Only an FFT, which can overflow, may not.

        For an FFT, the user must have chosen a `norm`, given FP16 sample data, or given small enough values.
        """
        question, work = self.question, self.question.workload
        if not isinstance(work, Fft) or work.norm or (question.sample and question.dtype == "fp16"):
            return True
        largest = question.max_abs or max((operand.max_abs for operand in question.sample), default=None)
        return largest is not None and largest <= work.safe_max_abs


class SavedOperation(NamedTuple):
    """The contents of a single operation's saved folder."""

    workload: Workload
    device_id: str
    pick: Setting
    choices: "Mapping[str, Choices]"
    fits_fp16: bool

    @classmethod
    def read(cls, folder: Path, advice: Mapping[str, Any]) -> "SavedOperation":
        """Read the folder, given its advice.json. A damaged one raises a lookup, type or value error."""
        from precadvisor.core.validation import validate

        parameters, answer = dict(advice["workload"]), validate(_SavedAnswer, advice)
        work, best = parse_workload(parameters.pop("name"), parameters), answer.best
        pick = setting_of(best)._replace(library=parse_library(best.library))
        choices = _choices(best, answer.candidates, answer.tolerance, answer.on_arrays or {})
        if answer.on_arrays is not None:
            fits_fp16 = json.loads((folder / _FUNCTION_FILE).read_bytes())["fits_fp16"] is True
        else:  # Saved by 0.1, whose function took any FP16 array, and whose own FP16 FFT divided by N.
            fits_fp16 = True
            if isinstance(work, Fft) and pick[:2] == ("cuda", "fp16"):
                work = replace(work, norm="forward")
        return cls(work, str(advice["device"]["id"]), pick, choices, fits_fp16)

    def function(self) -> Any:
        """Build the saved callable on this machine's device of the same id."""
        from precadvisor.binding.function import Function

        with closing(Machine(DEFAULT_TIMEOUT)) as machine:
            device = select_device(machine, self.device_id)
        return Function(
            self.workload, device, self.pick, self.choices, data_on="host", fits_fp16=self.fits_fp16
        )


def _choices(
    pick: Candidate, candidates: Sequence[Candidate], tolerance: float, on_arrays: Mapping[str, OnArrays]
) -> "dict[str, Choices]":
    """Return, for each input dtype, the settings that `Advice.function` may use, the best first.

    The ranking comes from `on_arrays` where that covers the dtype, and otherwise from the `candidates` that
    need no cast. `pick` is the overall best candidate.
    """
    from precadvisor.binding.selection import Choice, Choices

    def ranked(best: Candidate | None, others: Iterable[Candidate]) -> list[Choice]:
        """List `best`, then the other usable candidates: measured before estimated, fastest first."""
        usable = [c for c in others if c.status == "ok" and c.seconds and c.installed is not False]
        # An estimate may be for a library that would first have to be imported, only to call the same code.
        usable.sort(key=lambda c: (c.evidence == "estimated", c.seconds, accuracy_rank(c.precision)))
        return [Choice(setting_of(c), c.seconds or 0) for c in filter(None, [best, *usable])]

    choices = {}
    for dtype in dict.fromkeys((*WIDE, *HALVES, stored_as(pick.precision))):
        if (answer := on_arrays.get(dtype)) and answer.best:
            choices[dtype] = Choices(answer.tolerance, ranked(answer.best, answer.candidates))
            continue
        own = [c for c in candidates if stored_as(c.precision) == dtype]
        is_own = stored_as(pick.precision) == dtype
        others = ranked(pick if is_own else None, own)
        wider = not is_own and not loses_accuracy(pick.precision, dtype)
        choices[dtype] = Choices(tolerance, others or ranked(pick if wider else None, ()))
    return choices


def _own_device(theirs: Device) -> Device:
    """Return this process's device that matches a local daemon's, or raise `NoAnswer`."""
    found = (each for each in backend_of(theirs).detect() if isinstance(each, Device))
    if alike := [device for device in found if device.name == theirs.name]:
        return min(alike, key=lambda device: device.id != theirs.id)
    raise NoAnswer(f"The advice is for {theirs.name}, which is not a device of this machine.")
