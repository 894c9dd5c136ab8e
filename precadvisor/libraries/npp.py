"""NPP's general image filter, called directly.

NPP convolves, and knows no zero border. To match the others, each call reverses the taps, and
copies the image into a frame of zeros. An even kernel gains a row and a column of zeros, so that its
anchor is the centre, from whichever corner NPP counts.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from precadvisor.backends.memory import Memory
from precadvisor.catalog.facts.installing import install_command
from precadvisor.core.devices import Device
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.setting import Setting
from precadvisor.runners.base import Library, TrialInputs
from precadvisor.runners.locate import load_nvidia, locate_nvidia
from precadvisor.runners.nvidia import check, ordinal
from precadvisor.runners.operation import ImageFilterRunner
from precadvisor.runners.routine import Routine, aligned
from precadvisor.runners.templates import Snippet

# The plain FP32 filter ignores the frame at 3×3 and 5×5, so that one is told where the frame ends.
_FUNCTIONS = {
    "fp64": "nppiFilter_64f_C1R_Ctx",
    "fp32": "nppiFilterBorder_32f_C1R_Ctx",
    "fp16": "nppiFilter32f_16f_C1R_Ctx",
}
_REPLICATE = 2
# The driver's attributes, in the order of NppStreamContext: SMs, threads per SM, threads per block,
# shared memory per block, and the compute capability.
_CONTEXT_ATTRIBUTES = (16, 39, 1, 8, 75, 76)


def _read_version(_: object) -> list[int]:
    """Return NPP's version, as [major, minor, build]."""
    import ctypes

    function = load_nvidia("nppc").nppGetLibVersion
    function.restype = ctypes.POINTER(ctypes.c_int * 3)
    return list(function().contents)


def _c_struct(*fields: tuple[Any, int]) -> Any:
    """Build a C struct from (type, value) pairs, to pass by value."""
    import ctypes

    layout = {"_fields_": [(f"field{index}", kind) for index, (kind, _) in enumerate(fields)]}
    return type("Structure", (ctypes.Structure,), layout)(*(value for _, value in fields))


def _stream_context(device: Device) -> Any:
    """Build the NppStreamContext for a GPU, on the default stream."""
    from ctypes import c_int, c_size_t, c_void_p

    from precadvisor.backends.cuda.driver import open_driver

    values = [open_driver().attribute(ordinal(device), attribute) for attribute in _CONTEXT_ATTRIBUTES]
    types = (c_void_p, c_int, c_int, c_int, c_int, c_size_t, c_int, c_int, c_int, c_int)
    return _c_struct(*zip(types, (0, ordinal(device), *values, 0, 0), strict=True))


class FilterRunner(ImageFilterRunner):
    """Image filters with NPP."""

    precisions = ("fp64", "fp32", "fp16")
    template = "npp_filter"
    languages = ("python", "cpp")

    def preload(self, setting: Setting, memory: Memory) -> None:
        """Run a tiny filter, so that NPP loads its kernels before anything is timed."""
        from precadvisor.backends.cuda.driver import open_driver

        small = replace(self.workload, shape=(self.workload.kernel,) * 2, batch=1)
        operands = [memory.zeros(shape, setting.precision) for shape in small.operand_shapes]
        run = FilterRunner(self.library, small, self.device).prepare(setting, TrialInputs(operands, memory))
        run.call()
        open_driver().synchronize()  # The kernel must not outlive its arrays.

    def routine(self, setting: Setting, memory: Any, build: Path) -> Routine:
        """Build a callable that reverses the filter's taps, zero-pads each image and filters it in NPP."""
        from ctypes import c_int, c_uint, c_uint64, c_void_p

        from precadvisor.backends.cuda.memory import type_code
        from precadvisor.backends.cuda.row_copy import RowCopy, Rows

        workload, value_bytes = self.workload, PRECISIONS[setting.precision].bytes_for(1)
        (height, width), border = workload.shape, workload.padding
        side, framed = 2 * border + 1, (width + 2 * border, height + 2 * border)
        numbers = type_code(setting.precision), c_uint(workload.kernel), c_uint(side)
        reverse = memory.launcher("reverse_taps", workload.terms, c_uint64(), c_uint64(), *numbers)

        # The workspace holds the taps, and then the frame.
        taps_bytes, pitch, framed_pitch = aligned(8 * side**2), width * value_bytes, framed[0] * value_bytes
        inside = Rows(taps_bytes + border * (framed_pitch + value_bytes), framed_pitch)
        copy = RowCopy(Rows(0, pitch), inside, pitch, height)
        pairs = ((width, height), (side, side), (border, border), framed)
        size, kernel, anchor, frame_size = (_c_struct((c_int, x), (c_int, y)) for x, y in pairs)
        function = getattr(load_nvidia("nppif"), _FUNCTIONS[setting.precision])
        frame, edge = ((frame_size, anchor), (_REPLICATE,)) if setting.precision == "fp32" else ((), ())
        context = _stream_context(self.device)

        def call(stream: int, workspace: int, output: int, images: int, weights: int) -> None:
            """Filter each image of the batch on a stream, given the arrays' addresses."""
            context.field0 = stream
            source = c_void_p(workspace + inside.address), framed_pitch, *frame
            rest = pitch, size, c_void_p(workspace), kernel, anchor, *edge, context
            reverse(stream, workspace, weights)
            for offset in range(0, workload.batch * height * pitch, height * pitch):
                copy(stream, workspace, images + offset)
                check(function(*source, c_void_p(output + offset), *rest), function.__name__, {})

        return Routine(call, workspace_bytes=taps_bytes + framed[1] * framed_pitch)

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the program for the setting, with NPP's filter function for the precision."""
        snippet, parity = super().snippet(setting, language), "odd" if self.workload.kernel % 2 else "even"
        return snippet.adding("npp", parity, function=_FUNCTIONS[setting.precision])


LIBRARY = Library(
    name="npp",
    title="NPP",
    kinds=("gpu",),
    direct=True,
    locate=partial(locate_nvidia, "nppif", _read_version),
    install_command=partial(install_command, "npp"),
    runners=(FilterRunner,),
)
