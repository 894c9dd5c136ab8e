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
from precadvisor.estimates.ranges import UNRECORDED, Doubt, doubt_of
from precadvisor.estimates.roofline import OVERLAP, Roofline, TimeParts, arithmetic_path, combine_call
from precadvisor.estimates.similarity import is_more_work, roofline_weight
from precadvisor.libraries import LIBRARIES, Runners, wrapped_library

WRAPPER = "which it calls"  # In the source of a time that is another library's.
_NEIGHBOURS = 4
_NEGLIGIBLE = 0.05  # Beside the roofline's weight. Consulting a record costs as much as an estimate.
_NEAR = 0.5  # Records that weigh far more than this halve the doubt of a ratio, if they agree.
_LEAST_WORK = 0.25  # Of the modelled work, for a record that is faster than the modelled overheads.
_HOST_BYTES_PER_SECOND = 1e10  # Unpinned memory over PCIe 3 or 4. Only a trial knows better.
_WRAPPER_DOUBT = 0.05  # A wrapper may pick another kernel than a direct call does.

Span = tuple[float, float]


class Estimate(NamedTuple):
    seconds: float
    evidence: str
    source: str
    doubt: Doubt | None = None  # None for a record.

    @property
    def range(self) -> Span | None:
        return self.doubt and span(self.seconds, self.doubt.seconds)


class _Vote(NamedTuple):
    weight: float
    correction: float  # The logarithm of the factor on the modelled work that gives the recorded time.
    device: str


def span(value: float, logarithm: float) -> Span:
    return value / math.exp(logarithm), value * math.exp(logarithm)


def _adding(found: Estimate, extra: float, what: str) -> Estimate:
    """Add a time that no record backs."""
    seconds, own = found.seconds + extra, found.doubt or Doubt(0, 0)
    doubt = own._replace(seconds=(own.seconds * found.seconds + UNRECORDED.seconds * extra) / seconds)
    return Estimate(seconds, "estimated", f"{found.source}, and {what}", doubt)


class Estimator:
    def __init__(self, runners: Runners, records: Iterable[Record], data_on: str) -> None:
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
        found = self._on_device(setting._replace(cast_from=None) if setting.cast_from else setting)
        if converting := not self._workload.is_model and conversion_seconds(
            self._runners.operation(setting.library), setting
        ):
            found = _adding(found, converting, "casts" if setting.cast_from else "the normalisation")
        if not self._copied:
            return found
        copying = self._workload.memory(setting.cast_from or setting.precision) / _HOST_BYTES_PER_SECOND
        return _adding(found, copying, "copies at 10 GB/s")

    def has_records(self, library: str) -> bool:
        """Whether a recorded timing of the library, or of the one that it wraps, is behind its estimates."""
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
        """A wrapper's own cost hides behind the GPU's work, unless that is shorter."""
        outer_call, inner_call = (
            modelled_timing(self._workload, s, self._device).calling for s in (setting, inner)
        )
        return max(inner_seconds, outer_call * min(inner_seconds / inner_call, 1))

    def through(self, setting: Setting, inner: Setting, found: Estimate) -> Estimate:
        """A wrapper's time, from that of the library that it calls."""
        seconds = self.wrapper_seconds(setting, inner, found.seconds)
        least = UNRECORDED.ratio if seconds > found.seconds else _WRAPPER_DOUBT
        doubt = found.doubt or Doubt(0, _WRAPPER_DOUBT)
        return Estimate(seconds, "estimated", found.source, doubt._replace(seconds=max(doubt.seconds, least)))

    def ratio_doubt(self, one: Setting, other: Setting) -> float | None:
        """For two settings that were not tried. Within a library, much of what estimates miss cancels."""
        settings = [self._runners.wrapped(setting) or setting for setting in (one, other)]
        doubts = [self.estimate(setting).doubt for setting in (one, other)]
        if settings[0].library != settings[1].library or not (doubts[0] and doubts[1]):
            return None
        return _WRAPPER_DOUBT if settings[0] == settings[1] else max(doubts[0].ratio, doubts[1].ratio)

    def _on_device(self, setting: Setting) -> Estimate:
        if setting not in self._known:
            self._known[setting] = (
                self._recorded(setting) or self._wrapped(setting) or self._modelled(setting)
            )
        return self._known[setting]

    def _recorded(self, setting: Setting) -> Estimate | None:
        for neighbour in self._neighbours:
            if neighbour.identical and setting in neighbour.record.times:
                return Estimate(neighbour.record.times[setting], "recorded", neighbour.record.source)
        return None

    def _wrapped(self, setting: Setting) -> Estimate | None:
        if not (inner := self._runners.wrapped(setting)):
            return None
        found = self.through(setting, inner, self._on_device(inner))
        return found._replace(source=f"{LIBRARIES[inner.library].title}, {WRAPPER}: {found.source}")

    def _modelled(self, setting: Setting) -> Estimate:
        level, contrast = self._nearest(setting)
        roofline = Roofline(self._workload, setting, self._device)
        timing = fitted_timing(roofline)
        # Records correct the work alone: a kernel that is slow on large data is not slow to launch.
        working = timing.working * math.exp(self._mean(level) + self._mean(contrast))
        seconds = combine_call(timing._replace(working=working), self._overlapped)

        votes, doubt = contrast or level, doubt_of(roofline, timing)
        near = sum(vote.weight for vote in votes)
        ratio = doubt.ratio * (1 - near / (near + _NEAR) / 2)
        disagreement = self._disagreement(votes) * min(working / seconds, 1)
        doubt = Doubt(max(doubt.seconds, disagreement), max(ratio, disagreement))

        heard = dict.fromkeys(v.device for v in (*contrast, *level) if v.weight > self._own_weight / 4)
        source = "a model of the device" + (f", corrected by records of {join_words(heard)}" if heard else "")
        return Estimate(min([seconds, *self._ceilings(setting)]), "estimated", source, doubt)

    def _nearest(self, setting: Setting) -> tuple[list[_Vote], list[_Vote]]:
        """Votes on the level, and on a ratio to it. Between devices, ratios to FP32 travel best."""

        def votes(of: Setting, against: Setting | None = None) -> list[_Vote]:
            return list(islice(self._votes(of, against), _NEIGHBOURS))

        anchor = (
            setting if any(setting in near.record.times for near in self._here) else self._anchor(setting)
        )
        if contrast := votes(setting, anchor):
            return votes(anchor), contrast
        return votes(setting) or votes(anchor), []

    def _ceilings(self, setting: Setting) -> Iterator[float]:
        """This device's recorded times for more of the same work."""
        return (record.times[setting] for record in self._larger if setting in record.times)

    @cached_property
    def _larger(self) -> list[Record]:
        family, wanted = self._workload.family, self._workload.to_dict()
        return [near.record for near in self._here if is_more_work(family, near.record.workload, wanted)]

    def _anchor(self, setting: Setting) -> Setting:
        same_variant = setting._replace(precision="fp32")
        return same_variant if self._runners.offer(same_variant) else Setting(setting.library, "fp32")

    def _votes(self, setting: Setting, against: Setting | None) -> Iterator[_Vote]:
        """What each record says of the setting's work, or of its ratio to another's; nearest first."""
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
            if _rate_class(record.device, setting) == _rate_class(self._device, setting):
                yield self._vote(neighbour, setting, against)

    def _vote(self, neighbour: Neighbour, setting: Setting, against: Setting | None) -> _Vote:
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
        power = OVERLAP if self._overlapped else 1  # This undoes `combine_call`.
        working = max(seconds**power - timing.calling**power, 0) ** (1 / power) - timing.launching
        return math.log(max(working, _LEAST_WORK * min(timing.working, seconds)) / timing.working)

    def _mean(self, votes: list[_Vote]) -> float:
        total = sum(vote.weight for vote in votes) + self._own_weight
        return sum(vote.weight * vote.correction for vote in votes) / total

    def _disagreement(self, votes: list[_Vote]) -> float:
        mean, total = self._mean(votes), sum(vote.weight for vote in votes) + self._own_weight
        return math.sqrt(sum(vote.weight * (vote.correction - mean) ** 2 for vote in votes) / total)


def _rate_class(device: Device, setting: Setting) -> bool:
    """A precision that runs at a crawl is limited by other things than one that does not."""
    own, single = device.peak(setting.precision), device.peak("fp32")
    return bool(own and single and own.ops_per_second < single.ops_per_second / 8)
