"""Dense solves through SciPy's LAPACK. `scipy.linalg.solve` would also scan and classify the matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import blas, get_lapack_funcs, lapack

from precadvisor.runners.solvers.refinement import refine_arrays

_CACHED_VALUES = 1 << 15


def solve_general(a: Any, b: Any) -> Any:
    """Solve by LU factors, in the arrays' own type."""
    if a.ndim > 2:
        return np.stack(list(map(solve_general, a, b)))
    *_, x, info = get_lapack_funcs("gesv", (a,))(a, b)
    if info:
        raise np.linalg.LinAlgError("Singular matrix")
    return x


def solve_positive(a: Any, b: Any) -> Any:
    """Solve a symmetric system by Cholesky factors, or by LU if it is not positive definite after all."""
    if a.ndim > 2:
        return np.stack(list(map(solve_positive, a, b)))
    _, x, info = get_lapack_funcs("posv", (a,))(a.T, b, lower=True)
    return solve_general(a, b) if info else x


def _multiply(a: Any, x: Any) -> Any:
    """Return a @ x by SciPy's BLAS. NumPy has its own, whose threads would compete with these."""
    matrix, transposed = (a, 0) if a.flags.f_contiguous else (a.T, 1)
    if x.shape[1] == 1:
        return blas.dgemv(1, matrix, x[:, 0], trans=transposed)[:, None]
    return blas.dgemm(1, matrix, x, trans_a=transposed)


def solve_in_numpy(a: Any, b: Any) -> Any:
    """Solve a @ x = b by `np.linalg.solve`, as the fallback when iterative refinement fails."""
    return np.linalg.solve(a, b)


def _refine(a: Any, b: Any, solve_roughly: Callable[[Any], Any]) -> Any:
    """Solve a @ x = b in FP64 by iterating on the FP32 solver `solve_roughly`, or return None if it fails."""
    with np.errstate(all="ignore"):
        return refine_arrays(np, a, b, solve_roughly, _multiply, _CACHED_VALUES)


def _narrowed(a: Any) -> Any:
    """Return a copy in FP32 that LAPACK can overwrite: in column order, and so transposed if `a` is not."""
    with np.errstate(all="ignore"):
        return a.astype(np.float32) if a.flags.f_contiguous else a.astype(np.float32, order="C").T


def refine_general(a: Any, b: Any) -> Any:
    """Solve in FP64 from LU factors in FP32, or return None if that does not converge."""
    factors, pivots, info = lapack.sgetrf(_narrowed(a), overwrite_a=True)

    def solve_roughly(columns: Any) -> Any:
        return lapack.sgetrs(factors, pivots, columns, trans=int(not a.flags.f_contiguous))[0]

    return None if info else _refine(a, b, solve_roughly)


def refine_positive(a: Any, b: Any) -> Any:
    """Solve in FP64 from Cholesky factors in FP32, or return None if that does not converge."""
    factor, info = lapack.spotrf(_narrowed(a), lower=True, clean=False, overwrite_a=True)

    def solve_roughly(columns: Any) -> Any:
        if columns.shape[1] > 1:
            return lapack.spotrs(factor, columns, lower=True)[0]
        # For one column, spotrs takes several times as long.
        halfway = blas.strsv(factor, columns[:, 0], lower=True)
        return blas.strsv(factor, halfway, lower=True, trans=1)[:, None]

    return None if info else _refine(a, b, solve_roughly)
