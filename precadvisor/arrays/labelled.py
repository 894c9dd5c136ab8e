"""The array adapters for pandas and xarray, which only `tune` takes.

Both have NumPy's dtypes and casts, so their `module` is NumPy.
"""

import sys
from typing import Any

from precadvisor.arrays.adapter import ArrayAdapter


def _is_one_of(kind: type, module: str, *names: str) -> bool:
    """Return whether a class is one of a module's. The module is not imported."""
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
        return False

    @classmethod
    def can_trace(cls, kind: type) -> bool:
        return _is_one_of(kind, "pandas", "Series", "DataFrame")

    def dtype_of(self, x: Any) -> Any:
        return _common_dtype([x.dtype] if x.ndim == 1 else list(x.dtypes))

    def columns(self, x: Any) -> list[tuple[Any, Any]] | None:
        return list(x.items()) if x.ndim == 2 else None

    def to_host(self, x: Any) -> Any:
        return x.to_numpy()

    def stored_values(self, x: Any) -> Any:
        return x.to_numpy()

    def base(self, x: Any) -> object:
        return None

    def copy(self, x: Any) -> Any:
        return x.copy()

    def overwrite(self, x: Any, values: Any) -> None:
        x.__init__(values.copy())  # Columns may have come or gone.


class XarrayAdapter(ArrayAdapter):
    """A DataArray is an array, and so is a Dataset whose variables all have one dtype."""

    is_container = True

    @classmethod
    def is_array_class(cls, kind: type) -> bool:
        return False

    @classmethod
    def can_trace(cls, kind: type) -> bool:
        return _is_one_of(kind, "xarray", "DataArray", "Dataset")

    def dtype_of(self, x: Any) -> Any:
        columns = self.columns(x)
        return x.dtype if columns is None else _common_dtype([column.dtype for _, column in columns])

    def columns(self, x: Any) -> list[tuple[Any, Any]] | None:
        return list(x.data_vars.items()) if hasattr(type(x), "data_vars") else None

    def to_host(self, x: Any) -> Any:
        import numpy as np

        columns = self.columns(x)
        if columns is None:
            return x.values
        return np.concatenate([each.values.ravel() for _, each in columns])

    def stored_values(self, x: Any) -> Any:
        return self.to_host(x)

    def size(self, x: Any) -> int:
        return sum(int(each.size) for _, each in self.columns(x) or [(None, x)])

    def base(self, x: Any) -> object:
        return None

    def copy(self, x: Any) -> Any:
        return x.copy(deep=True)

    def overwrite(self, x: Any, values: Any) -> None:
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
