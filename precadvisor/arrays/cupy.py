"""The array adapter for CuPy."""

import os
from collections.abc import Callable
from importlib import import_module
from types import MappingProxyType
from typing import Any

from precadvisor.arrays.adapter import PRODUCTS, ArrayAdapter

_IN_TF32 = """\
from cupy._core import _routines_linalg as linalg

before = linalg.get_compute_type("f")
linalg.set_compute_type("f", linalg.COMPUTE_TYPE_TF32)
try:
    return product()
finally:
    linalg.set_compute_type("f", before)"""


class CupyAdapter(ArrayAdapter):
    module = "cupy"
    alias = "cp"
    precisions = ("int8", "fp16", "bf16", "fp32", "fp64")
    follows_current_device = True
    runs_on_accelerators = True
    computes_in_half = True
    product_modes = MappingProxyType({"tf32": _IN_TF32})
    tf32_switch = "For FP32, unset CUPY_TF32."

    def cast(self, x: Any, precision: str) -> Any:
        if precision == "bf16":
            import_module("ml_dtypes")  # Gives the type its name.
        return super().cast(x, precision)

    def place(self, x: Any) -> str:
        return f"cuda:{x.device.id}"

    def signature(self, x: Any) -> tuple[Any, ...]:
        return x.dtype, x.shape, x.data.device_id, x.ndim == 4 and self.is_dense(x, channels_last=True)

    def adopt(self, lent: Any, place: str, same_stream: bool) -> Any:
        if not hasattr(lent, "is_cuda"):
            return self.xp.asarray(lent)
        name, cuda = str(lent.dtype).removeprefix("torch."), self.xp.cuda
        if not (same_stream and lent.is_contiguous()) or name == "bfloat16":
            return self.xp.from_dlpack(lent)
        # The same view, in a fraction of the time.
        memory = cuda.UnownedMemory(lent.data_ptr(), lent.nbytes, lent, lent.get_device())
        return self.xp.ndarray(lent.shape, name, cuda.MemoryPointer(memory, 0))

    def to_host(self, x: Any) -> Any:
        return x.get()

    def is_capturing(self, x: Any) -> bool:
        return bool(self.xp.cuda.get_current_stream(x.data.device_id).is_capturing())

    def is_idle(self, x: Any) -> bool:
        return bool(self.xp.cuda.get_current_stream(x.data.device_id).done)

    def sampled_magnitudes(self, x: Any, step: int) -> Any:
        return abs(x.ravel()[::step].get())

    def address(self, x: Any) -> int:
        return int(x.data.ptr)

    def stream(self, ordinal: int) -> int:
        return int(self.xp.cuda.get_current_stream(ordinal).ptr)

    def uses_tf32(self, verb: str) -> bool:
        return verb in PRODUCTS and os.environ.get("CUPY_TF32", "0") not in ("0", "")

    def use_device(self, place: str) -> Callable[[], None]:
        gpu = self.xp.cuda.Device(int(place.partition(":")[2]))
        gpu.use()
        synchronize: Callable[[], None] = gpu.synchronize
        return synchronize
