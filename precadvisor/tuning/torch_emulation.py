"""Makes torch on a CPU compute 16-bit values as it would on a GPU."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from precadvisor.libraries.torch.mixed import cast
from precadvisor.tuning.torch_watch import floats_in

HALF_TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# Autocast runs these in FP32 on a GPU, and not on a CPU. From the op reference of PyTorch's AMP package.
_FP32_ON_A_GPU = {
    *("pow", "rpow", "square", "rdiv", "rtruediv", "reciprocal", "rsqrt", "exp", "expm1", "softplus"),
    *("log", "log10", "log1p", "log2", "acos", "asin", "cosh", "sinh", "tan", "erfinv"),
    *("sum", "cumsum", "prod", "cumprod", "softmax", "softmin", "log_softmax", "dist", "pdist"),
    *("norm", "normalize", "renorm", "layer_norm", "group_norm", "cosine_similarity"),
}


class QuickHalves(TorchDispatchMode):  # type: ignore[misc]
    """A mode that runs 16-bit products in FP32 and rounds the result, as a GPU's matrix units do.

    Most CPUs take far longer over real 16-bit products.
    """

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one of torch's operators, in FP32 if it is a product or a convolution of 16-bit tensors."""
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        is_attention = name.startswith(_ATTENTION)
        if (name in _PRODUCTS or is_attention) and "out" not in kwargs:
            given = [x.dtype for x in floats_in(args)]
            if given and given[0] in HALF_TYPES and (is_attention or len(set(given)) == 1):
                result = function(*cast(args, torch.float32), **cast(kwargs, torch.float32))
                if name == _ATTENTION:  # Its second result is always in FP32.
                    return result[0].to(given[0]), result[1]
                return cast(result, given[0])
        return function(*args, **kwargs)


class GpuAutocast(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A mode in which a CPU's autocast widens the operations that a GPU's does."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch function, in FP32 if a GPU's autocast would."""
        name = getattr(function, "__name__", "").removeprefix("__").removesuffix("__")
        if name in _FP32_ON_A_GPU and torch.is_autocast_enabled("cpu"):
            args = cast(args, torch.float32)
        return function(*args, **(kwargs or {}))
