"""The daemon's TLS, and the deployments that use it. Nothing here listens beyond loopback."""

import re
import shlex
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, closing
from http.client import HTTPSConnection

import pytest
import uvicorn
from fastapi import FastAPI

import precadvisor
from precadvisor.daemon import connections, server
from precadvisor.daemon.deploy import kubernetes_manifest, systemd_unit
from tests.cli.running import run
from tests.daemon.running import daemon, make_certificate, wait_for
from tests.daemon.test_connections import read_until_closed
from tests.optional import require_module

QUESTION = {"shape": 64, "libraries": "numpy", "effort": "estimate"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    make_certificate(folder)
    (folder / "token").write_text("secret")
    return folder


@pytest.fixture
def start(monkeypatch):
    """Gives a function that runs `serve` up to where it would listen, and returns what it printed."""

    def stop(host, port):
        raise precadvisor.BadInput(f"would listen on {host}")

    monkeypatch.setattr(server, "listen", stop)
    monkeypatch.setattr(server, "Service", lambda *_: None)
    monkeypatch.setattr(server.logging, "basicConfig", lambda **_: None)
    monkeypatch.setattr(server, "RareRepeats", server.logging.Filter)
    return lambda *flags: " ".join(run("serve", *map(str, flags))[2].split())


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.7", "gpu1.example"])
def test_beyond_loopback_it_needs_tls_or_the_flag(start, files, host):
    exposed = ["--host", host, "--token-file", files / "token"]
    assert "TLS is required" in start(*exposed)
    assert "would listen" in start(*exposed, "--tls-elsewhere")
    assert "would listen" in start(*exposed, "--tls-cert", files / "tls.crt", "--tls-key", files / "tls.key")
    assert "a token is required" in start("--host", host, "--tls-elsewhere")


def test_a_certificate_that_cannot_be_used_is_named(start, files, tmp_path):
    _, other_key = make_certificate(tmp_path)
    locked = tmp_path / "locked.key"
    command = [
        "openssl",
        "pkey",
        "-in",
        files / "tls.key",
        "-aes256",
        "-passout",
        "pass:word",
        "-out",
        locked,
    ]
    subprocess.run(command, check=True)
    for key in (other_key, locked, files / "token"):
        assert "its own key, in PEM form" in start("--tls-cert", files / "tls.crt", "--tls-key", key)
    assert "No such file" in start("--tls-cert", tmp_path / "absent")


@pytest.mark.parametrize("elsewhere", [False, True])
def test_the_units_command_starts_with_the_credentials_that_it_loads(start, files, tmp_path, elsewhere):
    unit = systemd_unit("0.0.0.0", 8471, tls_elsewhere=elsewhere).splitlines()
    for line in unit:
        if line.startswith("LoadCredential="):
            name, source = line.removeprefix("LoadCredential=").split(":")
            (tmp_path / name).write_bytes((files / source.removeprefix("/etc/precadvisor/")).read_bytes())
    [command] = [line for line in unit if line.startswith("ExecStart=")]
    flags = [word.replace("${CREDENTIALS_DIRECTORY}", str(tmp_path)) for word in shlex.split(command)[4:]]
    assert "would listen on 0.0.0.0" in start(*flags)
    assert ("--tls-cert" in flags) != elsewhere


@pytest.mark.parametrize(("elsewhere", "scheme"), [(False, "HTTPS"), (True, "HTTP")])
def test_the_daemonsets_command_starts_with_what_it_mounts(start, files, elsewhere, scheme):
    require_module("yaml")
    import yaml

    pod = yaml.safe_load(kubernetes_manifest("image", 8471, tls_elsewhere=elsewhere))["spec"]["template"][
        "spec"
    ]
    [container] = pod["containers"]
    mounted = "|".join(mount["mountPath"] for mount in container["volumeMounts"])
    flags = [re.sub(f"=({mounted})/", lambda _: f"={files}/", flag) for flag in container["args"]]
    assert "would listen on 0.0.0.0" in start(*flags)
    assert [volume["name"] for volume in pod["volumes"]] == [m["name"] for m in container["volumeMounts"]]
    assert {container[name]["httpGet"]["scheme"] for name in container if name.endswith("Probe")} == {scheme}


def test_a_client_trusts_a_private_certificate_only_when_configured(files, monkeypatch):
    def configure(name):
        (files / f"{name}.toml").write_text(f'ca_file = "{name}"')
        monkeypatch.setenv("PRECADVISOR_CONFIG", str(files / f"{name}.toml"))

    monkeypatch.setenv("PRECADVISOR_TOKEN", "secret")
    with daemon("--tls-cert", files / "tls.crt", "--tls-key", files / "tls.key") as service:
        url = f"https://127.0.0.1:{service.port}"
        assert f"serving on {url}" in service.log.read_text()
        with pytest.raises(precadvisor.Error, match=r"not trusted .*ca_file"):
            precadvisor.recommend("elementwise", device=url, **QUESTION)
        with pytest.raises(precadvisor.Error, match="if it serves TLS, use https://"):
            precadvisor.recommend("elementwise", device=service.url, **QUESTION)
        for name, words in [("absent", "No such file"), ("token", "no certificate in PEM form")]:
            configure(name)
            with pytest.raises(precadvisor.BadInput, match=f"ca_file .*{words}"):
                precadvisor.recommend("elementwise", device=url, **QUESTION)
        configure("tls.crt")
        assert precadvisor.recommend("elementwise", device=url, **QUESTION).library == "numpy"
        service.process.terminate()
        assert service.process.wait(20) == 0


@pytest.fixture
def running(files):
    app = FastAPI()
    app.get("/")(lambda: "x" * 2**20)
    context = server.tls_context("127.0.0.1", server.Tls(files / "tls.crt", files / "tls.key"))
    listener, running = server.listen("127.0.0.1", 0), uvicorn.Server(server.settings_for(app, context))
    running.address = listener.getsockname()
    thread = threading.Thread(target=running.run, args=([listener],))
    thread.start()
    yield running
    running.should_exit = True
    thread.join()


def test_a_client_that_never_shakes_hands_is_timed_out(running, monkeypatch):
    monkeypatch.setattr(connections, "REQUEST_SECONDS", 0.2)
    with socket.create_connection(running.address, timeout=20) as silent:
        assert read_until_closed(silent) == b""
    wait_for(lambda: not running.server_state.connections)


def test_unfinished_handshakes_count_against_the_cap(running, files, monkeypatch):
    monkeypatch.setattr(connections, "REQUEST_SECONDS", 600)
    monkeypatch.setattr(connections, "most_connections", lambda: 2)
    context = ssl.create_default_context(cafile=files / "tls.crt")
    with ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection(running.address, timeout=20)) for _ in range(5)
        ]
        assert [read_until_closed(client) for client in silent[:3]] == [b""] * 3
        link = stack.enter_context(closing(HTTPSConnection(*running.address, timeout=20, context=context)))
        for _ in range(2):
            link.request("GET", "/")
            assert len(link.getresponse().read()) == 2**20 + 2
    wait_for(lambda: not running.server_state.connections)
