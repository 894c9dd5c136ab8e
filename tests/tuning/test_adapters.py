import numpy as np
import pytest

import precadvisor
from tests.extensions import toy_arrays

pytestmark = pytest.mark.usefixtures("in_process")


def test_an_array_library_needs_only_an_adapter_to_be_tuned():
    def gaps(x):
        step = x[1:] - x[:-1]
        return toy_arrays.tanh(step)

    *samples, fresh = (toy_arrays.Grid(np.random.default_rng(seed).normal(1e7, 1, 9000)) for seed in range(4))
    advice = precadvisor.tune(gaps, samples, tolerance=1e-4, precisions="fp32")
    assert (advice.library, advice.best.overrides) == (toy_arrays.__name__, {"step": "fp64"})
    assert advice.steps[0].problem == "cancellation"
    assert 'toy_arrays.tanh(step.stored_as("float32")).stored_as("float64")' in advice.snippet
    ours, theirs = advice.function()(fresh), gaps(fresh)
    assert (ours.dtype, 0 < abs(ours.cells - theirs.cells).max() < 1e-6) == ("float64", True)
