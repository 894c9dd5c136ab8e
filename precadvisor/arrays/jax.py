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
        super().__init__()
        self._jax: Any = import_module("jax")

    @classmethod
    def is_array_class(cls, kind: type) -> bool:
        return False

    @classmethod
    def can_trace(cls, kind: type) -> bool:
        core = sys.modules.get("jax.core")
        return core is not None and issubclass(kind, (sys.modules["jax"].Array, core.Tracer))

    @classmethod
    def adopt_settings(cls, settings: dict[str, Any]) -> None:
        # By default JAX takes most of a GPU's memory, which the caller's process has done already.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        for name, value in settings.items():
            if "jax" in sys.modules:
                sys.modules["jax"].config.update(name, value)
            elif value is not None:  # The function may not need JAX, which is slow to import.
                os.environ[name.upper()] = str(value)

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self._jax.config, name) for name in _SETTINGS}

    def place(self, x: Any) -> str:
        device = next(iter(x.devices()))
        return f"cuda:{device.local_hardware_id}" if device.platform == "gpu" else HOST

    def is_capturing(self, x: Any) -> bool:
        """Return whether the array is a tracer of `jit`, `grad` or `vmap`, and so has no values."""
        return isinstance(x, self._jax.core.Tracer)

    def to_host(self, x: Any) -> Any:
        return self._jax.device_get(x)

    def to_numpy(self, x: Any) -> Any:
        return self.to_host(x.astype("float32") if x.dtype == self.xp.bfloat16 else x)

    def stored_values(self, x: Any) -> Any:
        """On the host, return a NumPy view. JAX would compile each small operation for each new shape."""
        return self.to_numpy(x) if self.place(x) == HOST else x

    def real_values(self, x: Any) -> Any:
        return abs(x) if x.dtype.kind == "c" else x

    def sampled_magnitudes(self, x: Any, step: int) -> Any:
        return abs(self.to_numpy(x.ravel()[::step]))

    def copy(self, x: Any) -> Any:
        return x.copy()

    def is_read_only(self, x: Any) -> bool:
        return True

    def is_consumed(self, x: Any) -> bool:
        return bool(x.is_deleted())

    def wait_for(self, x: Any) -> None:
        x.block_until_ready()

    def is_dtype(self, value: object) -> bool:
        return any(
            value is getattr(self.xp, name) for name in ("float64", "float32", "complex128", "complex64")
        )

    def cast_source(self, alias: str, type_name: str, *, may_match: bool) -> str:
        return f".astype({alias}.{type_name})"

    def uses_tf32(self, verb: str) -> bool:
        is_on = self._jax.config.jax_default_matmul_precision not in ("highest", "float32")
        return is_on and (verb in PRODUCTS or verb.startswith("conv"))

    def load_source(self, x: Any, expression: str) -> str | None:
        return f'jax.numpy.asarray({expression}, "{x.dtype}")'

    def uncompiled(self, function: Any) -> tuple[Any, str] | None:
        if type(function).__name__ != "PjitFunction" or not (options := getattr(function, "_jit_info", None)):
            return None
        # Donation is left out, as a check must be able to run the original on the same arrays.
        names = tuple(options.static_argnames)
        return function.__wrapped__, f"@jax.jit(static_argnames={names!r})" if names else "@jax.jit"

    def eager(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self._jax.disable_jit()
        return context

    def fp64_decorator(self) -> str | None:
        return None if self._jax.config.jax_enable_x64 else "@jax.enable_x64(True)"

    def with_fp64(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self._jax.enable_x64(True)
        return context

    def use_device(self, place: str) -> Callable[[], None]:
        self._jax.config.update("jax_default_device", self._device(place))
        return lambda: None  # JAX can only wait for a result.

    def to_device(self, x: Any, place: str) -> Any:
        return self._jax.device_put(x, self._device(place))

    def _device(self, place: str) -> Any:
        """Return JAX's device for an id such as "cuda:0"."""
        kind, _, ordinal = place.partition(":")
        return self._jax.devices(kind)[int(ordinal or 0)]
