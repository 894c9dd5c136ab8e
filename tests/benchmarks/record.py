"""Makes the files in database/records/ for this machine, with the product's own trials.

    python tests/benchmarks/record.py FOLDER [PART ...]

A part is one of ffts, signals, filters, operations, solves, training and cpu. The default is all on a GPU.
Sizes are a fixed grid and a seeded sample. None is a question of picks.py, which judges the estimates.
"""

import itertools
import os
import random
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from precadvisor.api.advising import adviser, make_profile
from precadvisor.api.question import parse_question
from precadvisor.api.recording import save_records
from precadvisor.trials.log import stored_trials
from precadvisor.trials.machine import Machine

LARGE, MEDIUM, SMALL = (
    3 * 2**23,
    3 * 2**19,
    3 * 2**14,
)  # Points: beyond the caches, within them, launch-bound.


def fft(shape, points, **rest):
    size = 1
    for length in shape:
        size *= length
    batch = max(points // size, 3 if points == LARGE else 1)
    return {"workload": f"fft{len(shape)}d", "shape": shape, "batch": batch, **rest}


def ffts():
    powers = [2**n for n in range(5, 14)]
    yield from (fft([2**n], LARGE) for n in range(5, 25))
    yield from (fft([2**n], MEDIUM) for n in range(6, 22, 2))
    yield from (fft(list(pair), LARGE) for pair in itertools.product(powers[1:-1], repeat=2))
    yield from (fft([n, n], LARGE) for n in (32, 8192))
    yield from (fft([n, n], MEDIUM) for n in powers[:-1])
    yield from (fft([n] * 3, points) for n in powers[:4] for points in (LARGE, MEDIUM))
    yield from (
        fft(shape, LARGE) for shape in ([32, 128, 128], [128, 256, 256], [64, 512, 512], [256, 512, 512])
    )
    yield from (fft(shape, SMALL) for shape in ([256], [4096], [32, 32], [128, 128], [16, 16, 16]))
    awkward = [
        [1000],
        [48000],
        [1009],
        [100000],
        [480, 640],
        [1200, 1600],
        [1000, 1000],
        [96, 96, 96],
        [200, 200, 200],
    ]
    yield from (fft(shape, LARGE) for shape in awkward)
    real = [
        [1024],
        [65536],
        [2**20],
        [128, 128],
        [512, 512],
        [1024, 1024],
        [2048, 2048],
        [600, 800],
        [128, 128, 128],
    ]
    yield from (fft(shape, LARGE, real=True) for shape in real)


def signals():
    """The first rows of fft.py: images, frames of speech, seconds of sound and long recordings."""
    real = (([2048, 2048], 16), ([1080, 1920], 16), ([400], 262144))
    yield from (fft(shape, MEDIUM, real=True, batch=batch) for shape, batch in real)
    yield from (fft([n], MEDIUM, batch=batch) for n, batch in ((44100, 512), (16384, 2048), (2**20, 32)))


def filters():
    """Frameworks are slow to filter directly, so they get only a few sizes."""
    ours, everyone = ["cuda"], ["cuda", "torch", "cupy"]
    sizes = [
        (LARGE, 127, everyone),
        (MEDIUM, 1535, everyone),
        (SMALL, 95, everyone),
        (MEDIUM, 24575, everyone),
    ]
    sizes += [(LARGE, taps, ours) for taps in (15, 767, 3071, 12287)]
    for length, taps, libraries in sizes:
        yield {"workload": "conv1d", "shape": [length], "kernel": taps, "libraries": libraries}


def gemms(rng):
    def size(low, high, step):
        return max(round(2 ** rng.uniform(low, high) / step), 1) * step

    yield from ({"shape": [n] * 3} for n in (96, 256, 640, 1280, 1536, 2560, 3584, 6144))
    yield from ({"shape": [n] * 3} for n in (301, 1023, 1500, 2501, 5001))
    yield from ({"shape": [m, n, k]} for m in (2, 8, 48, 256) for n, k in ((3072, 3072), (12288, 6144)))
    yield from (
        {"shape": shape} for shape in ([1, 6144, 6144], [500000, 4, 4], [300000, 7, 5], [200000, 32, 32])
    )
    yield from (
        {"shape": shape}
        for shape in ([6144, 6144, 32], [4096, 12288, 8], [96, 96, 131072], [2048, 30522, 1024])
    )
    yield from ({"shape": [size(7, 14, 64), size(7, 14, 64), size(5, 13, 32)]} for _ in range(14))
    yield from ({"shape": [size(8, 13, 1), size(8, 13.5, 1), size(7, 12.5, 1)]} for _ in range(8))
    yield from ({"shape": [n] * 3, "batch": batch} for n, batch in ((64, 4096), (256, 192), (768, 24)))


def convolutions():
    for side, kernel in (
        (384, 3),
        (768, 7),
        (1536, 3),
        (1536, 9),
        (3072, 3),
        (3072, 5),
        (3072, 7),
        (3072, 13),
    ):
        yield {"shape": [side, side], "kernel": kernel}
    # side, batch, channels in, channels out, kernel, stride, groups
    layers = [
        *(
            (48, 24, 64, 64, 3, 1, 1),
            (32, 48, 128, 128, 3, 1, 1),
            (16, 48, 256, 256, 3, 1, 1),
            (8, 96, 512, 512, 3, 1, 1),
        ),
        *(
            (96, 3, 384, 384, 3, 1, 1),
            (48, 1, 128, 128, 3, 1, 1),
            (48, 24, 64, 256, 1, 1, 1),
            (16, 48, 1024, 256, 1, 1, 1),
        ),
        *(
            (48, 24, 128, 128, 3, 2, 1),
            (192, 24, 3, 64, 7, 2, 1),
            (384, 6, 3, 32, 3, 1, 1),
            (192, 12, 16, 16, 3, 1, 1),
        ),
        *(
            (320, 6, 8, 8, 3, 1, 1),
            (96, 24, 32, 32, 3, 1, 1),
            (48, 24, 75, 75, 3, 1, 1),
            (96, 12, 20, 36, 5, 1, 1),
        ),
        *(
            (96, 24, 96, 96, 3, 1, 96),
            (32, 48, 384, 384, 3, 1, 384),
            (48, 24, 128, 128, 7, 1, 128),
            (32, 24, 512, 512, 3, 1, 32),
        ),
    ]
    names = ("batch", "in_channels", "out_channels", "kernel", "stride", "groups")
    yield from ({"shape": [side, side], **dict(zip(names, rest, strict=True))} for side, *rest in layers)


def attentions():
    for sequence, batch in ((96, 3), (256, 24), (768, 6), (1536, 3), (6144, 1)):
        yield from ({"shape": [sequence, size], "batch": batch, "heads": 16} for size in (64, 128))
    yield from (
        {"shape": [n, size], "batch": 3, "heads": 16, "causal": True} for n, size in ((768, 64), (2560, 128))
    )


def solves():
    for n, positive in itertools.product((384, 1536, 6144, 12288), (False, True)):
        yield {"workload": "solve", "shape": [n], "positive_definite": positive}


def training():
    """Whole steps of named networks, with random weights."""
    step = {"training": True, "timeout": 60}
    for model, batch in (("resnet50", 64), ("resnet18", 256), ("convnext-tiny", 64)):
        yield {"workload": "cnn", "model": model, "batch": batch, **step}
    yield {"workload": "transformer", "model": "vit-base", "batch": 64, **step}
    for model, batch, tokens in (("bert-base", 32, 256), ("gpt2-medium", 8, 512)):
        yield {"workload": "transformer", "model": model, "batch": batch, "shape": [tokens], **step}


def operations():
    yield from ({"workload": "gemm", **question} for question in gemms(random.Random(0)))
    yield from ({"workload": "conv2d", **question} for question in convolutions())
    yield from ({"workload": "elementwise", "shape": [3 * 2**n]} for n in (14, 18, 20, 22, 24, 26))
    yield from ({"workload": "attention", **question} for question in attentions())


def cpu():
    transforms = [fft(shape, 2**20) for shape in ([4096], [256, 256], [1024, 1024], [720, 960], [64, 64, 64])]
    products = [
        {"workload": "gemm", "shape": shape} for shape in ([192] * 3, [768] * 3, [1536] * 3, [2, 4096, 4096])
    ]
    sums = [{"workload": "elementwise", "shape": [3 * 2**n]} for n in (14, 22)]
    filters = [{"workload": "conv2d", "shape": [768, 768], "kernel": kernel} for kernel in (3, 7)]
    layers = [
        {"workload": "conv2d", "shape": [48, 48], "batch": 6, "in_channels": n, "out_channels": n}
        for n in (16, 128)
    ]
    heads = [{"workload": "attention", "shape": [sequence, 64], "heads": 12} for sequence in (192, 1536)]
    offered = {
        "torch": transforms + products + sums + filters + layers + heads,
        "numpy": transforms + products + sums,
        "scipy": transforms + filters,
        "opencv": filters,
    }
    for library, questions in offered.items():
        yield from ({**question, "libraries": library, "device": "cpu"} for question in questions)


def main(folder, asked, on_cpu):
    questions = [parse_question(**question) for question in asked]
    profile = make_profile("cpu" if on_cpu else "cuda:0")
    [device] = profile.devices
    versions = ", ".join(f"{name} {found['version']}" for name, found in profile.libraries.items() if found)
    with adviser(questions[0]) as ask, closing(Machine(timeout=1)) as machine:
        for question in questions:
            for finding in ask(question).findings:
                if finding.severity != "info":
                    print(f"{question.workload.describe()}: {finding.message}")
            # Saved as it goes, so that a run that is cut short keeps what it has.
            so_far = replace(profile, trials=tuple(stored_trials(machine, device)))
            saved = save_records(so_far, folder, f"our own trials on {device.name} ({versions})")
    print(saved)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store:
        os.environ["PRECADVISOR_CACHE_DIR"] = store
        on_gpu = {part.__name__: part for part in (ffts, signals, filters, operations, solves, training)}
        on_cpu = sys.argv[2:] == ["cpu"]
        parts = [cpu] if on_cpu else [on_gpu[name] for name in sys.argv[2:] or on_gpu]
        main(Path(sys.argv[1]), [question for part in parts for question in part()], on_cpu)
