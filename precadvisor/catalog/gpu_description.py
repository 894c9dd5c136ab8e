"""What a user, a capture or a driver says of a GPU."""

from typing import NamedTuple


class GpuDescription(NamedTuple):
    """What is stated about one GPU. Only the name is required."""

    name: str
    compute_capability: str | None = None
    pci_device_id: int | None = None  # Without the vendor's.
    memory_bytes: int | None = None  # What the GPU itself can use.
    free_memory_bytes: int | None = None  # Some logs give only this.
    mig: bool | None = None
    mig_sms: int | None = None  # With `mig_memory_bytes`, one slice of the card.
    mig_memory_bytes: int | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    compute_units: int | None = None  # On an NVIDIA GPU, its SMs.
    # For other makers' GPUs.
    system_memory_bytes: int | None = None  # An integrated GPU gets a share of it.
    kind: str | None = None
    gfx_target: str | None = None
    clock_hz: float | None = None
    api: str | None = None
