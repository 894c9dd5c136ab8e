"""Notices changes to the Python values that a CUDA graph would freeze. Snippets hold a copy of this code."""

import dis
import pickle
import random
import sys
from collections import deque
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from precadvisor.workloads.pickling import is_users_code

_DEEPEST = 6  # References to follow from a layer or a root.
_LONGEST = 10_000  # A larger container is data, and too slow to read at each step.
_SCALARS = (bool, int, float, str, bytes, type(None))
_GENERATORS = ("Random", "SystemRandom", "RandomState", "Generator")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TENSOR_FACTS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def host_generators() -> bytes:
    """Return the state of the host's global random generators: Python's, torch's and NumPy's."""
    numpy = sys.modules.get("numpy.random")
    return pickle.dumps((random.getstate(), torch.get_rng_state().tolist(), numpy and numpy.get_state()))


class PythonState:
    """The attributes, closures and globals that some modules and functions can reach, at one moment."""

    def __init__(self, device: torch.device, *roots: object) -> None:
        """Record the Python values reachable from `roots`, so that later changes to them can be detected.

        In-place edits of tensors on `device` do not count as changes, as a CUDA graph sees those.
        """
        self.tensors: list[torch.Tensor] = []
        self.obstacle: str | None = None  # Why no graph would be right, whatever changes.
        self._containers: list[Any] = []
        self._cells: list[Any] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        seen, waiting = {}, deque((root, 0) for root in roots)
        while waiting:
            value, depth = waiting.popleft()
            depth = 0 if isinstance(value, torch.nn.Module) else depth
            if not isinstance(value, _SCALARS) and id(value) not in seen and depth <= _DEEPEST:
                seen[id(value)] = value
                waiting += ((inner, depth + 1) for inner in self._watch(value))
        # Most containers are empty, and those are quick to read.
        self._empty = [each for each in self._containers if not each]
        self._containers = [each for each in self._containers if each]
        self._dense = [x for x in self.tensors if x.layout == torch.strided]
        self._elsewhere = [x for x in self.tensors if x.device != device and not x.is_inference()]
        self._values, self._facts = self._read()

    def _watch(self, value: Any) -> list[Any]:
        """Register a value's contents for change detection, and return the objects that it refers to.

        Note in `obstacle` anything that rules out a CUDA graph, such as hooks.
        """
        if torch.is_tensor(value):
            self.tensors.append(value)
            if any(_TENSOR_FACTS(value)[1:]):
                self.obstacle = "a tensor has hooks"
            return []
        if isinstance(value, (dict, list, set, deque, tuple)):
            items = value.values() if isinstance(value, dict) else value
            if len(items) > _LONGEST:
                return []
            self._containers.append(items)
            return list(items)
        if isinstance(value, FunctionType):
            return self._watch_function(value)
        if isinstance(value, (MethodType, staticmethod, classmethod)):
            return [value.__func__, getattr(value, "__self__", None)]
        if isinstance(value, (partial, property)):
            return [value.func, value.args, value.keywords] if isinstance(value, partial) else [value.fget]
        if isinstance(value, type):
            own = [vars(kind).values() for kind in value.__mro__ if is_users_code(kind.__module__)]
            self._containers += own
            return list(chain.from_iterable(own))
        if type(value).__name__ in _GENERATORS and not is_users_code(type(value).__module__):
            self.obstacle = "it has a random generator of its own"
        if isinstance(value, torch.nn.Module) and any(getattr(value, name) for name in _HOOKS):
            self.obstacle = "a layer has hooks"
        return [] if isinstance(value, ModuleType) else [type(value), getattr(value, "__dict__", None)]

    def _watch_function(self, function: FunctionType) -> list[Any]:
        """Track changes to a function's closure and, unless it is a library's, to the globals that it reads.

        Return their current values, and its default arguments.
        """
        cells = [cell for cell in function.__closure__ or () if not repr(cell).endswith(": empty>")]
        self._cells += cells
        found = [function.__defaults__, *(cell.cell_contents for cell in cells)]
        space = function.__globals__
        if not is_users_code(space.get("__name__")):
            return found
        codes, slots = [function.__code__], []
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            slots += [
                (space, each.argval) for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"
            ]
        names = {name for code in codes for name in code.co_names}
        for home in [space.get(name) for _, name in slots]:
            if isinstance(home, ModuleType) and is_users_code(home.__name__):  # As in `settings.beta`.
                slots += [(vars(home), name) for name in names]
        self._globals += slots
        return found + [table.get(name) for table, name in slots]

    def _read(self) -> tuple[list[Any], list[Any]]:
        """Return the tracked Python values, and the tensors' grad flags, hooks, addresses and versions."""
        values = [*chain.from_iterable(self._containers), *(cell.cell_contents for cell in self._cells)]
        values += [table.get(name) for table, name in self._globals]
        facts = [*map(_TENSOR_FACTS, self.tensors), *(x.data_ptr() for x in self._dense)]
        return values, [*facts, *(x._version for x in self._elsewhere), any(self._empty)]

    def has_changed(self) -> bool:
        """Return whether any tracked Python value or tensor has changed since this object was created."""
        try:
            values, facts = self._read()
        except (RuntimeError, ValueError):  # Another thread is changing a dict, or a variable was deleted.
            return True
        if facts != self._facts or len(values) != len(self._values):
            return True
        if all(map(is_, values, self._values)):
            return False
        pairs = zip(values, self._values)  # noqa: B905
        return any(a is not b and not (type(a) is type(b) in _SCALARS and a == b) for a, b in pairs)
