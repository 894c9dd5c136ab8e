"""Our own FFT: the kernels of snippets/fft_kernel.cu.tmpl, as fft_passes.py lays them out."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from precadvisor.backends.memory import Memory
from precadvisor.catalog.facts.architectures import shared_memory_bytes
from precadvisor.core.precisions import FP16_MAX, HALVES, PRECISIONS, unit_roundoff
from precadvisor.core.setting import Setting
from precadvisor.core.units import format_shape
from precadvisor.libraries.cuda.nvrtc import compile_source
from precadvisor.runners.array_runners import FftRunner
from precadvisor.runners.routine import Routine
from precadvisor.runners.rule import OUR_METHOD, Verdict, rule, unsupported
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.fft import Fft, is_smooth, next_smooth

if TYPE_CHECKING:
    from precadvisor.libraries.cuda.fft_passes import Pass

LONGEST_AXIS, FACTORS = 8192, (2, 3, 5)
_SAFE_MAX_ABS = 60000  # Rounding can add a little to a value that would otherwise never grow.
_PADDING_SHARE = 1 / 8  # The fraction of shared memory that is padding, to avoid bank conflicts.
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # A CUfunction_attribute.


@rule("fft-own-sizes", "fft", source=OUR_METHOD, fix="Use cuFFT, which takes any size in fp32.")
def sizes(runner: "OwnFft", setting: Setting) -> Verdict | None:
    """Our own FFT takes axes of up to 8192 points whose only prime factors are 2, 3 and 5. The last axis
    must fit in a block's shared memory, which in FP32 limits it on GPUs before Volta, and on Turing."""
    shape = runner.workload.shape
    if setting not in runner.settings():
        return None
    if max(shape) > LONGEST_AXIS:
        return unsupported(f"Our FFT takes axes of up to {LONGEST_AXIS} points, and this has {max(shape)}.")
    if rough := [size for size in shape if not is_smooth(size, FACTORS)]:
        padded = format_shape(next_smooth(size, FACTORS) for size in shape)
        return unsupported(
            f"Our FFT takes sizes whose only prime factors are 2, 3 and 5, and {rough[0]} has another.",
            f"Use cuFFT. Padding to {padded} would allow ours, but gives other frequency bins.",
        )
    if shape[-1] > runner.largest_tile(setting.precision):
        return unsupported(f"{shape[-1]} points in {setting.precision} do not fit this GPU's shared memory.")
    return None


def _point_bytes(precision: str) -> int:
    """Return the size of one complex value."""
    return PRECISIONS[precision].bytes_for(2)


class OwnFft(FftRunner):
    """Complex FFTs with our own CUDA kernels, which NVRTC compiles for each shape."""

    precisions = ("fp32", *HALVES)
    languages = ("python", "cpp")
    template = "cuda_fft"
    candidate_rules = (sizes,)

    @classmethod
    def handles(cls, workload: Fft) -> bool:
        return not workload.real

    def applies_norm(self, setting: Setting) -> bool:
        return True

    @property
    def safe_max_abs(self) -> float:
        return self.workload.safe_max_abs * _SAFE_MAX_ABS / FP16_MAX

    def expected_error(self, setting: Setting) -> float:
        if setting.precision not in HALVES:
            return super().expected_error(setting)
        # The input is rounded, and so is the result of each stage. One covers 4 or 5 bits of the size.
        roundings = 1 + math.ceil(math.log2(self.workload.points) / 4.5)
        return unit_roundoff(setting.precision) * math.sqrt(roundings / 5.5)

    def largest_tile(self, precision: str) -> int:
        """Return the most points that one block can transform, leaving room for padding."""
        return int(self._shared_memory_points(precision) / (1 + _PADDING_SHARE))

    def _shared_memory_points(self, precision: str) -> int:
        """Return how many complex values fit in a block's shared memory."""
        return shared_memory_bytes(self.device) // _point_bytes(precision)

    def passes(self, precision: str) -> "Sequence[Pass]":
        """Return the plan: one pass over memory for each kernel launch."""
        from precadvisor.libraries.cuda.fft_passes import plan_passes

        return plan_passes(
            self.workload.shape, _point_bytes(precision), self.largest_tile(precision), _PADDING_SHARE
        )

    def source(self, precision: str) -> str:
        """Return the CUDA source of the kernels."""
        return str(self.snippet(self.setting(precision), "cpp")._replace(template="fft_kernel.cu"))

    def build_key(self, setting: Setting, data: object) -> object:
        return self.source(setting.precision), self.device.capability

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Compile the kernels with NVRTC, and save them in `folder`."""
        code = compile_source(self.source(setting.precision), self.device.capability)
        (folder / "fft").write_bytes(code)

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Load the compiled kernels, and return the forward transform with its inverse."""
        from precadvisor.backends.cuda.driver import open_driver

        module = open_driver().call("cuModuleLoadData", (build / "fft").read_bytes())
        direction = partial(self._launch_routine, module, setting.precision)
        return direction(inverse=False)._replace(inverse=partial(direction, inverse=True))

    def _launch_routine(self, module: Any, precision: str, *, inverse: bool) -> Routine:
        """Build the routine that launches the passes of the forward or the inverse transform."""
        from ctypes import c_int, c_uint64

        from precadvisor.backends.cuda.driver import Launch, open_driver

        driver, fft, launches = open_driver(), self.workload, []
        for number, one in enumerate(self.passes(precision), 1):
            kernel = driver.kernel(module, f"pass{number}")
            driver.call("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED_SIZE_BYTES, one.shared_bytes)
            arguments = c_uint64(), c_uint64(), c_uint64(fft.batch), c_int(inverse)
            sizes = [one.blocks(fft.batch)], [one.threads]
            launches.append(Launch(driver, kernel, *sizes, *arguments, shared_bytes=one.shared_bytes))

        def call(stream: int, workspace: int, target: int, source: int) -> None:
            """Launch each pass in turn. The first reads `source`, and the rest work in place on `target`."""
            for launch in launches:
                launch(stream, source, target)
                source = target

        return Routine(call, scale=1 / fft.scale if inverse else fft.scale)

    def snippet(self, setting: Setting, language: str) -> Snippet:
        plan = partial(self.passes, setting.precision)  # Only a snippet that is read pays for it.
        fft, snippet = self.workload, super().snippet(setting, language)
        return snippet.adding(plan=plan, points=fft.points, norm=fft.norm or "backward", power=fft.norm_power)
