"""Whose work counts as a disturbance."""

import os
import subprocess
import sys
import time

import pytest

from precadvisor.backends.cpu import state
from precadvisor.core.devices import Cpu

SPIN = "import time\nwhile time.process_time() < 0.3: pass"


@pytest.mark.skipif(os.name == "nt", reason="Windows does not give the times of children")
@pytest.mark.parametrize(("foreign_load", "disturbed"), [(0, False), (0.5, True)])
def test_a_program_that_a_trial_runs_is_not_another_program(foreign_load, disturbed, monkeypatch):
    def busy_seconds():
        return sum(os.times()[:4]) + foreign_load * time.monotonic(), 1

    monkeypatch.setattr(state, "_busy_seconds", busy_seconds)
    watch = state.CpuWatch(Cpu(id="cpu", kind="cpu", name="One core", threads=1))
    subprocess.run([sys.executable, "-c", SPIN], check=True)
    assert bool(watch.disturbance()) == disturbed
