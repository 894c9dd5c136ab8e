"""The operands of an operation's trials: the user's values where given, and otherwise the workload's own."""

import math
from collections.abc import Sequence

from precadvisor.backends.arrays import Array
from precadvisor.backends.memory import Memory
from precadvisor.core.precisions import EIGHT_BIT, PRECISIONS
from precadvisor.workloads.base import Shape, Workload
from precadvisor.workloads.sample import Operand, Sample


class TrialOperands:
    """Keeps one exact copy of the data, from which every precision's is rounded."""

    def __init__(self, memory: Memory, sample: Sample) -> None:
        """Prepare to make a trial's input arrays in `memory`, from the user's sample or else test data."""
        self._memory, self._sample = memory, sample
        self._exact: dict[int, Array] = {}

    def exact(self, part: Workload) -> list[Array]:
        """Return the input arrays on the device at full accuracy. A smaller `part` gets a prefix of each."""
        arrays = []
        for index, shape in enumerate(part.operand_shapes):
            if index not in self._exact or self._exact[index].size < math.prod(shape):
                self._exact[index] = (
                    self._from_sample(self._sample[index], shape, part.complex_input)
                    if index < len(self._sample)
                    else part.make_operand(self._memory, index)
                )
            arrays.append(self._exact[index]._replace(shape=shape))
        return arrays

    def rounded(self, part: Workload, precision: str, scales: Sequence[float]) -> list[Array]:
        """Return the operands in a precision, each multiplied by its scale first."""
        pairs = zip(self.exact(part), scales, strict=True)
        return [self._memory.cast(array, precision, scale) for array, scale in pairs]

    def max_abs(self, part: Workload, index: int = 0) -> float:
        """Return the largest magnitude in one operand."""
        if index < len(self._sample):
            return self._sample[index].max_abs
        array = self.exact(part)[index]
        return self._memory.compare(array, array, 1, 0).reference_max_abs

    def usual_scales(self, part: Workload, precision: str) -> Sequence[float]:
        """Return a factor for each input that fits it into the range of FP16 or an 8-bit type, or 1."""
        if precision in EIGHT_BIT:
            indices = range(len(part.operand_shapes))
            return [PRECISIONS[precision].largest / self.max_abs(part, index) for index in indices]
        if precision == "fp16" and part.scales_fp16 and not self._sample:
            largest = self.max_abs(part)
            return part.operand_scales(part.fp16_scale(largest, largest) or 1)
        return part.operand_scales(1)

    def _from_sample(self, operand: Operand, shape: Shape, as_complex: bool) -> Array:
        """Upload the user's values, repeated or cut to fill the shape."""
        import numpy as np

        values = operand.values()
        count = math.prod(shape) // (2 if as_complex else 1)
        exact_type = np.result_type(values.dtype, np.complex64 if as_complex else np.float32)
        if exact_type.itemsize > (16 if as_complex else 8):  # long double
            exact_type = np.dtype(np.complex128 if as_complex else np.float64)
        # A sample with fewer items than the batch is repeated.
        flat = values.reshape(-1)[:count] if values.flags.c_contiguous else values.flat[:count]
        return self._memory.upload(np.resize(flat.astype(exact_type), count))._replace(shape=shape)
