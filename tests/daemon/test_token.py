"""Where the bearer token goes. Every connection ends at a server of the test's own, on loopback."""

import json
import socket
import ssl
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import precadvisor
from tests.daemon.running import make_certificate

NAMES = "IP:127.0.0.1,IP:192.0.2.7,DNS:gpu1.example,DNS:a.lab.example,DNS:otherlab.example"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"), NAMES)


@pytest.fixture
def network(monkeypatch, tmp_path, certificate):
    """Replaces the network: ports 443 and 8443 of any host are a TLS server here, and others a plain one."""
    state = SimpleNamespace(dialled=[], heard=[], status=401)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.heard.append(self.headers["Authorization"])
            self.send_response(state.status)
            self.send_header("Location", "http://elsewhere.example/v1/status")
            self.end_headers()
            self.wfile.write(b'{"detail": "refused"}')

    def dial(address, timeout, source=None):
        state.dialled.append(address[0])
        channel = socket.socket()
        channel.settimeout(timeout)
        channel.connect((secure if address[1] in (443, 8443) else plain).server_address)
        return channel

    def configure(*hosts):
        text = f"token_hosts = {json.dumps(hosts)}\nca_file = {json.dumps(str(certificate[0]))}"
        (tmp_path / "config.toml").write_text(text)
        monkeypatch.setenv("PRECADVISOR_CONFIG", str(tmp_path / "config.toml"))

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(*certificate)
    with ExitStack() as stack:
        plain, secure = (stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) for _ in "ab")
        secure.socket = context.wrap_socket(secure.socket, server_side=True)
        for server in (plain, secure):
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
        monkeypatch.setattr(socket, "create_connection", dial)
        monkeypatch.setenv("PRECADVISOR_TOKEN", "secret")
        state.configure = configure
        yield state


def refusal(url):
    with pytest.raises(precadvisor.Error) as raised:
        precadvisor.recommend("gemm", device=url)
    return str(raised.value)


@pytest.mark.parametrize("url", ["http://gpu1.example:8471", "http://192.0.2.7", "http://localhost.example"])
def test_by_default_the_token_stays_on_this_machine(network, url):
    assert f'add "{url}" to token_hosts' in refusal(url)
    assert network.heard == [None]


@pytest.mark.parametrize(
    ("hosts", "url", "sent"),
    [
        ([], "http://localhost:8471", True),
        ([], "http://[::1]", True),
        ([], "https://127.0.0.1", True),
        ([], "https://gpu1.example", False),
        (["GPU1.example"], "https://gpu1.EXAMPLE:8443", True),
        (["gpu1.example"], "http://gpu1.example", False),
        (["http://gpu1.example"], "http://gpu1.example:8471", True),
        (["http://gpu1.example"], "http://gpu1.example.other.example", False),
        (["https://gpu1.example:443/"], "https://gpu1.example", True),
        (["gpu1.example:443"], "https://gpu1.example:8443", False),
        (["*.lab.example"], "https://a.lab.example", True),
        (["*.lab.example"], "https://otherlab.example", False),
        (["192.0.2.7"], "https://192.0.2.7", True),
        (["http://[2001:db8::7]:8471"], "http://[2001:db8::7]:8471", True),
    ],
)
def test_the_token_goes_to_loopback_and_to_listed_hosts(network, hosts, url, sent):
    network.configure(*hosts)
    assert ("token_hosts" in refusal(url)) != sent
    assert network.heard == ["Bearer secret" if sent else None]


def test_a_listed_host_with_another_hosts_certificate_hears_nothing(network):
    network.configure("gpu2.example")
    assert "certificate that is not trusted" in refusal("https://gpu2.example")
    assert network.heard == []


@pytest.mark.parametrize(("scheme", "heard"), [("https", "Bearer secret"), ("http", None)])
def test_the_users_own_daemon_gets_the_token_only_over_tls(network, monkeypatch, scheme, heard):
    network.configure()
    monkeypatch.setenv("PRECADVISOR_URL", f"{scheme}://gpu1.example/")
    advice = precadvisor.recommend("elementwise", shape=64, libraries="numpy", effort="estimate")
    refusal("https://a.lab.example")
    assert (advice.findings[-1].rule, network.heard) == ("daemon-unavailable", [heard, None])


def test_each_machine_of_a_fleet_is_judged_alone(network):
    network.configure("gpu1.example")
    comparison = precadvisor.compare("gemm", devices=["https://gpu1.example", "https://a.lab.example"])
    assert sorted(network.heard, key=str) == ["Bearer secret", None]
    assert 'add "a.lab.example" to token_hosts' in comparison.findings[1].message


def test_neither_a_proxy_nor_a_redirect_gets_the_token(network, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, "http://proxy.example:3128")
    network.status = 307
    assert "answered 307" in refusal("http://localhost:8471")
    assert network.dialled == ["localhost"]
