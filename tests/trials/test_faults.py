"""A broken library, a crash or a hang costs its own candidates and nothing else."""

from functools import partial

import pytest

import precadvisor
from precadvisor.api.question import parse_question
from precadvisor.backends.sampler import Timing
from precadvisor.core.errors import WorkerError
from precadvisor.core.setting import Setting
from precadvisor.core.trial import OUT_OF_MEMORY, PlannedTrial, Trial
from precadvisor.trials import bench, dispatch, log, timing
from precadvisor.trials.request import TrialRequest
from precadvisor.trials.worker.pool import Workers
from tests.fakes.packages import WORKING, write_scipy
from tests.libraries.cases import local_device
from tests.startup.apps import naming, recommend


@pytest.fixture
def fake_scipy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return partial(write_scipy, tmp_path)


def ask(libraries=("scipy", "numpy"), **keywords):
    return recommend(libraries=libraries, **keywords)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (
            "raise ImportError('/home/someone/lib/libfoo.so: cannot open')",
            "failed: ImportError: libfoo.so: cannot open",
        ),
        ("import os; os.abort()", "the worker process died (Aborted"),
        ("import sys; sys.exit('no licence')", "no licence"),
    ],
)
def test_a_broken_library_fails_alone(fake_scipy, code, cause):
    fake_scipy(code)
    advice = ask()
    assert (advice.library, advice.best.evidence, advice.best.error_evidence) == (
        "numpy",
        "measured",
        "measured",
    )
    [failed] = [candidate for candidate in advice.candidates if candidate.library == "scipy"]
    assert failed.status == "failed"
    assert cause in failed.findings[0].message


def test_a_library_that_prints_disturbs_nothing(fake_scipy, capfd):
    fake_scipy(
        "import os; print('hello', flush=True); os.write(1, b'\\x80junk'); os.write(2, b'warning')\n"
        + WORKING
    )
    assert ask("scipy").best.evidence == "measured"
    assert capfd.readouterr() == ("", "")


def test_a_hang_ends_at_the_deadline_with_an_estimate(fake_scipy, monkeypatch):
    monkeypatch.setattr("precadvisor.trials.peaks.DISTURBED", "")
    fake_scipy("import time; time.sleep(600)")
    ask("scipy", effort="estimate")  # So that even a busy machine gets as far as the trial.
    advice = ask("scipy", timeout=3)
    assert (advice.complete, advice.best.evidence) == (False, "estimated")
    assert "This is an estimate: the time ran out" in advice.headline
    assert naming("The time ran out while trying scipy fp32", advice) == {"measurement-incomplete"}


def test_a_library_that_hangs_leaves_time_for_the_others(fake_scipy, monkeypatch):
    monkeypatch.setattr(dispatch, "HANGING_SHARE", 0.5)
    fake_scipy("import time; time.sleep(600)")
    advice = ask(timeout=10)
    assert (advice.complete, advice.library, advice.best.evidence) == (False, "numpy", "measured")
    assert naming("The time ran out while trying scipy fp32", advice)


def test_no_time_at_all_still_gives_an_answer_and_calls_nothing_missing():
    advice = ask(timeout=0.001)
    assert (advice.complete, advice.best.evidence, advice.best.installed) == (False, "estimated", None)
    assert [finding.rule for finding in advice.findings].count("measurement-incomplete") == 1


@pytest.mark.usefixtures("keep_when_busy")
def test_only_a_change_of_conditions_measures_again(fake_scipy, monkeypatch):
    fake_scipy(WORKING)
    times = [ask().baseline.seconds, ask().baseline.seconds]
    monkeypatch.setenv("CUDA_HOME", "/elsewhere")  # Looks at the machine again, and finds it the same.
    times.append(ask().baseline.seconds)
    assert len(set(times)) == 1
    fake_scipy(WORKING, version="2.0")
    times.append(ask().baseline.seconds)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    times.append(ask().baseline.seconds)
    times.append(ask(refresh=True).baseline.seconds)
    assert len(set(times)) == 4


def test_disturbed_and_unfinished_trials_are_not_kept():
    assert log.worth_keeping(Trial(seconds=1))
    passing = [
        Trial(seconds=1, disturbance="busy"),
        Trial(seconds=1, provisional=True),
        Trial(failure=OUT_OF_MEMORY),
    ]
    assert not any(map(log.worth_keeping, passing))


def run_bench(question, seconds):
    plan = PlannedTrial(Setting("numpy", "fp32"), 1e-3)
    request = TrialRequest(
        question,
        local_device("cpu"),
        {},
        [plan],
        [PlannedTrial(Setting("numpy", "fp64"), 1e-3)],
        seconds,
        1e9,
    )
    return [trial for _, trial in bench.Bench(request).run()][-1]


def test_work_too_large_for_memory_is_tried_in_part(monkeypatch):
    monkeypatch.setattr("precadvisor.backends.cpu.memory.HostMemory.free_bytes", lambda self: 4_000_000)
    trial = run_bench(parse_question("fft1d", shape=4096, batch=1000), seconds=60)
    assert (trial.part, trial.part_reason) == ("fft1d 4096, batch 24", "memory")
    assert trial.error < 1e-6
    assert run_bench(parse_question("fft1d", shape=2**22), seconds=60).failure == OUT_OF_MEMORY


def test_work_too_long_for_the_deadline_is_scaled_up_and_graded_an_estimate(monkeypatch):
    monkeypatch.setattr(dispatch, "WORKING_SHARE", 0.02)  # Little to plan with, and much to spare.
    advice = precadvisor.recommend(
        "fft1d", shape=4096, batch=10**7, libraries="numpy", precisions="fp32", timeout=120
    )
    assert advice.best.evidence == "estimated"
    assert advice.best.source.startswith("scaled from a trial of fft1d 4096")
    assert advice.best.seconds > 10
    assert "10000000" not in advice.snippet  # 655 GB would not run as printed.


@pytest.mark.usefixtures("keep_when_busy")
def test_a_crash_while_measuring_again_does_not_cost_the_stored_trial(fake_scipy, tmp_path):
    fake_scipy(WORKING)
    seconds = ask("scipy").best.seconds
    (tmp_path / "scipy" / "fft.py").write_text("import os; os.abort()")
    assert precadvisor.recommend("fft1d", shape=256, libraries="scipy", refresh=True).best is None
    assert ask("scipy").best.seconds == seconds


def test_a_worker_that_is_killed_from_outside_is_no_failure_of_the_library(fake_scipy, tmp_path):
    marker = tmp_path / "kill"
    marker.touch()
    fake_scipy(f"import os\nif os.path.exists({str(marker)!r}): os.kill(os.getpid(), 9)\n{WORKING}")
    advice = ask("scipy")
    assert (advice.complete, advice.best.status, advice.best.evidence) == (False, "ok", "estimated")
    assert naming("Could not try scipy fp32: the worker process died (Killed)", advice)
    marker.unlink()
    assert ask("scipy").best.evidence == "measured"


def test_a_trial_whose_times_stay_noisy_is_marked_unreliable(monkeypatch):
    monkeypatch.setattr(timing, "sample", lambda subjects, _: [Timing(1e-3, 1.2)] * len(subjects))
    monkeypatch.setattr("precadvisor.backends.cpu.state.CpuWatch.disturbance", lambda watch: None)
    trial = run_bench(parse_question("fft1d", shape=64), seconds=60)
    assert trial.disturbance == "the times of numpy fp32 varied by 120%"


@pytest.mark.parametrize(
    ("effort", "turns", "stated"),
    [
        ("thorough", {"numpy": [1.0, 1.3, 1.05], "scipy": [1.4, 1.4, 1.35]}, {"numpy": 1.0, "scipy": 1.35}),
        ("thorough", {"numpy": [1.0, 2, 2, 2], "scipy": [1.4, 2, 2, 0.7]}, {"numpy": 1.0, "scipy": 0.7}),
        ("thorough", {"numpy": [1.0, 0.95], "scipy": [1.4, None]}, {"numpy": 0.95, "scipy": 1.4}),
        ("thorough", {"numpy": [1.0], "scipy": [2.0]}, {"numpy": 1.0, "scipy": 2.0}),
        ("quick", {"numpy": [1.0], "scipy": [1.4]}, {"numpy": 1.0, "scipy": 1.4}),
    ],
    ids=["settles", "drifts", "crash", "far apart", "quick"],
)
def test_close_rivals_on_the_host_keep_their_best_turn(fake_scipy, monkeypatch, effort, turns, stated):
    fake_scipy(WORKING)
    start = Workers.start

    def scripted(workers, kind, task, *arguments, **keywords):
        if task != "run_trials":
            return start(workers, kind, task, *arguments, **keywords)
        [(setting, _)] = arguments[0].plans
        if (seconds := turns[setting.library].pop(0)) is None:
            raise WorkerError("the worker process died")
        return [(setting, Trial(seconds=seconds, error=1e-7, thorough=effort == "thorough"))]

    monkeypatch.setattr(Workers, "start", scripted)
    for _ in ("measured", "stored"):
        advice = ask(effort=effort)
        assert {c.library: c.seconds for c in advice.candidates} == stated
        assert (advice.library, advice.complete) == (min(stated, key=stated.get), True)
    assert not any(turns.values())
