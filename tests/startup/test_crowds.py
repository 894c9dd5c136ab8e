"""Sixteen callers at once, on a cold store."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from threading import Barrier

import pytest

from precadvisor.trials.detection import find_devices
from precadvisor.trials.machine import Machine
from precadvisor.trials.store import Store
from tests.fakes.gpu import FakeGpu
from tests.startup.apps import KEEP_WHEN_BUSY, naming, output_of, recommend

CALLERS = 16
EACH_JOB_ONCE = {
    "detect cpu": 1,
    "detect gpu": 1,
    "locate": 4,  # NumPy, SciPy, MKL and torch.
    "prepare_probe": 1,
    "probe": 1,
    "run_trials": 1,
}


def together(call):
    barrier = Barrier(CALLERS)

    def when_all_are_ready(_):
        barrier.wait()
        return call()

    with ThreadPoolExecutor(CALLERS) as pool:
        return list(pool.map(when_all_are_ready, range(CALLERS)))


@pytest.fixture
def crowded(app, tmp_path):
    """Gives a function that counts the jobs that were sent to workers."""
    log = tmp_path / "jobs"
    app.environment["CUDA_VISIBLE_DEVICES"] = ""
    app.in_every_process(f"""
        from precadvisor.trials.worker.pool import Workers

        def logged(workers, role, job, *arguments, start=Workers.start, **keywords):
            with open({str(log)!r}, "a") as file:
                file.write(f"{{job}} {{role}}\\n" if job == "detect" else f"{{job}}\\n")
            return start(workers, role, job, *arguments, **keywords)

        Workers.start = logged
    """)
    return lambda: Counter(log.read_text().splitlines())


def test_processes_measure_the_machine_once(app, crowded):
    app.write(KEEP_WHEN_BUSY, "print(ask('numpy,cufft').best.seconds)")
    processes = [app.start() for _ in range(CALLERS)]
    assert len({output_of(process) for process in processes}) == 1
    assert crowded() == EACH_JOB_ONCE


def test_threads_measure_even_a_busy_machine_once_and_keep_that_only_while_it_is_busy(app, crowded):
    app.in_every_process("""
        import os
        from precadvisor.backends.cpu.state import CpuWatch
        CpuWatch.disturbance = lambda watch: None if "IDLE" in os.environ else "other programs kept it busy"
    """)
    threads = f"""
        from concurrent.futures import ThreadPoolExecutor
        answers = ThreadPoolExecutor({CALLERS}).map(ask, ["numpy,cufft"] * {CALLERS})
        print(len({{advice.best.seconds for advice in answers}}))
    """
    assert app.run(threads) == "1"
    assert crowded() == EACH_JOB_ONCE
    assert "the device was busy" in app.run("print(ask())")
    assert crowded() == Counter(EACH_JOB_ONCE) + Counter(is_busy=1)
    app.environment["IDLE"] = "1"
    app.run("ask()")
    assert (crowded()["probe"], crowded()["run_trials"]) == (2, 2)


def test_a_drivers_fault_is_found_once_for_all_who_are_asking_and_for_no_later_caller(monkeypatch):
    FakeGpu(fail={"cuInit": 803}).install(monkeypatch)
    with closing(Machine(120)) as first, closing(Machine(120)) as second:
        assert find_devices(first, "gpu") == []
        monkeypatch.setenv("FAKE_FAIL", "")  # Mends it, and changes nothing that the fingerprint sees.
        assert (find_devices(second, "gpu"), second.findings[0].rule) == ([], "gpu-driver-fault")
    with closing(Machine(120)) as later:
        assert [gpu.id for gpu in find_devices(later, "gpu")] == ["cuda:0"]


def test_nobody_times_anything_while_another_measures(monkeypatch):
    monkeypatch.setattr("precadvisor.trials.peaks.DISTURBED", "")
    ask = partial(recommend, device="cpu", libraries="numpy")
    ask(effort="estimate")
    with closing(Store()) as store, store.lock("measuring", 0):
        with_peaks = ask(timeout=0.5)
        store.forget("peaks", before=math.inf)
        without = ask(timeout=0.5)
        assert store.entries("peaks") == store.entries("trial") == []
    assert with_peaks.best.evidence == without.best.evidence == "estimated"
    assert naming("Could not run trials: another process was measuring", with_peaks)
    assert naming("Could not probe: another process was measuring", without)


def test_a_caller_that_hangs_while_looking_holds_up_no_other_for_good():
    with closing(Store()) as store, store.lock("looking", 0):
        assert naming("The time ran out while waiting for another caller", recommend(timeout=0.5))


def test_a_corrupt_store_is_replaced_once(store_folder):
    (store_folder / "store.sqlite").write_bytes(b"not a database" * 100)

    def read():
        with closing(Store()) as store:
            return store.entries("trial"), store.problem and store.problem.rule

    assert [rule for _, rule in together(read) if rule] == ["store-corrupt"]
    assert len(list(store_folder.glob("store.corrupt-*.sqlite"))) == 1
