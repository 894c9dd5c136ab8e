"""An FP32 product from three FP16 ones, in torch's own calls. A tuned function holds a copy of this code."""

from typing import Any

import torch

_TOP_EXPONENT = 15  # Each row or column is scaled to just under 2^15, which FP16 holds.
_SLICE = 1024  # Tensor cores cut their sums off and do not round them, so each sums only so many terms.


def _pieces(x: Any, axis: int) -> tuple[Any, Any, Any]:
    """Split an FP32 matrix into two FP16 ones, and return (high, low, scales): x ≈ (high + low) * scales.

    The scales are powers of two, chosen from the largest magnitude along `axis`.
    """
    largest = torch.linalg.vector_norm(x, torch.inf, axis, keepdim=True)
    exponent = (largest.frexp().exponent - _TOP_EXPONENT).clamp(min=-126)
    unit = ((exponent + 127) << 23).view(torch.float32)  # Exactly 2^exponent.
    scaled = x / unit
    high = scaled.half()
    return high, scaled.sub_(high).half(), unit


def multiply_in_pieces(a: Any, b: Any) -> Any:
    """Return the FP32 product a @ b, computed on tensor cores from three FP16 products.

    Operands that are not FP32 on a GPU, need a gradient or are under autocast get a plain `a @ b`.
    """
    suits = a.is_cuda and a.dtype == b.dtype == torch.float32 and a.ndim >= b.ndim == 2
    needs_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if not (suits and a.numel() and b.numel()) or needs_gradient or torch.is_autocast_enabled():
        return a @ b
    a_high, a_low, row_units = _pieces(a.reshape(-1, a.shape[-1]), 1)
    b_high, b_low, column_units = _pieces(b, 0)
    c = torch.mm(a_low, b_high, out_dtype=torch.float32)
    for x, y in ((a_high, b_low), *zip(a_high.split(_SLICE, 1), b_high.split(_SLICE))):  # noqa: B905
        torch.addmm(c, x, y, out_dtype=torch.float32, out=c)
    return c.mul_(row_units).mul_(column_units).reshape(*a.shape[:-1], b.shape[1])
