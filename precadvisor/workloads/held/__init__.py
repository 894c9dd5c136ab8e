"""Models as people hold them: a Hub id, a folder, or an object that takes raw inputs.

Each becomes a torch module and its calls on tensors, which are then raced as any other module is.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from precadvisor.workloads.network import Network


class Wanted(NamedTuple):
    """What the question says about how the model is to be used."""

    workload: type[Network] | None  # None if it is to be inferred.
    parameters: Mapping[str, Any]  # The batch, the shape and so on, as the user gave them.
    timeout: float
    download: bool
    with_weights: bool  # Whether there will be trials on this machine, so that the weights matter.
