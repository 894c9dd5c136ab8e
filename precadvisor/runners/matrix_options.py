"""The settings of matrix products and convolutions, for NVIDIA's libraries and those that wrap them."""

from collections.abc import Sequence

from precadvisor.core.precisions import EIGHT_BIT
from precadvisor.core.setting import Option, Setting
from precadvisor.runners.operation import OperationRunner
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.conv2d import Conv2d
from precadvisor.workloads.gemm import Gemm

_FLOATS = ("fp64", "fp32", "tf32", "fp16", "bf16")


class Layout(Option):
    """How the operands lie in memory."""

    PADDED = "padded"
    NCHW = "nchw"
    NHWC = "nhwc"


def is_channels_last(setting: Setting) -> bool:
    return Layout.NHWC in setting.options


def gpu_gemm_settings(runner: OperationRunner[Gemm]) -> list[Setting]:
    """Return a product's settings on a GPU, with padded variants where tensor cores need alignment."""
    gemm, tensor = runner.workload, runner.device.tensor_precisions
    plain = [runner.setting(precision) for precision in (*_FLOATS, *(EIGHT_BIT if gemm.batch == 1 else ()))]
    worth_padding = [p for p in ("tf32", "fp16", "bf16") if p in tensor and not gemm.aligned(p)]
    return plain + [runner.setting(precision, Layout.PADDED) for precision in worth_padding]


class ConvolutionRunner(OperationRunner[Conv2d]):
    """The base class for multi-channel convolutions, in either memory layout."""

    family = "conv2d"

    def settings(self) -> Sequence[Setting]:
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
        return super().snippet(setting, language).adding(padding=self.workload.padding, crop=self.crop)
