"""What we know of a device. The fields are those of a profile's JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from precadvisor.core.plain import Plain

# A GPU's state when it was last looked at.
LIVE_FIELDS = ("clock_hz", "power_watts", "temperature_celsius", "utilisation", "throttle_reasons")
# The kinds of GPU that are not NVIDIA's, and their makers. Kind "gpu" promises a compute capability.
OTHER_GPU_MAKERS = {"amd-gpu": "AMD", "intel-gpu": "Intel", "apple-gpu": "Apple", "other-gpu": None}
OTHER_GPU_KINDS = tuple(OTHER_GPU_MAKERS)
GPU_GROUP = "all-gpus"  # The id of a machine's GPUs, taken together.


class Peak(NamedTuple):
    """The most operations per second that one kind of unit reached. A multiply-add counts as two."""

    precision: str
    unit: str  # "vector" or "matrix"
    threads: int | None  # None on a GPU
    ops_per_second: float
    spread: float | None = None
    native: bool = True
    lower_bound: bool = False
    evidence: str = "measured"
    instruction: str | None = None


@dataclass(frozen=True, kw_only=True)
class Device(Plain):
    """What every kind of device has."""

    id: str
    kind: str
    name: str
    architecture: str | None = None
    features: Mapping[str, bool | None] = field(default_factory=dict)
    memory_bytes: int | None = None
    bandwidth_bytes_per_second: float | None = None
    peaks: tuple[Peak, ...] = ()
    # Where `memory_bytes` is a guess from the device's name: every size that it is sold with.
    memory_sizes_bytes: tuple[int, ...] = ()

    def peak(self, precision: str, unit: str = "vector", *, one_thread: bool = False) -> Peak | None:
        """The fastest peak of that kind, if the device has one."""
        matching = [
            peak
            for peak in self.peaks
            if (peak.precision, peak.unit) == (precision, unit)
            and (not one_thread or peak.threads in (1, None))
        ]
        return max(matching, key=lambda peak: peak.ops_per_second, default=None)


@dataclass(frozen=True, kw_only=True)
class Cpu(Device):
    """All of a machine's processors, as far as this process may use them."""

    id: str = "cpu"
    kind: str = "cpu"
    flags: tuple[str, ...] = ()  # Those that matter to arithmetic, under Linux's names.
    cores: int | None = None
    threads: int | None = None  # What this process may use, after affinity and quotas.
    one_thread_bandwidth_bytes_per_second: float | None = None


@dataclass(frozen=True, kw_only=True)
class Gpu(Device):
    """An NVIDIA GPU, or a MIG slice of one."""

    kind: str = "gpu"
    compute_capability: str
    tensor_precisions: tuple[str, ...] = ()
    sm_count: int | None = None
    l2_bytes: int | None = None
    max_clock_hz: float | None = None
    memory_clock_hz: float | None = None
    launch_seconds: float | None = None
    driver_version: str | None = None
    cuda_version: str | None = None  # The newest CUDA that the driver supports.
    mig: bool | None = None
    integrated: bool | None = None
    power_limit_watts: float | None = None
    jetson_module: str | None = None
    jetpack: str | None = None
    power_mode: str | None = None
    # The state when the device was last looked at.
    clock_hz: float | None = None
    power_watts: float | None = None
    temperature_celsius: float | None = None
    utilisation: float | None = None
    throttle_reasons: tuple[str, ...] | None = None
    uuid: str | None = None  # Names one physical card, so it stays out of profiles.

    @property
    def capability(self) -> tuple[int, int]:
        major, minor = self.compute_capability.split(".")
        return int(major), int(minor)

    @property
    def ordinal(self) -> int:
        return int(self.id.removeprefix("cuda:"))


@dataclass(frozen=True, kw_only=True)
class OtherGpu(Device):
    """A GPU without CUDA. Its kind is one of `OTHER_GPU_KINDS`."""

    kind: str = "other-gpu"
    gfx_target: str | None = None  # AMD's name for the instruction set, such as gfx1100.
    tensor_precisions: tuple[str, ...] = ()
    compute_units: int | None = None  # AMD's compute units, Intel's Xe cores or Apple's GPU cores.
    l2_bytes: int | None = None
    max_clock_hz: float | None = None
    launch_seconds: float | None = None
    api: str | None = None  # Through which it was found: Vulkan, Metal or D3D12.
    adapter: int | None = None  # Its place among WebGPU's adapters.
    pci_address: str | None = None
    # If it is integrated: the most memory that its driver lets it use, where the driver said so.
    usable_memory_bytes: int | None = None
    torch_device: str | None = None  # What the installed PyTorch calls it, if that reaches it.
    driver_version: str | None = None
    integrated: bool | None = None
    # The state when the device was last looked at.
    clock_hz: float | None = None
    power_watts: float | None = None
    temperature_celsius: float | None = None
    utilisation: float | None = None
    throttle_reasons: tuple[str, ...] | None = None


def kind_in_words(device: Device) -> str:
    """Such as "CPU", "GPU" or "AMD GPU"."""
    if device.kind in OTHER_GPU_MAKERS:
        return f"{OTHER_GPU_MAKERS[device.kind] or ''} GPU".strip()
    return device.kind.upper()


def figure(device: Device, name: str) -> Any:
    """A field that only some devices have, such as `sm_count` or `threads`. None where this one lacks it."""
    return getattr(device, name, None)


def has_cuda(device: Device) -> bool:
    return figure(device, "compute_capability") is not None


def is_gpu(device: Device) -> bool:
    return has_cuda(device) or device.kind in OTHER_GPU_KINDS


def is_gpu_group(device: Device) -> bool:
    """Return whether the device stands for several GPUs that share a model."""
    return device.id == GPU_GROUP


def is_graphics_card(device: Device) -> bool:
    """Return whether the device is a whole GPU with memory of its own."""
    return is_gpu(device) and not (figure(device, "integrated") or figure(device, "mig"))


def tensor_precisions(device: Device) -> tuple[str, ...]:
    return tuple(figure(device, "tensor_precisions") or ())


def lacks(device: Device, precision: str) -> bool:
    """Whether the device is known to have no instruction for the precision, however slow."""
    feature = {"fp64": "fp64", "fp16": "fp16_arithmetic", "bf16": "bf16", "int8": "int8_dot"}[precision]
    return device.features.get(feature) is False


def has_fast(device: Device, precision: str) -> bool | None:
    """Whether the device has arithmetic in the precision that is no slower than FP32's, if that is known."""
    features = device.features
    known = {
        "fp16": features.get("fast_fp16", features.get("fp16_arithmetic")),
        "bf16": features.get("bf16"),
        "int8": features.get("int8_dot"),
    }
    return precision in ("fp32", *tensor_precisions(device)) or known.get(precision, False)
