"""Which sizes a sweep visits."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, takewhile

from precadvisor.backends import backend_of
from precadvisor.core.devices import Device
from precadvisor.workloads.base import Workload
from precadvisor.workloads.question import LARGEST_MEMORY

RUNGS = 8
_RUNGS_ABOVE = (2, 3)  # On the host, and on an accelerator.
# By family, where not every axis grows: a head keeps its size, and of a model only the batch grows.
_GROWING = {"attention": slice(1), "network": slice(0)}
_SHORTEST_SIDE, _SHORTEST_LONG_SIDE = 2, 8
# In FP32. The rest is for the FP64 reference and the library's workspace.
_MEMORY_SHARE = 1 / 8
_ASSUMED_MEMORY = 8 * 2**30


def growing_axes(workload: Workload) -> list[int]:
    """Return the axes of the shape that a sweep varies, or [] if it varies the batch.

    An axis of size 1 stays fixed, so that a matrix-vector product remains one.
    """
    axes = list(range(len(workload.shape))[_GROWING.get(workload.family, slice(None))])
    return [axis for axis in axes if workload.shape[axis] > 1] or axes


def ladder(given: Workload, device: Device) -> list[Workload]:
    """Return the sizes to sweep: the given workload and its neighbours that fit, smallest first."""
    below = list(islice(_neighbours(given, direction=-1), RUNGS - 1))
    # A model's weights are there at any size, so only the growth counts against the memory.
    room = (device.memory_bytes or _ASSUMED_MEMORY) * _MEMORY_SHARE
    limit = min([given, *below][-1].memory("fp32") + room, LARGEST_MEMORY)
    fitting = takewhile(lambda rung: rung.memory("fp32") <= limit, _neighbours(given, direction=1))
    above = list(islice(fitting, max(_RUNGS_ABOVE[backend_of(device).accelerator], RUNGS - 1 - len(below))))
    return [*reversed(below[: RUNGS - 1 - len(above)]), given, *above]


def _neighbours(given: Workload, direction: int) -> Iterator[Workload]:
    """Yield ever larger (`direction` 1) or smaller (-1) versions of a workload, nearest first."""
    axes = growing_axes(given)
    # Doubling the only axis of an array would cover too little ground.
    step = 4.0 if axes and len(given.shape) == 1 and given.family != "solve" else 2.0
    for distance in range(1, 2 * RUNGS):
        factor = step ** (direction * distance)
        sides = [given.shape[axis] * factor for axis in axes]
        if not axes:
            if given.batch * factor < 1:
                return
            yield replace(given, batch=_scaled(given.batch, factor))
            continue
        if direction < 0 and (min(sides) < _SHORTEST_SIDE or max(sides) < _SHORTEST_LONG_SIDE):
            return
        shape = tuple(_scaled(n, factor) if axis in axes else n for axis, n in enumerate(given.shape))
        yield replace(given, shape=shape)


def _scaled(size: int, factor: float) -> int:
    """Multiply a size by `factor`, rounding a fraction to an odd number.

    Rounding half of 4095 to 2048 would turn a slow size into a fast one.
    """
    exact = size * factor
    return int(exact) if exact.is_integer() else int(exact) | 1
