"""Intel's MKL through mkl_fft, for FFTs on x86 CPUs."""

from functools import partial

from precadvisor.catalog.facts.installing import install_command
from precadvisor.core.setting import Setting
from precadvisor.runners.array_runners import ArrayFft
from precadvisor.runners.base import Library, Quirks
from precadvisor.runners.locate import locate_package
from precadvisor.runners.rule import Verdict, rule, unsupported


@rule("mkl-x86", "fft", source="Intel's system requirements for oneMKL", fix="Use SciPy on this CPU.")
def needs_x86(runner: ArrayFft, setting: Setting) -> Verdict | None:
    """MKL is built only for x86-64 processors, Intel's and AMD's."""
    if getattr(runner.device, "architecture", None) in ("x86_64", None):
        return None
    return unsupported("MKL runs only on x86-64 CPUs.")


class _Fft(ArrayFft):
    """FFTs with mkl_fft."""

    template = "mkl_fft"
    candidate_rules = (needs_x86,)

    @property
    def module(self) -> str:
        """The name of MKL's FFT module."""
        return "mkl_fft"

    def keywords(self, setting: Setting) -> dict[str, object]:
        """Return the keyword arguments for the mkl_fft call."""
        # Without the sizes, mkl_fft 2.3 counts the batch too when it normalises.
        return super().keywords(setting) | ({"s": self.workload.shape} if self.workload.norm_power else {})


LIBRARY = Library(
    name="mkl",
    title="MKL",
    kinds=("cpu",),
    locate=partial(locate_package, "mkl_fft"),
    install_command=partial(install_command, "mkl"),
    runners=(_Fft,),
    quirks=Quirks(promotes_float16=True),
    heavy=True,
)
