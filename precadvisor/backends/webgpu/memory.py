"""Trial arrays for a GPU that runs no kernels of ours: they stay on the host, and torch copies them."""

from collections.abc import Callable, Sequence
from typing import Any

from precadvisor.backends.arrays import Array, to_numpy
from precadvisor.backends.cpu.memory import HostMemory, host_free_bytes
from precadvisor.core.devices import Gpu

_FREE_SHARE = 0.9


class TorchMemory(HostMemory):
    """The `Memory` of a GPU that PyTorch reaches. Its arrays are made and compared on the host."""

    def __init__(self, device: Gpu) -> None:
        """Import torch, and find its module for this GPU, such as `torch.xpu` or `torch.mps`."""
        import torch

        super().__init__(device)
        self._torch, self._place = torch, torch.device(device.torch_device)
        self._module = getattr(torch, self._place.type)
        self._own_bytes = None if device.integrated else device.memory_bytes

    def synchronize(self) -> None:
        """Wait for all work that PyTorch has launched on the GPU."""
        if self._place.index is None:
            self._module.synchronize()
        else:
            self._module.synchronize(self._place)

    def free_bytes(self) -> int:
        """Return how many bytes a benchmark may allocate, as each array is in both RAM and GPU memory."""
        if self._own_bytes is None:
            return super().free_bytes() // 2
        try:
            free = self._module.mem_get_info(self._place)[0]
        except (RuntimeError, AttributeError):  # Intel's driver tells for only some of its GPUs.
            free = self._own_bytes - self._module.memory_reserved(self._place)
        return min(host_free_bytes(None), int(_FREE_SHARE * free))

    def used_bytes(self) -> int:
        """Return the memory that PyTorch's allocator or Metal's driver holds on the device."""
        if self._place.type == "cpu":
            return super().used_bytes()
        if self._place.type == "mps":
            return int(self._module.driver_allocated_memory())
        return int(self._module.memory_reserved(self._place))

    def copier(self, inputs: Sequence[Array], output: Array) -> Callable[[], None]:
        """Return a callable that copies the inputs to the GPU and the output back."""
        *sources, result = (self._bytes_of(array).clone() for array in (*inputs, output))
        *targets, made = (each.to(self._place, copy=True) for each in (*sources, result))

        def copy() -> None:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
            result.copy_(made)

        return copy

    def _bytes_of(self, array: Array) -> Any:
        """Return a uint8 tensor that shares the array's memory."""
        return self._torch.from_numpy(to_numpy(array).reshape(-1).view("uint8"))
