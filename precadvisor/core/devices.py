"""The classes that describe a device. Their fields are those of a profile's JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

from precadvisor.core.plain import Plain

# A GPU's state when it was last read.
LIVE_FIELDS = ("clock_hz", "power_watts", "temperature_celsius", "utilisation", "throttle_reasons")
NVIDIA_KIND = "gpu"  # A GPU of this kind always has a compute capability.
GPU_MAKERS = {
    NVIDIA_KIND: "NVIDIA",
    "amd-gpu": "AMD",
    "intel-gpu": "Intel",
    "apple-gpu": "Apple",
    "other-gpu": None,
}
OTHER_GPU_KINDS = tuple(kind for kind in GPU_MAKERS if kind != NVIDIA_KIND)
# The fields of `Gpu` that are only in the JSON of NVIDIA's GPUs, and those that are only in the others'.
NVIDIA_FIELDS = frozenset(
    {
        "compute_capability",
        "sm_count",
        "memory_clock_hz",
        "cuda_version",
        "mig",
        "power_limit_watts",
        "jetson_module",
        "jetpack",
        "power_mode",
        "uuid",
    }
)
NON_NVIDIA_FIELDS = frozenset(
    {"gfx_target", "compute_units", "api", "adapter", "pci_address", "usable_memory_bytes", "torch_device"}
)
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


class _KindSpecificDefaults:
    """The attributes that can be read on any device, though only a `Cpu` or a `Gpu` has them as fields.

    So a CPU's `sm_count` is None, and is not in its JSON.
    """

    flags: tuple[str, ...] = ()
    cores: int | None = None
    threads: int | None = None
    compute_capability: str | None = None
    gfx_target: str | None = None
    tensor_precisions: tuple[str, ...] = ()
    sm_count: int | None = None
    compute_units: int | None = None
    l2_bytes: int | None = None
    max_clock_hz: float | None = None
    api: str | None = None
    pci_address: str | None = None
    usable_memory_bytes: int | None = None
    torch_device: str | None = None
    mig: bool | None = None
    integrated: bool | None = None
    power_mode: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Device(Plain, _KindSpecificDefaults):
    """A CPU, a GPU or another accelerator, with the fields that every kind has."""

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

    @property
    def capability(self) -> tuple[int, ...]:
        """The CUDA compute capability as (major, minor), or an empty tuple for a device without CUDA."""
        return tuple(map(int, self.compute_capability.split("."))) if self.compute_capability else ()

    @property
    def unit_count(self) -> int | None:
        """A GPU's number of SMs, compute units or cores, whichever its maker counts."""
        return self.sm_count or self.compute_units

    def peak(self, precision: str, unit: str = "vector", *, one_thread: bool = False) -> Peak | None:
        """Return the highest throughput known for a precision on the "vector" or "matrix" units, or None.

        With `one_thread`, a CPU's multi-threaded figures are left out.
        """
        matching = [
            peak
            for peak in self.peaks
            if (peak.precision, peak.unit) == (precision, unit)
            and (not one_thread or peak.threads in (1, None))
        ]
        return max(matching, key=lambda peak: peak.ops_per_second, default=None)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Cpu(Device):
    """All of a machine's processors, as far as this process may use them."""

    id: str = "cpu"
    kind: str = "cpu"
    flags: tuple[str, ...] = ()  # Those that matter to arithmetic, under Linux's names.
    cores: int | None = None
    threads: int | None = None  # What this process may use, after affinity and quotas.
    one_thread_bandwidth_bytes_per_second: float | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Gpu(Device):
    """A GPU of any maker, or a MIG slice of one. Its kind is one of `GPU_MAKERS`."""

    kind: str = NVIDIA_KIND
    compute_capability: str | None = None
    gfx_target: str | None = None  # AMD's name for the instruction set, such as gfx1100.
    tensor_precisions: tuple[str, ...] = ()
    sm_count: int | None = None
    compute_units: int | None = None  # AMD's compute units, Intel's Xe cores or Apple's GPU cores.
    l2_bytes: int | None = None
    max_clock_hz: float | None = None
    memory_clock_hz: float | None = None
    launch_seconds: float | None = None
    api: str | None = None  # The API through which it was found: Vulkan, Metal or D3D12.
    adapter: int | None = None  # Its index among WebGPU's adapters.
    pci_address: str | None = None
    # If it is integrated: the most memory that its driver lets it use, where the driver said so.
    usable_memory_bytes: int | None = None
    torch_device: str | None = None  # What the installed PyTorch calls it, if PyTorch can use it.
    driver_version: str | None = None
    cuda_version: str | None = None  # The newest CUDA that the driver supports.
    mig: bool | None = None
    integrated: bool | None = None
    power_limit_watts: float | None = None
    jetson_module: str | None = None
    jetpack: str | None = None
    power_mode: str | None = None
    # The state when the device was last read.
    clock_hz: float | None = None
    power_watts: float | None = None
    temperature_celsius: float | None = None
    utilisation: float | None = None
    throttle_reasons: tuple[str, ...] | None = None
    uuid: str | None = None  # Names one physical card, so it stays out of profiles.

    @property
    def ordinal(self) -> int:
        """The CUDA device number."""
        return int(self.id.removeprefix("cuda:"))

    def to_dict(self) -> dict[str, Any]:
        """Return the GPU's JSON, which has only the fields that apply to its kind."""
        return without_other_makers_fields(super().to_dict())


def without_other_makers_fields(gpu: Mapping[str, Any]) -> dict[str, Any]:
    """Return a GPU's JSON without the fields that do not apply to its kind."""
    left_out = NON_NVIDIA_FIELDS if gpu["kind"] == NVIDIA_KIND else NVIDIA_FIELDS
    return {name: value for name, value in gpu.items() if name not in left_out}


def kind_in_words(device: Device) -> str:
    """Return the device's kind for a message, such as "CPU", "GPU" or "AMD GPU"."""
    if device.kind in OTHER_GPU_KINDS:
        return f"{GPU_MAKERS[device.kind] or ''} GPU".strip()
    return device.kind.upper()


def has_cuda(device: Device) -> TypeGuard[Gpu]:
    """Return whether the device is an NVIDIA GPU."""
    return device.compute_capability is not None


def is_gpu(device: Device) -> bool:
    """Return whether the device is a GPU of any maker."""
    return has_cuda(device) or device.kind in OTHER_GPU_KINDS


def is_gpu_group(device: Device) -> bool:
    """Return whether the device stands for all of a machine's GPUs, with one model split across them."""
    return device.id == GPU_GROUP


def is_graphics_card(device: Device) -> bool:
    """Return whether the device is a whole GPU with memory of its own."""
    return is_gpu(device) and not (device.integrated or device.mig)


def lacks(device: Device, precision: str) -> bool:
    """Return whether the device is known to have no instruction for the precision, however slow."""
    feature = {"fp64": "fp64", "fp16": "fp16_arithmetic", "bf16": "bf16", "int8": "int8_dot"}[precision]
    return device.features.get(feature) is False


def has_fast(device: Device, precision: str) -> bool | None:
    """Return whether arithmetic in the precision is at least as fast as in FP32, or None if unknown."""
    features = device.features
    known = {
        "fp16": features.get("fast_fp16", features.get("fp16_arithmetic")),
        "bf16": features.get("bf16"),
        "int8": features.get("int8_dot"),
    }
    return precision in ("fp32", *device.tensor_precisions) or known.get(precision, False)
