import sys

import pytest

from precadvisor.trials import timing
from precadvisor.trials.worker import tasks
from precadvisor.trials.worker.pool import Workers


@pytest.fixture
def in_process(monkeypatch):
    """Tasks run here, and timing is brief. So tests name the precision, and leave nothing to the clock."""

    def start(workers, kind, task, *arguments, device=None):
        return getattr(tasks, task)(*arguments)

    monkeypatch.setattr(Workers, "start", start)
    path = list(sys.path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    for effort in ("quick", "thorough"):
        monkeypatch.setitem(timing.PROGRAM_SAMPLING.seconds, effort, 0)
    monkeypatch.setattr(timing, "_LEAST_SAMPLES", 1)
    yield
    # ONNX Runtime adds a folder of its own when it is imported, and needs it from then on.
    sys.path[:] = [entry for entry in sys.path if entry in path or "-packages" in entry]
