"""Training steps in a worker: each setting's step on a copy of the model, with its gradients."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from precadvisor.core.errors import Error
from precadvisor.core.setting import Setting
from precadvisor.libraries.torch.batches import Batch, returns_loss
from precadvisor.libraries.torch.draws import seed_all
from precadvisor.libraries.torch.gradients import read_gradients, reference_gradients, scaled_gradients
from precadvisor.libraries.torch.loaded import LoadedModule, as_arguments, as_fp64_arrays, floats_in
from precadvisor.libraries.torch.snapshots import Snapshot
from precadvisor.libraries.torch.step import TrainingStep
from precadvisor.libraries.torch.variants import TorchOption
from precadvisor.runners.base import Run, TrialInputs
from precadvisor.runners.gradients import GradientReference, Gradients
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.metric import GRADIENTS
from precadvisor.workloads.models.base import Objective
from precadvisor.workloads.models.objective import load_objective
from precadvisor.workloads.network import Arguments

_MOST_WARM_UP_STEPS = 8
# Of a larger output, such as a language model's logits, L2 compares evenly spaced columns.
_MOST_OUTPUTS = 2**22


def _stand_in_loss(output: Any, target: None) -> torch.Tensor:
    """Return a substitute loss for a model that has none: a sum of its outputs with fixed, varied weights.

    A plain mean would have no gradient behind a normalisation layer.
    """
    outputs = [x for x in floats_in(output) if x.requires_grad]
    if not outputs:
        raise Error("the model returns no tensor that has a gradient")
    waves = (torch.arange(x.numel(), device=x.device).float().mul(12.9898).sin() for x in outputs)
    return torch.stack([(x.flatten() * wave).mean() for x, wave in zip(outputs, waves, strict=True)]).sum()


def _has_own_loss(module: torch.nn.Module, operands: Sequence[Any]) -> bool:
    """Return whether the module returns a loss. Raise `Error` if the sample seems to hold a target too."""
    try:
        return returns_loss(module, *as_arguments(operands, "cpu"))
    except TypeError as error:
        if len(operands) < 2 or "argument" not in str(error):
            raise
        raise Error(f"{error}. If the sample's last item is the target, give loss=") from None


def zero_learning_rate(step: TrainingStep) -> None:
    """Make a step leave the weights as they are. It still does all the work, and can be timed many times."""
    for group in step.optimizer.param_groups:
        if group.get("lr") is not None:
            group["lr"] *= 0


class StepTrials:
    """Makes the trials of a model's training steps."""

    def __init__(self, loaded: LoadedModule, objective: Objective | None) -> None:
        self._loaded, self._objective = loaded, objective
        self._has_loss = True if objective and objective.has_loss else None  # None until the model has run.
        # By precision and layout, which are all that they depend on, and then by call.
        self._eager_gradients: dict[object, dict[int, Gradients]] = {}

    def run(self, setting: Setting, code: Snippet, given: TrialInputs) -> Run:
        """Build a training step on a copy of the model, and return the calls that time it and check it.

        `code` is the generated program that defines `make_step` for the setting, and `given` holds the batch.
        """
        on_cuda = self._loaded.device.startswith("cuda")
        before = torch.cuda.memory_allocated() if on_cuda else 0
        module = self._loaded.copy()
        if not module.training:  # As a model that was just loaded is. Otherwise frozen layers stay so.
            module.train()
        loss, optimizer = load_objective(self._objective, module)
        if self._has_loss is None:
            self._has_loss = _has_own_loss(module, given.operands)
        step = code.execute()["make_step"](module, loss if self._has_loss else _stand_in_loss, optimizer)
        step.target = bool(loss) and self._objective and (self._objective.target or True)
        zero_learning_rate(step)
        known = self._eager_gradients.setdefault(
            (setting.precision, TorchOption.CHANNELS_LAST in setting.options), {}
        )
        trial = _StepTrial(step, self._loaded, given, known)
        remark = None if self._has_loss else "No loss was given, so a fixed mix of the outputs stands in."
        return Run(
            trial.call,
            as_fp64_arrays,
            checked_call=trial.first_call,
            evaluate=trial.outputs,
            first_overflow=lambda: self._loaded.first_overflow(setting, *trial.batch(given.operands)[:2]),
            gradients=trial.gradients,
            reference_gradients=trial.reference,
            # The device's own count would include other programs' memory.
            peak_bytes=(lambda: torch.cuda.max_memory_allocated() - before) if on_cuda else None,
            remark=remark,
        )


class _StepTrial:
    """One setting's step, with the ways to run it that a trial needs."""

    def __init__(
        self, step: TrainingStep, loaded: LoadedModule, given: TrialInputs, known: dict[int, Gradients]
    ) -> None:
        """Bind the training step to the `given` batch, on the CPU or the device as `given.data_on` says.

        `known` caches the gradients of eager passes, and is shared by settings of one precision and layout.
        """
        self._step, self._loaded, self._given, self._known = step, loaded, given, known
        self._args, self._kwargs = as_arguments(
            given.operands, "cpu" if given.data_on == "host" else loaded.device
        )
        self.call = partial(step, *self._args, **self._kwargs)
        if step.graphs:
            step.graphs.next_recapture = math.inf  # It is too rare to count.

    def batch(self, operands: Sequence[Any]) -> Batch:
        """Return a call's arguments as the step's batch."""
        args, kwargs = as_arguments(operands, self._loaded.device)
        return self._step.batch_of(tuple(args), kwargs)

    def first_call(self) -> list[Any]:
        """Warm up with training steps until any CUDA graph is replayed, and return the outputs to check.

        Raise `Error` if the setting has a CUDA graph and it never comes into use.
        """
        graphs = self._step.graphs
        self.call()  # The peak of memory comes only in the second step, beside the optimiser's state.
        if self._loaded.device.startswith("cuda"):  # cuDNN's autotuner took whatever was free.
            torch.cuda.reset_peak_memory_stats()
        for _ in range(_MOST_WARM_UP_STEPS):
            self.call()
            if not graphs or graphs.replays:
                return self.outputs(self._given.operands)
        raise Error(
            f"it cannot run as a CUDA graph, as {graphs.obstacle or 'its Python values keep changing'}"
        )

    def outputs(self, operands: Sequence[Any]) -> list[Any]:
        """Return the model's outputs in eval mode, unless only the gradients are judged."""
        step, metric = self._step, self._given.metric
        if metric in (None, GRADIENTS.name):
            return []
        self._loaded.reset(step.module)
        batch, modes = self.batch(operands), {part: part.training for part in step.module.modules()}
        with step.switches(), torch.no_grad(), step.autocast():
            outputs = floats_in(step.module.eval()(*batch.args, **batch.kwargs))
        for part, mode in modes.items():
            part.training = mode
        strides = [1 + x.numel() // _MOST_OUTPUTS if metric == "l2" else 1 for x in outputs]
        return [x[..., ::stride] if x.ndim else x for x, stride in zip(outputs, strides, strict=True)]

    def reference(self, calls: Sequence[Arguments]) -> list[GradientReference]:
        """Return the gradients and their noise for each batch in `calls`, to judge other settings by."""
        self._loaded.reset(self._step.module)
        return reference_gradients(self._step.module, self._step.loss_of, list(map(self.batch, calls)))

    def gradients(self, operands: Sequence[Any]) -> Gradients:
        """Return the gradients for the batch `operands`, from the initial weights and a fixed seed."""
        step = self._step
        if operands is self._given.operands and (step.graphs or step.compiler):
            self._loaded.reset(step.module)
            seed_all()
            before = Snapshot(step.module)
            step.accumulate(*self._args, **self._kwargs)
            found = read_gradients(step.module, step.scaler.get_scale())
            step.update()
            if not before.has_drawn():  # Otherwise only the eager pass can be given the reference's draws.
                return found
        if id(operands) not in self._known:
            self._known[id(operands)] = self._eager_gradients(operands)
        return self._known[id(operands)]

    def _eager_gradients(self, operands: Sequence[Any]) -> Gradients:
        """Return the gradients of an eager pass, at the largest loss scale at which they are finite."""
        step = self._step
        self._loaded.reset(step.module)
        loss = partial(step.loss_of, self.batch(operands))
        with step.switches():
            return scaled_gradients(step.module, loss, step.scaler)[0]
