"""SciPy's functions that really compute in FP32, in place of NumPy's.

numpy.linalg computes in FP64 whatever it is given, and numpy.fft gains little or nothing from FP32.
"""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np


class DropIn(NamedTuple):
    """A function that takes the place of NumPy's, for calls with no other arguments than these."""

    module: str
    name: str
    most_positional: int
    keywords: tuple[str, ...] = ()
    added: Mapping[str, object] = {}  # The keywords that give it NumPy's meaning.

    @property
    def function(self) -> Any:
        """The SciPy function that replaces NumPy's, imported on demand."""
        return getattr(import_module(self.module), self.name)


def _linalg(name: str, most_positional: int, *keywords: str, **added: object) -> DropIn:
    """Describe a scipy.linalg function that replaces NumPy's, with `check_finite=False` and `added` passed.

    It serves only calls with at most `most_positional` arguments, and no other keywords than `keywords`.
    """
    return DropIn("scipy.linalg", name, most_positional, keywords, {**added, "check_finite": False})


_FFTS = [f"{kind}{size}" for kind in ("fft", "ifft", "rfft", "irfft") for size in ("", "2", "n")]
_DROP_INS = [
    *(DropIn("scipy.fft", name, 4, ("n", "s", "axis", "axes", "norm")) for name in _FFTS),
    _linalg("solve", 2),
    _linalg("inv", 1),
    _linalg("det", 1),
    _linalg("cholesky", 1, lower=True),
    _linalg("eigh", 1, driver="evd"),
    _linalg("eigvalsh", 1, driver="evd"),
    _linalg("svd", 3, "full_matrices", "compute_uv"),
    _linalg("svdvals", 1),
    _linalg("qr", 1, mode="economic"),
]
_BY_FUNCTION = {
    id(own): each
    for each in _DROP_INS
    if (own := getattr(getattr(np, each.module.removeprefix("scipy.")), each.name, None))
}
_IN_FP64 = {each.name for each in _DROP_INS} | {"lstsq", "pinv", "eig", "eigvals", "slogdet"}


def drop_in_for(function: object, positional: int, keywords: Sequence[str]) -> DropIn | None:
    """Return the SciPy function that does this numpy.fft or numpy.linalg call in true FP32, or None.

    `positional` is the call's number of positional arguments.
    """
    found = _BY_FUNCTION.get(id(function))
    fits = found and 0 < positional <= found.most_positional and set(keywords) <= set(found.keywords)
    return found if fits else None


def computes_in_fp64(function: object) -> bool:
    """Return whether a function widens its FP32 operands, and only rounds its result."""
    name = getattr(function, "__name__", "")
    return name in _IN_FP64 and getattr(np.linalg, name, None) is function
