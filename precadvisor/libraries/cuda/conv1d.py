"""Our own conv1d: overlap-save in the kernel of snippets/fft_filter.cu.tmpl, or a direct kernel."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from precadvisor.backends.memory import Memory
from precadvisor.catalog.facts.architectures import shared_memory_bytes
from precadvisor.core.precisions import HALVES, PRECISIONS, WIDE
from precadvisor.core.setting import Setting
from precadvisor.libraries.cuda.nvrtc import compile_source
from precadvisor.runners.filtering import Conv1dRunner
from precadvisor.runners.routine import Routine
from precadvisor.runners.rule import OUR_METHOD, Verdict, rule, unsupported
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.conv1d import Method

if TYPE_CHECKING:
    from precadvisor.libraries.cuda.fft_kernels import Kernels

# By the points in a block, the relative time for each point. It follows the count of instructions.
_BLOCK_COSTS = {512: 1.1, 1024: 1.0, 2048: 1.05, 4096: 1.05, 8192: 1.2, 16384: 1.5}
_POINT_BYTES = 9  # A complex FP32 value in shared memory, with its share of the padding.
_ALIGNED_SAMPLES = 32  # Blocks start at multiples of this, so that they write whole cache lines.
_LONGEST_SIGNAL = 2**31
_DIRECT_THREADS, _DIRECT_OUTPUTS = 256, 9  # In a block, and for each thread.


@rule("conv1d-own-sizes", "conv1d", source=OUR_METHOD, fix="Use the FFT methods of torch or CuPy.")
def sizes(runner: "OwnConv1d", setting: Setting) -> Verdict | None:
    """Our own overlap-save keeps a block in shared memory, so the taps must be fewer than its points: up to
    16384 on an A100 or H100, and 4096 on older GPUs. It takes signals of up to 2^31 samples."""
    if Method.OVERLAP not in setting.options or setting not in runner.settings():
        return None
    if runner.block is None:
        return unsupported(f"{runner.workload.kernel} taps do not fit in a block on this GPU.")
    if runner.workload.shape[0] > _LONGEST_SIGNAL:
        return unsupported(f"Our overlap-save takes signals of up to {_LONGEST_SIGNAL} samples.")
    return None


class OwnConv1d(Conv1dRunner):
    """Filters signals with our own CUDA kernels."""

    precisions = (*WIDE, *HALVES)
    template = "cuda_conv1d"
    candidate_rules = (sizes,)

    def settings(self) -> Sequence[Setting]:
        """Return the direct method in FP64 and FP32, and overlap-save in FP32, FP16 and BF16."""
        direct = [self.setting(precision, Method.DIRECT) for precision in WIDE]
        return direct + [self.setting(precision, Method.OVERLAP) for precision in ("fp32", *HALVES)]

    def step(self, block: int) -> int:
        """Return how many output samples an overlap-save block of `block` points gives."""
        return (block - self.workload.kernel + 1) // _ALIGNED_SAMPLES * _ALIGNED_SAMPLES

    def pairs(self, block: int) -> int:
        """Return how many pairs of overlap-save blocks cover the batch. A thread block filters one pair."""
        return self.workload.batch * math.ceil(self.workload.shape[0] / (2 * self.step(block)))

    @cached_property
    def block(self) -> int | None:
        """The FFT size for overlap-save with the least estimated time, or None if the taps fit in none."""
        room = shared_memory_bytes(self.device)
        usable = [size for size in _BLOCK_COSTS if size * _POINT_BYTES <= room and self.step(size) > 0]
        return min(usable, key=lambda size: _BLOCK_COSTS[size] * size * self.pairs(size), default=None)

    def kernels(self, precision: str) -> "Kernels":
        """Plan the overlap-save CUDA kernel for signals of this precision, at the best FFT size."""
        from precadvisor.libraries.cuda.fft_kernels import plan_filter

        assert self.block is not None
        return plan_filter(self.block, precision)

    def source(self, setting: Setting) -> str:
        """Return the CUDA source of the setting's kernel."""
        snippet = self.snippet(setting, "python")
        return str(snippet._replace(template=str(snippet.values["kernel_template"])))

    def build_key(self, setting: Setting, data: object) -> object:
        """Return the compiled kernel's cache key: its source and the GPU's compute capability."""
        return self.source(setting), self.device.capability

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Compile the kernel with NVRTC, and save it in `folder`."""
        (folder / "filter").write_bytes(compile_source(self.source(setting), self.device.capability))

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Load the kernel compiled in the folder `build`, and return a callable that launches it."""
        from precadvisor.backends.cuda.driver import open_driver

        module = open_driver().call("cuModuleLoadData", (build / "filter").read_bytes())
        if Method.DIRECT in setting.options:
            return self._direct(module)
        return self._overlap_save(module, self.kernels(setting.precision))

    def _direct(self, module: Any) -> Routine:
        """Build a callable that launches the CUDA module's time-domain filter kernel, which uses no FFT."""
        from ctypes import c_uint64

        from precadvisor.backends.cuda.driver import Launch, open_driver

        driver, (batch, length) = open_driver(), self.workload.output_shape
        sizes = [batch * math.ceil(length / (_DIRECT_THREADS * _DIRECT_OUTPUTS))], [_DIRECT_THREADS]
        launch = Launch(driver, driver.kernel(module, "filter1"), *sizes, *map(c_uint64, (0, 0, 0, length)))
        return Routine(lambda stream, workspace, target, source, taps: launch(stream, source, target, taps))

    def _overlap_save(self, module: Any, kernels: "Kernels") -> Routine:
        """Build a callable that takes the FFT of the filter's taps, and then filters by overlap-save."""
        from ctypes import c_uint, c_uint64

        conv, block = self.workload, kernels.stored_points

        def prepare(blocks: int, *sizes: int) -> Any:
            return kernels.launch(module, 0, blocks, c_uint64(), c_uint64(), c_uint64(), *map(c_uint, sizes))

        transform_taps = prepare(1, conv.kernel, block, 0)
        filter_blocks = prepare(self.pairs(block), conv.shape[0], self.step(block), conv.padding)

        def call(stream: int, workspace: int, target: int, source: int, taps: int) -> None:
            transform_taps(stream, taps, 0, workspace)
            filter_blocks(stream, source, target, workspace)

        return Routine(call, workspace_bytes=PRECISIONS["fp32"].bytes_for(2 * block))

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the example program, which holds the direct or the overlap-save kernel."""
        snippet = super().snippet(setting, language)
        if Method.DIRECT in setting.options:
            return snippet.adding(
                kernel_template="conv1d_kernel.cu", threads=_DIRECT_THREADS, each=_DIRECT_OUTPUTS
            )
        assert self.block is not None
        plan = partial(self.kernels, setting.precision)
        return snippet.adding(kernel_template="fft_filter.cu", plan=plan, step=self.step(self.block))
