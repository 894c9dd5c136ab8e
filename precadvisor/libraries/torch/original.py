"""The user's own module as the accurate version of a model's function."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from precadvisor.core.precisions import HALVES, QUANTISED
from precadvisor.core.setting import Setting
from precadvisor.libraries.torch.tf32 import using_tf32
from precadvisor.workloads.models.base import Model, Original
from precadvisor.workloads.models.torch_content import ModuleHash
from precadvisor.workloads.models.torch_copies import copy_module
from precadvisor.workloads.pickling import unpickled

_VERSION = attrgetter("_version")  # torch counts the changes that are made to a tensor in place.
_NARROW_TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class UsersModule:
    """A callable that runs the user's own module where they keep it, so no second copy goes on a GPU.

    It does not keep the module alive. Once the user drops it, a copy on the host stands in.
    """

    def __init__(self, pickled: bytes, original: Original | None = None, method: str = "forward") -> None:
        """Refer to the user's live module by `original`, with its pickle to fall back on if it is gone."""
        self._pickled, self._original, self._method = pickled, original or Original(), method
        self._on_host: Any = None
        self._watched: list[_Watched] = []
        self._widened = False

    @classmethod
    def of(cls, model: Model) -> "UsersModule":
        """Return the module behind a model that was given as a `torch.nn.Module`."""
        assert model.recipe is not None
        assert isinstance(model.recipe.argument, bytes)
        return cls(model.recipe.argument, model.original)

    def get(self) -> torch.nn.Module:
        """Return the user's module if it is still alive, and otherwise the copy on the host."""
        if (module := self._original.get()) is not None:
            return module
        if self._on_host is None:
            self._on_host = unpickled(self._pickled).cpu()
        return self._on_host

    @property
    def precision(self) -> str:
        """The precision of the module's weights: "fp16", "bf16" or "fp32"."""
        return _NARROW_TYPES.get(getattr(_first_float(self.get()), "dtype", None), "fp32")

    def serve_as_reference(self, setting: Setting) -> None:
        """Make a 16-bit module compute in FP32 as the reference, if the setting changes its types.

        Otherwise its own result could be the less accurate of the two.
        """
        own = self.precision
        changed = bool(setting.overrides) or setting.precision not in (own, *QUANTISED)
        self._widened = own in HALVES and changed

    def watch(self) -> None:
        """Start to track edits to the user's module, so that `state()` changes when one is made."""
        if (module := self._original.get()) is not None:
            self._watched.append(_Watched(module))
            weakref.finalize(module, self._watched.clear)  # It holds the module's tensors.

    def state(self) -> Hashable:
        """Return a value that changes whenever the watched module is edited."""
        return tuple(watched.state() for watched in self._watched)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the user's module without gradients or TF32, on copies of the inputs in its own dtype."""
        module = _in_eval_mode(self.get())
        own_type = _first_float(module).dtype if self._widened else None
        module = _widened_copy(module) if self._widened else module
        weight = _first_float(module)

        def placed(
            tensor: torch.Tensor,
        ) -> torch.Tensor:  # It is a copy, as the module may change its arguments.
            dtype = weight.dtype if weight is not None and tensor.is_floating_point() else None
            return tensor.to(getattr(weight, "device", tensor.device), dtype, copy=True)

        def run(*args: Any, **kwargs: Any) -> Any:
            home = next((x.device for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)), None)
            args, kwargs = tree_map_only(torch.Tensor, placed, (args, kwargs))
            entry = module if self._method == "forward" else getattr(module, self._method)
            with torch.no_grad(), using_tf32(False) if getattr(weight, "is_cuda", False) else nullcontext():
                result = entry(*args, **kwargs)
            return tree_map_only(torch.Tensor, lambda x: _moved(x, home, own_type), result)

        for watched in self._watched:
            return watched.ignore_changes_by(lambda: with_tensors(run, *args, **kwargs))
        return with_tensors(run, *args, **kwargs)


class _Watched:
    """Detects edits to a module cheaply: to its tensors, submodules, hooks, attributes and globals."""

    def __init__(self, module: torch.nn.Module) -> None:
        """Note the module's current submodules, tensors, hooks, attributes and globals."""
        parts = list(module.modules())
        tables = [
            table for part in parts for table in (part._modules, part._parameters, part._buffers) if table
        ]
        slots = [(table, name) for table in tables for name in table]
        slots += [(vars(part), name) for part in parts for name in _watched_attributes(part)]
        self._hooks = [hooks for part in parts for hooks in (part._forward_pre_hooks, part._forward_hooks)]
        slots += ModuleHash(module, hashes_tensors=False).globals
        values = {id(value): value for space, name in slots if torch.is_tensor(value := space[name])}
        self._follow(slots, [tensor for tensor in values.values() if not tensor.is_inference()])

    def _follow(self, slots: list[tuple[dict[str, Any], str]], tensors: list[torch.Tensor]) -> None:
        """Set what to watch for changes: the entries given as (dict, key) pairs, and the tensors.

        They go in one tuple, as other threads read it, and in the form that is quickest with `map`.
        """
        self._followed = [space for space, _ in slots], [name for _, name in slots], tensors

    def state(self) -> int:
        """Return a hash of the identities and versions of everything that is watched."""
        spaces, names, tensors = self._followed
        return hash((*map(id, map(dict.get, spaces, names)), *map(_VERSION, tensors), *map(len, self._hooks)))

    def ignore_changes_by(self, run: Callable[[], Any]) -> Any:
        """Return `run()`, and stop watching any attribute or tensor that it changes, such as a counter."""
        spaces, names, tensors = self._followed
        slots = [(space, name, space.get(name)) for space, name in zip(spaces, names, strict=True)]
        versions = [(tensor, tensor._version) for tensor in tensors]
        try:
            return run()
        finally:
            self._follow(
                [(space, name) for space, name, before in slots if space.get(name) is before],
                [tensor for tensor, before in versions if tensor._version == before],
            )


def _watched_attributes(part: torch.nn.Module) -> list[str]:
    """Return the names of a layer's public attributes.

    The integers of torch's and transformers' own layers are left out: they are sizes, which change only with
    the tensors.
    """
    stock = type(part).__module__.startswith(("torch.", "transformers."))
    names = (name for name, value in vars(part).items() if not (stock and type(value) is int))
    return [name for name in names if name[0] != "_" and name != "training"]


def _first_float(module: torch.nn.Module) -> Any:
    """Return the module's first floating-point parameter or buffer, or None."""
    tensors = (tensor for group in (module.parameters(), module.buffers()) for tensor in group)
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)


def _moved(
    tensor: torch.Tensor, device: torch.device | str | None, float_type: torch.dtype | None
) -> torch.Tensor:
    """Return the tensor on the device, and in `float_type` if it is floating-point."""
    return tensor.to(device, float_type if tensor.is_floating_point() else None)


def _widened_copy(module: torch.nn.Module) -> torch.nn.Module:
    """Return an FP32 copy of the module, on its own device, or on the CPU if the GPU has no room."""
    with suppress(torch.cuda.OutOfMemoryError):
        return copy_module(module, lambda tensor: _moved(tensor, None, torch.float32))
    return copy_module(module, lambda tensor: _moved(tensor, "cpu", torch.float32))


def _in_eval_mode(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module if it is in eval mode, or else a copy in eval mode that shares its tensors."""
    if not any(part.training for part in module.modules()):
        return module

    def twin(part: torch.nn.Module) -> torch.nn.Module:
        new = object.__new__(type(part))
        vars(new).update(vars(part), _compiled_call_impl=None)
        new._modules = {name: None if inner is None else twin(inner) for name, inner in part._modules.items()}
        return new

    return twin(module).eval()


def with_tensors(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that takes tensors. A caller who gives NumPy arrays gets NumPy arrays back."""
    if not any(isinstance(leaf, np.ndarray) for leaf in tree_leaves((args, kwargs))):
        return function(*args, **kwargs)
    args, kwargs = tree_map_only(np.ndarray, lambda x: torch.from_numpy(x.copy()), (args, kwargs))

    def as_array(tensor: torch.Tensor) -> Any:
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()

    return tree_map_only(torch.Tensor, as_array, function(*args, **kwargs))
