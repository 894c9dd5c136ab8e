"""Saved folders: whole or absent, never over other files, and clear about what is wrong with one."""

import json
import os

import numpy as np
import pytest

import precadvisor
from precadvisor import BadInput, NoAnswer
from precadvisor.runners.saved import write_folder
from tests.advice.cases import advise


@pytest.fixture
def advice():
    return advise("gemm", shape="2x3x4", on="Zen 3", libraries="numpy", precisions="fp32")


def test_an_operation_is_saved_as_a_program_and_loads_as_its_function(tmp_path):
    advice = precadvisor.recommend("fft1d", shape=8, device="cpu", libraries="numpy", effort="estimate")
    folder = advice.save(tmp_path / "new" / "fft")
    assert (folder / "example.py").read_text() == advice.snippet
    assert json.loads((folder / "advice.json").read_bytes())["format_version"] == 1
    signal = np.arange(8) + 1j
    assert np.allclose(precadvisor.load(folder)(signal), np.fft.fft(signal), atol=1e-4)


def test_nothing_is_saved_over_other_files(advice, tmp_path):
    (tmp_path / "mine").write_text("kept")
    for taken in (tmp_path, tmp_path / "mine"):
        with pytest.raises(BadInput, match="already exists"):
            advice.save(taken)
    for impossible in (tmp_path / "mine" / "below", "", None):
        with pytest.raises(BadInput, match=r"cannot save|must be a path"):
            advice.save(impossible)
    assert os.listdir(tmp_path) == ["mine"]
    (tmp_path / "empty").mkdir()
    assert (advice.save(tmp_path / "empty") / "advice.json").exists()


def test_a_save_that_fails_leaves_nothing(tmp_path):
    def fill(folder):
        (folder / "half").write_text("")
        raise OSError(28, "No space left on device")

    with pytest.raises(BadInput, match="No space left"):
        write_folder(tmp_path / "fast", {}, fill)
    assert not os.listdir(tmp_path)


def test_advice_for_a_device_elsewhere_is_not_saved(tmp_path):
    with pytest.raises(NoAnswer, match="not a device of this machine"):
        precadvisor.recommend("fft2d", device="H100").save(tmp_path / "fast")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no saved folder"),
        ("[1", "damaged"),
        ('{"format_version": 1}', "damaged"),
        ('{"format_version": 1, "workload": {"name": "gemm"}}', "damaged: tolerance is missing"),
        ('{"format_version": 2}', "later release"),
    ],
)
def test_a_folder_that_is_not_ours_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "advice.json").write_text(text)
    with pytest.raises(BadInput, match=message):
        precadvisor.load(tmp_path)
