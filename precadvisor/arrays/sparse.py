"""The array adapter for SciPy's sparse matrices, which only `tune` takes."""

from typing import Any

from precadvisor.arrays.adapter import ArrayAdapter

_FORMATS = ("csr", "csc", "coo", "dia", "bsr")  # These keep their values in one array.


class SparseAdapter(ArrayAdapter):
    """Sparse matrices have NumPy's dtypes and casts, so their `module` is NumPy. They stay sparse."""

    is_container = True

    @classmethod
    def is_array_class(cls, kind: type) -> bool:
        """Return False, as a sparse matrix is never a dense array."""
        return False

    @classmethod
    def can_trace(cls, kind: type) -> bool:
        """Return whether the class is a scipy.sparse matrix or array."""
        return hasattr(kind, "tocsr") and any(b.__module__.startswith("scipy.sparse") for b in kind.__mro__)

    def to_host(self, x: Any) -> Any:
        """Return the sparse matrix's explicitly stored entries as a flat NumPy array, in row order."""
        rows = x.tocsr(copy=True)
        rows.sum_duplicates()
        return rows.data

    def stored_values(self, x: Any) -> Any:
        """Return the dense array of the matrix's explicitly stored entries."""
        return x.data if x.format in _FORMATS else x.tocsr().data

    def copy(self, x: Any) -> Any:
        return x.copy()

    def overwrite(self, x: Any, values: Any) -> None:
        """Replace the matrix's entries and sparsity pattern in place by a copy of those of `values`."""
        vars(x).update(vars(values.copy()))
