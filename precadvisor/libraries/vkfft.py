"""VkFFT, through pyvkfft, on CuPy's arrays."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from precadvisor.backends.memory import Memory
from precadvisor.catalog.facts.installing import install_command
from precadvisor.core.precisions import COMPLEX_TYPES, HALVES
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Installation
from precadvisor.libraries import cupy
from precadvisor.runners.array_runners import ArrayFft
from precadvisor.runners.base import Library
from precadvisor.runners.locate import load_nvidia, locate_package
from precadvisor.runners.routine import Routine
from precadvisor.runners.rule import Verdict, rule, unsupported
from precadvisor.workloads.fft import Fft


@rule(
    "vkfft-no-half",
    "fft",
    source="behaviour of pyvkfft 2025.1.1, and make_config in its src/vkfft_cuda.cu",
    fix="Use our own 16-bit FFT: --library cuda.",
)
def no_half(runner: object, setting: Setting) -> Verdict | None:
    """VkFFT has FP16 but no BF16, and pyvkfft cannot reach its FP16. It is built without the path to CUDA's
    header for halves, so their kernels do not compile, and asking for them also switches FP64 on."""
    if setting.precision not in HALVES:
        return None
    return unsupported(
        "pyvkfft cannot reach VkFFT's fp16." if setting.precision == "fp16" else "VkFFT has no bf16."
    )


class _Runner(cupy.OnCupy, ArrayFft):
    """Complex FFTs with VkFFT."""

    template = "vkfft_fft"
    languages = ("python", "cpp")
    takes_real_signal = False
    candidate_rules = (no_half,)

    @classmethod
    def handles(cls, workload: Fft) -> bool:
        """Return whether the FFT's input is complex."""
        return not workload.real

    def applies_norm(self, setting: Setting) -> bool:
        """Return False: the FFT does not apply the `norm` scaling itself, so that takes another kernel."""
        return False

    def references(self) -> Sequence[Setting]:
        """Return no settings to measure errors against: cuFFT serves better, as it needs no compiler."""
        return ()

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Build the forward transform and its inverse, on CuPy arrays."""
        import cupy

        load_nvidia("nvrtc")  # pyvkfft links to it, and the loader does not look in NVIDIA's wheels.
        from pyvkfft.cuda import VkFFTApp

        fft, dtype = self.workload, cupy.dtype(COMPLEX_TYPES[setting.precision])

        @cache
        def plan(stream: int) -> Any:
            """Return the plan for a stream, building it on first use."""
            return VkFFTApp((fft.batch, *fft.shape), dtype, len(fft.shape), inplace=False, stream=stream)

        def call(direction: str, x: Any) -> Any:
            """Run "fft" or "ifft" on `x` in the current stream, into a new array."""
            x = cupy.ascontiguousarray(x)
            return getattr(plan(cupy.cuda.get_current_stream().ptr), direction)(x, cupy.empty_like(x))

        return Routine(partial(call, "fft"), inverse=lambda: Routine(partial(call, "ifft")))

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines of Python that run the transform, under the default norm only."""
        if language == "cpp" or self.workload.norm_power:
            return ()
        rank = len(self.workload.shape)
        return (
            self.cast_line("x", setting),
            f"plan = pyvkfft.cuda.VkFFTApp(x.shape, x.dtype, ndim={rank}, inplace=False)",
            "spectrum = plan.fft(x, cupy.empty_like(x))",
        )


def _locate() -> Installation | None:
    """Find pyvkfft, if it has CUDA support and CuPy is installed. Built without nvcc, it has none."""
    found = locate_package("pyvkfft")
    built = found and found.path and any(Path(found.path).parent.glob("_vkfft_cuda*"))
    return found if built and cupy.LIBRARY.locate() else None


LIBRARY = Library(
    name="vkfft",
    title="VkFFT",
    kinds=("gpu",),
    heavy=True,
    release=cupy.LIBRARY.release,
    locate=_locate,
    install_command=partial(install_command, "vkfft"),
    runners=(_Runner,),
)
