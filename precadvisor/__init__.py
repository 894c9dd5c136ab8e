"""Which precision and which library should this workload use on this device?

Only the names in `__all__` are public. They load on first use, so importing the package costs nothing.
"""

import gc
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from precadvisor.core.version import __version__ as __version__

if TYPE_CHECKING:
    from precadvisor.advice.answer import Advice
    from precadvisor.advice.sweeps.result import Sweep
    from precadvisor.api.advising import probe, recommend
    from precadvisor.api.comparing import Comparison, compare
    from precadvisor.api.handover import load
    from precadvisor.api.sweeping import sweep
    from precadvisor.api.tuning import tune
    from precadvisor.artifacts import Inspection, inspect
    from precadvisor.core.errors import BadInput, Error, NoAnswer
    from precadvisor.core.results import Candidate, Finding, Profile

__all__ = [
    "Advice",
    "BadInput",
    "Candidate",
    "Comparison",
    "Error",
    "Finding",
    "Inspection",
    "NoAnswer",
    "Profile",
    "Sweep",
    "compare",
    "inspect",
    "load",
    "probe",
    "recommend",
    "sweep",
    "tune",
]
_NAMES_BY_MODULE = {
    "api.advising": ("probe", "recommend"),
    "artifacts": ("Inspection", "inspect"),
    "api.comparing": ("Comparison", "compare"),
    "core.errors": ("BadInput", "Error", "NoAnswer"),
    "advice.answer": ("Advice",),
    "core.results": ("Candidate", "Finding", "Profile"),
    "api.handover": ("load",),
    "api.sweeping": ("sweep",),
    "api.tuning": ("tune",),
    "advice.sweeps.result": ("Sweep",),
}

if not TYPE_CHECKING:

    def _import_without_gc(module):
        """Import a module with the garbage collector paused: it would only rescan the new classes."""
        if module in sys.modules:
            return import_module(module)
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return import_module(module)
        finally:
            if not gc.get_freeze_count():  # The caller's own frozen objects must stay frozen.
                # This moves the new objects to the oldest generation, so the next collection skips them.
                gc.freeze()
                gc.unfreeze()
            if was_enabled:
                gc.enable()

    def __getattr__(name):
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(_import_without_gc(f"precadvisor.{module}"), name)
        raise AttributeError(f"module 'precadvisor' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
