"""The answer of `tune` as one HTML page that has no script and loads nothing."""

import math
from pathlib import Path
from typing import NamedTuple

from precadvisor.advice.tuned import wording
from precadvisor.advice.tuned.conclude import TunedAnswer
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.templates import render_template
from precadvisor.core.units import printable
from precadvisor.core.version import __version__
from precadvisor.tuning.diagnosis import SMALLEST_NORMAL

_LEAST_SPAN = (-8, 8)  # Powers of ten. FP16's whole range is always in view.


class Axis(NamedTuple):
    """A logarithmic axis between two powers of ten."""

    low: int
    high: int

    def at(self, value: float) -> float:
        """Return a value's position, in percent of the width."""
        share = (math.log10(value) - self.low) / (self.high - self.low) if value else 0
        return round(100 * min(max(share, 0), 1), 2)

    @property
    def ticks(self) -> list[int]:
        """The base-10 exponents at which the axis has a labelled tick."""
        step = math.ceil((self.high - self.low) / 7)
        return [power for power in range(self.low + 1, self.high) if power % step == 0]


def render_page(tuned: TunedAnswer) -> str:
    """Return the HTML report of `precadvisor tune`.

    It draws the range of values in each statement or layer against the range of each floating-point type.
    """
    ranges = [detail.value_range for detail in tuned.steps]
    powers = [math.log10(x) for each in ranges for x in (each.smallest, each.largest) if x]
    axis = Axis(
        math.floor(min(_LEAST_SPAN[0], *powers, 0)) - 1, math.ceil(max(_LEAST_SPAN[1], *powers, 0)) + 1
    )
    page = render_template(
        Path(__file__).with_name("tuned.html"),
        tuned=tuned,
        advice=tuned.advice,
        axis=axis,
        types={name: (least, PRECISIONS[name]) for name, least in SMALLEST_NORMAL.items() if name != "tf32"},
        wording=wording,
        version=__version__,
    )
    # Escaping leaves control characters in a name. The code's indents must stay.
    return "\n".join(" " * (len(line) - len(line.lstrip(" "))) + printable(line) for line in page.split("\n"))
