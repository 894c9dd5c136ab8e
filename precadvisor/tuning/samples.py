"""The calls that a target is tuned on."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from precadvisor.arrays.values import is_array, map_arrays
from precadvisor.core.reading import check_size
from precadvisor.tuning.input_files import ENDINGS, read_input
from precadvisor.workloads.sample import LARGEST_ARCHIVED


class SampleCall(NamedTuple):
    """The arguments of one call of the target."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    from_file: bool = False  # If so, its arrays are NumPy's, whatever the target takes.

    def pass_to(self, function: Callable[..., Any]) -> Any:
        """Call the function with these arguments, and return its result."""
        return function(*self.args, **self.kwargs)

    @property
    def values(self) -> list[Any]:
        """All the arguments, the positional ones first."""
        return [*self.args, *self.kwargs.values()]

    def with_arrays(self, change: Callable[[Any], Any]) -> "SampleCall":
        """Return the call with `change` applied to each of its arrays."""
        return SampleCall(map_arrays(self.args, change), map_arrays(self.kwargs, change))


def parse_call(sample: object) -> SampleCall:
    """Convert a sample (an array, a tuple, a dict of keywords or a file's path) to a call's arguments."""
    if isinstance(sample, os.PathLike) or (isinstance(sample, str) and sample.lower().endswith(ENDINGS)):
        return _read_call(os.path.expanduser(os.fspath(sample)))
    if isinstance(sample, Mapping) and not is_array(sample):
        return SampleCall((), {str(name): value for name, value in sample.items()})
    return SampleCall(tuple(sample) if type(sample) is tuple else (sample,), {})


def _read_call(path: str) -> SampleCall:
    """Read a call from a file. Arrays that were saved without a name are positional."""
    keywords = {name: _as_argument(values) for name, values in read_input(path).items()}
    args: list[Any] = []
    while f"arr_{len(args)}" in keywords:
        args.append(keywords.pop(f"arr_{len(args)}"))
    return SampleCall(tuple(args), keywords, from_file=True)


def _as_argument(values: Any) -> object:
    """Return a file's array in memory and in native byte order, or as a Python number if it has no axes."""
    if not isinstance(values, np.ndarray):
        return values
    check_size(values.nbytes, LARGEST_ARCHIVED, "an array to tune on")
    return np.array(values, values.dtype.newbyteorder("=")) if values.ndim else values.item()
