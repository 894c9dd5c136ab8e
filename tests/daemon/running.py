"""Real daemons on loopback, for tests and benchmarks."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import psutil

from tests.optional import require

ROOT = Path(__file__).parents[2]
SMALL = {"workload": "elementwise", "shape": "4096", "library": "numpy", "precision": "fp32"}


class Reply(NamedTuple):
    status: int
    headers: Any
    text: str

    @property
    def json(self):
        return json.loads(self.text)


def fetch(port, method, path, body=None, headers=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=90)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())


def wait_for(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.02)
    return outcome


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def program(folder, name):
    path = ROOT / ".emulators" / folder / "bin" / name
    require(path.exists(), f"{name}, which .ci/services installs")
    return path


def make_certificate(folder, names="IP:127.0.0.1"):
    """Write a self-signed tls.crt and its tls.key, and return their paths."""
    require(shutil.which("openssl"), "openssl")
    certificate, key = folder / "tls.crt", folder / "tls.key"
    request = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName={names}"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return certificate, key


def run_cli(*arguments, **variables):
    command = [sys.executable, "-m", "precadvisor", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=90)


@contextmanager
def background(command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Daemon:
    def __init__(self, process, port, token, log):
        self.log = log
        self.process, self.port, self.url = process, port, f"http://127.0.0.1:{port}"
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def get(self, path, headers=None, **query):
        target = f"{path}?{urlencode(query, doseq=True)}" if query else path
        return fetch(self.port, "GET", target, None, self._headers | (headers or {}))

    def post(self, path, body=None, headers=None):
        sent = json.dumps(body) if isinstance(body, dict) else body
        return fetch(self.port, "POST", path, sent, self._headers | (headers or {}))

    def ask(self, **question):
        reply = self.post("/v1/recommend", question)
        assert reply.status == 200, reply.text
        return reply.json

    def status(self):
        return self.get("/v1/status").json

    def warnings(self):
        return {finding["rule"]: finding["message"] for finding in self.status()["findings"]}

    def settle(self, advice=0):
        """Waits until it knows its devices and has that many standing answers, and is idle."""

        def settled():
            status = self.status()
            idle = status["ready"] and not (status["measuring"] or status["queued"])
            return idle and len(status["advice"]) >= advice and status

        return wait_for(settled)

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def change(self, **variables):
        self.process.stdin.write("".join(f"{name}={value}\n" for name, value in variables.items()).encode())
        self.process.stdin.flush()


@contextmanager
def daemon(*flags, module="tests.daemon.launch", cwd=ROOT, open_files=None, **variables):
    """`module="precadvisor"` runs the command exactly as users do."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-m", module, "serve", "--port", "0", *flags]
    if open_files:
        command = ["sh", "-c", f'ulimit -n {open_files} && exec "$@"', "sh", *command]
    with (
        tempfile.NamedTemporaryFile() as log,
        background(command, env=environment, cwd=cwd, stdin=subprocess.PIPE, stderr=log) as process,
    ):

        def port():
            text = Path(log.name).read_text()
            assert process.poll() is None, text
            return re.search(r"serving on https?://\S+:(\d+)\n", text)

        yield Daemon(process, int(wait_for(port)[1]), environment.get("PRECADVISOR_TOKEN"), Path(log.name))
        assert "Traceback" not in (text := Path(log.name).read_text()), text
