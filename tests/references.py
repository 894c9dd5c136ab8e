"""The operations by their definitions, in NumPy and FP64, for checking every library against."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def fft(workload, x):
    transform, signal = (np.fft.rfftn, x) if workload.real else (np.fft.fftn, x @ [1, 1j])
    spectrum = transform(signal, axes=workload.axes, norm=workload.norm)
    return np.stack([spectrum.real, spectrum.imag], axis=-1)


def conv1d(workload, x, w):
    padded = np.pad(x, [(0, 0), (workload.kernel // 2, (workload.kernel - 1) // 2)])
    return np.stack([np.correlate(row, w[0]) for row in padded])


def conv2d(workload, x, w):
    pad, step, groups = workload.padding, workload.stride, workload.groups
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = sliding_window_view(padded, w.shape[2:], axis=(2, 3))[:, :, ::step, ::step]
    windows = windows[:, :, : -(-x.shape[2] // step), : -(-x.shape[3] // step)]
    pairs = zip(np.split(windows, groups, axis=1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", part, taps) for part, taps in pairs], axis=1)


def gemm(workload, a, b):
    if not workload.complex:
        return a @ b
    c = (a @ [1, 1j]) @ (b @ [1, 1j])
    return np.stack([c.real, c.imag], axis=-1)


def attention(workload, q, k, v):
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    if workload.causal:
        scores = np.where(np.tri(q.shape[-2], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


_REFERENCES = {
    "fft": fft,
    "gemm": gemm,
    "conv1d": conv1d,
    "conv2d": conv2d,
    "elementwise": lambda workload, a, b: a + b,
    "attention": attention,
}


def reference(workload, *operands):
    shaped = [
        np.reshape(x, shape).astype(np.float64)
        for x, shape in zip(operands, workload.operand_shapes, strict=True)
    ]
    return _REFERENCES[workload.family](workload, *shaped)


def relative_error(got, wanted):
    unit = np.abs(wanted).max()  # Squares of the values themselves may leave FP64's range.
    return np.linalg.norm((np.reshape(got, wanted.shape) - wanted) / unit) / np.linalg.norm(wanted / unit)
