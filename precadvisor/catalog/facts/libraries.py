"""How much of a device's peaks each library reaches: the starting figures, and the fitted factors."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from precadvisor.core.devices import OTHER_GPU_KINDS
from precadvisor.core.resources import DATABASE, read_toml

FITTED = DATABASE / "fitted"
# These share their kernels, so what a GPU reaches in one says what it reaches in the others.
_PRODUCTS = ("gemm", "conv2d", "attention", "network")


class Situation(NamedTuple):
    """The properties of a case that select rows of libraries.toml and the files like it."""

    library: str
    family: str
    kind: str
    precision: str
    variant: str | None
    path: str  # "matrix", "vector" or "emulated"
    capability: str | None
    architecture: str | None
    training: bool
    features: frozenset[tuple[str, bool]]  # Those that apply to this kind of device.

    def matches(self, row: Mapping[str, Any]) -> bool:
        """Return whether a row of libraries.toml applies to this library, device, workload and precision.

        It applies if every condition that it states holds.
        """
        # What holds for NVIDIA's GPUs is the start for the others too.
        as_any_gpu = self.kind in OTHER_GPU_KINDS and self.kind not in row.get("kind", ())
        listed = zip(self._fields[:-1], self._replace(kind="gpu") if as_any_gpu else self, strict=False)
        parts = (self.variant or "").split("+")
        return (
            all(name not in row or value in row[name] for name, value in listed)
            and ("part" not in row or row["part"] in parts)
            and row.get("without") not in parts
            and self.features.issuperset(row.get("features", {}).items())
        )


class Efficiency(NamedTuple):
    """A library's overheads, and its shares of a device's peaks. libraries.toml explains the fields."""

    call_seconds: float
    compute: float
    memory: float
    threaded: bool = False
    computes_in_fp32: bool = False
    kernel_seconds: float = 2e-6
    reach: float = 1
    fuses: bool = False
    # Only for whole models.
    matrix: float | None = None
    depthwise: float | None = None
    convolution: float = 1
    convolution_call_seconds: float = 0
    extra_calls: int = 0
    transposes: bool = False
    computes_in: str | None = None
    activations_in: str | None = None
    casts: bool = False


class Fitted(NamedTuple):
    """One file of database/fitted/. Every number is a natural logarithm."""

    factors: Mapping[str, Mapping[str, float]]  # For each trait of a case, on each term of its time.
    errors: Mapping[str, Mapping[str, float]]  # For each kind of case, what four errors in five stay under.
    recorded: Mapping[str, list[str]]  # For each family and library, the precisions and devices in the fit.


@cache
def efficiency(situation: Situation) -> Efficiency:
    """Look up a library's call overhead, and the fractions of peak compute and bandwidth that it reaches.

    It merges the rows of libraries.toml, or of a file like it, that apply to the library, device, workload
    and precision in `situation`. Later rows override earlier ones.
    """
    name = "network_libraries.toml" if situation.family == "network" else "libraries.toml"
    names = [name, "other_gpu_libraries.toml"] if situation.kind in OTHER_GPU_KINDS else [name]
    rows = (
        row for name in names for row in read_toml(DATABASE / name)["efficiency"] if situation.matches(row)
    )
    return Efficiency(**{name: row[name] for row in rows for name in row if name in Efficiency._fields})


def tight_power_limit(model: str) -> float | None:
    """Return a GPU model's power limit in watts if that limit holds its clock back, or else None."""
    watts: dict[str, float] = read_toml(DATABASE / "libraries.toml")["power_limits"]["watts"]
    return watts.get(model)


def fit_name(family: str, kind: str) -> str:
    """Return the name of the file of time-estimate corrections for a workload family and kind of device.

    An example is "gpu-products", which gemm, conv2d, attention and network share. See `fitted`.
    """
    return f"{kind}-{'products' if family in _PRODUCTS else family}"


@cache
def fitted(name: str) -> Fitted:
    """Read the correction factors and error bounds for time estimates from database/fitted/<name>.json.

    They were fitted to recorded timings. If there is no such file, the result is empty.
    """
    path = FITTED / f"{name}.json"
    return Fitted(**json.loads(path.read_text(encoding="utf-8"))) if path.exists() else Fitted({}, {}, {})
