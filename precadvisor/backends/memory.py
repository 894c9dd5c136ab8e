"""What trials need from a device: room for arrays, test data, casts and comparisons."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from precadvisor.backends.arrays import Array, Shape
from precadvisor.core.devices import Device

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Below this share of the energy, what is left beside the zero-frequency bins is the reference's own rounding.
_NEGLIGIBLE_ENERGY = 1e-24
SCALING_BYTES = 32  # The device memory that `Memory.scaler` needs.


class Scaling(NamedTuple):
    """The rule for scaling operands into a narrow type's range at each call, and the output back."""

    target: float  # What an operand's largest magnitude becomes.
    exact: bool  # By a power of two, which brings the largest finite magnitude to under twice the target.
    shared: bool  # Whether all operands get one factor.


class Differences(NamedTuple):
    """Sums of squares of an output's error and of its reference, with the zero-frequency bins apart."""

    difference: float
    reference: float
    zero_frequency_difference: float
    zero_frequency_reference: float
    reference_max_abs: float

    @property
    def finite(self) -> bool:
        """Whether the sums of squares and the reference's largest magnitude are free of infinity and NaN."""
        return all(map(math.isfinite, self))

    @property
    def error(self) -> float | None:
        """The output's relative L2 error, or None if it is not finite or the reference is all zeros.

        For an FFT, it is the larger of the errors with and without the zero-frequency bins.
        """
        total = self.reference + self.zero_frequency_reference
        if not self.finite or total == 0:
            return None
        whole = (self.difference + self.zero_frequency_difference) / total
        rest = self.difference / self.reference if self.reference > total * _NEGLIGIBLE_ENERGY else 0
        error = math.sqrt(max(whole, rest))
        return error if math.isfinite(error) else None


class Memory(ABC):
    """The operations on arrays that trials need from a device."""

    device: Device

    def attach(self) -> None:  # noqa: B027
        """Make the device current for the calling thread."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all work that has been launched."""

    def used_bytes(self) -> int:
        """Return the memory in use. Only the difference between two readings is meaningful."""
        return -self.free_bytes()

    def copier(self, inputs: Sequence[Array], output: Array) -> Callable[[], None] | None:
        """Return a callable for timing transfers: it copies the inputs to the device and the output back.

        Return None if the device needs no copies. The host memory is not pinned.
        """
        return None

    def write(self, target: Array, host_address: int) -> None:
        """Copy from host memory into an array on the device."""
        raise NotImplementedError

    def read(self, source: Array, host_address: int) -> None:
        """Copy an array to host memory, after the work that has been launched."""
        raise NotImplementedError

    def caster(self, count: int, old: str, new: str, scale: float) -> Callable[..., None]:
        """Return a function that launches a kernel to cast `count` values from `old` to `new`, times `scale`.

        It takes a stream, the target's and the source's addresses, and 0 or the address of a further factor
        from `scaler`.
        """
        raise NotImplementedError

    def scaler(self, counts: Sequence[int], precision: str, scaling: Scaling) -> Callable[..., None]:
        """Return a function that computes on the device the factors that scale arrays into a type's range.

        `counts` and `precision` are the lengths and type of the one or two operands. The function takes a
        stream, the address of a buffer of `SCALING_BYTES` that began as zeros, and the operands' addresses.
        It writes there, in FP64, the factor that scales the output back, and then each operand's factor.
        """
        raise NotImplementedError

    @abstractmethod
    def free_bytes(self) -> int:
        """Return how many bytes a benchmark may allocate on the device."""

    @abstractmethod
    def empty(self, shape: Shape, precision: str) -> Array:
        """Allocate an array on the device whose values are unspecified."""

    @abstractmethod
    def zeros(self, shape: Shape, precision: str) -> Array:
        """Allocate an array on the device that is filled with zeros."""

    @abstractmethod
    def normal(self, shape: Shape, seed: int) -> Array:
        """Return standard normal FP32 values. For one seed, a smaller array is a prefix of a larger one."""

    @abstractmethod
    def upload(self, values: NDArray[Any]) -> Array:
        """Return an array on the device with the values of a NumPy array."""

    @abstractmethod
    def cast(self, source: Array, precision: str, scale: float) -> Array:
        """Return source × scale, rounded to the precision. FP8 and INT8 saturate, and FP16 overflows."""

    @abstractmethod
    def compare(self, output: Array, reference: Array, scale: float, period: int) -> Differences:
        """Return the sums of squares of `output * scale - reference` and of `reference`, to measure error.

        Only as many values as the shorter array has are compared. If `period` is not 0, the first two of
        every `period` values (an FFT's zero-frequency bin) are summed separately.
        """
