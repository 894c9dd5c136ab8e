"""The one table of a question's fields. The keywords, the flags and the HTTP parameters all come from it."""

import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import HALVES, PRECISIONS, WIDE, parse_precision
from precadvisor.core.units import quote
from precadvisor.workloads import WORKLOADS
from precadvisor.workloads.fft import NORMS
from precadvisor.workloads.metric import NAMES, parse_metric
from precadvisor.workloads.values import items_of, parse_positive, parse_share, parse_size

_LANGUAGES = ("python", "cpp")
_DTYPES = (*WIDE, *HALVES)


class FieldType(NamedTuple):
    """How a field's value is typed and parsed."""

    json: Any  # Its type over HTTP. A bool is a flag with no value, and a list is a flag to repeat.
    metavar: str = "NAME"
    parse: Callable[[str, Any], Any] = lambda flag, value: value  # By default, its user parses it.
    choices: Collection[str] = ()  # For the help, and for a shell to complete.


class Field(NamedTuple):
    """One field of a question: a keyword in Python, a flag, and an HTTP parameter."""

    name: str  # Its keyword in Python.
    kind: FieldType
    help: str
    default: Any = None  # A workload's parameters have theirs in its class.
    spelling: str = ""  # The flag, if it differs from the name.
    travels: bool = True  # Whether a daemon takes it.
    local: bool = True  # Whether Python and the command line take it.

    @property
    def flag(self) -> str:
        """The name on the command line, without the leading dashes."""
        return self.spelling or self.name.replace("_", "-")

    def parse(self, value: object) -> Any:
        """Validate a value of this field, and return it in its normal form."""
        return self.kind.parse(self.flag, value)


def _parse_bool(what: str, value: object) -> bool:
    """Accept only True or False."""
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise BadInput(f"{what} must be True or False, not {quote(value)}")
    return bool(value)


def parse_one_of(what: str, value: object, choices: Iterable[str]) -> str:
    """Return the choice that `value` names, ignoring case, or raise `BadInput`."""
    name = str(value).strip().lower()
    if name not in choices:
        raise BadInput(f"unknown {what} {quote(value)}; choose from {', '.join(choices)}")
    return name


def _choice_kind(metavar: str, *choices: str) -> FieldType:
    """Build the `FieldType` of a field with a fixed set of choices."""
    return FieldType(str, metavar, partial(parse_one_of, choices=choices), choices)


def _parse_language(what: str, value: object) -> str:
    """Parse a snippet's language, accepting "c++" for "cpp"."""
    return parse_one_of(what, str(value).replace("++", "pp"), _LANGUAGES)


def _parse_dtype(what: str, value: object) -> str:
    """Parse the floating-point type of the caller's arrays."""
    return parse_one_of(what, parse_precision(value), _DTYPES)


def _parse_device(what: str, value: object) -> str:
    """Normalise a device's name. A single digit means that CUDA GPU."""
    return re.sub(r"^(\d)$", r"cuda:\1", str(value).strip())  # More digits are a product's name.


def parse_several(values: object, parse: Callable[[object], str]) -> tuple[str, ...]:
    """Parse one value, several, or a comma-separated list, keeping their order and dropping repeats."""
    parts = (part for v in items_of(values) for part in (v.split(",") if isinstance(v, str) else [v]))
    return tuple(dict.fromkeys(map(parse, parts)))


_SIZE = FieldType(int, "N", parse_size)
_SWITCH = FieldType(bool, parse=_parse_bool)
_NUMBER = FieldType(float, "X", parse_positive)
_SHARE = FieldType(float, "X", parse_share)
_NAMES = FieldType(list[str], parse=lambda _, names: parse_several(names, str))
_PRECISIONS = FieldType(list[str], "NAME", lambda _, names: parse_several(names, parse_precision), PRECISIONS)
_DEVICE = FieldType(str, "DEVICE", _parse_device)
_FILES = FieldType(list[str], "FILE.npy")
_LANGUAGE = FieldType(str, "NAME", _parse_language, _LANGUAGES)
_PLACE = _choice_kind("PLACE", "device", "host")
_LEVEL = _choice_kind("LEVEL", "estimate", "quick", "thorough")
_SECONDS = FieldType(float, "SECONDS", parse_positive)
_SHAPES = "; ".join(f"{name}: {workload.shape_meaning}" for name, workload in WORKLOADS.items())

# Each is a field of some workloads' classes.
PARAMETERS = (
    Field(
        "shape",
        FieldType(str | int | list[int], "SIZES"),
        f"Such as 2048x2048, or 2k for that square. {_SHAPES}.",
    ),
    Field("batch", _SIZE, "Items in one call. Default 1."),
    Field("real", _SWITCH, "FFTs: the input is real."),
    Field(
        "norm", _choice_kind("NAME", *NORMS), "FFTs: as in NumPy, backward (the default), ortho or forward."
    ),
    Field("complex", _SWITCH, "gemm: the matrices are complex."),
    Field("rhs", _SIZE, "solve: the number of right-hand sides. Default 1."),
    Field("condition", _NUMBER, "solve: the matrix's condition number. Default 100."),
    Field("positive_definite", _SWITCH, "solve: the matrix is symmetric and positive definite."),
    Field("in_channels", _SIZE, "conv2d. Default 1."),
    Field("out_channels", _SIZE, "conv2d. Default 1."),
    Field(
        "kernel",
        FieldType(int, "K", parse_size),
        "conv1d: the taps. Default 63. conv2d: the filter is K×K. Default 3.",
    ),
    Field("stride", _SIZE, "conv2d. Default 1."),
    Field("groups", _SIZE, "conv2d: as many as the channels for depthwise. Default 1."),
    Field("heads", _SIZE, "attention. Default 8."),
    Field("causal", _SWITCH, "attention: mask later positions."),
    Field(
        "model",
        FieldType(str, "MODEL"),
        "A name such as resnet50, an Ollama tag, an ONNX or GGUF file, or a Hugging Face folder, Hub id or "
        "config.json.",
    ),
    Field("training", _SWITCH, "cnn, transformer: a training step, not inference."),
    Field("trained_in", FieldType(str), "The precision that the model was trained in."),
)
# Each is a field of `Question`.
OPTIONS = (
    Field(
        "device",
        _DEVICE,
        "auto (the default), cpu, gpu:N, cuda:N, xpu:N, mps, a UUID, a product's name, a profile, a capture "
        "or a daemon's URL.",
        "auto",
    ),
    Field(
        "dtype",
        FieldType(str, "TYPE", _parse_dtype, _DTYPES),
        "The type of your arrays and results: {choices}. Times then include the casts.",
    ),
    Field("libraries", _NAMES, "Only these; repeatable: {choices}.", (), "library"),
    Field("precisions", _PRECISIONS, "Only these; repeatable: {choices}.", (), "precision"),
    Field("banned", _NAMES, "Precisions and libraries to leave out, beyond the config's.", (), local=False),
    Field(
        "tolerance",
        _SHARE,
        "Largest relative L2 error against FP64, such as 1e-3 or 0.1%. "
        "Default {tolerance}, or 1e-5 for fp64 arrays.",
    ),
    Field(
        "metric",
        FieldType(str, "NAME", lambda _, metric: parse_metric(metric), NAMES),
        "What the tolerance bounds, for a model with its input: {choices}. Default l2; kl for text.",
        travels=False,
    ),
    Field("max_abs", _NUMBER, "The largest magnitude among your values."),
    Field(
        "sample",
        _FILES,
        "Your own data; repeat for further operands. For a model's folder, also texts, images or WAV files.",
        spelling="input",
        travels=False,
    ),
    Field("language", _LANGUAGE, "The snippet's language: python (the default) or cpp.", "python"),
    Field(
        "data_on", _PLACE, "device (the default), or host to count the copies to and from a GPU.", "device"
    ),
    Field("effort", _LEVEL, "estimate (no trial), quick (the default) or thorough.", "quick"),
    Field(
        "timeout", _SECONDS, "Stop after this long, with the best answer so far. Default {default:g}.", 30.0
    ),
    Field(
        "refresh", FieldType(bool, parse=lambda _, on: bool(on)), "Measure again, whatever is stored.", False
    ),
)
_WORKLOAD = Field("workload", FieldType(str, choices=WORKLOADS), "{choices}. A model implies it.")
_DOWNLOAD = Field(
    "download",
    _SWITCH,
    "Fetch a Hub id that is not in the local cache. Otherwise there is no network.",
    travels=False,
)
FIELDS = {field.name: field for field in (_WORKLOAD, *PARAMETERS, _DOWNLOAD, *OPTIONS)}
