"""The GPUs in the logs of llama.cpp and Ollama.

Either program can list one card under several back ends, such as CUDA and Vulkan, so each back end gives a
list of its own. A log of several runs repeats its lines, so devices are told apart by their ids.
"""

import re
from itertools import islice
from typing import Any

from precadvisor.catalog.gpu_captures import SOFTWARE, bytes_in, number_in
from precadvisor.catalog.gpu_description import GpuDescription

_MOST_LINES = 5000
_OLLAMAS_BACK_ENDS = ("cuda", "rocm", "vulkan", "metal", "oneapi")
_BACK_END = r"(?P<back_end>CUDA|ROCm|Vulkan|SYCL|Metal|MTL)(?P<index>\d{0,3})"
_LLAMA_CPP_LINES = (
    r"Device (?P<index>\d{1,3}): (?P<name>[^,\n]{1,200}), "
    r"(?:compute capability (?P<capability>[1-9]\d?\.\d)\b|(?P<gfx>gfx\d{2,3}[0-9a-f])\b)"
    r"(?:.{0,100}?VRAM: (?P<total>\d{1,9} MiB))?",
    r"ggml_(?P<back_end>vulkan): (?P<index>\d{1,3}) = (?P<name>.{1,200}?) \([^()]{1,60}\) \| uma",
    rf"{_BACK_END} {{0,9}}: (?P<name>.{{1,200}}?) \((?P<total>\d{{1,9}} MiB), \d+ MiB free",
    rf"using device {_BACK_END} \((?P<name>.{{1,200}}?)\)(?: \([\w :.]{{1,20}}\))?"
    r" - (?P<free>\d{1,9} MiB) free",
    r"ggml_(?P<back_end>metal)\w{0,30}: (?:GPU name|picking default device): +"
    r"(?:MTL\d \()?(?P<name>(?!MTL)[\w ]{1,100})",
)
_METAL_LIMIT = re.compile(r"recommendedMaxWorkingSetSize *= *(\d{1,7}\.\d\d) (MiB|MB)")


def from_llama_cpp(text: str) -> list[list[GpuDescription]]:
    """Read the GPUs in a llama.cpp log, as one list for each of its back ends."""
    cards: dict[str, dict[int, dict[str, Any]]] = {}
    for pattern in _LLAMA_CPP_LINES:
        for line in islice(re.finditer(pattern, text), _MOST_LINES):
            said = {key: value for key, value in line.groupdict().items() if value}
            # A build for ROCm runs the code for CUDA, and older ones print a made-up compute capability.
            on_amd = "gfx" in said or re.search("AMD|Radeon", said["name"])
            back_end = said.get("back_end", "rocm" if on_amd else "cuda").lower().replace("mtl", "metal")
            card = cards.setdefault(back_end, {}).setdefault(int(said.get("index", 0)), {})
            card.update(said | card | ({"capability": None} if on_amd else {}))
    limit = _metal_limit(text)
    return [
        [
            GpuDescription(
                card["name"].strip(),
                card.get("capability"),
                memory_bytes=bytes_in(card.get("total", "")) or (limit if back_end == "metal" else None),
                free_memory_bytes=bytes_in(card.get("free", "")),
                gfx_target=card.get("gfx"),
                api="Metal" if back_end == "metal" else None,
            )
            for _, card in sorted(listed.items())
            if not SOFTWARE.search(card["name"])
        ]
        for back_end, listed in cards.items()
    ]


def _metal_limit(text: str) -> int | None:
    """Return the bytes that Metal lets the GPU use, if the log states that."""
    if not (found := _METAL_LIMIT.search(text)):
        return None
    # Builds from 2023 wrote MB and meant MiB. In that unit, the limit is a whole number of thirds of a GiB.
    thirds = 3 * float(found[1]) / 1024
    binary = found[2] == "MiB" or abs(thirds - round(thirds)) < 1e-4
    return round(float(found[1]) * (2**20 if binary else 1e6)) or None


def from_ollama(text: str) -> list[list[GpuDescription]]:
    """Read the GPUs in an Ollama server log, as one list for each of its back ends."""
    cards: dict[str, dict[str, GpuDescription]] = {}
    for line in islice(re.finditer(r'msg="inference compute" (.{1,1000})', text), _MOST_LINES):
        said = {key: value.strip('"') for key, value in re.findall(r'(\w{1,20})=("[^"]*"|\S*)', line[1])}
        library, compute = said.get("library", "").lower(), said.get("compute", "")
        name = said.get("description") or re.sub(rf"^{_BACK_END}$", "", said.get("name", ""))
        pci = re.fullmatch(r"1002:(\w{4})", name)  # Older releases name an AMD GPU by its PCI id.
        gfx = re.fullmatch(r"gfx\d{2,3}[0-9a-f]", compute)
        if library in _OLLAMAS_BACK_ENDS and (name or gfx) and not SOFTWARE.search(name):
            cards.setdefault(library, {})[said.get("id", "")] = GpuDescription(
                f"AMD GPU {compute}" if pci or not name else name,
                compute if library == "cuda" and re.fullmatch(r"[1-9]\d?\.\d", compute) else None,
                pci_device_id=pci and number_in(pci[1], 16),
                memory_bytes=bytes_in(said.get("total", "")),
                gfx_target=gfx and gfx[0],
                api="Metal" if library == "metal" else None,
            )
    return [list(listed.values()) for listed in cards.values()]
