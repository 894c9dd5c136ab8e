"""The HTTP client for a daemon. It uses no proxy and follows no redirect, so the token goes nowhere else."""

import json
import os
import socket
import ssl
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from precadvisor.advice.answer import Advice
from precadvisor.api.config import load_config
from precadvisor.api.handover import handover
from precadvisor.api.remote import LONGEST_TIMEOUT, DaemonUnavailable, can_travel, is_url, wire
from precadvisor.api.remote.hosts import is_loopback, may_receive_token, port_of
from precadvisor.core.devices import Device
from precadvisor.core.errors import BadInput
from precadvisor.core.plain import SCHEMA_VERSION
from precadvisor.core.reading import parse_json, read_bytes
from precadvisor.core.results import Finding, Profile
from precadvisor.core.units import describe_exception, printable, quote
from precadvisor.core.validation import validate
from precadvisor.workloads.question import Question

_PROMPT_SECONDS = 3.0  # To connect, or to give the status.
_GRACE_SECONDS = 10.0
LARGEST_REPLY = 32 * 2**20


class DaemonClient:
    """A client for the daemon at one URL."""

    def __init__(self, url: str) -> None:
        """Validate the URL, and decide whether its host may be sent the token. Nothing is sent yet."""
        self.url = url.rstrip("/")
        self.findings: tuple[Finding, ...] = ()  # From its status.
        self._devices: dict[str, Device] = {}
        if "@" in url:
            raise BadInput("a daemon's URL holds no password; put its token in PRECADVISOR_TOKEN")
        try:
            self._url_parts = urlsplit(self.url)
            plain = url.isascii() and url.isprintable() and not set(url) & set(" ?#")
            usable = is_url(url) and plain and self._url_parts.hostname and self._url_parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise BadInput(f"a daemon's URL is like http://127.0.0.1:8471, not {quote(url)}")
        self._host = self._url_parts.hostname or ""
        self._token = os.environ.get("PRECADVISOR_TOKEN", "").strip()
        config = load_config()
        # Setting PRECADVISOR_URL beside the token configures its host, but does not consent to plain HTTP.
        is_own = self.url == os.environ.get("PRECADVISOR_URL", "").strip().rstrip("/")
        encrypted = self._url_parts.scheme == "https"
        self._trusted = (is_own and encrypted) or may_receive_token(self._url_parts, config.token_hosts)
        self._tls = _tls_context(config.ca_path) if encrypted else None

    def advise(self, question: Question, *, own: bool = False) -> Advice:
        """Ask the daemon a question, and return its advice.

        With `own`, the daemon counts as this machine's whatever its address, so that `Advice.function` works.
        """
        if not can_travel(question):
            raise BadInput(
                "a daemon takes no sample, metric or model file; give --max-abs or a model's name, "
                "or ask about a profile saved with `precadvisor probe --device URL --json`"
            )
        self._read_status()  # A hung daemon is found out in seconds, not after the question's timeout.
        seconds = min(question.timeout, LONGEST_TIMEOUT) + _GRACE_SECONDS
        plain = self._request("POST", "/v1/recommend", seconds, wire.question_to_dict(question))
        answer = self._validate(wire.Answer, plain)
        if answer.device.id not in self._devices:
            self._read_status()
        advice: Advice = answer.to_advice(self._devices)
        here = own or is_loopback(self._host)
        return replace(advice, _handover=handover(question, by_daemon=True)) if here else advice

    def profile(self) -> Profile:
        """Return the daemon's stored profile."""
        self._read_status()
        return self._profile("GET", "/v1/profile")

    def probe(self, device: str | None) -> Profile:
        """Have the daemon measure one device again, or all of them, and return the profile."""
        self._read_status()
        return self._profile("POST", "/v1/probe" + (f"?{urlencode({'device': device})}" if device else ""))

    def _profile(self, method: str, path: str) -> Profile:
        """Send an HTTP request to the daemon, and parse its reply as a `Profile` of its devices."""
        from precadvisor.catalog.targets import parse_profile

        plain = self._request(method, path, LONGEST_TIMEOUT)
        with self._as_daemon_fault():
            return parse_profile(plain)

    def _read_status(self) -> None:
        """Fetch the daemon's devices and findings."""
        plain = self._request("GET", "/v1/status", _PROMPT_SECONDS)
        status = self._validate(wire.Status, plain)
        self._devices = {device.id: device for device in status.devices}
        self.findings = status.findings

    def _validate(self, reply_type: type, plain: object) -> Any:
        """Validate a reply as the given type, or raise `DaemonUnavailable`."""
        with self._as_daemon_fault():
            return validate(reply_type, plain)

    @contextmanager
    def _as_daemon_fault(self) -> Iterator[None]:
        """Turn a `BadInput` from reading a reply into `DaemonUnavailable`, since the daemon is at fault."""
        try:
            yield
        except BadInput as error:
            message = f"{self.url} does not answer as a precadvisor daemon does: {error}"
            raise DaemonUnavailable(message) from None

    def _request(self, method: str, path: str, seconds: float, body: object = None) -> Any:
        """Send a request and return the reply's JSON. An error status raises."""
        status, reply = self._exchange(method, path, seconds, body)
        if status == 401 and self._token and not self._trusted:
            raise DaemonUnavailable(self._why_token_withheld())
        with self._as_daemon_fault():
            plain = _sanitised(parse_json(reply))
        if status != 200:
            detail = printable(self._validate(wire.Problem, plain).detail[:1000])
            if status == 400:
                raise BadInput(f"{self.url} says: {detail}")
            raise DaemonUnavailable(f"{self.url} answered {status}: {detail}")
        if self._validate(wire.Versioned, plain).schema_version > SCHEMA_VERSION:
            raise DaemonUnavailable(f"{self.url} runs a newer precadvisor; upgrade this one")
        return plain

    def _why_token_withheld(self) -> str:
        """Explain why the token was not sent to this host, and how to allow it."""
        message = (
            f"{self.url} wants a token, but PRECADVISOR_TOKEN is sent only to hosts that you have listed"
        )
        if self._tls:
            return f'{message}; add "{self._url_parts.netloc}" to token_hosts in the config file'
        return (
            f"{message}; use https://, or if the network itself is encrypted, "
            f'add "http://{self._url_parts.netloc}" to token_hosts in the config file'
        )

    def _exchange(self, method: str, path: str, seconds: float, body: object) -> tuple[int, bytes]:
        """Send one HTTP request within a deadline, and return the status and the body."""
        headers = {"Content-Type": "application/json"}
        if self._token and self._trusted:
            if not (self._token.isascii() and self._token.isprintable()):
                raise BadInput("PRECADVISOR_TOKEN must be one line of ASCII")
            headers["Authorization"] = f"Bearer {self._token}"
        try:
            with closing(self._connection()) as connection:
                connection.connect()
                connection.sock.settimeout(seconds)
                sent = None if body is None else json.dumps(body)
                with _deadline(connection.sock, seconds):
                    connection.request(method, self._url_parts.path + path, sent, headers)
                    with connection.getresponse() as response, self._as_daemon_fault():
                        return response.status, read_bytes(response, LARGEST_REPLY, "a reply")
        except ssl.SSLCertVerificationError as error:
            raise DaemonUnavailable(
                f"{self.url} has a certificate that is not trusted ({error.verify_message.rstrip('.')}); "
                "it must name that host, and a private one must be in the config's ca_file"
            ) from None
        except (OSError, HTTPException, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or describe_exception(error)
            if isinstance(error, ConnectionResetError) and not self._tls:
                reason += "; if it serves TLS, use https://"
            raise DaemonUnavailable(f"{self.url} cannot be reached ({reason})") from None

    def _connection(self) -> HTTPConnection:
        """Create a connection to the host that was checked for the token.

        Given the URL itself, http.client might parse an unusual one differently.
        """
        port = port_of(self._url_parts)
        if self._tls:
            return HTTPSConnection(self._host, port, timeout=_PROMPT_SECONDS, context=self._tls)
        return HTTPConnection(self._host, port, timeout=_PROMPT_SECONDS)


@cache
def _tls_context(ca_path: Path | None) -> ssl.SSLContext:
    """Build a TLS context that trusts the system's authorities and those in the config's `ca_file`."""
    context = ssl.create_default_context()
    if ca_path:
        try:
            context.load_verify_locations(ca_path)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            if isinstance(error, ssl.SSLError):
                reason = "it holds no certificate in PEM form"
            raise BadInput(f"cannot use the config's ca_file {quote(str(ca_path))}: {reason}") from None
    return context


@contextmanager
def _deadline(channel: socket.socket, seconds: float) -> Iterator[None]:
    """Shut the socket down and raise `TimeoutError` if the block takes longer than `seconds`.

    A socket's own timeout restarts with each byte, so it never ends a reply that arrives slowly.
    """
    expired = threading.Event()

    def hang_up() -> None:
        expired.set()
        with suppress(OSError):
            socket.socket.shutdown(channel, socket.SHUT_RDWR)  # An SSLSocket's own would turn TLS off first.

    timer = threading.Timer(seconds, hang_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if expired.is_set():
            raise TimeoutError("timed out")


def _sanitised(value: Any) -> Any:
    """Return a copy of a parsed JSON value with unprintable characters, except newlines, turned into spaces.

    Raise `BadInput` if it holds NaN, infinity or a number too large for a float.
    """
    if isinstance(value, dict):
        return {_sanitised(key): _sanitised(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_sanitised, value))
    if isinstance(value, str) and not value.isprintable():
        return "".join(c if c.isprintable() or c == "\n" else " " for c in value)
    if isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
        raise BadInput(f"it holds the number {quote(value)}")
    return value
