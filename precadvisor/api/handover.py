"""Hands the pick over to the caller: as a function, as a saved folder, or loaded from such a folder."""

import os
import sys
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.advice.answer import Advice, Handover
from precadvisor.api.operation_handover import OperationHandover, SavedOperation
from precadvisor.api.training import training_function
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
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import Question

_LEAST_WRITING_SECONDS = 600  # A build that is no longer kept has to be made again.


class _ModelHandover(NamedTuple):
    """The `Handover` for a whole model."""

    question: Question
    installations: Mapping[str, Installation | None]

    def function(self, advice: Advice, setting: Setting, *, check: bool) -> Any:
        """Return the model in the setting as a callable, which checks its results if `check` is set."""
        runner = self._runner(advice, setting)
        if runner.workload.training:
            return training_function(self.question, runner, advice, setting)
        if runner.workload.model.held:
            return self._fast_network(advice, setting, None, check=check)
        return self._function(advice, setting, check=check)

    def apply(self, advice: Advice, setting: Setting, owner: object) -> Any:
        """Return a copy of `owner`, such as a transformers pipeline, whose model runs in the setting.

        Return None if the advice is about a plain module or a file.
        """
        if not (isinstance(self.question.workload, Network) and self.question.workload.model.held):
            return None
        from precadvisor.api.held_handover import required_holder

        holder = required_holder(owner, "apply")
        self._runner(advice, setting)
        return holder.with_network(self._fast_network(advice, setting, holder.network, check=True))

    def _fast_network(self, advice: Advice, setting: Setting, network: Any, *, check: bool) -> Any:
        """Return a copy of a transformers model that runs in the setting, checking results if `check`.

        A `network` of None means the model that the advice is about.
        """
        from precadvisor.api.held_handover import fast_network

        def function(question: Question) -> Any:
            return self._replace(question=question)._function(advice, setting, check=check)

        return fast_network(self.question, advice, setting, network, function)

    def _function(self, advice: Advice, setting: Setting, *, check: bool) -> Any:
        """Return the user's torch module or ONNX file as a callable that runs in the setting.

        With `check`, its results are occasionally compared with the original's.
        """
        from precadvisor.api.model_checks import checked_file, checked_module
        from precadvisor.runners.saved import run_folder
        from precadvisor.runners.scratch import temporary_folder

        runner = self._runner(advice, setting)
        if runner.runs_in_place:
            fast = runner.function(setting)
        else:
            with temporary_folder() as folder:  # A runtime has read all that it needs once it is loaded.
                # A checked function runs the module itself if the build differs from it.
                (self._write_unchecked if check else self._write_checked)(advice, setting, folder)
                fast = run_folder(folder)
            if runner.workload.model.generates:  # It is only the encoder, which the metric cannot judge.
                return fast
        if runner.workload.model.origin == "module":
            return checked_module(self.question, setting, fast, check=check)
        return checked_file(self.question, advice, setting, fast) if check else fast

    def write(self, advice: Advice, setting: Setting, folder: Path) -> None:
        """Write the model, converted to the setting, and the code that runs it into `folder`.

        A transformers model is written so that it loads as an object of the model's own class.
        """
        model = self._runner(advice, setting).workload.model
        if model.generates:
            from precadvisor.api.held_handover import write_generator

            write_generator(model, advice, setting, folder, partial(self._write_unchecked, advice, setting))
            return
        self._write_checked(advice, setting, folder)
        if model.origin == "module" and "transformers" in sys.modules:
            from precadvisor.api.held_handover import add_drop_in

            add_drop_in(model, folder)

    def _write_checked(self, advice: Advice, setting: Setting, folder: Path) -> None:
        """Write the converted model into `folder`, and check it against the user's torch module, if any.

        Raise `NoAnswer` if their outputs for the sample differ by too much.
        """
        from precadvisor.api.model_checks import require_same_outputs

        if (outputs := self._write_unchecked(advice, setting, folder)) is not None:
            require_same_outputs(self.question, advice, setting, outputs)

    def _write_unchecked(self, advice: Advice, setting: Setting, folder: Path) -> list[Any] | None:
        """Have a worker process write the converted model into `folder`, without checking its accuracy.

        For a torch module, return the saved model's outputs for the sample input, and otherwise None.
        """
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
        """Return the setting's runner, or raise `NoAnswer` to say why it cannot be built or saved."""
        from precadvisor.workloads.models.onnx_file import is_unchanged

        library = LIBRARIES[setting.library]
        runner = library.runner(self.question.workload, advice.device)
        assert isinstance(runner, NetworkRunner)
        require_weights(self.question)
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


def require_weights(question: Question) -> None:
    """Raise `NoAnswer` if the question is about a model whose own weights are not known."""
    if isinstance(question.workload, Network) and not (model := question.workload.model).has_weights:
        hint = (
            model.weights_hint or "Give the torch.nn.Module, the ONNX file, or the folder with its weights."
        )
        raise NoAnswer(f"Only the model's sizes are known. {hint}")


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


def load(folder: str | os.PathLike[str], *, into: Any = None) -> Any:
    """Load a folder that `Advice.save` wrote, and return a callable that runs the saved model or operation.

    Given a pipeline or a SentenceTransformer as `into`, it returns a copy of that with the saved network
    inside. This runs the folder's code, so load only folders that you trust.
    """
    if into is not None:
        from precadvisor.api.held_handover import put_into

        return put_into(into, load(folder))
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
