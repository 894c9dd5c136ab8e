"""Delivers a pick: as a function, as a saved folder, and from a saved folder."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.advice.answer import Advice, Handover
from precadvisor.api.operation_handover import OperationHandover
from precadvisor.core.errors import BadInput, NoAnswer, WorkerError
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Installation, Plan
from precadvisor.core.units import quote
from precadvisor.libraries import LIBRARIES, parse_library
from precadvisor.libraries.network import NetworkRunner
from precadvisor.trials.detection import select_device
from precadvisor.trials.machine import Machine
from precadvisor.trials.request import TrialRequest
from precadvisor.workloads import WORKLOADS
from precadvisor.workloads.question import DEFAULT_TIMEOUT, Question, parse_workload

_LEAST_WRITING_SECONDS = 600  # A build that is no longer kept has to be made again.


class _Model(NamedTuple):
    question: Question
    installations: Mapping[str, Installation | None]

    def function(self, advice: Advice, setting: Setting, *, check: bool) -> Any:
        import tempfile
        import weakref

        from precadvisor.libraries.saved import run_folder

        if (runner := self._runner(advice, setting)).runs_in_place:
            return runner.function(setting)
        folder = Path(tempfile.mkdtemp(prefix="precadvisor-"))
        try:
            self.write(advice, setting, folder)
            function = run_folder(folder)
        except BaseException:
            _remove(folder, os.getpid())
            raise
        weakref.finalize(function, _remove, folder, os.getpid())
        return function

    def write(self, advice: Advice, setting: Setting, folder: Path) -> None:
        self._runner(advice, setting)
        device, seconds = advice.device, max(self.question.timeout, _LEAST_WRITING_SECONDS)
        question = self.question._replace(refresh=False)
        request = TrialRequest(question, device, self.installations, [Plan(setting, 0)], (), seconds, 0)
        with closing(Machine(seconds)) as machine:
            machine.workers.take_turn()
            try:
                list(machine.workers.start(device.kind, "write_model", request, folder, device=device))
            except WorkerError as error:
                raise NoAnswer(f"{setting} could not be written out: {error}") from None

    def _runner(self, advice: Advice, setting: Setting) -> NetworkRunner:
        library = LIBRARIES[setting.library]
        runner = library.runner(self.question.workload, advice.device)
        assert isinstance(runner, NetworkRunner)
        if not runner.workload.model.has_weights:
            raise NoAnswer("Only the model's sizes are known. Give the torch.nn.Module or the ONNX file.")
        if not (advice.best and advice.best.installed):
            raise NoAnswer(f"{library.title} is not installed: {library.install_command(advice.device)}")
        if not runner.can_try(setting):
            raise NoAnswer(f"{setting} cannot be run by precadvisor. The snippet has its code.")
        return runner


def _remove(folder: Path, owner: int) -> None:
    """A forked child leaves the folder to its parent."""
    import shutil

    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def handover(
    question: Question,
    installations: Mapping[str, Installation | None] | None = None,
    *,
    by_daemon: bool = False,
) -> Handover:
    if question.workload.is_model:
        return _Model(question, installations or {})
    range_known = bool(question.sample or question.max_abs)
    return OperationHandover(question.workload, question.data_on, range_known, question.language, by_daemon)


def load(folder: str | os.PathLike[str]) -> Any:
    """The function of a folder that `Advice.save` wrote. It runs the folder's code, so trust the folder."""
    from precadvisor.libraries.saved import ADVICE_FILE, RUN_FILE, read_advice, run_folder

    path, advice = read_advice(folder)
    if (path / RUN_FILE).exists():
        return run_folder(path)
    try:
        parameters, best, device_id = dict(advice["workload"]), advice["best"], str(advice["device"]["id"])
        kind = WORKLOADS.get(parameters.pop("name"))
        setting = Setting.parse(parse_library(best["library"]), best["precision"], best["variant"])
    except (LookupError, TypeError, ValueError, AttributeError):
        raise BadInput(f"the {ADVICE_FILE} of {quote(str(folder))} is damaged") from None
    if kind is None or kind.is_model:
        raise BadInput(f"{quote(str(folder))} has lost its {RUN_FILE}")
    with closing(Machine(DEFAULT_TIMEOUT)) as machine:
        device = select_device(machine, device_id)
    return OperationHandover(parse_workload(kind.name, parameters), "host").on(device, setting)
