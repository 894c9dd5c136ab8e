"""Keeps attention on torch's fused kernels while a CUDA graph is captured."""

from typing import Any

from torch.overrides import TorchFunctionMode


class DenseMasks(TorchFunctionMode):  # type: ignore[misc]
    """Under capture, transformers makes a mask where it otherwise needs none, and broadcasts it along the
    keys. No fused kernel takes that, and the plain one doubles BERT's time.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (mask := kwargs.get("attn_mask")) is not None and mask.stride(-1) != 1:
            kwargs = kwargs | {"attn_mask": mask.contiguous()}
        return function(*args, **kwargs)
