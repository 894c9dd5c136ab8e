"""The base class for running a single operation, such as an FFT or a matrix product."""

from functools import partial
from pathlib import Path
from typing import ClassVar

from precadvisor.arrays.adapter import ArrayAdapter, ArrayType
from precadvisor.backends.memory import Memory, Scaling
from precadvisor.core.precisions import PRECISIONS, QUANTISED, loses_range, stored_as
from precadvisor.core.setting import Setting
from precadvisor.runners.base import Run, Runner, TrialInputs
from precadvisor.runners.casting import Cast, Conversion, casting_addresses
from precadvisor.runners.routine import Routine
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.base import W, power_of_two_below
from precadvisor.workloads.conv2d import Conv2d


class OperationRunner(Runner[W]):
    """A runner for one operation. Its `routine` is what trials time and what `Advice.function` returns."""

    # The library that does the real work on the devices that it serves. Timing that one saves an import.
    wraps: ClassVar[str | None] = None
    adapter: ClassVar[type[ArrayAdapter] | None] = None  # The arrays that it takes, or None for addresses.
    takes_real_signal: ClassVar[bool] = False  # Whether its complex FFT accepts real arrays.

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return the callable that runs the operation. It must still work once `build` is deleted."""
        raise NotImplementedError

    def goes_through_wrapped(self, setting: Setting) -> bool:
        """Return whether the setting's work is done by an underlying library, as CuPy's is by cuBLAS."""
        return True

    def searches(self, setting: Setting) -> bool:
        """Return whether the library times its kernels to pick the fastest, which needs an idle device."""
        return False

    def preload(self, setting: Setting, memory: Memory) -> None:
        """Load the GPU kernels of a library such as cuFFT in advance, so that its first call does not wait.

        It runs in a background thread, and should allocate little. By default it does nothing.
        """

    def workspace(self, setting: Setting) -> int:
        """Return the bytes of temporary memory, for libraries that need far more than the operands take."""
        return 0

    def applies_norm(self, setting: Setting) -> bool:
        """Return whether the routine normalises its result. If not, that takes another pass over it."""
        return True

    def casts_itself(self, setting: Setting, arrays: str) -> bool:
        """Return whether the setting's kernel takes and returns the caller's dtype, `arrays`, with no cast.

        It must then handle values of any magnitude.
        """
        return False

    def built_as(self, setting: Setting, arrays: str | None) -> Setting:
        """Return the setting under which to compile the kernel, for callers' arrays of precision `arrays`.

        Its `cast_from` is `arrays` if the kernel does its own casting. Otherwise it is None, so that one
        build serves all input types.
        """
        return setting._replace(cast_from=arrays if arrays and self.casts_itself(setting, arrays) else None)

    def routine_type(self, setting: Setting, arrays: str) -> str:
        """Return the precision in which the kernel takes its operands, if the caller's are in `arrays`."""
        return arrays if self.casts_itself(setting, arrays) else stored_as(setting.precision)

    def needs_scaling(self, setting: Setting, arrays: str) -> bool:
        """Return whether arrays of type `arrays` are scaled into the setting's range at each call."""
        if self.casts_itself(setting, arrays):
            return False
        # FP16 may hold a normalised spectrum, but not the intermediate values.
        grows = setting.precision == "fp16" and self.workload.scale != 1 and not self.applies_norm(setting)
        return self.workload.scale_free and (grows or loses_range(setting.precision, arrays))

    def is_range_safe(self, setting: Setting, arrays: str) -> bool:
        """Return whether the setting handles every magnitude that a plain call in type `arrays` does."""
        return self.workload.scale_free or not loses_range(setting.precision, arrays)

    def form(self, precision: str, *, complex_values: bool) -> ArrayType:
        """Return how the library stores values of this precision: in a complex dtype, or else in a real one.

        Complex values are (real, imaginary) pairs where it has no such complex dtype.
        """
        native = self.adapter.complex_precisions if self.adapter else ()
        return ArrayType(precision, complex_values and precision in native)

    def given_as(self, setting: Setting) -> str:
        """Return the dtype of a trial's operands: the caller's if casts are timed, or else the setting's."""
        return setting.cast_from or stored_as(setting.precision)

    def conversion(self, setting: Setting, routine: Routine, arrays: str) -> Conversion:
        """Plan the casts and scaling from the caller's precision, `arrays`, to the kernel's, and back."""
        work, stored = self.workload, self.routine_type(setting, arrays)
        operand = partial(self.form, complex_values=work.complex_input)
        output = partial(self.form, complex_values=work.complex_output)
        own, factor = routine.output_precision or stored, work.scale / routine.scale
        casts = [Cast(shape, operand(arrays), operand(stored)) for shape in work.operand_shapes]
        shape = routine.output_shape or work.output_shape
        last = Cast(shape, output(own), output(own if arrays == stored else arrays), factor)
        if not self.needs_scaling(setting, arrays):
            return Conversion(casts, last)
        if stored in QUANTISED:
            target = PRECISIONS[stored].largest
        else:  # Scaled values reach twice the target, and complex ones √2 times that.
            target = power_of_two_below(self.safe_max_abs * factor / 3) if stored == "fp16" else 1
        return Conversion(casts, last, Scaling(target, stored not in QUANTISED, work.operands_share_scale))

    def prepare(self, setting: Setting, given: TrialInputs) -> Run:
        """Allocate the output and the workspace, and return the call on raw pointers that a trial times."""
        memory, routine = given.memory, self.routine(setting, given.memory, given.build)
        conversion = self.conversion(setting, routine, given.operands[0].precision)
        routine = casting_addresses(routine, memory, conversion)
        output = memory.empty(conversion.output.shape, conversion.output.new.precision)
        workspace = memory.zeros((routine.workspace_bytes,), "int8")
        call = partial(routine.call, 0, *(array.address for array in (workspace, output, *given.operands)))
        return Run(call, lambda _: output, keeps=(workspace, *given.operands))


class ImageFilterRunner(OperationRunner[Conv2d]):
    """A runner for libraries that filter one-channel images, and have no multi-channel convolution."""

    family = "conv2d"

    @classmethod
    def handles(cls, workload: Conv2d) -> bool:
        """Return whether the convolution is a one-channel image filter."""
        return workload.is_image_filter

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the program for the setting, with the image's height and width filled in."""
        height, width = self.workload.shape
        return super().snippet(setting, language).adding(height=height, width=width)
