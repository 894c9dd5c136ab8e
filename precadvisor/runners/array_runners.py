"""Runners for the array libraries: NumPy, SciPy, CuPy and torch."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from precadvisor.arrays.adapter import ArrayAdapter, ArrayType
from precadvisor.backends.arrays import Array, Shape, from_numpy, to_numpy
from precadvisor.backends.memory import Memory
from precadvisor.core.precisions import COMPLEX_TYPES, PRECISIONS, loses_accuracy, stored_as
from precadvisor.core.setting import Setting
from precadvisor.runners.base import Run, TrialInputs, TypeNames
from precadvisor.runners.casting import Cast, casting_arrays
from precadvisor.runners.operation import ImageFilterRunner, OperationRunner
from precadvisor.runners.routine import Routine
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.base import W
from precadvisor.workloads.conv2d import Conv2d
from precadvisor.workloads.elementwise import Elementwise
from precadvisor.workloads.fft import Fft
from precadvisor.workloads.gemm import Gemm

NUMPY_TYPES = TypeNames(
    "numpy", {name: PRECISIONS[name].type_name for name in ("fp64", "fp32", "tf32", "fp16")}, COMPLEX_TYPES
)


class ArrayRunner(OperationRunner[W]):
    """A runner whose routine takes and returns an array library's own arrays."""

    alias: ClassVar[str] = "np"
    adapter: ClassVar[type[ArrayAdapter]] = ArrayAdapter

    def shapes_for(self, casts: Sequence[Cast]) -> Sequence[Shape]:
        """Return the shapes in which the library's function takes the operands, given each one's cast."""
        return [cast.shape[:-1] if cast.old.complex else cast.shape for cast in casts]

    def view(self, array: Array) -> Any:
        """Return one of our arrays as the library's own, without a copy where possible."""
        return to_numpy(array)

    def run(self, setting: Setting, call: Any) -> Run:
        """Wrap a call for a trial to time, with the function that converts its result to our `Array`."""
        return Run(call, from_numpy)

    def prepare(self, setting: Setting, given: TrialInputs) -> Run:
        """Return the library call to time on the test inputs, with the casts and checks that users get."""
        adapter, routine = self.adapter(), self.routine(setting, given.memory, given.build)
        arrays = given.operands[0].precision
        conversion, views = self.conversion(setting, routine, arrays), []
        casts = conversion.operands
        for array, shape, cast in zip(given.operands, self.shapes_for(casts), casts, strict=True):
            x = adapter.convert(self.view(array), ArrayType(array.precision), cast.old).reshape(shape)
            views.append(adapter.channels_last(x) if routine.channels_last else x)
        if routine.with_weights:  # They are packed once, which is not timed.
            weights = adapter.convert(views.pop(), casts[1].old, casts[1].new)
            routine = routine._replace(call=routine.with_weights(weights))
            conversion = conversion._replace(operands=casts[:1])
        call: Callable[[], Any] = partial(casting_arrays(routine, adapter, conversion).call, *views)
        if arrays != stored_as(setting.precision) and loses_accuracy(setting.precision, arrays):
            from precadvisor.runners.checked import guard_for, with_cost_of

            call = with_cost_of(guard_for(self, setting, arrays), call, views)
        return self.run(setting, call)

    def cast_line(self, names: str, setting: Setting) -> str:
        """Return a line of code that casts variables to the setting's dtype. `names="ab"` casts a and b."""
        types = COMPLEX_TYPES if self.workload.complex_input else {}
        dtype = types.get(stored_as(setting.precision)) or PRECISIONS[setting.precision].type_name
        return f"{', '.join(names)} = {', '.join(self.cast_code(name, dtype) for name in names)}"

    def cast_code(self, name: str, dtype: str) -> str:
        """Return the expression that casts a variable to the dtype."""
        return f'{name}.astype("{dtype}")'

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the program for the setting, with the library's alias and array type filled in."""
        snippet = super().snippet(setting, language)
        home = "ml_dtypes" if setting.precision == "bf16" else self.alias
        return snippet.adding(xp=self.alias, array_type=f"{home}.{snippet.values['dtype']}")


class FftRunner(OperationRunner[Fft]):
    """The base class for FFT runners."""

    family = "fft"

    @property
    def function_name(self) -> str:
        """NumPy's name for the forward transform."""
        return "rfftn" if self.workload.real else "fftn"

    def applies_norm(self, setting: Setting) -> bool:
        """Return False: unless a subclass says otherwise, normalising takes a separate pass."""
        return False

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the program for the setting, with the FFT's axes, functions and normalisation filled in."""
        snippet, fft = super().snippet(setting, language), self.workload
        norm = fft.norm if fft.norm_power else None
        return snippet.adding(
            "real" if self.workload.real else "complex",
            spectrum_shape=self.workload.spectrum_shape,
            axes=self.workload.axes,
            forward=self.function_name,
            inverse=f"i{self.function_name}",
            complex_type=COMPLEX_TYPES.get(setting.precision),
            norm_keyword=f', norm="{norm}"' if norm else "",
            norm_left=norm if not self.applies_norm(setting) else None,
            norm_scale=fft.scale,
        )


class ArrayFft(FftRunner, ArrayRunner[Fft]):
    """An FFT through a module that has the interface of `numpy.fft`."""

    takes_real_signal: ClassVar[bool] = True

    @property
    def module(self) -> str:
        """The name of the library's FFT module."""
        return f"{self.library}.fft"

    def keywords(self, setting: Setting) -> dict[str, object]:
        """Return the keyword arguments of the transform, other than `norm`."""
        return {"axes": self.workload.axes}

    def applies_norm(self, setting: Setting) -> bool:
        """Return whether the module normalises, as it does in each precision that has a complex dtype."""
        return setting.precision in COMPLEX_TYPES

    def _all_keywords(self, setting: Setting) -> dict[str, object]:
        """Return the keyword arguments of the transform, with `norm` where the library applies it."""
        normalises = self.workload.norm_power and self.applies_norm(setting)
        return self.keywords(setting) | ({"norm": self.workload.norm} if normalises else {})

    def transform(self, name: str, setting: Setting) -> Callable[..., Any]:
        """Return the FFT module's function of that name, with its keyword arguments bound."""
        return partial(getattr(import_module(self.module), name), **self._all_keywords(setting))

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return the FFT module's forward transform, with its normalisation factor and its inverse."""
        inverse = partial(self.transform(f"i{self.function_name}", setting), s=self.workload.shape)
        scale = self.workload.scale if self.applies_norm(setting) else 1
        return Routine(
            self.transform(self.function_name, setting), scale, lambda: Routine(inverse, 1 / scale)
        )

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines that cast and transform `x`, or none if the precision has no complex dtype."""
        if setting.precision not in COMPLEX_TYPES:
            return ()
        keywords = ", ".join(f"{name}={value!r}" for name, value in self._all_keywords(setting).items())
        return self.cast_line("x", setting), f"spectrum = {self.module}.{self.function_name}(x, {keywords})"


class ArrayGemm(ArrayRunner[Gemm]):
    """A matrix product through the `@` operator."""

    family = "gemm"
    precisions: ClassVar[tuple[str, ...]] = ("fp64", "fp32", "fp16")
    template = "array_gemm"

    def settings(self) -> Sequence[Setting]:
        """Return a setting for each precision, or for a complex product each one with a complex dtype."""
        return list(map(self.setting, COMPLEX_TYPES if self.workload.complex else self.precisions))

    def shapes_for(self, casts: Sequence[Cast]) -> Sequence[Shape]:
        """Return the operands' shapes, without the batch axis if the batch is one."""
        return [shape if self.workload.batch > 1 else shape[1:] for shape in super().shapes_for(casts)]

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return Python's `@` operator as the callable that runs the matrix product."""
        return Routine(operator.matmul)

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines that cast `a` and `b` and multiply them."""
        return self.cast_line("ab", setting), "c = a @ b"

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the example program, with the complex dtype's name filled in for a complex product."""
        complex_type = COMPLEX_TYPES[stored_as(setting.precision)] if self.workload.complex else None
        return super().snippet(setting, language).adding(complex_type=complex_type)


class ArrayElementwise(ArrayRunner[Elementwise]):
    """An elementwise sum through the `+` operator."""

    family = "elementwise"
    precisions: ClassVar[tuple[str, ...]] = ("fp64", "fp32", "fp16")
    template = "array_elementwise"

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return Python's `+` operator as the callable that runs the elementwise sum."""
        return Routine(operator.add)

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines that cast `a` and `b` and add them."""
        return self.cast_line("ab", setting), "c = a + b"


class ArrayFilter(ImageFilterRunner, ArrayRunner[Conv2d]):
    """An image filter on arrays that have no channel axis."""

    def shapes_for(self, casts: Sequence[Cast]) -> Sequence[Shape]:
        """Return the operands' shapes without their channel axis."""
        return [(shape[0], *shape[2:]) for shape in self.workload.operand_shapes]
