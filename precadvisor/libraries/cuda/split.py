"""An FP32 product from three FP16 ones: the kernels in snippets/split_kernel.cu.tmpl, compiled by NVRTC."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.backends.memory import Memory
from precadvisor.core.devices import has_cuda
from precadvisor.core.precisions import unit_roundoff
from precadvisor.core.setting import Setting
from precadvisor.libraries.cuda.nvrtc import compile_source
from precadvisor.runners.matrix_options import Emulation
from precadvisor.runners.operation import OperationRunner
from precadvisor.runners.routine import Routine, aligned
from precadvisor.runners.templates import Snippet, render, true_tags
from precadvisor.workloads.gemm import Gemm

_TILE, _STEP, _THREADS, _SPLIT_STEPS = 128, 32, 256, 4
_BLOCK_BYTES = 4 * _TILE * _STEP
_LINE_BYTES = 8
_FIRST_CAPABILITY, _WITH_WARPGROUPS = (8, 0), (9, 0)
_MOST_DYNAMIC_SHARED = 8  # A CUfunction_attribute.
# In a shorter sum, FP32 rounds less than the pieces do. A narrower product would be mostly padding.
_SMALLEST_SIZE = 128
_MOST_PLAIN_SHARE = 0.3  # Of the tiles. With more of them redone, cuBLAS is faster.


class _Layout(NamedTuple):
    """The sizes of the kernels' grids, and of their workspace."""

    line_tiles: int
    split_blocks: int
    output_tiles: int
    lines_bytes: int
    pieces_bytes: int

    @classmethod
    def of(cls, gemm: Gemm) -> "_Layout":
        """Compute a product's grid sizes and workspace bytes, with its operands padded to whole tiles."""
        m, n, k = gemm.shape
        down, across, steps = math.ceil(m / _TILE), math.ceil(n / _TILE), math.ceil(k / _STEP)
        line_tiles = gemm.batch * (down + across)
        return cls(
            line_tiles=line_tiles,
            split_blocks=line_tiles * _TILE // (_THREADS // 4) * math.ceil(steps / _SPLIT_STEPS),
            output_tiles=gemm.batch * down * across,
            lines_bytes=aligned(line_tiles * _TILE * _LINE_BYTES),
            pieces_bytes=line_tiles * steps * _BLOCK_BYTES,
        )


class SplitGemm(OperationRunner[Gemm]):
    """FP32 matrix products on FP16 tensor cores, with FP32's accuracy and range."""

    family = "gemm"
    languages = ("python", "cpp")
    template = "cuda_split"

    @classmethod
    def handles(cls, workload: Gemm) -> bool:
        """Return whether the product is real, and M, N and K are all at least 128."""
        return min(workload.shape) >= _SMALLEST_SIZE and not workload.complex_input

    def settings(self) -> Sequence[Setting]:
        """Return the one setting, FP32 from three FP16 products, on compute capability 8.0 and later."""
        device = self.device
        able = has_cuda(device) and device.capability >= _FIRST_CAPABILITY
        return [self.default()] if able else []

    def default(self) -> Setting:
        """Return the only setting: FP32, computed from three FP16 products."""
        return self.setting("fp32", Emulation.SPLIT)

    def is_plain_cast(self, setting: Setting) -> bool:
        """Return False: the setting needs our own kernels, so a user cannot get it by changing a dtype."""
        return False

    def expected_error(self, setting: Setting) -> float:
        """Return the relative error to expect: a few FP32 roundings, growing with the square root of K."""
        # The pieces' own rounding, and one FP32 addition for each step.
        return math.hypot(2, 0.3 * math.sqrt(self.workload.terms / _STEP)) * unit_roundoff("fp32")

    def workspace(self, setting: Setting) -> int:
        """Return the bytes of scratch memory for the FP16 pieces that both operands are split into."""
        return _Layout.of(self.workload).pieces_bytes

    @property
    def _has_warpgroups(self) -> bool:
        """Whether the GPU has Hopper's matrix instructions, without which it stays far below its peak."""
        return self.device.capability == _WITH_WARPGROUPS

    @property
    def _constants(self) -> dict[str, Any]:
        """The tile size, thread count and other numbers that are filled into the kernels' source."""
        stages = 6 if self._has_warpgroups else 3  # Some GPUs have only 99 KB of shared memory for a block.
        sizes = {"tile": _TILE, "step": _STEP, "threads": _THREADS, "split_steps": _SPLIT_STEPS}
        return {**sizes, "stages": stages, "shared_bytes": stages * 2 * _BLOCK_BYTES + 1024}

    @property
    def _source(self) -> str:
        """The kernels' source for this GPU, which serves every shape."""
        return render("split_kernel.cu", when=true_tags(warpgroups=self._has_warpgroups), **self._constants)

    def build_key(self, setting: Setting, data: object) -> object:
        """Return the compiled kernels' cache key: their source and the GPU's compute capability."""
        return self._source, self.device.capability

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Compile the kernels with NVRTC, and save them in `folder`."""
        code = compile_source(self._source, self.device.capability, specific=self._has_warpgroups)
        (folder / "split").write_bytes(code)

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Load the kernels compiled in the folder `build`, and return a callable for the matrix product.

        It scales the FP32 operands, splits each into two FP16 matrices, and multiplies those.
        """
        from ctypes import addressof, c_int, c_uint64

        from precadvisor.backends.cuda.driver import Launch, open_driver

        driver, layout, shared = open_driver(), _Layout.of(self.workload), self._constants["shared_bytes"]
        module = driver.call("cuModuleLoadData", (build / "split").read_bytes())
        driver.call(
            "cuFuncSetAttribute", driver.kernel(module, "multiply_pieces"), _MOST_DYNAMIC_SHARED, shared
        )

        def launcher(name: str, blocks: int, addresses: int, shared_bytes: int = 0) -> Launch:
            """Return a launcher for the named kernel, which takes `addresses` pointers, M, N and K."""
            arguments: list[Any] = [*(c_uint64() for _ in range(addresses)), *map(c_int, self.workload.shape)]
            kernel = driver.kernel(module, name)
            return Launch(driver, kernel, [blocks], [_THREADS], *arguments, shared_bytes=shared_bytes)

        clear = Launch(driver, driver.kernel(module, "clear_lines"), [layout.line_tiles], [_TILE], c_uint64())
        measure = launcher("measure_lines", layout.split_blocks, 3)
        split = launcher("split_lines", layout.split_blocks, 4)
        multiply = launcher("multiply_pieces", layout.output_tiles, 5, shared)
        last_stream = 0

        def call(stream: int, lines: int, c: int, a: int, b: int) -> None:
            """Launch `c = a @ b` on a stream, given the addresses. `lines` is that of the scratch memory."""
            nonlocal last_stream
            last_stream = stream
            pieces = lines + layout.lines_bytes
            clear(stream, lines)
            measure(stream, lines, a, b)
            split(stream, lines, pieces, a, b)
            multiply(stream, lines, pieces, c, a, b)

        def fell_back() -> bool:
            """Wait for the last product, and return whether over 30% of its tiles fell back to FP32."""
            count, counter = c_int(), int(driver.call("cuModuleGetGlobal", module, b"plain_tiles")[0])
            driver.call("cuMemcpyDtoHAsync", addressof(count), counter, 4, last_stream)
            driver.call("cuStreamSynchronize", last_stream)
            return count.value > _MOST_PLAIN_SHARE * layout.output_tiles

        return Routine(call, workspace_bytes=layout.lines_bytes + layout.pieces_bytes, fell_back=fell_back)

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the example program, with M, N, K and the kernels' constants filled in."""
        sizes = dict(zip("mnk", self.workload.shape, strict=True))
        tags = true_tags(warpgroups=self._has_warpgroups)
        return super().snippet(setting, language).adding(*tags, **sizes, **self._constants)
