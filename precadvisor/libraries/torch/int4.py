"""Products with the second matrix in 4 bits, as torch's kernels for weights take it."""

from collections.abc import Callable

import torch


def pack(b: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise a matrix to 4 bits, and return the packed codes with their scales and zero points.

    Each `group` values in a column get sixteen even steps between their least and their largest.
    """
    groups = b.t().contiguous().float().reshape(b.shape[1], -1, group)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = ((high - low) / 15).clamp(min=1e-30)
    codes = ((groups - low) / step).round().flatten(1).int()
    scales = torch.cat([step, low + 8 * step], -1).transpose(0, 1).contiguous().to(b.dtype)
    if not b.is_cuda:
        return torch._convert_weight_to_int4pack_for_cpu(codes, 1), scales
    return torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).byte(), 8), scales


def with_weights(group: int, b: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """Pack a copy of `b`, and return a function that multiplies its argument by it."""
    codes, scales = pack(b.detach(), group)
    multiply = torch._weight_int4pack_mm if b.is_cuda else torch._weight_int4pack_mm_for_cpu
    return lambda a: multiply(a.contiguous(), codes, group, scales)
