"""Estimates for runtimes that are built for language models, where the bytes of the weights decide."""

import math

from precadvisor.backends import backend_of
from precadvisor.catalog.facts.language_runtimes import Conditions, Speed, speed
from precadvisor.core.devices import Device
from precadvisor.core.precisions import QUANTISED
from precadvisor.core.setting import Setting
from precadvisor.estimates.estimator import Estimate, Estimator
from precadvisor.estimates.ranges import UNRECORDED, Uncertainty
from precadvisor.estimates.roofline import bandwidth, fp32_rate
from precadvisor.workloads.network import Network

_ROWS_IN_A_PASS = 512  # A longer prompt reads the weights again.
_LARGEST_TIMED_BATCH = 4


def conditions_of(setting: Setting, device: Device) -> Conditions:
    """Build the key that selects a setting's rows in language_runtimes.toml."""
    shared = bool(device.integrated) or not backend_of(device).accelerator
    return Conditions(setting.library, device.kind, setting.precision, shared)


def modelled_seconds(network: Network, setting: Setting, device: Device, figures: Speed) -> float:
    """Estimate a language model's time from the bytes that it reads and its arithmetic."""
    assert network.structure
    passes = math.ceil(network.tokens / _ROWS_IN_A_PASS)
    weights = network.structure.bytes_read(network.bits(setting), network.tokens / passes)
    moving = (passes * weights + network.cache_bytes("fp16")) / (figures.bandwidth * bandwidth(device))

    # Quantised weights are multiplied as 8-bit integers, or else as halves.
    types = ("int8", "fp16") if setting.precision in QUANTISED else (setting.precision,)
    single = fp32_rate(device)
    peaks = [peak.ops_per_second for peak in device.peaks if peak.precision in types and peak.native]
    computing = network.operations / min(figures.own_peak * max([single, *peaks]), figures.fp32_peak * single)
    working = moving + computing if backend_of(device).accelerator else math.hypot(moving, computing)
    return working + passes * network.structure.depth * figures.layer_seconds


class LanguageEstimator(Estimator):
    """An `Estimator` that uses the figures in language_runtimes.toml for the runtimes listed there."""

    def estimate(self, setting: Setting) -> Estimate:
        """Estimate a language model's time from its runtime's figures in language_runtimes.toml.

        The general estimator is used if this very case has a recorded timing, or the runtime is not listed.
        """
        network, figures = self._workload, speed(conditions_of(setting, self._device))
        if not (figures and isinstance(network, Network)) or self._recorded(setting):
            return super().estimate(setting)
        for_decoding, for_prompt = figures.uncertainty
        uncertainty = math.log(for_decoding if network.decoding else for_prompt)
        if not self.has_records(setting.library):
            uncertainty = max(uncertainty, UNRECORDED.ratio)
        source = "a model of the device"
        if figures.timed:
            source += ", fitted to timings of its kind"
        seconds = modelled_seconds(network, setting, self._device, figures)
        return Estimate(seconds, "estimated", source, Uncertainty(uncertainty, uncertainty / 2))

    def has_records(self, library: str) -> bool:
        """Return whether the estimates for the library rest on real timings that cover this batch size."""
        figures = speed(conditions_of(Setting(library, "fp16"), self._device))
        if figures is None:
            return super().has_records(library)
        return figures.timed and self._workload.batch <= _LARGEST_TIMED_BATCH
