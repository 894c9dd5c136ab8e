"""The manifest of GPU microkernels: which of them suit a GPU, and their PTX."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from precadvisor.core.devices import Gpu, Peak
from precadvisor.core.resources import PROBES, read_toml
from precadvisor.core.templates import render_template
from precadvisor.core.units import version_numbers

_MANIFEST = PROBES / "gpu" / "kernels.toml"


class Needs(NamedTuple):
    """The PTX target and version that a kernel requires."""

    target: str
    ptx: str
    only_on: Sequence[str] | None = None

    @property
    def capability(self) -> tuple[int, int]:
        """The compute capability of the PTX target, such as (9, 0) for "sm_90a"."""
        return divmod(int(self.target.removeprefix("sm_").removesuffix("a")), 10)

    @property
    def driver_version(self) -> int:
        """The oldest driver that accepts the PTX version, as 1000 × major + 10 × minor."""
        major, minor = version_numbers(read_toml(_MANIFEST)["cuda_for_ptx"][self.ptx])
        return 1000 * major + 10 * minor

    def met_by(self, gpu: Gpu, driver_version: int) -> bool:
        """Return whether the GPU and its driver can run the kernel."""
        return (
            gpu.capability >= self.capability
            and driver_version >= self.driver_version
            and (self.only_on is None or _is_among(gpu, self.only_on))
        )


class Kernel(NamedTuple):
    """One entry of probes/gpu/kernels.toml. docs/hardware.md explains the fields."""

    name: str
    precision: str
    unit: str
    sums: str  # The type that it accumulates in.
    instruction: str
    operations_per_pass: int
    needs: Needs
    template: str
    values: Mapping[str, object]
    fastest_on: Sequence[str] | None = None  # None means everywhere.
    emulated_on: Sequence[str] = ()

    def ptx(self) -> str:
        """Render the kernel's PTX, without a module header."""
        path = _MANIFEST.with_name(f"{self.template}.ptx.tmpl")
        return render_template(path, name=self.name, instruction=self.instruction, **self.values)

    def peak(self, gpu: Gpu, ops_per_second: float, spread: float | None) -> Peak:
        """Wrap this kernel's measured rate, and the relative spread of its timings, in a `Peak`.

        The peak is marked as emulated if `gpu` lacks the hardware, and as a lower bound if this kernel is not
        the fastest way to compute on `gpu`.
        """
        # A GTX 16xx runs tensor code on its ordinary cores.
        lacks_unit = self.unit == "matrix" and gpu.features.get("tensor_cores") is False
        return Peak(
            self.precision,
            self.unit,
            None,
            ops_per_second,
            spread,
            native=not (lacks_unit or _is_among(gpu, self.emulated_on)),
            lower_bound=self.fastest_on is not None and not _is_among(gpu, self.fastest_on),
            instruction=self.instruction,
        )


def all_kernels() -> list[Kernel]:
    """Return every GPU microkernel in the manifest."""
    return [Kernel(**row | {"needs": Needs(**row["needs"])}) for row in read_toml(_MANIFEST)["kernel"]]


def kernels_for(gpu: Gpu, driver_version: int) -> list[Kernel]:
    """Return the best microkernel that the GPU can run for each precision and unit (vector or matrix)."""
    chosen: dict[tuple[str, str], Kernel] = {}
    for kernel in all_kernels():
        if kernel.needs.met_by(gpu, driver_version):
            chosen.setdefault((kernel.precision, kernel.unit), kernel)
    return list(chosen.values())


def module_source(kernels: Sequence[Kernel]) -> str:
    """Join the kernels into one PTX module, with the lowest version and target that cover them."""
    version = max((kernel.needs.ptx for kernel in kernels), key=version_numbers)
    target = max((kernel.needs.capability, kernel.needs.target) for kernel in kernels)[1]
    return f".version {version}\n.target {target}\n.address_size 64\n" + "".join(map(Kernel.ptx, kernels))


def _is_among(gpu: Gpu, capabilities: Sequence[str]) -> bool:
    """Return whether the GPU's compute capability is one of those listed. "8" stands for every 8.x."""
    return gpu.compute_capability in capabilities or str(gpu.capability[0]) in capabilities
