"""What PyTorch's runners share: device names, and views between our arrays and torch's tensors."""

import sys
from functools import partial
from typing import Any, ClassVar

from precadvisor.arrays.torch import TorchAdapter
from precadvisor.backends.arrays import ARRAY_TYPES, Array, to_numpy
from precadvisor.core.devices import OTHER_GPU_KINDS, Cpu, Device, lacks
from precadvisor.core.setting import Setting
from precadvisor.runners.array_runners import ArrayRunner
from precadvisor.runners.base import Run, Runner
from precadvisor.runners.nvidia import CudaView, ordinal
from precadvisor.runners.rule import Rule, Verdict, rule, unsupported
from precadvisor.runners.templates import Snippet

_BY_TYPE = {f"torch.{name}": precision for precision, name in ARRAY_TYPES.items()}
# For a GPU that is only named, or whose build of torch is yet to be installed. ROCm calls itself "cuda".
_USUAL_NAMES = {"cpu": "cpu", "intel-gpu": "xpu:0", "apple-gpu": "mps"}


def device_name(device: Device) -> str:
    """Return torch's name for the device, such as "cuda:0"."""
    return device.torch_device or _USUAL_NAMES.get(device.kind, f"cuda:{ordinal(device)}")


def can_use(device: Device) -> bool:
    """Return whether torch, if it is built for the device's kind, can use this particular device."""
    return device.kind not in OTHER_GPU_KINDS or device.torch_device is not None


@rule("torch-build", source="PyTorch's installation guide (https://pytorch.org/get-started/locally/)")
def torch_build(runner: Runner[Any], setting: Setting) -> Verdict | None:
    """PyTorch has builds for the GPUs of NVIDIA, AMD, Intel and Apple, and for no others."""
    if runner.device.kind != "other-gpu" or can_use(runner.device):
        return None
    return unsupported("PyTorch has no build for this GPU.", "Ask with --device cpu.")


def use_device(device: Device) -> None:
    """Make the GPU torch's current device, or on a CPU limit torch to the threads that it may use."""
    import torch

    if isinstance(device, Cpu):
        # torch counts the host's cores, and overshoots a container's quota.
        torch.set_num_threads(min(torch.get_num_threads(), device.threads or 1))
    elif (place := torch.device(device_name(device))).index is not None:
        getattr(torch, place.type).set_device(place)


def release() -> None:
    """Free the device memory that torch has cached, if torch has been imported."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
        if hasattr(torch, "xpu"):
            torch.xpu.empty_cache()
        if torch.backends.mps.is_available():
            torch.mps.empty_cache()


def from_torch(tensor: Any, *, to_host: bool = False) -> Array:
    """Return a tensor as one of our arrays, with complex values as pairs."""
    import torch

    tensor = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).contiguous()
    tensor = tensor.cpu() if to_host else tensor
    return Array(tuple(tensor.shape), _BY_TYPE[str(tensor.dtype)], tensor.data_ptr(), tensor)


class OnTorch(ArrayRunner[Any]):
    """The base class for PyTorch's operation runners."""

    adapter = TorchAdapter
    candidate_rules: ClassVar[tuple[Rule, ...]] = (torch_build,)

    @property
    def on_nvidia(self) -> bool:
        """Whether the GPU is NVIDIA's. Only then are a trial's own arrays on the GPU."""
        return self.device.kind == "gpu"

    @property
    def on_rocm(self) -> bool:
        """Whether the device is an AMD GPU."""
        return self.device.kind == "amd-gpu"

    @property
    def has_fp64(self) -> bool:
        """Whether the device has FP64. Without it, the reference is computed on the host."""
        return not lacks(self.device, "fp64")

    def can_try(self, setting: Setting) -> bool:
        """Return whether the installed PyTorch can use the device, and in FP64 if the setting needs it."""
        return can_use(self.device) and (self.has_fp64 or setting.precision != "fp64")

    def given_as(self, setting: Setting) -> str:
        """Return the precision of the benchmark's inputs, with FP32 for FP64 if the device lacks FP64."""
        given = super().given_as(setting)
        return "fp32" if setting.cast_from == "fp64" and not self.has_fp64 else given

    def view(self, array: Array) -> Any:
        """Return one of our arrays as a tensor: a view on a CPU or an NVIDIA GPU, and otherwise a copy."""
        import torch

        use_device(self.device)
        if self.on_nvidia:
            raw = torch.as_tensor(CudaView(array), device=device_name(self.device))
        else:
            raw = torch.from_numpy(to_numpy(array).reshape(-1).view("uint8"))
        tensor = raw.view(getattr(torch, ARRAY_TYPES[array.precision])).reshape(array.shape)
        return tensor.to(device_name(self.device)) if self.has_fp64 or array.precision != "fp64" else tensor

    def run(self, setting: Setting, call: Any) -> Run:
        """Return the `Run` for a call, which sets torch's TF32 switches and converts the resulting tensor."""
        from precadvisor.libraries.torch.tf32 import allow_tf32

        output = partial(from_torch, to_host=not self.on_nvidia)
        return Run(call, output, lambda: allow_tf32(setting.precision == "tf32"))

    def cast_code(self, name: str, dtype: str) -> str:
        """Return the `.to(...)` expression that casts a tensor, and moves it to the GPU if there is one."""
        return (
            f'{name}.to("{device_name(self.device)}", torch.{dtype})'
            if self.on_accelerator
            else f"{name}.to(torch.{dtype})"
        )

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the program for the setting, with torch's name for the device filled in."""
        return super().snippet(setting, language).adding(device=device_name(self.device))
