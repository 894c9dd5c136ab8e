"""Shares of one NVIDIA card: MIG slices and virtual GPUs."""

import re
from dataclasses import replace

from precadvisor.catalog.facts.gpus import Product
from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.catalog.memory_sizes import GIB, with_stated_memory
from precadvisor.catalog.name_words import slug
from precadvisor.core.devices import Gpu
from precadvisor.core.results import Finding

_MIG_NAME = re.compile(r"(?i)\s*\bMIG[ -](?:\dc\.)?([1-8])g\.([1-9]\d{0,2})gb\S*")
# "GRID V100DX-32Q": the card, letters for its variant, and the guest's memory in GB.
_VIRTUAL_NAME = re.compile(r"(?i)(?:GRID )?(.*\dS?)(?:D|DX|X|XM|P)?-([1-9]\d{0,2})[ABCQ]")


def whole_card(seen: GpuDescription) -> GpuDescription:
    """Describe the card that a MIG slice or virtual GPU is part of. Any other description is unchanged."""
    if virtual := _VIRTUAL_NAME.fullmatch(seen.name):
        return seen._replace(name=virtual[1], memory_bytes=None)
    return seen._replace(name=_MIG_NAME.sub("", seen.name))


def share_of_card(gpu: Gpu, product: Product, seen: GpuDescription) -> tuple[Gpu, tuple[Finding, ...]]:
    """Scale a whole card's `Gpu` down to the MIG slice or virtual GPU that `seen` describes, if any.

    Also return findings with any caveats, such as that other guests may use a virtual GPU's card.
    """
    findings: tuple[Finding, ...] = ()
    if virtual := _VIRTUAL_NAME.fullmatch(seen.name):
        gpu = with_stated_memory(replace(gpu, id=slug(seen.name), name=seen.name), int(virtual[2]) * GIB)
        message = f"{seen.name} is a virtual GPU. The times hold while no other guest uses its card."
        findings += (Finding("device-share", "info", message),)
    if mig := _MIG_NAME.search(seen.name):
        sms = product.units * int(mig[1]) // product.mig_slices
        gpu = _mig_slice(gpu, sms, int(mig[2]) * GIB, mig[0].strip())
    elif seen.mig_sms and seen.mig_memory_bytes:
        gpu = _mig_slice(gpu, seen.mig_sms, seen.mig_memory_bytes, f"MIG {seen.mig_sms} SMs")
    elif seen.mig:
        message = f"{gpu.name} is in MIG mode, but no slice is shown. The times are for the whole card."
        findings += (Finding("device-share", "warning", message, "`nvidia-smi -L` lists the slices."),)
    return gpu, findings


def with_sm_count(gpu: Gpu, sms: int) -> Gpu:
    """Return the GPU with another number of SMs, and its peaks scaled to match."""
    share = sms / (gpu.sm_count or sms)
    peaks = tuple(peak._replace(ops_per_second=peak.ops_per_second * share) for peak in gpu.peaks)
    return replace(gpu, sm_count=sms, peaks=peaks)


def _mig_slice(card: Gpu, sms: int, memory_bytes: int, label: str) -> Gpu:
    """Build a MIG slice, which gets the same share of the cache and bandwidth as of the memory."""
    share = min(1, memory_bytes / (card.memory_bytes or memory_bytes))
    return replace(
        with_sm_count(card, max(1, min(sms, card.sm_count or sms))),
        id=slug(f"{card.id} {label}"),
        name=card.name if label in card.name else f"{card.name} {label}",
        mig=True,
        memory_bytes=memory_bytes,
        memory_sizes_bytes=(),
        l2_bytes=round((card.l2_bytes or 0) * share),
        bandwidth_bytes_per_second=(card.bandwidth_bytes_per_second or 0) * share,
    )
