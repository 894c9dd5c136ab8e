"""Detects this machine's CPU."""

from contextlib import suppress

from precadvisor.backends.cpu.host import Host
from precadvisor.backends.cpu.limits import memory_limit, thread_quota
from precadvisor.catalog.cpu_captures import Fields, read_cpuinfo, read_sysctl
from precadvisor.catalog.cpu_report import CpuReport, architecture_name, describe_cpu, flag_family
from precadvisor.catalog.facts.cpus import known_flags
from precadvisor.core.devices import Cpu
from precadvisor.core.errors import BadInput
from precadvisor.core.results import Finding

_AT_HWCAP = {1: 16, 2: 26}
# A Windows that is older than a feature's number answers that the CPU lacks it.
_FIRST_RECENT_WINDOWS_FEATURE = 44


def detect_cpu(host: Host | None = None) -> Cpu:
    """Describe the CPU, with the threads and memory that this process may use."""
    host = host or Host()
    report = _with_live_flags(_described_by_system(host), host)
    return describe_cpu(
        report._replace(
            cores=host.cores() or report.cores,
            threads=_least(host.allowed_threads(), thread_quota(host.read)),
            memory_bytes=_least(host.memory_bytes(), memory_limit(host.read)),
        )
    )


def unreadable_proc_findings() -> list[Finding]:
    """Return one finding if Linux's /proc is unreadable, which hides CPU load and container limits."""
    host = Host()
    if host.system != "linux" or host.read("/proc/stat"):
        return []
    message = "/proc cannot be read, so a busy CPU or a container's limits would go unnoticed."
    return [Finding("cpu-unwatched", "info", message, "Mount /proc and /sys.")]


def _least(*limits: int | None) -> int | None:
    """Return the smallest of the limits that are set."""
    return min(filter(None, limits), default=None)


def _described_by_system(host: Host) -> CpuReport:
    """Read the CPU's description from /proc/cpuinfo, sysctl or the Windows registry."""
    architecture = architecture_name(host.machine)
    report = None
    with suppress(BadInput):
        if host.system == "darwin":
            report = read_sysctl(Fields(host.sysctl()))
        else:
            report = read_cpuinfo(Fields(host.read("/proc/cpuinfo")))
    # Under an emulator the text describes the machine underneath.
    if report is None or _family(report.architecture) != _family(architecture):
        return CpuReport(architecture, name=host.windows_name())
    return report._replace(architecture=architecture)


def _family(architecture: str) -> str:
    """Return one name for the 32-bit and 64-bit forms of an architecture."""
    return "arm" if architecture == "aarch64" else flag_family(architecture)


def _with_live_flags(report: CpuReport, host: Host) -> CpuReport:
    """Return the report with its CPU feature flags read directly from CPUID, getauxval or Windows.

    Old Linux kernels leave flags out of /proc/cpuinfo.
    """
    known = known_flags(flag_family(report.architecture))
    present = []
    if flag_family(report.architecture) == "x86_64":
        features = host.cpuid()
        present = [name for name, flag in known.items() if features.get(flag.llvm or "")]
    elif report.architecture == "aarch64" and host.system == "win32":
        numbers = {name: flag.windows for name, flag in known.items() if flag.windows}
        present = [name for name, number in numbers.items() if host.windows_has(number)]
        unsure = [name for name, number in numbers.items() if number >= _FIRST_RECENT_WINDOWS_FEATURE]
        return report._replace(flags=frozenset(present), unsure=frozenset(unsure))
    elif report.architecture == "aarch64" and host.system in ("linux", "android"):
        words = {word: host.auxiliary_value(key) for word, key in _AT_HWCAP.items()}
        present = [name for name, flag in known.items() if words[flag.hwcap[0]] >> flag.hwcap[1] & 1]
    return report._replace(flags=frozenset(present)) if present else report
