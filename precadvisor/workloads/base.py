"""The interface that every workload implements."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, TypeVar

from precadvisor.backends.arrays import Array
from precadvisor.backends.arrays import Shape as Shape
from precadvisor.backends.memory import Memory
from precadvisor.core.precisions import FP16_MAX, PRECISIONS, QUANTISED, unit_roundoff
from precadvisor.core.units import format_shape
from precadvisor.workloads.sample import Sample

W = TypeVar("W", bound="Workload")


def power_of_two_below(value: float) -> float:
    """Round down to a power of two, since scaling by one adds no rounding error."""
    return 2.0 ** math.floor(math.log2(value))


def can_broadcast(first: Shape, second: Shape) -> bool:
    """Return whether two shapes are compatible under NumPy's broadcasting rules."""
    return all(a == b or 1 in (a, b) for a, b in zip(reversed(first), reversed(second), strict=False))


@dataclass(frozen=True)
class Workload(ABC):
    """An operation or a model at a given size.

    Subclasses add their parameters as fields, named as the flags are.
    """

    name: ClassVar[str]
    family: ClassVar[str]  # Workloads of one family share runners, rules and facts.
    default_shape: ClassVar[Shape]
    shape_meaning: ClassVar[str]
    can_be_square: ClassVar[bool] = False  # Whether a lone size stands for all of its sizes.
    scales_fp16: ClassVar[bool] = False  # Whether its FP16 snippets scale their input.
    fp16_range_known: ClassVar[bool] = True  # Whether inputs within `safe_max_abs` rule out overflow.
    # Whether scaling the operands only scales the output, so that any magnitude can be brought into range.
    scale_free: ClassVar[bool] = True
    operands_share_scale: ClassVar[bool] = False  # True for a sum. In a product each has its own scale.
    takes_any_shape: ClassVar[bool] = False  # Whether only the number of values in an operand matters.
    result_shaped_like: ClassVar[int | None] = None  # The operand whose shape the caller's result has.
    error_is_inherent: ClassVar[bool] = False  # Whether the data alone can make FP64 miss a usual tolerance.
    is_model: ClassVar[bool] = False
    free_form_sample: ClassVar[bool] = False  # Whether its sample is the arguments of a call, of any shape.

    shape: Shape
    batch: int = 1

    @classmethod
    def create(cls, given: Mapping[str, Any], sample: Sample) -> "Workload":
        """Build the workload from the given parameters, with the rest from the sample or the defaults."""
        implied: dict[str, Any] = {"shape": cls.default_shape}
        if sample:
            implied |= cls.parameters_of_sample([operand.shape for operand in sample])
            implied["shape"] = tuple(size or implied["shape"][-1] for size in implied["shape"])
        return cls(**{**implied, **given})

    @property
    @abstractmethod
    def operations(self) -> float:
        """The number of arithmetic operations in one call."""

    @property
    @abstractmethod
    def operand_shapes(self) -> tuple[Shape, ...]:
        """The row-major shape of each input. A complex array has an extra last axis of two."""

    @property
    @abstractmethod
    def output_shape(self) -> Shape:
        """The row-major shape of the result, in the same form as `operand_shapes`."""

    @property
    @abstractmethod
    def safe_max_abs(self) -> float:
        """The largest input magnitude with which FP16 cannot overflow, whatever the values."""

    @abstractmethod
    def largest_output(self, max_abs: float) -> float:
        """Return the largest possible output magnitude, for inputs up to `max_abs`."""

    @abstractmethod
    def expected_error(self, precision: str) -> float:
        """Return the relative L2 error to expect in this precision, on standard normal data."""

    @classmethod
    @abstractmethod
    def parameters_of_sample(cls, shapes: Sequence[Shape]) -> dict[str, Any]:
        """Infer the parameters from the shapes of the user's arrays. A size that they leave open is None."""

    @property
    def uses_matrix_units(self) -> bool:
        """Whether tensor cores, or a CPU's matrix units, can do the work."""
        return False

    @property
    def complex_input(self) -> bool:
        """Whether the operands are complex."""
        return False

    @property
    def complex_output(self) -> bool:
        """Whether the result is complex."""
        return False

    @property
    def is_transform(self) -> bool:
        """Whether the result is a spectrum, which has an inverse."""
        return self.zero_frequency_period > 0

    @property
    def zero_frequency_period(self) -> int:
        """The number of output values from one zero-frequency bin to the next, or 0 if there are none."""
        return 0

    @property
    def scale(self) -> float:
        """The factor of an FFT's normalisation."""
        return 1

    @property
    def fp16_shrinkage(self) -> float:
        """How many times smaller a typical output is than an input, which risks underflow in FP16."""
        return 1

    def make_operand(self, memory: Memory, index: int) -> Array:
        """Make one operand's test data on the device: seeded standard normal values, unless overridden."""
        return memory.normal(self.operand_shapes[index], seed=index + 1)

    def read_shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        """Return the shapes of a caller's arrays in this workload's form, adding any omitted axis."""
        return shapes

    def operator_for(self, shapes: Sequence[Shape]) -> Callable[..., Any] | None:
        """Return Python's operator for this work, if it has one that takes arrays of these shapes."""
        return None

    def memory(self, precision: str) -> int:
        """Return the bytes that the operands and the output take in this precision."""
        values = sum(map(math.prod, self.operand_shapes)) + math.prod(self.output_shape)
        return PRECISIONS[precision].bytes_for(values)

    def traffic(self, precision: str) -> float:
        """Return the bytes that a good library reads and writes in one call."""
        return self.memory(precision)

    def part(self: W, fraction: float) -> W:
        """Return a smaller workload with about this fraction of the work, or the smallest possible.

        Its arrays are prefixes of the full workload's.
        """
        return replace(self, batch=max(1, min(self.batch, int(self.batch * fraction))))

    def fp16_scale(self, input_max: float, output_max: float) -> float | None:
        """Return a factor for the first operand that makes the best use of FP16's range.

        Return None if the workload cannot be scaled.
        """
        return power_of_two_below(FP16_MAX / 2 / max(input_max, output_max))

    def operand_scales(self, scale: float) -> tuple[float, ...]:
        """Return a factor for each operand, such that the output is multiplied by `scale`."""
        others = scale if self.operands_share_scale else 1.0
        return (scale, *[others] * (len(self.operand_shapes) - 1))

    def describe(self) -> str:
        """Name the workload and its size for a message, as in "fft2d 1024×1024, batch 4"."""
        return f"{self.name} {format_shape(self.shape)}" + (f", batch {self.batch}" if self.batch > 1 else "")

    def to_dict(self) -> dict[str, Any]:
        """Return the name and parameters, as they appear in JSON."""
        parameters = {f.name: getattr(self, f.name) for f in fields(self)}
        return {"name": self.name, **parameters, "shape": list(self.shape)}


class SumOfProducts(Workload):
    """Work whose every output is a sum of products of two operands, accumulated in FP32 or better."""

    @property
    @abstractmethod
    def terms(self) -> int:
        """The number of products in each sum."""

    @property
    def uses_matrix_units(self) -> bool:
        """True, as sums of products suit tensor cores."""
        return True

    @property
    def operations(self) -> float:
        """One multiplication and one addition for each term of each output."""
        return 2 * self.terms * math.prod(self.output_shape)

    @property
    def safe_max_abs(self) -> float:
        """The largest input magnitude at which a sum of products cannot overflow FP16."""
        return math.sqrt(FP16_MAX / self.terms)

    def largest_output(self, max_abs: float) -> float:
        """Return the sum when every term is the product of two inputs of `max_abs`."""
        return self.terms * max_abs**2

    def expected_error(self, precision: str) -> float:
        """Return the relative error of rounding and accumulating, or a fixed figure if quantised."""
        if precision in QUANTISED:
            # In 8 bits each whole operand has one scale, and in 4 bits each group of weights.
            return {"int8": 0.017, "fp8": 0.038, "int4": 0.1}[precision]
        # Rounding the operands and the output, and then what a long sum adds.
        accumulator = "fp64" if precision == "fp64" else "fp32"
        return math.hypot(
            0.72 * unit_roundoff(precision), 0.3 * math.sqrt(self.terms) * unit_roundoff(accumulator)
        )
