"""Sets `tune` beside a plain cast of a function's arguments to FP32, for the benchmarks of real code."""

import copy
import statistics
import time
import warnings

import numpy as np

import precadvisor
from precadvisor.tuning.functions.runs import wait_for, with_precision
from precadvisor.tuning.functions.state import numbers_in, walk
from precadvisor.tuning.samples import SampleCall
from tests.benchmarks.tuned_functions import CLOCK

TOLERANCE, WORTHWHILE, LEAST_SHARE, MOST_LOSS = 1e-4, 1.3, 0.9, 1.05
SECONDS, LEAST_ROUNDS = 0.8, 5
HEADING = "function                  original   ours  plain stated  there    error  to tune"


def results_of(function, arguments):
    """Return what a call returns, and its arrays afterwards."""
    own = copy.deepcopy(arguments)
    result = function(*own)
    return numbers_in(walk({"result": result, "arguments": own}).values())


def error_of(ours, theirs):
    """Return the worst relative L2 error."""
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return np.inf
    pairs = [
        [np.nan_to_num(x * 1.0).astype(complex) for x in pair] for pair in zip(ours, theirs, strict=True)
    ]
    return max(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs)


def times_of(calls):
    """Return the lower quartile of each call's times. They take turns, each on a fresh copy."""
    times, end = [[] for _ in calls], time.monotonic() + SECONDS
    random = np.random.default_rng(0)
    while len(times[0]) < LEAST_ROUNDS or time.monotonic() < end:
        for index in random.permutation(len(calls)):
            function, arguments = calls[index][0], copy.deepcopy(calls[index][1])
            start = CLOCK()
            wait_for(function(*arguments))
            times[index].append(CLOCK() - start)
    return [statistics.quantiles(series)[0] for series in times]


def check(name, function, samples):
    """Tune on the samples, check on the last of them, print a row, and return whether every goal is met."""
    warnings.simplefilter("ignore")
    start, arguments = time.perf_counter(), samples[-1]
    try:
        advice = precadvisor.tune(function, samples[:-1] or samples, tolerance=TOLERANCE)
        took, tuned = time.perf_counter() - start, advice.function()
    except precadvisor.Error as error:
        integer_only = "no floating-point work" in str(error)
        print(f"{name:25} {'' if integer_only else 'MISSED '}{error}", flush=True)
        return integer_only
    truth = results_of(function, arguments)
    error = error_of(results_of(tuned, arguments), truth)
    calls = {"original": (function, arguments)}
    if tuned is not function:
        calls["ours"] = tuned, arguments
    narrow = with_precision([SampleCall(arguments, {})], ["fp64"], "fp32")
    if narrow and error_of(results_of(function, narrow[0].args), truth) <= TOLERANCE:
        calls["plain"] = function, narrow[0].args
    stated = advice.on_arrays["fp32"].best.speedup if advice.on_arrays else 0
    if stated and tuned is not function:
        calls["there"] = tuned, narrow[0].args
    seconds = dict(zip(calls, times_of(list(calls.values())), strict=True))
    gains = {key: seconds["original"] / each for key, each in seconds.items()}
    ours, plain = gains.get("ours", 1), gains.get("plain", 0)
    there = gains.get("there", plain) if stated else 0
    goals = {
        "error": error <= TOLERANCE,
        "gain": plain < WORTHWHILE or max(ours, there) >= LEAST_SHARE * plain,
        "slower": ours * MOST_LOSS >= 1 or advice.baseline.status != "ok",
    }
    missed = " ".join(goal for goal, met in goals.items() if not met)
    cells = " ".join(f"{gain:6.2f}" if gain else "      " for gain in (ours, plain, stated, there))
    verdict = f"MISSED {missed}" if missed else ""
    print(
        f"{name:25} {seconds['original'] * 1e3:5.0f} ms {cells} {error:8.1e} {took:6.1f} s {verdict}",
        flush=True,
    )
    return not missed
