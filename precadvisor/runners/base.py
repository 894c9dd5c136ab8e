"""What a library's file provides: where it is, what it offers, how to build and run it, and its snippet."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple

from precadvisor.arrays.adapter import ArrayAdapter, ArrayType
from precadvisor.backends import backend_of
from precadvisor.backends.arrays import STORAGE_TYPES, Array
from precadvisor.backends.memory import Memory, Scaling
from precadvisor.core.devices import Device
from precadvisor.core.precisions import PRECISIONS, QUANTISED, loses_range, range_of, stored_as
from precadvisor.core.setting import Option, Setting
from precadvisor.core.trial import Installation
from precadvisor.core.units import version_numbers
from precadvisor.runners.casting import Cast, Conversion, casting_addresses
from precadvisor.runners.nvidia import CUDA_TYPES, ordinal
from precadvisor.runners.routine import Routine
from precadvisor.runners.rule import Rule
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.base import W, Workload, power_of_two_below
from precadvisor.workloads.conv2d import Conv2d


class TrialInputs(NamedTuple):
    """What a runner is given to run one setting."""

    operands: Sequence[Any]  # An operation's are Arrays. A model's are (name or None, NumPy array).
    memory: Memory
    build: Path = Path()  # The folder that `build` filled.
    data_on: str = "device"


class Run(NamedTuple):
    call: Callable[[], Any]  # What is timed: one warm call.
    # Turns a result into an operation's row-major Array, or a model's list of NumPy arrays. It is not timed.
    output: Callable[[Any], Any]
    # Sets the library's global switches before each burst of calls, as rivals take turns. It is not timed.
    activate: Callable[[], None] = lambda: None
    keeps: Sequence[Array] = ()  # Arrays that `call` knows only by address, other than the operands.
    checked_call: Callable[[], Any] | None = None  # Gives the result to check, where `call` does not.
    evaluate: Callable[[Sequence[Any]], Any] | None = None  # A model's result for other operands.
    first_overflow: Callable[[], str | None] = lambda: None  # Names the first step that is not finite.
    gradients: Callable[[], Any] = lambda: None  # Of a training step, as one NumPy array.
    remark: str | None = None  # What the library says that it really runs.


class Runner(Generic[W]):
    """One library's way to run one workload on one device. Heavy imports belong inside its methods."""

    family: ClassVar[str]
    precisions: ClassVar[tuple[str, ...]] = ("fp64", "fp32")
    template: ClassVar[str]  # In snippets/, without its ending.
    languages: ClassVar[tuple[str, ...]] = ("python",)
    # The library that does the work on the devices that it serves. Timing it spares importing this one.
    wraps: ClassVar[str | None] = None
    adapter: ClassVar[type[ArrayAdapter] | None] = None  # Whose arrays its routine takes, if not addresses.
    takes_real_signal: ClassVar[bool] = False  # Whether its complex FFT takes real arrays as they are.
    candidate_rules: ClassVar[tuple[Rule, ...]] = ()  # Each takes the runner and one of its settings.
    answer_rules: ClassVar[tuple[Rule, ...]] = ()  # With the outcome, if the library is asked for or picked.

    def __init__(self, library: str, workload: W, device: Device) -> None:
        self.library, self.workload, self.device = library, workload, device
        self.on_accelerator = backend_of(device).accelerator
        self.version: str | None = None  # The installed one. Only the advice knows it, and no worker.

    def older_than(self, version: str) -> bool:
        """A release that is not known is taken to be the newest."""
        installed = version_numbers(self.version or "")
        return bool(installed) and installed < version_numbers(version)

    @classmethod
    def handles(cls, workload: W) -> bool:
        """False for a form of the workload that the library has nothing to do with."""
        return True

    def setting(self, precision: str, *options: Option | None) -> Setting:
        return Setting(self.library, precision, tuple(filter(None, options)))

    def settings(self) -> Sequence[Setting]:
        """What the library has an interface for. Rules then say what the device or shape rules out."""
        return [self.setting(precision) for precision in self.precisions]

    def default(self) -> Setting:
        """What a user gets by doing nothing."""
        return self.setting("fp32")

    def references(self) -> Sequence[Setting]:
        """Settings that can run, and whose output can stand for the truth."""
        return [setting for setting in self.settings() if setting.precision == "fp64"]

    def can_try(self, setting: Setting) -> bool:
        """False where there is advice to give, but no way to run it."""
        return True

    def goes_through_wrapped(self, setting: Setting) -> bool:
        """False where it has a kernel of its own, and does not call the library that it `wraps`."""
        return True

    def needs_trial(self, setting: Setting) -> bool:
        """True for a setting that only a trial can show to work, so that no estimate promises it."""
        return False

    def is_plain_cast(self, setting: Setting) -> bool:
        """Whether a caller gets this setting by changing the type of its arrays, and nothing else."""
        if setting.precision in ("fp32", "tf32"):
            return setting == self.default()
        return setting.options == self.default().options and setting.precision not in QUANTISED

    def expected_error(self, setting: Setting) -> float:
        return self.workload.expected_error(setting.precision)

    @property
    def safe_max_abs(self) -> float:
        """The largest input magnitude with which its FP16 cannot overflow."""
        return self.workload.safe_max_abs

    def applies_norm(self, setting: Setting) -> bool:
        """Whether its routine normalises the result. Otherwise that takes another pass over the output."""
        return True

    def needs_scaling(self, setting: Setting, arrays: str) -> bool:
        """Whether arrays of that type are scaled into the setting's range at each call."""
        # FP16 may hold a normalised spectrum, and not the values on the way to it.
        grows = setting.precision == "fp16" and self.workload.scale != 1 and not self.applies_norm(setting)
        return self.workload.scale_free and (grows or loses_range(setting.precision, arrays))

    def is_range_safe(self, setting: Setting, arrays: str) -> bool:
        """Whether it handles every magnitude that the plain call on such arrays does."""
        return self.workload.scale_free or not loses_range(setting.precision, arrays)

    def workspace(self, setting: Setting) -> int:
        """Bytes of temporaries, where they can dwarf the operands."""
        return 0

    def load(self) -> None:
        """Does what all settings share, such as reading a model. If it fails, none of them is to blame."""

    def searches(self, setting: Setting) -> bool:
        """Whether it times its kernels and takes the fastest. Such a build needs the device to itself."""
        return False

    def build_key(self, setting: Setting, data: object) -> object:
        """What a build depends on, as JSON; `data` stands for the operands. None if there is none to make."""
        return None

    def build_of(self, setting: Setting) -> Setting:
        """The setting without the options that its build does not depend on."""
        return setting

    @property
    def needs_export(self) -> bool:
        """Whether it takes the model only once that is written as ONNX."""
        return False

    def slow_build_seconds(self, setting: Setting) -> float:
        """A guess, which shares out the time. It is 0 for a build that is quick enough for any effort."""
        return 0

    def compiles_when_called(self, setting: Setting) -> bool:
        return False

    def is_refinement(self, setting: Setting) -> bool:
        """Whether it is worth building only in a precision that leads the library's other trials."""
        return False

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Fills the folder, which is kept. A direct library gets no operands unless it searches."""

    def preload(self, setting: Setting, memory: Memory) -> None:
        """For a direct library: leaves `prepare` less to do, from a thread. It takes no large memory."""

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """How an operation runs. It keeps what it needs of the build, as the folder may go."""
        raise NotImplementedError

    @property
    def has_routine(self) -> bool:
        return type(self).routine is not Runner.routine

    def form(self, precision: str, *, complex_values: bool) -> ArrayType:
        """How the routine takes or gives such values."""
        native = self.adapter.complex_precisions if self.adapter else ()
        return ArrayType(precision, complex_values and precision in native)

    def given_as(self, setting: Setting) -> str:
        """Return the type of a trial's operands."""
        return setting.cast_from or stored_as(setting.precision)

    def conversion(self, setting: Setting, routine: Routine, arrays: str) -> Conversion:
        """Plan the casts and scaling between arrays of that type and the routine's own."""
        work, stored = self.workload, stored_as(setting.precision)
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
        """Binds the routine to a trial's arrays. A model's runner has no routine, and overrides this."""
        memory, routine = given.memory, self.routine(setting, given.memory, given.build)
        conversion = self.conversion(setting, routine, given.operands[0].precision)
        routine = casting_addresses(routine, memory, conversion)
        output = memory.empty(conversion.output.shape, conversion.output.new.precision)
        workspace = memory.zeros((routine.workspace_bytes,), "int8")
        call = partial(routine.call, 0, *(array.address for array in (workspace, output, *given.operands)))
        return Run(call, lambda _: output, keeps=(workspace, *given.operands))

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """The few lines that matter, for the short answer. Empty where they would not be few."""
        return ()

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """The template gets the workload's parameters, and as tags the setting and the device's kind."""
        stored = stored_as(setting.precision)
        values = self.workload.to_dict() | {
            "shape": self.workload.shape,
            "dtype": PRECISIONS[stored].type_name,
            "numpy_type": STORAGE_TYPES.get(stored),
            "cpp_type": stored in CUDA_TYPES and CUDA_TYPES[stored].cpp,
            "ordinal": ordinal(self.device),
            "checked_range": range_of("fp16") if stored == "fp16" else None,
        }
        tags = [setting.precision, *map(str, setting.options), self.device.kind]
        return Snippet(f"{self.template}.{'cu' if language == 'cpp' else 'py'}", tags, values)


class ImageFilterRunner(Runner[Conv2d]):
    """For libraries that filter one channel, and know nothing of a network's convolutions."""

    family = "conv2d"

    @classmethod
    def handles(cls, workload: Conv2d) -> bool:
        return workload.is_image_filter

    def snippet(self, setting: Setting, language: str) -> Snippet:
        height, width = self.workload.shape
        return super().snippet(setting, language).adding(height=height, width=width)


class Quirks(NamedTuple):
    """What the general rules need to know of a library."""

    promotes_float16: bool = False  # Its FFT takes float16, and silently widens it.
    ignores_half_hardware: bool = False
    calls_cudnn: bool = False
    int8_falls_back: bool = False  # It does not refuse INT8 on a GPU that lacks it.
    int8_multiple: int = 4  # Of N and K in a product, on a GPU.
    int8_rows_above: int = 0


class TypeNames(NamedTuple):
    """For `Advice.dtype`: the names of an array library's types, by precision."""

    module: str
    real: Mapping[str, str]
    complex: Mapping[str, str]


class Applier(NamedTuple):
    """For `Advice.apply`."""

    can_apply: Callable[[Setting, bool], bool]  # Given whether a trial has built it.
    apply: Callable[[Any, Setting, str | None, bool], Any]  # Given the device's id, and whether it trains.


class Library(NamedTuple):
    name: str
    title: str
    kinds: tuple[str, ...]
    locate: Callable[[], Installation | None]  # Runs in the worker.
    install_command: Callable[[Device], str]
    runners: tuple[type[Runner[Any]], ...]
    direct: bool = False  # Called through its C interface, so trying it needs no slow import.
    heavy: bool = False  # Installing it takes hundreds of megabytes.
    release: Callable[[], None] = lambda: None  # Gives back device memory that the library has pooled.
    sees: Callable[[Device], bool] = lambda device: True  # False for one of its kinds that it cannot reach.
    quirks: Quirks = Quirks()
    array_types: TypeNames | None = None
    adapter: type[ArrayAdapter] | None = None  # If callers may hand over its arrays.
    applier: Applier | None = None

    def offers(self, workload: Workload) -> bool:
        return any(runner.family == workload.family and runner.handles(workload) for runner in self.runners)

    def runner(self, workload: Workload, device: Device) -> Runner[Any]:
        kinds = [runner for runner in self.runners if runner.family == workload.family]
        kind = next((runner for runner in kinds if runner.handles(workload)), kinds[0])
        return kind(self.name, workload, device)
