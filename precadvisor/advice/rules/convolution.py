"""Rules for convolutions and image filters."""

from precadvisor.advice.case import Case
from precadvisor.advice.rules.registry import answer_rule, title
from precadvisor.core.devices import has_cuda
from precadvisor.core.results import find_candidate, setting_of
from precadvisor.core.units import format_seconds
from precadvisor.runners.matrix_options import Layout
from precadvisor.runners.rule import OUR_MEASUREMENTS, Outcome, Verdict
from precadvisor.workloads.conv2d import Conv2d

_CUDNN_GUIDE = "NVIDIA's guide to convolutional layers (https://docs.nvidia.com/deeplearning/performance/)"
_CHANNEL_MULTIPLE = 8


@answer_rule("layout", "conv2d", source=f"{_CUDNN_GUIDE}; {OUR_MEASUREMENTS}")
def layout(case: Case, outcome: Outcome) -> Verdict | None:
    """Tensor cores and AMX want the channels last (NHWC). Given NCHW, the library transposes on every
    call. Each layout is timed on data that is already in it, as inside a network."""
    best = outcome.best
    if not (best and best.seconds and Layout.NHWC in setting_of(best).options):
        return None
    other = find_candidate(outcome.candidates, setting_of(best)._replace(options=(Layout.NCHW,)))
    gain = f", and is {other.seconds / best.seconds:.1f}× as fast as NCHW" if other and other.seconds else ""
    return Verdict(
        f"The pick needs its data with the channels last{gain}.",
        fix="Convert once, and keep the whole network in that layout.",
    )


@answer_rule("few-channels", "conv2d", source=_CUDNN_GUIDE)
def few_channels(case: Case, outcome: Outcome) -> Verdict | None:
    """Tensor cores multiply across channels, 8 at a time. One-channel and depthwise filters cannot feed
    them, and other counts that are not multiples of 8 are padded on every call."""
    conv = case.workload_as(Conv2d)
    if not case.device.tensor_precisions:
        return None
    units = "tensor cores" if has_cuda(case.device) else "matrix units"
    if conv.channels_per_group == 1:
        return Verdict(
            f"One channel per filter cannot feed {units}, so 16 bits can only save memory traffic."
        )
    if conv.channels_per_group % _CHANNEL_MULTIPLE or conv.out_channels // conv.groups % _CHANNEL_MULTIPLE:
        return Verdict(
            f"The channel counts are not multiples of 8, so {units} work on padding or not at all.",
            fix="Round them up to multiples of 8 if the model allows.",
        )
    return None


@answer_rule("filter-shortcuts", "conv2d", source="the documentation of NPP, OpenCV and scipy.ndimage")
def filter_shortcuts(case: Case, outcome: Outcome) -> Verdict | None:
    """The trials use a general K×K filter. A separable one (Gaussian, Sobel) needs only 2K products for
    each pixel, and a box filter a few additions, whatever its size."""
    conv = case.workload_as(Conv2d)
    if not conv.is_image_filter or conv.kernel < 5:
        return None
    if has_cuda(case.device):
        fix = "See NPP's FilterRow, FilterColumn and FilterBox, or cupyx.scipy.ndimage.uniform_filter."
    elif case.on_accelerator:
        fix = "Filter with a 1×K kernel and then a K×1, or use avg_pool2d."
    else:
        fix = "See cv2.sepFilter2D and cv2.boxFilter, or scipy.ndimage.correlate1d and uniform_filter."
    products = f"{2 * conv.kernel} products a pixel, not {conv.terms}"
    return Verdict(f"A separable filter needs {products}, and a box filter none.", fix=fix)


@answer_rule(
    "cold-call",
    "conv2d",
    source=f"{OUR_MEASUREMENTS}; CUDA programming guide, unified memory",
    fix="Time warm calls, on memory from cudaMalloc.",
)
def cold_call(case: Case, outcome: Outcome) -> Verdict | None:
    """A library's first call loads kernels and chooses an algorithm, which can take a thousand times as
    long as the work. On managed memory it also pays for every page to migrate. Our times are warm."""
    if not has_cuda(case.device) or not case.workload_as(Conv2d).is_image_filter:
        return None
    firsts: dict[str, float] = {}
    for candidate in outcome.candidates:
        if candidate.first_call_seconds:
            firsts[title(candidate)] = max(firsts.get(title(candidate), 0), candidate.first_call_seconds)
    listed = ", ".join(f"{format_seconds(seconds)} in {name}" for name, seconds in firsts.items())
    cost = f"took up to {listed}" if firsts else "takes far longer"
    return Verdict(f"These times are warm. A first call {cost}; managed memory adds page faults.")
