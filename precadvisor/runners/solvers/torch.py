"""Dense solves in PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from precadvisor.runners.solvers.refinement import refine_arrays


def solve_general(a: Any, b: Any) -> Any:
    """Solve by LU factors, in the tensors' own type."""
    x, info = torch.linalg.solve_ex(a, b)
    if info.any():
        raise np.linalg.LinAlgError("Singular matrix")
    return x if a.is_cpu or not a.numel() else pass_on_nan(a, x)


def pass_on_nan(a: Any, x: Any) -> Any:
    """Make each solution NaN whose matrix holds one. cuSOLVER's LU reads a NaN as 0."""
    spoilt = a.amax((-2, -1), keepdim=True).isnan()
    return x.masked_fill(spoilt if x.ndim >= a.ndim else spoilt[..., 0], torch.nan)


def solve_positive(a: Any, b: Any) -> Any:
    """Solve a symmetric system by Cholesky factors, or by LU if it is not positive definite after all."""
    factor, info = torch.linalg.cholesky_ex(a)
    if info.any():
        return solve_general(a, b)
    # On a GPU, triangular solves would follow the process's TF32 switch.
    return _substitute(factor, b) if a.is_cpu else torch.cholesky_solve(b, factor)


def _substitute(factor: Any, b: Any) -> Any:
    """Solve for `b` by two triangular solves with a Cholesky factor, which `cholesky_solve` would copy."""
    halfway = torch.linalg.solve_triangular(factor, b, upper=False)
    return torch.linalg.solve_triangular(factor.mT, halfway, upper=True)


def _refine(a: Any, b: Any, solve_narrow: Callable[[Any], Any]) -> Any:
    """Solve a @ x = b in FP64 by iterative refinement with the FP32 solver `solve_narrow`.

    Return None if that does not converge, or if a gradient is needed.
    """
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        return None
    block_values = 1 << (18 if a.is_cpu else 24)
    return refine_arrays(
        torch, a, b, lambda columns: solve_narrow(columns.float()).double(), torch.mm, block_values
    )


def refine_general(a: Any, b: Any) -> Any:
    """Solve in FP64 from LU factors in FP32, or return None if that does not converge."""
    # The transpose is in column order already.
    factors, pivots, _ = torch.linalg.lu_factor_ex(a.float().mT)
    return _refine(a, b, lambda columns: torch.linalg.lu_solve(factors, pivots, columns, adjoint=True))


def refine_positive(a: Any, b: Any) -> Any:
    """Solve in FP64 from Cholesky factors in FP32, or return None if that does not converge."""
    factor, info = torch.linalg.cholesky_ex(a.float().mT)
    return None if info else _refine(a, b, lambda columns: _substitute(factor, columns))
