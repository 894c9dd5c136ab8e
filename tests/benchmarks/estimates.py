"""How well times are estimated on a GPU that is left out of the fit and the records, and how quickly.

python -m tests.benchmarks.estimates [--published FOLDER]

FOLDER is what `published.py` wrote, by default ../shared/published/. Each GPU's fit starts afresh, so this
takes some minutes.
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import precadvisor
from precadvisor.catalog.facts.records import records
from precadvisor.estimates.estimator import Estimator, span
from precadvisor.estimates.factors import model_name
from precadvisor.libraries import Runners
from tests.benchmarks.fit import PUBLISHED, Problem, read_samples

STEPS = 10  # From no factors at all, so that nothing of the left-out GPU remains.
MOST_ERROR, HELD, WIDEST, SLOWEST = {"gemm": 0.12, "network": 0.15}, (0.75, 0.9), 1.7, 0.05
QUESTIONS = [
    ("gemm", {"shape": "3000x5000x700"}),
    ("fft2d", {"shape": "512x2048", "batch": 3}),
    ("conv2d", {"shape": "60x60", "batch": 16, "in_channels": 96, "out_channels": 96}),
    ("attention", {"shape": "3000x128"}),
    ("cnn", {"model": "densenet121", "batch": 5}),
    ("cnn", {"model": "resnet50", "batch": 7}),
    ("llm-decode", {"model": "llama-3.1-8b"}),
]


def left_out_estimates(samples):
    """Yields each sample with its estimator, whose ranges come from the errors on the other GPUs."""
    problem = Problem(samples)
    solutions = {name: problem.solve(name, steps=STEPS) for name in sorted(set(problem.devices))}
    errors = problem.left_out_errors(solutions)
    for name, solution in solutions.items():
        fitted = problem.result(solution, errors, without=name)
        with patch("precadvisor.estimates.factors.fitted", lambda _, fitted=fitted: fitted):
            for sample in (sample for sample in samples if sample.device == name):
                workload, device = sample.roofline.workload, sample.roofline.device
                known = [r for r in records(workload.family, "gpu") if model_name(r.device) != name]
                yield sample, Estimator(Runners(workload, device, {}), known, "device")


def score(samples):
    times, ratios, firsts = defaultdict(list), defaultdict(list), {}
    for sample, estimator in left_out_estimates(samples):
        setting, family = sample.roofline.setting, sample.roofline.workload.family
        found = estimator.estimate(setting)
        times[family].append((found.seconds, found.range, sample.seconds))
        first = firsts.setdefault((id(sample.record), setting.library), sample)
        if first is not sample:
            other = first.roofline.setting
            speedup = estimator.estimate(other).seconds / found.seconds
            ends = span(speedup, estimator.ratio_uncertainty(setting, other))
            ratios[family].append((speedup, ends, first.seconds / sample.seconds))
    return times, ratios


def summarise(label, cases):
    error = statistics.median(abs(found / truth - 1) for found, _, truth in cases)
    held = statistics.mean(low <= truth <= high for _, (low, high), truth in cases)
    width = statistics.median(high / low for _, (low, high), _ in cases)
    print(
        f"{label}, {len(cases)} cases: median error {error:.1%}, range holds {held:.0%}, width {width:.2f}×"
    )
    return error, held, width


def slowest_answer():
    medians = []
    for workload, question in QUESTIONS:
        for device in ("RTX 3060", "H100"):
            spent = []
            for _ in range(6):
                start = time.process_time()
                precadvisor.recommend(workload, device=device, **question)
                spent.append(time.process_time() - start)
            medians.append(statistics.median(spent[1:]))
    print(f"An estimated answer takes {1e3 * min(medians):.0f} to {1e3 * max(medians):.0f} ms of CPU time")
    return max(medians)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published", type=Path, default=PUBLISHED)
    published = parser.parse_args().published
    if not any(published.glob("*.jsonl")):
        parser.error(f"{published} holds no published timings")
    missed = ["the time of an answer"] if slowest_answer() > SLOWEST else []
    times, ratios = score(read_samples(published)["gpu-products"])
    for family, cases in times.items():
        error, held, width = summarise(f"{family} times", cases)
        summarise(f"{family} speed-ups", ratios[family])
        if family in MOST_ERROR:
            goals = {
                "error": error <= MOST_ERROR[family],
                "range": HELD[0] <= held <= HELD[1],
                "width": width < WIDEST,
            }
            missed += [f"{family} {name}" for name, met in goals.items() if not met]
    print(f"Goals missed: {', '.join(missed) or 'none'}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
