"""Texts, images and audio: the user's own, or built-in ones."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from precadvisor.artifacts.files import open_file
from precadvisor.core.errors import BadInput
from precadvisor.core.reading import read_text
from precadvisor.core.resources import DATABASE
from precadvisor.core.units import describe_exception, quote
from precadvisor.workloads.sample import read_arrays
from precadvisor.workloads.text import LARGEST_BYTES

TEXTS, IMAGES, AUDIO = "texts", "images", "audio clips"
_BY_MAIN_INPUT = {"pixel_values": IMAGES, "input_features": AUDIO, "input_values": AUDIO}
_LIKE_A_FILE = re.compile(r"(?i)[^\s]*\.(txt|md|csv|tsv|jsonl?|png|jpe?g|wav)")
_BUILT_IN_COUNT = 16


def kind_taken_by(network: Any) -> str:
    """Return what a transformers model's processor takes: `TEXTS`, `IMAGES` or `AUDIO`."""
    return _BY_MAIN_INPUT.get(network.main_input_name, TEXTS)


def is_raw(sample: object, kind: str) -> bool:
    """Return whether a sample is text, images or audio that needs preprocessing, and not ready tensors.

    `kind` is what the model takes: `TEXTS`, `IMAGES` or `AUDIO`.
    """
    if isinstance(sample, list | tuple):
        return not sample or is_raw(sample[0], kind)
    if isinstance(sample, Mapping):
        return "sampling_rate" in sample or any(isinstance(value, str) for value in sample.values())
    if isinstance(sample, str | os.PathLike):
        return not os.fsdecode(sample).lower().endswith((".npy", ".npz")) or (
            kind != TEXTS and all(is_raw(x, kind) for x in read_arrays(os.fsdecode(sample)).values())
        )
    if hasattr(sample, "ndim") and hasattr(sample, "dtype"):
        is_picture = sample.ndim in (2, 3) and str(sample.dtype).endswith("uint8")
        return bool(sample.ndim == 1 if kind == AUDIO else kind == IMAGES and is_picture)
    return not isinstance(sample, int | float)


def read_raw(sample: object, kind: str, sampling_rate: int) -> list[Any]:
    """Return a sample's inputs as a list, with its files read."""
    items = list(sample) if isinstance(sample, list | tuple) else [sample]
    if kind == TEXTS:
        inputs = [text for item in items for text in _texts(item)]
    else:
        inputs = [_image(item) if kind == IMAGES else _audio(item, sampling_rate) for item in items]
    if not inputs:
        raise BadInput(f"the sample holds no {kind}")
    return inputs


def built_in(kind: str, sampling_rate: int) -> list[Any]:
    """Return default test inputs of this `kind`: English sentences, or synthetic images or sounds."""
    random = np.random.default_rng(0)
    if kind == IMAGES:
        return [_image(_synthetic_image(random)) for _ in range(_BUILT_IN_COUNT)]
    if kind == AUDIO:
        return [_synthetic_sound(random, sampling_rate) for _ in range(_BUILT_IN_COUNT)]
    return re.split(r"(?<=[.?!])\s+", (DATABASE / "prose.txt").read_text(encoding="utf-8").strip())


def _texts(item: object) -> list[Any]:
    """Return the lines of a text file, or else the item itself, which may be a pair or a chat."""
    if not (isinstance(item, os.PathLike) or (isinstance(item, str) and _names_a_file(item))):
        return [item]
    with open_file(item) as stream:
        lines = read_text(stream, LARGEST_BYTES, "a text").splitlines()
    return [line.strip() for line in lines if line.strip()]


def _names_a_file(text: str) -> bool:
    """Return whether a string is a file's name. A word that happens to name a file is still a text."""
    return bool(_LIKE_A_FILE.fullmatch(text) or (re.search(r"[/\\.]\w", text) and os.path.isfile(text)))


def _image(item: Any) -> Any:
    """Return a PIL image for a file or an array."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise BadInput("images need Pillow: pip install pillow") from None
    if isinstance(item := _unless_npy(item), str | os.PathLike):
        with open_file(item) as stream:
            try:
                return ImageOps.exif_transpose(Image.open(stream)).convert("RGB")
            except Exception as error:  # Each of Pillow's decoders has its own errors.
                raise BadInput(f"it is not an image that Pillow reads ({type(error).__name__})") from None
    is_picture = isinstance(item, np.ndarray) and item.ndim in (2, 3) and item.shape[2:] in ((), (3,), (4,))
    return Image.fromarray(item).convert("RGB") if is_picture and item.dtype == np.uint8 else item


def _audio(item: Any, sampling_rate: int) -> Any:
    """Return mono samples at the model's rate, from an array, a WAV file or a dict with its rate."""
    from scipy import signal

    rate = sampling_rate
    if isinstance(item := _unless_npy(item), str | os.PathLike):
        rate, item = _read_wav(Path(item))
    elif isinstance(item, Mapping):
        rate, item = item.get("sampling_rate", rate), item.get("raw", item.get("array"))
    values = np.asarray(item)
    if values.dtype.kind not in "iuf" or values.ndim not in (1, 2) or not values.size:
        raise BadInput(f"audio is an array of samples or a WAV file, not {quote(type(item).__name__)}")
    if not (isinstance(rate, int | np.integer) and 1000 <= rate <= 10**6):
        raise BadInput(f"the audio's sampling rate must be from 1 kHz to 1 MHz, not {quote(rate)}")
    if values.dtype.kind != "f":
        limits = np.iinfo(values.dtype)
        values = (values.astype(np.float64) - limits.min) / (limits.max + 1 - limits.min) * 2 - 1
    if values.ndim == 2:
        values = values.mean(axis=int(np.argmin(values.shape)))
    if rate != sampling_rate:
        values = signal.resample_poly(values, sampling_rate, rate)
    return values.astype(np.float32)


def _read_wav(path: Path) -> tuple[int, Any]:
    """Return a WAV file's sampling rate and samples."""
    from scipy.io import wavfile

    with open_file(path) as stream:
        try:
            rate, values = wavfile.read(stream)
        except Exception as error:  # A damaged header fails in many ways.
            raise BadInput(f"it is not a WAV file that SciPy reads: {describe_exception(error)}") from None
    return rate, values


def _unless_npy(item: object) -> Any:
    """Return the array in a NumPy file, and any other item as it is."""
    if isinstance(item, str | os.PathLike) and os.fsdecode(item).lower().endswith((".npy", ".npz")):
        return next(iter(read_arrays(os.fsdecode(item), several=False).values()))
    return item


def _synthetic_image(random: np.random.Generator) -> Any:
    """Return noise with a photograph's spectrum, whose amplitude falls with the frequency."""
    height, width = 240, 320
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 1 / width
    spectrum = np.fft.rfft2(random.standard_normal((4, height, width))) / frequency**1.3
    brightness, *colours = np.fft.irfft2(spectrum)
    image = brightness[..., None] + np.stack(colours, axis=-1) / 2
    return np.clip(120 + 55 * (image - image.mean()) / image.std(), 0, 255).astype(np.uint8)


def _synthetic_sound(random: np.random.Generator, sampling_rate: int) -> Any:
    """Return a few seconds of a voice-like tone, with a wandering pitch and a syllable's rhythm."""
    time = np.arange(round(random.uniform(2, 5) * sampling_rate)) / sampling_rate
    pitch = random.uniform(100, 220) * (1 + 0.1 * np.sin(2 * np.pi * random.uniform(0.5, 2) * time))
    phase = 2 * np.pi * np.cumsum(pitch) / sampling_rate
    tone = sum(random.uniform(0.2, 1) / harmonic * np.sin(harmonic * phase) for harmonic in range(1, 20))
    noise = 0.002 * random.standard_normal(len(time))
    return (0.1 * tone * np.sin(2 * np.pi * 2 * time) ** 2 + noise).astype(np.float32)
