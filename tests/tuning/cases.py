"""What the tests of tuned functions share."""

import warnings

import numpy as np

import precadvisor


def normal(mean=0.0, size=(40, 500), dtype=np.float64):
    return [np.random.default_rng(seed).normal(mean, 1, size).astype(dtype) for seed in range(3)]


def lowered(function, samples, tolerance=1e-4, **more):
    return precadvisor.tune(function, samples, tolerance=tolerance, **{"precisions": ["fp32"], **more})


def problems(advice):
    return {step.name: step.problem for step in advice.steps if step.problem}


def finding(advice, rule):
    return next(each for each in advice.findings if each.rule == rule)


def error_of(ours, theirs):
    assert (type(ours), np.asarray(ours).dtype) == (type(theirs), np.asarray(theirs).dtype)
    return np.linalg.norm(np.subtract(ours, theirs)) / np.linalg.norm(theirs)


def pasted(advice, name, **values):
    """Return the function that the snippet defines."""
    exec(advice.snippet, values)
    return values[name]


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args, **kwargs)
