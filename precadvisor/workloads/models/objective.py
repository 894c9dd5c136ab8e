"""The user's loss and optimiser: checked in the caller's process, and copied for the workers."""

from collections import defaultdict
from collections.abc import Callable
from copy import copy
from typing import Any

import torch

from precadvisor.core.digest import digest
from precadvisor.core.errors import BadInput
from precadvisor.core.units import describe_exception
from precadvisor.workloads.models.base import Objective
from precadvisor.workloads.models.torch_content import ModuleHash
from precadvisor.workloads.pickling import pickled, unpickled

# Fused SGD raises once a layer is unfrozen, and its momentum is garbage after a skipped first step.
FUSABLE = (torch.optim.AdamW, torch.optim.Adam)


def make_optimizer(optimizer: Any, module: torch.nn.Module) -> Any:
    """Return the optimiser: the one given, or what the given callable makes, or else AdamW."""
    if isinstance(optimizer, torch.optim.Optimizer):
        return optimizer
    return (optimizer or torch.optim.AdamW)(list(module.parameters()))


def can_fuse(optimizer: Any, module: torch.nn.Module) -> bool:
    """Return whether the optimiser has a fused kernel for these weights, and no other was asked for."""
    groups = optimizer.param_groups
    refused = any(g.get("fused") is False or g.get("foreach") or g.get("differentiable") for g in groups)
    sparse = any(getattr(part, "sparse", None) is True for part in module.modules())
    real = not any(weight.is_complex() for weight in module.parameters())
    return type(optimizer) in FUSABLE and real and not (refused or sparse)


def _parts(module: torch.nn.Module) -> list[Any]:
    """List the layers and tensors of a module, in an order that is the same in a copy."""
    return [*module.modules(), *module.parameters(), *module.buffers()]


def read_objective(module: Any, loss: Any, optimizer: Any, target: str | None = None) -> Objective:
    """Validate a training loss and optimiser, and pickle them into an `Objective` for worker processes.

    `module` is None for a model given only by name. `target` is the labels' key, if batches are dicts.
    """
    if loss is not None and (not callable(loss) or isinstance(loss, type)):
        hint = f"; give {loss.__name__}()" if isinstance(loss, type) else ""
        raise BadInput(
            f"loss must be a function of the output and the target, not a {type(loss).__name__}{hint}"
        )
    trained = torch.nn.Linear(1, 1, device="meta") if module is None else module
    if not any(weight.requires_grad for weight in trained.parameters()):
        raise BadInput("the module has no weight to train")
    made = _checked_optimizer(optimizer, trained)
    travelling = loss, _without_state(made) if made is optimizer else optimizer
    try:
        # Layers that the user keeps in eval mode, such as a frozen batch norm, change the step.
        modes = [part.training or not trained.training for part in trained.modules()]
        content = ModuleHash((travelling, modes, target))
        data = pickled(travelling, content.homes, shared=_parts(trained))
    except Exception as error:  # A function can hold anything, from a lock to an open file.
        cause = describe_exception(error)
        raise BadInput(f"the loss or the optimizer cannot be copied to a worker: {cause}") from None
    key = digest(content.digest, type(made).__name__)
    reference = "fp64" if any(weight.dtype == torch.float64 for weight in trained.parameters()) else "fp32"
    return Objective(data, key, loss is not None, target, can_fuse(made, trained), reference, loss, optimizer)


def _checked_optimizer(optimizer: Any, module: torch.nn.Module) -> Any:
    """Make the optimiser once, without using it. Raise `BadInput` if a step could not use it."""
    wanted = "optimizer must be a callable from parameters to an optimiser, such as torch.optim.SGD"
    try:
        made = make_optimizer(optimizer, module)
    except Exception as error:
        raise BadInput(f"{wanted}: {describe_exception(error)}") from None
    if not isinstance(made, torch.optim.Optimizer):
        raise BadInput(f"{wanted}, but it returned {type(made).__name__}")
    if isinstance(made, torch.optim.LBFGS):
        raise BadInput("LBFGS runs the model many times in a step; use `apply` with your own loop")
    own = set(module.parameters())
    if not any(weight in own for group in made.param_groups for weight in group["params"]):
        raise BadInput("the optimizer holds none of the model's parameters")
    return made


def _without_state(optimizer: Any) -> Any:
    """Return a copy of an optimiser with its settings, and without its moments."""
    fresh = copy(optimizer)
    fresh.state = defaultdict(dict)
    return fresh


def load_objective(objective: Objective | None, module: Any) -> tuple[Callable[[Any, Any], Any] | None, Any]:
    """Unpickle the loss and the optimiser in a worker, or return (None, None) without an objective.

    Their references to the model's layers and weights point at those of `module`.
    """
    if objective is None:
        return None, None
    loss, optimizer = unpickled(objective.pickled, shared=_parts(module))
    return loss, optimizer
