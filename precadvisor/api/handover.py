"""Hands the pick over to the caller: as a function, as a saved folder, or loaded from such a folder."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.advice.answer import Advice, Handover
from precadvisor.api.operation_handover import OperationHandover, SavedOperation
from precadvisor.core.errors import BadInput, NoAnswer, WorkerError
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Installation, PlannedTrial
from precadvisor.core.units import quote
from precadvisor.libraries import LIBRARIES
from precadvisor.runners.locate import install_hint
from precadvisor.runners.network import NetworkRunner
from precadvisor.trials.machine import Machine
from precadvisor.trials.request import TrialRequest
from precadvisor.workloads import WORKLOADS
from precadvisor.workloads.question import Question

_LEAST_WRITING_SECONDS = 600  # A build that is no longer kept has to be made again.


class _ModelHandover(NamedTuple):
    """The `Handover` for a whole model."""

    question: Question
    installations: Mapping[str, Installation | None]

    def function(self, advice: Advice, setting: Setting, *, check: bool) -> Any:
        """Return the model in the setting as a callable, which checks its results if `check` is set."""
        from precadvisor.api.model_checks import checked_file, checked_module
        from precadvisor.runners.saved import run_folder
        from precadvisor.runners.scratch import temporary_folder

        runner = self._runner(advice, setting)
        if runner.runs_in_place:
            fast = runner.function(setting)
            if runner.workload.training:
                return fast
        else:
            with temporary_folder() as folder:  # A runtime has read all that it needs once it is loaded.
                # A checked function runs the module itself if the build differs from it.
                (self._write_unchecked if check else self.write)(advice, setting, folder)
                fast = run_folder(folder)
        if runner.workload.model.origin == "module":
            return checked_module(self.question, setting, fast, check=check)
        return checked_file(self.question, advice, setting, fast) if check else fast

    def write(self, advice: Advice, setting: Setting, folder: Path) -> None:
        """Fill a saved folder, and raise `NoAnswer` if it does not give the user's module's own results."""
        from precadvisor.api.model_checks import require_same_outputs

        if (outputs := self._write_unchecked(advice, setting, folder)) is not None:
            require_same_outputs(self.question, advice, setting, outputs)

    def _write_unchecked(self, advice: Advice, setting: Setting, folder: Path) -> list[Any] | None:
        """Have a worker fill the folder. For a module, return the folder's outputs for the sample."""
        from precadvisor.runners.saved import take_outputs

        self._runner(advice, setting)
        device, seconds = advice.device, max(self.question.timeout, _LEAST_WRITING_SECONDS)
        question = self.question._replace(refresh=False)
        request = TrialRequest(
            question, device, self.installations, [PlannedTrial(setting, 0)], (), seconds, 0
        )
        with closing(Machine(seconds)) as machine:
            machine.workers.take_turn()
            try:
                list(machine.workers.start(device.kind, "write_model", request, folder, device=device))
            except WorkerError as error:
                raise NoAnswer(f"{setting} could not be written out: {error}") from None
        return take_outputs(folder)

    def _runner(self, advice: Advice, setting: Setting) -> NetworkRunner:
        """Return the setting's runner, or raise `NoAnswer` with the reason why it cannot be handed over."""
        from precadvisor.workloads.models.onnx_file import is_unchanged

        library = LIBRARIES[setting.library]
        runner = library.runner(self.question.workload, advice.device)
        assert isinstance(runner, NetworkRunner)
        if not runner.workload.model.has_weights:
            raise NoAnswer("Only the model's sizes are known. Give the torch.nn.Module or the ONNX file.")
        if (model := runner.workload.model).origin == "onnx" and not is_unchanged(model):
            raise NoAnswer(
                f"{model.name} or its weights have changed since this advice was given. Ask again."
            )
        if not (advice.best and advice.best.installed):
            hint = install_hint(library, advice.device, self.installations.get(library.name))
            raise NoAnswer(f"{library.title} is not installed for this device: {hint}")
        if not runner.can_try(setting):
            raise NoAnswer(f"{setting} cannot be run by precadvisor. The snippet has its code.")
        return runner


def handover(
    question: Question,
    installations: Mapping[str, Installation | None] | None = None,
    *,
    by_daemon: bool = False,
) -> Handover:
    """Return the object behind `Advice.function` and `Advice.save` for this question."""
    if question.workload.is_model:
        return _ModelHandover(question, installations or {})
    return OperationHandover(question, by_daemon)


def load(folder: str | os.PathLike[str]) -> Any:
    """Return the function of a folder that `Advice.save` wrote.

    This runs the folder's code, so load only folders that you trust.
    """
    from precadvisor.runners.saved import ADVICE_FILE, RUN_FILE, read_advice, run_folder

    path, advice = read_advice(folder)
    if (path / RUN_FILE).exists():
        return run_folder(path)
    try:
        kind = WORKLOADS.get(advice["workload"]["name"])
        saved = SavedOperation.read(path, advice) if kind and not kind.is_model else None
    except BadInput as error:
        raise BadInput(f"the {ADVICE_FILE} of {quote(str(folder))} is damaged: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, OSError):
        raise BadInput(f"the {ADVICE_FILE} of {quote(str(folder))} is damaged") from None
    if saved is None:
        raise BadInput(f"{quote(str(folder))} has lost its {RUN_FILE}")
    return saved.function()
