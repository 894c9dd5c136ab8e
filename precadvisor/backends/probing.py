"""What the probes of all GPUs share."""

from collections.abc import Callable

from precadvisor.backends.sampler import TimedCall, Timing, sample
from precadvisor.core.errors import Error
from precadvisor.core.results import Finding

_SAMPLES = 5

Burst = Callable[[int], float]


class WrongResult(Error):
    pass


def failure(what: str, reason: object) -> Finding:
    message = f"The GPU's {what} could not be measured: {reason}."
    return Finding("probe-kernel-failed", "warning", message)


def sample_bursts(seconds: float, *bursts: Burst) -> list[Timing]:
    return sample([TimedCall(burst, budget_seconds=0, least_samples=_SAMPLES) for burst in bursts], seconds)
