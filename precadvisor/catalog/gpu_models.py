"""What a model of GPU can do, and how fast, according to the database alone."""

import re
from dataclasses import replace
from typing import NamedTuple

from precadvisor.catalog.facts.architectures import Rates, rates_of
from precadvisor.catalog.facts.gpus import Product
from precadvisor.catalog.facts.other_gpus import Architecture, architectures
from precadvisor.catalog.memory_sizes import GIB
from precadvisor.catalog.name_words import slug
from precadvisor.core.devices import Gpu, Peak
from precadvisor.core.precisions import PRECISIONS


class GpuTraits(NamedTuple):
    """The fields of a `Gpu` that follow from its architecture."""

    architecture: str
    features: dict[str, bool | None]
    tensor_precisions: tuple[str, ...]


def identify(name: str, compute_capability: str, pci_device_id: int | None = None) -> GpuTraits:
    """Look up an NVIDIA GPU's architecture, features and tensor core precisions.

    `pci_device_id` is the 16-bit id without the vendor's. An unknown capability counts as the nearest.
    """
    rates = rates_of(name, compute_capability, pci_device_id)
    return GpuTraits(rates.architecture, _nvidia_features(rates), _tensor_precisions(rates))


def product_gpu(product: Product, pci_device_id: int | None = None) -> Gpu:
    """Build a `Gpu` from a database product's specs, with estimated peak rates and bandwidth.

    Each peak is the operations per clock of one SM or compute unit, times their number and the clock.
    """
    gpu = Gpu(
        id=slug(re.sub(r"^(AMD|Intel) ", "", product.name)),
        kind=product.kind,
        name=product.name,
        memory_bytes=round(product.memory_gb * GIB) or None,
        compute_capability=product.compute_capability or None,
        gfx_target=product.gfx_target,
        l2_bytes=round(product.l2_mib * 2**20) or None,
        max_clock_hz=product.clock_mhz * 1e6,
        integrated=product.integrated,
    )
    if product.compute_capability:
        rates = rates_of(product.name, product.compute_capability, pci_device_id)
        gpu = replace(
            gpu, name=f"NVIDIA {gpu.name}", sm_count=product.units, features=_nvidia_features(rates)
        )
    else:
        design = architectures()[product.architecture]
        rates = Rates(design.name, design.vector, design.matrix, {}, design.attainable)
        gpu = replace(gpu, compute_units=product.units, features=_other_features(design))
    rates = rates.scaled(product.vector, product.matrix)
    return replace(
        gpu,
        architecture=rates.architecture,
        bandwidth_bytes_per_second=product.bandwidth_gb_per_second * 1e9 * rates.attainable,
        peaks=_peaks(product, rates),
        tensor_precisions=_tensor_precisions(rates),
    )


def _peaks(product: Product, rates: Rates) -> tuple[Peak, ...]:
    """Estimate a GPU's peak operations per second for each precision, on its vector and matrix units."""
    clock, tensor_clock = product.clock_mhz * 1e6, (product.tensor_clock_mhz or product.clock_mhz) * 1e6
    groups = (
        (rates.vector, "vector", clock, True),
        (rates.emulated, "vector", clock, False),
        (rates.matrix, "matrix", tensor_clock, True),
    )
    return tuple(
        Peak(precision, unit, None, rate * product.units * hertz, native=native, evidence="estimated")
        for per_clock, unit, hertz, native in groups
        for precision, rate in per_clock.items()
    )


def _tensor_precisions(rates: Rates) -> tuple[str, ...]:
    """Return the precisions that have a tensor-core rate, in the standard order."""
    return tuple(precision for precision in PRECISIONS if precision in rates.matrix)


def _nvidia_features(rates: Rates) -> dict[str, bool | None]:
    """Return the `features` of an NVIDIA GPU with these rates."""
    return {
        "tensor_cores": bool(rates.matrix),
        "fp16_arithmetic": "fp16" in rates.vector,
        "fast_fp16": rates.vector.get("fp16", 0) >= rates.vector["fp32"],
        "bf16": "bf16" in rates.vector,
        "int8_dot": "int8" in rates.vector,
    }


def _other_features(design: Architecture) -> dict[str, bool | None]:
    """Return the `features` of an AMD, Intel or Apple GPU of the architecture."""
    return {
        "matrix_units": bool(design.matrix),
        "fp64": design.has("fp64"),
        "fp16_arithmetic": design.has("fp16"),
        "fast_fp16": design.has("fp16"),
        "bf16": design.has("bf16"),
        "int8_dot": design.has("int8"),
        "fp8_fnuz": design.fp8_fnuz,
    }
