"""What a worker reports about a target that it has tuned."""

from collections.abc import Mapping
from typing import NamedTuple

from precadvisor.core.results import Finding, Step
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Trial
from precadvisor.tuning.functions.program import Definition
from precadvisor.tuning.ranges import ValueRange
from precadvisor.workloads.metric import Metric
from precadvisor.workloads.question import Question


class MatrixCall(NamedTuple):
    """An operation of the original on a real M×K matrix, and a vector or a matrix with N columns."""

    verb: str
    precision: str
    m: int
    n: int
    k: int


class StepDetail(NamedTuple):
    """A step, with what the terminal and the page show beside it."""

    step: Step
    text: str  # The user's line, or the kind of layer.
    value_range: ValueRange
    matrix_calls: tuple[MatrixCall, ...] = ()


class Diagnosis(NamedTuple):
    """The step that is most to blame for the error in one precision."""

    precision: str
    step: str
    problem: str
    finding: Finding
    is_about_the_result: bool = False  # Whether the type that is returned is itself too narrow.


class Proposal(NamedTuple):
    """A setting that the search puts forward, with its trial."""

    setting: Setting
    trial: Trial  # It has no time if the device is only named, or if the race of runtimes will time it.
    accurate: bool  # Whether the trial leaves enough room under the tolerance for other inputs.
    may_gain: bool = True  # Whether the device and the library can be faster in its precision.
    source: str | None = None  # For a function, its source with the casts.
    steps: tuple[StepDetail, ...] = ()
    objection: str | None = None  # Why it is ruled out, whatever its error on the samples.
    is_widest: bool = False


class Verified(NamedTuple):
    """What a function's samples had in common, and what the function changed in them."""

    types: frozenset[tuple[str, ...]]  # The path and the type of each array or object that any had.
    always: frozenset[tuple[str, ...]]  # Those that all had.
    written: frozenset[str]  # The paths of the arrays and containers that it writes to.
    has_effects: bool  # Whether it changes anything at all, be it only a random generator.
    rounds: int  # Of its `while` loops.


class FunctionGlobals(NamedTuple):
    """What a function's rewritten source needs in order to run."""

    name: str
    one_step: str | None  # Why it was tuned as one step, if it was.
    imports: tuple[str, ...]
    aliases: Mapping[str, str]  # The names that casts use for modules, by module.
    constants: tuple[str, ...]  # The statements that define its plain constants.
    comment: str  # It says what the source was verified for, and names the other globals.
    verified: Verified
    program: bytes  # Pickled, if the caller gave only its name.
    archive: bytes  # The arrays among them, as a .npz file.
    loaders: Mapping[str, str]  # For each of those, the expression that reads it from `_arrays`.
    modules: tuple[str, ...]  # The libraries that those expressions use.
    objects: tuple[str, ...]  # The names of the remaining values, which no saved file can hold.
    definitions: tuple[Definition, ...]  # The source before any cast, with where it came from.


class ModelSource(NamedTuple):
    """A tuned model: as a question for the race of runtimes if that can take it, or else pickled."""

    question: Question | None
    pickled: bytes = b""
    method: str = "forward"
    stock_class: str | None = None  # Its class's name, if transformers can save and load it.


class TuningReport(NamedTuple):
    """All that the search has found so far."""

    name: str
    kind: str
    shape: tuple[int, ...]  # Of the largest array in the first sample.
    proposals: tuple[Proposal, ...]  # The first is the original.
    diagnoses: tuple[Diagnosis, ...]
    findings: tuple[Finding, ...]
    reference: str  # The precision that errors are measured against.
    complete: bool
    context: FunctionGlobals | ModelSource | None  # What the result is built from. Only the first has it.
    tolerance: float  # This and the metric may be defaults that depend on the target.
    metric: Metric
    # Timed side by side: the original on the samples, and on arguments that are kept in FP32.
    on_fp32_arguments: tuple[Trial, Trial] | None = None
