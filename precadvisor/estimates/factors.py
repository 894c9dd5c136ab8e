"""The fitted factors on a roofline's terms. A case has traits, and each trait brings its own factors."""

import math
from collections.abc import Iterator

from precadvisor.catalog.facts.libraries import Fitted, fit_name, fitted, tight_power_limit
from precadvisor.core.devices import Device
from precadvisor.core.precisions import HALVES, PRECISIONS
from precadvisor.core.setting import Setting
from precadvisor.estimates.roofline import (
    Roofline,
    Terms,
    TimeParts,
    bandwidth,
    fp32_rate,
    is_training,
    is_unaligned,
)
from precadvisor.workloads.base import Workload
from precadvisor.workloads.conv2d import Conv2d
from precadvisor.workloads.fft import Fft
from precadvisor.workloads.network import Network

# A factor is on one term, or on one of these groups. A model's weights stream at the starting figure.
GROUPS = {
    "arithmetic": ("plain", "convolution", "depthwise", "attention", "tiled", "epilogue", "sustained"),
    "memory": ("traffic", "cached", "pointwise", "copy"),
    "host": ("call", "convolution_call"),
}
_SAME_KERNELS = ("autocast", "cuda_graph")  # These options change only the host's calls.
_USUAL_OPS_PER_BYTE, _USUAL_TENSOR_GAIN = 60, 8
# The power that boards with a generous limit are given. The frugal designs need less.
_WATTS_PER_SM_GHZ, _FRUGAL_WATTS_PER_SM_GHZ = 2.5, 1.6
_FRUGAL_DESIGNS = ("8.9", "12.0")


def model_name(device: Device) -> str:
    """Return the device's name without "NVIDIA ", which is its key in the fitted timing model."""
    return device.name.removeprefix("NVIDIA ")


def design_name(device: Device) -> str:
    """Return the device's compute capability, or else its architecture."""
    return str(device.compute_capability or device.architecture)


def outline_of(workload: Workload) -> list[str]:
    """Return [the network's name] if its layers are guessed from a name or a typical model, and else [].

    Such a network gets its own correction factors, fitted to its timings on any GPU.
    """
    if isinstance(workload, Network) and workload.model.origin in ("name", "typical"):
        return [workload.model.name]
    return []


def _shape_traits(workload: Workload, setting: Setting) -> Iterator[str]:
    """Yield tags, such as "unaligned", for the shape's properties that make a library choose other kernels.

    None of them changes when the problem only grows.
    """
    if is_unaligned(workload, setting):
        yield "unaligned"
    if isinstance(workload, Fft):
        yield workload.name
        yield "power-of-two" if workload.power_of_two else "other-size"
    elif isinstance(workload, Conv2d):
        layer = f"kernel-{min(workload.kernel, 5)}"
        if workload.is_image_filter:
            yield "filter"
        elif not workload.uses_matrix_units:
            yield "depthwise"
        else:
            yield f"{layer}-strided" if workload.stride > 1 else layer
    elif isinstance(workload, Network):
        yield f"{workload.name}-training" if workload.training else workload.name


def traits(roofline: Roofline) -> dict[str, float]:
    """Return the features of a workload, setting and device that select fitted corrections to its time.

    Each key, such as "library gemm cublas", maps to a multiplier for its log correction. A key's first word
    tells the fit how large an effect to expect.
    """
    workload, setting, device = roofline.workload, roofline.setting, roofline.device
    path = "matrix" if roofline.path == "matrix" else "vector"  # Emulation runs on the ordinary cores too.
    library, model, design = f"{workload.family} {setting.library}", model_name(device), design_name(device)
    width = "half" if setting.precision in HALVES and path == "matrix" else setting.precision
    names = ["library network"] if workload.is_model else []
    names += [
        f"library {library}",
        f"path {library} {path}",
        f"setting {library} {width} {roofline.path}",
        *(f"{'calls' if o in _SAME_KERNELS else 'setting'} {library} {o} {path}" for o in setting.options),
        *(f"setting {library} {shape} {path}" for shape in _shape_traits(workload, setting)),
        f"design {design} {path}",
        f"design {design} {library} {width}",
        f"model {model}",
        f"machine {model} {library}",
        f"model {model} {workload.family} {path}",
    ]
    if is_training(workload):  # The backward pass has kernels of its own for each precision and layout.
        names += [f"training {library} {each}" for each in (f"{width} {roofline.path}", *setting.options)]
    if not roofline.overlapped:
        return dict.fromkeys(names, 1.0)
    names += [f"outline {name}" for name in outline_of(workload)]
    if device.integrated:
        names += ["host embedded", "class embedded", f"class embedded {path}"]
    # The more arithmetic a GPU has for each byte that it can move, the less of it a library reaches.
    balance = math.log(roofline.peak / bandwidth(device) / _USUAL_OPS_PER_BYTE)
    graded = {f"balance {workload.family} {path}": min(max(balance, -2), 2)}
    if path == "matrix":  # Matrix units that are held back, as on a GeForce, are easier to keep busy.
        gain = roofline.peak / fp32_rate(device) * PRECISIONS[setting.precision].bytes / 2
        graded[f"balance {workload.family} gain"] = min(math.log(gain / _USUAL_TENSOR_GAIN), 0)
    if shortage := _power_shortage(device):
        graded |= {"class low-power": shortage, f"class low-power {path}": shortage}
    return dict.fromkeys(names, 1.0) | graded


def _power_shortage(device: Device) -> float:
    """Return the logarithm of the power that the boost clock needs over the board's limit, or 0."""
    watts, sms, hertz = tight_power_limit(model_name(device)), device.sm_count, device.max_clock_hz
    if not (watts and sms and hertz):
        return 0
    each = _FRUGAL_WATTS_PER_SM_GHZ if design_name(device) in _FRUGAL_DESIGNS else _WATTS_PER_SM_GHZ
    return max(math.log(each * sms * hertz / 1e9 / watts), 0)


def fit_for(workload: Workload, device: Device) -> Fitted:
    """Return the timing model's fitted factors and errors for this kind of workload and of device."""
    return fitted(fit_name(workload.family, device.kind))


def fitted_timing(roofline: Roofline) -> TimeParts:
    """Return the roofline model's time, corrected by the factors fitted for its library, device and shape."""
    known, logarithms = fit_for(roofline.workload, roofline.device).factors, dict.fromkeys(Terms._fields, 0.0)
    for trait, strength in traits(roofline).items():
        for name, logarithm in known.get(trait, {}).items():
            for term in GROUPS.get(name, (name,)):
                logarithms[term] += strength * logarithm
    return roofline.timing(Terms(*map(math.exp, logarithms.values())))


def modelled_timing(workload: Workload, setting: Setting, device: Device) -> TimeParts:
    """Return a setting's time by the fitted roofline model alone, uncorrected by similar timings."""
    return fitted_timing(Roofline(workload, setting, device))
