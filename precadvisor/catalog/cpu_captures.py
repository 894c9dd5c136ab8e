"""Reads /proc/cpuinfo, and the output of lscpu and of macOS's sysctl."""

import re
from collections.abc import Iterable

from precadvisor.catalog.cpu_report import CpuReport, architecture_name, describe_cpu
from precadvisor.catalog.facts.cpus import known_flags
from precadvisor.core.devices import Cpu
from precadvisor.core.errors import BadInput

_MACHINES = r"x86_64|i[3-6]86|aarch64(_be)?|armv\d\w*|ppc64(le)?|riscv(32|64)|s390x|loongarch64|mips\w*"
# ARM kernels print this where x86 has the product's name.
_PLACEHOLDER_NAME = r"(ARMv\d\S*|AArch64|Apple) processor.*|-|unknown|\d+|"
MOST_PROCESSORS = 100_000


class Fields:
    """The `key: value` lines of a text, in order. Keys are in lower case."""

    def __init__(self, text: str) -> None:
        """Split `key: value` lines into `pairs`, joining a list of CPU flags that wraps over lines."""
        entries: list[tuple[str, list[str]]] = []
        in_flags = False
        for line in text.split("\n"):
            key, colon, value = line.partition(":" if ":" in line else " = ")
            if colon:
                key = " ".join(key.lower().split())
                entries.append((key, [value.strip()]))
                in_flags = key.endswith(("flags", "features"))
            elif in_flags and re.fullmatch(r"[\w. \t]+", line):  # A terminal wrapped the list.
                entries[-1][1].append(line)
            else:
                in_flags = False
        self.pairs = [(key, " ".join(parts)) for key, parts in entries]

    def every(self, *keys: str) -> list[str]:
        """Return all non-empty values of the keys, in the text's order."""
        return [value for key, value in self.pairs if key in keys and value]

    def first(self, *keys: str) -> str:
        """Return the value of the first of the keys that is present, or ""."""
        return next((value for key in keys for value in self.every(key)), "")

    def number(self, *keys: str) -> int | None:
        """Return the first of the keys' values as a count, or None."""
        return _number(self.first(*keys))


def parse_cpu_capture(text: str) -> Cpu | None:
    """Read a CPU from the output of sysctl, lscpu or /proc/cpuinfo, or return None for other text."""
    fields = Fields(text)
    report = read_sysctl(fields) or read_lscpu(fields) or read_cpuinfo(fields)
    return describe_cpu(report) if report else None


def read_cpuinfo(fields: Fields) -> CpuReport | None:
    """Read /proc/cpuinfo. Return None for other text, and raise `BadInput` if it is incomplete."""
    flags = _shared_flags(fields.every("flags", "features"))
    architecture = _cpuinfo_architecture(fields, flags or frozenset())
    processors = sum(value.isdecimal() for value in fields.every("processor"))
    if architecture is None:
        if processors and fields.first("model name", "bogomips", "cpu model"):
            raise BadInput("this /proc/cpuinfo does not show the architecture; save the whole file")
        return None
    if flags is None and architecture.startswith(("x86", "arm", "aarch64")):
        raise BadInput("this /proc/cpuinfo has no line of flags or features; save the whole file")

    # People often paste the first processor only, but on x86 it tells of its whole socket.
    sockets = len(set(fields.every("physical id"))) or 1
    threads = max(processors, sockets * (fields.number("siblings") or 0)) or None
    cores = sockets * (fields.number("cpu cores") or 0) or threads
    board = [value for value in fields.every("model") if not value.isdecimal()]
    chip = [value.split(",")[0] for value in fields.every("cpu")]
    return CpuReport(
        architecture,
        name=_product([*fields.every("model name"), *chip, *board, *fields.every("uarch", "vendor_id")]),
        flags=_riscv_flags(fields) if architecture.startswith("riscv") else flags,
        ids=_arm_ids(fields) or _x86_ids(fields, "vendor_id"),
        cores=cores,
        threads=threads,
    )


def read_lscpu(fields: Fields) -> CpuReport | None:
    """Read lscpu's output. Return None for other text, and raise `BadInput` if it is incomplete."""
    machine = fields.first("architecture")
    if not re.fullmatch(_MACHINES, machine):
        if fields.first("cpu(s)") and fields.first("vendor id", "thread(s) per core"):
            raise BadInput("this lscpu output has no Architecture line that we know; save all of it")
        has_machine = any(re.fullmatch(_MACHINES, value) for _, value in fields.pairs)
        if has_machine and fields.first("bogomips") and not fields.first("processor"):
            raise BadInput("this lscpu output is not in English; run `LC_ALL=C lscpu`")
        return None
    if not fields.first("cpu(s)", "model name", "flags"):
        return None  # Many tools print an Architecture line.

    architecture, threads = architecture_name(machine), fields.number("cpu(s)")
    clusters = _lscpu_clusters(fields)
    cores = sum(count for _, count in clusters) or threads
    on_arm = architecture in ("arm", "aarch64")
    names = [name.split(",")[0] for name in fields.every("model name")]
    return CpuReport(
        architecture,
        name=" + ".join(dict.fromkeys(names)) if len(names) == 1 or not on_arm else None,
        flags=_riscv_flags(fields) if machine.startswith("riscv") else _shared_flags(fields.every("flags")),
        ids=tuple(name for name, count in clusters for _ in range(count or 1))
        if on_arm
        else _x86_ids(fields, "vendor id"),
        cores=cores,
        threads=threads,
    )


def read_sysctl(fields: Fields) -> CpuReport | None:
    """Read macOS's sysctl output. Return None for other text, and raise `BadInput` if it is incomplete."""
    if not any(key.startswith(("machdep.cpu.", "hw.optional.")) for key, _ in fields.pairs):
        return None
    options = {
        key.removeprefix("hw.optional."): value == "1"
        for key, value in fields.pairs
        if key.startswith("hw.optional.")
    }
    words = " ".join(fields.every("machdep.cpu.features", "machdep.cpu.leaf7_features")).lower().split()
    present = {*words, *(option for option, on in options.items() if on)}
    brand = fields.first("machdep.cpu.brand_string")
    on_arm = options.get("arm64") or options.get("neon") or any(key.startswith("arm.") for key in present)
    architecture = "aarch64" if on_arm or (brand.startswith("Apple") and not words) else "x86_64"
    flags: frozenset[str] | None = frozenset(
        name for name, flag in known_flags(architecture).items() if present.intersection(flag.sysctl)
    )
    if architecture == "x86_64" and not flags:
        raise BadInput("this sysctl output lists no CPU features; run `sysctl hw machdep.cpu`")
    if architecture == "aarch64" and not flags:
        flags = None
    elif flags and architecture == "aarch64" and "arm.feat_dotprod" not in options:
        # The key came with macOS 12, but every Mac with an ARM chip has the instructions (pytorch/cpuinfo).
        flags |= {"asimddp"}
    model = f"{fields.first('machdep.cpu.family') or 6}:{fields.first('machdep.cpu.model')}"
    return CpuReport(
        architecture,
        name="Apple silicon" if brand == "Apple processor" else brand,
        flags=flags,
        ids=(f"{fields.first('machdep.cpu.vendor')}:{model}",) if words else (),
        cores=fields.number("hw.physicalcpu", "machdep.cpu.core_count"),
        threads=fields.number("hw.logicalcpu", "hw.ncpu", "machdep.cpu.thread_count"),
        memory_bytes=_number(fields.first("hw.memsize"), most=2**60),
    )


def _number(text: str, most: int = MOST_PROCESSORS) -> int | None:
    """Parse a whole number from 1 to `most`, or return None."""
    return int(text) if re.fullmatch(r"[0-9]{1,19}", text) and 0 < int(text) <= most else None


def _shared_flags(lists: Iterable[str]) -> frozenset[str] | None:
    """Return the flags that are in every core's list, since a thread may move to any core."""
    sets = [frozenset(line.lower().split()) for line in set(lists)]
    return frozenset.intersection(*sets) if sets else None


def _product(names: Iterable[str]) -> str | None:
    """Return the first CPU name that is a real product's, and not a placeholder from the Linux kernel."""
    return next((name for name in names if not re.fullmatch(_PLACEHOLDER_NAME, name, re.I)), None)


def _cpuinfo_architecture(fields: Fields, flags: frozenset[str]) -> str | None:
    """Infer the architecture from the fields and flags of /proc/cpuinfo."""
    isa, vendor = fields.first("isa").lower(), fields.first("vendor_id")
    if isa.startswith(("rv32", "rv64")):
        return f"riscv{isa[2:4]}"
    if "loongarch" in isa or "lasx" in flags or "cpucfg" in flags:
        return "loongarch64"
    if vendor == "IBM/S390":
        return "s390x"
    if fields.first("cpu").upper().startswith(("POWER", "PPC")):
        return "ppc64le"
    # The flags tell, not the model name: 64-bit Jetson kernels print "(v8l)".
    if "asimd" in flags:
        return "aarch64"
    if fields.first("cpu implementer") or flags & {"vfp", "edsp"}:
        return "arm"
    if vendor or {"fpu", "tsc"} <= flags or "sse2" in flags:
        return "x86_64" if "lm" in flags else "x86"
    return "mips" if isa.startswith("mips") else None


def _riscv_flags(fields: Fields) -> frozenset[str] | None:
    """Split RISC-V ISA strings into flags: rv64imafdcv_zfh gives i, m, a, f, d, c, v and zfh."""
    extensions = (isa[4:].split("_") for isa in fields.every("isa"))
    return _shared_flags(" ".join([*letters, *longer]) for letters, *longer in extensions)


def _arm_ids(fields: Fields) -> tuple[str, ...]:
    """Return "implementer:part" for each ARM processor."""
    makers, parts = fields.every("cpu implementer"), fields.every("cpu part")
    return tuple(f"{maker}:{part}".lower() for maker, part in zip(makers, parts, strict=False))


def _x86_ids(fields: Fields, vendor_key: str) -> tuple[str, ...]:
    """Return the x86 id "vendor:family:model" in a tuple, or an empty one if a part is missing."""
    parts = [fields.first(key) for key in (vendor_key, "cpu family", "model")]
    return (":".join(parts),) if all(parts) else ()


def _lscpu_clusters(fields: Fields) -> list[tuple[str, int]]:
    """Return each model of core and its count. lscpu repeats its lines for each model."""
    clusters: list[tuple[str, int]] = []
    name, count = "", 0
    for key, value in fields.pairs:
        if key == "model name":
            if name:
                clusters.append((name, count))
                count = 0
            name = value
        elif key in ("core(s) per socket", "core(s) per cluster"):
            count = _number(value) or 0
        elif key in ("socket(s)", "cluster(s)"):
            count = min(count * (_number(value) or 1), MOST_PROCESSORS)
    clusters.append((name, count))
    if sum(count for _, count in clusters) > MOST_PROCESSORS:
        raise BadInput(f"it lists more cores than the limit of {MOST_PROCESSORS:,}")
    return clusters
