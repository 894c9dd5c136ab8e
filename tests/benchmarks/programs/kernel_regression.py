"""Kernel smoothing with several bandwidths, in a function that is called for each."""

import numpy as np


def smooth(queries, points, values, bandwidth):
    distances = (queries**2).sum(1)[:, None] + (points**2).sum(1) - 2 * queries @ points.T
    weights = np.exp(-distances / (2 * bandwidth**2))
    return weights @ values / weights.sum(1)


random = np.random.default_rng(0)
points, queries = random.standard_normal((4000, 48)), random.standard_normal((3000, 48))
values = 3 + np.sin(points[:, 0])
for bandwidth in np.linspace(2, 5, 30).tolist():
    fitted = smooth(queries, points, values, bandwidth)
    print(bandwidth, fitted.mean(), fitted.max())
