"""The arrays of NumPy, SciPy, CuPy and torch, alike. A library is used only if the user's code has it."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from precadvisor.core.precisions import COMPLEX_TYPES, HALVES, PRECISIONS
from precadvisor.tuning.job import ValueRange

_SKETCH_VALUES = 4096
_FLOATS = {PRECISIONS[name].type_name: name for name in ("fp64", "fp32", *HALVES)}
_COMPLEX = {type_name: name for name, type_name in COMPLEX_TYPES.items()}
MASKS_FROM = 1e30  # A mask is near its type's limit on purpose.


class Form(NamedTuple):
    library: str  # "numpy", "cupy" or "torch"
    precision: str | None  # None for whole numbers and truth values.
    is_complex: bool = False
    scalar: bool = False  # One of NumPy's, which is no array.
    promotes: bool = False  # Whole numbers so wide that NumPy would compute with them in FP64.

    @property
    def type_name(self) -> str:
        assert self.precision
        return COMPLEX_TYPES[self.precision] if self.is_complex else PRECISIONS[self.precision].type_name

    def at(self, precision: str) -> "Form":
        return self._replace(precision=precision, promotes=False)


_forms: dict[tuple[type, Any], Form | None] = {}


def form_of(value: Any) -> Form | None:
    """None for anything but an array of numbers."""
    kind = type(value)
    if not (hasattr(kind, "dtype") or kind.__module__.startswith("scipy.sparse")):
        return None
    key = kind, value.dtype
    if key not in _forms:
        _forms[key] = _new_form(value)
    return _forms[key]


def _new_form(value: Any) -> Form | None:
    homes = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    library = next((name for name in ("torch", "cupy", "numpy") if name in homes), None)
    if "scipy" in homes and getattr(value, "format", None) in ("csr", "csc", "coo", "dia", "bsr"):
        library = "numpy"
    name = str(value.dtype).removeprefix("torch.") if library == "torch" else getattr(value.dtype, "name", "")
    precision = _FLOATS.get(name) or _COMPLEX.get(name)
    if not (library and (precision or name.startswith(("int", "uint", "bool")))):
        return None
    promotes = library != "torch" and name.endswith(("int32", "int64"))
    return Form(library, precision, name in _COMPLEX, isinstance(value, np.generic), promotes)


def type_of(form: Form) -> Any:
    return getattr(sys.modules[form.library], form.type_name)


def cast(value: Any, form: Form) -> Any:
    return value.to(type_of(form)) if form.library == "torch" else value.astype(type_of(form))


def rounded(value: Any, form: Form) -> Any:
    """With the values of a half type, held in FP32, in which any library computes quickly."""
    if form.library != "torch" and form.precision == "bf16":
        import ml_dtypes

        return value.astype(ml_dtypes.bfloat16).astype("float32")
    return cast(cast(value, form), form.at("fp32"))


def count_of(value: Any) -> int:
    return int(value.numel() if hasattr(value, "numel") else value.size)


def owner_of(value: Any) -> Any:
    """The array whose memory a view shares."""
    base = getattr(value, "_base" if hasattr(value, "numel") else "base", None)
    return base if hasattr(base, "dtype") else value


def on_host(value: Any) -> Any:
    """As a NumPy array."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().resolve_conj()
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    if hasattr(value, "toarray"):
        return value.toarray()
    return value.get() if hasattr(value, "__cuda_array_interface__") else np.asarray(value)


def _values(value: Any) -> Any:
    return value.data if hasattr(value, "toarray") else value


def sketch(value: Any) -> Any:
    """A few thousand of its values, the same ones for the same shape, in FP64 on the host."""
    values = _values(value)
    if (count := count_of(values)) > _SKETCH_VALUES:
        places = np.random.default_rng(0).integers(0, count, _SKETCH_VALUES)
        values = values[tuple(np.unravel_index(places, tuple(values.shape)))]
    values = on_host(values).reshape(-1)
    return values.astype(np.result_type(values.dtype, np.float64))


def largest_of(value: Any, limit: float = math.inf) -> float:
    """The largest magnitude below the limit."""
    if isinstance(value, np.generic):
        return size if (size := abs(value.item())) < limit else 0
    if not count_of(magnitudes := abs(_values(value))):
        return 0
    if not (largest := float(magnitudes.max())) < limit:
        magnitudes = on_host(magnitudes).astype(np.float64)
        return float(magnitudes.max(where=magnitudes < limit, initial=0))
    return largest


def spread_of(value: Any, *, masks: bool = False) -> ValueRange:
    limit, some = MASKS_FROM if masks else math.inf, sketch(value)
    some = some[np.abs(some) < limit]
    if not (magnitudes := np.sort(np.abs(some[some != 0]))).size:
        return ValueRange(*[largest_of(value, limit)] * 3)
    scaled = some.real / magnitudes[-1]
    offset = scaled.mean() * magnitudes[-1] if abs(scaled.mean()) > 10 * scaled.std() > 0 else 0
    typical, smallest = (float(magnitudes[magnitudes.size // part]) for part in (2, 100))
    return ValueRange(largest_of(value, limit), typical, smallest, float(offset))


def joined(first: ValueRange, second: ValueRange) -> ValueRange:
    """Of a step that ran twice."""
    if not first.largest:
        return second
    smallest = min(first.smallest, second.smallest or math.inf)
    return first._replace(largest=max(first.largest, second.largest), smallest=smallest)


def distance(reference: Any, values: Any) -> float:
    """The relative L2 error of a sketch."""
    if reference.shape != values.shape:
        return 0
    known = np.abs(reference) < MASKS_FROM
    reference, values = reference[known], values[known]
    if not np.isfinite(values).all():
        return math.inf
    scale = np.abs(reference).max(initial=0)
    if not scale:
        return 0
    return float(np.linalg.norm((values - reference) / scale) / np.linalg.norm(reference / scale))


def leaves(value: Any) -> Iterator[Any]:
    """The arrays and numbers in a result."""
    if form_of(value) or isinstance(value, int | float | complex):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    elif dataclasses.is_dataclass(value):
        yield from leaves([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif hasattr(value, "to_numpy") and form_of(values := value.to_numpy()):
        yield values


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """With each array changed, also within plain tuples, lists and dicts."""
    if type(value) is dict:
        return {key: mapped(item, change) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(mapped(item, change) for item in value)
    return change(value) if form_of(value) else value
