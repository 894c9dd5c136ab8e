"""The route to the CUDA driver through ctypes, for what cuda-bindings cannot serve.

- A driver that is older than the installed bindings' CUDA release, as on JetPack 4 and 5.
- The first contact with any driver. Its version decides whether the bindings can be used, and only the
  loader's own error tells a missing driver from a broken one.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import partial
from typing import Any, NamedTuple

from precadvisor.backends.cuda.route import BrokenDriverError, Handle, NoDriverError

_DEVICE_MEMORY = 2


class _Signature(NamedTuple):
    """The C types of a driver function, and the suffix of its current version."""

    outputs: tuple[Any, ...] = ()
    inputs: tuple[Any, ...] = ()
    suffix: str = ""


_SIGNATURES = {
    "cuInit": _Signature((), (c_uint,)),
    "cuDriverGetVersion": _Signature((c_int,)),
    "cuDeviceGetCount": _Signature((c_int,)),
    "cuDeviceGet": _Signature((c_int,), (c_int,)),
    "cuDeviceGetAttribute": _Signature((c_int,), (c_int, c_int)),
    "cuDeviceGetName": _Signature((ctypes.c_char * 256,), (c_int, c_int)),
    "cuDeviceGetPCIBusId": _Signature((ctypes.c_char * 256,), (c_int, c_int)),
    "cuDeviceGetUuid": _Signature((ctypes.c_ubyte * 16,), (c_int,), "_v2"),
    "cuDeviceTotalMem": _Signature((c_size_t,), (c_int,), "_v2"),
    "cuDevicePrimaryCtxRetain": _Signature((c_void_p,), (c_int,)),
    "cuDevicePrimaryCtxRelease": _Signature((), (c_int,), "_v2"),
    "cuCtxSetCurrent": _Signature((), (c_void_p,)),
    "cuCtxSynchronize": _Signature(),
    "cuStreamSynchronize": _Signature((), (c_void_p,)),
    "cuMemGetInfo": _Signature((c_size_t, c_size_t), (), "_v2"),
    "cuMemAlloc": _Signature((c_uint64,), (c_size_t,), "_v2"),
    "cuMemFree": _Signature((), (c_uint64,), "_v2"),
    "cuMemsetD8": _Signature((), (c_uint64, ctypes.c_ubyte, c_size_t), "_v2"),
    "cuMemcpyHtoD": _Signature((), (c_uint64, c_void_p, c_size_t), "_v2"),
    "cuMemcpyDtoH": _Signature((), (c_void_p, c_uint64, c_size_t), "_v2"),
    "cuMemcpyHtoDAsync": _Signature((), (c_uint64, c_void_p, c_size_t, c_void_p), "_v2"),
    "cuMemcpyDtoHAsync": _Signature((), (c_void_p, c_uint64, c_size_t, c_void_p), "_v2"),
    "cuMemcpyDtoDAsync": _Signature((), (c_uint64, c_uint64, c_size_t, c_void_p), "_v2"),
    "cuMemcpy2DAsync": _Signature((), (c_void_p, c_void_p), "_v2"),
    "cuModuleLoadData": _Signature((c_void_p,), (c_char_p,)),
    "cuModuleGetFunction": _Signature((c_void_p,), (c_void_p, c_char_p)),
    "cuModuleGetGlobal": _Signature((c_uint64, c_size_t), (c_void_p, c_char_p), "_v2"),
    "cuLaunchKernel": _Signature((), (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)),
    "cuFuncSetAttribute": _Signature((), (c_void_p, c_int, c_int)),
    "cuEventCreate": _Signature((c_void_p,), (c_uint,)),
    "cuEventRecord": _Signature((), (c_void_p, c_void_p)),
    "cuEventSynchronize": _Signature((), (c_void_p,)),
    "cuEventElapsedTime": _Signature((c_float,), (c_void_p, c_void_p)),
}


class _CopySide(ctypes.Structure):
    """The source's or the target's fields of CUDA_MEMCPY2D."""

    _fields_ = (
        ("x", c_size_t),
        ("y", c_size_t),
        ("memory_type", c_int),
        ("host", c_void_p),
        ("device", c_uint64),
        ("array", c_void_p),
        ("pitch", c_size_t),
    )


class _Memcpy2D(ctypes.Structure):
    _fields_ = (("source", _CopySide), ("target", _CopySide), ("width", c_size_t), ("height", c_size_t))


class CtypesRoute:
    """A `Route` through ctypes. Building one loads the driver's library."""

    name = "ctypes"

    def __init__(self) -> None:
        """Load the CUDA driver's shared library, or raise `NoDriverError` or `BrokenDriverError`."""
        file = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
        try:
            self._library = ctypes.CDLL(file)
        except OSError as error:
            # Where a library that it needs is missing, the loader names that one instead.
            absent = file in str(error) and "no such file" in str(error).lower()
            if absent or isinstance(error, FileNotFoundError):
                raise NoDriverError(str(error)) from None
            raise BrokenDriverError(str(error)) from None
        self._functions: dict[str, Any] = {}

    def call(self, function: str, *inputs: object) -> tuple[Any, ...]:
        """Call a driver function through ctypes, and return its status and then its outputs."""
        outputs = [kind() for kind in _SIGNATURES[function].outputs]
        status = self._function(function)(*map(ctypes.byref, outputs), *inputs)
        return status, *(output.value if hasattr(output, "value") else bytes(output) for output in outputs)

    def prepare_launch(self, kernel: Handle, sizes: Sequence[int], arguments: int) -> Callable[[int], int]:
        """Return a callable that runs cuLaunchKernel on a given stream, and returns the status."""
        # It is called without argtypes, as converting the arguments on each call would double its time.
        handle = c_void_p()
        inputs = c_void_p(int(kernel)), *sizes, handle, c_void_p(arguments), None
        launch_kernel: Callable[[], int] = partial(self._library["cuLaunchKernel"], *inputs)

        def launch(stream: int) -> int:
            handle.value = stream
            return launch_kernel()

        return launch

    def prepare_row_copy(
        self, target_pitch: int, source_pitch: int, row_bytes: int, rows: int
    ) -> Callable[[int, int, int], int]:
        """Return a callable that runs cuMemcpy2DAsync within a GPU, given a stream, target and source."""
        sides = [_CopySide(memory_type=_DEVICE_MEMORY, pitch=pitch) for pitch in (source_pitch, target_pitch)]
        copy_2d, layout = self._function("cuMemcpy2DAsync"), _Memcpy2D(*sides, row_bytes, rows)

        def copy(stream: int, target: int, source: int) -> int:
            layout.target.device, layout.source.device = target, source
            return int(copy_2d(ctypes.addressof(layout), stream))

        return copy

    def prepare_context_switch(self, context: Handle) -> tuple[Callable[[], int], Callable[[], object]]:
        """Return two callables, which push and pop the CUDA context for the calling thread."""
        push, pop = self._library["cuCtxPushCurrent_v2"], self._library["cuCtxPopCurrent_v2"]
        return partial(push, c_void_p(int(context))), partial(pop, None)

    def error_name(self, code: int) -> str:
        """Return the driver's name for a status, such as CUDA_ERROR_UNKNOWN."""
        name = c_char_p()
        self._library.cuGetErrorName(code, ctypes.byref(name))
        return (name.value or b"an unknown error").decode()

    def _function(self, name: str) -> Any:
        """Return the newest version of a driver function, with its argument types set."""
        if name not in self._functions:
            signature = _SIGNATURES[name]
            # Old drivers have only the first cuDeviceGetUuid and cuDevicePrimaryCtxRelease.
            newest = getattr(self._library, name + signature.suffix, None)
            function = newest or getattr(self._library, name, None)
            if function is None:
                raise BrokenDriverError(f"it has no {name}")
            function.argtypes = [c_void_p] * len(signature.outputs) + list(signature.inputs)
            self._functions[name] = function
        return self._functions[name]
