"""The measure of error that the user judges a model by."""

from typing import NamedTuple

from precadvisor.core.errors import BadInput
from precadvisor.core.units import describe_exception, printable, quote

NAMES = ("l2", "relative", "max-abs", "cosine", "top1", "kl")


class Metric(NamedTuple):
    """A built-in measure of error by its name, or the user's own function."""

    name: str = "l2"
    pickled: bytes = b""  # The user's own function, on its way to a worker.

    @property
    def pools_rows(self) -> bool:
        """Whether it is a mean over the rows of all the samples. The others take the worst sample."""
        return self.name in ("top1", "kl") and not self.pickled


TEXT_METRICS = (Metric("kl"), Metric("top1"))  # A language model's, of which the first is the default.
GRADIENTS = Metric("gradients")  # A training step's: the worst one's error, as a share of its noise.


def parse_metric(value: object) -> Metric:
    """Return the metric for a name, or for a function of the reference and the output."""
    if callable(value):
        from precadvisor.workloads.pickling import pickled

        try:
            name = printable(str(getattr(value, "__name__", "your function")))[:60]
            return Metric(name, pickled(value, [getattr(value, "__module__", "")]))
        except Exception as error:  # A function can hold anything, from a lock to an open file.
            raise BadInput(f"the metric cannot be copied to a worker: {describe_exception(error)}") from None
    spellings = {name.replace("-", ""): name for name in NAMES}
    if (typed := str(value).strip().lower().replace("-", "").replace("_", "")) not in spellings:
        raise BadInput(f"unknown metric {quote(value)}; choose from {', '.join(NAMES)}")
    return Metric(spellings[typed])
