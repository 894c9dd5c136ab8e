"""The callable that `Advice.function` returns for an operation. It runs the best routine for its arrays."""

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from precadvisor.arrays.adapter import HOST, ArrayType, adapter_of
from precadvisor.backends import HOST as HOST_BACKEND
from precadvisor.backends import backend_of
from precadvisor.binding.backoff import Backoff
from precadvisor.binding.calls import LAUNCHING, Binding, Call, RunContext, bind
from precadvisor.binding.complex32 import is_ml_complex32, on_complex32
from precadvisor.binding.operands import Operands, read_operands
from precadvisor.binding.selection import Choices, Selection
from precadvisor.core.devices import Device
from precadvisor.core.errors import BadInput, NoAnswer
from precadvisor.core.precisions import HALVES, PRECISIONS, stored_as
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Installation
from precadvisor.core.units import describe_exception, format_magnitude
from precadvisor.libraries import LIBRARIES
from precadvisor.runners.builds import build_name, kept_or_temporary
from precadvisor.runners.casting import Cast, Conversion
from precadvisor.runners.checked import Checked, guard_for, worst_error
from precadvisor.runners.locate import install_hint
from precadvisor.runners.matrix_options import keeps_accuracy
from precadvisor.runners.operation import OperationRunner
from precadvisor.runners.routine import Routine
from precadvisor.workloads.base import Workload
from precadvisor.workloads.fft import Fft

# Finding a library takes milliseconds, and one that this process has loaded does not change.
_located: dict[tuple[Callable[[], Installation | None], str], Installation] = {}
_READ_INTEGERS = ("int8", "uint8", "int16", "uint16")  # What a routine's `reading` takes, beside its own.
_OPPOSITE_NORMS = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
# For a shorter FFT, a gradient that is written in Python costs more than another library can save.
_LEAST_SECONDS_FOR_GRADIENTS = 2e-4


class _Routines:
    """Builds the routines of one device in this process, each once."""

    def __init__(self, device: Device, *, from_host: bool) -> None:
        self.device, self._from_host = device, from_host
        self.place = backend_of(device).place(device)
        self._built: dict[tuple[Workload, Setting], tuple[RunContext, Routine]] = {}

    @cached_property
    def _memory(self) -> Any:
        """The device's allocator, opened on first use."""
        return backend_of(self.device).open_memory(self.device)

    def get(self, work: Workload, setting: Setting, arrays: str | None = None) -> tuple[RunContext, Routine]:
        """Return the run context and the implementation of `work` in one library and precision (`setting`).

        It is built on first use and cached. `arrays` is the precision of the user's arrays, if known. Raises
        `NoAnswer` if it cannot run in this process.
        """
        if isinstance(runner := LIBRARIES[setting.library].runner(work, self.device), OperationRunner):
            setting = runner.built_as(setting, arrays)
        with LAUNCHING:
            if (work, setting) not in self._built:
                try:
                    self._built[work, setting] = self._build(work, setting)
                except NoAnswer:
                    raise
                except Exception as error:
                    problem = describe_exception(error)
                    raise NoAnswer(f"{setting} cannot run in this process: {problem}") from error
            return self._built[work, setting]

    def _build(self, work: Workload, setting: Setting) -> tuple[RunContext, Routine]:
        """Return a run context and a new implementation of `work` in one library and precision.

        Any compiled files are reused from the cache, or else built. Raises `NoAnswer` if the library is
        missing or cannot be called in this process.
        """
        library, device = LIBRARIES[setting.library], self.device
        runner = library.runner(work, device)
        if not isinstance(runner, OperationRunner):
            raise NoAnswer(f"{library.title} cannot be returned as a function. The snippet has its code.")
        installation = _located.get((library.locate, device.kind)) or library.locate()
        if installation is None or device.kind not in installation.kinds:
            raise NoAnswer(f"{library.title} is not installed: {install_hint(library, device, installation)}")
        _located[library.locate, device.kind] = installation
        key = runner.build_key(setting, (work.to_dict(), []))
        name = None if key is None else build_name(installation.version, setting, key)
        entered = backend_of(device).entered(device)
        with entered, kept_or_temporary(name, partial(runner.build, setting, ())) as folder:
            site = RunContext(runner, self._memory, entered, self._from_host)
            return site, runner.routine(setting, site.memory, folder)


class _Calls(dict[Hashable, Call]):
    """A cache of bound calls, with one for each combination of array library, types and shapes."""

    def __init__(self, learn: Callable[[Sequence[Any]], Call]) -> None:
        self._bind_call = learn
        self._signatures: dict[type, Callable[[Any], Hashable]] = {}

    def for_arrays(self, arrays: Sequence[Any]) -> Call:
        """Return the callable specialised for these arrays' library, dtypes and shapes, and cache it."""
        try:
            return self[tuple(map(self._signatures[type(arrays[0])], arrays))]
        except (LookupError, AttributeError, TypeError):
            call = self._bind_call(arrays)
        adapter = adapter_of(arrays[0])
        assert adapter is not None
        self._signatures[type(arrays[0])] = adapter.signature
        return self.setdefault(tuple(map(adapter.signature, arrays)), call)


class Function:
    """Runs an operation on arrays of NumPy, CuPy or torch, and returns a new one of the same kind."""

    dtype: str  # The pick's type, which needs no cast.
    scale: float  # The factor of an FFT's norm, and otherwise 1.

    def __init__(
        self,
        work: Workload,
        device: Device,
        pick: Setting,
        choices: Mapping[str, Choices],
        *,
        data_on: str = "device",
        fits_fp16: bool = False,
        check: bool = True,
    ) -> None:
        """Build the implementation of `work` on `device`, in the recommended library and precision (`pick`).

        `choices` ranks the alternatives for each input precision, and `data_on` is "host" or "device". An FFT
        takes FP16 arrays only if `fits_fp16`. `check` verifies lower-precision results at run time.
        """
        self._pick, self._fits_fp16, self._check = pick, fits_fp16, check
        self._from_host = data_on == "host"
        self._routines = _Routines(device, from_host=self._from_host)
        self._serve(work, choices)
        stored = stored_as(pick.precision)
        self.dtype = ArrayType(stored, work.complex_input and PRECISIONS[stored].bits > 16).type_name
        self.scale = work.scale
        # Built now, so that a fault shows at once, and a first call inside a CUDA graph loads nothing.
        self._routines.get(work, pick)
        for arrays, (_, ranked) in choices.items():
            if ranked and LIBRARIES[ranked[0].setting.library].direct:
                self._routines.get(work, ranked[0].setting, arrays)

    def _serve(self, work: Workload, choices: Mapping[str, Choices]) -> None:
        """Set the operation to run and its ranked implementations, and clear the cached callables."""
        self._work, self._selection = work, Selection(work, self._routines.device, choices)
        self._forward, self._backward = (
            _Calls(partial(self._bind_call, inverse=each)) for each in (False, True)
        )

    def __call__(self, *operands: Any) -> Any:
        """Run the operation by the implementation chosen for the arrays' library, dtypes and shapes."""
        return self._forward.for_arrays(operands)(*operands)

    def inverse(self, spectrum: Any) -> Any:
        """Return the inverse FFT of a spectrum, with the same `norm` convention as the forward transform."""
        if not self._work.is_transform:
            raise BadInput(f"inverse is for FFTs, and this is {self._work.name}")
        return self._backward.for_arrays([spectrum])(spectrum)

    def with_weights(self, b: Any) -> Call:
        """Pack a copy of the torch tensor `b` for an int4 product, and return a function for `a @ b`."""
        site, routine = self._routines.get(self._work, self._pick)
        if routine.with_weights is None:
            raise BadInput(f"with_weights is for int4 products, and this runs in {self._pick.precision}")
        adapter, shape = adapter_of(b), self._work.operand_shapes[1][1:]
        is_tensor = adapter and type(adapter) is site.runner.adapter
        if not (adapter and is_tensor and tuple(b.shape) == shape and adapter.place(b) == site.place):
            raise BadInput(f"the weights must be a torch tensor of shape {shape} on {site.place}")
        stored = stored_as(self._pick.precision)
        multiply = routine.with_weights(adapter.cast(b, stored))

        def product(a: Any) -> Any:
            """Multiply `a` by the packed weights, and return the result in the type of `a`."""
            rows = adapter.cast(a, stored).reshape(-1, a.shape[-1])
            return multiply(rows).to(a.dtype).reshape(*a.shape[:-1], -1)

        return product

    def __repr__(self) -> str:
        """Name the workload, the chosen setting and the device."""
        return f"<function: {self._work.describe()} by {self._pick} on {self._routines.device.id}>"

    @cached_property
    def _on_host(self) -> tuple[_Routines, Selection]:
        """The CPU's cache and selector of implementations, for host arrays where the advice is for a GPU."""
        cpu = HOST_BACKEND.undetected
        assert cpu is not None
        return _Routines(cpu, from_host=False), Selection(self._work, cpu, {})

    @cached_property
    def _opposite(self) -> "Function":
        """A copy of this FFT with the "forward" and "backward" norms swapped, for computing gradients."""
        assert isinstance(self._work, Fft)
        other = copy.copy(self)
        vars(other).pop("_on_host", None)
        other._fits_fp16 = True  # A gradient that overflows is what a loss scaler looks for.
        other._serve(
            replace(self._work, norm=_OPPOSITE_NORMS[self._work.norm or "backward"]), self._selection.by_type
        )
        return other

    def _bind_call(self, arrays: Sequence[Any], *, inverse: bool) -> Call:
        """Choose a library and precision for arrays like these, and return a callable for the operation.

        With `inverse`, it runs the inverse FFT.
        """
        if self._work.is_transform and len(arrays) == 1 and is_ml_complex32(arrays[0]):
            return on_complex32(partial(self._bind_call, inverse=inverse), arrays[0])
        given = read_operands(self._work, arrays, stored_as(self._pick.precision), inverse=inverse)
        if not (given.needs_gradient and isinstance(self._work, Fft) and self._gains_with_gradients(given)):
            return self._bind_operands(given, arrays[0], inverse=inverse)
        from precadvisor.binding.gradients import differentiable

        transform = self._bind_operands(given._replace(needs_gradient=False), arrays[0], inverse=inverse)
        opposite = self._opposite if inverse else self._opposite.inverse
        return differentiable(self._work, transform, opposite, arrays[0], inverse=inverse)

    def _gains_with_gradients(self, given: Operands) -> bool:
        """Return whether tensors needing gradients should use a non-torch FFT with a custom backward pass.

        That pays only if the library is the best choice, and the FFT is long-running or in 16 bits.
        """
        if given.place != self._routines.place:
            return False
        best = self._selection.fastest(given._replace(needs_gradient=False), check=self._check)
        seconds = best.seconds * given.workload.batch / self._work.batch
        worthwhile = seconds > _LEAST_SECONDS_FOR_GRADIENTS or given.form.precision in HALVES
        return worthwhile and best.setting.library != given.adapter.module

    def _bind_operands(self, given: Operands, first: Any, *, inverse: bool) -> Call:
        """Return a callable that runs the best implementation on the arrays that `given` describes.

        It adds no custom backward pass. `first` is the first input, and `inverse` asks for the inverse FFT.
        """
        routines, selection = self._device_for(given)
        if given.operator:
            return _promoting(given.operator, given)
        if inverse:
            return _promoting(
                _bound(routines, selection.for_inverse(given).setting, given, inverse=True), given
            )
        self._check_range(given)
        integers = given.adapter.type_name(first)
        if self._work.is_transform and given.place != HOST and integers in _READ_INTEGERS:
            return self._checked(routines, selection, given, integers)
        return _promoting(self._checked(routines, selection, given), given)

    def _device_for(self, given: Operands) -> tuple[_Routines, Selection]:
        """Return the cache and selector of implementations for the device that should process these arrays.

        That is the advised device, or the CPU for host arrays that are not copied to it. Raises `BadInput`
        for arrays on any other device.
        """
        place = self._routines.place
        # A library that takes addresses would need a real signal as complex values, and so twice the copies.
        copied = self._from_host and not (given.real_signal or given.needs_gradient)
        if given.place == place or (given.place == HOST and copied):
            return self._routines, self._selection
        if given.place == HOST:
            return self._on_host
        raise BadInput(
            f"the array is on {given.place}, and the advice is for {place}; "
            f"move it there, or ask with device='{given.place}'"
        )

    def _check_range(self, given: Operands) -> None:
        """Raise `BadInput` for an FFT of float16 arrays, unless its result is known to fit."""
        if given.form.precision == "fp16" and self._work.is_transform and not self._fits_fp16:
            safe = format_magnitude(self._work.safe_max_abs)
            raise BadInput(
                f"the spectrum of float16 values over {safe} can overflow. "
                "Ask with norm='forward', which cannot; or name another norm, or give a sample or max_abs "
                "that shows that your values fit"
            )

    def _checked(
        self, routines: _Routines, selection: Selection, given: Operands, integers: str | None = None
    ) -> Call:
        """Return a callable for the fastest implementation, with run-time error checks if it loses accuracy.

        The checks compare it with an implementation as accurate as the arrays' dtype. `integers` names the
        inputs' dtype if they are integers that have not been cast yet.
        """
        dtype, fast = given.form.precision, selection.fastest(given, check=self._check)
        call = _bound(routines, fast.setting, given, integers)
        site, routine = routines.get(given.workload, fast.setting, dtype)
        if routine.fell_back and (self._check or routine.waits) and fast.setting.precision == dtype:
            return Backoff(
                call,
                lambda: _bound(routines, selection.plain(given), given),
                partial(_fell_back, site, routine.fell_back),
                given.adapter,
                asking_waits=not routine.waits,
            )
        if not self._check or keeps_accuracy(fast.setting, dtype):
            return call
        accurate = selection.accurate(given, fast.setting)
        return Checked(
            call,
            _bound(routines, accurate.setting, given, integers),
            selection.by_type[dtype].tolerance,
            name=f"{self._work.describe()} by {fast.setting}",
            error=partial(_spectrum_error, given.workload.batch) if self._work.is_transform else worst_error,
            guard=guard_for(site.runner, fast.setting, dtype, fast.seconds),
        ).for_one_signature()


def _fell_back(site: RunContext, ask: Callable[[], bool]) -> bool:
    """Return `ask()`, which says whether a fast implementation had to redo its last call the ordinary way.

    The device of `site` is made current while asking.
    """
    with site.entered:
        return ask()


def _spectrum_error(batch: int, result: Any, reference: Any) -> float:
    """Return an FFT result's error against `reference`: the worse of that with and without the DC bins.

    `batch` is the number of transforms in the result.
    """
    adapter = adapter_of(result)
    assert adapter is not None
    rest = [adapter.real_values(x).reshape(batch, -1)[:, 2:] for x in (result, reference)]
    return max(worst_error(result, reference), worst_error(*rest))


def _promoting(call: Call, given: Operands) -> Call:
    """Wrap `call` so that its input arrays are first cast to their common dtype, if they need that."""
    promote = given.promote
    return (lambda *operands: call(*map(promote, operands))) if promote else call


def _bound(
    routines: _Routines,
    setting: Setting,
    given: Operands,
    integers: str | None = None,
    *,
    inverse: bool = False,
) -> Call:
    """Return a callable that runs the operation in one library and precision on the arrays `given` describes.

    It casts and scales as the benchmark of that `setting` did. `integers` names the inputs' dtype if they are
    integers that have not been cast yet, and `inverse` asks for the inverse FFT.
    """
    arrays = given.form.precision
    site, routine = routines.get(given.workload, setting, arrays)
    runner, stored = site.runner, site.runner.routine_type(setting, arrays)
    _, last, scaling = runner.conversion(setting, routine, arrays)
    reads_integers = integers if routine.reading and stored == arrays else None
    if routine.reading and (reads_integers or given.real_signal):
        with LAUNCHING, site.entered:
            routine = routine.reading(reads_integers or stored, given.real_signal)
    if inverse:
        assert routine.inverse is not None
        with LAUNCHING, site.entered:
            routine = routine.inverse()
        factor = 1 / (given.workload.scale * routine.scale)
        last, scaling = (
            Cast(given.result.shape, last.old, last.new, 1 if math.isclose(factor, 1) else factor),
            None,
        )
    casts = [
        Cast(each.shape, given.form, runner.form(stored, complex_values=each.complex))
        for each in given.values
    ]
    last = last._replace(
        old=runner.form(last.old.precision, complex_values=given.result.complex),
        new=given.result_form._replace(precision=last.new.precision),
    )
    binding = Binding(
        given.adapter, given.place, given.shapes, Conversion(casts, last, scaling), given.result_shape
    )
    call = bind(site, routine, binding)
    return _promoting(call, given) if integers and not reads_integers else call
