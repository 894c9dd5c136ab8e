"""Products with the second matrix in 4 bits, as torch's kernels for weights take it."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary


def pack(b: Any, group: int) -> tuple[Any, Any]:
    """Sixteen even steps between the least and the largest of each group in a column."""
    groups = b.t().contiguous().float().reshape(b.shape[1], -1, group)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = ((high - low) / 15).clamp(min=1e-30)
    codes = ((groups - low) / step).round().flatten(1).int()
    scales = torch.cat([step, low + 8 * step], -1).transpose(0, 1).contiguous().to(b.dtype)
    if not b.is_cuda:
        return torch._convert_weight_to_int4pack_for_cpu(codes, 1), scales
    return torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).byte(), 8), scales


class Int4Product:
    """Packs a tensor when it first comes, and again only if it has changed."""

    def __init__(self, group: int) -> None:
        self._group, self._known = group, WeakIdKeyDictionary()

    def __call__(self, a: Any, b: Any) -> Any:
        codes, scales = self._packed(b)
        multiply = torch._weight_int4pack_mm if a.is_cuda else torch._weight_int4pack_mm_for_cpu
        return multiply(a.contiguous(), codes, self._group, scales)

    def _packed(self, b: Any) -> Any:
        if b.is_inference():  # torch does not count the changes to those.
            return pack(b, self._group)
        owner, state = b if b._base is None else b._base, (b._version, b.data_ptr(), b.stride())
        known_state, packed = self._known.get(owner, (None, None))
        if packed is None or known_state != state:
            _, packed = self._known[owner] = state, pack(b.detach(), self._group)
        return packed
