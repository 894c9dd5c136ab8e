"""A GPU that is not at hand: what was said of it, filled in from the database."""

import re
from dataclasses import replace
from typing import NamedTuple

from precadvisor.catalog.facts.architectures import architecture_names, nearest_capability, rates_of
from precadvisor.catalog.facts.gpus import Family, Product, editions_of, family_of_chip, typical_product
from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.catalog.gpu_models import identify
from precadvisor.catalog.gpu_names import Clues, Match, find_product, guess_product, stand_in
from precadvisor.catalog.memory_sizes import GIB, with_assumed_memory, with_stated_memory
from precadvisor.catalog.name_words import read_words, slug
from precadvisor.core.devices import Gpu, Peak
from precadvisor.core.errors import BadInput
from precadvisor.core.results import Finding
from precadvisor.core.units import join_words, quote, squash

_MIG_NAME = re.compile(r"(?i)\s*\bMIG[ -](?:\dc\.)?([1-8])g\.([1-9]\d{0,2})gb\S*")
# "GRID V100DX-32Q": the card, letters for its variant, and the guest's memory in GB.
_VIRTUAL_NAME = re.compile(r"(?i)(?:GRID )?(.*\dS?)(?:D|DX|X|XM|P)?-([1-9]\d{0,2})[ABCQ]")
_CAPABILITY = re.compile(
    r"(?i)(?:sm|cc|compute(?:[ _-]capability)?)[ _:=-]*([1-9]\d?)[._]?(\d)[af]?|([1-9]\d?)\.(\d)"
)


class Described(NamedTuple):
    gpu: Gpu
    product: Product
    findings: tuple[Finding, ...]


def describe_gpu(seen: GpuDescription, *, guess: bool = True) -> Described | None:
    """None if nothing says what GPU this is. Without `guess`, every word of the name must fit a product."""
    mig, virtual = _MIG_NAME.search(seen.name), _VIRTUAL_NAME.fullmatch(seen.name)
    card = virtual[1] if virtual else _MIG_NAME.sub("", seen.name)
    match = _match(card, seen._replace(memory_bytes=None) if virtual else seen, guess=guess)
    if match is None:
        return None
    product, findings = match.product, match.findings
    capability = seen.compute_capability or product.compute_capability
    gpu = replace(
        _with_memory(product_gpu(product, capability, seen.pci_device_id), card, seen, match),
        mig=seen.mig,
        driver_version=seen.driver_version,
        cuda_version=seen.cuda_version,
    )
    if match.stand_in:  # Under the stand-in's name it would be given the stand-in's measurements.
        gpu = replace(_with_sms(gpu, seen.compute_units or product.sms), id=slug(seen.name), name=seen.name)
    if virtual:
        gpu = with_stated_memory(replace(gpu, id=slug(seen.name), name=seen.name), int(virtual[2]) * GIB)
        message = f"{seen.name} is a virtual GPU. The times hold while no other guest uses its card."
        findings += (Finding("device-share", "info", message),)
    if mig:
        gpu = _slice(gpu, product.sms * int(mig[1]) // product.mig_slices, int(mig[2]) * GIB, mig[0].strip())
    elif seen.mig_sms and seen.mig_memory_bytes:
        gpu = _slice(gpu, seen.mig_sms, seen.mig_memory_bytes, f"MIG {seen.mig_sms} SMs")
    elif seen.mig:
        message = f"{gpu.name} is in MIG mode, but no slice is shown. The times are for the whole card."
        findings += (Finding("device-share", "warning", message, "`nvidia-smi -L` lists the slices."),)
    return Described(gpu, product, findings + _doubts(match, capability))


def describe_capability(text: str) -> Described | None:
    """For "sm_86", "8.6" or "Turing"."""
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
    return describe_gpu(GpuDescription(names[0], capabilities[0]))


def with_estimated_peaks(gpu: Gpu) -> tuple[Gpu, tuple[Finding, ...]]:
    """For a GPU that was detected but not measured. What was detected is kept."""
    if gpu.peaks:
        return gpu, ()
    seen = GpuDescription(
        gpu.jetson_module or gpu.name, gpu.compute_capability, memory_bytes=gpu.memory_bytes
    )
    described = describe_gpu(seen)
    assert described is not None  # A capability is enough.
    model = described.gpu
    if gpu.sm_count:
        model = _with_sms(model, gpu.sm_count)
    filled = replace(
        gpu,
        architecture=gpu.architecture or model.architecture,
        features={**model.features, **gpu.features},
        tensor_precisions=gpu.tensor_precisions or model.tensor_precisions,
        bandwidth_bytes_per_second=gpu.bandwidth_bytes_per_second or model.bandwidth_bytes_per_second,
        peaks=model.peaks,
    )
    return filled, described.findings


def product_gpu(product: Product, capability: str | None = None, pci_device_id: int | None = None) -> Gpu:
    """Its peaks are the rates of one SM, times the SMs and the boost clock."""
    capability = capability or product.compute_capability
    rates = rates_of(product.name, capability, pci_device_id).scaled(product.vector, product.matrix)
    traits = identify(product.name, capability, pci_device_id)
    clock, tensor_clock = product.clock_mhz * 1e6, (product.tensor_clock_mhz or product.clock_mhz) * 1e6
    kinds = (
        (rates.vector, "vector", clock, True),
        (rates.emulated, "vector", clock, False),
        (rates.matrix, "matrix", tensor_clock, True),
    )
    return Gpu(
        id=slug(product.name),
        name=f"NVIDIA {product.name}",
        architecture=traits.architecture,
        features=traits.features,
        memory_bytes=round(product.memory_gb * GIB),
        bandwidth_bytes_per_second=product.bandwidth_gb_per_second * 1e9 * rates.attainable,
        peaks=tuple(
            Peak(precision, unit, None, rate * product.sms * hertz, native=native, evidence="estimated")
            for per_clock, unit, hertz, native in kinds
            for precision, rate in per_clock.items()
        ),
        compute_capability=capability,
        tensor_precisions=tuple(name for name in traits.tensor_precisions if name in rates.matrix),
        sm_count=product.sms,
        l2_bytes=round(product.l2_mib * 2**20),
        max_clock_hz=clock,
        integrated=product.integrated,
    )


def _match(name: str, seen: GpuDescription, *, guess: bool) -> Match | None:
    chip = family_of_chip(seen.pci_device_id) if seen.pci_device_id else None
    capability = seen.compute_capability or (chip.like.compute_capability if chip else None)
    clues = Clues(capability, seen.memory_bytes and seen.memory_bytes / GIB, seen.compute_units)
    if capability and int(capability.split(".")[0]) < 3:
        raise BadInput(f"compute capability {capability} is older than Kepler (3.0), the oldest covered")
    try:
        match = find_product(name, clues) or (guess_product(name, clues) if guess else None)
    except BadInput:
        if capability is None:
            raise
        match = None
    if capability is None or (match and match.product.compute_capability == capability):
        return match
    if chip and chip.like.compute_capability == capability:
        return stand_in(name, chip, chip.like)
    typical = typical_product(nearest_capability(capability))
    return stand_in(name, Family(f"compute capability {capability}", typical), typical)


def _with_memory(gpu: Gpu, name: str, seen: GpuDescription, match: Match) -> Gpu:
    """Use the size that was stated, or else assume one of the product's editions."""
    product, named = match.product, read_words(name).memory_gb
    # A size in the name may be part of the product's own: "GH200 480GB" is the CPU's.
    own = any(f"{named}gb" in squash(known) for known in (product.name, *product.aliases))
    if seen.memory_bytes or named:
        gigabytes = named if named and not own else product.memory_gb
        return with_stated_memory(gpu, seen.memory_bytes or round(gigabytes * GIB))
    if match.stand_in:
        return replace(gpu, memory_sizes_bytes=(round(product.memory_gb * GIB),))
    editions = editions_of(product)
    # An edition that differs only in its memory is sold under the same name, so it may be the user's.
    twins = [
        e.memory_gb
        for e in editions
        if product.name in e.aliases
        and e.sms == product.sms
        and e.bandwidth_gb_per_second == product.bandwidth_gb_per_second
    ]
    sizes = [*product.other_memory_gb, *(each.memory_gb for each in editions)]
    return with_assumed_memory(gpu, sizes, min([product.memory_gb, *twins]))


def _with_sms(gpu: Gpu, sms: int) -> Gpu:
    share = sms / (gpu.sm_count or sms)
    peaks = tuple(peak._replace(ops_per_second=peak.ops_per_second * share) for peak in gpu.peaks)
    return replace(gpu, sm_count=sms, peaks=peaks)


def _slice(card: Gpu, sms: int, memory_bytes: int, label: str) -> Gpu:
    """A slice has the share of the cache and the bandwidth that it has of the memory."""
    share = min(1, memory_bytes / (card.memory_bytes or memory_bytes))
    return replace(
        _with_sms(card, max(1, min(sms, card.sm_count or sms))),
        id=slug(f"{card.id} {label}"),
        name=card.name if label in card.name else f"{card.name} {label}",
        mig=True,
        memory_bytes=memory_bytes,
        memory_sizes_bytes=(),
        l2_bytes=round((card.l2_bytes or 0) * share),
        bandwidth_bytes_per_second=(card.bandwidth_bytes_per_second or 0) * share,
    )


def _doubts(match: Match, capability: str) -> tuple[Finding, ...]:
    nearest = nearest_capability(capability)
    if nearest != capability:
        message = f"Compute capability {capability} is unknown to this release, and is treated as {nearest}."
        return (Finding("capability-unknown", "warning", message, "Upgrade precadvisor."),)
    if not (match.product.confirmed or match.stand_in):
        message = f"The clock, SM count and bandwidth of the {match.product.name} are unconfirmed figures."
        return (Finding("device-unconfirmed", "info", message),)
    if "bandwidth_gb_per_second" in match.product.unconfirmed and not match.stand_in:
        message = f"The bandwidth of the {match.product.name} is an unconfirmed figure."
        return (Finding("device-unconfirmed", "info", message),)
    return ()
