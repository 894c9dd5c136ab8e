"""The memory size of a described GPU: the size that was stated, or else one that it is sold with."""

from dataclasses import replace

from precadvisor.catalog.facts.gpus import Product, editions_of
from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.catalog.gpu_match import Match
from precadvisor.catalog.memory_sizes import GIB, with_assumed_memory, with_stated_memory
from precadvisor.catalog.name_words import read_words
from precadvisor.catalog.other_gpu_names import named_memory_gb
from precadvisor.core.devices import Gpu, has_cuda
from precadvisor.core.units import squash

_CARVE_OUT = 5 * GIB  # An AMD APU with less memory of its own than this borrows the rest from the system.


def with_memory(gpu: Gpu, seen: GpuDescription, match: Match) -> Gpu:
    """Set the GPU's memory size to the one reported in `seen`, or else to its product's usual size."""
    if has_cuda(gpu):
        stated = seen.memory_bytes or _bytes_in_nvidia_name(seen.name, match.product)
    elif gpu.integrated:
        usable = _usable_bytes(gpu, seen)
        gpu = replace(gpu, usable_memory_bytes=usable)
        stated = max(seen.system_memory_bytes or (named_memory_gb(seen.name) or 0) * GIB, usable or 0)
    else:
        stated = seen.memory_bytes or (named_memory_gb(seen.name) or 0) * GIB
    if stated:
        return with_stated_memory(gpu, stated)
    if not gpu.memory_bytes:
        return gpu
    if match.stand_in:
        return replace(gpu, memory_sizes_bytes=(gpu.memory_bytes,))
    product = match.product
    editions = editions_of(product) if has_cuda(gpu) else [product, *match.others]
    sizes = [size for edition in editions for size in edition.memory_sizes_gb]
    twins = [each.memory_gb for each in editions if _differs_only_in_memory(each, product)]
    return with_assumed_memory(gpu, sizes, min([product.memory_gb, *twins]))


def _bytes_in_nvidia_name(name: str, product: Product) -> int:
    """Return the memory size that the name gives, or 0 if it gives none."""
    named = read_words(name).memory_gb or 0
    # A size in the name may be part of the product's own name: in "GH200 480GB" it is the CPU's memory.
    if named and any(f"{named}gb" in squash(known) for known in (product.name, *product.aliases)):
        return round(product.memory_gb * GIB)
    return named * GIB


def _usable_bytes(gpu: Gpu, seen: GpuDescription) -> int | None:
    """Return how much of the system's memory an integrated GPU may use, if the description says so."""
    stated = seen.memory_bytes or seen.free_memory_bytes
    return None if gpu.gfx_target and (stated or 0) < _CARVE_OUT else stated


def _differs_only_in_memory(edition: Product, product: Product) -> bool:
    """Return whether the edition is the same card with another memory size, sold under the same name."""
    return (
        product.name in edition.aliases
        and edition.units == product.units
        and edition.bandwidth_gb_per_second == product.bandwidth_gb_per_second
    )
