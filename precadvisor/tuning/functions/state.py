"""All that a call can read or change: its arguments, `self` and the globals, and what they hold."""

import dataclasses
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precadvisor.arrays.values import adapter_for, is_array, leaves, to_numpy
from precadvisor.workloads.pickling import _is_apps_own

# Each value by the expression that reaches it, such as "self.u" or "options['rate']".
State = dict[str, Any]
RESULT = "return"  # The root of a returned value. No variable has this name.
NUMBERS = (int, float, complex, np.number, np.bool_)
_PLAIN = (*NUMBERS, str, bytes, type(None))
_LONG, _LONG_DICT = 16, 256  # A longer container of plain values counts as one value.
_DEEPEST = 6


@lru_cache(maxsize=256)
def is_users_module(name: str) -> bool:
    """Return whether the named module is the user's own code, and not a library or the standard library.

    One that is not imported counts as the user's, as a worker process gets such code by pickle.
    """
    home = sys.modules.get(name)
    if name == "__main__" or not getattr(home, "__file__", None):
        return name.partition(".")[0] not in sys.stdlib_module_names
    return _is_apps_own(home)


def is_record(value: object) -> bool:
    """Return whether an object is of the user's own class, or only groups values, as a dataclass does."""
    kind = type(value)
    return is_users_module(kind.__module__) or dataclasses.is_dataclass(kind) or kind is SimpleNamespace


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes, also those in slots, without running any of its code."""
    found = dict(getattr(value, "__dict__", ()))
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            slots = (name for name, slot in vars(kind).items() if inspect.ismemberdescriptor(slot))
            found |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return found


def _is_code(value: object) -> bool:
    """Return whether a value is a module, a class or a function, compiled or not."""
    return inspect.ismodule(value) or (callable(value) and hasattr(value, "__name__"))


def _is_long_and_plain(container: Any) -> bool:
    """Return whether a container is long, and its first and last items are numbers, strings or None."""
    items, most = (container.values(), _LONG_DICT) if isinstance(container, dict) else (container, _LONG)
    return len(items) > most and all(
        isinstance(next(each), _PLAIN) for each in (iter(items), reversed(items))
    )


def parts_of(value: Any, *, any_class: bool = True) -> list[tuple[str, Any]]:
    """Return the items or attributes of a value, each with its accessor, such as "[0]" or ".u".

    Without `any_class`, an object is opened only if it is a dataclass, a namespace or of the user's class.
    """
    if isinstance(value, dict | list | tuple | deque):
        if _is_long_and_plain(value):
            return []
        if isinstance(value, dict):
            return [(f"[{key!r}]", item) for key, item in value.items()]
        if names := getattr(value, "_fields", None):
            return [(f".{name}", item) for name, item in zip(names, value, strict=True)]
        return [(f"[{place}]", item) for place, item in enumerate(value)]
    if _is_code(value) or not (any_class or is_record(value)):
        return []
    return [(f".{name}", item) for name, item in attributes(value).items()]


def walk(roots: Mapping[str, Any]) -> State:
    """Flatten named values into a dict of all that they contain, keyed by expressions such as "self.u[0]".

    An object of a library's class is looked into only if it is itself one of the `roots`.
    """
    found: State = {}
    opened: set[int] = set()
    # No recursive closure here: its cycle would keep large arrays alive until the next collection.
    waiting = [(name, root, 0) for name, root in reversed(list(roots.items()))]
    while waiting:
        path, value, depth = waiting.pop()
        found[path] = value
        if isinstance(value, _PLAIN) or is_array(value) or id(value) in opened or depth > _DEEPEST:
            continue
        opened.add(id(value))
        waiting += [(path + key, x, depth + 1) for key, x in reversed(parts_of(value, any_class=not depth))]
    return found


def numbers_in(values: Iterable[Any], *, copy: bool = True) -> list[NDArray[Any]]:
    """Return the arrays and numbers among the values as NumPy arrays. A DataFrame gives one per column."""
    found = []
    for value in values:
        if isinstance(value, NUMBERS) or is_array(value):
            found += [x.copy() if copy else x for x in map(to_numpy, leaves(value))]
        elif isinstance(value, dict | list | tuple | deque) and value and not parts_of(value):
            items = value.values() if isinstance(value, dict) else value
            found.append(np.array([item for item in items if isinstance(item, NUMBERS)]))
    return found


def type_of(value: Any) -> tuple[str, ...]:
    """Return the names of a value's class and dtypes, such as ("ndarray", "float32")."""
    if isinstance(value, list) and value and isinstance(value[-1], NUMBERS):
        return "list", *type_of(value[-1])
    if not is_array(value):
        return (type(value).__name__,)
    adapter = adapter_for(value)
    columns = adapter.columns(value)
    dtypes = [value.dtype] if columns is None else [column.dtype for _, column in columns]
    return type(value).__name__, *map(_dtype_name, dtypes)


@lru_cache(maxsize=64)
def _dtype_name(dtype: object) -> str:
    """Return a dtype's name. NumPy takes microseconds to make it."""
    return str(dtype).removeprefix("torch.")


def _same_values(first: Any, second: Any) -> bool:
    """Return whether two arrays or tables have the same types and the same numbers."""
    if type_of(first) != type_of(second):
        return False
    pairs = zip(map(to_numpy, leaves(first)), map(to_numpy, leaves(second)), strict=True)
    return all(np.array_equal(a, b) or np.array_equal(a, b, equal_nan=True) for a, b in pairs)


def _generator_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """Return the functions that get and set a random generator's state, or None for any other value."""
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state")
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    if type(value).__name__ in ("RandomState", "Generator") and hasattr(value, "set_state"):
        return value.get_state, value.set_state
    return None


def _refill(container: Any, contents: Any) -> None:
    """Give a list, a deque, a dict or a set its earlier contents."""
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _reset(value: Any, saved: Mapping[str, Any]) -> None:
    """Give an object its earlier attributes, even if it is frozen."""
    now = attributes(value)
    for name in now.keys() - saved.keys():
        object.__delattr__(value, name)
    for name, item in saved.items():
        if name not in now or now[name] is not item:
            object.__setattr__(value, name, item)


class Snapshot:
    """A state as it was at one moment, to which it can be put back."""

    def __init__(self, state: State, copied: Collection[str] | None = None) -> None:
        """Save the contents of the arrays, containers, objects and random generators in `state`.

        Only the arrays named in `copied` are copied, or all of them if it is None.
        """
        self.state = state
        self.has_generator = False
        self._copies: State = {}
        self._undo: list[Callable[[], object]] = []
        for path, value in state.items():
            if isinstance(value, (*_PLAIN, tuple)):
                continue
            if is_array(value):
                if (copied is None or path in copied) and not adapter_for(value).is_read_only(value):
                    self._copies[path] = adapter_for(value).copy(value)
            elif isinstance(value, dict | list | set | deque):
                self._copies[path] = contents = dict(value) if isinstance(value, dict) else list(value)
                self._undo.append(partial(_refill, value, contents))
            elif access := _generator_access(value):
                self.has_generator = True
                self._undo.append(partial(access[1], access[0]()))
            elif not _is_code(value) and (path.isidentifier() or is_record(value)):
                self._undo.append(partial(_reset, value, attributes(value)))

    def saved(self, path: str) -> Any:
        """Return the value that an expression such as "self.u" had when the snapshot was taken."""
        return self._copies.get(path, self.state[path])

    def changes(self, now: State) -> list[str]:
        """Return the expressions in `now` whose value is new, replaced or modified since the snapshot."""

        def has_changed(path: str, value: Any) -> bool:
            if path not in self.state or self.state[path] is not value:
                return True
            if path not in self._copies:
                return False
            saved = self._copies[path]
            if is_array(value):
                return not _same_values(saved, value)
            items = (each.values() if isinstance(each, dict) else each for each in (saved, value))
            return len(saved) != len(value) or any(a is not b for a, b in zip(*items, strict=True))

        return [path for path, value in now.items() if has_changed(path, value)]

    def restore(self, only: Collection[str] | None = None) -> None:
        """Restore the saved arrays, containers and objects in place. `only` limits which arrays to copy."""
        for undo in self._undo:
            undo()
        for path, saved in self._copies.items():
            if is_array(saved) and (only is None or path in only):
                adapter_for(saved).overwrite(self.state[path], saved)
