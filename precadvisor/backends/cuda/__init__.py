"""The back end for NVIDIA's GPUs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from precadvisor.backends.base import BackendFor, Probe, Watch
from precadvisor.backends.choices import asked_for
from precadvisor.core.devices import LIVE_FIELDS, Device, Gpu
from precadvisor.core.errors import Error
from precadvisor.core.units import format_seconds

if TYPE_CHECKING:
    from precadvisor.backends.memory import Memory
    from precadvisor.core.results import Finding

_UUID_PREFIXES = ("gpu-", "mig-")


class CudaBackend(BackendFor[Gpu]):
    """The back end that detects and probes NVIDIA's GPUs through the CUDA driver."""

    kind = "gpu"
    source = "the NVIDIA driver about GPUs"
    detection_fix = "Run nvidia-smi. If it hangs or fails too, reboot, and then reinstall the NVIDIA driver."
    speed_variables = (
        "NVIDIA_TF32_OVERRIDE",
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
        "CUPY_TF32",
        "CUDA_LAUNCH_BLOCKING",
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    )

    def may_have_devices(self) -> bool:
        """Return True unless the user has handed NVIDIA's GPUs to the WebGPU back end."""
        return "nvidia" not in asked_for()

    def claims(self, name: str) -> bool:
        """Return whether a name is of the form "gpu", "cuda:N", "gpu:N" or a UUID."""
        return name in ("gpu", "cuda") or name.startswith(("cuda:", "gpu:", *_UUID_PREFIXES))

    def matches(self, name: str, device: Gpu) -> bool:
        """Return whether the name is the GPU's number, or the start of its UUID."""
        if name.startswith(_UUID_PREFIXES):  # As in CUDA_VISIBLE_DEVICES, the start of one is enough.
            return len(name) > 4 and (device.uuid or "")[4:].startswith(name[4:])
        return device.id == (name.replace("gpu:", "cuda:") if ":" in name else "cuda:0")

    def facts(self, device: Gpu) -> Sequence[object]:
        """Return short descriptions of the GPU, such as "132 SMs", for `precadvisor probe` to print."""
        return [
            f"compute capability {device.compute_capability}",
            device.sm_count and f"{device.sm_count} SMs",
            device.max_clock_hz and f"up to {device.max_clock_hz / 1e6:.0f} MHz",
            device.power_limit_watts and f"limit {device.power_limit_watts:.0f} W",
            device.mig and "MIG slice",
            device.jetson_module,
            device.jetpack and f"JetPack {device.jetpack}",
            device.power_mode and f"power mode {device.power_mode}",
            device.driver_version and f"driver {device.driver_version}",
            device.cuda_version and f"CUDA {device.cuda_version}",
            device.tensor_precisions and f"tensor cores for {' '.join(device.tensor_precisions)}",
            device.throttle_reasons and f"throttled by {' and '.join(device.throttle_reasons)}",
            device.launch_seconds and f"launch {format_seconds(device.launch_seconds)}",
        ]

    def versions(self, device: Gpu) -> dict[str, str | None]:
        """Return the versions of the driver, CUDA and JetPack, by name."""
        return {"driver": device.driver_version, "CUDA": device.cuda_version, "JetPack": device.jetpack}

    def busy(self, device: Gpu) -> str | None:
        """Return a phrase that says how busy other programs keep the GPU, or None if it is free."""
        from precadvisor.backends.cuda.rivals import gpu_busy

        return gpu_busy(device)

    def read_state(self, device: Gpu) -> tuple[Device, dict[str, Any]]:
        """Read the GPU's current state, and return the updated GPU with its live readings by name."""
        from precadvisor.backends.cuda.state import gpu_state

        now = gpu_state(device)
        return now, {name: getattr(now, name) for name in LIVE_FIELDS}

    def count(self) -> int | None:
        """Return the number of GPUs that NVML reports, or None if it cannot say."""
        from precadvisor.backends.cuda import nvml

        count: int | None = nvml.ask("nvmlDeviceGetCount")
        return count

    def start(self, device_id: str | None) -> None:
        """Initialise CUDA, and create the context of the GPU `device_id`, such as "cuda:0", if one is given.

        This takes half a second, and releases the GIL.
        """
        from precadvisor.backends.cuda.driver import Driver

        driver = Driver(use_bindings=False)
        if device_id:
            driver.activate(int(device_id.removeprefix("cuda:")))

    def is_idle(self, device: Gpu) -> bool:
        """Return whether the GPU is free, and throttled by nothing but its power cap."""
        from precadvisor.backends.cuda.rivals import is_idle

        return is_idle(device)

    def is_unusable(self, error: Exception) -> bool:
        """Return whether the error comes from the CUDA driver, or says that it is missing or broken."""
        from precadvisor.backends.cuda.route import BrokenDriverError, CudaError, NoDriverError

        return isinstance(error, BrokenDriverError | CudaError | NoDriverError)

    def detect(self) -> Iterator[Device | Finding]:
        """Yield the GPUs that the CUDA driver lists, and a finding for each problem."""
        from precadvisor.backends.cuda.detect import detect_gpus

        return detect_gpus()

    def entered(self, device: Gpu) -> AbstractContextManager[None]:
        """Return a context manager that makes the GPU current for the calling thread."""
        from precadvisor.backends.cuda.driver import CurrentDevice, open_driver

        return CurrentDevice(open_driver(), device.ordinal)

    def open_probe(self, device: Gpu) -> Probe:
        """Load the PTX microkernels on the GPU, and return the probe that times them."""
        from precadvisor.backends.cuda.probe import GpuProbe

        return GpuProbe(device)

    def open_memory(self, device: Gpu) -> Memory:
        """Return a `Memory` that keeps its arrays on the GPU, through the CUDA driver."""
        from precadvisor.backends.cuda.memory import GpuMemory

        return GpuMemory(device)

    def open_watch(self, device: Gpu) -> Watch:
        """Return a `Watch` that checks the GPU for throttling and other processes' use during a benchmark.

        If the check cannot be set up, the `Watch` never reports anything.
        """
        from precadvisor.backends.cuda.rivals import GpuWatch

        try:
            return GpuWatch(device)
        except (OSError, MemoryError, Error):  # The measuring will meet the same fault, and report it.
            return Watch()
