"""What a worker is asked to tune, and what it reports."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from precadvisor.core.devices import Device
from precadvisor.core.results import Candidate, Finding, Step
from precadvisor.core.setting import Setting
from precadvisor.workloads.metric import Metric
from precadvisor.workloads.question import Question


class Job(NamedTuple):
    kind: str  # "function", "module", "onnx", or "name" for what the worker imports.
    target: Any  # A pickle, a file's path, or `file.py:name`.
    samples: bytes  # A pickled list, as its tensors may need an import.
    folders: tuple[str, ...]  # The app's own, which its code may import from.
    tolerance: float
    metric: Metric
    device: Device
    at_hand: bool  # False for a device that is only named. The arithmetic is then imitated on the host.
    precisions: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    banned: tuple[str, ...] = ()
    seconds: float = 0


class ValueRange(NamedTuple):
    """The magnitudes of a step's values, less zeros and infinities."""

    largest: float = 0
    typical: float = 0  # The median.
    smallest: float = 0  # The first percentile.
    offset: float = 0  # The mean, if it dwarfs the differences between the values.


class Row(NamedTuple):
    """A step as it is shown."""

    step: Step
    text: str  # The user's line, or the kind of layer.
    spread: ValueRange


class Fault(NamedTuple):
    """The step that is most to blame in one precision."""

    precision: str
    step: str
    problem: str
    finding: Finding


class Tried(NamedTuple):
    setting: Setting
    error: float | None  # None if the output is not finite.
    accurate: bool
    rows: tuple[Row, ...] = ()
    seconds: float | None = None
    spread: float | None = None
    failure: str | None = None
    original: bool = False
    source: str | None = None  # Of a function, with its casts.
    pays: bool = True  # Whether the device and the library can gain from its precision.
    raced: Candidate | None = None  # What the race of runtimes found.


class FunctionGlobals(NamedTuple):
    """What a function's rewritten source needs in order to run."""

    name: str
    header: str  # Imports and plain constants.
    pickled: bytes  # The other global values, by name.
    archive: bytes  # The arrays among them, as a .npz file.
    loaders: Mapping[str, str]  # For each of those, the expression that reads it from `arrays`.
    objects: tuple[str, ...]  # The names of the rest, which no file of ours can hold.
    prelude: str  # For the snippet: the header, with a comment that names the other values.


class ModelNeeds(NamedTuple):
    """The question for the race of runtimes, or else the module itself."""

    question: Question | None
    pickled: bytes = b""
    method: str = "forward"
    stock_class: str | None = None  # Its name, if transformers can save and load it.


class Report(NamedTuple):
    name: str
    kind: str
    shape: tuple[int, ...]  # Of the first array that it is given.
    tried: tuple[Tried, ...]  # The first is the target as it stands.
    faults: tuple[Fault, ...]
    findings: tuple[Finding, ...]
    reference: str  # The precision that errors are against.
    complete: bool
    needs: FunctionGlobals | ModelNeeds | None  # What the result is made from. Only the first report has it.
