"""How much faster is `function()` than the plain call, where all of the type's accuracy is wanted?

    python tests/benchmarks/full_accuracy.py split [MxNxK ...]    FP32 products to 1e-5, on a GPU
    python tests/benchmarks/full_accuracy.py emulated [MxNxK ...] FP64 products to 1e-12, on a GPU
    python tests/benchmarks/full_accuracy.py solve [N ...]        FP64 solves to 1e-12; also with --cpu
    python tests/benchmarks/full_accuracy.py amx [N ...]          What a split would gain on a CPU with AMX

The plain call is torch's on a GPU and NumPy's on a CPU, timed in turn with ours. Run it on an idle device.
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np
import torch

import precadvisor
from precadvisor.core.results import setting_of
from precadvisor.tuning.functions.full_accuracy import SPLIT, Helper

TURNS, TURN_SECONDS = 3, 0.05
SIZES = {
    "split": ["8192", "4096", "3001x5003x4099", "512"],
    "emulated": ["8192"],
    "solve": ["16384"],
    "amx": ["4096"],
}


def seconds(call, repeats):
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def compare(ours, plain, *arrays):
    calls = [partial(each, *arrays) for each in (ours, plain)]
    repeats = [max(1, int(TURN_SECONDS / seconds(call, 1))) for call in calls]
    turns = [list(map(seconds, calls, repeats)) for _ in range(TURNS)]
    own, theirs = map(statistics.median, zip(*turns, strict=True))
    return f"{own * 1e3:.3f} ms against {theirs * 1e3:.3f}: {theirs / own:.2f}×"


def ask(workload, **keywords):
    advice = precadvisor.recommend(workload, **keywords)
    own = [c for c in advice.candidates if c.evidence == "measured" and c.precision == keywords["dtype"]]
    times = ", ".join(
        f"{setting_of(c)} {f'{c.seconds * 1e3:.3f} ms' if c.seconds else c.status}" for c in own
    )
    print(f"{workload} {keywords['shape']} on {advice.device.name}: {setting_of(advice.best)}. {times}")
    return advice


def product(size, dtype, tolerance):
    advice = ask("gemm", shape=size, dtype=dtype, tolerance=tolerance, device="cuda:0")
    (m, n, k), ours = advice.workload["shape"], advice.function()
    made = {"device": "cuda", "dtype": torch.float32 if dtype == "fp32" else torch.float64}
    a, b = torch.randn(m, k, **made), torch.randn(k, n, **made)
    rows, columns = (torch.logspace(-6, 6, length, **made) for length in (m, n))
    data = {
        "normal": (a, b),
        "scales over 1e12": (a * rows[:, None], b * columns),
        "positive": (abs(a), abs(b)),
    }
    if dtype == "fp64":
        print("  normal:", compare(ours, torch.matmul, a, b), flush=True)
        return
    for name, (a, b) in data.items():
        wanted = a.double() @ b.double()
        for label, multiply in ((name, ours), ("  tune's helper", Helper(SPLIT, dtype, "torch").function)):
            own, plain = ((c - wanted).norm(dim=1) / wanted.norm(dim=1) for c in (multiply(a, b), a @ b))
            errors = f"{own.mean():.1e} against {plain.mean():.1e}, at worst {(own / plain).max():.2f}×"
            print(f"  {label}: {compare(multiply, torch.matmul, a, b)}; error {errors} in a row", flush=True)


def solve(size, device, positive):
    advice = ask(
        "solve", shape=size, dtype="fp64", tolerance=1e-12, device=device, positive_definite=positive
    )
    [n], ours = advice.workload["shape"], advice.function()
    noise = torch.randn(n, n, dtype=torch.float64, device=device)
    shift = 2 * n**0.5 * torch.eye(n, dtype=torch.float64, device=device)
    data = {"shifted normal": (noise + noise.T) / 2 + shift}
    if not positive:  # The shifted matrix needs no pivoting, and the others do.
        q, spectrum = torch.linalg.qr(noise)[0], torch.logspace(0, -2, n).to(noise) * n**0.5
        data = {"shifted normal": noise + shift, "condition 100": q * spectrum @ q, "normal": noise}
    for name, a in data.items():
        # With so few bits, the right-hand side is exact.
        a, wanted = (a * 2**20).round() / 2**20, (torch.randn_like(a[0]) * 256).round()
        arrays, plain = (a, a @ wanted), torch.linalg.solve
        if device == "cpu":
            arrays, plain = [each.numpy() for each in arrays], np.linalg.solve
        own, theirs = ((torch.as_tensor(f(*arrays)) - wanted).norm() / wanted.norm() for f in (ours, plain))
        print(f"  {name}: {compare(ours, plain, *arrays)}; error {own:.1e} against {theirs:.1e}", flush=True)


def in_bf16_pieces(a, b, count):
    """Return a @ b from that many BF16 pieces of each, without the products of two small ones."""
    pieces, c = [], torch.zeros(len(a), b.shape[1])
    for rest in (a, b):
        pieces.append([])
        for _ in range(count):
            pieces[-1].append(rest.bfloat16().float())
            rest = rest - pieces[-1][-1]
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    for order in reversed(range(count)):
        for first in range(order + 1):
            c.addmm_(pieces[0][first], pieces[1][order - first])
    torch.backends.mkldnn.matmul.fp32_precision = "ieee"
    return c


def split_on_a_cpu(size):
    a, b = torch.randn(2, int(size), int(size))
    wanted = a[:256].double() @ b.double()
    for count in (2, 3):
        split = partial(in_bf16_pieces, count=count)
        own, plain = ((f(a, b)[:256] - wanted).norm() / wanted.norm() for f in (split, torch.matmul))
        print(f"{count} pieces: {compare(split, torch.matmul, a, b)}; error {own:.1e} against {plain:.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=SIZES)
    parser.add_argument("sizes", nargs="*")
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--positive-definite", action="store_true")
    options = parser.parse_args()
    for size in options.sizes or (["4000"] if options.cpu else SIZES[options.work]):
        if options.work == "solve":
            solve(size, "cpu" if options.cpu else "cuda:0", options.positive_definite)
        elif options.work == "amx":
            split_on_a_cpu(size)
        else:
            product(size, *(("fp32", 1e-5) if options.work == "split" else ("fp64", 1e-12)))


if __name__ == "__main__":
    main()
