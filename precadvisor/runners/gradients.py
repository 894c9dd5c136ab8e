"""Judges a training step's gradients, parameter by parameter, against the noise that training has anyway."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from precadvisor.core.trial import GRADIENT_TOLERANCE
from precadvisor.core.units import printable

# By parameter: a short FP64 vector. Norms and distances of these are close to those of the whole gradients.
Gradients = Mapping[str, Any]

MOST_BATCHES = 16  # That are judged. Each costs the reference three steps, and every setting one.
_LEAST_NOISE = 0.2  # Of a gradient's norm, for batches that are all alike.
_NUDGE_WEIGHT = 5  # A step rounds many times in each layer, and the nudge only once.
_ONLY_ROUNDING = 0.01  # A real gradient repeats to about 1e-5, and one that should be zero not at all.
_LOST_SHARE = 0.1
_WORST_ERROR = 1e6  # In place of infinity, which JSON lacks.


class GradientReference(NamedTuple):
    """The FP32 gradients of one batch, with the scale that each one's error is measured on."""

    gradients: Gradients
    noise: Mapping[str, float]  # A parameter whose true gradient is zero is left out.


class GradientVerdict(NamedTuple):
    """The error of the worst parameter's gradient, as a share of its noise."""

    error: float
    parameter: str | None = None
    problem: str | None = None  # "overflow", "underflow" or "rounding", if the error is too large.

    def describe(self) -> str:
        """Say what is wrong with the worst gradient, or how close it is."""
        subject = f"gradient of {printable(self.parameter or 'any parameter')[:120]}"
        if self.problem == "overflow":
            return f"The {subject} holds infinity or NaN."
        if self.problem == "underflow":
            return f"The {subject} is lost: it is under a tenth of its true size."
        share = f"{self.error:.2g} times the noise between batches"
        return f"The {subject} is off by {share}." if self.problem else f"No gradient is off by over {share}."


def _norm(values: Any) -> float:
    """Return the L2 norm of a vector."""
    return float(np.linalg.norm(values))


def reference_from(
    gradients: Gradients, repeated: Gradients, nudged: Gradients, parts: tuple[Gradients, Gradients] | None
) -> GradientReference:
    """Return a batch's FP32 gradients with each parameter's natural noise, which errors are measured against.

    The noise comes from further FP32 runs. `repeated` differs only in how the backward pass rounds. `nudged`
    has slightly perturbed weights, which with batch norm can give unrelated gradients. `parts` are the
    gradients of two sets of examples.
    """
    noise = {}
    for name, own in gradients.items():
        size = _norm(own)
        if not size or not _norm(repeated.get(name, 0) - own) < _ONLY_ROUNDING * size:
            continue  # Such as a bias in front of a normalisation.
        scales = [_LEAST_NOISE * size, _NUDGE_WEIGHT * _norm(nudged.get(name, 0) - own)]
        first, second = (part.get(name, 0) for part in parts or ({}, {}))
        if together := _norm(first + second):  # As a ratio, it suits a loss that sums and one that averages.
            scales.append(size * _norm(first - second) / together)
        noise[name] = max(filter(np.isfinite, scales))
    return GradientReference(gradients, noise)


def judge_gradients(reference: GradientReference, found: Gradients) -> GradientVerdict:
    """Compare gradients with the FP32 reference, and return the worst parameter's name, error and problem.

    The error is relative to that parameter's noise. Of several that are equally bad, the first is named.
    """
    verdicts = [GradientVerdict(0.0)]
    for name, values in found.items():
        if not np.isfinite(values).all():
            return GradientVerdict(_WORST_ERROR, name, "overflow")
    for name, noise in reference.noise.items():
        truth, values = reference.gradients[name], found.get(name, 0)
        if _norm(values) < _LOST_SHARE * _norm(truth):
            verdicts.append(GradientVerdict(1.0, name, "underflow"))
        else:
            error = min(_norm(values - truth) / noise, _WORST_ERROR)
            verdicts.append(GradientVerdict(error, name, "rounding" if error > GRADIENT_TOLERANCE else None))
    return max(verdicts, key=lambda verdict: verdict.error)
