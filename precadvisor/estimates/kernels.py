"""Breaks a call into kernels: one for an operation, and one for each layer of a model."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from precadvisor.catalog.facts.libraries import Efficiency
from precadvisor.core.precisions import PRECISIONS, QUANTISED, unit_roundoff
from precadvisor.core.setting import Setting
from precadvisor.runners.matrix_options import Emulation, Layout
from precadvisor.runners.solving import is_refined
from precadvisor.workloads.attention import Attention
from precadvisor.workloads.base import Workload
from precadvisor.workloads.conv1d import Conv1d, Method
from precadvisor.workloads.conv2d import Conv2d
from precadvisor.workloads.fft import Fft
from precadvisor.workloads.gemm import Gemm
from precadvisor.workloads.network import Network
from precadvisor.workloads.solve import Solve

if TYPE_CHECKING:
    from precadvisor.workloads.models.base import LayerWork

# The backward pass does twice the forward one's work, and Adam reads four FP32 values and writes three.
_TRAINING_PASSES, _OPTIMISER_BYTES = 3, 28
_ATTENTION_PASSES = 3.5  # Its backward pass computes the scores again.
_CAST_BYTES = 12  # FP32 to 16 bits on the way forward, and the gradient back again.
_FP8_CAST_BYTES = 4  # A 16-bit value is read, and written in both layouts. Its maker finds its scale.
_EMULATING_LAUNCHES: dict[str, int] = {Emulation.SPLIT: 3, Emulation.CUBLAS: 12}
_MOST_REFINING_STEPS, _CALLS_PER_STEP = 12, 20
_LEFT_BY_FUSING = 0.15  # Of the pointwise traffic: norms and residual sums still read their operands.
_BLOCK_PER_TAP, _FILTER_STEPS = 8, 6  # A filter by FFT pads, transforms, multiplies, goes back and crops.


class Product(NamedTuple):
    """`batch` matrix products, each of `rows` × `columns` sums of `depth` terms."""

    rows: float
    columns: float
    depth: float
    batch: float = 1


class Kernel(NamedTuple):
    """The arithmetic, memory traffic and launches of one kernel."""

    kind: str  # A layer's kind, or "other".
    operations: float
    traffic: float  # Bytes, a model's weights apart.
    product: Product | None = None
    weights: float = 0  # Bytes.
    repeats: float = 1
    launches: float = 1  # Kernels that the device starts, in each repeat.
    calls: float = 1  # Calls that the host makes, in each repeat.


def kernels_of(workload: Workload, setting: Setting, shares: Efficiency, on_matrix: bool) -> list[Kernel]:
    """List the kernels that one call of the workload runs in a setting, with their arithmetic and traffic.

    `shares` describes the library's efficiency and fusion. `on_matrix` says whether tensor cores are used.
    """
    if isinstance(workload, Network):
        return list(_model_kernels(workload, setting, shares, on_matrix))
    if isinstance(workload, Solve):
        return _solve_kernels(workload, setting)
    if isinstance(workload, Conv1d | Conv2d) and setting.variant in (Method.FFT, Method.OVERLAP):
        return [_filter_by_fft(workload, setting, shares)]
    launches = len(workload.shape) if isinstance(workload, Fft) else 1
    traffic = workload.traffic(setting.precision)
    kernels = [Kernel("other", workload.operations, traffic, _product(workload), launches=launches)]
    if isinstance(workload, Gemm) and Layout.PADDED in setting.options:
        kernels += [Kernel("copy", 0, 2 * size) for size in _padded_bytes(workload, setting.precision)]
    if extra := _EMULATING_LAUNCHES.get(setting.variant or ""):
        # Each operand is read for its scales, read again, and written as pieces.
        operands = PRECISIONS[setting.precision].bytes_for(sum(map(math.prod, workload.operand_shapes)))
        kernels.append(Kernel("copy", 0, 3 * operands, launches=extra, calls=extra))
    return kernels


def _solve_kernels(solve: Solve, setting: Setting) -> list[Kernel]:
    """List a solve's copy of the matrix, its factorisation, and any steps of refinement."""
    n = solve.unknowns
    # On a GPU, each column waits for the last, and for its pivot if it has one.
    waits = n * (0.4 if solve.positive_definite else 2)
    kernels = [
        Kernel("copy", 0, 2 * solve.memory(setting.precision), calls=0),
        Kernel("other", solve.operations, 0, launches=waits),
    ]
    if is_refined(setting):
        rate = min(solve.expected_error("fp32"), 0.5)
        steps = min(2 + math.log(unit_roundoff("fp64")) / math.log(rate), _MOST_REFINING_STEPS)
        # Each step reads the matrix in FP64, and its factors in FP32.
        step = Kernel("copy", 4 * n**2 * solve.rhs, 12 * n**2, launches=n / 16, calls=_CALLS_PER_STEP)
        kernels.append(step._replace(repeats=steps))
    return kernels


def _filter_by_fft(conv: Conv1d | Conv2d, setting: Setting, shares: Efficiency) -> Kernel:
    """Return the arithmetic, traffic and launches of a convolution done by FFT, summed as one `Kernel`."""
    points, transforms = math.prod(size + conv.kernel for size in conv.shape), 2 + 1 / conv.batch
    size = points
    if Method.OVERLAP in setting.options:
        size, transforms = min(points, _BLOCK_PER_TAP ** len(conv.shape) * conv.terms), 2.5
    operations = transforms * 2.5 * points * math.log2(size) * conv.batch
    steps = 1 if shares.fuses else _FILTER_STEPS
    traffic = steps * conv.traffic(setting.precision)
    return Kernel("other", operations, traffic, launches=steps + 1, calls=steps + 1)


def _product(workload: Workload) -> Product | None:
    """Return the matrix product that an operation amounts to, or None if it is not one."""
    if isinstance(workload, Gemm):
        m, n, k = workload.shape
        return Product(m, n, k, workload.batch)
    if isinstance(workload, Conv2d) and workload.uses_matrix_units:
        positions = workload.batch * math.prod(workload.output_shape[2:])
        return Product(positions, workload.out_channels / workload.groups, workload.terms, workload.groups)
    if isinstance(workload, Attention):  # Each block of queries runs through the keys, and then the values.
        sequence, size = workload.shape
        return Product(
            sequence, size, sequence * (1 if workload.causal else 2), workload.batch * workload.heads
        )
    return None


def _padded_bytes(gemm: Gemm, precision: str) -> list[int]:
    """Return the bytes of each matrix that must be copied to pad a GEMM to tensor-core alignment."""
    (m, n, k), (_, wide, deep) = gemm.shape, gemm.padded(precision).shape
    copied = [m * k, k * n] if deep > k else [k * n]
    if wide > n:
        copied.append(m * n)
    return [PRECISIONS[precision].bytes_for(values * gemm.batch) for values in copied]


@lru_cache(maxsize=4)
def _distinct(layers: "tuple[LayerWork, ...]") -> "dict[LayerWork, int]":
    """Count the repeats of each distinct layer."""
    counts: Counter[LayerWork] = Counter()
    for layer in layers:
        counts[layer._replace(repeats=1)] += layer.repeats
    return counts


def _model_kernels(
    network: Network, setting: Setting, shares: Efficiency, on_matrix: bool
) -> Iterator[Kernel]:
    """Yield a kernel for each distinct layer, and for the copies and casts that the library adds.

    `shares` describes the library's efficiency and fusion. `on_matrix` says whether tensor cores are used.
    """
    precision = setting.precision
    batch, passes = network.batch, _TRAINING_PASSES if network.training else 1
    # Convolutions hand 8-bit values on. Norms and softmax cannot, so a transformer quantises each input.
    requantises = precision in QUANTISED and not (network.convolutional or shares.computes_in)
    size = PRECISIONS[shares.activations_in or precision].bytes
    if requantises:
        size = max(size, 2)
    weight_size = network.bytes_per_weight(setting)
    for layer, count in _distinct(network.model.layers).items():
        traffic, repeats = batch * (layer.inputs + layer.outputs) * size, count * passes
        if layer.kind == "pointwise" and shares.fuses:
            yield Kernel("pointwise", 0, traffic * _LEFT_BY_FUSING, None, 0, repeats, launches=0, calls=0)
            continue
        product = None
        if layer.kind in ("convolution", "product") and layer.operations and layer.weights and layer.outputs:
            depth = layer.operations / 2 / layer.outputs
            columns = max(layer.weights / depth, 1)
            product = Product(max(batch * layer.outputs / columns, 1), columns, depth)
        if shares.transposes and on_matrix and layer.kind == "convolution":
            yield Kernel("copy", 0, traffic, None, 0, repeats, calls=0)
        if network.training:
            yield from _training_casts(network, layer._replace(repeats=count), shares, in_fp8=requantises)
        elif requantises and product:
            yield Kernel(
                "pointwise", 0, batch * layer.inputs * (size + weight_size), None, 0, repeats, calls=0
            )
        calls = 1 + shares.extra_calls if layer.weights else 1
        weights = layer.weights * weight_size
        operations = batch * layer.operations
        if network.training and layer.kind == "attention":
            operations *= _ATTENTION_PASSES / passes
        yield Kernel(layer.kind, operations, traffic, product, weights, repeats, calls=calls)
    if network.training:
        yield Kernel("other", 0, 0, None, network.model.parameters * _OPTIMISER_BYTES)


def _training_casts(
    network: Network, layer: "LayerWork", shares: Efficiency, *, in_fp8: bool
) -> Iterator[Kernel]:
    """Yield the casts around a layer with weights, over both passes of a mixed-precision step."""
    if not (shares.casts and layer.weights):
        return
    # A convolutional network stays in 16 bits throughout, and a compiler fuses the casts of activations.
    values = 0 if network.convolutional or shares.fuses else network.batch * layer.inputs
    # About every other product of a transformer follows a norm, which runs in FP32.
    traffic, weights = values * _CAST_BYTES / 2, layer.weights * _CAST_BYTES
    yield Kernel("pointwise", 0, traffic, None, weights, layer.repeats, launches=2, calls=1)
    if in_fp8:  # The input, the weights and the output's gradient, each with a scale of its own.
        traffic = network.batch * (layer.inputs + layer.outputs) * _FP8_CAST_BYTES
        weights = layer.weights * _FP8_CAST_BYTES
        yield Kernel("pointwise", 0, traffic, None, weights, layer.repeats, launches=6, calls=6)
