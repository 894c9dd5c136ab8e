"""Helpers that the CUDA and WebGPU probes share."""

from collections.abc import Callable

from precadvisor.backends.sampler import TimedCall, Timing, sample
from precadvisor.core.errors import Error
from precadvisor.core.results import Finding

_SAMPLES = 5

Burst = Callable[[int], float]


class WrongResult(Error):
    """A microkernel ran, but its output was wrong."""

    pass


def failure(what: str, reason: object) -> Finding:
    """Build the warning that the GPU's `what`, such as "memory bandwidth", could not be measured."""
    message = f"The GPU's {what} could not be measured: {reason}."
    return Finding("probe-kernel-failed", "warning", message)


def sample_bursts(seconds: float, *bursts: Burst) -> list[Timing]:
    """Time benchmarks in turn, for five samples of about `seconds` each, and return their timings.

    Each of `bursts` takes a number of repeats, runs them, and returns the seconds.
    """
    return sample([TimedCall(burst, budget_seconds=0, least_samples=_SAMPLES) for burst in bursts], seconds)
