"""Builds a GPU of any maker from what is known about it, and fills in the rest from the database."""

import re
from dataclasses import replace
from typing import NamedTuple

from precadvisor.catalog.cpu_names import find_cpu
from precadvisor.catalog.facts.architectures import architecture_names, nearest_capability
from precadvisor.catalog.facts.gpus import Product
from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.catalog.gpu_match import Match
from precadvisor.catalog.gpu_memory import with_memory
from precadvisor.catalog.gpu_models import product_gpu
from precadvisor.catalog.gpu_names import match_product
from precadvisor.catalog.gpu_shares import share_of_card, whole_card, with_sm_count
from precadvisor.catalog.memory_sizes import GIB, with_assumed_memory
from precadvisor.catalog.name_words import read_words, slug
from precadvisor.catalog.other_gpu_names import kind_of
from precadvisor.core.devices import NVIDIA_KIND, Cpu, Gpu, has_cuda
from precadvisor.core.errors import BadInput
from precadvisor.core.results import Finding
from precadvisor.core.units import join_words, quote

_CAPABILITY = re.compile(
    r"(?i)(?:sm|cc|compute(?:[ _-]capability)?)[ _:=-]*([1-9]\d?)[._]?(\d)[af]?|([1-9]\d?)\.(\d)"
)


class Described(NamedTuple):
    """A GPU, the product whose figures it has, and findings that say what was assumed."""

    gpu: Gpu
    product: Product
    findings: tuple[Finding, ...]


def describe_gpu(seen: GpuDescription, *, guess: bool = True) -> Described | None:
    """Build a `Gpu` by matching a reported name and figures to a product in the database.

    Return None if neither the product nor its family is known. Without `guess`, every word of an NVIDIA GPU's
    name must fit a product.
    """
    kind = kind_of(seen) or NVIDIA_KIND
    card = whole_card(seen) if kind == NVIDIA_KIND else seen
    match = match_product(card, kind, guess=guess)
    if match is None:
        return None
    gpu = with_memory(_matched_gpu(match, seen), card, match)
    if match.stand_in:  # Under the stand-in's name it would be given the stand-in's measurements.
        gpu = replace(gpu, id=slug(seen.name), name=seen.name, gfx_target=seen.gfx_target)
    findings = match.findings
    if kind == NVIDIA_KIND:
        gpu, share_findings = share_of_card(gpu, match.product, seen)
        findings += share_findings
    return Described(gpu, match.product, findings + _figure_findings(gpu, match))


def describe_capability(text: str) -> Described | None:
    """Build a typical GPU for text such as "sm_86", "8.6" or "Turing". Return None for any other text."""
    if numbers := _CAPABILITY.fullmatch(text):
        capabilities = [".".join(filter(None, numbers.groups()))]
    else:
        wanted = read_words(text).words
        capabilities = [known for known, name in architecture_names().items() if wanted == {name.lower()}]
    if not capabilities:
        return None
    names = ["sm_" + capability.replace(".", "") for capability in capabilities]
    if len(names) > 1:
        raise BadInput(f"{quote(text)} spans GPUs that need different advice: {join_words(names)}; say which")
    return describe_gpu(GpuDescription(names[0], capabilities[0], kind=NVIDIA_KIND))


def with_estimated_peaks(gpu: Gpu) -> tuple[Gpu, tuple[Finding, ...]]:
    """Fill in a detected GPU's missing peak rates and features from the database.

    Also return findings that say what was assumed.
    """
    if gpu.peaks and has_cuda(gpu):  # Its probe covers every unit, while WebGPU cannot reach matrix units.
        return gpu, ()
    seen = GpuDescription(
        gpu.jetson_module or gpu.name,
        gpu.compute_capability,
        memory_bytes=gpu.memory_bytes,
        compute_units=gpu.compute_units,
        kind=gpu.kind,
        gfx_target=gpu.gfx_target,
    )
    if (described := describe_gpu(seen)) is None:
        return gpu, ()
    model = with_sm_count(described.gpu, gpu.sm_count) if gpu.sm_count else described.gpu
    missing = tuple(peak for peak in model.peaks if not gpu.peak(peak.precision, peak.unit))
    filled = replace(
        gpu,
        architecture=gpu.architecture or model.architecture,
        gfx_target=gpu.gfx_target or model.gfx_target,
        features={**model.features, **{name: has for name, has in gpu.features.items() if has is not None}},
        tensor_precisions=gpu.tensor_precisions or model.tensor_precisions,
        compute_units=gpu.compute_units or model.compute_units,
        bandwidth_bytes_per_second=gpu.bandwidth_bytes_per_second or model.bandwidth_bytes_per_second,
        peaks=(*gpu.peaks, *missing),
    )
    return filled, () if gpu.peaks else described.findings


def cpu_beside(described: Described) -> Cpu | None:
    """Return the CPU on the same chip or module as the GPU, with the memory that they share."""
    gpu, product = described.gpu, described.product
    cpu = find_cpu(product.cpu) if product.cpu else None
    if cpu is None or gpu.name.removeprefix("NVIDIA ") != product.name:
        return None
    if not has_cuda(gpu):  # Both are named after the chip.
        cpu = replace(cpu, name=f"{cpu.name} CPU")
    if gpu.memory_bytes and gpu.memory_bytes == gpu.usable_memory_bytes:  # Only the GPU's share was stated.
        larger = [size for size in product.memory_sizes_gb if size * GIB > gpu.memory_bytes]
        return with_assumed_memory(cpu, larger)
    return replace(cpu, memory_bytes=gpu.memory_bytes, memory_sizes_bytes=gpu.memory_sizes_bytes)


def _matched_gpu(match: Match, seen: GpuDescription) -> Gpu:
    """Build a `Gpu` from the matched database product, overridden by the specs reported in `seen`."""
    product = match.product
    if product.kind == NVIDIA_KIND:
        product = product._replace(
            compute_capability=seen.compute_capability or product.compute_capability,
            units=seen.compute_units if match.stand_in and seen.compute_units else product.units,
        )
        gpu = replace(product_gpu(product, seen.pci_device_id), mig=seen.mig, cuda_version=seen.cuda_version)
    else:
        product = product._replace(
            units=seen.compute_units or product.units,
            clock_mhz=seen.clock_hz / 1e6 if seen.clock_hz else product.clock_mhz,
            gfx_target=seen.gfx_target or product.gfx_target,
        )
        torch_device = "mps" if seen.api == "Metal" else None  # On a Mac, whoever made the GPU.
        gpu = replace(product_gpu(product), api=seen.api, torch_device=torch_device)
    return replace(gpu, driver_version=seen.driver_version)


def _figure_findings(gpu: Gpu, match: Match) -> tuple[Finding, ...]:
    """Return a finding if the compute capability is unknown, or the product's specs are unconfirmed."""
    capability, product = gpu.compute_capability, match.product
    if capability and (nearest := nearest_capability(capability)) != capability:
        message = f"Compute capability {capability} is unknown to this release, and is treated as {nearest}."
        return (Finding("capability-unknown", "warning", message, "Upgrade precadvisor."),)
    if match.stand_in:
        return ()
    if not product.confirmed:
        size = "SM count" if capability else "size"
        message = f"The clock, {size} and bandwidth of the {product.name} are unconfirmed figures."
        return (Finding("device-unconfirmed", "info", message),)
    if "bandwidth_gb_per_second" in product.unconfirmed:
        message = f"The bandwidth of the {product.name} is an unconfirmed figure."
        return (Finding("device-unconfirmed", "info", message),)
    return ()
