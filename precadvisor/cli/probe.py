"""`precadvisor probe`."""

from typing import Annotated

import typer

from precadvisor.api.advising import make_profile
from precadvisor.backends import backend_of
from precadvisor.cli.output import (
    JsonFlag,
    bold,
    finding_lines,
    join_blocks,
    json_text,
    paragraph,
    progress_line,
    table,
)
from precadvisor.core.devices import Device, Peak
from precadvisor.core.results import Profile
from precadvisor.core.units import format_bytes, format_rate, printable


def probe(
    device: Annotated[
        str | None,
        typer.Option(
            "--device", metavar="DEVICE", help="Only this one, as recommend names it. Default: all."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Detect this machine's devices and measure what each can do in each precision."""
    with progress_line() as progress:
        profile = make_profile(device, progress)
    print(json_text(profile) if as_json else render_profile(profile))


def render_profile(profile: Profile) -> str:
    """Format a machine's detected devices, their peak throughputs and its libraries for the terminal."""
    blocks = [_device_lines(device) for device in profile.devices]
    found = [f"{name} {library['version']}" for name, library in profile.libraries.items() if library]
    blocks += [
        [paragraph(f"Libraries: {', '.join(found)}.")] if found else [],
        finding_lines(profile.findings),
    ]
    return join_blocks(blocks)


def _device_lines(device: Device) -> list[str]:
    """Return the lines that describe a device, its features and its peak throughput in each precision."""
    facts: list[object] = [device.architecture, device.memory_bytes and format_bytes(device.memory_bytes)]
    facts += backend_of(device).facts(device)
    facts += [
        device.bandwidth_bytes_per_second and f"bandwidth {format_bytes(device.bandwidth_bytes_per_second)}/s"
    ]
    lines = [
        bold(printable(f"{device.id}: {device.name}")),
        paragraph(", ".join(map(str, filter(None, facts))), "  "),
    ]
    for label, state in (("has", True), ("lacks", False), ("unknown", None)):
        if names := [name for name, present in device.features.items() if present is state]:
            lines.append(paragraph(f"{label}: {', '.join(names)}", "  "))
    if device.peaks:
        heading = ("precision", "unit", "threads", "peak", "spread", "evidence", "instruction", "")
        lines += ["", *table([heading, *map(_peak_row, device.peaks)], "  ")]
    return lines


def _peak_row(peak: Peak) -> tuple[str, ...]:
    """Format a device's peak throughput in one precision as the cells of a table row."""
    return (
        peak.precision,
        peak.unit,
        str(peak.threads or ""),
        ("≥ " if peak.lower_bound else "") + format_rate(peak.ops_per_second),
        "" if peak.spread is None else f"{peak.spread:.1%}",
        peak.evidence,
        peak.instruction or "",
        "" if peak.native else "emulated",
    )
