"""The devices in a capture, which may hold the output of several tools and some words of its author."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from precadvisor.catalog import gpu_captures, rocm_captures, runtime_logs
from precadvisor.catalog.cpu_captures import parse_cpu_capture
from precadvisor.catalog.cpu_names import find_cpu, with_estimated_peaks
from precadvisor.catalog.described_gpus import Described, cpu_beside, describe_gpu
from precadvisor.catalog.facts.gpus import without_memory_size
from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.catalog.memory_sizes import system_memory_bytes, with_stated_memory
from precadvisor.catalog.name_words import count_before
from precadvisor.catalog.smi_captures import LONGEST_NAME, MOST_GPUS, parse_smi_capture, smi_failure
from precadvisor.catalog.unknown_names import unknown_name_message
from precadvisor.core.devices import Cpu, Device, has_cuda, is_graphics_card
from precadvisor.core.errors import BadInput
from precadvisor.core.results import Finding
from precadvisor.core.units import printable, quote

_QUOTED = re.compile(r"(?m)^(?:[ \t]{0,20}>)+ ?")
_GUESSES = ("device-assumed", "device-family")
_MOST_MENTIONS = 20
_CPUS_LINE = re.compile(r"(?i)ryzen|athlon|brand_string|model name|^model\s*:")
_CPU_NAME = re.compile(
    r"\bCPU:\s+(?:\w+[=:].{0,200}\n+){0,20}?(?:Name[=:] *|(?=Intel))(.{1,200})|Processor Name: (.{1,200})"
)


def read_paste(text: str) -> tuple[list[Device], list[Finding]]:
    """Read the devices from pasted text, such as the output of nvidia-smi or lscpu, with any findings.

    The list is empty if it names none. NVIDIA's GPUs come first, then other discrete ones, integrated ones
    and the CPU.
    """
    text = _QUOTED.sub("", text) if ">" in text else text
    gpus, problems = _listed_gpus(text)
    findings = _mentioned_gpus(text, gpus, take=not (gpus or problems))
    findings += [Finding("device-skipped", "warning", f"GPU {n} is left out: {why}.") for n, why in problems]
    try:
        cpu = _cpu(text, gpus)
    except BadInput as error:
        if not gpus:
            raise
        cpu = None
        findings.append(Finding("device-skipped", "warning", f"The CPU is left out: {error}."))
    if cpu and (size := system_memory_bytes(text)):
        cpu = with_stated_memory(cpu, size)
    if problems and not gpus:
        raise BadInput(problems[0][1])
    if not (gpus or cpu) and (failure := smi_failure(text) or gpu_captures.why_no_gpu(text)):
        raise BadInput(failure)
    findings += [finding for each in gpus for finding in each.findings]
    return [*_numbered([each.gpu for each in gpus], [n for n, _ in problems]), *filter(None, [cpu])], findings


def _describe(seen: GpuDescription) -> Described | None:
    """Build the `Gpu` for one entry of a pasted GPU list, or return None if it is unknown.

    If only its free memory is stated, that rules out the product's smaller memory sizes.
    """
    described = describe_gpu(seen)
    free = seen.free_memory_bytes
    if not (described and free) or seen.memory_bytes or described.gpu.usable_memory_bytes:
        return described
    # The free memory of a card rules out its smaller editions.
    sizes = described.gpu.memory_sizes_bytes or (described.gpu.memory_bytes or 0,)
    possible = [size for size in sizes if size >= free] or [free]
    return _describe(seen._replace(memory_bytes=possible[0])) if len(possible) == 1 else described


def _gpus_by_tool(text: str) -> Iterable[Sequence[GpuDescription]]:
    """Parse pasted text as the output of nvidia-smi, rocminfo, clinfo and so on, and yield each GPU list.

    The most detailed formats come first.
    """
    smi = parse_smi_capture(text)
    cut = any(seen.name.endswith(("...", "…")) for seen in smi)
    yield [] if cut else smi
    for listed in (
        rocm_captures.from_rocminfo(text),
        rocm_captures.from_amd_smi(text),
        gpu_captures.from_device_query(text),
        gpu_captures.from_system_profiler(text),
        *runtime_logs.from_ollama(text),
        *runtime_logs.from_llama_cpp(text),
        gpu_captures.from_collect_env(text),
        *gpu_captures.from_clinfo(text),
        gpu_captures.from_vulkaninfo(text),
        rocm_captures.from_rocm_smi(text),
        rocm_captures.from_amd_smi_table(text),
    ):
        found = list(islice(listed, MOST_GPUS + 1))
        if len(found) > MOST_GPUS:
            raise BadInput(f"it lists more than {MOST_GPUS} GPUs")
        yield [seen._replace(name=printable(seen.name)[:LONGEST_NAME]) for seen in found]
        whole = "\n".join(seen.name for seen in found)
        smi = [seen for seen in smi if seen.name.rstrip(".…") not in whole]
    yield smi if cut else []


def _listed_gpus(text: str) -> tuple[list[Described], list[tuple[int, str]]]:
    """Return the GPUs in pasted output of nvidia-smi, rocminfo and the like, each card once.

    The second list has the index and the error message of each GPU that could not be identified.
    """
    gpus: list[Described] = []
    descriptions: list[GpuDescription] = []
    problems: list[tuple[int, str]] = []
    system_bytes = system_memory_bytes(text)
    for listed in _gpus_by_tool(text):
        unpaired = list(range(len(gpus)))
        for ordinal, seen in enumerate(listed):
            seen = seen._replace(system_memory_bytes=seen.system_memory_bytes or system_bytes)
            try:
                described = _describe(seen)
                if described is None:
                    raise BadInput(
                        f"unknown device {quote(seen.name)}" if problems else unknown_name_message(seen.name)
                    )
            except BadInput as error:
                problems.append((ordinal, str(error)))
                continue
            twin = next((n for n in unpaired if _is_among(described, [gpus[n]])), None)
            if twin is None:
                gpus.append(described)
                descriptions.append(seen)
                continue
            unpaired.remove(twin)
            if not descriptions[twin].memory_bytes and (seen.memory_bytes or seen.free_memory_bytes):
                sizes = {"memory_bytes": seen.memory_bytes, "free_memory_bytes": seen.free_memory_bytes}
                descriptions[twin] = descriptions[twin]._replace(**sizes)  # type: ignore[arg-type]
                gpus[twin] = _describe(descriptions[twin]) or gpus[twin]
    return gpus, problems


def _is_among(one: Described, others: Iterable[Described]) -> bool:
    """Return whether the GPU `one` is probably the same card as one of `others`.

    Tools name one card in different ways, so where either name is vague, the same architecture is enough.
    """
    return any(
        without_memory_size(one.product.name) == without_memory_size(other.product.name)
        or (_design(one.gpu) == _design(other.gpu) and not _are_different_models(one, other))
        for other in others
    )


def _are_different_models(one: Described, other: Described) -> bool:
    """Return whether the names of two GPUs show for certain that they are different models."""

    def is_vague(each: Described) -> bool:
        """Return whether the GPU's name did not identify one database product, so that one was guessed."""
        # NVIDIA's names always hold the model. So only a stand-in's product is a guess.
        guesses = ("device-family",) if has_cuda(each.gpu) else _GUESSES
        return any(finding.rule in guesses for finding in each.findings)

    if is_vague(one) or is_vague(other):
        return False
    numbers = [re.findall(r"\d{2,}", without_memory_size(each.product.name))[:1] for each in (one, other)]
    return numbers[0] != numbers[1] or not any(f.rule in _GUESSES for f in (*one.findings, *other.findings))


def _design(gpu: Device) -> object:
    """Return a value that is equal for GPUs of one architecture that are both discrete or both integrated."""
    return gpu.architecture, gpu.integrated


def _mentioned_gpus(text: str, gpus: list[Described], *, take: bool) -> list[Finding]:
    """Look for GPU names in the prose of a paste, and return a finding for each that is not in `gpus`.

    With `take`, they are appended to `gpus` instead. A GPU that is only part of a CPU's name is never added.
    """
    known, findings, system_bytes = list(gpus), [], system_memory_bytes(text)
    for name, before in dict(islice(gpu_captures.mentions(text), 50 * _MOST_MENTIONS)).items():
        if len(known) >= len(gpus) + _MOST_MENTIONS:
            break
        number = re.search(r"\d{3,}", name)
        if number and not take and any(number[0] in each.gpu.name for each in gpus):
            continue  # It is the start of a listed name, such as "GTX 1060 with Max-Q Design".
        try:
            described = _describe(GpuDescription(name, system_memory_bytes=system_bytes))
        except BadInput:
            continue
        if described is None or _is_among(described, known):
            continue
        known.append(described)
        if take and not _CPUS_LINE.search(before):
            gpus += [described] * min(count_before(before), MOST_GPUS)
        else:
            message = f"The text also names the {described.gpu.name}, which is left out."
            severity = "warning" if is_graphics_card(described.gpu) else "info"
            findings.append(Finding("device-skipped", severity, message, "Give that name as the device."))
    return findings


def _cpu(text: str, gpus: Sequence[Described]) -> Cpu | None:
    """Return the CPU that pasted text describes or names, or the one on the same chip as its GPU."""
    if cpu := parse_cpu_capture(text):
        return with_estimated_peaks(cpu)
    for each in gpus:
        if not has_cuda(each.gpu) and (cpu := cpu_beside(each)):
            cores = re.search(r"Total Number of Cores: *([1-9]\d?) \(", text)
            return replace(cpu, cores=int(cores[1]), threads=int(cores[1])) if cores else cpu
    named = _CPU_NAME.search(text)
    name = rocm_captures.rocminfo_cpu(text) or (named and (named[1] or named[2]))
    return find_cpu(" ".join(printable(name).split())) if name else None


def _numbered(gpus: Sequence[Device], skipped: Sequence[int]) -> list[Device]:
    """Give each GPU an id such as "cuda:0" or "gpu:1": NVIDIA's first, and integrated ones last.

    The CUDA numbers in `skipped` belong to unidentified cards, and are not reused.
    """
    nvidia, others = list(filter(has_cuda, gpus)), [gpu for gpu in gpus if not has_cuda(gpu)]
    ordinals = (n for n in range(len(nvidia) + len(skipped)) if n not in skipped)
    others.sort(key=lambda gpu: bool(gpu.integrated))
    return [
        *(replace(gpu, id=f"cuda:{n}") for gpu, n in zip(nvidia, ordinals, strict=False)),
        *(replace(gpu, id=f"gpu:{n}") for n, gpu in enumerate(others, len(nvidia))),
    ]
