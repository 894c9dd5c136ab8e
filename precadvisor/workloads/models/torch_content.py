"""Finds everything that a torch module's results depend on: its tensors, settings, code and globals.

A pickle holds the same things, but its bytes differ from one process to the next, so it cannot be a key.
"""

import copyreg
import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from precadvisor.workloads.pickling import _is_apps_own

_ATOMS = (type(None), bool, int, float, complex, str, type(...), range)
_NOT_CONTENT = ("training", "_compiled_call_impl", "_abc_impl")


class ModuleHash:
    """A hash (`digest`) of a torch module, including the user's helpers and globals that its code names."""

    def __init__(self, module: torch.nn.Module, *, hashes_tensors: bool = True) -> None:
        """Walk everything that the module refers to, and compute `digest`."""
        self._hashes_tensors = hashes_tensors
        self.homes: set[str] = set()  # The user's Python modules that hold some of that code.
        self.globals: list[tuple[dict[str, Any], str]] = []  # Each namespace, with a name that is read in it.
        self._hash, self._seen, self._alive = hashlib.sha256(), dict[int, int](), list[object]()
        waiting = [module]
        while waiting:
            waiting += self._read(waiting.pop())
        self.digest = self._hash.hexdigest()[:24]
        del self._hash, self._seen, self._alive

    def _hash_facts(self, *facts: object) -> None:
        """Add the text of these values to the hash."""
        self._hash.update(ascii(facts).encode())

    def _read(self, value: Any) -> Iterable[object]:
        """Hash what the value holds directly, and return the objects that it refers to."""
        kind = type(value)
        if kind in _ATOMS:
            self._hash_facts(value)
            return ()
        if kind in (bytes, bytearray):
            self._hash_facts(len(value))
            self._hash.update(value)
            return ()
        if kind is CodeType:  # Without its file and line numbers, which differ between a notebook's cells.
            arguments = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return value.co_code, value.co_consts, value.co_names, arguments
        if kind in (tuple, frozenset):  # Python shares equal constants unpredictably, so identity is ignored.
            return self._container_items(value)
        if id(value) in self._seen:
            self._hash_facts("again", self._seen[id(value)])
            return ()
        self._seen[id(value)] = len(self._seen)
        self._alive.append(value)  # So that no later object gets the same id.
        if kind in (list, set, dict):
            return self._container_items(value)
        if kind is FunctionType:
            return self._function_parts(value)
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, ModuleType):
            return self._named_in(value, [name for name in vars(value) if not name.startswith("__")])
        if isinstance(value, torch.nn.Module):
            return kind, _module_attributes(value)
        if kind in (torch.Tensor, torch.nn.Parameter) and not (value.is_quantized or value.is_meta):
            self._hash_facts(value.dtype, value.shape, value.requires_grad)
            if self._hashes_tensors:
                flat = value.detach().cpu().to_dense().resolve_conj().reshape(-1).contiguous()
                self._hash.update(flat.view(torch.uint8).numpy().data)
            return ()
        return kind, *_parts(value)

    def _container_items(self, value: Any) -> Iterable[object]:
        """Hash a container's type and length, and return its items in a stable order."""
        self._hash_facts(type(value).__name__, len(value))
        if isinstance(value, dict):
            return list(value.items())
        return sorted(value, key=repr) if isinstance(value, set | frozenset) else value

    def _is_user_code(self, home: object) -> bool:
        """Return whether the Python module named `home` is the user's. For a library's, hash its version."""
        name = home if isinstance(home, str) else "__main__"
        module, package = sys.modules.get(name), name.partition(".")[0]
        if name == "__main__" or (module is None and package not in sys.modules):
            return True
        in_python = str(getattr(module, "__file__", "")).endswith(".py")
        if in_python and package != "precadvisor" and _is_apps_own(module):
            self.homes.add(name)
            return True
        self._hash_facts(name, str(vars(sys.modules.get(package, sys)).get("__version__")))
        return False

    def _function_parts(self, function: FunctionType) -> Iterator[object]:
        """Yield what a function depends on: its code, defaults and closure, and the globals that it names."""
        space = function.__globals__
        yield function.__code__
        own = self._is_user_code(space.get("__name__"))
        # A library's decorator or factory may hold the user's function and settings.
        if own or "<locals>" in function.__qualname__ or hasattr(function, "__wrapped__"):
            yield function.__defaults__, function.__kwdefaults__
            yield from (_cell_value(cell) for cell in function.__closure__ or ())
        if not own:
            return
        yield vars(function)
        names = sorted(set(_names_used(function.__code__)))
        for name in names:
            value = space.get(name, sys.modules.get(name) if self._is_imported_helper(name) else None)
            if name in space:
                self.globals.append((space, name))
            yield from self._named_in(value, names) if isinstance(value, ModuleType) else [value]

    @staticmethod
    def _is_imported_helper(name: str) -> bool:
        """Return whether `name` is one of the user's own modules, which a function may import itself."""
        return name in sys.modules and name != "precadvisor" and _is_apps_own(sys.modules[name])

    def _named_in(self, module: ModuleType, names: list[str], depth: int = 0) -> Iterator[object]:
        """Yield a Python module's attributes with these `names` for hashing, also from its submodules.

        A library's submodules are not searched, and its attributes count only if the user has monkey-patched
        them.
        """
        self._hash_facts(module.__name__)
        own, space = self._is_user_code(module.__name__), vars(module)
        for name in (name for name in names if name in space):
            if isinstance(value := space[name], ModuleType):
                if own and depth < 3:
                    yield from self._named_in(value, names, depth + 1)
            elif own or self._is_patch(value):
                self.globals.append((space, name))
                yield name, value

    def _is_patch(self, value: object) -> bool:
        """Return whether `value` is a function of the user's, as when they have patched a library."""
        home = value.__globals__.get("__name__") if type(value) is FunctionType else "builtins"
        return home == "__main__" or self._is_imported_helper(str(home))

    def _class_parts(self, kind: type) -> Iterator[object]:
        """Yield a class's bases, and those of its attributes that can affect results."""
        self._hash_facts(kind.__qualname__)
        own = self._is_user_code(kind.__module__)
        yield kind.__bases__
        for name, value in sorted(vars(kind).items()):
            is_data = not (name.startswith("__") or name in _NOT_CONTENT)
            is_users = own and (is_data or type(value) is FunctionType)
            if is_users or name == "forward" or self._is_patch(value):
                yield name, value


def _module_attributes(module: torch.nn.Module) -> dict[str, object]:
    """Return a torch module's attributes, with each dict of hooks as a list.

    Hooks' keys differ from one process to the next, so only their order is kept.
    """
    found = {name: value for name, value in vars(module).items() if name not in _NOT_CONTENT}
    hooks = [name for name, value in found.items() if "_hooks" in name and isinstance(value, Mapping)]
    return found | {name: list(found[name].values()) for name in hooks}


def _parts(value: Any) -> tuple[object, ...]:
    """Return the objects that a value is made of, as pickle would see them, so that they can be hashed."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property | cached_property):
        return (value.fget if isinstance(value, property) else value.func,)
    if isinstance(value, torch.storage.TypedStorage | torch.UntypedStorage):
        return (torch.empty(0, dtype=torch.uint8, device=value.device).set_(value.untyped()),)
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # Such as a lock, which has no content.
        return ()
    if isinstance(reduced, str):  # It is known by name, as a function under functools.cache is.
        return reduced, getattr(value, "__wrapped__", None)
    return *reduced[:3], *(list(items or ()) for items in reduced[3:5])


def _names_used(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in a code object, and in the functions nested in it."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_used(inner)


def _cell_value(cell: CellType) -> object:
    """Return the value of a closure variable, or None if it is not set."""
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not set yet.
        return None
