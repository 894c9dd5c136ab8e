"""Forward, out-of-place Fourier transforms, normalised as in NumPy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import FP16_MAX, unit_roundoff
from precadvisor.workloads.base import Shape, Workload, power_of_two_below

# A transform longer than this no longer fits in on-chip memory, and takes two passes.
_ONE_PASS_POINTS = 16384
# The forward transform divides by the number of points to this power, and the inverse by the rest.
NORMS = {"backward": 0, "ortho": 0.5, "forward": 1}


def is_smooth(size: int, factors: Sequence[int]) -> bool:
    """Return whether `size` is a product of these prime factors only."""
    for factor in factors:
        while size % factor == 0:
            size //= factor
    return size == 1


def next_smooth(size: int, factors: Sequence[int]) -> int:
    """Return the smallest number from `size` up that is a product of these prime factors only."""
    products = [1]
    for factor in factors:
        products = [
            p * factor**n for p in products for n in range(size.bit_length() + 1) if p * factor**n < 2 * size
        ]
    return min(product for product in products if product >= size)


@dataclass(frozen=True)
class Fft(Workload):
    """A complex-to-complex FFT, or a real-to-complex one that gives the half spectrum."""

    family = "fft"
    scales_fp16 = True
    can_be_square = True

    real: bool = False
    norm: str | None = None  # Unless it is named, "backward".

    def __post_init__(self) -> None:
        """Raise `BadInput` if any axis is shorter than 2."""
        if min(self.shape) < 2:
            raise BadInput(f"every size of {self.name} must be at least 2; for a size of 1, use a lower rank")

    @property
    def points(self) -> int:
        """The number of points in one transform."""
        return math.prod(self.shape)

    @property
    def norm_power(self) -> float:
        """The power of the number of points that the forward transform divides by."""
        return NORMS[self.norm or "backward"]

    @property
    def scale(self) -> float:
        """The factor that the norm applies to the forward transform."""
        return float(self.points**-self.norm_power) if self.norm_power else 1

    @property
    def fp16_shrinkage(self) -> float:
        """How many times the normalisation makes a typical output smaller than an input, at least 1."""
        return max(1, 1 / (self.scale * math.sqrt(self.points)))

    @property
    def axes(self) -> tuple[int, ...]:
        """The transformed axes, counted from the end."""
        return tuple(range(-len(self.shape), 0))

    @property
    def spectrum_shape(self) -> Shape:
        """The shape of one transform's result, in complex values."""
        return (*self.shape[:-1], self.shape[-1] // 2 + 1) if self.real else self.shape

    @property
    def power_of_two(self) -> bool:
        """Whether every size is a power of two."""
        return self.points.bit_count() == 1

    @property
    def operations(self) -> float:
        """The conventional count of 5 N log2 N for each transform, or half of that for real input."""
        return (2.5 if self.real else 5) * self.points * math.log2(self.points) * self.batch

    @property
    def operand_shapes(self) -> tuple[Shape, ...]:
        """The shape of the one input, with a last axis of two if it is complex."""
        return ((self.batch, *self.shape) if self.real else (self.batch, *self.shape, 2),)

    @property
    def output_shape(self) -> Shape:
        """The shape of the batch of spectra, with a last axis of two for real and imaginary parts."""
        return (self.batch, *self.spectrum_shape, 2)

    @property
    def complex_input(self) -> bool:
        """Whether the transform is complex-to-complex."""
        return not self.real

    @property
    def complex_output(self) -> bool:
        """True, as a spectrum is always complex."""
        return True

    @property
    def zero_frequency_period(self) -> int:
        """The number of real values in one spectrum, each of which starts with its zero-frequency bin."""
        return 2 * math.prod(self.spectrum_shape)

    @property
    def safe_max_abs(self) -> float:
        """The largest input magnitude at which the normalised sum of all points fits in FP16."""
        return FP16_MAX / (self.points * self.scale)

    def largest_output(self, max_abs: float) -> float:
        """Return the zero-frequency bin of a constant input of `max_abs`, after normalisation."""
        return self.points * self.scale * max_abs

    def traffic(self, precision: str) -> float:
        """Return the bytes moved in one call: a pass over memory for each axis, or two for a long axis."""
        passes = sum(1 if size <= _ONE_PASS_POINTS else 2 for size in self.shape)
        return self.memory(precision) * passes

    def expected_error(self, precision: str) -> float:
        """Return the expected relative error: the unit roundoff times √(the number of rounding steps)."""
        # cuFFT computes BF16 in FP32 and rounds once a pass, but rounds FP16 at every stage.
        roundings = (len(self.shape) + 1) / 6 if precision == "bf16" else math.log2(self.points)
        return unit_roundoff(precision) * math.sqrt(roundings)

    def fp16_scale(self, input_max: float, output_max: float) -> float:
        """Return the power of two that brings the largest input to at most half of FP16's safe range."""
        # Judged by the worst case, as the unnormalised inverse grows every value by the point count.
        return power_of_two_below(self.safe_max_abs / 2 / input_max)

    @classmethod
    def parameters_of_sample(cls, shapes: Sequence[Shape]) -> dict[str, Any]:
        """Take the transform's shape from the sample's last axes, and the batch from the others."""
        rank = len(cls.default_shape)
        if len(shapes[0]) < rank:
            raise BadInput(f"{cls.name} needs a sample with at least {rank} dimensions, not {len(shapes[0])}")
        return {"shape": shapes[0][-rank:], "batch": math.prod(shapes[0][:-rank])}

    def describe(self) -> str:
        """Name the workload and its size, with whether it is real and any normalisation."""
        return (
            ("real " if self.real else "")
            + super().describe()
            + (f", norm {self.norm}" if self.norm_power else "")
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the name and parameters, leaving out the default norm, as records and profiles do."""
        return {name: value for name, value in super().to_dict().items() if name != "norm" or self.norm_power}


class Fft1d(Fft):
    name = "fft1d"
    default_shape = (1048576,)
    shape_meaning = "N"


class Fft2d(Fft):
    name = "fft2d"
    default_shape = (1024, 1024)
    shape_meaning = "H×W"


class Fft3d(Fft):
    name = "fft3d"
    default_shape = (128, 128, 128)
    shape_meaning = "D×H×W"
