"""Runs the daemon: its socket, its signals, and what it tells systemd."""

import logging
import os
import signal
import socket
import ssl
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import uvicorn
from starlette.types import ASGIApp

from precadvisor.api.config import load_config
from precadvisor.api.remote.hosts import is_loopback
from precadvisor.core.errors import BadInput
from precadvisor.core.reading import read_text
from precadvisor.core.units import quote
from precadvisor.daemon.app import make_app
from precadvisor.daemon.asking import standing_jobs
from precadvisor.daemon.connections import Connection, RareRepeats, TlsConnection
from precadvisor.daemon.guard import access_for
from precadvisor.daemon.service import Service

_TICKS_PER_WATCHDOG = 10  # uvicorn ticks ten times a second.
_LONGEST_TOKEN = 4096
_ACCEPTED_AT_ONCE = 8  # Each takes a file before it can be counted against the cap.
_BACKLOG = 2048


class Tls(NamedTuple):
    """The daemon's TLS options."""

    certificate: Path | None = None
    key: Path | None = None  # None if the certificate's file holds it too.
    elsewhere: bool = False  # A proxy, a mesh or a VPN encrypts the traffic.


def serve(
    host: str, port: int, token_file: Path | None, tls: Tls, names: Sequence[str], labels_file: Path | None
) -> None:
    """Check the options, then run the daemon until it gets SIGTERM or SIGINT."""
    token = _read_token(token_file)
    if token is None and not is_loopback(host):
        raise BadInput(
            f"other machines can reach {quote(host)}, so a token is required; "
            "give --token-file or set PRECADVISOR_TOKEN"
        )
    context = tls_context(host, tls)
    if labels_file and not os.access(labels_file.parent, os.W_OK):
        raise BadInput(f"cannot write the labels to {labels_file}: its folder is missing or read-only")
    logging.basicConfig(format="precadvisor: %(message)s")
    for name in ("uvicorn.error", "asyncio"):
        logging.getLogger(name).addFilter(RareRepeats())
    service = Service(standing_jobs(load_config()), labels_file)
    listener = listen(host, port)
    # uvicorn raises the signal again once it has stopped, which would make the exit status a failure.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    try:
        service.start()
        app = make_app(service, access_for(host, token, names))
        _Server(settings_for(app, context), service, "https" if context else "http").run([listener])
    finally:
        service.jobs.stop()


def tls_context(host: str, tls: Tls) -> ssl.SSLContext | None:
    """Return a TLS context with the certificate loaded, or None if the daemon may serve plain HTTP.

    Raises `BadInput` if other machines can reach `host` and nothing would encrypt the traffic.
    """
    if tls.certificate is None:
        if tls.key:
            raise BadInput("--tls-key needs --tls-cert")
        if tls.elsewhere or is_loopback(host):
            return None
        raise BadInput(
            f"other machines can reach {quote(host)}, so TLS is required; give --tls-cert and --tls-key, "
            "or --tls-elsewhere if a proxy, a service mesh or a VPN encrypts the traffic"
        )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    files = " and ".join(str(path) for path in (tls.certificate, tls.key) if path)
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(tls.certificate, tls.key, password="")
    except ssl.SSLError:
        raise BadInput(
            f"cannot use {files} for TLS: give a certificate and its own key, in PEM form, unencrypted"
        ) from None
    except OSError as error:
        raise BadInput(f"cannot use {files} for TLS: {error.strerror}") from None
    return context


def settings_for(app: ASGIApp, context: ssl.SSLContext | None = None) -> uvicorn.Config:
    """Return uvicorn's settings for the app, with TLS if a context is given."""
    protocol: Any = partial(TlsConnection, context) if context else Connection
    return uvicorn.Config(
        app,
        http=protocol,
        loop="asyncio",  # `TlsConnection` must start its handshake before the loop reads from the client.
        backlog=_ACCEPTED_AT_ONCE,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=3,
    )


def listen(host: str, port: int) -> socket.socket:
    """Open the listening socket, or raise `BadInput` with the cause."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError, ValueError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise BadInput(f"cannot listen on {quote(host)}, port {port}: {reason}") from None
    # Connections inherit it. Without it, each reply's body would wait for the header's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    """A uvicorn server that prints its address, notifies systemd and stops the job queue."""

    def __init__(self, settings: uvicorn.Config, service: Service, scheme: str) -> None:
        """Set up uvicorn's server for the service. `scheme`, such as "http", is for the first message."""
        super().__init__(settings)
        self._service, self._scheme = service, scheme

    async def startup(self, sockets: Any = None) -> None:
        """Start serving, print the address, and tell systemd that the daemon is ready."""
        await super().startup(sockets)
        sockets[0].listen(_BACKLOG)  # asyncio has one number for the kernel's queue and for its own batches.
        host, port = sockets[0].getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        print(f"precadvisor: serving on {self._scheme}://{address}:{port}", file=sys.stderr, flush=True)
        _tell_systemd("READY=1")

    async def on_tick(self, counter: int) -> bool:
        """Ping systemd's watchdog at intervals, and return whether uvicorn should exit."""
        if counter % _TICKS_PER_WATCHDOG == 0 and "WATCHDOG_USEC" in os.environ:
            _tell_systemd("WATCHDOG=1")
        return await super().on_tick(counter)

    async def shutdown(self, sockets: Any = None) -> None:
        """Tell systemd that the daemon is stopping, fail the unfinished jobs, and stop serving."""
        _tell_systemd("STOPPING=1")
        self._service.jobs.stop()  # First, so that those who wait for a measurement get their reply.
        await super().shutdown(sockets)


def _tell_systemd(state: str) -> None:
    """Send a state notification to systemd, if systemd started the daemon."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.setblocking(False)
            channel.sendto(state.encode(), "\0" + address[1:] if address.startswith("@") else address)


def _read_token(path: Path | None) -> str | None:
    """Return the bearer token from the file, or else from PRECADVISOR_TOKEN, or None if there is none."""
    source, token = "PRECADVISOR_TOKEN", os.environ.get("PRECADVISOR_TOKEN", "").strip()
    if path:
        try:
            with path.open("rb") as file:
                source, token = f"the token in {path}", read_text(file, 2 * _LONGEST_TOKEN, "a token").strip()
        except (OSError, BadInput) as error:
            raise BadInput(
                f"cannot read the token from {path}: {getattr(error, 'strerror', error)}"
            ) from None
    elif not token:
        return None
    if not (0 < len(token) < _LONGEST_TOKEN and token.isascii() and token.isprintable()):
        raise BadInput(f"{source} must be one line of ASCII, such as `openssl rand -hex 32` prints")
    return token
