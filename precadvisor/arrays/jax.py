"""The array adapter for JAX, which only `tune` takes."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from types import MappingProxyType
from typing import Any

from precadvisor.arrays.adapter import HOST, PRODUCTS, ArrayAdapter

_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision")


class JaxAdapter(ArrayAdapter):
    module = "jax.numpy"
    alias = "jnp"
    runs_on_accelerators = True
    computes_in_half = True
    tuned_precisions = ("fp32", "fp16", "bf16")
    promotes_like_numpy = False
    may_be_consumed = True
    compiles = True
    waits_by_result = True
    product_modes = MappingProxyType(
        {
            "fp32": 'with jax.default_matmul_precision("highest"):\n    return product()',
            "tf32": 'with jax.default_matmul_precision("tensorfloat32"):\n    return product()',
        }
    )
    helper_modules = ("jax",)
    tf32_switch = 'For FP32, call jax.config.update("jax_default_matmul_precision", "highest").'

    def __init__(self) -> None:
        """Import jax.numpy and jax."""
        super().__init__()
        self._jax: Any = import_module("jax")

    @classmethod
    def is_array_class(cls, kind: type) -> bool:
        """Return False for every class, so that the callable from `Advice.function` refuses JAX arrays."""
        return False

    @classmethod
    def can_trace(cls, kind: type) -> bool:
        """Return whether the class is a JAX array or a JAX tracer."""
        core = sys.modules.get("jax.core")
        return core is not None and issubclass(kind, (sys.modules["jax"].Array, core.Tracer))

    @classmethod
    def adopt_settings(cls, settings: dict[str, Any]) -> None:
        """Apply the caller's JAX config in a worker, and stop JAX from preallocating GPU memory."""
        # By default JAX takes most of a GPU's memory, which the caller's process has done already.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        for name, value in settings.items():
            if "jax" in sys.modules:
                sys.modules["jax"].config.update(name, value)
            elif value is not None:  # The function may not need JAX, which is slow to import.
                os.environ[name.upper()] = str(value)

    def settings(self) -> dict[str, Any]:
        """Return this process's values of the JAX config options that change results."""
        return {name: getattr(self._jax.config, name) for name in _SETTINGS}

    def place(self, x: Any) -> str:
        """Return the id of the array's device, such as "cpu" or "cuda:0"."""
        device = next(iter(x.devices()))
        return f"cuda:{device.local_hardware_id}" if device.platform == "gpu" else HOST

    def is_capturing(self, x: Any) -> bool:
        """Return whether the array is a tracer of `jit`, `grad` or `vmap`, and so has no values."""
        return isinstance(x, self._jax.core.Tracer)

    def to_host(self, x: Any) -> Any:
        """Return the array as a NumPy array on the host."""
        return self._jax.device_get(x)

    def to_numpy(self, x: Any) -> Any:
        """Return the values as a NumPy array on the host, with BF16 widened to FP32."""
        return self.to_host(x.astype("float32") if x.dtype == self.xp.bfloat16 else x)

    def stored_values(self, x: Any) -> Any:
        """Return a CPU array as a NumPy array, and a GPU array unchanged.

        NumPy is quicker for inspecting values, as JAX compiles each small operation for each new shape.
        """
        return self.to_numpy(x) if self.place(x) == HOST else x

    def real_values(self, x: Any) -> Any:
        """Return the magnitudes of a complex array, and a real array unchanged."""
        return abs(x) if x.dtype.kind == "c" else x

    def sampled_magnitudes(self, x: Any, step: int) -> Any:
        """Return the magnitude of every `step`-th value, as a NumPy array."""
        return abs(self.to_numpy(x.ravel()[::step]))

    def copy(self, x: Any) -> Any:
        return x.copy()

    def is_read_only(self, x: Any) -> bool:
        """Return True, as JAX's arrays are immutable."""
        return True

    def is_consumed(self, x: Any) -> bool:
        """Return whether the array's buffer has been deleted, as by donation to a compiled function."""
        return bool(x.is_deleted())

    def wait_for(self, x: Any) -> None:
        """Block until the array has been computed."""
        x.block_until_ready()

    def is_dtype(self, value: object) -> bool:
        """Return whether the value is jax.numpy's float32, float64, complex64 or complex128."""
        return any(
            value is getattr(self.xp, name) for name in ("float64", "float32", "complex128", "complex64")
        )

    def cast_source(self, alias: str, type_name: str, *, may_match: bool) -> str:
        """Return the source code of a cast, such as ".astype(jnp.float32)". `alias` is the import name."""
        return f".astype({alias}.{type_name})"

    def uses_tf32(self, verb: str) -> bool:
        """Return whether `verb` names a product or convolution, and JAX's matmul precision allows TF32."""
        is_on = self._jax.config.jax_default_matmul_precision not in ("highest", "float32")
        return is_on and (verb in PRODUCTS or verb.startswith("conv"))

    def load_source(self, x: Any, expression: str) -> str | None:
        """Return source code that turns a NumPy expression into a JAX array with the dtype of `x`."""
        return f'jax.numpy.asarray({expression}, "{x.dtype}")'

    def uncompiled(self, function: Any) -> tuple[Any, str] | None:
        """Unwrap a `jax.jit` function: return the plain function and the decorator's source, or None."""
        if type(function).__name__ != "PjitFunction" or not (options := getattr(function, "_jit_info", None)):
            return None
        # Donation is left out, as a check must be able to run the original on the same arrays.
        names = tuple(options.static_argnames)
        return function.__wrapped__, f"@jax.jit(static_argnames={names!r})" if names else "@jax.jit"

    def eager(self) -> AbstractContextManager[Any]:
        """Return a context manager that disables `jax.jit`."""
        context: AbstractContextManager[Any] = self._jax.disable_jit()
        return context

    def fp64_decorator(self) -> str | None:
        """Return the source of a decorator that enables FP64, or None if JAX has it enabled already."""
        return None if self._jax.config.jax_enable_x64 else "@jax.enable_x64(True)"

    def with_fp64(self) -> AbstractContextManager[Any]:
        """Return a context manager that enables FP64 in JAX."""
        context: AbstractContextManager[Any] = self._jax.enable_x64(True)
        return context

    def use_device(self, place: str) -> Callable[[], None]:
        """Make `place` JAX's default device, and return a no-op, as JAX cannot synchronise a whole device."""
        self._jax.config.update("jax_default_device", self._device(place))
        return lambda: None  # JAX can only wait for a result.

    def to_device(self, x: Any, place: str) -> Any:
        """Return the array on the device with the id `place`."""
        return self._jax.device_put(x, self._device(place))

    def _device(self, place: str) -> Any:
        """Return JAX's device for an id such as "cuda:0"."""
        kind, _, ordinal = place.partition(":")
        return self._jax.devices(kind)[int(ordinal or 0)]
