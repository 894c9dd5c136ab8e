"""A sweep as one HTML page that has no script and loads nothing."""

from pathlib import Path

from precadvisor.advice.answer import findings_of
from precadvisor.advice.sweeps import wording
from precadvisor.advice.sweeps.result import GRADES, Sweep, weakest
from precadvisor.core import units
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.templates import render_template
from precadvisor.core.version import __version__
from precadvisor.pages.figures import roofline_chart, speedup_chart


def render_page(sweep: Sweep) -> str:
    """Return the HTML report of advice across problem sizes, with speed-up and roofline charts."""
    page = render_template(
        Path(__file__).with_name("sweep.html"),
        sweep=sweep,
        speedup_chart=speedup_chart(sweep),
        roofline_chart=sweep.roofline and roofline_chart(sweep, sweep.roofline),
        grades=GRADES,
        precisions=PRECISIONS,
        version=__version__,
        findings_of=findings_of,
        weakest=weakest,
        units=units,
        wording=wording,
    )
    # Escaping leaves control characters, and halves of characters that no file can hold, in a name.
    return "\n".join(map(units.printable, page.split("\n")))
