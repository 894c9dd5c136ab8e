"""Keeps attention on torch's fused kernels while a model is captured, compiled or exported.

Then transformers makes a mask where it otherwise needs none, and broadcasts it along the keys. It hides no
key from any query, but no fused kernel takes it, and the plain one doubles BERT's time.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _DropEmptyMasks(TorchFunctionMode):  # type: ignore[misc]
    """Drops the attention mask that transformers makes when traced, which hides nothing."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch call, without its `attn_mask` if that is broadcast along the keys."""
        kwargs = kwargs or {}
        if (mask := kwargs.get("attn_mask")) is not None and mask.stride(-1) == 0:
            kwargs = {**kwargs, "attn_mask": None}
        return function(*args, **kwargs)


def mask_dropper(module: torch.nn.Module) -> Callable[[], AbstractContextManager[object]]:
    """Return a context manager that drops empty attention masks, as no fused kernel takes them.

    It does nothing unless the module uses transformers: under any mode, torch's encoder leaves its fast path.
    """
    needed = any(type(part).__module__.startswith("transformers") for part in module.modules())
    return _DropEmptyMasks if needed else nullcontext
