"""Finds a CPU by its name, and estimates its peaks from the database."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from precadvisor.catalog.cpu_report import (
    LONGEST_NAME,
    CpuReport,
    cores_by_name,
    describe_cpu,
    distance,
    flag_family,
)
from precadvisor.catalog.facts.cpu_numbering import chip_by_number, core_by_number
from precadvisor.catalog.facts.cpus import Chip, Cluster, Core, emulation, known_chips, known_cores
from precadvisor.catalog.memory_sizes import GIB, with_assumed_memory, with_stated_memory
from precadvisor.core.devices import Cpu, Peak
from precadvisor.core.units import squash

ASSUMED = "-core chip assumed)"  # Ends the name of a CPU that is known only by its number.
_MAKERS = r"\b(amazon|amd|arm|aws|broadcom|epyc|fujitsu|ibm|intel|nvidia|qualcomm|rockchip|samsung|xeon)\b"
_MEMORY_SIZE = re.compile(r"(?i),?(?: with)? ?\(?\b([1-9]\d{0,3}) ?Gi?B\b(?: (?:of )?(?:RAM|memory))?\)?")
# The feature without which a core's rate in that precision cannot be reached.
_NEEDED_FEATURE = {"fp16": "fp16_arithmetic", "bf16": "bf16"}


def cpu_names() -> list[str]:
    """List the names of all known chips and cores."""
    return list(dict.fromkeys([*(chip.name for chip in known_chips()), *known_cores()]))


def find_cpu(text: str) -> Cpu | None:
    """Return the CPU that the text names, with estimated peaks, or None if that is not certain.

    Where only the core is known, the CPU's name says what was assumed.
    """
    if len(text) <= LONGEST_NAME and (size := _MEMORY_SIZE.search(text)):
        cpu = find_cpu(" ".join(_MEMORY_SIZE.sub(" ", text).split()))
        return cpu and with_stated_memory(cpu, int(size[1]) * GIB)
    wanted = squash(re.sub(_MAKERS, "", text.lower()))
    if not wanted or len(text) > LONGEST_NAME:
        return None
    for chip in known_chips():
        if wanted in map(squash, (chip.name, *chip.aliases)):
            cpu = _typical(chip.name, chip.clusters, chip.gb_per_second)
            return with_assumed_memory(cpu, chip.memory_sizes_gb)
    core = cores_by_name().get(wanted) or chip_by_number(text)
    # Apple's chips are all listed, so a name that only resembles one is not one.
    if core is None or any(chip.name == core.name for chip in known_chips()):
        return None
    name = f"{core.name} (a typical {core.cores}-core chip)"
    if wanted not in cores_by_name():
        name = f"{text} ({core.name}, {core.cores}{ASSUMED}"
    return _typical(name, [Cluster(core, core.cores, core.ghz)], core.gb_per_second)


def with_estimated_peaks(cpu: Cpu) -> Cpu:
    """Return the CPU with peak rates estimated from the database, unless it has measured ones.

    It is unchanged if no known core resembles it.
    """
    if cpu.peaks:
        return cpu
    if chip := _chip_of(cpu):
        return _estimate(cpu, chip.clusters, chip.gb_per_second)
    clusters = _named_clusters(cpu) or _similar_cluster(cpu)
    if not clusters:
        return cpu
    return _estimate(cpu, clusters, max(cluster.core.gb_per_second for cluster in clusters))


def _typical(name: str, clusters: Sequence[Cluster], gb_per_second: float) -> Cpu:
    """Build a `Cpu` with estimated peak rates, from its groups of identical cores and its bandwidth."""
    count = sum(cluster.cores for cluster in clusters)
    flags = frozenset.intersection(*(cluster.core.flags for cluster in clusters))
    cpu = describe_cpu(CpuReport(clusters[0].core.architecture, flags=flags, cores=count, threads=count))
    return _estimate(replace(cpu, name=name), clusters, gb_per_second)


def _chip_of(cpu: Cpu) -> Chip | None:
    """Return the database's processor product whose name the CPU's name starts with, or None."""
    chips = (chip for chip in known_chips() if re.match(rf"{re.escape(chip.name)}\b", cpu.name))
    return max(chips, key=lambda chip: len(chip.name), default=None)


def _cluster_of(core: Core, cpu: Cpu) -> Cluster:
    """Describe the CPU as one group of cores of the design `core`, as many as the CPU has usable."""
    return Cluster(core, min(filter(None, (cpu.cores, cpu.threads)), default=core.cores), core.ghz)


def _named_clusters(cpu: Cpu) -> list[Cluster]:
    """Return the groups of identical cores that a CPU's name shows, each with its design, count and clock.

    The name may hold "(Zen 3)", "4× Cortex-A55 + 4× Cortex-A76" or a known model number.
    """
    cores = known_cores()
    mixed = [
        (name.strip(), int(count)) for count, name in re.findall(r"\b([1-9][0-9]{0,5})× ([^+()]+)", cpu.name)
    ]
    if known := [Cluster(cores[name], count, cores[name].ghz) for name, count in mixed if name in cores]:
        return known
    mentioned = [name for name in cores if re.search(rf"\b{re.escape(name)}\b", cpu.name)]
    core = cores[max(mentioned, key=len)] if mentioned else core_by_number(cpu.name)
    return [_cluster_of(core, cpu)] if core else []


def _similar_cluster(cpu: Cpu) -> list[Cluster]:
    """Describe the CPU as one group of cores of the known design whose feature flags are nearest its own.

    The list is empty if the CPU has no flags, or no known design has its architecture.
    """
    kin = [
        core for core in known_cores().values() if core.architecture == flag_family(cpu.architecture or "")
    ]
    flags = frozenset(cpu.flags)
    core = min(kin, key=lambda core: distance(core, flags), default=None)
    return [_cluster_of(core, cpu)] if core and cpu.flags else []


def _rates(cpu: Cpu, core: Core) -> Iterator[tuple[tuple[str, str], float, bool]]:
    """Yield `((precision, unit), operations per clock, is native)` for one core of this design in the CPU.

    The unit is "vector" or "matrix". FP16 and BF16 get emulated rates if the CPU lacks their instructions.
    """
    # A hypervisor or an old kernel may hide what the core has.
    has_matrix_unit = cpu.features.get("amx") or {"i8mm", "mma"} & set(cpu.flags)
    vector = {
        precision: rate
        for precision, rate in core.vector.items()
        if precision not in _NEEDED_FEATURE or cpu.features.get(_NEEDED_FEATURE[precision])
    }
    for unit, rates in (("vector", vector), ("matrix", core.matrix if has_matrix_unit else {})):
        yield from (((precision, unit), rate, True) for precision, rate in rates.items())
    shares = emulation()
    fp16 = shares.fp16_converted if cpu.features.get("fp16_convert") else shares.fp16_in_software
    for precision, share in (("fp16", fp16), ("bf16", shares.bf16)):
        if not cpu.features.get(_NEEDED_FEATURE[precision]):
            yield (precision, "vector"), share * core.vector["fp32"], False


def _estimate(cpu: Cpu, clusters: Sequence[Cluster], gb_per_second: float) -> Cpu:
    """Return the CPU with peak rates and bandwidth estimated from its cores' designs, counts and clocks.

    Each cluster is a group of identical cores. `gb_per_second` is the whole chip's memory bandwidth.
    """
    per_core: dict[tuple[tuple[str, str], bool], list[tuple[float, int]]] = {}
    for core, count, ghz in clusters:
        for kind, rate, native in _rates(cpu, core):
            per_core.setdefault((kind, native), []).append((rate * ghz * 1e9, count))
    cores = sum(cluster.cores for cluster in clusters)
    peaks = []
    for (kind, native), rates in per_core.items():
        totals = {1: max(rates)[0], cpu.threads or cores: sum(rate * count for rate, count in rates)}
        peaks += [Peak(*kind, *total, native=native, evidence="estimated") for total in totals.items()]
    one_thread = min(gb_per_second, max(cluster.core.thread_gb_per_second for cluster in clusters))
    return replace(
        cpu,
        peaks=tuple(peaks),
        bandwidth_bytes_per_second=min(gb_per_second, one_thread * cores) * 1e9,
        one_thread_bandwidth_bytes_per_second=one_thread * 1e9,
    )
