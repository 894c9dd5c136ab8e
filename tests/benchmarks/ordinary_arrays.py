"""Is `function()` never slower than the plain call on FP32 and FP64 arrays, and does it take the stated time?

    python tests/benchmarks/ordinary_arrays.py [--cpu] [--adapter NAME] [--dtype] [--every N]

Each figure is the mean of a new function's first 1,000 calls, so it includes binding and all checks. The
plain call is the array library's own, timed in turn with it. `--dtype` names the type in each question.
Run it on an idle device.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
from functools import partial

import numpy as np
import scipy.ndimage
import torch

from precadvisor.api.advising import adviser
from precadvisor.api.question import parse_question
from precadvisor.core.results import setting_of


def questions(workload, *rows):
    return [{"workload": workload, "shape": shape, **others} for shape, others in rows]


def layer(batch, inputs, outputs, **others):
    return {"batch": batch, "in_channels": inputs, "out_channels": outputs, **others}


ON_GPU = [
    *questions("fft2d", ((2048, 2048), {"batch": 16}), ((1080, 1920), {"batch": 4}), ((64, 64), {})),
    *questions(
        "fft2d", ((512, 512), {"batch": 8, "real": True}), ((1000, 1000), {"batch": 8, "norm": "ortho"})
    ),
    *questions(
        "fft1d", (1024, {"batch": 32768}), (1024, {}), (44100, {"batch": 64}), (1 << 20, {"batch": 4})
    ),
    *questions("fft3d", ((128, 128, 128), {"batch": 2})),
    *questions("gemm", (128, {}), (512, {}), (1024, {}), (2048, {}), (4096, {}), ((777, 3072, 1001), {})),
    *questions("gemm", ((8192, 1, 8192), {}), ((64, 4096, 4096), {}), (256, {"batch": 64})),
    *questions("conv2d", ((128, 4096), {"kernel": 7}), (2048, {"kernel": 5}), (256, {})),
    *questions(
        "conv2d", (56, layer(32, 64, 64)), (14, layer(64, 256, 256)), (112, layer(8, 32, 32, groups=32))
    ),
    *questions("elementwise", (1 << 26, {}), (1 << 20, {}), (1000, {})),
    *questions("attention", ((1024, 64), {"batch": 4}), ((128, 64), {}), ((2048, 128), {"causal": True})),
]
ON_CPU = [
    *questions(
        "fft2d", (512, {}), (64, {}), ((270, 480), {"real": True}), (128, {"batch": 8, "norm": "ortho"})
    ),
    *questions(
        "fft1d", (1024, {}), (1024, {"batch": 128}), (44100, {}), (1 << 16, {}), (400, {"batch": 256})
    ),
    *questions("fft3d", (32, {})),
    *questions("gemm", (16, {}), (64, {}), (128, {}), (256, {}), (512, {}), ((300, 700, 501), {})),
    *questions("gemm", ((2048, 1, 2048), {}), ((16, 1024, 1024), {}), (64, {"batch": 32})),
    *questions("conv2d", (256, {"kernel": 7}), (512, {}), (32, {"kernel": 5})),
    *questions("conv2d", (28, layer(4, 32, 32)), (14, layer(2, 128, 128)), (56, layer(2, 16, 16, groups=16))),
    *questions("elementwise", (1 << 21, {}), (100_000, {}), (100, {})),
    *questions(
        "attention", ((256, 64), {"heads": 4}), ((32, 32), {}), ((384, 64), {"heads": 2, "causal": True})
    ),
]
CALLS, TURNS, PLAIN_SECONDS = 1000, 10, 0.05
SHARE, EXTRA_SECONDS, STATED_SHARE = 1.05, 15e-6, 0.1


def plain_call(work, xp):
    """What a caller would write, or None if the array library has no such call."""
    if work.family == "fft":
        axes = {"dim" if xp is torch else "axes": work.axes}
        return partial(xp.fft.rfftn if work.real else xp.fft.fftn, norm=work.norm, **axes)
    if work.family in ("gemm", "elementwise"):
        return work.operator_for(work.operand_shapes)
    if xp is torch and work.family == "attention":
        return partial(torch.nn.functional.scaled_dot_product_attention, is_causal=work.causal)
    if xp is torch:
        return partial(torch.conv2d, stride=work.stride, padding=work.padding, groups=work.groups)
    if work.family == "conv2d" and work.is_image_filter:
        ndimage = scipy.ndimage if xp is np else importlib.import_module("cupyx.scipy.ndimage")
        return lambda x, w: ndimage.correlate(x[0, 0], w[0, 0], mode="constant")
    return None


def operands(work, dtype, device, xp):
    real = {"fp32": torch.float32, "fp64": torch.float64}[dtype]
    tensors = [torch.randn(shape, dtype=real, device=device) for shape in work.operand_shapes]
    tensors = [torch.view_as_complex(x) if work.complex_input else x for x in tensors]
    if work.family == "gemm" and work.batch == 1:
        tensors = [x[0] for x in tensors]
    return tensors if xp is torch else list(map(xp.from_dlpack, tensors))


def mean_seconds(call, repeats, synchronize):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def time_both(advice, plain, arrays, synchronize):
    """Return the mean times of a new function and of the plain call."""
    warm, plain = partial(advice.function(), *arrays), partial(plain, *arrays)
    for call in (warm, plain):  # Imports and the libraries' own first calls are not what is compared.
        mean_seconds(call, 2, synchronize)
    repeats = min(CALLS // TURNS, max(2, int(PLAIN_SECONDS / mean_seconds(plain, 2, synchronize))))
    ours = partial(advice.function(), *arrays)
    turns = [
        (mean_seconds(ours, CALLS // TURNS, synchronize), mean_seconds(plain, repeats, synchronize))
        for _ in range(TURNS)
    ]
    return np.mean(turns, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--adapter", default="torch", choices=["torch", "numpy", "cupy"])
    parser.add_argument("--dtype", action="store_true")
    parser.add_argument("--every", type=int, default=1, help="Ask only every Nth question.")
    options = parser.parse_args()
    device, synchronize = ("cpu", lambda: None) if options.cpu else ("cuda:0", torch.cuda.synchronize)
    xp, rows = importlib.import_module(options.adapter), []
    with tempfile.TemporaryDirectory() as folder, adviser(parse_question("gemm", device=device)) as ask:
        os.environ["PRECADVISOR_CACHE_DIR"] = folder
        for given in (ON_CPU if options.cpu else ON_GPU)[:: options.every]:
            for dtype in ("fp32", "fp64"):
                question = parse_question(**given, device=device, dtype=dtype if options.dtype else None)
                if (plain := plain_call(work := question.workload, xp)) is None:
                    break
                best = (advice := ask(question)).on_arrays[dtype].best
                ours, theirs = time_both(advice, plain, operands(work, dtype, device, xp), synchronize)
                rows.append((ours, theirs, best.seconds))
                slow = " SLOWER" if ours > SHARE * theirs + EXTRA_SECONDS else ""
                off = " OFF" if abs(ours - best.seconds) > STATED_SHARE * best.seconds + EXTRA_SECONDS else ""
                times = f"{ours * 1e6:8.1f} µs, plain {theirs * 1e6:8.1f}, stated {best.seconds * 1e6:8.1f}"
                print(
                    f"{work.describe()[:42]:42} {dtype} {setting_of(best)!s:22} {times}{slow}{off}",
                    flush=True,
                )
    ours, theirs, stated = np.transpose(rows)
    slower, gaps = (ours > SHARE * theirs + EXTRA_SECONDS).sum(), abs(ours - stated) - STATED_SHARE * stated
    print(f"Of {len(rows)}, {slower} took over {SHARE}× the plain call plus 15 µs.")
    near, nearly = (gaps <= 0).sum(), (gaps <= EXTRA_SECONDS).sum()
    print(f"{near} are within 10% of the stated time, and {nearly} within that plus 15 µs.")
    print(
        f"The geometric mean of the speed over the plain call is {np.exp(np.log(theirs / ours).mean()):.2f}×."
    )
    return bool(slower or (gaps > EXTRA_SECONDS).any())


if __name__ == "__main__":
    sys.exit(main())
