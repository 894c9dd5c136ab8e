"""What a tuned function's checks cost, and how long tuning takes: python -m tests.benchmarks.tuned_checks"""

import sys
import time

import numpy as np

import precadvisor
from tests.benchmarks.tuned_functions import CLOCK

CALLS, MOST_COST, MOST_SECONDS = 1000, 1.05, 20


def wave(x):
    return np.sin(x) * x


def product(a, b):
    return a @ b


def relax(u):
    for _ in range(10):
        u[1:-1] += 0.2 * (u[2:] + u[:-2] - 2 * u[1:-1])


def ten_steps(x):
    centred = x - x.mean()
    scaled = centred / centred.std()
    rising = np.tanh(scaled)
    falling = np.exp(-scaled * scaled)
    mixed = rising * falling + 2
    logs = np.log(mixed)
    waves = np.sin(logs) + np.cos(scaled)
    roots = np.sqrt(np.abs(waves) + 1)
    smooth = roots[1:] + roots[:-1]
    return smooth * 0.5


def cost_is_small(function, *shapes):
    """Call the checked and the unchecked function in turn, the first call included."""
    random = np.random.default_rng(0)
    samples = [tuple(map(random.standard_normal, shapes)) for _ in range(3)]
    advice = precadvisor.tune(function, samples, precisions="fp32")
    versions, seconds = [advice.function(), advice.function(check=False)], [0, 0]
    for call in range(CALLS):
        for index in random.permutation(2):
            arguments = [x.copy() for x in samples[call % 3]]
            start = CLOCK()
            versions[index](*arguments)
            seconds[index] += CLOCK() - start
    cost = seconds[0] / seconds[1]
    print(f"{function.__name__:8} {seconds[1] / CALLS * 1e3:5.2f} ms, and {cost - 1:.1%} more when checked")
    return cost <= MOST_COST


def tuning_is_quick():
    samples = [np.random.default_rng(seed).normal(1e6, 1, 1_500_000) for seed in range(3)]
    start = time.perf_counter()
    advice = precadvisor.tune(ten_steps, samples)
    took = time.perf_counter() - start
    print(f"ten_steps of {advice.baseline.seconds * 1e3:.0f} ms is tuned in {took:.1f} s. {advice.headline}")
    return took <= MOST_SECONDS


if __name__ == "__main__":
    met = [
        cost_is_small(wave, 800_000),
        cost_is_small(wave, 3_000_000),
        cost_is_small(product, (350, 350), (350, 350)),
        cost_is_small(relax, (400, 400)),
        tuning_is_quick(),
    ]
    sys.exit(met.count(False))
