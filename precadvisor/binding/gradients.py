"""Lets torch's autograd pass through an FFT that another library computes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from precadvisor.workloads.fft import Fft

Transform = Callable[[torch.Tensor], torch.Tensor]


class _Linear(torch.autograd.Function):  # type: ignore[misc]
    """A linear map, whose gradient is its adjoint."""

    @staticmethod
    def forward(x: torch.Tensor, transform: Transform, adjoint: Transform) -> torch.Tensor:
        """Apply the linear map `transform` to `x`. `adjoint` is only for the backward pass."""
        return transform(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        """Keep the map and its adjoint on autograd's context."""
        _, ctx.transform, ctx.adjoint = inputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        """Return the input's gradient, which is the adjoint applied to the output's gradient."""
        return ctx.adjoint(*gradients), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        """Return the forward-mode derivative, which is the map itself applied to the input's tangent."""
        return ctx.transform(tangents[0])


def _scale_paired_bins(spectrum: torch.Tensor, length: int, factor: float) -> torch.Tensor:
    """Multiply a real FFT's half spectrum by `factor`, except for its DC and Nyquist bins.

    `length` is the length of the real signal.
    """
    pairs = torch.view_as_real(spectrum.resolve_conj()) if spectrum.is_complex() else spectrum
    weights = pairs.new_ones(pairs.shape[-2], 1)
    weights[1 : (length + 1) // 2] = factor
    return torch.view_as_complex((pairs * weights).contiguous()) if spectrum.is_complex() else pairs * weights


def _adjoint(fft: Fft, opposite: Transform, like: torch.Tensor, inverse: bool, gradient: torch.Tensor) -> Any:
    """Compute an FFT's backward pass: the gradient of its input, real or complex as `like` is.

    `opposite` is the transform in the other direction, and `inverse` says that the FFT is an inverse one.
    """
    if fft.real and not inverse:
        gradient = _scale_paired_bins(gradient, fft.shape[-1], 0.5)
    result = opposite(gradient)
    if fft.real and inverse:
        result = _scale_paired_bins(result, fft.shape[-1], 2)
    if result.is_complex() and not like.is_complex():
        return result.real if result.shape == like.shape else torch.view_as_real(result)
    return result


def differentiable(
    fft: Fft, transform: Transform, opposite: Transform, x: torch.Tensor, *, inverse: bool
) -> Transform:
    """Wrap the FFT function `transform` so that torch's autograd can differentiate it, for tensors like `x`.

    `opposite` is the FFT in the other direction with the same scale factor. `inverse` says that `transform`
    is an inverse FFT.
    """
    adjoint = partial(_adjoint, fft, opposite, torch.empty_like(x, device="meta"), inverse)
    apply: Any = _Linear.apply
    return lambda tensor: apply(tensor, transform, adjoint)
