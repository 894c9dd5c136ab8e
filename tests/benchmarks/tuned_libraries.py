"""`tune` on libraries' own functions, and on JAX, pandas and xarray code.

python -m tests.benchmarks.tuned_libraries [NAME ...]
"""

import sys

import jax
import jax.numpy as jnp
import librosa
import numpy as np
import pandas as pd
import xarray as xr
from scipy import linalg, ndimage, signal, special
from skimage import filters, restoration
from sklearn import preprocessing
from sklearn.metrics import pairwise

from tests.benchmarks.plain_cast import HEADING, check

jax.config.update("jax_enable_x64", True)


@jax.jit
def jax_attention(q, k, v):
    return jax.nn.softmax(q @ k.T / 8) @ v


@jax.jit
def jax_diffusion(u):
    def sweep(_, u):
        return u.at[1:-1].add(0.2 * (u[2:] + u[:-2] - 2 * u[1:-1]))

    return jax.lax.fori_loop(0, 20, sweep, u)


def jax_spectrum(x):
    return jnp.log1p(jnp.abs(jnp.fft.rfft(x)))


def pandas_distance(trips):
    north, east = np.radians(trips["lat"]), np.radians(trips["lon"])
    half = np.sin(north / 2) ** 2 + np.cos(north) * np.sin(east / 2) ** 2
    return trips.assign(km=12742 * np.arcsin(np.sqrt(half)))


def xarray_vapour(celsius):
    pressure = 6.112 * np.exp(17.67 * celsius / (celsius + 243.5))
    return (pressure * np.cos(celsius / 50)).mean("time")


def arrays(*shapes, convert=np.asarray):
    return lambda random: tuple(convert(random.random(shape)) for shape in shapes)


CASES = {
    "signal.fftconvolve": (signal.fftconvolve, arrays((700, 700), (31, 31))),
    "signal.welch": (signal.welch, arrays((16, 60_000))),
    "signal.hilbert": (signal.hilbert, arrays((64, 16_384))),
    "linalg.svdvals": (linalg.svdvals, arrays((500, 500))),
    "special.softmax": (special.softmax, arrays((1000, 2000))),
    "ndimage.gaussian_filter": (ndimage.gaussian_filter, lambda random: (random.random((900, 900)), 3)),
    "filters.sobel": (filters.sobel, arrays((900, 900))),
    "restoration.denoise_tv": (restoration.denoise_tv_chambolle, arrays((300, 300))),
    "pairwise.rbf_kernel": (pairwise.rbf_kernel, arrays((1200, 100))),
    "pairwise.cosine": (pairwise.cosine_similarity, arrays((1200, 300))),
    "preprocessing.normalize": (preprocessing.normalize, arrays((4000, 500))),
    "librosa.stft": (librosa.stft, arrays(500_000)),
    "jax_attention": (jax_attention, arrays(*[(1200, 64)] * 3, convert=jnp.asarray)),
    "jax_diffusion": (jax_diffusion, arrays((800, 800), convert=jnp.asarray)),
    "jax_spectrum": (jax_spectrum, arrays((128, 8192), convert=jnp.asarray)),
    "pandas_distance": (
        pandas_distance,
        arrays((500_000, 2), convert=lambda x: pd.DataFrame(60 * x, columns=["lat", "lon"])),
    ),
    "xarray_vapour": (
        xarray_vapour,
        arrays((100, 10_000), convert=lambda x: xr.DataArray(30 * x, dims=["time", "place"])),
    ),
}

if __name__ == "__main__":
    print(HEADING)
    random, missed = np.random.default_rng(0), 0
    for name in sys.argv[1:] or CASES:
        function, make = CASES[name]
        missed += not check(name, function, [make(random) for _ in range(3)])
    sys.exit(missed)
