"""cuDNN 8 and later, called directly."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from precadvisor.backends.arrays import Array
from precadvisor.backends.memory import Memory
from precadvisor.catalog.facts.architectures import first_capability
from precadvisor.catalog.facts.installing import install_command
from precadvisor.core.devices import lacks
from precadvisor.core.setting import Setting
from precadvisor.runners.base import Library, Run, Runner, TrialInputs
from precadvisor.runners.locate import locate_nvidia, version_properties
from precadvisor.runners.matrix_options import ConvolutionRunner, Layout
from precadvisor.runners.nvidia import ordinal
from precadvisor.runners.routine import Routine
from precadvisor.runners.rule import Verdict, rule, unsupported
from precadvisor.runners.search import MOST_KERNELS, fastest, search_key
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.conv2d import Conv2d

if TYPE_CHECKING:
    from precadvisor.libraries.cudnn.graph import Kernels

_DATA_TYPES = {
    "fp64": ("CUDNN_DATA_DOUBLE", 1),
    "fp32": ("CUDNN_DATA_FLOAT", 0),
    "tf32": ("CUDNN_DATA_FLOAT", 0),
    "fp16": ("CUDNN_DATA_HALF", 2),
    "bf16": ("CUDNN_DATA_BFLOAT16", 9),
}
_NCHW, _NHWC = 0, 1


def _accumulator(precision: str) -> tuple[str, int]:
    """Return the name and code of the cuDNN type that sums are accumulated in."""
    return _DATA_TYPES["fp64" if precision == "fp64" else "fp32"]


@cache
def _kernels(conv: Conv2d, setting: Setting, ordinal: int) -> "Kernels":
    """Return cuDNN's ranked kernels for a convolution in this setting."""
    from precadvisor.libraries.cudnn.graph import Kernels

    precision, channels_last = setting.precision, Layout.NHWC in setting.options
    types = _DATA_TYPES[precision][1], _accumulator(precision)[1]
    return Kernels(conv, *types, ordinal, channels_last=channels_last, tensor_cores=precision != "fp32")


@cache
def _top_routines(conv: Conv2d, setting: Setting, ordinal: int) -> dict[int, Routine]:
    """Return a callable for each of cuDNN's best-ranked convolution kernels that work, keyed by rank."""
    return _kernels(conv, setting, ordinal).first(MOST_KERNELS)


def _change_layout(array: Array, old: int, new: int, memory: Memory) -> Array:
    """Return an array converted from one cuDNN layout to another, such as NCHW to NHWC."""
    from ctypes import byref, c_double, c_float, c_void_p

    from precadvisor.libraries.cudnn.graph import call, create, handle

    def described(array: Array, layout: int) -> tuple[c_void_p, c_void_p]:
        """Return cuDNN's descriptor of an array in this layout, and the array's pointer."""
        descriptor = create("cudnnCreateTensorDescriptor")
        call("cudnnSetTensor4dDescriptor", descriptor, layout, _DATA_TYPES[array.precision][1], *array.shape)
        return descriptor, c_void_p(array.address)

    if old == new:
        return array
    target, scalar = (
        memory.empty(array.shape, array.precision),
        c_double if array.precision == "fp64" else c_float,
    )
    source, into = (byref(scalar(1)), *described(array, old)), (byref(scalar(0)), *described(target, new))
    call("cudnnTransformTensor", handle(ordinal(memory.device)), *source, *into)
    return target


def _cropped(array: Array, conv: Conv2d, memory: Memory) -> Array:
    """Cut off the extra row and column that symmetric padding can give an even kernel's output."""
    from precadvisor.backends.cuda.row_copy import RowCopy, Rows

    if not conv.needs_cropping:
        return array
    target, value_bytes = memory.empty(conv.output_shape, array.precision), array.nbytes // array.size
    planes, (rows, columns) = conv.batch * conv.out_channels, target.shape[2:]
    for plane in range(planes):
        source, into = (
            Rows(side.address + plane * side.nbytes // planes, side.shape[3] * value_bytes)
            for side in (array, target)
        )
        RowCopy(source, into, columns * value_bytes, rows)()
    return target


@rule("conv-bf16", "conv2d", source="cuDNN's support matrix", fix="Use fp16 or fp32 on this GPU.")
def needs_bf16(runner: Runner[Conv2d], setting: Setting) -> Verdict | None:
    """cuDNN has BF16 convolutions from compute capability 8.0."""
    if setting.precision == "bf16" and lacks(runner.device, "bf16"):
        return unsupported(f"cuDNN's bf16 needs compute capability {first_capability('bf16')}.")
    return None


class ConvRunner(ConvolutionRunner):
    """Convolutions with cuDNN, using the fastest of its best-ranked kernels."""

    template = "cudnn_conv"
    languages = ("python", "cpp")
    candidate_rules = (needs_bf16,)

    def searches(self, setting: Setting) -> bool:
        """Return True, since every setting times several of cuDNN's kernels."""
        return True

    def preload(self, setting: Setting, memory: Memory) -> None:
        """Plan the best-ranked kernels, so that they are loaded before anything is timed."""
        _top_routines(self.workload, setting, ordinal(self.device))

    def build_key(self, setting: Setting, data: object) -> object:
        """Return the cache key of the kernel search: the workload and the GPU model."""
        return search_key(self)

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Time the best-ranked kernels, and save the rank of the fastest."""
        rank = fastest(self, setting, _top_routines(self.workload, setting, ordinal(self.device)))
        (folder / "rank").write_text(str(rank), encoding="utf-8")

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return a callable that launches the cuDNN kernel whose rank was saved in the folder `build`."""
        rank = int((build / "rank").read_text(encoding="utf-8"))
        return _kernels(self.workload, setting, ordinal(self.device)).routine(rank)

    def prepare(self, setting: Setting, given: TrialInputs) -> Run:
        """Prepare a trial, converting its NCHW arrays to the setting's layout outside the timed call."""
        memory, layout = given.memory, _NHWC if Layout.NHWC in setting.options else _NCHW
        operands = [_change_layout(operand, _NCHW, layout, memory) for operand in given.operands]
        run = super().prepare(setting, given._replace(operands=operands))

        def output(result: object) -> Array:
            """Return the trial's result in NCHW layout, cropped to the workload's shape."""
            return _cropped(_change_layout(run.output(result), layout, _NCHW, memory), self.workload, memory)

        return run._replace(output=output)

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the program for the setting, with the image size and cuDNN's data types filled in."""
        names = ("height", "width", "data_name", "data_code", "accumulator_name", "accumulator_code")
        values = (*self.workload.shape, *_DATA_TYPES[setting.precision], *_accumulator(setting.precision))
        return (
            super()
            .snippet(setting, language)
            .adding(most_kernels=MOST_KERNELS, **dict(zip(names, values, strict=True)))
        )


LIBRARY = Library(
    name="cudnn",
    title="cuDNN",
    kinds=("gpu",),
    direct=True,
    locate=partial(locate_nvidia, "cudnn", partial(version_properties, "cudnnGetProperty")),
    install_command=partial(install_command, "cudnn"),
    runners=(ConvRunner,),
)
