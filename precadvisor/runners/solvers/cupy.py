"""Dense solves in CuPy."""

import warnings
from typing import Any

import cupy as cp
import cupyx
import numpy as np
from cupyx.lapack import posv
from cupyx.scipy.linalg import lu_factor, lu_solve, solve_triangular

from precadvisor.runners.solvers.refinement import refine_arrays


def solve_general(a: Any, b: Any) -> Any:
    """Solve by LU factors, in the arrays' own type. By default CuPy returns NaN for a singular matrix."""
    try:
        with cupyx.errstate(linalg="raise"):
            x = cp.linalg.solve(a, b)
    except np.linalg.LinAlgError:
        raise np.linalg.LinAlgError("Singular matrix") from None
    spoilt = cp.isnan(a).any(axis=(-2, -1), keepdims=True)  # cuSOLVER's LU reads a NaN as 0.
    return cp.where(spoilt if x.ndim >= a.ndim else spoilt[..., 0], x.dtype.type(np.nan), x)


def solve_positive(a: Any, b: Any) -> Any:
    """Solve a symmetric system by Cholesky factors, or by LU if it is not positive definite after all."""
    if a.ndim > 2 and b.shape[-1] > 1:  # cuSOLVER's batched Cholesky solve takes only one column.
        return solve_general(a, b)
    try:
        with cupyx.errstate(linalg="raise"):
            return posv(a, b)
    except np.linalg.LinAlgError:
        return solve_general(a, b)


def refine_general(a: Any, b: Any) -> Any:
    """Solve in FP64 from LU factors in FP32, or return None if that does not converge."""
    # The transpose is in column order already.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Diagonal number")  # A matrix may be singular in FP32 alone.
        factors = lu_factor(a.T.astype(cp.float32, order="F"), overwrite_a=True, check_finite=False)

    def solve_roughly(columns: Any) -> Any:
        return lu_solve(factors, columns.astype(cp.float32), trans=1, check_finite=False)

    return refine_arrays(cp, a, b, solve_roughly)


def refine_positive(a: Any, b: Any) -> Any:
    """Solve in FP64 from Cholesky factors in FP32, or return None if that does not converge."""
    with cupyx.errstate(linalg="ignore"):
        factor = cp.linalg.cholesky(a.astype(cp.float32)).T

    def solve_roughly(columns: Any) -> Any:
        halfway = solve_triangular(factor, columns.astype(cp.float32), trans=1)
        return solve_triangular(factor, halfway)

    return refine_arrays(cp, a, b, solve_roughly)
