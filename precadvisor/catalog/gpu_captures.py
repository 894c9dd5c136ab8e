"""The GPUs in the output of collect_env, deviceQuery, clinfo, vulkaninfo and system_profiler, or in prose."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.catalog.memory_sizes import bytes_of
from precadvisor.catalog.smi_captures import MOST_GPUS

KINDS_BY_PCI_VENDOR = {"1002": "amd-gpu", "8086": "intel-gpu", "106b": "apple-gpu"}
_WITH_PCI_IDS = ("10de", "1002", "8086")
SOFTWARE = re.compile(r"(?i)llvmpipe|lavapipe|swiftshader|basic render|paravirtual|virtio|vmware")
_NONE = re.compile(r"(?i)no cuda|could not|n/a|none|unknown|$")
_OWN_HEAP = re.compile(
    r"memoryHeaps\[\d\]:\s+size += (\d{1,15})(?:(?!memoryHeaps).){0,400}?HEAP_DEVICE_LOCAL", re.DOTALL
)
_MENTION = re.compile(
    r"(?=[AGHIMNQRTU])"  # This only saves time.
    r"(?:\b|(?<=\dx))"
    r"(?:(?:GeForce |Quadro )?[RG]TX[ -]?(?:PRO |A)?\d{3,4}(?i:[ -]?(?:Ti|Super|Ada|Laptop|Mobile)\b)*"
    r"|(?:NVIDIA|Tesla) G?[ABHKLMPTV]\d{1,3}\b[\w-]{0,20}"
    r"|(?:Radeon|Instinct|Arc|Iris)(?:\((?i:TM|R)\)|[™®])? [\w /]{1,60}"
    r"|RX ?\d{3,4} ?(?:XTX|XT|GRE|M|S)?|MI\d{2,3}[XA]?\b|U?HD Graphics \d{3}"
    r"|Apple M\d(?: Pro| Max| Ultra)?\b)"
    r"(?:(?:,| with)? \(?\d{1,3} ?Gi?B\b(?! (?:of )?(?:RAM|DDR|system)))?"
)


def value_of(key: str, text: str) -> str:
    """Return the value of the first `key: value` or `key = value`, or "". The key is a pattern."""
    found = re.search(rf'(?i)(?<!\w )\b(?:{key})"?[ \t*]*[:=][ \t*]*"?([^"\n]{{0,200}})', text)
    return found[1].strip() if found else ""


def number_in(text: str, base: int = 10) -> int | None:
    """Parse the number that the text starts with. Return None for 0 or no number."""
    found = re.match(r"\(? *(?:0x)?([0-9a-fA-F]{1,8})\b" if base == 16 else r"\(? *([0-9]{1,15})", text)
    return int(found[1], base) or None if found else None


def bytes_in(text: str) -> int | None:
    """Parse the size that the text starts with, such as "8192 MiB". Return None for 0 or no size."""
    found = re.match(r"([0-9]{1,12}(?:\.[0-9]{1,3})?)(?:\(\w+\))? ?([KMG])", text)
    return bytes_of(*found.groups()) or None if found else None


def blocks(start: str, text: str) -> Iterator[str]:
    """Yield the text from each match of the regex `start` up to the next, cut to 20,000 characters."""
    starts = [found.start() for found in islice(re.finditer(start, text), MOST_GPUS + 1)]
    for first, last in zip(starts, [*starts[1:], len(text)], strict=False):
        yield text[first : min(last, first + 20_000)]


def from_collect_env(text: str) -> Iterator[GpuDescription]:
    """Read the GPUs in the output of PyTorch's collect_env.

    vLLM's and others' copies of the script pad the keys. Some pastes have lost their line ends.
    """
    driver = re.search(r"Nvidia driver version *: *(\d{3}\.[\d.]{1,9})", text)
    listed = re.search(r"(?is)GPU models and configuration *:(.{0,20000})", text)
    section = re.split(r"Nvidia driver|cuDNN version|\n *\n(?! *GPU)", listed[1])[0] if listed else ""
    cards = re.findall(r"GPU \d+: *(.{1,200}?) *(?=GPU \d+:|\(UUID|MIG \d|\n|$)", section)
    yield from (GpuDescription(name, driver_version=driver and driver[1]) for name in cards)
    only = section.strip().partition("\n")[0]
    if not (cards or _NONE.match(only)):  # Under ROCm: "AMD Radeon Graphics (gfx1103)".
        gfx = re.search(r"\((gfx\w{3,4})", only)
        yield GpuDescription(re.sub(r"\(gfx.*|NoGCNArch.*", "", only).strip(), gfx_target=gfx and gfx[1])
    for properties in re.findall(r"_XpuDeviceProperties\((.{1,600})", text):
        fields = dict(re.findall(r"(\w+)='?([^',]*)", properties))
        yield GpuDescription(
            fields.get("name", "Intel GPU"),
            pci_device_id=number_in(fields.get("device_id", ""), 16),
            memory_bytes=bytes_in(fields.get("total_memory", "")),
            kind="intel-gpu",
        )
    if chip := re.search(r"\bCPU:\s+(Apple M\d[\w ]{0,6})", text):
        yield GpuDescription(chip[1].strip(), kind="apple-gpu")


def from_device_query(text: str) -> Iterator[GpuDescription]:
    """Read the GPUs in the output of CUDA's deviceQuery."""
    for block in blocks(r'Device \d+: *["“]', text):
        capability = re.match(r"[1-9]\d?\.\d\b", value_of(r"CUDA Capability [\w/ ]{1,40}", block))
        cuda = re.match(r"\d\d?\.\d", value_of("CUDA Driver Version(?: / Runtime Version)?", block))
        cuda = cuda or re.search(r"(?<=Runtime Version) +\d\d?\.\d", block)
        sms = re.search(r"\( *(\d{1,4})\) Multiprocessors", block)
        yield GpuDescription(
            re.split(r'["“”\n]', block)[1],
            capability and capability[0],
            memory_bytes=bytes_in(value_of("Total amount of global memory", block)),
            cuda_version=cuda and cuda[0].strip(),
            compute_units=number_in(sms[1]) if sms else None,
        )


def from_clinfo(text: str) -> Iterator[Iterator[GpuDescription]]:
    """Read the GPUs in the output of clinfo, and yield one iterator of them for each OpenCL platform.

    They are kept apart because several platforms can list the same card.
    """
    for platform in re.split(r"Number of devices:?\s+\d", text, maxsplit=MOST_GPUS)[1:] or [text]:
        # AMD ships a clinfo of its own, which puts a colon after each key and the name near the end.
        start = r"Device Type:\s+CL_DEVICE" if "Board name:" in platform else r"Device Name {2,}\S"
        yield filter(None, map(_opencl_device, blocks(start, platform)))


def _opencl_device(block: str) -> GpuDescription | None:
    """Read one device of clinfo's output, or return None if it is not a real GPU."""

    def value(key: str) -> str:
        """Return the value on the first line that starts with the key, or ""."""
        found = re.search(rf"(?m)^[ \t]{{0,20}}(?:{key})(?::|  )[ \t]*(.{{0,200}})", block)
        return found[1].strip() if found else ""

    driver_name = value("Device Name|Name")
    name = value(r"Device Board Name \(AMD\)|Board name") or driver_name
    if "GPU" not in value("Device Type") or not name or SOFTWARE.search(name):
        return None
    gfx = re.search(r"gfx\d{2,3}[0-9a-f]\b", driver_name)
    capability = re.match(r"[1-9]\d?\.\d\b", value(r"Compute Capability \(NV\)"))
    # For AMD's and Intel's GPUs, OpenCL counts other units than the makers do.
    counted = capability or name.startswith("Apple")
    return GpuDescription(
        name,
        capability and capability[0],
        memory_bytes=number_in(value("Global memory size")),
        compute_units=number_in(value("Max compute units")) if counted else None,
        gfx_target=gfx and gfx[0],
    )


def from_vulkaninfo(text: str) -> Iterator[GpuDescription]:
    """Read the GPUs in the output of vulkaninfo, each once.

    A card that two drivers serve is listed twice. A truncated output may have only "GPU id" lines.
    """
    found: dict[object, GpuDescription] = {}
    for before, after in pairwise(re.split(r"deviceName *= *", text, maxsplit=MOST_GPUS + 1)):
        name, fields = after[:200].partition("\n")[0].strip(), before[-300:]  # The name is the last field.
        vendor = value_of("vendorID", fields).lower().removeprefix("0x")
        pci, kind = number_in(value_of("deviceID", fields), 16), KINDS_BY_PCI_VENDOR.get(vendor)
        pci = pci if vendor in _WITH_PCI_IDS else None
        if name and "TYPE_CPU" not in fields:
            heap = _OWN_HEAP.search(after) if "TYPE_DISCRETE" in fields else None
            seen = GpuDescription(
                name, pci_device_id=pci, memory_bytes=heap and number_in(heap[1]), kind=kind
            )
            found.setdefault(pci or name, seen)
    names = re.findall(r"(?m)GPU id\s{0,9}[:=] *\d+ \((.{1,200})\)[:\t ]*$", text)
    known = {seen.name for seen in found.values()}
    for seen in [
        *found.values(),
        *(GpuDescription(name) for name in dict.fromkeys(names) if name not in known),
    ]:
        name = re.sub(r"^(?:Microsoft Direct3D12|Virtio-GPU Venus) \((.*)\)$", r"\1", seen.name)
        if not SOFTWARE.search(name):
            yield seen._replace(name=re.sub(r" \(NVK \w+\)", "", name))


def from_system_profiler(text: str) -> Iterator[GpuDescription]:
    """Read the GPUs in the text or JSON of macOS's system_profiler.

    Either its hardware report or its displays report may be missing.
    """
    if not any(key in text for key in ("Chipset Model", "Chip:", "chip_type", "sppci_")):
        return
    memory = bytes_in(value_of(r"Memory(?: \(RAM\))?|physical_memory", text))
    seen = []
    for block in blocks(r"Chipset Model *:", text):
        block = re.split(r"Displays:|Hardware Overview", block)[0]
        vendor = re.search(r"0x(\w{4})", value_of("Vendor", block))
        seen.append(
            GpuDescription(
                value_of("Chipset Model", block),
                pci_device_id=number_in(value_of("Device ID", block), 16),
                memory_bytes=bytes_in(value_of(r"VRAM \(Total\)", block)),
                compute_units=number_in(value_of("Total Number of Cores", block)),
                kind=KINDS_BY_PCI_VENDOR.get(vendor[1].lower()) if vendor else None,
            )
        )
    chip = value_of("sppci_model", text) or value_of("Chip|chip_type", text)
    if not seen and (chip.startswith("Apple") or "sppci_model" in text):
        seen.append(GpuDescription(chip, compute_units=number_in(value_of("sppci_cores", text))))
    for gpu in seen:
        shared = memory if gpu.name.startswith("Apple") else None
        if gpu.name and not SOFTWARE.search(gpu.name):
            yield gpu._replace(system_memory_bytes=shared, api="Metal")


def why_no_gpu(text: str) -> str | None:
    """Explain why pasted output of collect_env, rocm-smi or the like shows no GPU. Other text gives None."""
    if "GPU models and configuration" in text:
        return "this collect_env output shows no GPU or CPU; give the device's name"
    if "ROCm System Management" in text:
        return "this rocm-smi output does not say which GPU it is; save `rocm-smi --showproductname`"
    found = SOFTWARE.search(text) if re.search("deviceName|GPU id|Chipset Model", text) else None
    return found and f"its only GPU is {found[0]}, which is software; the real one's driver may be missing"


def mentions(text: str) -> Iterator[tuple[str, str]]:
    """Yield whatever looks like a GPU's name in prose, with the text before it on its line."""
    for found in _MENTION.finditer(text):
        yield found[0].strip(), text[max(found.start() - 100, 0) : found.start()].rpartition("\n")[2]
