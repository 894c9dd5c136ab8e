"""Finds the fastest of a library's kernels, as a build step."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from precadvisor.backends import backend_of
from precadvisor.core.precisions import stored_as
from precadvisor.core.setting import Setting
from precadvisor.runners.nvidia import LibraryError
from precadvisor.runners.operation import OperationRunner
from precadvisor.runners.routine import Routine

_K = TypeVar("_K")

MOST_KERNELS = 10  # The best in the library's own ranking. torch's cudnn.benchmark tries as many.
# After one call, a kernel this far behind the fastest gets no more. The seconds allow for that call's noise.
_HOPELESS_RATIO, _NOISE_SECONDS = 1.3, 2e-5
_BURST_SECONDS = 4e-4


def search_key(runner: OperationRunner[Any]) -> object:
    """Return what the result of a kernel search depends on: the workload and the GPU model."""
    device = runner.device
    return runner.workload.to_dict(), device.name, device.sm_count


def fastest(runner: OperationRunner[Any], setting: Setting, routines: Mapping[_K, Routine]) -> _K:
    """Time alternative kernels for one operation on random data, and return the key of the fastest.

    Each of `routines` must take raw pointers, with the same operands. The device must be otherwise idle.
    """
    from precadvisor.backends.sampler import TimedCall, sample, wall_clock_burst

    if len(routines) == 1:
        return next(iter(routines))
    work, stored = runner.workload, stored_as(setting.precision)
    memory = backend_of(runner.device).open_memory(runner.device)
    operands = [memory.cast(memory.normal(shape, 1), stored, 1) for shape in work.operand_shapes]
    first = next(iter(routines.values()))
    output = memory.empty(first.output_shape or work.output_shape, first.output_precision or stored)
    room = max(memory.free_bytes() // 4, min(routine.workspace_bytes for routine in routines.values()))
    fitting = {key: routine for key, routine in routines.items() if routine.workspace_bytes <= room}
    workspace = memory.zeros((max(routine.workspace_bytes for routine in fitting.values()),), "int8")
    addresses = [array.address for array in (workspace, output, *operands)]

    bursts, seconds = {}, {}
    for key, routine in fitting.items():
        bursts[key] = wall_clock_burst(partial(routine.call, 0, *addresses), memory.synchronize)
        with suppress(LibraryError):  # A kernel that is refused only loses.
            bursts[key](1)  # The first call loads the kernel.
            seconds[key] = bursts[key](1)
    if not seconds:
        return next(iter(routines))  # Its trial reports the refusal.
    limit = _HOPELESS_RATIO * min(seconds.values()) + _NOISE_SECONDS
    if len(close := [key for key in seconds if seconds[key] <= limit]) == 1:
        return close[0]
    timings = sample([TimedCall(bursts[key], 0, 3) for key in close], _BURST_SECONDS)
    return min(zip(close, timings, strict=True), key=lambda pair: pair[1].seconds)[0]
