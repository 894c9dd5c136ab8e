"""Gives a model the same random draws in every precision and layout, so that its gradients can be compared.

A seed is not enough: torch's kernels use their random numbers in an order that depends on both.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_DRAWS = {"native_dropout", "bernoulli", "normal", "uniform", "exponential"}
_DRAWS |= {"rand", "randn", "rand_like", "randn_like"}
_HALVES = (torch.float16, torch.bfloat16)


def _widened(value: Any) -> Any:
    """Return a tensor as a contiguous one of at least 32 bits, and a 16-bit dtype as FP32."""
    if torch.is_tensor(value):
        return (value.float() if value.dtype in _HALVES else value).contiguous()
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


class _DrawInFp32(TorchDispatchMode):  # type: ignore[misc]
    """Makes each random tensor in FP32 and in row-major order, and then casts it."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch operator. A random one runs on contiguous FP32 tensors, and is then cast back."""
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name.removesuffix("_") not in _DRAWS or "out" in kwargs:
            return function(*args, **kwargs)
        result = function(*tree_map(_widened, args), **tree_map(_widened, kwargs))
        if name.endswith("_"):
            return args[0].copy_(result)
        first = next((x for x in tree_leaves(args) if torch.is_tensor(x)), None)
        dtype = kwargs.get("dtype") or getattr(first, "dtype", None)
        return tree_map(lambda x: x.to(dtype) if x.is_floating_point() else x, result)


def seed_all() -> None:
    """Seed the global generators of torch, NumPy and Python. Call this only in a worker."""
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


@contextmanager
def same_draws(module: torch.nn.Module) -> Iterator[None]:
    """Seed the random generators, and make random numbers in the block the same for every dtype and layout.

    To that end, the module's RNN dropout and torch's fused attention kernels are off within the block.
    """
    # cuDNN's recurrent layers and the fused attention kernels draw inside, where nothing can reach.
    rates = {part: part.dropout for part in module.modules() if isinstance(part, torch.nn.RNNBase)}
    seed_all()
    try:
        for part in rates:
            part.dropout = 0.0
        with sdpa_kernel(SDPBackend.MATH), _DrawInFp32():
            yield
    finally:
        for part, rate in rates.items():
            part.dropout = rate
