"""Wraps a routine in the casts and scaling that arrays of another type need. Trials time these too."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from precadvisor.arrays.adapter import HOST, ArrayAdapter, ArrayType
from precadvisor.backends.arrays import Array, Shape
from precadvisor.backends.memory import SCALING_BYTES, Memory, Scaling
from precadvisor.core.precisions import range_of, widest
from precadvisor.runners.routine import Routine, aligned

# FP32 holds sums of products of values from the inverse of this up to it, so those need no scaling.
_MODERATE = 2.0**32
_FACTOR_BYTES = 8


class Cast(NamedTuple):
    """The conversion of one operand on its way into a routine, or of the output on its way out."""

    shape: Shape  # With a last axis of two for complex values.
    old: ArrayType
    new: ArrayType
    factor: float = 1

    @property
    def changes_values(self) -> bool:
        """Whether the cast changes the precision or scales, and is not just a view of complex as pairs."""
        return self.old.precision != self.new.precision or self.factor != 1


class Conversion(NamedTuple):
    """All the casts and scaling between the caller's arrays and a routine's own."""

    operands: Sequence[Cast]
    output: Cast
    scaling: Scaling | None = None


def casting_arrays(routine: Routine, adapter: ArrayAdapter, conversion: Conversion) -> Routine:
    """Wrap an operation on NumPy, CuPy or torch arrays, so that its inputs and output are cast and scaled."""
    casts, output, scaling = conversion
    if not scaling and all(cast.old == cast.new and cast.factor == 1 for cast in (*casts, output)):
        return routine
    no_scaling, constant = [None] * len(casts), None if output.factor == 1 else output.factor

    def call(*arrays: Any) -> Any:
        factors: Sequence[Any] = no_scaling
        last: Any = constant
        if scaling and (steps := _scale_divisors(adapter, arrays, casts[0], scaling)):
            factors = [1 / step for step in steps]
            last = math.prod(steps[:1] if scaling.shared else steps) * output.factor
        inputs = zip(arrays, casts, factors, strict=True)
        result = routine.call(*(adapter.convert(x, cast.old, cast.new, factor) for x, cast, factor in inputs))
        return adapter.convert(result, output.old, output.new, last)

    return routine._replace(call=call, output_precision=output.new.precision)


def _scale_divisors(adapter: ArrayAdapter, arrays: Sequence[Any], cast: Cast, scaling: Scaling) -> list[Any]:
    """Return what to divide each array by to fit a narrower dtype's range, or [] if no scaling is needed.

    The divisors are scalars on the arrays' device, so that nothing waits for a GPU.
    """
    xp, on_host = adapter.xp, adapter.place(arrays[0]) == HOST
    if (
        on_host
        and scaling.target == 1
        and all(1 / _MODERATE < adapter.largest(x) < _MODERATE for x in arrays)
    ):
        return []
    least, most = range_of(widest(["fp32", cast.old.precision]))
    if scaling.exact:  # An infinity or a NaN must not spoil the other values.
        arrays = [xp.nan_to_num(adapter.real_values(x), nan=0, posinf=0, neginf=0) for x in arrays]
    units = [adapter.widened(adapter.largest(x)).clip(least) for x in arrays]
    if scaling.shared:
        units = [xp.maximum(*units)] * len(units)
    if scaling.exact:
        units = [xp.exp2(xp.floor(xp.log2(unit))) for unit in units]
    # Adding 0 × unit lets an infinity through as NaN, where an 8-bit type would drop it.
    return [(unit / scaling.target).clip(least, most / 4) + 0 * unit for unit in units]


def casting_addresses(routine: Routine, memory: Memory, conversion: Conversion) -> Routine:
    """Wrap an operation that takes raw pointers, so that its inputs and output are cast and scaled.

    The converted copies and the scale factors go in the workspace, which grows to hold them.
    """
    casts, output, scaling = conversion
    if not scaling and not any(cast.changes_values for cast in (*casts, output)):
        return routine
    factors = aligned(routine.workspace_bytes)
    end, steps = factors + aligned(SCALING_BYTES), list[tuple[int, Any] | None]()
    for cast, own in (*((cast, cast.new) for cast in casts), (output, output.old)):
        if scaling or cast.changes_values:
            sides = cast.old.precision, cast.new.precision
            steps.append((end, memory.caster(math.prod(cast.shape), *sides, cast.factor)))
            end += aligned(Array(cast.shape, own.precision, 0, None).nbytes)
        else:
            steps.append(None)
    *before, after = steps
    counts = [math.prod(cast.shape) for cast in casts]
    find_factors = scaling and memory.scaler(counts, casts[0].old.precision, scaling)

    def call(stream: int, workspace: int, target: int, *sources: int) -> None:
        addresses = list(sources)
        if find_factors:
            find_factors(stream, workspace + factors, *sources)
        for index, step in enumerate(before):
            if step:
                addresses[index] = workspace + step[0]
                factor = workspace + factors + _FACTOR_BYTES * (index + 1) if scaling else 0
                step[1](stream, addresses[index], sources[index], factor)
        routine.call(stream, workspace, workspace + after[0] if after else target, *addresses)
        if after:
            after[1](stream, target, workspace + after[0], workspace + factors if scaling else 0)

    return routine._replace(call=call, output_precision=output.new.precision, workspace_bytes=end)
