"""Copies the user's modules and functions for a worker."""

import io
import pickle
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any

import cloudpickle


def pickled(value: object, module_names: Iterable[str]) -> bytes:
    """Pickle a value for a worker, with the code of those named modules that are the user's own.

    The worker cannot import from the user's folders.
    """
    homes = {sys.modules.get(name) for name in module_names}
    registered = cloudpickle.list_registry_pickle_by_value()
    own = [home for home in homes if home and _is_apps_own(home) and home.__name__ not in registered]
    try:
        for home in own:
            cloudpickle.register_pickle_by_value(home)
        return bytes(cloudpickle.dumps(value))
    finally:
        for home in own:
            with suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(home)


def unpickled(data: bytes) -> Any:
    """Load what this program pickled, and leave its classes alone.

    In the process that made the pickle, cloudpickle finds the user's own classes and writes the pickled
    methods over theirs. Those would then keep the old values of their globals for good.
    """
    existing = set(cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS)

    class Unpickler(pickle.Unpickler):
        """An unpickler that does not overwrite classes that already exist in this process."""

        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            if name != "_class_setstate":
                return found
            return lambda kind, state: kind if kind in existing else found(kind, state)

    return Unpickler(io.BytesIO(data)).load()


def _is_apps_own(home: ModuleType | None) -> bool:
    """Return whether a Python module is the user's own, and not installed or part of Python."""
    path = getattr(home, "__file__", None) or ""
    installed = "-packages" in path or path.startswith(sysconfig.get_path("stdlib"))
    return home is not None and bool(path) and not installed and home.__name__.partition(".")[0] != "torch"
