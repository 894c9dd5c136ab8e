"""Two-dimensional cross-correlation with zero "same" padding, on NCHW data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from precadvisor.core.errors import BadInput
from precadvisor.workloads.base import Shape, SumOfProducts


@dataclass(frozen=True)
class Conv2d(SumOfProducts):
    """A 2D convolution: an image filter if it has one channel, and otherwise a network's layer."""

    name = family = "conv2d"
    default_shape = (1024, 1024)
    shape_meaning = "H×W"
    can_be_square = True

    in_channels: int = 1
    out_channels: int = 1
    kernel: int = 3
    stride: int = 1
    groups: int = 1

    def __post_init__(self) -> None:
        """Raise `BadInput` unless `groups` divides both numbers of channels."""
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise BadInput(
                f"groups ({self.groups}) must divide both in-channels ({self.in_channels}) "
                f"and out-channels ({self.out_channels})"
            )

    @property
    def padding(self) -> int:
        """The number of zeros before the first pixel.

        An even kernel is centred if the stride allows it, and otherwise reaches one pixel further back than
        ahead, as in SciPy and OpenCV.
        """
        if self.kernel % 2 == self.stride % 2 == 0 and not any(size % self.stride for size in self.shape):
            return max(self.kernel - self.stride, 0) // 2
        return self.kernel // 2

    @property
    def uncropped_shape(self) -> Shape:
        """The output's shape with symmetric padding, where an even kernel may add a row and a column."""
        sizes = ((size + 2 * self.padding - self.kernel) // self.stride + 1 for size in self.shape)
        return self.batch, self.out_channels, *sizes

    @property
    def needs_cropping(self) -> bool:
        """Whether symmetric padding gives an extra row or column, which must be cut off."""
        return self.uncropped_shape != self.output_shape

    @property
    def is_image_filter(self) -> bool:
        """Whether it has one channel and a stride of one."""
        return (self.in_channels, self.out_channels, self.stride) == (1, 1, 1)

    @property
    def channels_per_group(self) -> int:
        """The number of input channels that each filter reads."""
        return self.in_channels // self.groups

    @property
    def uses_matrix_units(self) -> bool:
        """Whether each filter reads several channels, which a depthwise convolution does not."""
        return self.channels_per_group > 1

    @property
    def terms(self) -> int:
        """The number of products in each output value."""
        return self.channels_per_group * self.kernel**2

    @property
    def operand_shapes(self) -> tuple[Shape, ...]:
        """The shapes of the input, N×C×H×W, and of the weights, O×I×K×K."""
        weights = (self.out_channels, self.channels_per_group, self.kernel, self.kernel)
        return (self.batch, self.in_channels, *self.shape), weights

    @property
    def output_shape(self) -> Shape:
        """N×O×H×W, with the height and width divided by the stride and rounded up."""
        return self.batch, self.out_channels, *(math.ceil(size / self.stride) for size in self.shape)

    @classmethod
    def parameters_of_sample(cls, shapes: Sequence[Shape]) -> dict[str, Any]:
        """Infer the size, batch and channels from the image, and the kernel and groups from any weights."""
        if any(not 2 <= len(shape) <= 4 for shape in shapes):
            raise BadInput("a conv2d sample is H×W, C×H×W or N×C×H×W, and its weights are K×K or O×I×K×K")
        batch, channels, height, width = (1, 1, *shapes[0])[-4:]
        if len(shapes[0]) == 3 and width <= 4 < channels:
            raise BadInput("the sample looks like H×W×C; put the channels first, with x.transpose(2, 0, 1)")
        implied = {"shape": (height, width), "batch": batch, "in_channels": channels}
        if len(shapes) == 1:
            return implied
        outputs, inputs, rows, columns = (1, 1, *shapes[1])[-4:]
        if rows != columns or len(shapes[1]) == 3 or channels % inputs:
            raise BadInput(f"the weights must be K×K or O×I×K×K, with I dividing the {channels} channels")
        return implied | {"out_channels": outputs, "kernel": rows, "groups": channels // inputs}

    def describe(self) -> str:
        """Name the workload and its size, with its kernel, channels, stride and groups."""
        details = [super().describe(), f"kernel {self.kernel}"]
        if not self.is_image_filter:
            details.append(f"{self.in_channels} to {self.out_channels} channels")
        details += [f"{name} {n}" for name, n in (("stride", self.stride), ("groups", self.groups)) if n > 1]
        return ", ".join(details)
