"""The array adapter for SciPy's sparse matrices, which only `tune` takes."""

from typing import Any

from precadvisor.arrays.adapter import ArrayAdapter

_FORMATS = ("csr", "csc", "coo", "dia", "bsr")  # These keep their values in one array.


class SparseAdapter(ArrayAdapter):
    """Sparse matrices have NumPy's dtypes and casts, so their `module` is NumPy."""

    @classmethod
    def is_array_class(cls, kind: type) -> bool:
        return False

    @classmethod
    def can_trace(cls, value: object) -> bool:
        from_scipy = any(base.__module__.startswith("scipy.sparse") for base in type(value).__mro__)
        return from_scipy and getattr(value, "format", None) in _FORMATS

    def to_host(self, x: Any) -> Any:
        return x.toarray()

    def stored_values(self, x: Any) -> Any:
        return x.data

    def load_source(self, x: Any, expression: str) -> str | None:
        return None
