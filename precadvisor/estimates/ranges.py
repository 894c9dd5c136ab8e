"""How far an estimate may be off, going by the fit's errors on devices that were left out of it."""

import math
from typing import NamedTuple

from precadvisor.core.precisions import HALVES
from precadvisor.estimates.factors import design_name, fit_for, model_name, outline_of
from precadvisor.estimates.roofline import Roofline, TimeParts, is_training

_LESS_KNOWN = 1.25  # Widens the range once if the fit has not seen the design, and once for the precision.
_UNTIMED_NETWORK = 1.45  # Widens the range for a network that has no factors of its own.


class Uncertainty(NamedTuple):
    """The uncertainty of an estimate: logarithms of the factors that four errors in five stay under."""

    seconds: float
    ratio: float  # Of the time to that of another setting of the same library.


# With no record behind an estimate there are no errors to go by, so these are not measured.
UNRECORDED = Uncertainty(math.log(2.5), math.log(1.7))
SCALED = Uncertainty(
    math.log(1.3), math.log(1.3)
)  # For a time scaled up from part of a workload. Not measured.


def kinds_of_case(roofline: Roofline, timing: TimeParts) -> list[str]:
    """Return the keys for looking up the timing model's past errors on similar cases, most specific first.

    They name the workload's family, the library, and whether arithmetic, memory or launches bound the time.
    """
    workload, bound = roofline.workload, "arithmetic" if timing.computing > 0.8 * timing.working else "memory"
    if timing.calling + timing.launching > timing.working:
        bound = "launch"
    library = f"{workload.family} {roofline.setting.library}"
    if is_training(workload) and bound != "launch":
        return [library]  # Too few people's training steps are in the fit for a narrower range.
    return [f"{library} {roofline.path} {bound}", f"{library} {bound}", library]


def covered(roofline: Roofline) -> list[str]:
    """Return this case's device model, architecture and kind of work, as the timing model names them.

    They are used to check whether the model was fitted to any timings like this case.
    """
    precision = "half" if roofline.setting.precision in HALVES else roofline.setting.precision
    work = f"{roofline.workload.name} {precision} {roofline.path}"
    return [model_name(roofline.device), design_name(roofline.device), work]


def uncertainty_of(roofline: Roofline, timing: TimeParts) -> Uncertainty:
    """Return the uncertainty of an estimated time, from the timing model's errors on similar cases."""
    fit, kinds = fit_for(roofline.workload, roofline.device), kinds_of_case(roofline, timing)
    if kinds[-1] not in fit.recorded:
        return UNRECORDED
    model, design, work = (name in fit.recorded[kinds[-1]] for name in covered(roofline))
    training = is_training(roofline.workload)

    def width(name: str, unrecorded: float) -> float:
        """Return the timing model's error statistic `name`, or `unrecorded` if it has none for this case.

        The error is widened if the model was not fitted to this architecture or kind of work.
        """
        found = next((fit.errors[kind][name] for kind in kinds if name in fit.errors.get(kind, {})), None)
        if found is None:
            return unrecorded
        # Training goes by the whole library's errors, which already include those on unseen designs.
        unseen = [design or training, work].count(False)
        return max(found, min(found * _LESS_KNOWN**unseen, unrecorded))

    seconds = width("seconds", UNRECORDED.seconds)
    # Two people's training steps differ in their optimiser, loss and layers, even on one model of GPU.
    if model and work and not training:
        seconds = min(seconds, width("same_model", seconds))
    timed = any(f"outline {name}" in fit.factors for name in outline_of(roofline.workload))
    if roofline.workload.is_model and roofline.overlapped and not timed:
        seconds = max(seconds, min(seconds * _UNTIMED_NETWORK, UNRECORDED.seconds))
    return Uncertainty(seconds, width("ratio", min(seconds, UNRECORDED.ratio)))
