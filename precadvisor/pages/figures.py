"""Lays out the two logarithmic charts of a sweep's page, which charts.html draws."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from precadvisor.advice.sweeps.result import Point, Roofline, Sweep

_LABEL_HEIGHT = 4.5  # Percent of a chart's height.
_PREFIXES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


class LogScale(NamedTuple):
    """A logarithmic scale. Calling it gives a value's position in percent."""

    start: float  # The value at 0%.
    end: float

    def __call__(self, value: float) -> float:
        """Return the value's position on the scale, from 0 at `start` to 100 at `end`."""
        return 100 * math.log(value / self.start) / math.log(self.end / self.start)

    def powers(self, base: int, most: int) -> list[float]:
        """Return the powers of `base` within the scale's range, as tick values, thinned to about `most`.

        The thinning never drops the value 1.
        """
        low, high = sorted(math.log(value, base) for value in self)
        exponents = range(math.ceil(low), math.floor(high) + 1)
        stride = max(1, math.ceil(len(exponents) / most))
        return [float(base) ** exponent for exponent in exponents if exponent % stride == 0]


class Mark(NamedTuple):
    """One point of a chart, at its position."""

    rung: int
    point: Point
    x: float  # Percent from the left.
    y: float  # Percent from the top.
    evidence: str
    span: Sequence[float] = ()  # The heights of the ends of an estimate's range.


class Chart(NamedTuple):
    """A chart's scales, marks and ticks. A tick is a position in percent with its label."""

    y: LogScale
    marks: Sequence[Mark]
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    # Only the roofline has these: the scale across, and the ceilings' names by height.
    x: LogScale | None = None
    ceiling_names: Mapping[float, Sequence[str]] = {}


def speedup_chart(sweep: Sweep) -> Chart | None:
    """Compute the points and ticks of a chart of each precision's speed-up against the problem size.

    Return None if there are no speed-ups.
    """
    points = [point for rung in sweep.rungs for point in rung.points]
    speeds = [speed for point in points for speed in (point.speedup, *(point.speedup_range or ())) if speed]
    if not speeds:
        return None
    low, high = min(*speeds, 0.6), max(*speeds, 1.7)
    margin = (high / low) ** 0.07
    y = LogScale(high * margin**2.5, low / margin)  # More room above, for the names of the picks.
    width = 100 / len(sweep.rungs)
    marks = [
        Mark(
            index,
            point,
            (index + 0.5) * width,
            y(point.speedup),
            point.speedup_evidence or point.evidence,
            [y(end) for end in point.speedup_range or ()],
        )
        for index, rung in enumerate(sweep.rungs)
        for point in rung.points
        if point.speedup
    ]
    x_ticks = [((index + 0.5) * width, _short_number(rung.size)) for index, rung in enumerate(sweep.rungs)]
    y_ticks = [(y(speed), f"{speed:g}×" if speed >= 1 else f"1/{1 / speed:g}") for speed in y.powers(2, 8)]
    return Chart(y, marks, x_ticks, y_ticks)


def roofline_chart(sweep: Sweep, roofline: Roofline) -> Chart:
    """Compute the points and ticks of a roofline chart: operations per second against operations per byte."""
    points = [
        (index, point)
        for index, rung in enumerate(sweep.rungs)
        if rung.advice.device.id == sweep.device.id
        for point in rung.points
    ]
    bandwidth = roofline.bandwidth_bytes_per_second
    peaks = [ceiling.ops_per_second for ceiling in roofline.ceilings]
    intensities = [point.ops_per_byte for _, point in points] + [peak / bandwidth for peak in peaks]
    x = LogScale(min(intensities) / 2.5, max(intensities) * 4)
    rates = [rate for _, point in points for rate in (point.ops_per_second, *_rate_range(point))]
    rates += [*peaks, x.start * bandwidth]
    y = LogScale(max(rates) * 3, min(rates) / 2)
    marks = [
        Mark(index, p, x(p.ops_per_byte), y(p.ops_per_second), p.evidence, [y(end) for end in _rate_range(p)])
        for index, p in points
    ]
    x_ticks = [(x(value), f"{value:g}") for value in x.powers(10, 6)]
    y_ticks = [(y(rate), _short_number(rate, whole_below=1e3)) for rate in y.powers(10, 8)]
    return Chart(y, marks, x_ticks, y_ticks, x, _ceiling_names(roofline, y))


def _rate_range(point: Point) -> list[float]:
    """Return the operations per second at both ends of a point's estimated time range, or else []."""
    return [point.ops_per_second * point.seconds / seconds for seconds in point.seconds_range or ()]


def _ceiling_names(roofline: Roofline, y: LogScale) -> dict[float, list[str]]:
    """Map each label's height on a roofline chart to the precisions whose peak-throughput lines it names.

    Lines that lie close together share a label.
    """
    groups: dict[float, list[str]] = {}
    for ceiling in sorted(roofline.ceilings, key=lambda ceiling: -ceiling.ops_per_second):
        height = y(ceiling.ops_per_second)
        shared = next((other for other in groups if height - other < _LABEL_HEIGHT), height)
        groups.setdefault(shared, []).append(ceiling.precision)
    return groups


def _short_number(number: float, whole_below: float = 1e4) -> str:
    """Format a number in about four characters, as eight of them must fit across a phone."""
    if number < whole_below:
        return f"{number:g}"
    size, prefix = next(step for step in _PREFIXES if number >= step[0])
    value = number / size
    return f"{value:.0f}{prefix}" if value >= 9.95 else f"{value:.2g}{prefix}"
