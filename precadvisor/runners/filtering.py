"""The runners that filter by one of several methods: directly, by one FFT, or by FFTs of blocks."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import ClassVar

from precadvisor.backends.memory import Memory
from precadvisor.core.setting import Setting
from precadvisor.runners.array_runners import ArrayFilter, ArrayRunner
from precadvisor.runners.operation import OperationRunner
from precadvisor.runners.routine import Routine
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.conv1d import Conv1d, Method, fft_error

_SIGNAL_FUNCTIONS: dict[str, str] = {Method.FFT: "fftconvolve", Method.OVERLAP: "oaconvolve"}
USUALLY_DIRECT = 64  # Up to about so many taps, scipy.signal.correlate chooses the direct method.
_LEAST_FFT_KERNEL = 7  # A smaller image filter is always quicker done directly.
_FFT_COPIES = 4  # The padded signal, both spectra and their product.


def _by_fft(package: str, method: str, rank: int) -> Routine:
    """Return an operation that correlates over the last `rank` axes by FFT, using `package`.signal.

    `package` is SciPy or CuPy's copy of it, and `method` chooses `fftconvolve` or `oaconvolve`.
    """
    convolve = getattr(import_module(f"{package}.signal"), _SIGNAL_FUNCTIONS[method])
    backwards, axes = (..., *[slice(None, None, -1)] * rank), tuple(range(1, rank + 1))
    return Routine(lambda x, w: convolve(x, w[backwards], "same", axes))


class Conv1dRunner(OperationRunner[Conv1d]):
    """The base class for conv1d's runners. A setting's option is its method."""

    family = "conv1d"
    methods: ClassVar[tuple[Method, ...]] = tuple(Method)

    def settings(self) -> Sequence[Setting]:
        """Return each of the library's precisions with each of its methods: direct, FFT or overlap."""
        return [self.setting(precision, method) for precision in self.precisions for method in self.methods]

    def default(self) -> Setting:
        """Return the direct method in FP32."""
        return self.setting("fp32", Method.DIRECT)

    def workspace(self, setting: Setting) -> int:
        """Return the bytes of temporary arrays that an array library's FFT methods need, and otherwise 0."""
        in_arrays = self.adapter and Method.DIRECT not in setting.options
        return _FFT_COPIES * self.workload.memory(setting.precision) // 2 if in_arrays else 0

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the example program, with the signal's length filled in."""
        return super().snippet(setting, language).adding(length=self.workload.shape[0])


class ArrayConv1d(Conv1dRunner, ArrayRunner[Conv1d]):
    """The base class for conv1d on an array library's arrays."""

    template = "array_conv1d"


class SignalConv1d(ArrayConv1d):
    """conv1d through a package that has the interface of SciPy."""

    package: ClassVar[str]

    def default(self) -> Setting:
        """Return FP32 with the method that `signal.correlate` would choose: direct if short, or else FFT."""
        return self.setting("fp32", Method.DIRECT if self.workload.kernel <= USUALLY_DIRECT else Method.FFT)

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return a call of `ndimage.correlate1d` for the direct method, or else of an FFT convolution."""
        if Method.DIRECT not in setting.options:
            return _by_fft(self.package, setting.options[0], 1)
        correlate = import_module(f"{self.package}.ndimage").correlate1d
        return Routine(lambda x, w: correlate(x, w[0], mode="constant"))

    def _call_code(self, setting: Setting) -> tuple[str, str]:
        """Return the module, "ndimage" or "signal", and the code of the call for the setting's method."""
        if Method.DIRECT in setting.options:
            return "ndimage", 'ndimage.correlate1d(x, w, mode="constant")'
        return "signal", f'signal.{_SIGNAL_FUNCTIONS[setting.options[0]]}(x, w[None, ::-1], "same", axes=1)'

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines of code that cast `x` and `w`, and filter by the setting's method."""
        return self.cast_line("xw", setting), f"y = {self.package}.{self._call_code(setting)[1]}"

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the example program, with the import and the call of the setting's method filled in."""
        module, call = self._call_code(setting)
        return (
            super()
            .snippet(setting, language)
            .adding(imports=f"from {self.package} import {module}", call=call)
        )


class SignalFilter(ArrayFilter):
    """An image filter through a package that has the interface of SciPy: direct, or by FFT if it is large."""

    template = "ndimage_filter"
    package: ClassVar[str]

    def settings(self) -> Sequence[Setting]:
        """Return the direct filter in each precision, and the FFT methods too if the kernel is large."""
        methods = (Method.FFT, Method.OVERLAP) if self.workload.kernel >= _LEAST_FFT_KERNEL else ()
        return [
            *super().settings(),
            *(self.setting(p, method) for p in self.precisions for method in methods),
        ]

    def expected_error(self, setting: Setting) -> float:
        """Return the relative error to expect, including the transforms' for an FFT method."""
        return super().expected_error(setting) + (fft_error(setting.precision) if setting.options else 0)

    def workspace(self, setting: Setting) -> int:
        """Return the bytes of temporary arrays that an FFT method needs, or 0 for the direct filter."""
        return _FFT_COPIES * self.workload.memory(setting.precision) // 2 if setting.options else 0

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return a call of `ndimage.correlate` for the direct filter, or else of an FFT convolution."""
        if setting.options:
            return _by_fft(self.package, setting.options[0], 2)
        return Routine(partial(import_module(f"{self.package}.ndimage").correlate, mode="constant"))

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines of code that cast `x` and `w`, and filter by the setting's method."""
        call = 'ndimage.correlate(x, w, mode="constant")'
        if setting.options:
            call = f'signal.{_SIGNAL_FUNCTIONS[setting.options[0]]}(x, w[::-1, ::-1], "same")'
        return self.cast_line("xw", setting), f"y = {self.package}.{call}"

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the example program, with the package and any FFT convolution function filled in."""
        function = _SIGNAL_FUNCTIONS[setting.options[0]] if setting.options else None
        return super().snippet(setting, language).adding(package=self.package, function=function)
