"""The settings of matrix products and convolutions, for NVIDIA's libraries and those that wrap them."""

import math
from collections.abc import Sequence

from precadvisor.core.devices import Device, has_cuda
from precadvisor.core.precisions import EIGHT_BIT, loses_accuracy, unit_roundoff
from precadvisor.core.setting import Option, Setting
from precadvisor.runners.operation import OperationRunner
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.conv2d import Conv2d
from precadvisor.workloads.gemm import Gemm

_FLOATS = ("fp64", "fp32", "tf32", "fp16", "bf16")
_TERMS_AT_ONCE = 8  # A tensor core adds up so many products before it rounds.


class Layout(Option):
    """How the operands lie in memory."""

    PADDED = "padded"
    NCHW = "nchw"
    NHWC = "nhwc"


class Sums(Option):
    """The option to accumulate in FP16, and not in FP32."""

    HALF = "half-sums"


class Emulation(Option):
    """The ways to build a wide product from narrow ones, with the wide type's accuracy."""

    SPLIT = "split"  # Ours, from FP16 pieces.
    CUBLAS = "emulated"


def is_channels_last(setting: Setting) -> bool:
    """Return whether the setting uses the NHWC layout."""
    return Layout.NHWC in setting.options


def half_sums_pay(device: Device) -> bool:
    """Return whether the GPU multiplies FP16 matrices faster if the sums are in FP16 too."""
    if not has_cuda(device):
        return False
    if device.capability < (7, 0):
        return bool(device.features.get("fast_fp16"))
    # Tensor cores do twice as much in INT8 as in FP16, unless FP32 sums are held to half rate.
    half, eight_bit = (device.peak(precision, "matrix") for precision in ("fp16", "int8"))
    return bool(half and eight_bit and eight_bit.ops_per_second > 3 * half.ops_per_second)


def half_sums_error(runner: OperationRunner[Gemm], setting: Setting) -> float:
    """Return the relative error that accumulating in FP16 adds to a GEMM, or 0 if the setting does not."""
    if Sums.HALF not in setting.options:
        return 0
    roundings = runner.workload.terms / (_TERMS_AT_ONCE if runner.device.tensor_precisions else 1)
    return 0.3 * math.sqrt(roundings) * unit_roundoff("fp16")


def keeps_accuracy(setting: Setting, arrays: str) -> bool:
    """Return whether a setting loses no digits or range, against computing in the precision `arrays`."""
    return not (loses_accuracy(setting.precision, arrays) or Sums.HALF in setting.options)


def gpu_gemm_settings(runner: OperationRunner[Gemm]) -> list[Setting]:
    """Return a GEMM's settings on a GPU, with padded variants where tensor cores need alignment."""
    gemm, tensor = runner.workload, runner.device.tensor_precisions
    if gemm.complex:  # No library has complex products in 16 bits or fewer.
        return [runner.setting(precision) for precision in ("fp64", "fp32", "tf32")]
    plain = [runner.setting(precision) for precision in (*_FLOATS, *(EIGHT_BIT if gemm.batch == 1 else ()))]
    worth_padding = [p for p in ("tf32", "fp16", "bf16") if p in tensor and not gemm.aligned(p)]
    return plain + [runner.setting(precision, Layout.PADDED) for precision in worth_padding]


class ConvolutionRunner(OperationRunner[Conv2d]):
    """The base class for multi-channel convolutions, in either memory layout."""

    family = "conv2d"

    def settings(self) -> Sequence[Setting]:
        """Return each float precision in NCHW and NHWC. FP64 and one-channel work have only one layout."""
        one_channel = self.workload.in_channels == self.workload.out_channels == 1
        layouts: list[Layout | None] = [None] if one_channel else [Layout.NCHW, Layout.NHWC]
        precisions = [p for p in _FLOATS if p != "tf32" or self.on_accelerator]
        # FP64 is there for reference, and one layout is enough for that.
        return [self.setting(p, layout) for p in precisions for layout in layouts[: 1 if p == "fp64" else 2]]

    def default(self) -> Setting:
        """Return TF32 where the GPU has it, as cuDNN uses that by default, and otherwise FP32."""
        precision = "tf32" if "tf32" in self.device.tensor_precisions else "fp32"
        return next(setting for setting in self.settings() if setting.precision == precision)

    @property
    def crop(self) -> str:
        """The code of the slice that drops the extra row and column of an even kernel."""
        *_, rows, columns = self.workload.output_shape
        return f"[..., :{rows}, :{columns}]" if self.workload.needs_cropping else ""

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the program for the setting, with the padding and cropping filled in."""
        return super().snippet(setting, language).adding(padding=self.workload.padding, crop=self.crop)
