"""Detects this machine's NVIDIA GPUs through the CUDA driver."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from functools import partial
from uuid import UUID

from precadvisor.backends.cuda import faults, nvml
from precadvisor.backends.cuda.driver import Driver, open_driver
from precadvisor.backends.cuda.jetson import THIS_JETSON, Jetson
from precadvisor.backends.cuda.route import BrokenDriverError, CudaError, NoDriverError
from precadvisor.backends.cuda.state import gpu_state
from precadvisor.catalog.gpu_models import identify
from precadvisor.core.devices import Gpu
from precadvisor.core.results import Finding
from precadvisor.core.units import printable

_PROHIBITED, _EXCLUSIVE = 2, 3
_DEVICE_UNAVAILABLE, _INVALID_DEVICE = 46, 101


class _Attribute(IntEnum):
    """The values of CUdevice_attribute that detection reads."""

    CLOCK_KHZ = 13
    SM_COUNT = 16
    INTEGRATED = 18
    COMPUTE_MODE = 20
    MEMORY_CLOCK_KHZ = 36
    L2_BYTES = 38
    MAJOR = 75
    MINOR = 76


def detect_gpus(jetson: Jetson = THIS_JETSON) -> Iterator[Gpu | Finding]:
    """Yield each usable NVIDIA GPU, and a finding for each problem with a GPU or the driver."""
    try:
        driver = open_driver()
        count = driver.call("cuDeviceGetCount")
    except NoDriverError:
        yield faults.no_driver()
        return
    except (CudaError, BrokenDriverError) as error:
        yield faults.driver_fault(error)
        return
    for ordinal in range(count):
        try:
            yield from _examine(driver, ordinal, jetson)
        except CudaError as error:
            yield faults.lost_gpu(f"cuda:{ordinal}", error)
    if hidden := faults.hidden_gpus(visible=count):
        yield hidden


def _examine(driver: Driver, ordinal: int, jetson: Jetson) -> Iterator[Gpu | Finding]:
    """Yield CUDA device number `ordinal` as a `Gpu` if it is usable, and a `Finding` for each problem."""
    gpu_id = f"cuda:{ordinal}"
    bus_id = None
    with suppress(CudaError):
        bus_id = driver.text("cuDeviceGetPCIBusId", ordinal)
    compute_mode = _optional(driver, ordinal, _Attribute.COMPUTE_MODE)
    if bus_id and nvml.is_lost(bus_id):
        yield faults.lost_gpu(gpu_id, "it has fallen off the bus")
    elif compute_mode == _PROHIBITED:
        yield faults.prohibited_gpu(gpu_id)
    else:
        gpu = _describe(driver, ordinal, bus_id)
        if compute_mode == _EXCLUSIVE:
            yield faults.exclusive_gpu(gpu_id, taken=_is_taken(driver, ordinal))
        gpu = gpu_state(_with_jetson(gpu, jetson) if gpu.integrated else gpu, jetson)
        yield gpu
        if gpu.throttle_reasons is None:
            yield faults.unwatched_gpu(gpu_id)


def _describe(driver: Driver, ordinal: int, bus_id: str | None) -> Gpu:
    """Build a `Gpu` from the driver and NVML.

    Sizes come from CUDA: under MIG it sees the slice, while NVML sees the whole card.
    """
    optional = partial(_optional, driver, ordinal)
    name = printable(driver.text("cuDeviceGetName", ordinal))
    major, minor = (driver.attribute(ordinal, part) for part in (_Attribute.MAJOR, _Attribute.MINOR))
    integrated = bool(optional(_Attribute.INTEGRATED))
    uuid = _uuid(driver, ordinal)
    card = nvml.Card(uuid and f"gpu-{uuid}", bus_id, integrated=integrated)
    mig_enabled, _pending = card.get("MigMode") or (False, False)
    mig = bool(mig_enabled) or " MIG " in name
    pci = card.get("PciInfo")
    traits = identify(name, f"{major}.{minor}", pci.pciDeviceId >> 16 if pci else None)
    return Gpu(
        id=f"cuda:{ordinal}",
        name=name,
        compute_capability=f"{major}.{minor}",
        **traits._asdict(),
        sm_count=driver.attribute(ordinal, _Attribute.SM_COUNT),
        memory_bytes=driver.call("cuDeviceTotalMem", driver.device(ordinal)),
        l2_bytes=optional(_Attribute.L2_BYTES),
        max_clock_hz=_hertz(optional(_Attribute.CLOCK_KHZ)),
        memory_clock_hz=_hertz(optional(_Attribute.MEMORY_CLOCK_KHZ)),
        driver_version=nvml.ask("nvmlSystemGetDriverVersion"),
        cuda_version=f"{driver.version // 1000}.{driver.version % 1000 // 10}",
        mig=mig,
        integrated=integrated,
        uuid=uuid and f"{'mig' if mig else 'gpu'}-{uuid}",
    )


def _with_jetson(gpu: Gpu, jetson: Jetson) -> Gpu:
    """Add the Jetson module and JetPack release, if the GPU is a Jetson's."""
    module, jetpack = jetson.module(), jetson.jetpack()
    if not (module or jetpack):
        return gpu  # Not every integrated GPU is a Jetson's.
    # The driver's memory clock is not to be trusted on Tegra, and the true one needs root.
    return replace(gpu, jetson_module=module, jetpack=jetpack, memory_clock_hz=None)


def _optional(driver: Driver, ordinal: int, attribute: _Attribute) -> int | None:
    """Return a device attribute, or None if the driver does not have it."""
    with suppress(CudaError):
        return driver.attribute(ordinal, attribute)
    return None


def _hertz(kilohertz: int | None) -> float | None:
    """Convert kilohertz to hertz. Zero or None means unknown, and gives None."""
    return kilohertz * 1e3 if kilohertz else None


def _uuid(driver: Driver, ordinal: int) -> str | None:
    """Return the GPU's UUID, or None if the driver cannot give it."""
    with suppress(CudaError, BrokenDriverError):
        return str(UUID(bytes=bytes(driver.call("cuDeviceGetUuid", driver.device(ordinal)))))
    return None


def _is_taken(driver: Driver, ordinal: int) -> bool:
    """Return whether another process holds a GPU that is in exclusive mode.

    It tries to open the GPU, because a container hides the processes outside it.
    """
    device = driver.device(ordinal)
    try:
        driver.call("cuDevicePrimaryCtxRetain", device)
    except CudaError as error:
        return error.code in (_DEVICE_UNAVAILABLE, _INVALID_DEVICE)  # Older drivers give the second.
    driver.call("cuDevicePrimaryCtxRelease", device)
    return False
