"""Reads the manifests in probes/cpu/, and fills in the templates."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from precadvisor.catalog.facts.cpus import known_flags
from precadvisor.core.devices import Cpu
from precadvisor.core.resources import PROBES, read_toml
from precadvisor.core.templates import render_template

_FOLDER = PROBES / "cpu"


class Kernel(NamedTuple):
    """An entry of a manifest. probes/cpu/README.md explains the fields."""

    precision: str
    unit: str
    instruction: str
    needs: Sequence[str]
    source: str
    chains: int
    operations: int
    loops: Sequence[Sequence[int]]
    operands: str
    sums: str
    values: Mapping[str, object] = {}
    horner: bool = False
    native: bool = True
    lower_bound_with: Sequence[str] = ()
    least_llvm: int = 0

    @property
    def symbol(self) -> str:
        """The name of the kernel's function in its LLVM IR, such as "fp32_vector"."""
        return f"{self.precision}_{self.unit}"

    def ir(self, architecture: str) -> str:
        """Render the kernel's LLVM IR."""
        values = {"symbol": self.symbol, "instruction": self.instruction, "chains": self.chains}
        return render(self.source, architecture, self.needs, **values, **self.values)


class MemoryKernels(NamedTuple):
    """A manifest's entry for the kernels that measure bandwidth."""

    needs: Sequence[str]
    mebibytes: int
    evict: str = ""
    fence: str = ""


def _manifest(architecture: str | None) -> dict[str, Any]:
    """Read the TOML file that lists a CPU architecture's microkernels. Without one, the lists are empty."""
    path = _FOLDER / f"{architecture}.toml"
    return read_toml(path) if path.is_file() else {"kernel": [], "memory": []}


def all_kernels(architecture: str | None) -> list[Kernel]:
    """Return every microkernel in the manifest for this CPU architecture."""
    return [
        Kernel(**{"operands": entry["precision"], "sums": entry["precision"]} | entry)
        for entry in _manifest(architecture)["kernel"]
    ]


def kernels_for(cpu: Cpu, llvm_version: int) -> list[Kernel]:
    """Return the best microkernel that the CPU can run for each precision and unit (vector or matrix)."""
    best: dict[str, Kernel] = {}
    for kernel in all_kernels(cpu.architecture):
        if _meets(cpu, kernel.needs) and kernel.least_llvm <= llvm_version:
            best.setdefault(kernel.symbol, kernel)
    return list(best.values())


def memory_kernels_for(cpu: Cpu) -> MemoryKernels | None:
    """Return the best bandwidth kernels that the CPU can run, or None."""
    entries = (MemoryKernels(**entry) for entry in _manifest(cpu.architecture)["memory"])
    return next((entry for entry in entries if _meets(cpu, entry.needs)), None)


def _meets(cpu: Cpu, needs: Iterable[str]) -> bool:
    """Return whether the CPU has every instruction-set flag in `needs`, such as "avx2"."""
    known = known_flags(cpu.architecture or "")
    return all(flag in cpu.flags or known[flag].always for flag in needs)


def operands_of(chain: int) -> tuple[int, int]:
    """Return which a and b operands a microkernel's multiply-add chain number `chain` uses: 0 or 1 each.

    They vary between chains, since a chip draws less power on repeated data.
    """
    return chain % 2, chain // 2 % 2


def render(source: str, architecture: str, needs: Iterable[str] = (), **values: object) -> str:
    """Render an LLVM IR template, with the CPU flags in `needs` as its target features."""
    known = known_flags(architecture)
    features = ",".join(f"+{flag.llvm}" for name, flag in known.items() if name in needs or flag.always)
    code = render_template(_FOLDER / source, operands_of=operands_of, **values)
    return f'{code}\nattributes #0 = {{ nounwind "target-features"="{features}" }}'
