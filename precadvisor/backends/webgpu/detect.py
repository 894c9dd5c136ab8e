"""Detects this machine's GPUs without CUDA, by merging what the system, WebGPU and PyTorch report."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from importlib import util

from precadvisor.backends.choices import asked_for
from precadvisor.backends.cpu.detect import detect_cpu
from precadvisor.backends.webgpu.adapter_info import AMD, APPLE, INTEL, AdapterInfo, join
from precadvisor.backends.webgpu.adapters import all_adapters, webgpu_gpus
from precadvisor.backends.webgpu.kernel_files import THIS_KERNEL, KernelFiles
from precadvisor.backends.webgpu.system import system_gpus
from precadvisor.backends.webgpu.torch_devices import kinds_of_torch, torch_gpus
from precadvisor.catalog.described_gpus import describe_gpu, with_estimated_peaks
from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.core.devices import GPU_MAKERS, Gpu
from precadvisor.core.results import Finding
from precadvisor.core.units import describe_exception

_KINDS = {AMD: "amd-gpu", INTEL: "intel-gpu", APPLE: "apple-gpu"}
_GUESSES = ("device-family", "device-assumed")  # Findings that say that the product was guessed.
_GROUP = "Add your user to the group render (sudo usermod -aG render $USER), and log in again."
_VULKAN = "Install its Vulkan driver (on Debian and Ubuntu, mesa-vulkan-drivers), or a PyTorch built for it."
_WGPU = "pip install wgpu, which needs Python 3.11 or later."


def detect_gpus() -> Iterator[Gpu | Finding]:
    """Yield each usable GPU without CUDA, and a finding for each problem."""
    faults: list[Finding] = []

    def gpus_from(name: str, source: Callable[[], Iterable[AdapterInfo]]) -> list[AdapterInfo]:
        """List the GPUs that `source()` reports, or none if the package `name` is not installed.

        If the call fails, add a finding to `faults` and return an empty list.
        """
        try:
            return list(source()) if util.find_spec(name) else []
        except Exception as error:
            message = f"{name} cannot list the GPUs: {describe_exception(error)}."
            faults.append(Finding("gpu-driver-fault", "warning", message, f"Reinstall {name}."))
            return []

    adapters = gpus_from("wgpu", lambda: webgpu_gpus(all_adapters(), asked_for()))
    seen = join(join(system_gpus(), adapters), gpus_from("torch", torch_gpus))
    yield from faults
    yield from describe_all(seen, kinds_of_torch(), detect_cpu().memory_bytes)


def describe_all(
    adapters: Sequence[AdapterInfo],
    torch_kinds: Sequence[str],
    host_bytes: int | None,
    kernel: KernelFiles = THIS_KERNEL,
) -> Iterator[Gpu | Finding]:
    """Yield a `Gpu` for each usable adapter, discrete ones first, and findings about the others.

    `torch_kinds` are the kinds of device that PyTorch is built for, and `host_bytes` is the size of RAM.
    """
    reached = [seen for seen in adapters if seen.api or seen.torch_device]
    reached.sort(key=lambda seen: (bool(seen.software), bool(seen.integrated), not seen.torch_device))
    for index, seen in enumerate(reached):
        if seen.software and torch_kinds:  # A software driver runs on the CPU.
            seen = seen._replace(torch_device="cpu")
        gpu = replace(_describe(seen, host_bytes), id=f"gpu:{index}", **kernel.readings(seen.pci_address))
        yield gpu
        if gpu.kind in torch_kinds and not any(o.torch_device for o in (seen, *reached)):
            message = f"PyTorch is built for such GPUs, but does not see the {gpu.name}."
            fix = "Check that its maker's compute runtime is installed and supports it."
            yield Finding("gpu-unseen-by-torch", "info", message, fix)
    yield from (_unreachable(seen, kernel) for seen in adapters if seen not in reached)


def _describe(seen: AdapterInfo, host_bytes: int | None) -> Gpu:
    """Build a `Gpu` from a detected adapter's properties, with peak rates estimated from the database."""
    kind = _KINDS.get(seen.vendor_id, "other-gpu")
    name, memory, integrated = _name(seen), seen.memory_bytes, seen.integrated
    description = GpuDescription(
        name, memory_bytes=memory, compute_units=seen.compute_units, kind=kind, gfx_target=seen.target
    )
    if described := describe_gpu(description):
        integrated = described.gpu.integrated if integrated is None else integrated
        if not any(finding.rule in _GUESSES for finding in described.findings):
            name, memory = described.gpu.name, memory or (None if integrated else described.gpu.memory_bytes)
    gpu = Gpu(
        id="",
        kind=kind,
        name=name,
        features={} if seen.has_fp64 is None else {"fp64": seen.has_fp64},
        # An integrated GPU takes the host's memory, beyond what the firmware has set aside for it.
        memory_bytes=max(memory or 0, host_bytes or 0) or None if integrated else memory,
        usable_memory_bytes=_usable_bytes(seen, host_bytes) if integrated else None,
        gfx_target=seen.target,
        compute_units=seen.compute_units,
        max_clock_hz=seen.max_clock_hz,
        api=seen.api,
        adapter=seen.adapter,
        pci_address=seen.pci_address,
        torch_device=seen.torch_device,
        driver_version=seen.driver_version,
        integrated=integrated,
    )
    return with_estimated_peaks(gpu)[0]


def _usable_bytes(seen: AdapterInfo, host_bytes: int | None) -> int | None:
    """Return how much memory an integrated GPU's driver lets it use, if the driver says so."""
    own, shared = seen.memory_bytes or 0, seen.shared_bytes
    if shared is None and seen.vendor_id == AMD:  # Its own memory may be only the firmware's frame buffer.
        return own if 2 * own > (host_bytes or 2 * own) else None
    # A limit that covers all of the system's memory cannot be reached, so it is kept just below that.
    return max(own, min(shared or 0, host_bytes - 1) if host_bytes else shared or 0) or None


def _name(seen: AdapterInfo) -> str:
    """Return the adapter's name, or else one made from its maker and gfx target."""
    maker = GPU_MAKERS[_KINDS.get(seen.vendor_id, "other-gpu")]
    return seen.name or " ".join(filter(None, [maker, "GPU", seen.target]))


def _unreachable(seen: AdapterInfo, kernel: KernelFiles) -> Finding:
    """Report a GPU that the system lists, but that neither WebGPU nor PyTorch can use."""
    if seen.pci_address and not kernel.may_open(seen.pci_address):
        cause, fix = "this user may not open it", _GROUP
    else:
        cause, fix = "neither WebGPU nor PyTorch reaches it", _VULKAN if util.find_spec("wgpu") else _WGPU
    place = f" at {seen.pci_address}" if seen.pci_address else ""
    return Finding("gpu-unreachable", "info", f"The {_name(seen)}{place} cannot be used: {cause}.", fix)
