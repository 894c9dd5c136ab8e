"""Our own FFT: the kernels of snippets/fft_kernel.cu.tmpl, as fft_passes.py lays them out."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from precadvisor.backends.memory import Memory
from precadvisor.core.precisions import FP16_MAX, HALVES, unit_roundoff
from precadvisor.core.setting import Setting
from precadvisor.core.units import format_shape, join_words
from precadvisor.libraries.cuda.nvrtc import compile_source
from precadvisor.runners.array_runners import FftRunner
from precadvisor.runners.routine import Routine
from precadvisor.runners.rule import OUR_METHOD, Verdict, rule, unsupported
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.fft import is_smooth, next_smooth

if TYPE_CHECKING:
    from precadvisor.libraries.cuda.fft_kernels import Kernels

LONGEST_AXIS, FACTORS = 2**27, (2, 3, 5, 7, 11, 13)
_SAFE_MAX_ABS = 60000  # Rounding can add a little to a value that would otherwise never grow.
_compile = lru_cache(maxsize=16)(compile_source)  # Each batch has its own routine, but the same source.


@rule("fft-own-sizes", "fft", source=OUR_METHOD, fix="Use cuFFT, which takes any size in fp32.")
def sizes(runner: "OwnFft", setting: Setting) -> Verdict | None:
    """Our own FFT takes axes of up to 2^27 points that have no prime factor above 13."""
    shape = runner.workload.shape
    if setting not in runner.settings():
        return None
    if max(shape) > LONGEST_AXIS:
        return unsupported(f"Our FFT takes axes of up to {LONGEST_AXIS} points, and this has {max(shape)}.")
    if rough := [size for size in shape if not is_smooth(size, FACTORS)]:
        padded, factors = format_shape(next_smooth(size, FACTORS) for size in shape), map(str, FACTORS)
        return unsupported(
            f"Our FFT takes sizes whose only prime factors are {join_words(factors)}, "
            f"and {rough[0]} has another.",
            f"Use cuFFT. Padding to {padded} would allow ours, but gives other frequency bins.",
        )
    return None


class OwnFft(FftRunner):
    """Complex and real FFTs with our own CUDA kernels, which NVRTC compiles for each shape."""

    precisions = ("fp32", *HALVES)
    languages = ("python", "cpp")
    template = "cuda_fft"
    candidate_rules = (sizes,)
    takes_real_signal = True

    def applies_norm(self, setting: Setting) -> bool:
        """Return True, as the kernels normalise the result themselves."""
        return True

    def casts_itself(self, setting: Setting, arrays: str) -> bool:
        """Return whether the kernels read and write arrays of the precision `arrays` with no separate cast.

        That is so for FP32 arrays in an FP16 or BF16 setting.
        """
        return arrays == "fp32" and setting.precision in HALVES

    @property
    def safe_max_abs(self) -> float:
        """The largest input magnitude that is safe in FP16, with a margin for rounding."""
        return self.workload.safe_max_abs * _SAFE_MAX_ABS / FP16_MAX

    def expected_error(self, setting: Setting) -> float:
        """Return the relative error to expect. In 16 bits it grows with the number of roundings."""
        if setting.precision not in HALVES:
            return super().expected_error(setting)
        # The input is rounded, and so is the result of each stage. One covers 4 or 5 bits of the size.
        roundings = 1 + math.ceil(math.log2(self.workload.points) / 4.5)
        return unit_roundoff(setting.precision) * math.sqrt(roundings / 5.5)

    def kernels(self, setting: Setting, *, inverse: bool = False) -> "Kernels":
        """Plan the CUDA kernels of the forward or inverse FFT. For a complex FFT they are the same."""
        from precadvisor.libraries.cuda.fft_kernels import plan_transform

        return plan_transform(self.workload, setting, self.device, inverse=inverse)

    def source(self, kernels: "Kernels") -> str:
        """Return the CUDA source of the kernels."""
        snippet = self.snippet(self.default(), "cpp").adding(plan=lambda: [kernels])
        return str(snippet._replace(template="fft_kernel.cu"))

    def build_key(self, setting: Setting, data: object) -> object:
        """Return the compiled kernels' cache key: their source and the GPU's compute capability."""
        return self.source(self.kernels(setting)), self.device.capability

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Compile the kernels with NVRTC, and save them in `folder`."""
        (folder / "fft").write_bytes(self._compiled(self.kernels(setting)))

    def _compiled(self, kernels: "Kernels") -> bytes:
        """Compile the kernels for this GPU with NVRTC, and return the code. Recent results are cached."""
        return _compile(self.source(kernels), self.device.capability)

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Load the kernels compiled in the folder `build`, and return a callable for the forward FFT.

        It also offers the inverse, and versions for other input types, each compiled on first use.
        """
        from precadvisor.backends.cuda.driver import open_driver

        load, forward = partial(open_driver().call, "cuModuleLoadData"), self.kernels(setting)
        module = load((build / "fft").read_bytes())

        @cache
        def inverse() -> Routine:
            """Return the inverse transform."""
            kernels = self.kernels(setting, inverse=True)
            own = load(self._compiled(kernels)) if self.workload.real else module
            return self._launch_routine(own, kernels, inverse=True)

        @cache
        def reading(values: str, real_signal: bool) -> Routine:
            """Return the forward FFT for an input of the dtype `values`, which is real if `real_signal`."""
            kernels = forward.reading(values, real_signal=real_signal)
            return self._launch_routine(load(self._compiled(kernels)), kernels, inverse=False)

        return self._launch_routine(module, forward, inverse=False)._replace(inverse=inverse, reading=reading)

    def _launch_routine(self, module: Any, kernels: "Kernels", *, inverse: bool) -> Routine:
        """Build the routine that launches the FFT's kernels in turn, from the loaded CUDA `module`."""
        from ctypes import c_int, c_uint64

        fft, workspace_bytes = self.workload, kernels.workspace_bytes(self.workload.batch)

        def prepare(index: int) -> Any:
            arguments = c_uint64(), c_uint64(), c_uint64(fft.batch), c_int(inverse)
            return kernels.launch(module, index, kernels.passes[index].blocks(fft.batch), *arguments)

        *earlier, last = map(prepare, range(len(kernels.passes)))

        def call(stream: int, workspace: int, target: int, source: int) -> None:
            """Launch the FFT's kernels in turn on a stream, from the address `source` to `target`."""
            between = workspace if workspace_bytes else target
            for launch in earlier:
                launch(stream, source, between)
                source = between
            last(stream, source, target)

        return Routine(call, 1 / fft.scale if inverse else fft.scale, workspace_bytes=workspace_bytes)

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the example program with the FFT kernels' source, which is generated only when needed."""
        fft = self.workload

        def plan() -> "list[Kernels]":
            """Return the kernel plans of the forward FFT and, for a real signal, of the inverse too."""
            return [self.kernels(setting, inverse=each) for each in ((False, True) if fft.real else (False,))]

        snippet = super().snippet(self.setting(setting.cast_from or setting.precision), language)
        return snippet.adding(plan=plan, points=fft.points, norm=fft.norm or "backward", power=fft.norm_power)
