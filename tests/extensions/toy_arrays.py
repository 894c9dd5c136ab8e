"""A toy array library, with the one adapter that lets `tune` work on its arrays."""

import numpy as np

from precadvisor.arrays.adapter import ArrayAdapter


class Grid:
    """An array that shares no class, and no name for casting, with NumPy's."""

    def __init__(self, cells):
        self.cells = np.asarray(cells)

    dtype = property(lambda self: self.cells.dtype.name)
    shape = property(lambda self: self.cells.shape)

    def stored_as(self, dtype):
        return Grid(self.cells.astype(dtype))

    def __getitem__(self, index):
        return Grid(self.cells[index])

    def __sub__(self, other):
        return Grid(self.cells - other.cells)


def tanh(grid):
    return Grid(np.tanh(grid.cells))


class GridAdapter(ArrayAdapter):
    module, alias, array_class = __name__, "toy", "Grid"
    promotes_like_numpy = False

    def astype(self, x, type_name):
        return x.stored_as(type_name)

    def cast_source(self, alias, type_name, *, may_match):
        return f'.stored_as("{type_name}")'

    def copy(self, x):
        return Grid(x.cells.copy())

    def overwrite(self, x, values):
        x.cells[...] = values.cells

    def size(self, x):
        return x.cells.size

    def stored_values(self, x):
        return x.cells

    def to_host(self, x):
        return x.cells
