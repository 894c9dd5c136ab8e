"""Resolves a device that is not on this machine from its name, a capture or a saved profile."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

from precadvisor.catalog import described_gpus
from precadvisor.catalog.cpu_names import ASSUMED, find_cpu, with_estimated_peaks
from precadvisor.catalog.described_gpus import cpu_beside, describe_capability, describe_gpu
from precadvisor.catalog.facts.cpu_numbering import chip_by_number
from precadvisor.catalog.facts.instances import instance_spelling, instances
from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.catalog.memory_sizes import memory_findings
from precadvisor.catalog.name_words import counted_names
from precadvisor.catalog.other_gpu_names import kind_of, spell
from precadvisor.catalog.pastes import read_paste
from precadvisor.catalog.smi_captures import LONGEST_NAME, MOST_GPUS
from precadvisor.catalog.unknown_names import has_a_gpus_brand, is_like_a_cpu, unknown_name_message
from precadvisor.core.devices import NVIDIA_KIND, Cpu, Device, Gpu, is_gpu, is_graphics_card
from precadvisor.core.errors import BadInput
from precadvisor.core.reading import check_size, read_text, tidy_text
from precadvisor.core.results import DISTURBED, Finding, Profile
from precadvisor.core.units import printable, quote

LARGEST_BYTES = 16 * 2**20
MOST_LINES = 200_000
_LIMITED = "a profile or capture"
_LIKE_A_PATH = re.compile(r"(?i)^[~.]|[/\\](?!pcie|sse2)|\.(json|txt|csv|xml|log|out)$")
# Drivers print "Radeon RX 6800/6800 XT" and "Ryzen 7 7840HS w/ Radeon 780M".
_MAY_HOLD_A_SLASH = re.compile(r"(?i)\b(radeon|instinct) ")
_JSON_START = re.compile(r'^[ \t]*(\{)\s*["}]|\A\s*(\[)\s*[\[{"]', re.MULTILINE)
_FORMATS = (
    "a profile from `precadvisor probe --json`, or the output of nvidia-smi, deviceQuery, rocminfo, "
    "rocm-smi, amd-smi, clinfo, vulkaninfo, system_profiler, torch's collect_env, lscpu, /proc/cpuinfo or "
    "sysctl, or a log of llama.cpp or Ollama"
)


class Target(NamedTuple):
    """Another machine's devices, and the findings that say what was assumed about them."""

    profile: Profile
    findings: tuple[Finding, ...] = ()  # What was assumed on the way.


def resolve_target(text: str) -> Target:
    """Return the devices that a `--device` value describes: a file's path, a name or pasted output.

    The file holds a saved profile, or the output of a program such as nvidia-smi.
    """
    path = os.path.expanduser(text) if "\0" not in text else ""
    if os.path.exists(path) and not os.path.isdir(path):
        try:
            with open(path, "rb") as file:  # It may be a pipe, as from `<(nvidia-smi -q)`.
                return _with_assumptions(_from_contents(read_text(file, LARGEST_BYTES, _LIMITED)))
        except (OSError, BadInput) as error:
            reason = f"it cannot be read: {error.strerror}" if isinstance(error, OSError) else error
            raise BadInput(f"cannot use {_shown(text)} as a device: {reason}") from None
    unslashed = text.replace("/", " ") if _MAY_HOLD_A_SLASH.search(text[:LONGEST_NAME]) else text
    if not _is_pasted(text) and _LIKE_A_PATH.search(unslashed.strip()):
        problem = "is a folder" if os.path.isdir(path) else "does not exist"
        raise BadInput(f"{_shown(text)} {problem}; a device file is {_FORMATS}")
    return resolve_name(text)


def resolve_name(text: str) -> Target:
    """Return the devices that a product's name, a compute capability or pasted output describes.

    It never opens a file.
    """
    if _is_pasted(text):
        try:
            check_size(len(text), LARGEST_BYTES, _LIMITED)
            return _with_assumptions(_from_contents(tidy_text(text)))
        except BadInput as error:
            raise BadInput(f"cannot use the pasted text as a device: {error}") from None
    name = " ".join(printable(tidy_text(text[: 2 * LONGEST_NAME])).strip("\"'").split())
    if len(text.strip()) > LONGEST_NAME:
        raise BadInput(f"a device's name has at most {LONGEST_NAME} characters")
    if not name:
        raise BadInput("the device's name is empty; `precadvisor devices` lists the names")
    return _with_assumptions(_cloud_instance(name) or _several_gpus(name) or _one_device(name))


def _with_assumptions(target: Target) -> Target:
    """Return the resolved devices with notes added if a memory size was assumed or there are several GPUs."""
    devices = target.profile.devices
    findings = [*target.findings, *memory_findings(devices)]
    if len(cards := [d.name for d in devices if is_graphics_card(d)]) > 1:
        message = (
            f"There are {len(cards)} GPUs. llama.cpp splits a language model over them where that lets it "
            "fit better; any other answer is for one GPU."
        )
        findings.insert(0, Finding("several-gpus", "info", message))
    return target._replace(findings=tuple(findings))


def _cloud_instance(name: str) -> Target | None:
    """Return the GPUs of a cloud instance type such as "g5.xlarge" or "Colab T4", or None if unknown."""
    if not (instance := instances().get(instance_spelling(name))):
        return None
    target = _several_gpus(f"{instance.count}x {instance.gpu}")
    assert target
    gpus = f"{instance.count} × {target.profile.devices[0].name}"
    message = f"On {instance.cloud}, {quote(instance.name)} has {gpus}."
    fix = None if instance.confirmed else "That is unconfirmed: to be sure, give the output of nvidia-smi."
    return target._replace(findings=(Finding("device-assumed", "info", message, fix), *target.findings))


def _several_gpus(name: str) -> Target | None:
    """Return the GPUs in a name such as "2x RTX 3090" or "RTX 3090 + RTX 3060", or None for another name.

    A count of CPUs or integrated GPUs gives just one of them, with a warning.
    """
    counted = counted_names(name)
    if counted == [(name, 1)]:
        return None
    try:
        targets = [_one_device(part) for part, _ in counted]
    except BadInput:
        return None
    firsts, total = [target.profile.devices[0] for target in targets], sum(count for _, count in counted)
    if len(counted) == 1 and not is_graphics_card(firsts[0]):
        if not (firsts[0].name.endswith(ASSUMED) or firsts[0].memory_bytes):
            return None  # "4x Cortex-A53" counts cores, and not chips.
        message = f"The answer is for one {firsts[0].name}, and not for {total} together."
        findings = [Finding("device-skipped", "warning", message)] if total > 1 else []
        return targets[0]._replace(findings=(*findings, *targets[0].findings))
    if not all(map(is_gpu, firsts)):
        return None
    if total > MOST_GPUS:
        raise BadInput(f"{quote(name)} has more than {MOST_GPUS} GPUs")
    gpus: list[Device] = []
    for gpu, (_, count) in zip(firsts, counted, strict=True):
        for _ in range(count):
            taken = any(other.id == gpu.id for other in gpus)
            gpus.append(replace(gpu, id=f"{gpu.id}:{len(gpus)}") if taken else gpu)
    gpus.sort(key=lambda gpu: not is_graphics_card(gpu))
    every_finding = dict.fromkeys(finding for target in targets for finding in target.findings)
    return Target(Profile(devices=tuple(gpus)), tuple(every_finding))


def _one_device(name: str) -> Target:
    """Resolve the name of one GPU, CPU or chip. Raise `BadInput` if it is unknown or ambiguous."""
    cpu, as_nvidia = find_cpu(name), GpuDescription(name, kind=NVIDIA_KIND)
    described = describe_capability(name) or describe_gpu(as_nvidia, guess=False)
    if not (described or has_a_gpus_brand(name)) and (target := _other_gpu(name, cpu)):
        return target
    if cpu and described:
        raise BadInput(
            f"{quote(name)} fits the {described.product.name} and the CPU {cpu.name}; add its brand"
        )
    if cpu:
        return Target(Profile(devices=(cpu,)), _assumed_of_cpu(name, cpu))
    if described := described or (None if is_like_a_cpu(name) else describe_gpu(as_nvidia)):
        beside = cpu_beside(described)  # A Jetson comes with its CPU.
        return Target(
            Profile(devices=(described.gpu, beside) if beside else (described.gpu,)), described.findings
        )
    raise BadInput(unknown_name_message(name))


def parse_profile(data: object) -> Profile:
    """Build a `Profile` from its JSON data. Raise `BadInput` with the path of a faulty field."""
    from precadvisor.catalog.saved_profiles import profile_from_data

    return profile_from_data(data)


def with_database_peaks(device: Device) -> tuple[Device, tuple[Finding, ...]]:
    """Return the device with its missing peak rates estimated from the database, and notes on assumptions."""
    if isinstance(device, Gpu):
        return described_gpus.with_estimated_peaks(device)
    return with_estimated_peaks(device) if isinstance(device, Cpu) else device, ()


def saved_target(profile: Profile) -> Target:
    """Prepare another machine's saved profile for advice, filling in missing peaks from the database.

    Its "measured" peaks are relabelled "recorded".
    """
    devices: list[Device] = []
    findings = [finding for finding in profile.findings if finding.rule == DISTURBED]
    for device in profile.devices:
        peaks = (p._replace(evidence="recorded") if p.evidence == "measured" else p for p in device.peaks)
        device, assumptions = with_database_peaks(replace(device, peaks=tuple(peaks)))
        findings += assumptions
        devices.append(device)
    return Target(replace(profile, devices=tuple(devices)), tuple(dict.fromkeys(findings)))


def _is_pasted(text: str) -> bool:
    """Return whether the text is a tool's output or JSON, and not a name or a path."""
    return "\n" in text.strip() or "\r" in text.strip() or "(UUID:" in text or text.lstrip().startswith("{")


def _shown(path: str) -> str:
    """Quote a path for a message. A long one keeps its end."""
    return repr(path if len(path) <= 80 else f"...{path[-77:]}")


def _other_gpu(name: str, cpu: Cpu | None) -> Target | None:
    """Resolve the name of an AMD, Intel or Apple GPU, or return None if it is not one.

    A chip that has a GPU and a CPU gives both, unless the word "CPU" or "GPU" in the name chooses one.
    """
    kind = kind_of(GpuDescription(name))
    described = describe_gpu(GpuDescription(name, kind=kind)) if kind else None
    if described is None:
        if kind and not cpu:
            raise BadInput(unknown_name_message(name))
        return None
    for_cpu, for_gpu = (bool(re.search(word, spell(name))) for word in (r"\bcpu\b", r"gpu\b"))
    beside = cpu_beside(described) or (cpu if described.product.integrated else None)
    if beside and for_cpu and not for_gpu:
        return Target(Profile(devices=(beside,)), _assumed_of_cpu(name, beside))
    if beside is None or (for_gpu and not for_cpu):
        return Target(Profile(devices=(described.gpu,)), described.findings)
    fix = 'Add "CPU" or "GPU" to the name to choose.'
    both = Finding("several-devices", "info", f"{quote(name)} has both a GPU and a CPU.", fix)
    return Target(Profile(devices=(described.gpu, beside)), (both, *described.findings))


def _assumed_of_cpu(name: str, cpu: Cpu) -> tuple[Finding, ...]:
    """Return a finding with the core count and clock assumed for a CPU known only by its model number.

    Any other CPU gives none. Raise `BadInput` if such a CPU's name also has an NVIDIA GPU's brand word.
    """
    chip = chip_by_number(name)
    if chip is None or not cpu.name.endswith(ASSUMED):
        return ()
    if has_a_gpus_brand(name):
        raise BadInput(f"{quote(name)} names a CPU and a GPU; give one of them")
    message = (
        f"By its number, {quote(name)} has {chip.name} cores. We assume {chip.cores} at {chip.ghz} GHz, "
        "as is usual in its class, so the times are rough."
    )
    fix = "Give the output of `lscpu`, or of `precadvisor probe --json`, as the device."
    return (Finding("device-assumed", "info", message, fix),)


def _from_contents(text: str) -> Target:
    """Read the devices from a saved profile's JSON, or from the output of a program such as nvidia-smi."""
    if not text.strip():
        raise BadInput("it is empty")
    start = _JSON_START.search(text)
    if not (start and "schema_version" in text):  # Some tools print JSON too.
        if text.count("\n") > MOST_LINES:
            raise BadInput(f"it has more than {MOST_LINES:,} lines, the limit for a capture")
        devices, findings = read_paste(text)
        if devices:
            return Target(Profile(devices=tuple(devices)), tuple(dict.fromkeys(findings)))
    if start:
        from precadvisor.catalog.saved_profiles import profile_from_json

        return saved_target(profile_from_json(text, start.start(1) if start[1] else start.start(2)))
    raise BadInput(f"it names no GPU or CPU; give {_FORMATS}")
