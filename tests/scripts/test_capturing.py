"""The copies of a script's values stay within their limits, and a refusal names the limit that it met."""

import numpy as np
import pytest

from precadvisor.scripts.record import FUNCTION
from precadvisor.scripts.source import Region, SourceFile
from precadvisor.scripts.watching import capturing
from precadvisor.scripts.watching.run import Run


@pytest.fixture
def obstacle_after(tmp_path, monkeypatch):
    """Run one of two hot lines on arrays of the given megabytes, and return why it cannot be replayed."""
    monkeypatch.setattr(capturing, "_LARGEST_CAPTURE", 4 * 10**6)
    monkeypatch.setattr(capturing, "_LARGEST_TOTAL", 7 * 10**6)
    monkeypatch.setattr(Run, "is_hot", lambda self, seconds: True)
    monkeypatch.setattr(Run, "own_modules", lambda self: {})
    file, run = SourceFile("script.py", b"x += 1\nx *= 2\n", is_main=True), Run(str(tmp_path))
    capturer = capturing.Capturer(run)

    def run_line(line, *megabytes):
        region = Region([file.by_line[line]])
        for index, size in enumerate(megabytes):
            if opened := capturer.open(region, FUNCTION, {"x": np.ones(size * 10**6, "uint8")}, 4**index):
                capturer.close(opened)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 7 * 10**6
        return run.record.regions[region.span, FUNCTION].obstacle

    return run_line


def test_a_place_keeps_its_copies_when_there_is_no_room_for_another(obstacle_after):
    assert obstacle_after(1, 3, 3, 3, 3) is None
    assert "7.00 MB that all copies" in obstacle_after(2, 3)


def test_a_place_whose_data_outgrows_a_copy_is_not_replayed(obstacle_after):
    assert "4.00 MB" in obstacle_after(1, 1, 5)


@pytest.mark.parametrize(("seconds", "obstacle"), [(1.01, None), (2, "its data takes too long to copy")])
def test_a_copy_may_take_longer_for_its_arrays(obstacle_after, monkeypatch, seconds, obstacle):
    times = iter([0, 0, 0])  # Until the array has been checked.
    monkeypatch.setattr(capturing, "thread_time", lambda: next(times, seconds))
    assert obstacle_after(1, 3) == obstacle
