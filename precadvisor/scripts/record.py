"""What was seen of a script's run. Its process writes this to a private folder, beside the captures."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from precadvisor.scripts.source import Span

if TYPE_CHECKING:
    from precadvisor.arrays.adapter import ArrayAdapter

RECORD_FILE = "record.pickle"
Line = tuple[str, int]  # A file, and a line's number.
Stack = tuple[Line, ...]  # The user's lines that were running, the outermost first.
IMPORTING, WAITING, PLOTTING = "importing modules", "waiting", "plotting"
FUNCTION, INFERENCE, TRAINING = "function", "inference", "training"  # How a region is replayed.
OPTIMIZER = "(optimizer)"  # Among the values of a training step: its class and its settings.
PROMOTION, TF32 = "promotion", "tf32-in-use"
NAN, INFINITY = "NaN", "an infinity"
_tally: Any = partial(defaultdict, float)


class Capture(NamedTuple):
    """The values that one run of a region started from, in a file."""

    path: str
    size: int
    run: int  # Which of the region's runs it was, from 1.
    seconds: float
    parameters: tuple[str, ...]  # The variables that hold data, and not code.
    place: str  # The device that its arrays are on.
    overlapping: bool  # Whether two of its arrays share memory, which their copies do not.
    round_seconds: dict[int, float]  # Of the region's own loops, by their lines.
    gives_tensor: bool = False  # For a module's call: whether its result is one floating-point tensor.
    weights: int = 0  # For a module's call: a number that changes when its weights do.
    callee: str = ""  # For a module's call: the expression for the module.


@dataclass
class RegionRecord:
    """What was seen of one region."""

    captures: list[Capture] = field(default_factory=list)
    signatures: set[tuple[str, ...]] = field(default_factory=set)  # The types of its inputs.
    problem: str | None = None  # Why it could not be captured.

    @property
    def largest_first(self) -> list[Capture]:
        """The snapshots of the code region's inputs, largest first, and among similar sizes latest first."""
        return sorted(self.captures, key=lambda each: (each.size // 4096, each.run), reverse=True)

    @property
    def obstacle(self) -> str | None:
        """Why the code region has no snapshot of its inputs to be re-run from, or None if it has one."""
        if self.problem or self.captures:
            return self.problem
        return "none of its calls could be captured in the time allowed for that"


class Types(NamedTuple):
    """The arithmetic of one statement."""

    precision: str
    adapter: "type[ArrayAdapter]"
    place: str


class NotFinite(NamedTuple):
    """Where NaN or an infinity was first seen."""

    line: Line
    variable: str = ""
    source: str = ""  # An input that held one already, if the line only passed it on.


@dataclass
class Record:
    """All that was seen of a run."""

    # By the lines, and by what a library was doing under them.
    seconds: dict[tuple[Stack, str], float] = field(default_factory=_tally)
    # How much later a GPU finished a line's work than the line ended, less how late it was at its start.
    gpu_seconds: dict[Stack, float] = field(default_factory=_tally)
    sources: dict[str, bytes] = field(default_factory=dict)
    main_file: str | None = None
    effects: dict[Stack, str] = field(default_factory=dict)
    regions: dict[tuple[Span, str], RegionRecord] = field(default_factory=dict)  # With how it is replayed.
    types: dict[Line, Types] = field(default_factory=dict)
    opaque: set[tuple[Line, str]] = field(default_factory=set)  # Variables that get a library's object.
    float_arrays: set[tuple[Line, str]] = field(default_factory=set)  # Or an array of floats.
    thresholds: dict[Line, float] = field(default_factory=dict)  # The least that a loop waits for.
    notes: dict[tuple[str, Line], tuple[str, ...]] = field(default_factory=dict)  # By rule: what to name.
    not_finite: dict[str, NotFinite] = field(default_factory=dict)  # Under NAN and INFINITY.
    ended_at: float | None = None  # By `time.time`, if the script came to its end.
    exit_seconds: float = 0  # What Python then took to shut down, which can be a second with torch.
