"""The normal route to the CUDA driver: NVIDIA's cuda-bindings package."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from precadvisor.backends.cuda.route import Handle


def bindings_release() -> int:
    """Return the major CUDA release that cuda-bindings is built for. Raise ImportError if it is absent."""
    from cuda import bindings

    return int(bindings.__version__.split(".")[0])


class BindingsRoute:
    """A `Route` through cuda-bindings. Building one raises ImportError if they cannot serve the driver."""

    name = "cuda-bindings"

    def __init__(self, driver_version: int) -> None:
        """Import cuda-bindings and initialise CUDA. Raise ImportError if they need a newer driver."""
        # 13.x bindings pass cuInit on a 12.x driver and fail later, on entry points that it lacks.
        if bindings_release() > driver_version // 1000:
            raise ImportError(f"cuda-bindings {bindings_release()} needs a newer driver")
        from cuda.bindings import driver

        self._api = driver
        driver.cuInit(0)

    def call(self, function: str, *inputs: object) -> tuple[Any, ...]:
        """Call a driver function through cuda-bindings, and return its status and then its outputs."""
        if function == "cuDeviceGetAttribute":
            inputs = (self._api.CUdevice_attribute(inputs[0]), inputs[1])
        elif function == "cuFuncSetAttribute":
            inputs = (inputs[0], self._api.CUfunction_attribute(inputs[1]), inputs[2])
        # 12.x bindings keep the first cuDeviceGetUuid, which names a MIG slice's parent.
        newest = "cuDeviceGetUuid_v2" if function == "cuDeviceGetUuid" else function
        status, *outputs = (getattr(self._api, newest, None) or getattr(self._api, function))(*inputs)
        return int(status), *(getattr(output, "bytes", output) for output in outputs)

    def prepare_launch(self, kernel: Handle, sizes: Sequence[int], arguments: int) -> Callable[[int], int]:
        """Return a callable that runs cuLaunchKernel on a given stream, and returns the status."""
        launch_kernel = partial(self._api.cuLaunchKernel, kernel, *sizes)

        def launch(stream: int) -> int:
            status: int = launch_kernel(stream, arguments, 0)[0]
            return status

        return launch

    def prepare_row_copy(
        self, target_pitch: int, source_pitch: int, row_bytes: int, rows: int
    ) -> Callable[[int, int, int], int]:
        """Return a callable that runs cuMemcpy2DAsync within a GPU, given a stream, target and source."""
        copy_2d, layout = self._api.cuMemcpy2DAsync, self._api.CUDA_MEMCPY2D()
        layout.dstMemoryType = layout.srcMemoryType = self._api.CUmemorytype.CU_MEMORYTYPE_DEVICE
        layout.dstPitch, layout.srcPitch = target_pitch, source_pitch
        layout.WidthInBytes, layout.Height = row_bytes, rows

        def copy(stream: int, target: int, source: int) -> int:
            layout.dstDevice, layout.srcDevice = target, source
            status: int = copy_2d(layout, stream)[0]
            return status

        return copy

    def prepare_context_switch(self, context: Handle) -> tuple[Callable[[], int], Callable[[], object]]:
        """Return two callables, which push and pop the CUDA context for the calling thread."""
        push = self._api.cuCtxPushCurrent
        return lambda: push(context)[0], self._api.cuCtxPopCurrent
