"""Rules for input that may have been misread."""

from precadvisor.advice.case import Case
from precadvisor.advice.rules.registry import answer_rule
from precadvisor.core.units import format_shape
from precadvisor.runners.rule import OUR_METHOD, Outcome, Verdict

_COLOUR_CHANNELS = (3, 4)


@answer_rule(
    "channels-last-sample",
    "fft",
    "conv2d",
    source="the array layouts of OpenCV, Pillow and scikit-image",
    fix="If it is a colour image, put the channels first, with np.moveaxis(x, -1, -3).",
)
def channels_last_sample(case: Case, outcome: Outcome) -> Verdict | None:
    """Transforms and filters run over a sample's last axes. Image libraries give H×W×3 or H×W×4 arrays,
    whose last axis is the colour, so such a sample is not read as H×W images."""
    shape = case.question.sample[0].shape if case.question.sample else ()
    if len(shape) < 3 or shape[-1] not in _COLOUR_CHANNELS or min(shape[-3:-1]) <= max(_COLOUR_CHANNELS):
        return None
    reading = case.workload.describe()
    return Verdict(f"The {format_shape(shape)} sample was read as {reading}.", severity="warning")


@answer_rule(
    "image-as-weights",
    "conv2d",
    source=OUR_METHOD,
    fix="If both are images, give them as one array, with np.stack(images)[:, None].",
)
def image_as_weights(case: Case, outcome: Outcome) -> Verdict | None:
    """A convolution's second array is its weights. One of the first's shape is more likely a second image."""
    shapes = [operand.shape for operand in case.question.sample]
    if len(shapes) < 2 or shapes[0] != shapes[1]:
        return None
    return Verdict(f"The second {format_shape(shapes[1])} array was read as the weights.", severity="warning")
