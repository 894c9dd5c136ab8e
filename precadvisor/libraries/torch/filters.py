"""conv1d's methods on torch's tensors. Snippets hold copies of these functions."""

import torch


def filter_directly(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """Correlate each row of x with the taps w. On NVIDIA's GPUs this calls cuDNN."""
    geometry = (1,), (w.shape[-1] // 2,), (1,), False, (0,), 1
    # What conv1d calls. The last argument turns TF32 off, which is otherwise a switch of the whole process.
    y = torch._convolution(x[:, None], w.reshape(1, 1, -1), None, *geometry, False, False, True, False)
    return y[:, 0, : x.shape[-1]]


def filter_by_fft(x: torch.Tensor, w: torch.Tensor, size: int) -> torch.Tensor:
    """Correlate each row of x with the taps w, by one FFT of the whole row, zero-padded to `size`."""
    start = (w.shape[-1] - 1) // 2
    spectrum = torch.fft.rfft(x, size) * torch.fft.rfft(w.flip(-1), size, norm="forward")
    return torch.fft.irfft(spectrum, size, norm="forward")[:, start : start + x.shape[-1]]


def filter_by_blocks(x: torch.Tensor, w: torch.Tensor, size: int) -> torch.Tensor:
    """Correlate each row of x with the taps w, by overlap-save in blocks of that size."""
    length, taps = x.shape[-1], w.shape[-1]
    step = size - taps + 1
    blocks = torch.nn.functional.pad(x, (taps // 2, -length % step + (taps - 1) // 2)).unfold(-1, size, step)
    spectrum = torch.fft.rfft(blocks) * torch.fft.rfft(w.flip(-1), size, norm="forward")
    return torch.fft.irfft(spectrum, size, norm="forward")[..., taps - 1 :].flatten(1)[:, :length]
