"""The interface of a library: where it is, what it offers, how to build and run it, and its snippet."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple

from precadvisor.arrays.adapter import ArrayAdapter
from precadvisor.backends import backend_of
from precadvisor.backends.arrays import STORAGE_TYPES, Array
from precadvisor.backends.memory import Memory
from precadvisor.core.devices import Device
from precadvisor.core.precisions import PRECISIONS, QUANTISED, range_of, stored_as
from precadvisor.core.setting import Option, Setting
from precadvisor.core.trial import Installation
from precadvisor.core.units import version_numbers
from precadvisor.runners.nvidia import CUDA_TYPES, ordinal
from precadvisor.runners.rule import Rule
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.base import W, Workload


class TrialInputs(NamedTuple):
    """The operands, memory and build that a runner needs to run one setting."""

    operands: Sequence[Any]  # An operation's are Arrays. A model's are (name or None, NumPy array).
    memory: Memory
    build: Path = Path()  # The folder that `build` filled.
    data_on: str = "device"
    metric: str | None = None  # The name of what a model's outputs are judged by, if they are.


class Run(NamedTuple):
    """A setting that is ready to be timed and checked."""

    call: Callable[[], Any]  # What is timed: one warm call.
    # Turns a result into an operation's row-major Array, or a model's list of NumPy arrays. It is not timed.
    output: Callable[[Any], Any]
    # Sets the library's global switches before each burst of calls, as rivals take turns. It is not timed.
    activate: Callable[[], None] = lambda: None
    keeps: Sequence[Array] = ()  # Arrays that `call` knows only by address, other than the operands.
    checked_call: Callable[[], Any] | None = None  # Gives the result to check, where `call` does not.
    evaluate: Callable[[Sequence[Any]], Any] | None = None  # A model's result for other operands.
    first_overflow: Callable[[], str | None] = lambda: None  # Names the first step that is not finite.
    # A training step's `Gradients` for some operands, and its `GradientReference` for each of several.
    gradients: Callable[[Any], Any] | None = None
    reference_gradients: Callable[[Any], Sequence[Any]] | None = None
    peak_bytes: Callable[[], int] | None = None  # Where the library counts its own memory, up to now.
    remark: str | None = None  # What the library says that it really runs.


class Runner(Generic[W]):
    """The base class for running one workload with one library on one device.

    `OperationRunner` and `NetworkRunner` extend it. Heavy imports belong inside its methods.
    """

    family: ClassVar[str]
    precisions: ClassVar[tuple[str, ...]] = ("fp64", "fp32")
    template: ClassVar[str]  # The file in snippets/, without its extensions.
    languages: ClassVar[tuple[str, ...]] = ("python",)
    candidate_rules: ClassVar[tuple[Rule, ...]] = ()  # Each takes the runner and one of its settings.
    answer_rules: ClassVar[tuple[Rule, ...]] = ()  # Each takes the runner and the `Outcome`.

    def __init__(self, library: str, workload: W, device: Device) -> None:
        self.library, self.workload, self.device = library, workload, device
        self.on_accelerator = backend_of(device).accelerator
        self.version: str | None = None  # The installed version. It is not set in a worker.

    def older_than(self, version: str) -> bool:
        """Return whether the installed version is older than this one. An unknown version is not."""
        installed = version_numbers(self.version or "")
        return bool(installed) and installed < version_numbers(version)

    @classmethod
    def handles(cls, workload: W) -> bool:
        """Return whether the library supports this form of the workload at all."""
        return True

    def setting(self, precision: str, *options: Option | None) -> Setting:
        """Return this library's setting with that precision and those options. None is skipped."""
        return Setting(self.library, precision, tuple(filter(None, options)))

    def settings(self) -> Sequence[Setting]:
        """Return every setting that the library offers. Rules then drop those that cannot work here."""
        return [self.setting(precision) for precision in self.precisions]

    def default(self) -> Setting:
        """Return the setting that a user gets without asking for any."""
        return self.setting("fp32")

    def references(self) -> Sequence[Setting]:
        """Return the settings that are accurate enough for the others to be compared with."""
        return [setting for setting in self.settings() if setting.precision == "fp64"]

    def can_try(self, setting: Setting) -> bool:
        """Return whether the setting can be benchmarked. If not, its time and error are only estimated."""
        return True

    def needs_trial(self, setting: Setting) -> bool:
        """Return whether the setting must be run to know that it works, so is never just estimated."""
        return False

    def improved(self, setting: Setting) -> Setting | None:
        """Return a setting with the same results that is never slower, to benchmark instead, or None."""
        return None

    def is_plain_cast(self, setting: Setting) -> bool:
        """Return whether a caller gets this setting by changing the type of its arrays, and nothing else."""
        if setting.precision in ("fp32", "tf32"):
            return setting == self.default()
        return setting.options == self.default().options and setting.precision not in QUANTISED

    def expected_error(self, setting: Setting) -> float:
        """Return the relative error to assume for the setting where none was measured."""
        return self.workload.expected_error(setting.precision)

    @property
    def safe_max_abs(self) -> float:
        """The largest input magnitude that cannot overflow in this library's FP16."""
        return self.workload.safe_max_abs

    def build_key(self, setting: Setting, data: object) -> object:
        """Return the cache key for what `build` compiles or converts, as JSON, or None if nothing is built.

        `data` identifies the operands, for builds that depend on them.
        """
        return None

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Compile or convert what the setting needs into the folder, which is cached.

        A model gets its calibration inputs as `operands`. A library that is called through its C API, such as
        cuFFT, gets none unless it times its kernels.
        """

    def prepare(self, setting: Setting, given: TrialInputs) -> Run:
        """Return the call to benchmark for the setting, bound to the test inputs in `given`."""
        raise NotImplementedError

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return a few lines of code that apply the setting, or none if it would take more than a few."""
        return ()

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return a complete program that runs the setting.

        The template gets the workload's parameters as values, and the setting and the device's kind as tags.
        """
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


class Quirks(NamedTuple):
    """The peculiarities of a library that the general rules need to know."""

    promotes_float16: bool = False  # Its FFT takes float16, and silently widens it.
    ignores_half_hardware: bool = False
    calls_cudnn: bool = False
    int8_falls_back: bool = False  # It does not refuse INT8 on a GPU that lacks it.
    int8_multiple: int = 4  # On a GPU, an INT8 product's N and K must be multiples of this.
    int8_rows_above: int = 0


class TypeNames(NamedTuple):
    """The names of an array library's dtypes by precision, for `Advice.dtype`."""

    module: str
    real: Mapping[str, str]
    complex: Mapping[str, str]


class Applier(NamedTuple):
    """A library's functions behind `Advice.apply`."""

    can_apply: Callable[[Setting, bool, bool], bool]  # Takes (setting, whether a trial built it, training).
    apply: Callable[[Any, Setting, str | None, bool], Any]  # Takes (model, setting, device, training).


class Library(NamedTuple):
    """A library that can be advised on: how to find and install it, and its runners."""

    name: str
    title: str
    kinds: tuple[str, ...]
    locate: Callable[[], Installation | None]  # Runs in the worker.
    install_command: Callable[[Device], str]
    runners: tuple[type[Runner[Any]], ...]
    direct: bool = False  # Called through its C interface, so trying it needs no slow import.
    heavy: bool = False  # Installing it takes hundreds of megabytes.
    release: Callable[[], None] = lambda: None  # Gives back device memory that the library has pooled.
    sees: Callable[[Device], bool] = lambda device: True  # Whether it can use this device of its `kinds`.
    quirks: Quirks = Quirks()
    array_types: TypeNames | None = None
    adapter: type[ArrayAdapter] | None = None  # If callers may hand over its arrays.
    applier: Applier | None = None

    def offers(self, workload: Workload) -> bool:
        """Return whether any of the library's runners supports the workload."""
        return any(runner.family == workload.family and runner.handles(workload) for runner in self.runners)

    def runner(self, workload: Workload, device: Device) -> Runner[Any]:
        """Return a new runner for the workload on the device."""
        kinds = [runner for runner in self.runners if runner.family == workload.family]
        kind = next((runner for runner in kinds if runner.handles(workload)), kinds[0])
        return kind(self.name, workload, device)
