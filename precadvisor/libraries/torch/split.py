"""An FP32 product from three FP16 ones, in torch's own calls. A tuned function holds a copy of this code."""

from typing import Any

import torch

_TOP_EXPONENT = 15  # Each row or column is scaled to just under 2^15, which FP16 holds.
_SLICE = 1024  # Tensor cores cut their sums off and do not round them, so each sums only so many terms.
_LEAST_CHECKED_TERMS, _LONGEST_STRIDE = 128, 16


def _pieces(x: Any, axis: int) -> tuple[Any, Any, Any, Any]:
    """Scale a matrix by powers of two along an axis, and split it into two FP16 pieces.

    Return the pieces, the factors that undo the scaling, and the magnitudes of some values along that axis.
    """
    largest = torch.linalg.vector_norm(x, torch.inf, axis, keepdim=True)
    exponent = (largest.frexp().exponent - _TOP_EXPONENT).clamp(min=-126)
    unit = ((exponent + 127) << 23).view(torch.float32)  # Exactly 2^exponent.
    scaled = x / unit
    high = scaled.half()
    stride = min(max(x.shape[axis] // _LEAST_CHECKED_TERMS, 1), _LONGEST_STRIDE)
    sizes = (high[:, ::stride] if axis else high[::stride]).abs()
    # A row or column of zeros loses nothing, so it counts as large.
    return high, scaled.sub_(high).half(), unit, sizes.masked_fill_(largest == 0, 2.0**_TOP_EXPONENT)


def multiply_in_pieces(a: Any, b: Any) -> Any:
    """Return a @ b: from FP16 pieces for FP32 operands on a GPU, and plainly where that would lose digits."""
    suits = a.is_cuda and a.dtype == b.dtype == torch.float32 and a.ndim >= b.ndim == 2
    needs_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if not (suits and a.numel() and b.numel()) or needs_gradient or torch.is_autocast_enabled():
        return a @ b
    if torch.cuda.is_current_stream_capturing():  # The check below waits for the GPU.
        return a @ b
    a_high, a_low, row_units, a_sizes = _pieces(a.reshape(-1, a.shape[-1]), 1)
    b_high, b_low, column_units, b_sizes = _pieces(b, 0)
    least_size = torch.mm(a_sizes, b_sizes, out_dtype=torch.float32).amin()
    c = torch.mm(a_low, b_high, out_dtype=torch.float32)
    for x, y in ((a_high, b_low), *zip(a_high.split(_SLICE, 1), b_high.split(_SLICE))):  # noqa: B905
        torch.addmm(c, x, y, out_dtype=torch.float32, out=c)
    c.mul_(row_units).mul_(column_units)
    # FP16's underflow costs a term up to 2^-9. That is within FP32's rounding if the terms average 2^15.
    is_accurate = (least_size >= len(b) * 2.0**_TOP_EXPONENT) & c.sum().isfinite()
    return c.reshape(*a.shape[:-1], b.shape[1]) if is_accurate else a @ b
