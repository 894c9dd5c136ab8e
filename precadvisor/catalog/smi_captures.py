"""The GPUs in nvidia-smi's output: the table, -L, -q, -q -x and CSV."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from xml.parsers import expat

from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.core.errors import BadInput
from precadvisor.core.units import printable, quote

MOST_GPUS = 256
DEEPEST_XML = 32
LONGEST_NAME = 200
_LONGEST_LINE = 400
_LONGEST_CSV_LINE = 100_000

_LISTED_GPU = re.compile(r"\bGPU +\d+: +(.+?)(?: \(UUID|$)")
_LISTED_SLICE = re.compile(r"\b(MIG \S+) +Device +\d+:")
_TABLE_GPU = re.compile(r"(\d+) (.+) (?:On|Off|TCC|WDDM|MCDM|N/A)")
_TABLE_SLICE = re.compile(r"(\d+) \d+ \d+ (\d+)")
_BARE_NAME = re.compile(r"(?i)(?:NVIDIA|GeForce|Tesla|Quadro|TITAN|GRID) [\w ()-]+|Orin \(nvgpu\)")
_FAILURE = re.compile(
    r"NVIDIA-SMI has failed|No devices (?:were )?found|Failed to initialize NVML|"
    r"nvidia-smi.{0,40}(?:not found|not recognized)"
)


def parse_smi_capture(text: str) -> list[GpuDescription]:
    """Read the GPUs in any form of nvidia-smi's output. Other text gives an empty list.

    A card in MIG mode gives its slices, where they are shown.
    """
    lines = text.split("\n")
    short = [" ".join(line[:_LONGEST_LINE].split()) for line in lines]
    readers: tuple[Callable[[], Iterator[GpuDescription]], ...] = (
        lambda: _from_report(_xml_fields(text)),
        lambda: _from_report(_text_fields(short)),
        lambda: _from_list(dict.fromkeys(short)),
        lambda: _from_csv(line[:_LONGEST_CSV_LINE] for line in lines),
        lambda: _from_table(short),  # Late, because it cuts names short.
        lambda: _from_bare_csv(short),
    )
    for read in readers:
        seen = list(islice(read(), MOST_GPUS + 1))
        if len(seen) > MOST_GPUS:
            raise BadInput(f"it lists more than {MOST_GPUS} GPUs")
        if seen:
            return [gpu._replace(name=printable(gpu.name)[:LONGEST_NAME]) for gpu in seen]
    return []


def smi_failure(text: str) -> str | None:
    """Explain why nvidia-smi's output lists no GPU, or return None for other text."""
    if failure := _FAILURE.search(text):
        return f"nvidia-smi listed no GPU there: {quote(failure[0])}"
    if re.search(r"driver_version|compute_cap|memory\.(total|used)|utilization\.gpu", text):
        return "nvidia-smi's output has no GPU's name in it; save `nvidia-smi -q`, or add name to --query-gpu"
    return None


def _bytes(text: str) -> int | None:
    """Parse a size in MiB to bytes. A spreadsheet saves 15360 as "15,360" or "15360,0"."""
    mebibytes = re.fullmatch(r"(\d{1,8})(?:[.,]0+)? ?(?:Mi?B)?", re.sub(r",(?=\d{3})", "", text).strip())
    return int(mebibytes[1]) * 2**20 or None if mebibytes else None


def _count(text: str) -> int | None:
    """Parse a whole number of up to four digits, or return None."""
    return int(text) if re.fullmatch(r"\d{1,4}", text) else None


def _version(text: str) -> str | None:
    """Return the version number that the text starts with, or None."""
    version = re.match(r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}", text)
    return version and version[0]


def _capability(text: str) -> str | None:
    """Parse a compute capability. A spreadsheet saves 9.0 as "9" or "9,0"."""
    numbers = re.fullmatch(r"([1-9][0-9]?)(?:[.,]([0-9])0*)?", text)
    return numbers and f"{numbers[1]}.{numbers[2] or 0}"


def _pci_device_id(text: str) -> int | None:
    """Return the device's half of a PCI id such as 0x233010DE, or None if it is not NVIDIA's."""
    with_vendor = re.fullmatch(r"(?i)(?:0x)?([0-9a-f]{4})10de", text)
    return int(with_vendor[1], 16) if with_vendor else None


def _xml_fields(text: str) -> list[tuple[str, str]]:
    """Flatten the XML of `nvidia-smi -q -x` into the key and value pairs of the text report."""
    start = text.find("<nvidia_smi_log")
    if start < 0:
        return []
    fields: list[tuple[str, str]] = []
    contents: list[list[str]] = []

    def opened(tag: str, _attributes: object) -> None:
        contents.append([])
        if len(contents) > DEEPEST_XML:
            raise BadInput(f"its XML is nested more than {DEEPEST_XML} deep")
        if tag == "fb_memory_usage":
            fields.append(("fb memory usage", ""))

    def closed(tag: str) -> None:
        if value := "".join(contents.pop()).strip():
            fields.append((tag.replace("_", " "), " ".join(value[:_LONGEST_LINE].split())))

    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = opened, closed
    parser.CharacterDataHandler = lambda data: contents[-1].append(data)
    # Starting at the root leaves out the DOCTYPE, so that no entity can be declared.
    body = "".join(text[start:].partition("</nvidia_smi_log>")[:2])
    try:
        parser.Parse(body.encode(errors="replace"), True)
    except expat.ExpatError as error:
        line = error.lineno + text.count("\n", 0, start)
        raise BadInput(f"its XML is broken at line {line}: {expat.ErrorString(error.code)}") from None
    return fields


def _text_fields(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Split each line of `nvidia-smi -q` into its lower-case key and its value."""
    for line in lines:
        key, _, value = line.partition(":")
        yield key.strip("> ").lower(), value.strip()


def _from_report(fields: Iterable[tuple[str, str]]) -> Iterator[GpuDescription]:
    """Read the GPUs in the fields of `nvidia-smi -q` or `-q -x`, which come in the same order.

    Indentation is not used, because pasting loses it.
    """
    machine, card = GpuDescription(""), None
    slices: list[tuple[int, int | None]] = []
    slice_sms, previous = None, ""
    for key, value in fields:
        if key == "driver version" and card:
            break  # The report repeats.
        if key in ("driver version", "kmd version"):
            machine = machine._replace(driver_version=_version(value))
        elif key in ("cuda version", "cuda umd version"):
            machine = machine._replace(cuda_version=_version(value))
        elif key == "product name" and value and not previous.endswith("licensed product"):
            yield from _card_or_slices(card, slices)
            card, slices = machine._replace(name=value), []
        elif card and key in ("device id", "pci device id"):
            card = card._replace(pci_device_id=_pci_device_id(value))
        elif card and (key == "current mig" or (previous, key) == ("mig mode", "current")):
            card = card._replace(mig=value == "Enabled")
        elif key == "multiprocessor count":
            slice_sms = _count(value)
        elif card and key == "total" and previous.endswith("fb memory usage"):
            if slice_sms:
                slices.append((slice_sms, _bytes(value)))
            else:
                card = card._replace(memory_bytes=_bytes(value))
            slice_sms = None
        previous = key or previous
    yield from _card_or_slices(card, slices)


def _card_or_slices(
    card: GpuDescription | None, slices: Iterable[tuple[int, int | None]]
) -> list[GpuDescription]:
    """Return a description of each of the card's MIG slices, or the card itself if it has none.

    Each of `slices` is an SM count and a memory size in bytes. If `card` is None, the list is empty.
    """
    if card is None:
        return []
    return [card._replace(mig=True, mig_sms=sms, mig_memory_bytes=memory) for sms, memory in slices] or [card]


def _from_list(lines: Iterable[str]) -> Iterator[GpuDescription]:
    """Read the GPUs and MIG slices in the output of `nvidia-smi -L`."""
    cards: list[tuple[str, list[str]]] = []
    for line in lines:
        if "UUID" in line and (gpu := _LISTED_GPU.search(line)):
            cards.append((gpu[1], []))
        elif cards and (mig := _LISTED_SLICE.search(line)):
            card, slices = cards[-1]
            slices.append(f"{card} {mig[1]}")
    return (GpuDescription(name) for card, slices in cards for name in slices or [card])


def _from_table(lines: Iterable[str]) -> Iterator[GpuDescription]:
    """Read the GPUs and MIG slices in nvidia-smi's default table."""
    machine, index = GpuDescription(""), None
    cards: dict[str, GpuDescription] = {}
    slices: dict[str, dict[str, tuple[int, int | None]]] = {}
    for line in lines:
        if version := re.search(r"NVIDIA-SMI (\S+)", line):
            cuda = re.search(r"CUDA (?:UMD )?Version: (\S+)", line)
            machine = GpuDescription(
                "", driver_version=_version(version[1]), cuda_version=cuda and _version(cuda[1])
            )
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) < 3:
            continue
        total = _bytes(cells[1].rpartition("/")[2])
        if mig := _TABLE_SLICE.fullmatch(cells[0]):
            if sms := _count(cells[2].partition(" ")[0]):
                slices.setdefault(mig[1], {})[mig[2]] = (sms, total)
        elif gpu := _TABLE_GPU.fullmatch(cells[0]):
            index = gpu[1]
            cards[index] = machine._replace(name=gpu[2])
        elif index and total and not cards[index].memory_bytes:
            cards[index] = cards[index]._replace(memory_bytes=total)
        elif index and cells[2] == "Enabled":
            cards[index] = cards[index]._replace(mig=True)
    for index, card in cards.items():
        yield from _card_or_slices(card, slices.get(index, {}).values())


def _cells(line: str, delimiter: str) -> list[str]:
    """Split one CSV line into its cells. A faulty line has none."""
    with suppress(csv.Error):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return []


def _from_csv(lines: Iterable[str]) -> Iterator[GpuDescription]:
    """Read the GPUs in `--query-gpu` CSV with a heading. A log repeats them, but each is given once."""
    rest = iter(lines)
    heading, delimiter = _csv_heading(rest)
    found = set()
    for line in rest:
        cells = _cells(line, delimiter)
        row = dict(zip(heading, cells, strict=False))
        if len(cells) < len(heading) or row["name"].lower() in ("", "name", "gpu_name"):
            continue
        if len(heading) == 1 and not re.fullmatch(r"[\w ()-]+", row["name"]):
            continue  # The shell's next prompt.
        gpu = GpuDescription(
            row["name"],
            _capability(row.get("compute_cap", "")),
            _pci_device_id(row.get("pci.device_id", "")),
            _bytes(row.get("memory.total", "")),
            mig=row["mig.mode.current"] == "Enabled" if "mig.mode.current" in row else None,
            driver_version=_version(row.get("driver_version", "")),
        )
        identity = (gpu, *(row.get(column) for column in ("index", "uuid", "pci.bus_id")))
        if identity not in found:
            found.add(identity)
            yield gpu


def _csv_heading(lines: Iterator[str]) -> tuple[list[str], str]:
    """Consume lines up to the CSV heading, and return its columns and its delimiter."""
    for line in lines:
        # A command line that is echoed above names the columns too.
        for delimiter in ",;\t" if "name" in line.lower() and "query-gpu" not in line else "":
            cells = [cell.partition(" [")[0].lower() for cell in _cells(line, delimiter)]
            heading = [cell.replace(" ", "_").removeprefix("gpu_") for cell in cells]
            if "name" in heading:
                return heading, delimiter
    return [], ","


def _from_bare_csv(lines: Iterable[str]) -> Iterator[GpuDescription]:
    """Read the GPUs' names in `--format=csv,noheader`, whose other columns cannot be told apart."""
    names = set()
    for line in lines:
        cells = [cell.strip('" ') for cell in line.split(",")]
        name = next((cell for cell in cells if _BARE_NAME.fullmatch(cell)), None)
        if name and name not in names:
            names.add(name)
            yield GpuDescription(name)
