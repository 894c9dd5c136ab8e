"""Weighs a record by how like it is to another workload on another device."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from precadvisor.catalog.facts.records import Record
from precadvisor.core.devices import Device

Parameters = Mapping[str, Any]
# The weight of a record from the same architecture, and from any other, where the same model weighs 1.
_SAME_ARCHITECTURE = 0.2
# cuFFT picks the same kernels for a size on every GPU. Other libraries have new ones for each generation.
_OTHER_ARCHITECTURE = {"fft": 0.05}


def _alignment(size: int) -> float:
    """Return how well a size is aligned: 0 if it is odd, up to 3 for a multiple of 8."""
    return math.log2(min(size & -size, 8))


def _fft_features(p: Parameters) -> list[float]:
    """Return an FFT's coordinates in the space in which workloads are compared."""
    points = math.prod(p["shape"])
    power_of_two = points.bit_count() == 1
    # Each power of two has kernels of its own, so a neighbouring size says little.
    sizes = [math.log2(size) * (1.5 if power_of_two else 0.3) for size in p["shape"]]
    return [*sizes, 0.4 * math.log2(points * p["batch"]), 8 * power_of_two, 2 * p["real"]]


def _gemm_features(p: Parameters) -> list[float]:
    """Return a matrix product's coordinates in the space in which workloads are compared."""
    m, n, k = p["shape"]
    aligned = min(_alignment(n), _alignment(k))
    sizes = [0.4 * math.log2(size) for size in (m, n, k, p["batch"])]
    return [*sizes, 0.3 * math.log2(m * n * k * p["batch"]), 0.5 * aligned, 3 * (aligned == 3)]


def _solve_features(p: Parameters) -> list[float]:
    """Return a solve's coordinates in the space in which workloads are compared."""
    sizes = [1.2 * math.log2(p["shape"][0]), 0.6 * math.log2(p["batch"]), 0.2 * math.log2(p["rhs"])]
    return [*sizes, 6 * p["positive_definite"], 0.2 * math.log10(p["condition"])]


def _conv1d_features(p: Parameters) -> list[float]:
    """Return a filter's coordinates in the space in which workloads are compared."""
    return [
        0.5 * math.log2(p["shape"][0] * p["batch"]),
        0.2 * math.log2(p["batch"]),
        0.5 * math.log2(p["kernel"]),
    ]


def _conv2d_features(p: Parameters) -> list[float]:
    """Return a convolution's coordinates in the space in which workloads are compared."""
    inputs, outputs = p["in_channels"] // p["groups"], p["out_channels"] // p["groups"]
    values = math.prod(p["shape"]) * p["batch"] * p["out_channels"] / p["stride"] ** 2
    aligned = inputs % 8 == outputs % 8 == 0
    channels = [0.6 * math.log2(inputs), 0.5 * math.log2(outputs), 2 * aligned, 3 * (inputs == 1)]
    return [
        0.5 * math.log2(values),
        *channels,
        math.log2(p["kernel"]),
        p["stride"] / 2,
        2 * (p["groups"] > 1),
    ]


def _attention_features(p: Parameters) -> list[float]:
    """Return an attention call's coordinates in the space in which workloads are compared."""
    sequence, size = p["shape"]
    scores = p["batch"] * p["heads"] * sequence**2
    return [0.4 * math.log2(sequence), 1.5 * math.log2(size), 0.4 * math.log2(scores), p["causal"]]


def _size_features(p: Parameters) -> list[float]:
    """Return the one coordinate of any other workload: the logarithm of its size."""
    return [math.log2(math.prod(p["shape"]) * p["batch"])]


# Points in a space where a distance of about 1 changes a library's efficiency noticeably.
_FEATURES: dict[str, Callable[[Parameters], Sequence[float]]] = {
    "fft": _fft_features,
    "gemm": _gemm_features,
    "solve": _solve_features,
    "conv1d": _conv1d_features,
    "conv2d": _conv2d_features,
    "attention": _attention_features,
}


def workload_weight(family: str, wanted: Parameters, recorded: Parameters) -> float:
    """Return how much a recorded timing counts in an estimate, by how similar the two workloads are.

    The weight falls with the distance between their parameters, and is 0 for another operation or model.
    """
    if any(wanted.get(name) != recorded.get(name) for name in ("name", "model", "training")):
        return 0
    features = _FEATURES.get(family, _size_features)
    return 1 / (math.dist(features(wanted), features(recorded)) ** 2 + 0.3) ** 2


def roofline_weight(family: str, *, informed: bool) -> float:
    """Return the roofline model's weight when it is averaged with recorded timings of similar workloads.

    It is tiny for FFTs, whose slow sizes the model cannot predict, and unless `informed`, which is false if
    this device has timings that the model was not fitted to.
    """
    return 0.1 if informed and family != "fft" else 0.001


def is_more_work(family: str, recorded: Parameters, wanted: Parameters) -> bool:
    """Return whether the recorded workload must take at least as long as the wanted one.

    That is so if no size is smaller, and none suits the kernels better.
    """
    if recorded["batch"] < wanted["batch"]:
        return False
    if any(recorded.get(name) != value for name, value in wanted.items() if name not in ("shape", "batch")):
        return False
    sizes = list(zip(recorded["shape"], wanted["shape"], strict=False))
    if family == "fft":
        return all(more == size or (more > size and size.bit_count() == 1) for more, size in sizes)
    aligned_no_better = all(_alignment(more) <= _alignment(size) for more, size in sizes[1:])
    return aligned_no_better and all(more >= size for more, size in sizes)


def is_same_model(device: Device, record: Record) -> bool:
    """Return whether the record is of this model of device.

    A MIG slice, a Jetson in another power mode or a share of a CPU's threads is another model.
    """
    if device.name not in (record.device.name, record.product):
        return False
    pairs = [
        (device.sm_count, record.device.sm_count),
        (device.threads, record.device.threads),
        (device.power_mode, record.device.power_mode),
    ]
    return all(ours == theirs or None in (ours, theirs) for ours, theirs in pairs)


def device_weight(family: str, device: Device, record: Record) -> float:
    """Return how much a recorded timing counts for this device, from 0 to 1.

    It is 1 if it is from the same model, less for the same architecture, and little or nothing otherwise.
    """
    other = record.device
    if device.kind != other.kind:
        return 0
    if is_same_model(device, record):
        return 1
    if _design(device) == _design(other):
        return _SAME_ARCHITECTURE
    # Only libraries that choose kernels by the compute capability behave alike across designs.
    return _OTHER_ARCHITECTURE.get(family, 0) if device.capability else 0


def _design(device: Device) -> object:
    """Return a value that is equal for devices of one architecture with the same units."""
    capability = device.capability
    return (capability, device.tensor_precisions) if capability else (device.architecture, device.features)
