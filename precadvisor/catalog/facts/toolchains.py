"""What TensorRT and compilers need to be told about a device."""

from collections.abc import Collection
from typing import Any, NamedTuple

from precadvisor.core.resources import DATABASE, read_toml

_PATH = DATABASE / "toolchains.toml"
_STEPS = DATABASE / "tensorrt_steps.toml"


class LastRelease(NamedTuple):
    """The last release of TensorRT that supports a GPU, and why."""

    version: str  # "none" if there never was one.
    why: str

    @property
    def major(self) -> int:
        """The release's major version, or 0 if no release supports the GPU."""
        return 0 if self.version == "none" else int(self.version.split(".")[0])


class CompilerTarget(NamedTuple):
    """A device's TVM target, and its compiler flags."""

    tvm: dict[str, Any]
    flags: str  # For gcc and clang, or for nvcc.


def last_tensorrt(compute_capability: str) -> LastRelease | None:
    """Return the last TensorRT release that supports a GPU, or None if the newest does."""
    rows = (row for row in read_toml(_PATH)["tensorrt"] if compute_capability in row["capabilities"])
    return next((LastRelease(row["last"], row["why"]) for row in rows), None)


def first_tensorrt(precision: str) -> int | None:
    """Return the first major TensorRT release that supports the precision, or None if all of them do."""
    release: int | None = read_toml(_STEPS)["first"]["releases"].get(precision)
    return release


def modelopt_command() -> str:
    """Return the command that installs NVIDIA's Model Optimizer."""
    return str(read_toml(_STEPS)["modelopt"]["command"])


def cpu_target(architecture: str | None, flags: Collection[str]) -> CompilerTarget | None:
    """Return the best compiler target that a CPU's flags allow, or None for an unknown architecture."""
    row = read_toml(_PATH)["target"].get(architecture)
    if row is None:
        return None
    level = next(level for level in row["levels"] if all(flag in flags for flag in level["needs"]))
    extensions = [names for flag, names in row.get("extensions", {}).items() if flag in flags]
    target = {"kind": "llvm", "mtriple": row["triple"]} | {
        k: level[k] for k in ("mcpu", "mabi") if k in level
    }
    if mattr := [*level.get("mattr", ()), *(llvm for llvm, _ in extensions)]:
        target["mattr"] = mattr
    return CompilerTarget(target, level["gcc"] + "".join(gcc for _, gcc in extensions))
