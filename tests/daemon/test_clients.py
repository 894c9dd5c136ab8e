import json
import socket
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import precadvisor
from precadvisor.api.question import parse_question
from precadvisor.api.remote import client, wire
from precadvisor.core.validation import validate
from precadvisor.daemon.asking import read_question
from precadvisor.trials.store import Store
from precadvisor.workloads import WORKLOADS
from tests.daemon.running import daemon, free_port, run_cli

SMALL = {"shape": 4096, "libraries": "numpy", "precisions": "fp32"}


def rules(result):
    return [finding.rule for finding in result.findings]


def worked_locally():
    with closing(Store()) as store:
        return bool(store.entries("devices"))


@contextmanager
def stand_in(reply):
    """A server whose `reply(path)` gives the status and the body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = reply(self.path)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_POST = do_GET  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("workload", "more"),
    [(name, {}) for name in WORKLOADS]
    + [("transformer", {"model": "gemma-2-2b"}), ("cnn", {"training": True, "trained_in": "bf16"})],
)
def test_a_question_and_its_answer_survive_the_journey(workload, more):
    question = parse_question(workload, max_abs=3, language="cpp", precisions="fp16,fp32", **more)
    assert read_question(json.loads(json.dumps(wire.question_to_dict(question)))) == question
    advice = precadvisor.recommend(workload, device="A100", **more)
    plain = json.loads(json.dumps(advice.to_dict() | {"from_a_later_release": 1}))
    assert validate(wire.Answer, plain).to_advice({advice.device.id: advice.device}) == advice


def test_with_a_url_set_the_daemon_does_the_work(shared, monkeypatch):
    monkeypatch.setenv("PRECADVISOR_URL", shared.url + "/")
    advice = precadvisor.recommend("elementwise", **SMALL)
    assert advice.to_dict() == shared.status()["advice"][0]
    assert advice.dtype("numpy") is np.float32
    assert (advice.function()(np.ones(4096), np.ones(4096)) == 2).all()
    assert precadvisor.probe("cuda:0").devices[0].name == shared.gpu_name
    assert precadvisor.sweep("fft2d", effort="estimate").roofline
    with pytest.raises(precadvisor.BadInput, match="no device 'cuda:7'"):
        precadvisor.recommend("gemm", device="cuda:7")
    assert not worked_locally()

    own = precadvisor.recommend("elementwise", sample=np.ones(64), libraries="numpy", precisions="fp32")
    assert (own.best.error_data, worked_locally()) == ("sample", True)


def test_the_callers_bans_hold_at_the_daemon(shared, tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text('banned_precisions = ["fp16"]')
    monkeypatch.setenv("PRECADVISOR_CONFIG", str(tmp_path / "config.toml"))
    advice = precadvisor.recommend("gemm", device=shared.url, effort="estimate")
    assert {candidate.precision for candidate in advice.candidates} & {"fp16", "bf16"} == {"bf16"}


def test_a_daemon_that_is_down_hung_or_strange_is_done_without(monkeypatch):
    monkeypatch.setattr(client, "_PROMPT_SECONDS", 0.5)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        stand_in(lambda path: (200, {"schema_version": 1, "devices": [{"kind": "cpu", "name": 5}]})) as odd,
        stand_in(lambda path: (429, {"detail": "too many"})) as overloaded,
    ):
        for url, words in [
            (f"http://127.0.0.1:{free_port()}", "cannot be reached"),
            (f"http://127.0.0.1:{silent.getsockname()[1]}", "timed out"),
            (odd, "does not answer as"),
            (overloaded, "too many"),
        ]:
            monkeypatch.setenv("PRECADVISOR_URL", url)
            advice = precadvisor.recommend("elementwise", effort="estimate", **SMALL)
            assert (advice.library, rules(advice)[-1]) == ("numpy", "daemon-unavailable")
            assert words in advice.findings[-1].message


def test_a_url_is_a_device(shared, monkeypatch):
    printed = run_cli("recommend", "--workload", "gemm", "--effort", "estimate", "--device", shared.url)
    assert shared.gpu_name in " ".join(printed.stdout.split())
    assert precadvisor.probe(shared.url).trials
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(client, "is_loopback", lambda host: False)
        with pytest.raises(precadvisor.NoAnswer, match="not a device of this machine"):
            precadvisor.recommend("elementwise", device=shared.url, **SMALL).function()
    with pytest.raises(precadvisor.BadInput, match="takes no sample"):
        precadvisor.recommend("elementwise", sample=np.ones(8), device=shared.url)
    with pytest.raises(precadvisor.Error, match="cannot be reached"):
        precadvisor.recommend("gemm", device=f"http://127.0.0.1:{free_port()}")


@pytest.mark.parametrize("url", ["http://", "http://127.0.0.1:port", "http://[::1", "http://a:b@127.0.0.1"])
def test_a_malformed_url_is_bad_input(url):
    with pytest.raises(precadvisor.BadInput, match="a daemon's URL"):
        precadvisor.recommend("gemm", device=url)


def test_the_token_comes_from_the_environment(monkeypatch):
    with daemon(PRECADVISOR_TOKEN="secret") as service:
        with pytest.raises(precadvisor.Error, match=r"401.*PRECADVISOR_TOKEN"):
            precadvisor.recommend("elementwise", device=service.url, **SMALL)
        monkeypatch.setenv("PRECADVISOR_TOKEN", "secret")
        assert precadvisor.recommend("elementwise", device=service.url, **SMALL).device.peaks


def test_compare_asks_at_once_groups_equals_and_names_the_slow_and_the_unreachable():
    everyone_asked = threading.Barrier(4, timeout=20)

    def machine(name, seconds):
        advice = precadvisor.recommend("gemm", device=name, libraries="cublas", precisions="fp16")
        best = replace(advice.best, seconds=seconds, evidence="measured")
        status = {"schema_version": 1, "devices": [advice.device.to_dict()], "findings": []}

        def reply(path):
            if path == "/v1/status":
                return 200, status
            everyone_asked.wait()
            return 200, replace(advice, best=best, candidates=(best,)).to_dict()

        return stand_in(reply)

    down = f"http://127.0.0.1:{free_port()}"
    with (
        machine("A100", 1.0e-3) as first,
        machine("A100", 1.1e-3) as second,
        machine("A100", 2.2e-3) as slow,
        machine("T4", 9e-3) as other,
    ):
        comparison = precadvisor.compare(
            "gemm", devices=[first, slow, down, "L4", other, second, first + "/"]
        )
    assert comparison.to_dict()["urls"] == [[], [first, slow, second], [other]]
    assert comparison.advice[1].best.seconds == 1.1e-3
    assert rules(comparison)[:2] == ["machine-slow", "machine-unreachable"]
    assert f"{slow} takes 2.20 ms with cublas fp16, 2.0×" in comparison.findings[0].message
    assert down in comparison.findings[1].message
    assert comparison.common.precision == "fp16"


def test_compare_fails_when_no_machine_answers():
    finished = run_cli("compare", "--workload", "gemm", "--device", f"http://127.0.0.1:{free_port()}")
    assert (finished.returncode, finished.stdout.splitlines()[0]) == (1, "No machine answered.")
