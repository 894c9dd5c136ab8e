"""The array adapter for torch."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import MappingProxyType
from typing import Any

from precadvisor.arrays.adapter import PRODUCTS, ArrayAdapter
from precadvisor.backends.arrays import ARRAY_TYPES, Shape

_CAST_METHODS = {
    "float64": "double",
    "float32": "float",
    "float16": "half",
    "complex128": "cdouble",
    "complex64": "cfloat",
}
_IN_TF32 = """\
matmul = torch.backends.cuda.matmul
allowed, matmul.allow_tf32 = matmul.allow_tf32, True
try:
    return product()
finally:
    matmul.allow_tf32 = allowed"""


class TorchAdapter(ArrayAdapter):
    module = "torch"
    alias = "torch"
    array_class = "Tensor"
    precisions = ("int8", "fp8", "fp16", "bf16", "fp32", "fp64")
    complex_precisions = ("fp64", "fp32", "fp16")
    runs_on_accelerators = True
    computes_in_half = True
    tuned_precisions = ("fp32", "fp16", "bf16")
    promotes_like_numpy = False
    product_modes = MappingProxyType({"tf32": _IN_TF32})
    helper_modules = ("torch",)
    tf32_switch = "For FP32, set allow_tf32 to False in torch.backends.cudnn and torch.backends.cuda.matmul."

    def place(self, x: Any) -> str:
        """Return the tensor's device, such as "cpu" or "cuda:0"."""
        return str(x.device)

    def signature(self, x: Any) -> tuple[Any, ...]:
        """Return the dtype, shape and device, and whether it needs a gradient and is channels-last."""
        needs_gradient = x.requires_grad and self.xp.is_grad_enabled()
        return (
            x.dtype,
            x.shape,
            x.device,
            needs_gradient,
            x.is_contiguous(memory_format=self.xp.channels_last),
        )

    def type_name(self, x: Any) -> str:
        """Return the name of the tensor's dtype, without "torch."."""
        return str(x.dtype).removeprefix("torch.")

    def needs_gradient(self, x: Any) -> bool:
        """Return whether the tensor requires a gradient and autograd is enabled."""
        return bool(x.requires_grad and self.xp.is_grad_enabled())

    def cast(self, x: Any, precision: str) -> Any:
        """Return the tensor in the precision's dtype. It copies only if the dtype changes."""
        return x.to(getattr(self.xp, ARRAY_TYPES[precision]))

    def as_pairs(self, x: Any, precision: str) -> Any:
        """View a complex tensor as real and imaginary parts in a last axis of two."""
        return self.xp.view_as_real(x.resolve_conj())

    def as_complex(self, x: Any, precision: str) -> Any:
        """View a tensor with a last axis of two as a complex one, aligning it first if need be."""
        return self.xp.view_as_complex(self.aligned_pairs(x, precision))

    def channels_last(self, x: Any) -> Any:
        """Return the tensor in the channels-last memory format. It copies only if it must."""
        return x.resolve_neg().contiguous(memory_format=self.xp.channels_last)

    def lend(self, x: Any) -> Any:
        """Return a CUDA tensor detached from autograd, and any other tensor as a NumPy array."""
        return x.detach().resolve_conj().resolve_neg() if x.is_cuda else x.numpy(force=True)

    def adopt(self, lent: Any, place: str, same_stream: bool) -> Any:
        """View a CuPy array through DLPack, or turn a NumPy array into a tensor on `place`."""
        if hasattr(lent, "get"):  # CuPy's. torch has no negative strides.
            lent = lent.copy() if min(lent.strides) < 0 else lent
            return self.xp.from_dlpack(lent.__dlpack__(stream=-1) if same_stream else lent)
        viewable = lent.flags.writeable and min(lent.strides) >= 0
        return self.xp.from_numpy(lent if viewable else lent.copy()).to(place)

    def to_host(self, x: Any) -> Any:
        """Return the tensor as a NumPy array, copying it to the host if need be."""
        return x.numpy(force=True)

    def is_floating(self, x: Any) -> bool:
        """Return whether the tensor's dtype is floating-point or complex."""
        return bool(x.is_floating_point() or x.is_complex())

    def is_capturing(self, x: Any) -> bool:
        """Return whether the tensor is on a GPU and torch's current stream is capturing a CUDA graph."""
        return bool(x.is_cuda and self.xp.cuda.is_current_stream_capturing())

    def is_idle(self, x: Any) -> bool:
        """Return whether the tensor is on the CPU, or on a GPU whose current CUDA stream has finished."""
        return bool(self.xp.cuda.current_stream(x.device).query() if x.is_cuda else x.is_cpu)

    def real_values(self, x: Any) -> Any:
        """Return the tensor detached from autograd, with complex values as real pairs."""
        x = x.detach()
        return self.xp.view_as_real(x.resolve_conj()) if x.is_complex() else x

    def largest(self, x: Any) -> Any:
        """Return the largest magnitude of a real or imaginary part, as a scalar tensor on its device."""
        least, largest = self.real_values(x).aminmax()
        return self.xp.maximum(largest, -least)

    def sampled_magnitudes(self, x: Any, step: int) -> Any:
        """Copy every `step`-th value to the host, and return their magnitudes in FP64."""
        sample = x.detach().reshape(-1)[::step].cpu()
        return abs(self.to_host(sample.cdouble() if x.is_complex() else sample.double()))

    def dense(self, x: Any) -> Any:
        """Return the tensor C-contiguous, with any lazy conjugation or negation applied."""
        return x.resolve_conj().resolve_neg().contiguous()

    def copy(self, x: Any) -> Any:
        """Return a clone of the tensor on the same device."""
        return x.clone()

    def is_dense(self, x: Any, channels_last: bool) -> bool:
        """Return whether the tensor is contiguous in that layout, with no lazy conjugation or negation."""
        if channels_last:
            return bool(x.is_contiguous(memory_format=self.xp.channels_last) and not x.is_neg())
        return bool(x.is_contiguous() and not (x.is_conj() or x.is_neg()))

    def address(self, x: Any) -> int:
        """Return the pointer to the tensor's first value."""
        return int(x.data_ptr())

    def maker(
        self, place: str, shape: Shape, type_name: str, *, channels_last: bool = False
    ) -> Callable[[], Any]:
        """Return a function that allocates uninitialised tensors of this shape, dtype and layout."""
        layout = self.xp.channels_last if channels_last else self.xp.contiguous_format
        strides = self.xp.empty(shape, device="meta", memory_format=layout).stride()
        dtype, device = getattr(self.xp, type_name), self.xp.device(place)
        return partial(self.xp.empty_strided, shape, strides, dtype=dtype, device=device)

    def stream(self, ordinal: int) -> int:
        """Return the handle of torch's current CUDA stream on that GPU."""
        # As Triton asks: the public call makes a Stream object, which takes longer than a launch.
        return int(self.xp._C._cuda_getCurrentRawStream(ordinal))

    def astype(self, x: Any, type_name: str) -> Any:
        """Cast the tensor to the named dtype with `Tensor.to`."""
        return x.to(self.dtype(type_name))

    def cast_source(self, alias: str, type_name: str, *, may_match: bool) -> str:
        """Return the code of the tensor method that casts to the dtype, such as ".half()"."""
        return f".{_CAST_METHODS.get(type_name, type_name)}()"

    def copy_where_source(self, alias: str, target: str, values: str, condition: str) -> str:
        """Return source code that copies `values` into the tensor `target` wherever `condition` holds."""
        return f"{target}.copy_({alias}.where({condition}, {values}, {target}))"

    def uses_tf32(self, verb: str) -> bool:
        """Return whether torch now allows TF32 for the function `verb`, such as "matmul" or "conv2d"."""
        settings = self.settings()
        if verb.startswith("conv"):
            return "cudnn" not in settings
        return verb in PRODUCTS and "matmul" in settings

    def settings(self) -> dict[str, Any]:
        """Return torch's `allow_tf32` flags that differ from their defaults, keyed by "matmul" or "cudnn"."""
        is_on = getattr(self.xp.backends.cuda.matmul, "fp32_precision", None) == "tf32"
        found = {"matmul": True} if is_on else {}
        with suppress(RuntimeError):  # They cannot be read once torch's newer switches have been set.
            if self.xp.backends.cuda.matmul.allow_tf32:
                found["matmul"] = True
            if not self.xp.backends.cudnn.allow_tf32:
                found["cudnn"] = False
        return found

    @classmethod
    def adopt_settings(cls, settings: dict[str, Any]) -> None:
        """Set torch's `allow_tf32` switches in a worker to the caller's values."""
        for name, allowed in settings.items():
            backends = import_module("torch").backends
            (backends.cudnn if name == "cudnn" else backends.cuda.matmul).allow_tf32 = allowed

    def load_source(self, x: Any, expression: str) -> str | None:
        """Return code that turns a NumPy expression into a tensor with the device and dtype of `x`."""
        return f'torch.from_numpy({expression}).to("{x.device}", {x.dtype})'

    def size(self, x: Any) -> int:
        """Return the number of elements in the tensor."""
        return int(x.numel())

    def base(self, x: Any) -> object:
        """Return the tensor that `x` is a view of, or None."""
        return x._base

    def to_numpy(self, x: Any) -> Any:
        """Return the values as a NumPy array on the host, with BF16 widened to FP32."""
        x = x.detach().cpu()
        return self.to_host(x.float() if x.dtype == self.xp.bfloat16 else x)

    def overwrite(self, x: Any, values: Any) -> None:
        """Copy `values` into the tensor in place, outside autograd."""
        x.detach().copy_(values.detach())

    def overlaps(self, x: Any, other: Any) -> bool:
        """Return whether `other` is a tensor with the same underlying storage."""
        if not isinstance(other, self.xp.Tensor):
            return False
        return bool(x.untyped_storage().data_ptr() == other.untyped_storage().data_ptr())

    def use_device(self, place: str) -> Callable[[], None]:
        """Make the device current in torch, and return the function that waits for its work."""
        device = self.xp.device(place)
        backend = self.xp.get_device_module(device)
        if device.index is not None and hasattr(backend, "set_device"):
            backend.set_device(device)
        synchronize: Callable[[], None] = backend.synchronize
        return synchronize

    def to_device(self, x: Any, place: str) -> Any:
        """Return the tensor on `place`, copying it only if it is elsewhere."""
        return x.to(place)
