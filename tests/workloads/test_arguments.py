"""What calibrates a model is never what judges it."""

import numpy as np

from precadvisor.api.question import parse_question
from precadvisor.workloads.arguments import calibration, uncalibrated_items
from tests.workloads.networks import save_cnn


def numbered(*items):
    return np.multiply.outer(np.float32(items), np.ones((3, 8, 8), np.float32))


def items_of(arguments):
    return set(arguments[0][1][:, 0, 0, 0])


def test_half_of_the_samples_or_of_a_lone_ones_items_calibrate(tmp_path):
    save_cnn(path := tmp_path / "net.onnx")
    several = parse_question("cnn", model=path, samples=[numbered(n) for n in range(1, 6)])
    assert list(map(items_of, calibration(several.workload, several))) == [{1}, {2}]
    assert uncalibrated_items(several.workload, several) is None

    lone = parse_question("cnn", model=path, sample=numbered(1, 2, 3, 4, 5))
    assert list(map(items_of, calibration(lone.workload, lone))) == [{1, 2}]
    assert items_of(uncalibrated_items(lone.workload, lone)) == {3, 4, 5}
