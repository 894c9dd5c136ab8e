"""The time of a setting that was not tried: a record, or a roofline corrected by the nearest records."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

from precadvisor.backends import backend_of
from precadvisor.catalog.facts.records import Record
from precadvisor.core.devices import Device
from precadvisor.core.setting import Setting
from precadvisor.core.units import join_words
from precadvisor.estimates.casts import conversion_seconds
from precadvisor.estimates.factors import fit_for, fitted_timing, model_name, modelled_timing
from precadvisor.estimates.neighbours import Neighbour, find_neighbours
from precadvisor.estimates.ranges import UNRECORDED, Uncertainty, uncertainty_of
from precadvisor.estimates.roofline import OVERLAP, Roofline, TimeParts, arithmetic_path, combine_call
from precadvisor.estimates.similarity import is_more_work, roofline_weight
from precadvisor.libraries import LIBRARIES, Runners, wrapped_library
from precadvisor.runners.matrix_options import Emulation

WRAPPER = "which it calls"  # In the source of a time that is another library's.
_NEIGHBOURS = 4
_NEGLIGIBLE = 0.05  # Beside the roofline's weight. Consulting a record costs as much as an estimate.
_NEAR = 0.5  # Records that weigh far more than this halve the uncertainty of a ratio, if they agree.
_LEAST_WORK = 0.25  # Of the modelled work, for a record that is faster than the modelled overheads.
_HOST_BYTES_PER_SECOND = 1e10  # Unpinned memory over PCIe 3 or 4. Only a trial knows better.
_WRAPPER_UNCERTAINTY = 0.05  # A wrapper may pick another kernel than a direct call does.

Span = tuple[float, float]


class Estimate(NamedTuple):
    """A time, its grade of evidence, its source and its uncertainty."""

    seconds: float
    evidence: str
    source: str
    uncertainty: Uncertainty | None = None  # None for a record.

    @property
    def range(self) -> Span | None:
        """The range that should hold the true time four times in five. None for a record."""
        return self.uncertainty and span(self.seconds, self.uncertainty.seconds)


class _Vote(NamedTuple):
    """One record's correction to the modelled time, and its weight."""

    weight: float
    correction: float  # The logarithm of the factor on the modelled work that gives the recorded time.
    device: str


def span(value: float, logarithm: float) -> Span:
    """Return the range from value / factor to value × factor, given the factor's logarithm."""
    return value / math.exp(logarithm), value * math.exp(logarithm)


def _with_extra_time(found: Estimate, extra: float, what: str) -> Estimate:
    """Return the estimate plus `extra` seconds of unmeasured work, with its uncertainty adjusted.

    `what` names that work, such as "casts", in the estimate's source.
    """
    seconds, own = found.seconds + extra, found.uncertainty or Uncertainty(0, 0)
    uncertainty = own._replace(seconds=(own.seconds * found.seconds + UNRECORDED.seconds * extra) / seconds)
    return Estimate(seconds, "estimated", f"{found.source}, and {what}", uncertainty)


class Estimator:
    """The source of estimated times for one workload on one device."""

    def __init__(self, runners: Runners, records: Iterable[Record], data_on: str) -> None:
        """Find the recorded timings of similar workloads, and the roofline model's weight against them.

        `data_on` is "host" if estimates must include copies to and from an accelerator.
        """
        self._runners, self._workload, self._device = runners, runners.workload, runners.device
        self._neighbours = find_neighbours(self._workload, self._device, records)
        self._overlapped = backend_of(self._device).accelerator
        self._copied = data_on == "host" and self._overlapped
        # Records of a device that the fit has not seen say more than the fit does, even from afar.
        seen = model_name(self._device) in chain(*fit_for(self._workload, self._device).recorded.values())
        self._here = [near for near in self._neighbours if near.same_model and not near.record.relative]
        self._own_weight = roofline_weight(self._workload.family, informed=seen or not self._here)
        self._known: dict[Setting, Estimate] = {}

    def estimate(self, setting: Setting) -> Estimate:
        """Estimate a setting's time, with its casts and any copies from the host."""
        found = self._on_device(setting._replace(cast_from=None) if setting.cast_from else setting)
        if not self._workload.is_model:
            converting = conversion_seconds(self._runners.operation(setting.library), setting)
            if converting:
                found = _with_extra_time(
                    found, converting, "casts" if setting.cast_from else "the normalisation"
                )
        if not self._copied:
            return found
        copying = self._workload.memory(setting.cast_from or setting.precision) / _HOST_BYTES_PER_SECOND
        return _with_extra_time(found, copying, "copies at 10 GB/s")

    def has_records(self, library: str) -> bool:
        """Return whether the estimates rest on timings of the library, or of one that it wraps."""
        workload = self._workload
        names = {library, wrapped_library(library, workload.family, self._device.kind)}
        fitted = (
            fit_for(workload, self._device).recorded.get(f"{workload.family} {name}", ()) for name in names
        )
        # One kind of model says little of another, while all the ranks of FFT are alike.
        if any(not workload.is_model or each.startswith(f"{workload.name} ") for each in chain(*fitted)):
            return True
        return any(setting.library in names for near in self._neighbours for setting in near.record.times)

    def wrapper_seconds(self, setting: Setting, inner: Setting, inner_seconds: float) -> float:
        """Estimate the seconds of a library that wraps another, as CuPy wraps cuBLAS.

        `inner` is the wrapped library's setting, which takes `inner_seconds`. The wrapper's call overhead
        adds time only if the work is short.
        """
        outer_call, inner_call = (
            modelled_timing(self._workload, s, self._device).calling for s in (setting, inner)
        )
        return max(inner_seconds, outer_call * min(inner_seconds / inner_call, 1))

    def through(self, setting: Setting, inner: Setting, found: Estimate) -> Estimate:
        """Estimate the time of a library that wraps another, as CuPy wraps cuBLAS.

        `inner` is the wrapped library's setting, and `found` is the estimate for it.
        """
        seconds = self.wrapper_seconds(setting, inner, found.seconds)
        least = UNRECORDED.ratio if seconds > found.seconds else _WRAPPER_UNCERTAINTY
        uncertainty = found.uncertainty or Uncertainty(0, _WRAPPER_UNCERTAINTY)
        return Estimate(
            seconds, "estimated", found.source, uncertainty._replace(seconds=max(uncertainty.seconds, least))
        )

    def ratio_uncertainty(self, one: Setting, other: Setting) -> float | None:
        """Return the uncertainty of the ratio of two estimated times, as a logarithm.

        Return None unless both are estimates for one library, where much of the error cancels.
        """
        settings = [self._runners.wrapped(setting) or setting for setting in (one, other)]
        uncertainties = [self.estimate(setting).uncertainty for setting in (one, other)]
        if settings[0].library != settings[1].library or not (uncertainties[0] and uncertainties[1]):
            return None
        return (
            _WRAPPER_UNCERTAINTY
            if settings[0] == settings[1]
            else max(uncertainties[0].ratio, uncertainties[1].ratio)
        )

    def _on_device(self, setting: Setting) -> Estimate:
        """Estimate a setting's time for data that is already on the device in its precision."""
        if setting not in self._known:
            self._known[setting] = (
                self._recorded(setting) or self._wrapped(setting) or self._modelled(setting)
            )
        return self._known[setting]

    def _recorded(self, setting: Setting) -> Estimate | None:
        """Return the recorded time of this very workload on this model of device, or None."""
        for neighbour in self._neighbours:
            if neighbour.identical and setting in neighbour.record.times:
                return Estimate(neighbour.record.times[setting], "recorded", neighbour.record.source)
        return None

    def _wrapped(self, setting: Setting) -> Estimate | None:
        """Estimate a setting from the library that it calls, or return None if it wraps none."""
        if not (inner := self._runners.wrapped(setting)):
            return None
        found = self.through(setting, inner, self._on_device(inner))
        return found._replace(source=f"{LIBRARIES[inner.library].title}, {WRAPPER}: {found.source}")

    def _modelled(self, setting: Setting) -> Estimate:
        """Estimate a setting's time by the roofline model, corrected by the most similar recorded timings."""
        level, contrast = self._nearest(setting)
        roofline = Roofline(self._workload, setting, self._device)
        timing = fitted_timing(roofline)
        # Records correct the work alone: a kernel that is slow on large data is not slow to launch.
        working = timing.working * math.exp(self._mean(level) + self._mean(contrast))
        seconds = combine_call(timing._replace(working=working), self._overlapped)

        votes, uncertainty = contrast or level, uncertainty_of(roofline, timing)
        near = sum(vote.weight for vote in votes)
        ratio = uncertainty.ratio * (1 - near / (near + _NEAR) / 2)
        disagreement = self._disagreement(votes) * min(working / seconds, 1)
        uncertainty = Uncertainty(max(uncertainty.seconds, disagreement), max(ratio, disagreement))

        used = dict.fromkeys(v.device for v in (*contrast, *level) if v.weight > self._own_weight / 4)
        source = "a model of the device" + (f", corrected by records of {join_words(used)}" if used else "")
        return Estimate(min([seconds, *self._ceilings(setting)]), "estimated", source, uncertainty)

    def _nearest(self, setting: Setting) -> tuple[list[_Vote], list[_Vote]]:
        """Return two lists of corrections to the modelled time, from the most similar recorded timings.

        The first corrects the time of a base setting, usually FP32. The second, which may be empty, corrects
        the ratio of `setting` to that base, as ratios carry over between devices better than times.
        """

        def votes(of: Setting, against: Setting | None = None) -> list[_Vote]:
            """Return the nearest few timings' corrections to the time of `of`, or its ratio to `against`."""
            return list(islice(self._votes(of, against), _NEIGHBOURS))

        anchor = (
            setting if any(setting in near.record.times for near in self._here) else self._anchor(setting)
        )
        if contrast := votes(setting, anchor):
            return votes(anchor), contrast
        return votes(setting) or votes(anchor), []

    def _ceilings(self, setting: Setting) -> Iterator[float]:
        """Yield the setting's recorded times for larger problems on this device, which cap its estimate."""
        return (record.times[setting] for record in self._larger if setting in record.times)

    @cached_property
    def _larger(self) -> list[Record]:
        """The recorded timings on this model of device whose problem is at least as large as this one."""
        family, wanted = self._workload.family, self._workload.to_dict()
        return [near.record for near in self._here if is_more_work(family, near.record.workload, wanted)]

    def _anchor(self, setting: Setting) -> Setting:
        """Return the base setting against which this one's speed-up is estimated.

        That is the library's closest FP32 setting, or for cuBLAS's emulation the same precision without it.
        """
        if Emulation.CUBLAS in setting.options:
            return setting._replace(options=())
        same_variant = setting._replace(precision="fp32")
        return same_variant if self._runners.offer(same_variant) else Setting(setting.library, "fp32")

    def _votes(self, setting: Setting, against: Setting | None) -> Iterator[_Vote]:
        """Yield a weighted correction to the setting's modelled time from each similar recorded timing.

        With `against`, they correct the ratio of its time to that other setting's.
        """
        if setting == against:
            return
        path = arithmetic_path(self._workload, setting.precision, self._device)
        for neighbour in self._neighbours:
            if neighbour.weight < _NEGLIGIBLE * self._own_weight:
                return
            record, times = neighbour.record, neighbour.times
            if setting not in times or (against not in times if against else record.relative):
                continue
            workload = neighbour.workload
            if workload is None or arithmetic_path(workload, setting.precision, record.device) != path:
                continue
            if _is_very_slow(record.device, setting) == _is_very_slow(self._device, setting):
                yield self._vote(neighbour, setting, against)

    def _vote(self, neighbour: Neighbour, setting: Setting, against: Setting | None) -> _Vote:
        """Return the log factor by which one recorded timing differs from the model, with a weight.

        With `against`, the factor is relative to that setting's. Timings that are mostly overhead weigh less.
        """
        record, times, scale, common = neighbour.record, neighbour.times, 1.0, 0.0
        if against and record.relative:
            scale = combine_call(neighbour.timing(against), self._overlapped) / times[against]
        elif against:
            common = self._correction(neighbour.timing(against), times[against])
        timing, seconds = neighbour.timing(setting), times[setting] * scale
        correction = self._correction(timing, seconds)
        # A call that is mostly overhead says little of the work.
        share = timing.working * min(
            1 / combine_call(timing, self._overlapped), math.exp(correction) / seconds
        )
        return _Vote(neighbour.weight * share**2, correction - common, record.product or record.device.name)

    def _correction(self, timing: TimeParts, seconds: float) -> float:
        """Return the log of the factor on `timing.working` that makes the modelled call take `seconds`."""
        power = OVERLAP if self._overlapped else 1  # This undoes `combine_call`.
        working = max(seconds**power - timing.calling**power, 0) ** (1 / power) - timing.launching
        return math.log(max(working, _LEAST_WORK * min(timing.working, seconds)) / timing.working)

    def _mean(self, votes: list[_Vote]) -> float:
        """Return the weighted mean of the log corrections, counting the roofline model as one of zero."""
        total = sum(vote.weight for vote in votes) + self._own_weight
        return sum(vote.weight * vote.correction for vote in votes) / total

    def _disagreement(self, votes: list[_Vote]) -> float:
        """Return the weighted standard deviation of the corrections."""
        mean, total = self._mean(votes), sum(vote.weight for vote in votes) + self._own_weight
        return math.sqrt(sum(vote.weight * (vote.correction - mean) ** 2 for vote in votes) / total)


def _is_very_slow(device: Device, setting: Setting) -> bool:
    """Return whether the device's peak in the setting's precision is under an eighth of FP32's."""
    own, single = device.peak(setting.precision), device.peak("fp32")
    return bool(own and single and own.ops_per_second < single.ops_per_second / 8)
