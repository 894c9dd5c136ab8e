"""SciPy's FFTs, solves and filters."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from precadvisor.backends.memory import Memory
from precadvisor.catalog.facts.installing import install_command
from precadvisor.core.setting import Option, Setting
from precadvisor.runners.array_runners import ArrayFft
from precadvisor.runners.base import Library, Quirks
from precadvisor.runners.filtering import SignalConv1d, SignalFilter
from precadvisor.runners.locate import locate_package
from precadvisor.runners.routine import Routine
from precadvisor.runners.solving import ArraySolve
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.conv1d import Method

_SMALL_WEIGHTS = 1e-4


class Threads(Option):
    """The option to spread the transforms over all usable cores."""

    ALL = "threaded"


class _Fft(ArrayFft):
    template = "scipy_fft"

    @property
    def _all_threads(self) -> int:
        """The value of `workers` that uses every core that this process may use."""
        # SciPy's own -1 means every core of the host, whatever the affinity or quota.
        return self.device.threads or -1

    def settings(self) -> Sequence[Setting]:
        """Return each precision on one thread, and also on all threads where that can help."""
        # SciPy spreads whole transforms over threads, so a single one cannot gain.
        divisible = self.workload.batch > 1 or len(self.workload.shape) > 1
        options = [None, Threads.ALL] if divisible and self._all_threads != 1 else [None]
        return [self.setting(precision, option) for precision in self.precisions for option in options]

    def keywords(self, setting: Setting) -> dict[str, object]:
        """Return the keyword arguments for the scipy.fft call, including `workers`."""
        return super().keywords(setting) | {"workers": self._all_threads if setting.options else 1}

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the program for the setting, with the `workers` argument if it is threaded."""
        workers = f", workers={self._all_threads}" if setting.options else ""
        return super().snippet(setting, language).adding(workers=workers)


def _for_tiny_weights(routine: Routine) -> Routine:
    """Wrap a filter function so that very small weights are scaled up, and its result scaled back down.

    scipy.ndimage would otherwise treat such weights as zero.
    """
    correlate = routine.call

    def call(x: Any, weights: Any) -> Any:
        # SciPy takes weights under 2.2e-16 for zeros, however small the others are.
        if 0 < (unit := abs(weights).max()) < _SMALL_WEIGHTS:
            return correlate(x, weights / unit) * unit
        return correlate(x, weights)

    return Routine(call)


class _Solve(ArraySolve):
    """Solves with SciPy's LAPACK, on NumPy's arrays."""

    fallback = "solve_in_numpy"


class _Conv1d(SignalConv1d):
    package = "scipy"

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        routine = super().routine(setting, memory, build)
        return _for_tiny_weights(routine) if Method.DIRECT in setting.options else routine


class _Filter(SignalFilter):
    package = "scipy"

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        routine = super().routine(setting, memory, build)
        return routine if setting.options else _for_tiny_weights(routine)


LIBRARY = Library(
    name="scipy",
    title="SciPy",
    kinds=("cpu",),
    locate=partial(locate_package, "scipy"),
    install_command=partial(install_command, "scipy"),
    runners=(_Fft, _Solve, _Conv1d, _Filter),
    quirks=Quirks(promotes_float16=True),
)
