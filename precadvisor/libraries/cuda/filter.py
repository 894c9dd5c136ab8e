"""Our own image filter: the CUDA kernel in snippets/filter_kernel.cu.tmpl, compiled by NVRTC."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from precadvisor.backends.memory import Memory
from precadvisor.core.setting import Setting
from precadvisor.libraries.cuda.nvrtc import compile_source
from precadvisor.runners.operation import ImageFilterRunner
from precadvisor.runners.routine import Routine
from precadvisor.runners.templates import Snippet, render
from precadvisor.workloads.conv2d import Conv2d

_LARGEST_KERNEL = 15
_BLOCK = (32, 8)
_COLUMNS_PER_THREAD = 4


def _rows_per_thread(precision: str) -> int:
    """Return how many rows of the output each thread computes."""
    return 2 if precision == "fp64" else 4  # A taller FP64 tile would not fit in 48 KB of shared memory.


def _blocks(conv: Conv2d, precision: str) -> int:
    """Return the number of thread blocks that cover all the images."""
    height, width = conv.shape
    across = math.ceil(width / (_BLOCK[0] * _COLUMNS_PER_THREAD))
    return across * math.ceil(height / (_BLOCK[1] * _rows_per_thread(precision))) * conv.batch


def kernel_source(kernel: int, precision: str) -> str:
    """Return the CUDA source for a filter of `kernel` × `kernel` taps."""
    return render("filter_kernel.cu", when=[precision], kernel=kernel, rows=_rows_per_thread(precision))


class FilterRunner(ImageFilterRunner):
    """Image filters of up to 15×15 with our own CUDA kernel."""

    precisions = ("fp64", "fp32", "fp16", "bf16")
    languages = ("python", "cpp")
    template = "cuda_filter"

    @classmethod
    def handles(cls, workload: Conv2d) -> bool:
        """Return whether the workload is a one-channel filter of at most 15×15."""
        return workload.is_image_filter and workload.kernel <= _LARGEST_KERNEL

    def build_key(self, setting: Setting, data: object) -> object:
        """Return what the compiled kernel depends on: its source and the compute capability."""
        return kernel_source(self.workload.kernel, setting.precision), self.device.capability

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Compile the kernel with NVRTC, and save it in `folder`."""
        source = kernel_source(self.workload.kernel, setting.precision)
        (folder / "filter").write_bytes(compile_source(source, self.device.capability))

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Load the kernel compiled in the folder `build`, and return a callable that launches it."""
        from ctypes import c_int, c_uint64

        from precadvisor.backends.cuda.driver import Launch, open_driver

        workload, driver = self.workload, open_driver()
        kernel = driver.kernel(driver.call("cuModuleLoadData", (build / "filter").read_bytes()), "filter")
        arguments: tuple[Any, ...] = (c_uint64(), c_uint64(), c_uint64(), *map(c_int, workload.shape))
        launch = Launch(driver, kernel, [_blocks(workload, setting.precision)], _BLOCK, *arguments)
        return Routine(lambda stream, workspace, *addresses: launch(stream, *addresses))

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the program for the setting, with the number of rows that each thread computes."""
        return super().snippet(setting, language).adding(rows=_rows_per_thread(setting.precision))
