"""A roofline with launches, tiles, waves and a cache: the time of a call as terms, each with a factor.

`combine_kernel` and `combine_call` use only arithmetic operators, so that the fit can give them arrays.
"""

import math
from functools import lru_cache
from operator import mul
from typing import Any, NamedTuple

from precadvisor.backends import backend_of
from precadvisor.catalog.facts.libraries import Efficiency, Situation, efficiency
from precadvisor.core.devices import OTHER_GPU_KINDS, Cpu, Device, Gpu, has_fast
from precadvisor.core.precisions import PRECISIONS, QUANTISED
from precadvisor.core.setting import Setting
from precadvisor.estimates.kernels import Kernel, Product, kernels_of
from precadvisor.runners.matrix_options import Emulation, Layout
from precadvisor.workloads.base import Workload
from precadvisor.workloads.conv2d import Conv2d
from precadvisor.workloads.gemm import Gemm
from precadvisor.workloads.network import Network

OVERLAP = 8  # The norm that joins the host's time and the device's: nearly the longer of them.
_TILES = ((4, 64), (16, 64), (32, 64), (64, 64), (64, 128), (128, 128), (128, 256))
_TILE_EDGE = {False: 16, True: 48}  # A small tile rereads its operands, which costs matrix units more.
_SPLIT_DEPTH = 512  # Where tiles are too few for the SMs, sums are split into pieces of this length.
_STREAMING_ROWS = 4  # Up to here a model's product widens each weight as it streams by, at no cost.
_USUAL_LAUNCH_SECONDS = 7e-6  # What `probe` measures on the H100's host.
_USUAL_CACHE_BYTES = 8 * 2**20
# The fit starts from these, and its factors correct them.
_UNALIGNED_SHARE = 0.4  # Of a tensor core's rate, once rows no longer start on 16 bytes.
_CACHED_SHARE = 0.5  # Of the time that the same bytes take from memory.
_EPILOGUE_TERMS = 16  # Starting a sum and storing it cost as much as so many more terms.
_SUSTAINED_SHARE, _SUSTAINED_SECONDS = 0.08, 3e-4  # A long kernel meets the power limit.


class Terms(NamedTuple):
    """The parts of one kernel's time in seconds, or the fitted factor on each. The fit passes arrays."""

    # Arithmetic
    plain: Any = 0.0
    convolution: Any = 0.0
    depthwise: Any = 0.0
    attention: Any = 0.0
    tiled: Any = 0.0  # The same work in whole tiles and waves. A product's time is a blend of both.
    epilogue: Any = 0.0
    sustained: Any = 0.0
    # Memory
    traffic: Any = 0.0
    cached: Any = 0.0
    pointwise: Any = 0.0
    copy: Any = 0.0
    weights: Any = 0.0
    # Overheads
    launch: Any = 0.0
    call: Any = 0.0
    convolution_call: Any = 0.0


_LEAST_WORK = Terms(weights=1e-9)  # A model may have no layers.


class TimeParts(NamedTuple):
    """Seconds, summed over a call's kernels."""

    calling: Any  # The host's.
    launching: Any  # The device's, before it does any work.
    working: Any
    computing: Any  # What the arithmetic alone would take.


def combine_kernel(terms: Terms, factors: Terms) -> TimeParts:
    """Multiply each component of a kernel's time by its fitted factor, and group the results.

    The groups are host calls, launches, the device's work, and the arithmetic within that work.
    """
    seconds = list(map(mul, terms, factors))
    computing, moving = sum(seconds[:7]), sum(seconds[7:12])
    # Arithmetic and traffic overlap, but not perfectly.
    return TimeParts(seconds[13] + seconds[14], seconds[12], (computing**2 + moving**2) ** 0.5, computing)


def combine_call(timing: TimeParts, overlapped: bool) -> Any:
    """Return a call's seconds. With `overlapped`, the device works while the host makes the next call."""
    device, power = timing.launching + timing.working, OVERLAP if overlapped else 1
    return (timing.calling**power + device**power) ** (1 / power)


def arithmetic_path(workload: Workload, precision: str, device: Device) -> str:
    """Return how the device computes the precision for this work: "matrix", "vector" or "emulated"."""
    precision = PRECISIONS[precision].arithmetic
    for unit in ("matrix", "vector") if workload.uses_matrix_units else ("vector",):
        if (peak := device.peak(precision, unit)) and peak.native:
            return unit
    return "vector" if precision in ("fp64", "fp32", "tf32") else "emulated"


def is_training(workload: Workload) -> bool:
    """Return whether the workload is a model's training step."""
    return isinstance(workload, Network) and workload.training


def is_unaligned(workload: Workload, setting: Setting) -> bool:
    """Return whether the workload's sizes miss the alignment that tensor cores need."""
    if isinstance(workload, Gemm) and setting.precision != "fp64":
        copied = {Layout.PADDED, *Emulation} & set(setting.options)
        return not copied and not workload.aligned(setting.precision)
    if isinstance(workload, Conv2d):
        return bool(workload.channels_per_group % 8 or workload.out_channels // workload.groups % 8)
    return False


def fp32_rate(device: Device, *, one_thread: bool = False) -> float:
    """Return the device's FP32 operations per second, or a typical rate if that is unknown."""
    peak = device.peak("fp32", one_thread=one_thread)
    return peak.ops_per_second if peak else backend_of(device).typical_ops_per_second


def bandwidth(device: Device, *, one_thread: bool = False) -> float:
    """Return the device's bytes per second, or a typical bandwidth if that is unknown."""
    single = device.one_thread_bandwidth_bytes_per_second if one_thread and isinstance(device, Cpu) else None
    return single or device.bandwidth_bytes_per_second or backend_of(device).typical_bandwidth


@lru_cache(maxsize=4096)
def _tiled_operations(product: Product, sms: int, on_matrix: bool) -> float:
    """Return a product's operations, with the waste in partial tiles and waves at the best tile size."""
    short, long = sorted((product.rows, product.columns))
    costs = []
    for height, width in _TILES:
        waves = math.ceil(short / height) * math.ceil(long / width) * product.batch / sms
        depth = math.ceil(waves) * product.depth
        if waves < 1:
            depth = waves * product.depth + (1 - waves) * min(product.depth, _SPLIT_DEPTH)
        costs.append(depth * (height * width + _TILE_EDGE[on_matrix] * (height + width)))
    return 2 * sms * min(costs)


class Roofline:
    """The roofline model of one setting of one workload on one device, before any fitted factor."""

    def __init__(self, workload: Workload, setting: Setting, device: Device) -> None:
        """Work out the arithmetic path, the library's efficiency and the peak rate for the setting."""
        if is_training(workload) and "torchao" in setting.options and "compiled" not in setting.options:
            setting = setting._replace(options=(*setting.options, "compiled"))  # FP8 training always is.
        self.workload, self.setting, self.device = workload, setting, device
        self.overlapped = backend_of(device).accelerator
        self.path = arithmetic_path(workload, setting.precision, device)
        self._shares = self._efficiency()
        if self._shares.computes_in:
            self.path = arithmetic_path(workload, self._shares.computes_in, device)
        self._one_thread = not (self._shares.threaded or workload.is_model)
        self._single = fp32_rate(device, one_thread=self._one_thread)
        self._arithmetic = self._shares.computes_in or PRECISIONS[setting.precision].arithmetic
        self.peak = self._peak(self._arithmetic)

    def _efficiency(self) -> Efficiency:
        """Look up the shares of the device's peaks that the library reaches in this setting."""
        setting, device = self.setting, self.device
        features = {**device.features, "native": has_fast(device, setting.precision)}
        situation = Situation(
            setting.library,
            self.workload.family,
            device.kind,
            setting.precision,
            setting.variant,
            self.path,
            device.compute_capability,
            device.architecture,
            is_training(self.workload),
            frozenset((name, bool(present)) for name, present in features.items()),
        )
        return efficiency(situation)

    def _peak(self, precision: str) -> float:
        """Return the operations per second that the device can reach in the precision for this work."""
        path = arithmetic_path(self.workload, precision, self.device)
        own = None if path == "emulated" else self.device.peak(precision, path, one_thread=self._one_thread)
        if own is None:
            return self._single / 2 if precision == "fp64" else self._single
        widened = self._shares.computes_in_fp32 and path != "matrix" and precision != "fp64"
        return self._single if widened else own.ops_per_second

    def terms(self) -> list[tuple[float, Terms]]:
        """Return (number of repeats, seconds split into arithmetic, memory and overheads) for each kernel."""
        workload, device, shares, on_matrix = self.workload, self.device, self._shares, self.path == "matrix"
        share = shares.reach * ((on_matrix and shares.matrix) or shares.compute)
        unaligned = on_matrix and device.kind not in OTHER_GPU_KINDS and is_unaligned(workload, self.setting)
        rate = self.peak * share * (_UNALIGNED_SHARE if unaligned else 1)
        rates = {
            "convolution": rate * shares.convolution,
            "depthwise": self._single * (shares.depthwise or 1),
        }
        if self._arithmetic in QUANTISED:  # Attention stays in 16 bits, or in 32 where those are slow.
            rates["attention"] = share * max(self._peak("fp16"), self._single)
        speed = bandwidth(device, one_thread=self._one_thread) * shares.memory
        cache = device.l2_bytes or _USUAL_CACHE_BYTES
        sms = device.unit_count
        # A slower host makes every call slower. Much faster ones are not known.
        launch_seconds = device.launch_seconds if isinstance(device, Gpu) else None
        host = min(max((launch_seconds or 0) / _USUAL_LAUNCH_SECONDS, 1), 4)
        kernel_seconds = shares.kernel_seconds if self.overlapped or workload.is_model else 0

        def terms_of(kernel: Kernel) -> Terms:
            """Return one kernel's seconds, split into kinds of arithmetic, memory traffic and overhead."""
            own_rate, product, kind = rates.get(kernel.kind, rate), kernel.product, kernel.kind
            if product and kind == "product" and product.rows <= _STREAMING_ROWS:
                own_rate, product = max(own_rate, self._single / 2), None
            computing, moving = kernel.operations / own_rate, kernel.traffic / speed
            found = {}
            if product and sms:
                found["tiled"] = _tiled_operations(product, sms, on_matrix) / own_rate / 4
                found["epilogue"] = computing * _EPILOGUE_TERMS / product.depth
                computing /= 2
            if self.overlapped and not workload.is_model:
                found["sustained"] = _SUSTAINED_SHARE * computing**2 / (computing + _SUSTAINED_SECONDS)
            found[kind if kind in ("convolution", "depthwise", "attention") else "plain"] = computing
            footprint = kernel.traffic if workload.is_model else workload.memory(self.setting.precision)
            cached = 1 / (1 + (min(footprint / cache, 1e6) * 1.5) ** 3)
            found[kind if kind in ("pointwise", "copy") else "traffic"] = moving * (1 - cached)
            convolves = kind in ("convolution", "depthwise")
            return Terms(
                **found,
                cached=moving * cached * _CACHED_SHARE,
                weights=kernel.weights / speed,
                launch=kernel.launches * kernel_seconds,
                call=kernel.calls * shares.call_seconds * host,
                convolution_call=shares.convolution_call_seconds * host if convolves else 0,
            )

        kernels = kernels_of(workload, self.setting, shares, on_matrix)
        return [(kernel.repeats, terms_of(kernel)) for kernel in kernels]

    def timing(self, factors: Terms) -> TimeParts:
        """Return one call's seconds in host calls, launches and device work, summed over its kernels.

        `factors` holds a fitted multiplier for each component of a kernel's time.
        """
        repeats, terms = zip((1, _LEAST_WORK), *self.terms(), strict=True)
        parts = zip(*(combine_kernel(each, factors) for each in terms), strict=True)
        return TimeParts(*(sum(map(mul, repeats, part)) for part in parts))
