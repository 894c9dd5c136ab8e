import inspect
import json
import socket
from dataclasses import fields

import pytest

from precadvisor.cli.recommend import recommend
from precadvisor.daemon.asking import Asked
from precadvisor.daemon.guard import access_for, is_own_host
from precadvisor.workloads import WORKLOADS
from tests.daemon.running import SMALL, daemon, fetch, run_cli

PAGE_ROUTES = ("/page/status", "/page/answer")


def assert_problem(reply, status, words):
    assert (reply.status, reply.json["status"]) == (status, status)
    assert reply.headers["Content-Type"] == "application/problem+json"
    assert words in reply.json["detail"]


def test_the_status_has_devices_readings_ages_and_standing_advice(shared):
    status = shared.status()
    cpu, gpu = status["devices"]
    assert status["schema_version"] == 1
    assert set(gpu) == set(shared.get("/v1/profile").json["devices"][1])
    assert (gpu["clock_hz"], gpu["temperature_celsius"], gpu["throttle_reasons"]) == (1.2e9, 40, [])
    assert gpu["peaks"][0]["evidence"] == "measured"
    assert 0 <= cpu["utilisation"] <= 1
    ages = {(m["device"], m["workload"] and m["workload"]["name"]) for m in status["measurements"]}
    assert ages >= {("cuda:0", None), ("cpu", "elementwise")}
    [standing] = status["advice"]
    assert (standing["best"]["evidence"], standing["tolerance"]) == ("measured", 0.02)


def test_get_post_and_the_command_line_give_the_same_json(shared):
    query = "workload=conv2d&shape=64x64&in-channels=8&precision=fp16&precision=fp32&device=RTX+3060&batch="
    body = {"workload": "conv2d", "shape": [64, 64], "in_channels": 8, "precisions": ["fp16", "fp32"]}
    flags = "--workload conv2d --shape 64x64 --in-channels 8 --precision fp16,fp32 --tolerance 0.02 --json"
    printed = json.loads(run_cli("recommend", *flags.split(), "--device", "RTX 3060").stdout)
    assert shared.get(f"/v1/recommend?{query}").json == printed
    assert shared.ask(**body, device="RTX 3060") == printed


def test_a_bare_switch_is_on(shared):
    assert shared.get("/v1/recommend?workload=fft1d&real&device=T4").json["workload"]["real"] is True


def test_every_flag_but_the_sample_is_a_parameter():
    of_the_output = {"as_json", "explain", "code", "require", "expect"}
    flags = set(inspect.signature(recommend).parameters) - {
        "sample",
        "metric",  # It needs a sample.
        "save",
        "download",
        "libraries",
        "precisions",
        *of_the_output,
    }
    parameters = {field.name for workload in WORKLOADS.values() for field in fields(workload)}
    assert flags | parameters <= set(Asked.model_fields)


def test_the_profile_is_from_the_store(shared):
    profile = shared.get("/v1/profile").json
    assert [device["id"] for device in profile["devices"]] == ["cpu", "cuda:0"]
    assert profile["trials"][0]["workload"]["name"] == "elementwise"


def test_the_openapi_document_lists_the_routes(shared):
    paths = shared.get("/openapi.json").json["paths"]
    assert " ".join(sorted(paths)) == "/livez /metrics /readyz /v1/probe /v1/profile /v1/recommend /v1/status"
    assert "max-abs" in [parameter["name"] for parameter in paths["/v1/recommend"]["get"]["parameters"]]
    assert [shared.get(path).status for path in ("/livez", "/readyz")] == [200, 200]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("", "not JSON"),
        (b"\xff\xfe\xfd", "not JSON"),
        pytest.param("[" * 50_000, "not JSON", id="deep"),
        ("[]", "JSON object"),
        ({}, "workload is required"),
        ({"workload": "fft9d"}, "unknown workload"),
        ({"workload": "\ud800"}, "workload"),
        ({"workload": "gemm", "\ud800": 1}, ""),
        (SMALL | {"bacth": 2}, "unknown parameter 'bacth'"),
        (SMALL | {"batch": True}, "batch cannot be True"),
        (SMALL | {"batch": -1}, "batch must be a whole number"),
        (SMALL | {"shape": {"n": 1}}, "shape is like"),
        (SMALL | {"tolerance": float("nan")}, "tolerance must be a positive number"),
        (SMALL | {"timeout": 1e6}, "600"),
        (SMALL | {"device": "cuda:7"}, "no device 'cuda:7'"),
        (SMALL | {"banned": ["fp7"]}, "banned takes"),
        (SMALL | {"input": "data.npy"}, "takes no sample"),
    ],
)
def test_bad_input_gets_a_problem_document(shared, body, words):
    assert_problem(shared.post("/v1/recommend", body), 400, words)


def test_other_mistakes_get_one_too(shared):
    assert_problem(shared.get("/v2/status"), 404, "openapi.json")
    assert_problem(shared.get("/v1/probe"), 405, "Method Not Allowed")
    assert_problem(shared.post("/v1/probe?device=A100"), 400, "this machine's devices")
    assert_problem(shared.get("/v1/recommend?workload=gemm&batch=1&batch=2"), 400, "batch cannot be")


def test_a_body_over_64_kib_is_refused_however_it_is_sent(shared):
    largest = json.dumps(SMALL).ljust(64 * 1024).encode()
    assert shared.post("/v1/recommend", largest).status == 200
    assert_problem(shared.post("/v1/recommend", largest + b" "), 413, "64 KiB")
    assert_problem(shared.post("/v1/recommend", iter([largest, b" "])), 413, "64 KiB")


def test_device_and_model_are_names_even_where_such_files_exist(shared, shared_folder):
    """The daemon runs in that folder, and the command line would read each of these."""
    profile = shared.get("/v1/profile").json
    profile["devices"][1]["name"] = "From a file"
    for name in ("T4", "saved", "saved.json"):
        (shared_folder / name).write_text(json.dumps(profile))
    for name in ("resnet50", "mine", "owner/resnet50"):
        (shared_folder / name).mkdir(parents=True)
        (shared_folder / name / "config.json").write_text("not a model")

    for model in (None, "resnet50", "owner/resnet50"):
        advice = shared.ask(workload="cnn", model=model, device="T4")
        assert (advice["workload"]["model"], advice["device"]["name"][-2:]) == ("resnet50", "T4")
    for name, value, words in [
        ("device", "saved", "unknown device"),
        ("device", "saved.json", "never a file"),
        ("device", str(shared_folder / "T4"), "never a file"),
        ("device", shared.url, "never a file"),
        ("device", json.dumps(profile["devices"][0]), "never a file"),
        ("model", "mine", "unknown model"),
        ("model", str(shared_folder / "mine"), "never a file"),
    ]:
        assert_problem(shared.post("/v1/recommend", {"workload": "cnn", name: value}), 400, words)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8471", 200),
        ("[::1]:8471", 200),
        ("GPU1.lab.example", 200),
        ("other.example", 403),
        ("localhost.other.example", 403),
        ("127.0.0.1.other.example", 403),
    ],
)
def test_a_foreign_host_header_is_refused(shared, host, status):
    assert shared.get("/v1/status", {"Host": host}).status == status


@pytest.mark.parametrize(
    ("bound", "host", "accepted"),
    [
        ("0.0.0.0", "192.0.2.7:8471", True),
        ("0.0.0.0", socket.gethostname(), True),
        ("0.0.0.0", "other.example", False),
        ("127.0.0.1", "192.0.2.7:8471", False),
    ],
)
def test_beyond_loopback_any_address_is_a_host(bound, host, accepted):
    assert is_own_host(host.encode(), access_for(bound, "secret", ())) == accepted


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Referer": "http://other.example/page"},
    ],
)
def test_another_site_cannot_start_work(shared, headers):
    assert_problem(shared.get("/v1/recommend", headers, **SMALL), 403, "other sites")
    assert_problem(shared.get("/page/answer", headers, **SMALL), 403, "other sites")
    assert_problem(shared.post("/v1/probe", None, headers), 403, "other sites")
    assert shared.get("/", headers).status == 200
    assert shared.get("/v1/recommend", {"Origin": shared.url}, **SMALL).status == 200


def test_a_token_guards_everything_but_the_probes_and_the_empty_page(tmp_path):
    (tmp_path / "token").write_text("secret\r\n")
    with daemon("--token-file", tmp_path / "token") as service:
        for path in ("/v1/status", "/v1/profile", "/v1/recommend", "/metrics", "/openapi.json", *PAGE_ROUTES):
            assert_problem(service.get(path), 401, "token")
        assert service.get("/metrics", {"Authorization": "Bearer secre"}).status == 401
        assert service.get("/metrics", {"Authorization": "bearer secret"}).status == 200
        assert [fetch(service.port, "GET", path).status for path in ("/", "/livez")] == [200, 200]


def test_what_stops_it_starting_is_named(shared, tmp_path):
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "config.toml").write_text('[[workloads]]\nworkload = "gemm"\nshape = "8x8"')
    for flags, config, words in [
        (["--host", "0.0.0.0"], "", "a token is required"),
        (["--tls-key", tmp_path / "empty"], "", "--tls-key needs --tls-cert"),
        (["--token-file", tmp_path / "empty"], "", "one line of ASCII"),
        (["--port", shared.port], "", "already in use"),
        (["--port", 0], str(tmp_path / "config.toml"), "workload 1: the shape of gemm"),
    ]:
        finished = run_cli("serve", *flags, PRECADVISOR_CONFIG=config)
        assert (finished.returncode, finished.stderr.count("\n")) == (2, 1)
        assert words in finished.stderr
