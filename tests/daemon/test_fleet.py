"""The daemon against what operators run: Prometheus, systemd, Kubernetes and node-feature-discovery."""

import json
import os
import shutil
import ssl
import subprocess
from contextlib import closing, suppress
from datetime import datetime, timezone
from http.client import HTTPSConnection
from urllib.parse import urlencode

import pytest
from prometheus_client.parser import text_string_to_metric_families

import precadvisor
from precadvisor.cli import service as commands
from precadvisor.daemon.deploy import kubernetes_manifest, systemd_unit
from precadvisor.daemon.labels import labels_of, write_labels
from tests.daemon.running import (
    background,
    daemon,
    fetch,
    free_port,
    make_certificate,
    program,
    run_cli,
    wait_for,
)
from tests.fakes.gpu import FakeGpu
from tests.optional import require, require_module

PREFIX = "feature.node.kubernetes.io/precadvisor."


def short(labels):
    return {name.removeprefix(PREFIX): value for name, value in labels.items()}


def test_promtool_finds_nothing_and_a_name_stays_text(shared):
    shared.get("/no/such/route")
    text = shared.get("/metrics").text
    command = [program("prometheus", "promtool"), "check", "metrics"]
    checked = subprocess.run(command, input=text, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
    samples = {family.name: family.samples for family in text_string_to_metric_families(text)}
    assert samples["precadvisor_device_info"][1].labels["name"] == shared.gpu_name
    assert samples["precadvisor_device_clock_hertz"][-1].value == 1.2e9
    assert samples["precadvisor_advice_seconds"][0].labels["evidence"] == "measured"
    assert "/no/such/route" not in text


def test_prometheus_scrapes_and_compare_asks_three_daemons(shared, tmp_path):
    port, server = free_port(), program("prometheus", "prometheus")

    def query(expression):
        with suppress(OSError, ValueError):
            return fetch(port, "GET", f"/api/v1/query?{urlencode({'query': expression})}").json["data"][
                "result"
            ]

    with daemon(PRECADVISOR_TOKEN="secret") as second, daemon(PRECADVISOR_TOKEN="secret") as third:
        fleet = [shared, second, third]
        job = {
            "job_name": "precadvisor",
            "authorization": {"credentials": "secret"},
            "static_configs": [{"targets": [f"127.0.0.1:{each.port}" for each in fleet]}],
        }
        settings = tmp_path / "prometheus.yml"
        settings.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
        flags = [f"--config.file={settings}", f"--storage.tsdb.path={tmp_path / 'data'}"]
        with background([server, *flags, f"--web.listen-address=127.0.0.1:{port}"]):
            peaks = 'max by (instance) (precadvisor_peak_operations_per_second{precision="fp32"}) > 1e8'
            wait_for(lambda: len(query(peaks) or ()) == 3)
            assert len(query("up == 1")) == 3
            assert query('precadvisor_device_info{kind="gpu"}')[0]["metric"]["name"] == shared.gpu_name

        devices = [f"--device={each.url}" for each in fleet]
        printed = run_cli(
            "compare", "--workload=gemm", "--effort=estimate", *devices, PRECADVISOR_TOKEN="secret"
        )
    assert "(2 machines)" in printed.stdout
    assert f"At {second.url} and {third.url}." in printed.stdout


@pytest.mark.parametrize(
    "flags", [[], ["--host", "0.0.0.0", "--port", "9000"], ["--host", "0.0.0.0", "--tls-elsewhere"]]
)
def test_systemd_accepts_the_unit(tmp_path, flags):
    require(shutil.which("systemd-analyze"), "systemd-analyze")

    def verify(unit):
        (tmp_path / "precadvisor.service").write_text(unit)
        command = ["systemd-analyze", "verify", tmp_path / "precadvisor.service"]
        checked = subprocess.run(command, capture_output=True, text=True)
        return checked.returncode, checked.stdout + checked.stderr

    unit = run_cli("service", "systemd", *flags).stdout
    assert verify(unit) == (0, "")
    assert "Type=notify\n" in unit
    assert ("LoadCredential" in unit) == bool(flags)
    assert "WatchdogSpan" in verify(unit.replace("WatchdogSec", "WatchdogSpan"))[1]

    python = tmp_path / "100% my python"
    python.symlink_to(shutil.which("true"))
    assert verify(systemd_unit("::1", 8471, str(python))) == (0, "")


def test_the_unit_may_load_code_from_its_cache():
    settings = dict(
        line.split("=", 1) for line in systemd_unit("localhost", 8471).splitlines() if "=" in line
    )
    mount = f"%C/private/{settings['CacheDirectory']}"
    assert mount in [path.removeprefix("-") for path in settings["ExecPaths"].split()]


@pytest.mark.parametrize("present", [["video", "render"], ["video"], []])
def test_the_unit_joins_those_groups_of_a_gpu_that_exist(monkeypatch, present):
    require_module("grp")
    monkeypatch.setattr("grp.getgrnam", dict.fromkeys([*present, "audio"]).__getitem__)
    assert f"\nSupplementaryGroups={' '.join(present)}\n" in systemd_unit("localhost", 8471)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({}, "nvidia"), ({"runtime_class": "nvidia-cdi"}, "nvidia-cdi"), ({"runtime_class": "none"}, "absent")],
)
def test_the_runtime_class_is_optional(capsys, flags, expected):
    require_module("yaml")
    import yaml

    commands.kubernetes(**flags)
    pod = yaml.safe_load(capsys.readouterr().out)["spec"]["template"]["spec"]
    assert pod.get("runtimeClassName", "absent") == expected


def test_text_cannot_add_lines_to_a_unit_or_a_manifest():
    with pytest.raises(precadvisor.BadInput, match="address or a name"):
        systemd_unit("localhost\nUser=root", 8471)
    with pytest.raises(precadvisor.BadInput, match="an image is named"):
        kubernetes_manifest('image"\n  privileged: true', 8471)
    with pytest.raises(precadvisor.BadInput, match="a runtime class is named"):
        kubernetes_manifest("image", 8471, "nvidia\n      hostPID: true")


def test_the_daemonset_has_probes_and_asks_for_no_gpu():
    require_module("yaml")
    import yaml

    manifest = yaml.safe_load(run_cli("service", "kubernetes", "--image", "own/image:1", "--port", 90).stdout)
    [container] = manifest["spec"]["template"]["spec"]["containers"]
    assert (container["image"], container["ports"][0]["containerPort"]) == ("own/image:1", 90)
    assert {name for amounts in container["resources"].values() for name in amounts} == {"cpu", "memory"}
    probes = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("liveness", "readiness")]
    assert probes == ["/livez", "/readyz"]
    flags = run_cli("serve", "--help").stdout
    assert all(argument.partition("=")[0] in flags for argument in container["args"])


@pytest.fixture
def kubernetes(tmp_path):
    """Gives a function that posts to a real API server. It has no nodes, so nothing is ever run."""
    etcd, api_server = program("kubernetes", "etcd"), program("kubernetes", "kube-apiserver")
    clients, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    (certificate, key), tokens = make_certificate(tmp_path), tmp_path / "tokens.csv"
    tokens.write_text("secret,tester,1,system:masters\n")
    store_flags = f"""--listen-client-urls={clients} --advertise-client-urls={clients} --unsafe-no-fsync
        --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"""
    flags = f"""--etcd-servers={clients} --bind-address=127.0.0.1 --secure-port={port}
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --token-auth-file={tokens}
        --tls-cert-file={certificate} --tls-private-key-file={key} --cert-dir={tmp_path}
        --service-account-key-file={certificate} --service-account-signing-key-file={key}
        --service-account-issuer=https://127.0.0.1"""

    def post(path, body):
        context = ssl.create_default_context(cafile=certificate)
        with (
            suppress(OSError),
            closing(HTTPSConnection("127.0.0.1", port, timeout=30, context=context)) as link,
        ):
            headers = {"Authorization": "Bearer secret", "Content-Type": "application/yaml"}
            link.request("POST", f"{path}?fieldValidation=Strict&dryRun=All", body, headers)
            response = link.getresponse()
            return response.status, response.headers["Warning"], response.read().decode()
        return None, None, ""

    with (
        background([etcd, f"--data-dir={tmp_path / 'etcd'}", *store_flags.split()]),
        background([api_server, *flags.split()]),
    ):
        account = json.dumps({"metadata": {"name": "ready"}})
        wait_for(lambda: post("/api/v1/namespaces/default/serviceaccounts", account)[0] == 201)
        yield post


def test_a_real_api_server_accepts_the_manifest_and_the_labels(kubernetes):
    manifest, path = kubernetes_manifest("own/image:1", 8471), "/apis/apps/v1/namespaces/default/daemonsets"
    status, warning, reply = kubernetes(path, manifest)
    assert (status, warning) == (201, None), reply
    assert kubernetes(path, kubernetes_manifest("own/image:1", 8471, tls_elsewhere=True))[:2] == (201, None)
    assert kubernetes(path, manifest.replace("livenessProbe", "livelinessProbe"))[0] == 400
    labels = labels_of(precadvisor.recommend("gemm", device="A100"))
    assert kubernetes("/api/v1/nodes", json.dumps({"metadata": {"name": "a", "labels": labels}}))[0] == 201


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("GTX 1050", {"fast-fp16": "false", "tensor-cores": "false", "gemm-precision": "fp32"}),
        ("A100", {"fast-fp16": "true", "tensor-bf16": "true", "tensor-fp8": None, "gemm-precision": "fp16"}),
    ],
)
def test_labels_say_what_a_gpu_can_do(device, expected):
    labels = short(labels_of(precadvisor.recommend("gemm", shape=(4096,) * 3, device=device)))
    assert {name: labels.get(name) for name in expected} == expected
    assert labels["gemm-evidence"] != "measured"


def test_labels_replace_the_file_whole_or_not_at_all(tmp_path, monkeypatch):
    path = tmp_path / "precadvisor"
    write_labels(path, {"a": "old"})
    with path.open() as reader:
        write_labels(path, {"a": "new"})
        assert (reader.read(), path.read_text()) == ("a=old\n", "a=new\n")

    def fail(source, target):
        assert os.path.basename(source).startswith(".")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    with pytest.raises(precadvisor.BadInput, match="No space left"):
        write_labels(path, {"a": "newer"})
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "a=new\n")


def test_the_command_and_the_daemon_write_the_same_labels(tmp_path):
    busy = FakeGpu(rival_percent=90).environment()
    with daemon("--labels-file", tmp_path / "kept", **busy):
        printed = json.loads(run_cli("labels", "--output", tmp_path / "once", "--json", **busy).stdout)
        wait_for((tmp_path / "kept").exists)
    expiry, *lines = (tmp_path / "kept").read_text().splitlines()
    assert lines == (tmp_path / "once").read_text().splitlines()
    assert dict(line.split("=") for line in lines) == printed["labels"]
    assert short(printed["labels"])["tensor-fp8"] == "true"
    assert datetime.strptime(expiry, "# +expiry-time=%Y-%m-%dT%H:%M:%S%z") > datetime.now(timezone.utc)
