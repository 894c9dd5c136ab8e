"""Reads a model from the user's torch.nn.Module.

Only copies are touched, and nothing is computed in the user's process.
"""

import math
import warnings

import torch

from precadvisor.core.errors import BadInput
from precadvisor.core.units import describe_exception, printable
from precadvisor.workloads.models.base import (
    DEFAULT_IMAGE,
    Input,
    Model,
    ModelUse,
    Original,
    Recipe,
)
from precadvisor.workloads.models.torch_content import ModuleHash
from precadvisor.workloads.models.torch_copies import copy_module
from precadvisor.workloads.models.torch_layers import layers_of
from precadvisor.workloads.models.transformer import transformer_model
from precadvisor.workloads.pickling import pickled

_LAZY_WEIGHTS = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)


def module_model(module: torch.nn.Module, use: ModelUse) -> Model:
    """Describe a torch module, and pickle a copy of it for the workers."""
    name = printable(type(module).__name__)[:60]
    if any(t.is_meta or isinstance(t, _LAZY_WEIGHTS) for t in (*module.parameters(), *module.buffers())):
        raise BadInput(f"{name} has weights without values; load them, or call a lazy module once, first")
    model = _from_its_config(module, name, use) or _from_tracing(module, name, use)
    return with_module(model, module)


def with_module(model: Model, module: torch.nn.Module) -> Model:
    """Return `model` with a torch module's parameter count, its hash, and a pickle of it for the workers.

    If it cannot be pickled, the result's `obstacle` says why.
    """
    has_bf16 = any(parameter.dtype == torch.bfloat16 for parameter in module.parameters())
    model = model._replace(
        parameters=sum(parameter.numel() for parameter in module.parameters()),
        trained_in="bf16" if has_bf16 else model.trained_in,
    )
    try:
        content = ModuleHash(module)
        recipe = Recipe("cloudpickle", _pickled_on_host(module, content.homes))
        return model._replace(digest=content.digest, recipe=recipe, obstacle=None, original=Original(module))
    except Exception as error:  # A module can hold anything, from a lock to an open file.
        return model._replace(
            recipe=None, obstacle=f"it cannot be copied to a worker ({describe_exception(error)})"
        )


def _pickled_on_host(module: torch.nn.Module, homes: set[str]) -> bytes:
    """Pickle a CPU copy of a module, with the user's own Python modules that `homes` names.

    The worker might not be able to import those, or might find older versions.
    """
    on_host = copy_module(module, lambda tensor: tensor.cpu())
    try:
        return pickled(on_host, homes)
    except Exception:  # A helper's Python module may hold anything. The worker can still try to import it.
        return pickled(on_host, {kind.__module__ for part in module.modules() for kind in type(part).__mro__})


def _from_its_config(module: torch.nn.Module, name: str, use: ModelUse) -> Model | None:
    """Describe a transformers module from its config, or return None if that is not possible."""
    config = getattr(module, "config", None)
    problem = "it has no Hugging Face config"
    if not use.convolutional and hasattr(config, "to_dict"):
        try:
            return transformer_model(name, "module", config.to_dict(), use)  # type: ignore[union-attr]
        except BadInput as error:
            problem = str(error)
    if use.generating:
        raise BadInput(f"generating text needs a causal language model from transformers; {name}: {problem}")
    return None


def _from_tracing(module: torch.nn.Module, name: str, use: ModelUse) -> Model:
    """Describe a module by tracing it on the sample's shapes, or on an image if it is a CNN."""
    first = next((parameter for parameter in module.parameters() if parameter.ndim == 4), None)
    if use.sample:
        inputs = tuple(Input(o.name, o.shape[1:], str(o.values().dtype)) for o in use.sample)
    elif use.convolutional and first is not None:
        inputs = (Input(None, (first.shape[1], *(use.shape or DEFAULT_IMAGE))),)
    else:
        raise BadInput(f"{name} needs an example of its input: pass sample=x, or a tuple or dict of tensors")
    shape = use.shape_or(DEFAULT_IMAGE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        layers = layers_of(module, inputs, math.prod(shape))
    return Model(name, "module", shape, layers, 0, inputs=inputs)
