"""A validated question, and the parsing of its workload."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from precadvisor.core.errors import BadInput
from precadvisor.core.setting import Setting
from precadvisor.core.trial import GRADIENT_TOLERANCE
from precadvisor.core.units import format_shape, join_words, quote
from precadvisor.workloads import WORKLOADS
from precadvisor.workloads.base import Shape, Workload
from precadvisor.workloads.fields import FIELDS, parse_one_of
from precadvisor.workloads.metric import GRADIENTS, TEXT_METRICS, Metric
from precadvisor.workloads.network import Network
from precadvisor.workloads.sample import Sample
from precadvisor.workloads.values import parse_size, split_shape

DEFAULT_TOLERANCE = 1e-2
FP64_TOLERANCE = 1e-5  # Whoever keeps data in FP64 wants more than two digits.
DEFAULT_TIMEOUT: float = FIELDS["timeout"].default
LARGEST_MEMORY = 2**44  # 17.6 TB in FP32: over fifty times the largest GPU's memory.
# What other libraries call them.
_FUNCTION_NAMES = {
    "fft": "fft1d",
    "fft2": "fft2d",
    "fft3": "fft3d",
    "matmul": "gemm",
    "mm": "gemm",
    "bmm": "gemm",
    "sdpa": "attention",
    "gesv": "solve",
    "linalg.solve": "solve",
}


class Question(NamedTuple):
    """A workload, with the device, constraints and options that the user asked about."""

    workload: Workload
    device: str = FIELDS["device"].default
    libraries: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ()
    given_tolerance: float | None = None
    max_abs: float | None = None
    sample: Sample = ()
    language: str = FIELDS["language"].default
    data_on: str = FIELDS["data_on"].default
    effort: str = FIELDS["effort"].default
    timeout: float = DEFAULT_TIMEOUT
    refresh: bool = False
    banned: tuple[str, ...] = ()  # Precisions and libraries, by the config file.
    metric: Metric | None = None  # If the user gave one.
    more_samples: tuple[Sample, ...] = ()  # A model is timed on `sample`, and judged on these too.
    original: Setting | None = None  # From `tune`: the model as the user has it, which is then the baseline.
    proposed: tuple[Setting, ...] = ()  # From `tune`: settings to try that no library lists by itself.
    dtype: str | None = None  # The precision of the caller's arrays, for a single operation.
    only: tuple[Setting, ...] = ()  # From `run`: the settings that a patch can express. No other is tried.

    @property
    def tolerance(self) -> float:
        """The largest acceptable error: the user's, or else the default for their arrays' type."""
        if self.judged_by == GRADIENTS:
            return GRADIENT_TOLERANCE
        return self.given_tolerance or (FP64_TOLERANCE if self.dtype == "fp64" else DEFAULT_TOLERANCE)

    @property
    def judged_by(self) -> Metric:
        """The error metric: the user's, or else the one that suits the model's task, or else L2."""
        if isinstance(self.workload, Network) and (held := self.workload.model.held):
            return self.metric or held.metric
        trains = (
            isinstance(self.workload, Network) and self.workload.training and self.workload.model.has_weights
        )
        if trains and not (self.metric or self.given_tolerance):
            return GRADIENTS
        makes_text = isinstance(self.workload, Network) and self.workload.structure
        return self.metric or (TEXT_METRICS[0] if makes_text else Metric())


def workload_named(name: object) -> type[Workload]:
    """Return the workload class for a name, also accepting other libraries' names such as "matmul"."""
    spellings = {known.replace("-", ""): known for known in WORKLOADS} | _FUNCTION_NAMES
    typed = spellings.get(re.sub(r"[ _-]", "", str(name).lower()), name)
    try:
        return WORKLOADS[parse_one_of("workload", typed, WORKLOADS)]
    except BadInput as error:
        raise BadInput(_not_a_workload(name, error)) from None


def _not_a_workload(name: object, error: BadInput) -> str:
    """Say what to give in place of an unknown workload, which may be a model."""
    from precadvisor.workloads.models.named import find_known

    if hasattr(name, "forward"):
        return f"a {type(name).__name__} is a model, and not a workload; give it as model="
    if known := find_known(str(name)):
        return f"{quote(name)} is a model, and not a workload; give --model {known.name}"
    return f"{error}. For any other work, put it in a function and use tune"


def operand_count(kind: type[Workload]) -> int:
    """Return how many arrays an operation takes, or 0 for a model, which takes any number."""
    return 0 if kind.free_form_sample else len(kind(kind.default_shape).operand_shapes)


def parse_workload(name: object, parameters: Mapping[str, object], sample: Sample = ()) -> Workload:
    """Build a workload from its name and parameters, or raise `BadInput`. None counts as not given."""
    kind = workload_named(name)
    own = {field.name: FIELDS[field.name] for field in fields(kind)}
    chosen: dict[str, Any] = {}
    for key, value in parameters.items():
        if value is None or (value is False and key not in own):
            continue
        if key not in own:
            accepted = join_words(field.flag for field in own.values())
            raise BadInput(
                f"{kind.name} has no parameter {quote(key.replace('_', '-'))}; it takes {accepted}"
            )
        chosen[key] = parse_shape(value, kind) if key == "shape" else own[key].parse(value)
    workload = kind.create(chosen, sample)
    if workload.memory("fp32") > LARGEST_MEMORY:
        raise BadInput(f"{workload.describe()} is too large; its arrays may take up to 17.6 TB in fp32")
    if not kind.free_form_sample:
        _check_sample_fits(workload, sample)
    return workload


def _check_sample_fits(workload: Workload, sample: Sample) -> None:
    """Raise `BadInput` unless the sample matches the workload in everything but the batch size."""
    if len(sample) > len(workload.operand_shapes):
        raise BadInput(
            f"{workload.name} takes at most {len(workload.operand_shapes)} arrays, not {len(sample)}"
        )
    if not sample:
        return
    if any(operand.is_complex for operand in sample) and not workload.complex_input:
        raise BadInput(f"the sample is complex, but {workload.describe()} takes real values")
    for name, implied in workload.parameters_of_sample([operand.shape for operand in sample]).items():
        given = getattr(workload, name)
        if name == "shape":
            implied, given = format_shape(_filled_in(implied, given)), format_shape(given)
        if name != "batch" and implied != given:
            flag = name.replace("_", "-")
            raise BadInput(f"the sample implies {flag} {implied}, not {given}; leave {flag} out")


def _filled_in(implied: Iterable[int | None], fallback: Iterable[int]) -> Shape:
    """Fill in a shape's unknown sizes from `fallback`."""
    return tuple(size or other for size, other in zip(implied, fallback, strict=True))


def parse_shape(value: object, kind: type[Workload]) -> Shape:
    """Parse a shape for this kind of workload, expanding a single size to a square if it allows that."""
    rank, example = len(kind.default_shape), "x".join(map(str, kind.default_shape))
    sizes = split_shape(value, rank)
    if len(sizes) == 1 and kind.can_be_square:
        sizes *= rank
    if len(sizes) != rank:
        commas = "; commas separate sizes" if isinstance(value, str) and re.search(r"\d,\d{3}", value) else ""
        raise BadInput(
            f"the shape of {kind.name} is {kind.shape_meaning}, such as {example}, not {quote(value)}{commas}"
        )
    return tuple(parse_size(f"each size in a shape such as {example}", size) for size in sizes)
