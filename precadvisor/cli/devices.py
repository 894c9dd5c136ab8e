"""`precadvisor devices`."""

from typing import Annotated, Any

import typer

from precadvisor.catalog.cpu_names import cpu_names, find_cpu
from precadvisor.catalog.facts.gpus import Product, products
from precadvisor.catalog.gpu_models import product_gpu
from precadvisor.catalog.gpu_names import search_products
from precadvisor.catalog.name_words import counted_names
from precadvisor.catalog.smi_captures import LONGEST_NAME
from precadvisor.catalog.targets import resolve_target
from precadvisor.cli.output import JsonFlag, finding_lines, join_blocks, print_json, table
from precadvisor.core.devices import Device
from precadvisor.core.results import Finding
from precadvisor.core.units import format_bytes, format_rate, squash

_Row = tuple[Device, Product | None]


def devices(
    text: Annotated[
        str | None, typer.Argument(metavar="TEXT", help="Part of a name, or a profile or capture to read.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List or search the devices that --device can name."""
    rows = _search(text) if not text or counted_names(text[:LONGEST_NAME]) == [(text, 1)] else []
    findings: tuple[Finding, ...] = ()
    sizes: list[str] = []
    if text and not rows:
        target = resolve_target(text)
        rows, findings = [(device, None) for device in target.profile.devices], target.findings
        sizes = list(dict.fromkeys(filter(None, map(_size, target.profile.devices))))
    if as_json:
        print_json({"devices": [_plain(*row) for row in rows], "findings": findings})
        return
    heading = ("name", "architecture", "capability", "memory", "bandwidth", "fp32", "tensor fp16", "evidence")
    unconfirmed = any(product and not product.confirmed for _, product in rows)
    legend = ["* marks a GPU whose figures are unconfirmed."] if unconfirmed else []
    blocks = [table([heading, *(_cells(*row) for row in rows)]), legend, sizes, finding_lines(findings)]
    print(join_blocks(blocks))


def _size(device: Device) -> str | None:
    """Describe a device's number of cores or SMs and its clock, or return None if the number is unknown."""
    nouns = {"sm_count": "SMs", "compute_units": "compute units", "cores": "cores"}
    count = next((f"{n} {noun}" for name, noun in nouns.items() if (n := getattr(device, name))), None)
    clock = device.max_clock_hz
    return count and f"{device.name}: {count}" + (f" at {clock / 1e6:.0f} MHz." if clock else ".")


def _search(text: str | None) -> list[_Row]:
    """List the database's GPUs and CPUs that match the text, or all of them."""
    found = search_products(text) if text else products().values()
    part = squash(text or "")
    cpus = [find_cpu(name) for name in cpu_names() if not text or (part and part in squash(name))]
    return [
        *((product_gpu(product), product) for product in found),
        *((cpu, None) for cpu in cpus if cpu),
    ]


def _plain(device: Device, product: Product | None) -> dict[str, Any]:
    """Return a device's JSON, with the source of its figures if it is a known product."""
    origin = {"source": product.source, "confirmed": product.confirmed} if product else {}
    return device.to_dict() | origin


def _cells(device: Device, product: Product | None) -> tuple[str, ...]:
    """Format a device's name, architecture, memory, bandwidth and peak rates as the cells of a table row."""
    single, tensor = device.peak("fp32"), device.peak("fp16", "matrix")
    bandwidth = device.bandwidth_bytes_per_second
    return (
        product.name if product else device.name,
        device.architecture or "",
        device.compute_capability or device.gfx_target or "",
        f"{device.memory_bytes / 2**30:.0f} GiB" if device.memory_bytes else "",
        f"{format_bytes(bandwidth)}/s" if bandwidth else "",
        format_rate(single.ops_per_second) if single else "",
        format_rate(tensor.ops_per_second) if tensor else "",
        (single.evidence if single else "") + ("*" if product and not product.confirmed else ""),
    )
