"""An FP32 product from three FP16 ones, in torch's own calls. A tuned function holds a copy of this code."""

from typing import Any

import torch

_TOP = 2.0**14  # The largest value of each row or column is scaled to between this and twice it.
_LOW_SCALE = 2048  # Lifts the low pieces to the size of the high ones, away from FP16's underflow.
_SLICE = 1024  # Tensor cores cut their sums off and do not round them, so each sums only so many terms.
# Underflow costs a scaled term up to 2^-20. That is within FP32's rounding if the terms average 2^4.
_LEAST_MEAN_TERM = 2.0**4
_LARGEST_VALUE = 2.0**80  # Beyond it, a sum could overflow while its scaling is undone.
_EXPONENT_BITS = 0x7F800000
_ALIGNMENT = 8  # cuBLAS takes several times as long for sizes that this does not divide.


def _pieces(x: Any, axis: int) -> tuple[Any, Any, Any, Any]:
    """Pad a matrix, scale it by powers of two along an axis, and split it into two FP16 pieces.

    Return the pieces, the factors that undo the scaling, and the largest magnitudes along that axis.
    """
    if any(size % _ALIGNMENT for size in x.shape):
        x = torch.nn.functional.pad(x, (0, -x.shape[1] % _ALIGNMENT, 0, -len(x) % _ALIGNMENT))
    largest = torch.linalg.vector_norm(x, torch.inf, axis, keepdim=True)
    unit = ((largest / _TOP).clamp(min=2.0**-126).view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    scaled = x / unit
    high = scaled.half()
    return high, torch.mul(scaled.sub_(high), _LOW_SCALE, out=torch.empty_like(high)), unit, largest


def _magnitudes(high: Any, largest: Any) -> Any:
    """Return the magnitudes of some high pieces, given the largest values of their rows or columns.

    A row or column of zeros loses nothing, so it counts as large. One that cannot be split counts as zeros.
    """
    return high.abs().masked_fill_(largest == 0, _TOP).where(largest < _LARGEST_VALUE, 0)


def multiply_in_pieces(a: Any, b: Any) -> Any:
    """Return a @ b: from FP16 pieces if they are large, FP32 and on a GPU, unless that would lose digits."""
    is_fp32 = a.is_cuda and a.dtype == b.dtype == torch.float32 and not torch.is_autocast_enabled()
    is_large = a.ndim >= b.ndim == 2 and min(a.shape[:-1].numel(), *b.shape) >= _SLICE
    needs_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if not (is_fp32 and is_large and a.shape[-1] == len(b)) or needs_gradient:
        return a @ b
    if torch.cuda.is_current_stream_capturing():  # The check below waits for the GPU.
        return a @ b
    rows = a.reshape(-1, len(b))
    a_high, a_low, row_units, a_largest = _pieces(rows, 1)
    b_high, b_low, column_units, b_largest = _pieces(b, 0)
    for stride in (16, 1):  # A few of the terms usually show that every sum is large enough.
        end = len(b_high) - len(b_high) % (stride * _ALIGNMENT)
        some = _magnitudes(a_high[:, :end:stride], a_largest), _magnitudes(b_high[:end:stride], b_largest)
        if float(torch.mm(*some, out_dtype=torch.float32).amin()) >= len(b) * _LEAST_MEAN_TERM:
            break
    else:
        return a @ b
    c = torch.mm(a_low, b_high, out_dtype=torch.float32)
    torch.addmm(c, a_high, b_low, beta=1 / _LOW_SCALE, alpha=1 / _LOW_SCALE, out_dtype=torch.float32, out=c)
    for x, y in zip(a_high.split(_SLICE, 1), b_high.split(_SLICE)):  # noqa: B905
        torch.addmm(c, x, y, out_dtype=torch.float32, out=c)
    c.mul_(row_units).mul_(column_units)
    return c[: len(rows), : b.shape[1]].contiguous().view(*a.shape[:-1], -1)
