"""The GPUs in the output of rocminfo, rocm-smi and amd-smi."""

import re
from collections.abc import Iterator

from precadvisor.catalog.gpu_captures import blocks, bytes_in, number_in, value_of
from precadvisor.catalog.gpu_description import GpuDescription

_GFX = re.compile(r"gfx\d{2,3}[0-9a-f]\b")
# rocm-smi has printed the last digit in decimal.
_MISPRINTED = {"gfx9010": "gfx90a", "gfx9012": "gfx90c"}
_NAMING_KEYS = ("Device ID|GPU ID", "Card Series", "Device Name", "Card Model")
_CONCISE_ROW = re.compile(r"(?m)^[ \t]*(\d{1,3}) +(?:\d{1,3} +|\[0x\w+ : )(0x[0-9a-f]{4})\b")
# Each GPU has two lines in amd-smi's table: its address and name, and then its used and total memory.
_TABLE_ROWS = re.compile(
    r"\| *[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d +([^|\n]{1,80})\|.{0,100}\n"
    r".{0,120}?(?:/ ?(\d{1,9} ?MB)|N/A) *\| *(?=\n|$)"
)
_VRAM = re.compile(
    r'(?i)(?:\bvram"?:[\s{]{1,40}(?:[^\n]{0,100}\n){0,6}?\s{0,40}"?(?:vram_)?size|total_vram)'
    r'"?:[\s{]{0,40}(?:"value": *)?"?(\d{1,9})'
)


def _gfx(text: str) -> str | None:
    """Return the first gfx target in the text, or None."""
    found = _GFX.search(text)
    return found and _MISPRINTED.get(found[0], found[0])


def from_rocminfo(text: str) -> Iterator[GpuDescription]:
    """Read the GPUs in rocminfo's output, or in the lines that `grep Name` or `grep gfx` keeps of it."""
    for agent in blocks(r"(?<!\w )Name: +gfx\d", text):
        agent = re.split(r"\bAgent \d", agent)[0]
        gfx, megahertz = _gfx(agent), number_in(value_of(r"Max Clock Freq\. \(MHz\)", agent))
        name = value_of("Marketing Name", agent)
        yield GpuDescription(
            name or gfx or "AMD GPU",
            pci_device_id=number_in(value_of("Chip ID", agent)),
            memory_bytes=bytes_in(value_of("Size", agent.partition("Pool Info")[2])),
            compute_units=number_in(value_of("Compute Unit", agent)),
            kind="amd-gpu",
            gfx_target=gfx,
            clock_hz=megahertz * 1e6 if megahertz else None,
        )


def rocminfo_cpu(text: str) -> str | None:
    """Return the CPU's name from rocminfo's output, or None."""
    found = re.search(r"Marketing Name: +(.{1,200})\n\s*Vendor Name: +CPU", text)
    return found and found[1].strip()


def from_amd_smi(text: str) -> Iterator[GpuDescription]:
    """Read `amd-smi static`, as text or JSON. The output of `amd-smi metric` may add the memory size."""
    reports: dict[str, str] = {}
    for block in blocks(r'\bGPU: *\d+\s*\n|"gpu": *\d', text):
        index = re.findall(r"\d+", block)[0]
        reports[index] = reports.get(index, "") + block
    for report in reports.values() or [text[:20_000]]:
        name, gfx = value_of("market_name", report), _gfx(value_of("target_graphics_version", report))
        if name or gfx:
            pci, size = value_of("device_id", report), _VRAM.search(report)
            yield GpuDescription(
                name if name not in ("", "N/A") else f"AMD GPU {gfx or pci}",
                pci_device_id=number_in(pci, 16),
                memory_bytes=size and bytes_in(f"{size[1]} MB"),
                compute_units=number_in(value_of("num_compute_units", report)),
                kind="amd-gpu",
                gfx_target=gfx,
            )


def from_amd_smi_table(text: str) -> Iterator[GpuDescription]:
    """Read the GPUs in the table that amd-smi prints by default, where a long name has lost its start."""
    for row in _TABLE_ROWS.finditer(text if "GPU-Name" in text else ""):
        name = re.sub(r"^\.\.\.[a-z]*", "AMD", row[1].strip())
        yield GpuDescription(name, memory_bytes=bytes_in(row[2] or ""), kind="amd-gpu")


def from_rocm_smi(text: str) -> Iterator[GpuDescription]:
    """Read the GPUs in rocm-smi's text, JSON or CSV. Its plain table has only each card's PCI id."""
    cards: dict[str, list[str]] = {}
    for index, line in re.findall(r"GPU\[(\d{1,3})\]\s*: *(.{1,300})", text):
        cards.setdefault(index, []).append(line)
    for index, fields in re.findall(r'"card(\d{1,3})": *(\{[^{}]{0,20000})', text):
        cards.setdefault(index, []).append(fields)
    if heading := re.search(r"(?m)^device,.{1,20000}", text):
        for index, row in re.findall(r"(?m)^card(\d{1,3})(,.{1,20000})", text):
            pairs = zip(heading[0].split(","), row.split(","), strict=False)
            cards.setdefault(index, []).extend(f"{key}: {cell}" for key, cell in pairs)
    if "Concise Info" in text or "(DID" in text:
        for index, pci in _CONCISE_ROW.findall(text):
            cards.setdefault(index, []).append(f"Device ID: {pci}")
    for lines in cards.values():
        report = "\n".join(lines)
        values = [value_of(key, report) for key in _NAMING_KEYS]
        # Releases differ in which of these hold a name, and which an id.
        ids = [value for value in values if value.startswith("0x")]
        names = [value for value in values if value not in (*ids, "", "N/A")]
        gfx = _gfx(value_of("GFX Version", report))
        if names or ids or gfx:
            yield GpuDescription(
                names[0] if names else f"AMD GPU {gfx or ids[0]}",
                pci_device_id=number_in(ids[0], 16) if ids else None,
                memory_bytes=number_in(value_of(r"VRAM Total Memory \(B\)", report)),
                kind="amd-gpu",
                gfx_target=gfx,
            )
