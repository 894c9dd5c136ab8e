"""What a library's file provides: where it is, what it offers, how to build and run it, and its snippet."""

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

    def build_key(self, setting: Setting, data: object) -> object:
        """What a build depends on, as JSON; `data` stands for the operands. None if there is none to make."""
        return None

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Fills the folder, which is kept. A direct library gets no operands unless it searches."""

    def prepare(self, setting: Setting, given: TrialInputs) -> Run:
        """Return the call that a trial times, bound to the trial's operands."""
        raise NotImplementedError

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
