"""The array adapters for pandas and xarray, which only `tune` takes.

Both have NumPy's dtypes and casts, so their `module` is NumPy.
"""

import sys
from typing import Any

from precadvisor.arrays.adapter import ArrayAdapter


def _is_one_of(kind: type, module: str, *names: str) -> bool:
    """Return whether `kind` is a subclass of any of the named classes of `module`, without importing it."""
    return any(issubclass(kind, getattr(sys.modules.get(module), name, ())) for name in names)


def _common_dtype(dtypes: list[Any]) -> Any:
    """Return the NumPy dtype that all of a table's columns have, or None."""
    import numpy as np

    same = dtypes and all(isinstance(each, np.dtype) and each == dtypes[0] for each in dtypes)
    return dtypes[0] if same else None


class PandasAdapter(ArrayAdapter):
    """A Series is an array, and so is a DataFrame whose columns all have one dtype."""

    is_container = True

    @classmethod
    def is_array_class(cls, kind: type) -> bool:
        """Return False, as a Series or DataFrame is never a plain dense array."""
        return False

    @classmethod
    def can_trace(cls, kind: type) -> bool:
        """Return whether the class is a pandas Series or DataFrame."""
        return _is_one_of(kind, "pandas", "Series", "DataFrame")

    def dtype_of(self, x: Any) -> Any:
        """Return the NumPy dtype that all columns share, or None."""
        return _common_dtype([x.dtype] if x.ndim == 1 else list(x.dtypes))

    def columns(self, x: Any) -> list[tuple[Any, Any]] | None:
        """Return a DataFrame's (label, column) pairs, or None for a Series."""
        return list(x.items()) if x.ndim == 2 else None

    def to_host(self, x: Any) -> Any:
        """Return the values as a NumPy array, without their labels."""
        return x.to_numpy()

    def stored_values(self, x: Any) -> Any:
        """Return the values as a NumPy array, without their labels."""
        return x.to_numpy()

    def base(self, x: Any) -> object:
        """Return None, as a pandas object is never treated as a view of another."""
        return None

    def copy(self, x: Any) -> Any:
        return x.copy()

    def overwrite(self, x: Any, values: Any) -> None:
        """Replace the contents of `x` in place, including its labels, by a copy of `values`."""
        x.__init__(values.copy())  # Columns may have come or gone.


class XarrayAdapter(ArrayAdapter):
    """A DataArray is an array, and so is a Dataset whose variables all have one dtype."""

    is_container = True

    @classmethod
    def is_array_class(cls, kind: type) -> bool:
        """Return False, as a DataArray or Dataset is never a plain dense array."""
        return False

    @classmethod
    def can_trace(cls, kind: type) -> bool:
        """Return whether the class is an xarray DataArray or Dataset."""
        return _is_one_of(kind, "xarray", "DataArray", "Dataset")

    def dtype_of(self, x: Any) -> Any:
        """Return a DataArray's dtype, or the one that all of a Dataset's variables share, or None."""
        columns = self.columns(x)
        return x.dtype if columns is None else _common_dtype([column.dtype for _, column in columns])

    def columns(self, x: Any) -> list[tuple[Any, Any]] | None:
        """Return a Dataset's (name, variable) pairs, or None for a DataArray."""
        return list(x.data_vars.items()) if hasattr(type(x), "data_vars") else None

    def to_host(self, x: Any) -> Any:
        """Return the values as a NumPy array. A Dataset's variables are flattened and joined."""
        import numpy as np

        columns = self.columns(x)
        if columns is None:
            return x.values
        return np.concatenate([each.values.ravel() for _, each in columns])

    def stored_values(self, x: Any) -> Any:
        """Return the values as a NumPy array, as `to_host` does."""
        return self.to_host(x)

    def size(self, x: Any) -> int:
        """Return the number of values, over all of a Dataset's variables."""
        return sum(int(each.size) for _, each in self.columns(x) or [(None, x)])

    def base(self, x: Any) -> object:
        """Return None, as an xarray object is never treated as a view of another."""
        return None

    def copy(self, x: Any) -> Any:
        return x.copy(deep=True)

    def overwrite(self, x: Any, values: Any) -> None:
        """Copy `values` into `x` in place, adding or removing a Dataset's variables to match."""
        if self.columns(x) is None:
            x.values[...] = values.values
            return
        for name in set(x.data_vars) - set(values.data_vars):
            del x[name]
        for name, column in values.data_vars.items():
            if name in x and x[name].dtype == column.dtype and x[name].shape == column.shape:
                x[name].values[...] = column.values
            else:
                x[name] = column.copy(deep=True)
