"""An AMD, Intel or Apple GPU: what was said or detected of it, filled in from the database."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from precadvisor.catalog.cpu_names import find_cpu
from precadvisor.catalog.facts.other_gpus import OtherProduct, architectures
from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.catalog.memory_sizes import GIB, with_assumed_memory, with_stated_memory
from precadvisor.catalog.name_words import slug
from precadvisor.catalog.other_gpu_names import OtherMatch, kind_of, match_product, named_memory_gb
from precadvisor.core.devices import Cpu, Gpu, Peak
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.results import Finding
from precadvisor.core.units import join_words, quote

_CARVE_OUT = 5 * GIB  # Below this, an AMD APU's own memory is only a start: it borrows the rest.
_PROBE = "Run `precadvisor probe --json` on it, and pass that file as the device."
_MOST_LISTED = 3


class DescribedOther(NamedTuple):
    gpu: Gpu
    product: OtherProduct
    findings: tuple[Finding, ...]


def describe_other_gpu(seen: GpuDescription) -> DescribedOther | None:
    """None if the database has neither the product nor its family. Only the name is needed."""
    kind = kind_of(seen)
    match = match_product(seen, kind) if kind else None
    if match is None:
        return None
    product = match.product
    units = seen.compute_units or product.units
    clock_mhz = seen.clock_hz / 1e6 if seen.clock_hz else product.clock_mhz
    gpu = other_product_gpu(product._replace(units=units, clock_mhz=clock_mhz))
    gpu = replace(
        _with_memory(gpu, seen, match),
        gfx_target=seen.gfx_target or gpu.gfx_target,
        driver_version=seen.driver_version,
        api=seen.api,
        torch_device="mps" if seen.api == "Metal" else None,  # On a Mac, whoever made the GPU.
    )
    if match.stand_in:  # Under the stand-in's name it would be given the stand-in's measurements.
        gpu = replace(gpu, id=slug(seen.name), name=seen.name, gfx_target=seen.gfx_target)
    return DescribedOther(gpu, product, tuple(_doubts(seen, match)))


def _with_memory(gpu: Gpu, seen: GpuDescription, match: OtherMatch) -> Gpu:
    """Use the size that was stated. Without one, assume the smallest that the name is sold with."""
    own = seen.memory_bytes or (seen.free_memory_bytes if gpu.integrated else None)
    named = (named_memory_gb(seen.name) or 0) * GIB
    if gpu.integrated:
        if gpu.gfx_target and (own or 0) < _CARVE_OUT:
            own = None
        whole = max(seen.system_memory_bytes or named, own or 0)
        gpu = replace(gpu, usable_memory_bytes=own)
    else:
        whole = own or named
    if whole:
        return with_stated_memory(gpu, whole)
    sizes = [size for product in (match.product, *match.others) for size in product.memory_sizes_gb]
    if match.stand_in and gpu.memory_bytes:
        return replace(gpu, memory_sizes_bytes=(gpu.memory_bytes,))
    return with_assumed_memory(gpu, sizes, match.product.memory_gb) if gpu.memory_bytes else gpu


def with_estimated_peaks(gpu: Gpu) -> tuple[Gpu, tuple[Finding, ...]]:
    """For a GPU that was detected. What was detected or measured is kept, and the database adds the rest."""
    seen = GpuDescription(
        gpu.name,
        memory_bytes=gpu.memory_bytes,
        compute_units=gpu.compute_units,
        kind=gpu.kind,
        gfx_target=gpu.gfx_target,
    )
    if (described := describe_other_gpu(seen)) is None:
        return gpu, ()
    model = described.gpu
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


def cpu_beside(described: DescribedOther) -> Cpu | None:
    """The CPU on the same chip, which shares the GPU's memory. Its name says which of the two it is."""
    cpu = find_cpu(described.product.cpu) if described.product.cpu else None
    if cpu is None or described.gpu.name != described.product.name:
        return None
    gpu, cpu = described.gpu, replace(cpu, name=f"{cpu.name} CPU")
    if gpu.memory_bytes and gpu.memory_bytes == gpu.usable_memory_bytes:  # Only the GPU's share was stated.
        larger = [size for size in described.product.memory_sizes_gb if size * GIB > gpu.memory_bytes]
        return with_assumed_memory(cpu, larger)
    return replace(cpu, memory_bytes=gpu.memory_bytes, memory_sizes_bytes=gpu.memory_sizes_bytes)


def other_product_gpu(product: OtherProduct) -> Gpu:
    """Its peaks are the rates of one unit, times the units and the boost clock."""
    design, clock = architectures()[product.architecture], product.clock_mhz * 1e6
    vector = {precision: rate * product.vector.get(precision, 1) for precision, rate in design.vector.items()}
    return Gpu(
        id=slug(re.sub(r"^(AMD|Intel) ", "", product.name)),
        kind=design.kind,
        name=product.name,
        architecture=design.name,
        features={
            "matrix_units": bool(design.matrix),
            "fp64": design.has("fp64"),
            "fp16_arithmetic": design.has("fp16"),
            "fast_fp16": design.has("fp16"),
            "bf16": design.has("bf16"),
            "int8_dot": design.has("int8"),
            "fp8_fnuz": design.fp8_fnuz,
        },
        memory_bytes=round(product.memory_gb * GIB) if product.memory_gb else None,
        bandwidth_bytes_per_second=product.bandwidth_gb_per_second * 1e9 * design.attainable,
        peaks=tuple(
            Peak(precision, unit, None, rate * product.units * clock, evidence="estimated")
            for unit, rates in (("vector", vector), ("matrix", design.matrix))
            for precision, rate in rates.items()
        ),
        gfx_target=product.gfx_target,
        tensor_precisions=tuple(precision for precision in PRECISIONS if precision in design.matrix),
        compute_units=product.units,
        max_clock_hz=clock,
        integrated=product.integrated,
    )


def _doubts(seen: GpuDescription, match: OtherMatch) -> Iterator[Finding]:
    product = match.product
    if match.stand_in:
        message = (
            f"{quote(seen.name)} is no product in the database. The {product.name} stands in for its "
            f"architecture ({product.architecture}), so the times may be far off."
        )
        yield Finding("device-family", "warning", message, _PROBE)
        return
    if others := [other.name for other in match.others]:
        rest = len(others) - _MOST_LISTED
        listed = join_words([*others[:_MOST_LISTED], *[f"{rest} more"] * (rest > 0)])
        message = f"{quote(seen.name)} is taken for the {product.name}. It also fits the {listed}."
        yield Finding("device-assumed", "info", message, "`precadvisor devices` lists the full names.")
    if not product.confirmed:
        message = f"The clock, size and bandwidth of the {product.name} are unconfirmed figures."
        yield Finding("device-unconfirmed", "info", message)
    elif "bandwidth_gb_per_second" in product.unconfirmed:
        message = f"The bandwidth of the {product.name} is an unconfirmed figure."
        yield Finding("device-unconfirmed", "info", message)
