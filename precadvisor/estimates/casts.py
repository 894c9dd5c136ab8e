"""The time that casts, scaling and an FFT's normalisation add to a setting."""

import math
from typing import Any

from precadvisor.core.precisions import PRECISIONS, stored_as
from precadvisor.core.setting import Setting
from precadvisor.estimates.roofline import bandwidth
from precadvisor.runners.operation import OperationRunner

# For each pass over an array, apart from its bytes: a kernel's start on a GPU, a few calls on the host.
_GPU_PASS_SECONDS, _HOST_PASS_SECONDS = 3e-6, 5e-6
_GPU_BANDWIDTH_SHARE = 0.85
# An array library scales in a pass of its own, where our kernels do it while they cast.
_UNFUSED_SCALING = 3


def conversion_seconds(runner: OperationRunner[Any], setting: Setting) -> float:
    """Estimate the seconds spent casting, scaling and normalising an operation's arrays, or 0 if none."""
    work, stored = runner.workload, stored_as(setting.precision)
    arrays, outputs = setting.cast_from or stored, math.prod(work.output_shape)
    if runner.casts_itself(setting, arrays):  # It adds no pass, and only reads and writes wider values.
        wider: int = work.memory(arrays) - work.memory(stored)
        return wider / (_GPU_BANDWIDTH_SHARE * bandwidth(runner.device))
    scaled = runner.needs_scaling(setting, arrays)
    if scaled or arrays != stored:
        sizes = [*map(math.prod, work.operand_shapes), outputs]
    elif work.scale != 1 and not runner.applies_norm(setting):
        sizes = [outputs]
    else:
        return 0
    moved, passes = sum(sizes) * (PRECISIONS[arrays].bytes + PRECISIONS[stored].bytes), len(sizes)
    if scaled:  # Each operand is read once more, for its largest value.
        moved, passes = moved + sum(sizes[:-1]) * PRECISIONS[arrays].bytes, 2 * passes
    if not runner.on_accelerator:
        return moved / bandwidth(runner.device, one_thread=True) + passes * _HOST_PASS_SECONDS
    seconds = moved / (_GPU_BANDWIDTH_SHARE * bandwidth(runner.device)) + passes * _GPU_PASS_SECONDS
    return seconds * _UNFUSED_SCALING if scaled and runner.adapter else seconds
