"""How well times are estimated on a GPU that is left out of the fit and the records, and how quickly.

python -m tests.benchmarks.estimates [--published FOLDER] [--kept-back FOLDER]

FOLDER is what `published.py` wrote, by default ../shared/published/. Each GPU's fit starts afresh, so this
takes some minutes. `--kept-back` adds what `published.py --kept-back` wrote: scored, but never fitted.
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
from precadvisor.estimates.roofline import is_training
from precadvisor.libraries import Runners
from tests.benchmarks.fit import PUBLISHED, Problem, read_samples, samples_in

STEPS = 10  # From no factors at all, so that nothing of the left-out GPU remains.
MOST_ERROR, HELD, WIDEST, SLOWEST = {"gemm": 0.12, "network": 0.15}, (0.75, 0.9), 1.7, 0.05
PAYS = 1.15  # The least speed-up that counts as a gain.
OURS = "our own"  # How the source of our records begins.
QUESTIONS = [
    ("gemm", {"shape": "3000x5000x700"}),
    ("fft2d", {"shape": "512x2048", "batch": 3}),
    ("conv2d", {"shape": "60x60", "batch": 16, "in_channels": 96, "out_channels": 96}),
    ("attention", {"shape": "3000x128"}),
    ("cnn", {"model": "densenet121", "batch": 5}),
    ("cnn", {"model": "resnet50", "batch": 7}),
    ("llm-decode", {"model": "llama-3.1-8b"}),
]


def left_out_estimates(samples, kept_back):
    """Yields each sample with its estimator, whose ranges come from the errors on the other GPUs."""
    problem = Problem(samples)
    scored = [*samples, *kept_back]
    solutions = {name: problem.solve(name, steps=STEPS) for name in sorted({each.device for each in scored})}
    errors = problem.left_out_errors(solutions)
    for name, solution in solutions.items():
        fitted = problem.result(solution, errors, without=name)
        with patch("precadvisor.estimates.factors.fitted", lambda _, fitted=fitted: fitted):
            for sample in (sample for sample in scored if sample.device == name):
                workload, device = sample.roofline.workload, sample.roofline.device
                known = [r for r in records(workload.family, "gpu") if model_name(r.device) != name]
                yield sample, Estimator(Runners(workload, device, {}), known, "device")


def score(samples, kept_back):
    """Return the cases of times and of speed-ups by family, and the published training steps by source."""
    times, ratios, steps, firsts = defaultdict(list), defaultdict(list), defaultdict(list), {}
    unfitted = {sample.record.source for sample in kept_back}
    for sample, estimator in left_out_estimates(samples, kept_back):
        setting, family = sample.roofline.setting, sample.roofline.workload.family
        found = estimator.estimate(setting)
        case, source = (found.seconds, found.range, sample.seconds), sample.record.source
        if is_training(sample.roofline.workload) and not source.startswith(OURS):
            steps[source if source in unfitted else "the fit's sources"].append((sample, case))
        if source in unfitted:
            continue
        times[family].append(case)
        first = firsts.setdefault((id(sample.record), setting.library), sample)
        if first is not sample:
            other = first.roofline.setting
            speedup = estimator.estimate(other).seconds / found.seconds
            ends = span(speedup, estimator.ratio_uncertainty(setting, other))
            ratios[family].append((speedup, ends, first.seconds / sample.seconds))
    return times, ratios, steps


def summarise(label, cases):
    error = statistics.median(abs(found / truth - 1) for found, _, truth in cases)
    held = statistics.mean(low <= truth <= high for _, (low, high), truth in cases)
    width = statistics.median(high / low for _, (low, high), _ in cases)
    print(
        f"{label}, {len(cases)} cases: median error {error:.1%}, range holds {held:.0%}, width {width:.2f}×"
    )
    return error, held, width


def gains_taken_for_losses(steps):
    """Return how many gains from mixed precision are estimated as losses, and how many there are."""
    pairs = defaultdict(dict)
    for sample, (found, _, truth) in steps:
        workload = sample.roofline.workload  # Times are for one item, as FP16 may have a larger batch.
        is_mixed = sample.roofline.setting.precision == "fp16"
        pairs[sample.device, workload.model.name][is_mixed] = found / workload.batch, truth / workload.batch
    both = [(pair[False], pair[True]) for pair in pairs.values() if len(pair) == 2]
    gains = [wide[0] / mixed[0] for wide, mixed in both if wide[1] / mixed[1] >= PAYS]
    return sum(gain < 1 for gain in gains), len(gains)


def training_goals_missed(steps):
    """Print the scores of each group of training steps and of all together, and list the goals missed."""
    missed = []
    for source, own in steps.items():
        _, held, _ = summarise(f"training, {source}", [case for _, case in own])
        losses, gains = gains_taken_for_losses(own)
        print(f"Of its {gains} gains from mixed precision, {losses} are estimated as losses")
        goals = {"range": HELD[0] <= held <= HELD[1], "gains": not losses}
        missed += [f"training {name} for {source}" for name, met in goals.items() if not met]
    summarise("training, all sources", [case for own in steps.values() for _, case in own])
    return missed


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
    parser.add_argument("--kept-back", type=Path)
    arguments = parser.parse_args()
    published, kept_back = arguments.published, arguments.kept_back
    for folder in filter(None, (published, kept_back)):
        if not any(folder.glob("*.jsonl")):
            parser.error(f"{folder} holds no published timings")
    missed = ["the time of an answer"] if slowest_answer() > SLOWEST else []
    unfitted = samples_in([kept_back])["gpu-products"] if kept_back else []
    times, ratios, steps = score(read_samples(published)["gpu-products"], unfitted)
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
    missed += training_goals_missed(steps)
    print(f"Goals missed: {', '.join(missed) or 'none'}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
