"""Mean spectra of filtered recordings, all at the top level."""

import numpy as np
from scipy import fft, signal

random = np.random.default_rng(0)
recordings = random.standard_normal((64, 2**16))
taps = signal.firwin(255, 0.4)
window = np.hanning(2**16)

for gain in np.linspace(1, 2, 30):
    filtered = signal.fftconvolve(recordings, taps[None], mode="same", axes=1)
    spectrum = fft.rfft(filtered * window)
    power = (np.abs(spectrum[:, :8000]) ** 2).mean()
    print(power * gain)
