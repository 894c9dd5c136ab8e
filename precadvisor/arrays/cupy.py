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
        """Cast the array, first importing ml_dtypes if the precision is BF16."""
        if precision == "bf16":
            import_module("ml_dtypes")  # Gives the type its name.
        return super().cast(x, precision)

    def place(self, x: Any) -> str:
        """Return the array's GPU, as in "cuda:0"."""
        return f"cuda:{x.device.id}"

    def signature(self, x: Any) -> tuple[Any, ...]:
        """Return the array's dtype, shape and GPU, and whether its channels are last."""
        return x.dtype, x.shape, x.data.device_id, x.ndim == 4 and self.is_dense(x, channels_last=True)

    def adopt(self, lent: Any, place: str, same_stream: bool) -> Any:
        """View a torch CUDA tensor as a CuPy array, or copy a host array to the GPU."""
        if not hasattr(lent, "is_cuda"):
            return self.xp.asarray(lent)
        name, cuda = str(lent.dtype).removeprefix("torch."), self.xp.cuda
        if not (same_stream and lent.is_contiguous()) or name == "bfloat16":
            return self.xp.from_dlpack(lent)
        # The same view, in a fraction of the time.
        memory = cuda.UnownedMemory(lent.data_ptr(), lent.nbytes, lent, lent.get_device())
        return self.xp.ndarray(lent.shape, name, cuda.MemoryPointer(memory, 0))

    def to_host(self, x: Any) -> Any:
        """Copy the array from the GPU into a NumPy array."""
        return x.get()

    def is_capturing(self, x: Any) -> bool:
        """Return whether CuPy's current stream on the array's GPU is capturing a CUDA graph."""
        return bool(self.xp.cuda.get_current_stream(x.data.device_id).is_capturing())

    def is_idle(self, x: Any) -> bool:
        """Return whether CuPy's current stream on the array's GPU has finished its work."""
        return bool(self.xp.cuda.get_current_stream(x.data.device_id).done)

    def sampled_magnitudes(self, x: Any, step: int) -> Any:
        """Copy every `step`-th value to the host, and return their magnitudes."""
        return abs(x.ravel()[::step].get())

    def address(self, x: Any) -> int:
        """Return the device pointer to the array's first value."""
        return int(x.data.ptr)

    def stream(self, ordinal: int) -> int:
        """Return the handle of CuPy's current stream on that GPU."""
        return int(self.xp.cuda.get_current_stream(ordinal).ptr)

    def uses_tf32(self, verb: str) -> bool:
        """Return whether the function named `verb` is a matrix product and CUPY_TF32 enables TF32."""
        return verb in PRODUCTS and os.environ.get("CUPY_TF32", "0") not in ("0", "")

    def use_device(self, place: str) -> Callable[[], None]:
        """Make the GPU current in CuPy, and return the function that waits for its work."""
        gpu = self.xp.cuda.Device(int(place.partition(":")[2]))
        gpu.use()
        synchronize: Callable[[], None] = gpu.synchronize
        return synchronize
