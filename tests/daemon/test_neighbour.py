"""How the daemon shares a machine, and what it survives."""

import signal
import socket
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from precadvisor.daemon.jobs import MOST_WAITING
from precadvisor.trials.store import Store
from tests.daemon.running import SMALL, daemon, wait_for
from tests.fakes.gpu import FakeGpu

# It runs for seconds, so there is time to interrupt it.
SLOW = {"workload": "gemm", "shape": "512x512x512", "library": "numpy", "effort": "thorough"}
GPU_FFT = {"workload": "fft2d", "shape": "64x64", "device": "cuda:0"}


def rules(advice):
    return [finding["rule"] for finding in advice["findings"]]


def stored_times():
    with closing(Store()) as store:
        assert store.problem is None
        trials = [entry.value for entry in store.entries("trial")]
    return {(str(trial["workload"]), trial["precision"]): trial["seconds"] for trial in trials}


def fp32_peak(device):
    return max(peak["ops_per_second"] for peak in device["peaks"] if peak["precision"] == "fp32")


def worker_in_trial(service):
    """The one that has loaded NumPy."""
    for worker in service.workers():
        try:
            if any("_multiarray_umath" in part.path for part in worker.memory_maps()):
                return worker
        except psutil.Error:
            continue
    return None


@pytest.fixture
def pool():
    with ThreadPoolExecutor(32) as pool:
        yield pool


def test_idle_it_has_no_worker_and_has_never_loaded_cuda(shared):
    shared.ask(workload="llm-decode", effort="estimate")
    shared.settle()
    loaded = " ".join(part.path for part in psutil.Process(shared.process.pid).memory_maps())
    assert "libnvidia-ml" in loaded
    assert not any(name in loaded for name in ("/libcuda.", "/numpy/", "/libtorch", "/llvmlite/"))
    assert shared.workers() == []


def test_equal_questions_share_and_overflow_is_told_to_retry(pool):
    with daemon() as service, closing(Store()) as store:
        service.settle()
        stored = service.ask(**SMALL)
        with store.lock("measuring", 5):  # As another process that measures would.
            spellings = [SMALL | {"shape": shape, "refresh": True} for shape in (64, "64", [64], " 64")]
            equal = [pool.submit(service.ask, **question) for question in spellings]
            wait_for(lambda: service.status()["measuring"] == "elementwise 64")
            questions = [SMALL | {"shape": 100 + n} for n in range(MOST_WAITING + 2)]
            others = [pool.submit(service.post, "/v1/recommend", question) for question in questions]
            wait_for(lambda: sum(reply.done() for reply in others) == 2)
            refused = [reply.result() for reply in others if reply.done()]
            assert [(reply.status, reply.headers["Retry-After"]) for reply in refused] == [(429, "10")] * 2
            wait_for(lambda: service.status()["queued"] == MOST_WAITING)
            assert service.ask(**SMALL)["best"] == stored["best"]
        assert len({reply.result()["best"]["seconds"] for reply in equal}) == 1
        service.process.terminate()
        assert {reply.result().status for reply in others} <= {200, 429, 503}


def test_a_question_that_waits_too_long_gets_an_estimate(pool):
    with daemon() as service, closing(Store()) as store:
        service.settle()
        with store.lock("measuring", 5):
            ahead = pool.submit(service.post, "/v1/recommend", SMALL)
            wait_for(lambda: service.status()["measuring"] == "elementwise 4096")
            advice = service.ask(**SMALL | {"shape": 64, "timeout": 0.1})
            service.process.terminate()
            assert (service.process.wait(20), ahead.result().status) == (0, 503)
    assert "measurement-pending" in rules(advice)
    assert (advice["best"]["evidence"], advice["complete"]) == ("estimated", False)


def test_a_busy_gpu_is_never_touched():
    fake = FakeGpu(rival_percent=90, fail={"cuDevicePrimaryCtxRetain": "crash"})
    with daemon(**fake.environment()) as service:
        gpu = service.settle()["devices"][1]
        advice = service.ask(**GPU_FFT)
        assert {peak["evidence"] for peak in gpu["peaks"]} == {"estimated"}
        assert "90% busy" in service.warnings()["gpu-busy"]
        assert "worker-failed" not in service.warnings()
    assert "gpu-busy" in rules(advice)
    assert (advice["best"]["evidence"] != "measured", advice["complete"]) == (True, False)


def test_a_gpu_that_may_be_busy_is_measured_only_when_asked(tmp_path, store_folder):
    def grades(device):
        return {peak["evidence"] for peak in device["peaks"]}

    (tmp_path / "config.toml").write_text('[[workloads]]\nworkload = "fft2d"\nshape = "64x64"')
    variables = FakeGpu(mig=True).environment() | {"PRECADVISOR_CONFIG": tmp_path / "config.toml"}
    with daemon("--labels-file", tmp_path / "labels", **variables) as service:
        status = service.settle(advice=1)
        assert "measured" in grades(status["devices"][0])
        assert grades(status["devices"][1]) == {"estimated"}
        assert "gpu-load-unknown" in rules(status)
        assert "gpu-load-unknown" in rules(status["advice"][0])
        assert grades(service.get("/v1/profile").json["devices"][1]) == {"estimated"}
        assert "cuda:0" not in {measurement["device"] for measurement in service.status()["measurements"]}

        assert "gpu-load-unknown" not in rules(service.ask(**GPU_FFT, effort="estimate"))
        assert "measured" in grades(service.get("/v1/profile").json["devices"][1])
        first = fp32_peak(service.post("/v1/probe?device=cuda:0").json["devices"][0])

    with closing(sqlite3.connect(store_folder / "store.sqlite")) as db, db:
        db.execute("UPDATE entries SET created = created - 90000 WHERE kind = 'peaks'")
    with daemon(
        "--labels-file", tmp_path / "later", **variables | {"FAKE_OPS_PER_SECOND": 10**12}
    ) as service:
        wait_for((tmp_path / "later").exists)  # The labels come after old peaks have been renewed.
        assert fp32_peak(service.settle()["devices"][1]) == first


def test_it_follows_a_gpu_that_is_busy_slows_hangs_multiplies_and_is_lost():
    with daemon(**FakeGpu().environment()) as service:
        first = fp32_peak(service.settle()["devices"][1])

        service.change(FAKE_RIVAL_PERCENT=90, FAKE_OPS_PER_SECOND=4 * 10**12)
        wait_for(lambda: service.status()["devices"][1]["utilisation"] == 0.9)
        declined = service.post("/v1/probe?device=cuda:0").json
        assert (rules(declined), fp32_peak(declined["devices"][0])) == (["gpu-busy"], first)

        service.change(FAKE_RIVAL_PERCENT=0)
        assert fp32_peak(service.post("/v1/probe?device=cuda:0").json["devices"][0]) < first / 2
        assert "40% of its best" in wait_for(lambda: service.warnings().get("peak-fallen"))

        service.change(FAKE_FAIL=" cuInit=hang")
        assert not service.ask(**GPU_FFT | {"device": "auto"}, refresh=True, timeout=0.5)["complete"]
        wait_for(lambda: "did not finish in time" in service.warnings().get("worker-failed", ""))

        service.change(FAKE_FAIL="", FAKE_COUNT=2)
        wait_for(lambda: len(service.status()["devices"]) == 3)
        assert service.status()["devices"][2]["peaks"][0]["evidence"] == "measured"

        service.change(FAKE_LOST_CARD=0)
        assert "cuda:0 is lost" in wait_for(lambda: service.warnings().get("gpu-lost"))
        assert [device["id"] for device in service.status()["devices"]] == ["cpu", "cuda:1"]


def test_a_new_power_limit_is_measured_again():
    with daemon(**FakeGpu().environment()) as service:
        first = fp32_peak(service.settle()["devices"][1])
        # The fake has one limit, so the change is from known to unknown.
        service.change(FAKE_OPS_PER_SECOND=2 * 10**13, FAKE_FAIL=" nvmlDeviceGetEnforcedPowerLimit=3")
        wait_for(lambda: fp32_peak(service.status()["devices"][1]) > 1.9 * first)


def test_day_old_peaks_are_measured_again(store_folder):
    with daemon(**FakeGpu().environment()) as service:
        service.settle()
    with closing(sqlite3.connect(store_folder / "store.sqlite")) as db, db:
        db.execute("UPDATE entries SET created = created - 90000 WHERE kind = 'peaks'")
    with daemon(**FakeGpu(ops_per_second=10**12).environment()) as service:
        wait_for(lambda: "cuda:0 has fallen" in str(service.status()["findings"]))


def test_killing_the_worker_in_mid_trial_loses_nothing(pool):
    with daemon() as service:
        service.settle()
        service.ask(**SLOW | {"effort": "quick"})
        before = stored_times()
        asked = pool.submit(service.ask, **SLOW)
        wait_for(lambda: worker_in_trial(service)).kill()
        assert "failed" not in [candidate["status"] for candidate in asked.result()["candidates"]]
        assert not asked.result()["complete"]
        assert "died (Killed)" in wait_for(lambda: service.warnings().get("worker-failed"))
        assert "precadvisor_worker_failures_total 1.0" in service.get("/metrics").text
        assert service.ask(**SLOW | {"effort": "quick"})["best"]["evidence"] == "measured"
    assert before
    assert all(stored_times()[key] for key in before)


def test_killing_the_daemon_in_mid_write_loses_nothing(store_folder, pool):
    journal = store_folder / "store.sqlite-journal"
    with daemon() as service:
        service.settle()
        first, before = service.ask(**SMALL), stored_times()
        with closing(sqlite3.connect(store_folder / "store.sqlite", isolation_level=None)) as reader:
            # An open read holds the daemon's next write between its journal and its commit.
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM entries").fetchone()
            pool.submit(service.ask, **SMALL | {"shape": 64})
            wait_for(journal.exists)
            workers = service.workers()
            service.process.kill()
            service.process.wait()
            assert journal.exists()
        wait_for(lambda: not any(map(is_running, workers)))

    # With the lock held nothing can be measured, so the answer is the stored one.
    with closing(Store()) as store, store.lock("measuring", 5), daemon() as service:
        assert service.get("/readyz").status == 200
        assert service.ask(**SMALL | {"timeout": 0.5})["best"] == first["best"]
    assert stored_times() == before


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")
def test_systemd_hears_from_it_and_sigterm_ends_it_and_its_worker(tmp_path, pool):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(30)
        with daemon(NOTIFY_SOCKET=tmp_path / "notify", WATCHDOG_USEC=30_000_000) as service:
            assert [systemd.recv(64), systemd.recv(64)] == [b"READY=1", b"WATCHDOG=1"]
            heard = pool.submit(wait_for, lambda: systemd.recv(64) == b"STOPPING=1")
            service.settle()
            asked = pool.submit(service.post, "/v1/recommend", SLOW)
            worker = wait_for(lambda: worker_in_trial(service))
            service.process.send_signal(signal.SIGTERM)
            assert (service.process.wait(20), asked.result().status, heard.result()) == (0, 503, True)
    assert not is_running(worker)
    assert all(stored_times().values())  # The trial that was cut short is not kept as a failure.
