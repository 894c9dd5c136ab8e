import math

import numpy as np
import pytest

from precadvisor.api.question import parse_question
from precadvisor.catalog.facts.libraries import fitted as shipped_fit
from precadvisor.core.setting import Setting
from precadvisor.estimates import factors
from precadvisor.estimates.roofline import Roofline, Terms, combine_call
from tests.benchmarks.fit import PUBLISHED, Sample, fit, largest_difference, named_device, read_samples


def made_up(device, size):
    """A library whose arithmetic takes twice as long as its starting figure says."""
    workload = parse_question("gemm", shape=(size, size, 4096)).workload
    roofline = Roofline(workload, Setting("cublas", "fp32"), named_device(device))
    truth = Terms(*(2 if term in factors.GROUPS["arithmetic"] else 1 for term in Terms._fields))
    return Sample(object(), roofline, combine_call(roofline.timing(truth), True), device)


def test_the_fit_finds_a_librarys_speed_and_the_estimator_applies_it_to_another_gpu(monkeypatch):
    sizes = np.geomspace(64, 8192, 12).astype(int).tolist()
    samples = [made_up(device, size) for device in ("RTX 3070", "Tesla V100", "GTX 1080") for size in sizes]
    fitted = fit(samples)
    assert fitted == fit(samples)
    monkeypatch.setattr(factors, "fitted", lambda name: fitted)
    other = made_up("RTX 2080", 3000)
    assert combine_call(factors.fitted_timing(other.roofline), True) == pytest.approx(other.seconds, rel=0.06)
    assert fitted.errors["gemm cublas"]["seconds"] < math.log(1.1)


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the published timings in ../shared/published/")
def test_the_published_timings_reproduce_a_shipped_fit():
    refitted = fit(read_samples(PUBLISHED)["gpu-elementwise"])
    assert largest_difference(refitted, shipped_fit("gpu-elementwise")) <= 0.025
