import asyncio
import os
import socket
import threading
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
import uvicorn
from fastapi import FastAPI, Request, Response

from precadvisor.daemon import answers, connections
from precadvisor.daemon.jobs import Overloaded, QueuedJob
from precadvisor.daemon.server import listen, settings_for
from tests.daemon.running import daemon, fetch, wait_for
from tests.optional import require

PATIENCE = 0.3
HEAD = b"POST /echo HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n"


@pytest.fixture
def server(monkeypatch):
    """The daemon's server settings, around routes whose time the test controls."""
    monkeypatch.setattr(connections, "REQUEST_SECONDS", PATIENCE)
    app, begun, release = FastAPI(), threading.Event(), threading.Event()

    @app.post("/echo")
    async def echo(request: Request):
        return Response(await request.body())

    @app.get("/large")
    async def large():
        return Response(bytes(2**23))

    @app.get("/slow")
    def slow():
        begun.set()
        return release.wait(60)

    listener, running = listen("127.0.0.1", 0), uvicorn.Server(settings_for(app))
    thread = threading.Thread(target=running.run, args=([listener],))
    thread.start()
    with ExitStack() as stack:

        def connect(sent=b""):
            client = stack.enter_context(socket.create_connection(listener.getsockname(), timeout=4))
            client.sendall(sent)
            return client

        yield SimpleNamespace(connect=connect, begun=begun, release=release, state=running.server_state)
    release.set()
    running.should_exit = True
    thread.join()


def read_until_closed(client):
    received = b""
    with suppress(ConnectionError):
        while chunk := client.recv(65536):
            received += chunk
    return received


@pytest.mark.parametrize("sent", [b"", HEAD[:30], HEAD + b"{"], ids=["silent", "half a head", "half a body"])
def test_an_unfinished_request_is_timed_out(server, sent):
    assert read_until_closed(server.connect(sent)) == b""


def test_a_reply_starts_the_clock_again(server):
    client = server.connect(HEAD + bytes(1000))
    assert client.recv(12) == b"HTTP/1.1 200"
    client.sendall(HEAD[:30])
    assert b"HTTP" not in read_until_closed(client)


def test_sending_a_byte_now_and_then_buys_no_time(server):
    client = server.connect(HEAD)

    def refused():
        try:
            client.sendall(b" ")
        except ConnectionError:
            return True

    wait_for(refused, seconds=4)


def test_a_client_that_does_not_read_is_dropped(server):
    client = server.connect(b"GET /large HTTP/1.1\r\nHost: localhost\r\n\r\n" * 4)
    assert client.recv(12) == b"HTTP/1.1 200"
    wait_for(lambda: not server.state.connections, seconds=4)


def test_a_long_measurement_outlasts_the_timeout_and_the_cap(server, monkeypatch):
    monkeypatch.setattr(connections, "most_connections", lambda: 2)
    waiting = server.connect(b"GET /slow HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert server.begun.wait(10)
    for idle in [server.connect() for _ in range(4)]:
        assert read_until_closed(idle) == b""
    server.release.set()
    assert read_until_closed(waiting).endswith(b"\r\n\r\ntrue")


def test_those_who_wait_for_answers_leave_room_for_health_checks(monkeypatch):
    monkeypatch.setattr(answers, "most_connections", lambda: 4)
    measured = Future()
    asked = answers.Answers(SimpleNamespace(submit=lambda job: measured))

    def ask():
        return asked.get("one question", lambda: QueuedJob("key", "title", print, 5, refresh=True))

    async def scenario():
        waiting = [asyncio.create_task(ask()) for _ in range(2)]
        await asyncio.sleep(0)
        with pytest.raises(Overloaded, match="2 clients"):
            await ask()
        measured.set_result(SimpleNamespace(to_dict=dict))
        return [*await asyncio.gather(*waiting), await ask()]

    assert asyncio.run(scenario()) == [b"{}"] * 3


def test_more_connections_than_files_stop_nothing_and_log_little():
    require(os.name == "posix", "ulimit")
    with daemon(open_files=256) as service, ExitStack() as stack:
        for sent in [b""] * 300 + [b"not HTTP\r\n\r\n"] * 50:
            stack.enter_context(socket.create_connection(("127.0.0.1", service.port))).sendall(sent)
        assert service.get("/livez").status == 200
        assert service.log.read_text().splitlines()[1:] == [
            "precadvisor: over 128 connections are open, so those idle for longest are being closed",
            "precadvisor: Invalid HTTP request received.",
        ]


@pytest.mark.parametrize("path", ["/livez", "/readyz"])
def test_head_works_on_the_health_routes(shared, path):
    reply = fetch(shared.port, "HEAD", path)
    assert (reply.status, int(reply.headers["Content-Length"])) == (200, len(shared.get(path).text))
