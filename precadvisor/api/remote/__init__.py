"""The client side of the daemon."""

from precadvisor.core.errors import Error
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import Question

LONGEST_TIMEOUT = 600.0  # One question must not hold a shared daemon for longer.


class DaemonUnavailable(Error):
    """The daemon is down or overloaded, refuses the caller, or is not a precadvisor daemon."""


def is_url(text: str) -> bool:
    """Return whether a device argument is a daemon's URL."""
    return text[:8].lower().startswith(("http://", "https://"))


def can_travel(question: Question) -> bool:
    """Return whether the question can be sent to a daemon. A user's data and files are never sent."""
    work = question.workload
    if question.judged_by != question._replace(metric=None).judged_by:  # A daemon takes no metric.
        return False
    if isinstance(work, Network) and work.model.objective:
        return False
    return not question.sample and (not isinstance(work, Network) or work.model.origin in ("name", "typical"))
