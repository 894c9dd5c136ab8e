"""The CUDA driver: its calls, kernel launches, contexts and memory."""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_double, c_float, c_int, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from precadvisor.backends.cuda.bindings_route import BindingsRoute
from precadvisor.backends.cuda.ctypes_route import CtypesRoute
from precadvisor.backends.cuda.route import CudaError, Handle, Route

OUT_OF_MEMORY = 2
KernelArgument = c_int | c_uint | c_uint64 | c_float | c_double


class Launch:
    """A kernel with its arguments packed once, so that calling it costs little."""

    def __init__(
        self,
        driver: "Driver",
        kernel: Handle,
        grid: Sequence[int],
        block: Sequence[int],
        *arguments: KernelArgument,
        shared_bytes: int = 0,
    ) -> None:
        """Pack the grid, the block and pointers to the arguments for cuLaunchKernel."""
        self._arguments = arguments  # The table below points into these.
        self._table = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        sizes = *(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], shared_bytes
        self._launch = driver.route.prepare_launch(kernel, sizes, ctypes.addressof(self._table))
        self._driver = driver
        self._addresses: tuple[int, ...] = ()

    def __call__(self, stream: int = 0, *addresses: int) -> None:
        """Launch the kernel on a CUDA stream, with any `addresses` replacing its first arguments.

        This is not thread-safe.
        """
        if addresses != self._addresses:
            for argument, address in zip(self._arguments, addresses, strict=False):
                argument.value = address
            self._addresses = addresses
        if status := self._launch(stream):
            raise self._driver.error("cuLaunchKernel", status)


class Driver:
    """The initialised CUDA driver, called through cuda-bindings wherever they can serve it.

    Work goes to the default stream of a device's primary context, which libraries share.
    """

    def __init__(self, *, use_bindings: bool = True) -> None:
        """Load and initialise the driver through ctypes, then switch to cuda-bindings if they work."""
        self._ctypes = CtypesRoute()
        self.route: Route = self._ctypes
        self.version: int = self.call("cuDriverGetVersion")  # 1000 × major + 10 × minor
        self.call("cuInit", 0)  # A faulty driver ends here, before the slow import.
        if use_bindings:
            # The bindings raise RuntimeError where their own search for the driver fails.
            with suppress(ImportError, RuntimeError):
                self.route = BindingsRoute(self.version)

    def call(self, function: str, *inputs: object) -> Any:
        """Call a function of the driver, and return its one output or a list of them. Raise `CudaError`."""
        status, *outputs = self.route.call(function, *inputs)
        if status:
            raise self.error(function, status)
        return outputs[0] if len(outputs) == 1 else outputs

    def error(self, function: str, status: int) -> CudaError:
        """Build the exception for a status that a function returned."""
        return CudaError(function, int(status), self._ctypes.error_name(int(status)))

    def device(self, ordinal: int) -> int:
        """Return the driver's handle for a device number."""
        return int(self.call("cuDeviceGet", ordinal))

    def attribute(self, ordinal: int, attribute: int) -> int:
        """Return the value of a CUdevice_attribute."""
        return int(self.call("cuDeviceGetAttribute", attribute, self.device(ordinal)))

    def text(self, function: str, ordinal: int) -> str:
        """Return the string that cuDeviceGetName or cuDeviceGetPCIBusId gives for a device."""
        raw: bytes = self.call(function, 256, self.device(ordinal))
        return raw.split(b"\0")[0].decode(errors="replace").strip()

    def activate(self, ordinal: int) -> None:
        """Make the device's primary context current for the calling thread."""
        self.call("cuCtxSetCurrent", self.call("cuDevicePrimaryCtxRetain", self.device(ordinal)))

    def synchronize(self) -> None:
        """Wait for all work in the current context."""
        self.call("cuCtxSynchronize")

    def load_module(self, ptx: str) -> Handle:
        """Compile PTX and load it into the current context."""
        module: Handle = self.call("cuModuleLoadData", ptx.encode() + b"\0")
        return module

    def kernel(self, module: Handle, name: str) -> Handle:
        """Look up a kernel in a loaded module."""
        kernel: Handle = self.call("cuModuleGetFunction", module, name.encode())
        return kernel


class CurrentDevice:
    """A context manager that makes a device current for the calling thread. Threads may share one."""

    def __init__(self, driver: Driver, ordinal: int) -> None:
        """Retain the device's primary context, and prepare the calls that push and pop it."""
        self._driver = driver
        context = driver.call("cuDevicePrimaryCtxRetain", driver.device(ordinal))
        self._push, self._pop = driver.route.prepare_context_switch(context)

    def __enter__(self) -> None:
        """Push the device's context, or raise `CudaError`."""
        if status := self._push():
            raise self._driver.error("cuCtxPushCurrent", status)

    def __exit__(self, *raised: object) -> None:
        """Pop the context, which makes the thread's previous one current again."""
        self._pop()


class Allocation:
    """Device memory, freed with its last reference."""

    def __init__(self, driver: Driver, size: int) -> None:
        """Allocate `size` bytes on the current GPU. Raise `MemoryError` if they do not fit."""
        self._driver, self.size, self.address = driver, size, 0
        try:
            self.address = int(driver.call("cuMemAlloc", max(size, 1)))
        except CudaError as error:
            if error.code == OUT_OF_MEMORY:
                raise MemoryError("the GPU is out of memory") from None
            raise

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        """Copy bytes to the host, by default from `start` to the end."""
        buffer = ctypes.create_string_buffer(self.size - start if size is None else size)
        self._driver.call("cuMemcpyDtoH", ctypes.addressof(buffer), self.address + start, len(buffer))
        return buffer.raw

    def write(self, content: bytes) -> None:
        """Copy bytes from the host to the start of the allocation."""
        buffer = ctypes.create_string_buffer(content, len(content))
        self._driver.call("cuMemcpyHtoD", self.address, ctypes.addressof(buffer), len(buffer))

    def __del__(self) -> None:
        """Free the device memory, ignoring any error from the driver."""
        if self.address:
            self._driver.route.call("cuMemFree", self.address)  # A lost context has nothing to free.


@cache
def open_driver() -> Driver:
    """Return this process's driver. This initialises CUDA, so only workers and `Advice.function` call it."""
    return Driver()
