"""Turns what a system says of its CPU, live or in a capture, into a Cpu."""

import re
from collections import Counter
from functools import cache
from typing import NamedTuple

from precadvisor.catalog.facts.cpu_numbering import core_by_number
from precadvisor.catalog.facts.cpus import Core, cores_with_id, known_cores, known_flags
from precadvisor.core.devices import Cpu
from precadvisor.core.units import printable, squash

FEATURES = ("fp16_convert", "fp16_arithmetic", "bf16", "int8_dot", "amx")
_ARCHITECTURES = {
    "x86_64": r"x86[-_]64|amd64|x64",
    "x86": r"i[3-6]86|x86|win32",
    "aarch64": r"aarch64(_be)?|arm64",
    "arm": r"arm(v\d.*)?",
}
LONGEST_NAME = 120
_EXYNOS_M3 = "0x53:0x002"


class CpuReport(NamedTuple):
    """What a system or a capture states about its CPU."""

    architecture: str
    name: str | None = None
    flags: frozenset[str] | None = None  # None where the system lists none.
    unsure: frozenset[str] = frozenset()  # Flags whose absence proves nothing.
    ids: tuple[str, ...] = ()  # A core's id or name for each processor.
    cores: int | None = None
    threads: int | None = None
    memory_bytes: int | None = None


def architecture_name(machine: str) -> str:
    """Normalise a machine type, such as "amd64" or "arm64", to "x86_64", "aarch64" and so on."""
    machine = machine.lower()
    return next((name for name, forms in _ARCHITECTURES.items() if re.fullmatch(forms, machine)), machine)


def flag_family(architecture: str) -> str:
    """Return the architecture under which the database lists CPU flags: "x86" gives "x86_64"."""
    return {"x86": "x86_64", "ppc64": "ppc64le", "riscv32": "riscv64"}.get(architecture, architecture)


def describe_cpu(report: CpuReport) -> Cpu:
    """Build a `Cpu`, with its name, flags and features, from a report."""
    known = known_flags(flag_family(report.architecture))
    product = " ".join(printable((report.name or "")[: 10 * LONGEST_NAME]).split())[:LONGEST_NAME]
    by_number = core_by_number(product)
    found = {identifier: _recognise(identifier, report.flags) or by_number for identifier in set(report.ids)}
    cores = [found[identifier] for identifier in report.ids] or [by_number]
    flags = _usable_flags(report, cores)

    def has(feature: str) -> bool | None:
        """Return whether the CPU's flags show a feature such as "bf16", or None if that cannot be known."""
        proofs = {name for name, flag in known.items() if feature in flag.gives}
        if flags is None:
            return None
        return True if proofs & flags else None if proofs & report.unsure else False

    return Cpu(
        name=_name(product, cores) or f"{report.architecture} CPU",
        architecture=report.architecture,
        flags=tuple(name for name in known if name in (flags or ())),
        features={feature: has(feature) for feature in FEATURES},
        cores=report.cores,
        threads=report.threads,
        memory_bytes=report.memory_bytes,
    )


@cache
def cores_by_name() -> dict[str, Core]:
    """Return the known cores by each of their names, without case or punctuation."""
    cores = reversed(known_cores().values())  # Of two with one name, the first is meant.
    return {squash(name): core for core in cores for name in (core.name, *core.aliases)}


def _recognise(identifier: str, flags: frozenset[str] | None) -> Core | None:
    """Look up a core design, such as Zen 3, by CPU id or by name. Return None if it is unknown.

    Where generations share an id, the one whose feature flags are nearest to `flags` wins.
    """
    listed = flags or frozenset()
    # Generations can share an id, as Skylake-SP and Cascade Lake do. Then the flags decide.
    nearest = min(cores_with_id(identifier), key=lambda core: distance(core, listed), default=None)
    return nearest or cores_by_name().get(squash(identifier))


def distance(core: Core, flags: frozenset[str]) -> int:
    """Count the feature flags in which a known core and `flags` differ."""
    return len(core.flags) + len(flags) - 2 * len(core.flags & flags)


def _usable_flags(report: CpuReport, cores: list[Core | None]) -> frozenset[str] | None:
    """Return the flags that every core supports, or None if they are unknown."""
    flags = report.flags
    if flags is None:
        listed = [core.flags for core in cores if core and core.architecture == report.architecture]
        return frozenset.intersection(*listed) if len(listed) == len(cores) else None
    # The Exynos 9810's kernel lists FP16 arithmetic, which only its little cores have, so a thread
    # dies when it moves to a big one (pytorch/cpuinfo, src/arm/linux/aarch64-isa.c).
    if _EXYNOS_M3 in report.ids:
        flags -= {"fphp", "asimdhp"}
    return flags | {name for name, flag in known_flags(report.architecture).items() if flag.always}


def _name(product: str, cores: list[Core | None]) -> str:
    """Join the product's name and its cores, as in "Raspberry Pi 4 Model B (Cortex-A72)"."""
    counts = Counter(core.name if core else "unknown core" for core in cores)
    if not any(cores):
        return product
    if len(counts) == 1:
        design = next(iter(counts))
    else:
        design = " + ".join(f"{count}× {name}" for name, count in counts.items())
    if not product or squash(product) == squash(design):
        return design
    return product if design in product else f"{product} ({design})"
