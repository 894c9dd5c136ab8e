"""Copies the user's modules and functions for a worker."""

import io
import pickle
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

import cloudpickle

from precadvisor.core.library_files import is_installed


def pickled(value: object, module_names: Iterable[str], shared: Sequence[object] = ()) -> bytes:
    """Pickle a value for a worker, with the code of those named modules that are the user's own.

    The worker cannot import from the user's folders. Objects in `shared` are stored only as their indices in
    that sequence, for `unpickled` to resolve.
    """
    places, stream = {id(each): place for place, each in enumerate(shared)}, io.BytesIO()

    class Sharing(cloudpickle.Pickler):  # type: ignore[misc]
        """A pickler that leaves the shared objects out."""

        def persistent_id(self, value: object) -> int | None:
            return places.get(id(value))

    homes = {sys.modules.get(name) for name in module_names}
    registered = cloudpickle.list_registry_pickle_by_value()
    own = [home for home in homes if home and _is_apps_own(home) and home.__name__ not in registered]
    try:
        for home in own:
            cloudpickle.register_pickle_by_value(home)
        (Sharing if shared else cloudpickle.Pickler)(stream).dump(value)
        return stream.getvalue()
    finally:
        for home in own:
            with suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(home)


def unpickled(data: bytes, shared: Sequence[object] = ()) -> Any:
    """Load a pickle made by `pickled`, without overwriting classes that already exist in this process.

    `shared` supplies the objects that were stored only by index. Plain cloudpickle would write the pickled
    methods over the user's own, which would then keep the old values of their globals for good.
    """
    existing = set(cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS)

    class Unpickler(pickle.Unpickler):
        """An unpickler that does not overwrite classes that already exist in this process."""

        def persistent_load(self, place: int) -> object:
            return shared[place]

        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            if name != "_class_setstate":
                return found
            return lambda kind, state: kind if kind in existing else found(kind, state)

    return Unpickler(io.BytesIO(data)).load()


def is_users_code(module_name: object) -> bool:
    """Return whether code from the named Python module is the user's, as that of a notebook is."""
    home = sys.modules.get(str(module_name))
    return module_name == "__main__" or home is None or _is_apps_own(home)


def _is_apps_own(home: ModuleType | None) -> bool:
    """Return whether a Python module is the user's own, and not installed or part of Python."""
    path = getattr(home, "__file__", None) or ""
    return (
        home is not None
        and bool(path)
        and not is_installed(path)
        and home.__name__.partition(".")[0] != "torch"
    )
