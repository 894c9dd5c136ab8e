"""Iterative refinement: an FP64 solution from the FP32 factors of a matrix.

It works on the arrays of NumPy, CuPy and torch, whose module is `xp`. Snippets hold a copy of this code.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

_MOST_STEPS = 12
SLOWEST_RATE = 0.05  # If a step leaves more of the error than this, the plain solve is quicker.
# FP64 factors would have 2^-29 of the first solution's error. The aim is a thousandth of that.
_AIM, _UNIT_ROUNDOFF = 2.0**-39, 2.0**-53
_LARGEST_REST = 2.0**-14

OnColumns = Callable[[Any], Any]
Multiply = Callable[[Any, Any], Any]


def _peaks(xp: Any, columns: Any) -> Any:
    """Return the largest magnitude in each column, and never zero."""
    return xp.amax(abs(columns), 0).clip(1e-300)


def _leading_part(values: Any, peaks: Any, terms: int) -> Any:
    """Round values to about half of FP64's bits, so that a dot product of `terms` of them is exact.

    The bits are counted from `peaks`, the largest magnitudes.
    """
    offset = peaks * 2.0 ** (53 - (51 - terms.bit_length()) // 2)
    return (values + offset) - offset


def _exact_residual(xp: Any, a: Any, b: Any, multiply: Multiply, block_values: int, x: Any) -> Any:
    """Return b - a @ x with about 19 more bits than FP64 would give. `_leading_part` must have rounded x.

    `multiply` is the matrix product, and `a` is read `block_values` values at a time.
    """
    residual, rows = xp.empty_like(b), max(block_values // len(a), b.shape[1])
    for start in range(0, len(a), rows):
        block = a[start : start + rows]
        leading = _leading_part(block, xp.amax(abs(block), 1)[:, None], len(a))
        left = b[start : start + rows] - multiply(leading, x)
        residual[start : start + rows] = left - multiply(block - leading, x)
    return residual


def refine_or_solve(
    refine_system: Callable[[Any, Any], Any], solve: Callable[..., Any], a: Any, b: Any
) -> Any:
    """Solve a @ x = b by `refine_system` if it is a single FP64 system, and otherwise by `solve`.

    `solve` also takes over if `refine_system` returns None, which means that it did not converge.
    """
    is_plain = type(a) is type(b) and type(a).__name__ in ("ndarray", "Tensor")
    is_fp64 = is_plain and a.dtype == b.dtype and str(a.dtype).endswith("float64")
    if not (is_fp64 and b.ndim in (1, 2) and 0 not in b.shape and a.shape == (len(b), len(b))):
        return solve(a, b)
    x = refine_system(a, b.reshape(len(b), -1))
    return solve(a, b) if x is None else x.reshape(b.shape)


def refine_arrays(
    xp: Any,
    a: Any,
    b: Any,
    solve_roughly: OnColumns,
    multiply: Multiply = operator.matmul,
    block_values: int = 1 << 24,
) -> Any:
    """Solve a @ x = b by iterative refinement, or return None if that does not converge.

    `xp` is the array library, and `solve_roughly` applies the FP32 factors. `a` is read `block_values` values
    at a time.
    """
    return refine(
        xp, b, solve_roughly, partial(multiply, a), partial(_exact_residual, xp, a, b, multiply, block_values)
    )


def refine(xp: Any, b: Any, solve_roughly: OnColumns, product: OnColumns, exact_residual: OnColumns) -> Any:
    """Solve a @ x = b more accurately than FP64 factors would, or return None if that does not converge.

    `solve_roughly` applies the FP32 factors to FP64 columns, and `product` multiplies them by `a`. The
    solution is held as a short leading part, whose residual is exact, and a rest that is too small for its
    rounding errors to matter.
    """

    def correction(residual: Any) -> Any:
        unit = _peaks(xp, residual)  # Keeps it within FP32's range.
        return solve_roughly(residual / unit) * unit

    def share(part: Any, whole: Any) -> float:
        return float((xp.amax(abs(part), 0) / _peaks(xp, whole)).max())

    # A singular system can converge for its own right-hand side, but not for an unrelated one.
    unrelated = xp.cos(xp.cumsum(xp.cumsum(xp.ones_like(b[:, :1]), 0), 0))
    guess = correction(unrelated)
    rate = share(correction(unrelated - product(guess)), guess)
    # NaN fails too. A pivot that overflowed gives a zero, which no step would ever change.
    if not (rate < SLOWEST_RATE and guess.all()):
        return None
    leading, rest, residual = xp.zeros_like(b), correction(b), b
    last_size, aim = 1.0, max(_UNIT_ROUNDOFF, _AIM * rate)
    for _ in range(_MOST_STEPS):
        is_exact = share(rest, leading + rest) <= _LARGEST_REST
        # An exact residual costs several steps, so it waits until it is likely to be the last one.
        if not is_exact and last_size * rate < _LARGEST_REST / 4:
            x = leading + rest
            shortened = _leading_part(x, _peaks(xp, x), len(b))
            leading, rest = shortened, rest + (leading - shortened)
            residual, is_exact = exact_residual(leading), True
        step = correction(residual - product(rest))
        rest = rest + step
        size = share(step, leading + rest)
        if not size < last_size / 2:
            return None
        if is_exact and size * max(rate, size / last_size) <= aim:
            return leading + rest
        last_size = size
    return None
