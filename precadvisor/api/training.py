"""What a question about a training step adds: the loss, the optimiser, and the target in each sample."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from precadvisor.advice.answer import Advice
from precadvisor.core.digest import digest
from precadvisor.core.errors import BadInput, NoAnswer
from precadvisor.core.setting import Setting
from precadvisor.runners.network import NetworkRunner
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import Question
from precadvisor.workloads.sample import Sample, read_sample


def read_batch(batch: object) -> Sample:
    """Convert one training batch into a `Sample`, a flat tuple of its inputs and its target.

    As from a DataLoader, the batch may be a list, and its inputs may be in a dict.
    """
    if (
        isinstance(batch, list)
        and batch
        and all(isinstance(x, Mapping) or getattr(x, "ndim", 0) for x in batch)
    ):
        batch = tuple(batch)
    if not (isinstance(batch, tuple) and batch and isinstance(batch[0], Mapping)):
        return read_sample(batch, free_form=True)
    return tuple(operand for item in batch for operand in read_sample(item, free_form=True))


def inputs_of(sample: Sample, loss: object) -> Sample:
    """Return the model's own arguments in a sample, which is all but the target."""
    if loss is None:
        return sample
    if len(sample) < 2:
        raise BadInput("with a loss, each sample needs the model's input and then the target: sample=(x, y)")
    return sample[:-1]


def with_objective(work: Network, sample: Sample, loss: Any, optimizer: Any) -> Network:
    """Return the workload with the loss and optimiser attached to its model, and added to its cache key."""
    is_given = loss is not None or optimizer is not None
    model = work.model
    module = model.original and model.original.get()
    if loss is not None and not model.has_weights:
        raise BadInput("a loss needs the model as a torch.nn.Module, with a sample")
    if module is None and (model.has_weights or not is_given):
        return work  # No trial can run it, or it is a named model with the usual step.
    from precadvisor.workloads.models.objective import read_objective

    objective = read_objective(module, loss, optimizer, sample[-1].name if loss is not None else None)
    return replace(
        work, model=model._replace(objective=objective, digest=digest(model.digest, objective.digest))
    )


def training_function(question: Question, runner: NetworkRunner, advice: Advice, setting: Setting) -> Any:
    """Return a callable that runs one training step on a batch, in the setting.

    If no loss was given and the model returns none, return the converted module for the user's own loop.
    """
    from precadvisor.libraries.torch.batches import returns_loss
    from precadvisor.libraries.torch.loaded import as_arguments
    from precadvisor.libraries.torch.original import UsersModule
    from precadvisor.workloads.arguments import make_arguments

    model = runner.workload.model
    assert model.objective
    if model.objective.has_loss:
        return runner.function(setting)
    module = UsersModule.of(model).get()
    if returns_loss(module, *as_arguments(make_arguments(runner.workload, question.sample), "cpu")):
        return runner.function(setting)
    if model.objective.optimizer is not None:
        raise NoAnswer(f"{model.name} returns no loss of its own. Ask again with loss=, and a target.")
    return advice.apply(module)
