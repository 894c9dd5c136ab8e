"""Keeps clients that connect and then send nothing, or half a request, from using up the daemon's files."""

import asyncio
import logging
import os
import ssl
import sys
import time
from typing import Any, ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

REQUEST_SECONDS = 10.0
_MOST_CONNECTIONS = 4096
_REPEAT_SECONDS = 600
_log = logging.getLogger("uvicorn.error")


def most_connections() -> int:
    """Return the limit on open connections: half of the files that the process may open.

    The other half is for the store and the workers.
    """
    files = -1 if sys.platform == "win32" else os.sysconf("SC_OPEN_MAX")
    return min(files // 2, _MOST_CONNECTIONS) if files > 0 else _MOST_CONNECTIONS


class Connection(H11Protocol):
    """An HTTP connection that is closed when its client is silent for too long.

    uvicorn times a connection out only after a reply, and any byte from the client stops that timer. Here the
    timer runs whenever it is the client's turn, and never while the daemon works on its request.
    """

    _deadlines: ClassVar[dict["Connection", asyncio.TimerHandle]] = {}  # The longest wait comes first.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Start the idle timer. If too many connections are open, close the one idle for longest."""
        super().connection_made(transport)
        self._update_timer()
        if len(self.connections) > (most := most_connections()):
            _log.warning("over %d connections are open, so those idle for longest are being closed", most)
            next(iter(self._deadlines))._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        """Clean up the closed connection, and cancel its idle timer."""
        super().connection_lost(exc)
        self._stop_timer()

    def data_received(self, data: bytes) -> None:
        """Parse the bytes, then stop the idle timer if the request is complete, or else keep it running."""
        super().data_received(data)
        self._update_timer()

    def on_response_complete(self) -> None:
        """Restart the idle timer for the client's next request."""
        super().on_response_complete()
        self._stop_timer()
        self._update_timer()

    def pause_writing(self) -> None:
        """Pause writing and run the idle timer, as the client has stopped reading."""
        super().pause_writing()
        self._update_timer()

    def resume_writing(self) -> None:
        """Resume writing, and stop the idle timer if a response is still under way."""
        super().resume_writing()
        self._update_timer()

    def _update_timer(self) -> None:
        """Run the idle timer while waiting for the client to send or read, and stop it otherwise."""
        answering = self.cycle and not self.cycle.more_body and not self.cycle.response_complete
        if answering and not self.flow.write_paused:
            self._stop_timer()
        elif self in self.connections and self not in self._deadlines:
            self._deadlines[self] = self.loop.call_later(REQUEST_SECONDS, self._drop)

    def _stop_timer(self) -> None:
        """Cancel this connection's idle deadline, if it has one."""
        if deadline := self._deadlines.pop(self, None):
            deadline.cancel()

    def _drop(self) -> None:
        """Close the connection at once."""
        self._stop_timer()
        self.connections.discard(self)  # At once, so that one arrival closes one connection.
        self.transport.abort()  # `close` would wait for a client that does not read.


class TlsConnection(Connection):
    """A connection that does its own handshake, so that the timer and the limit cover the handshake too.

    With uvicorn's TLS a protocol hears of a client only afterwards, so silent ones would go uncounted.
    """

    def __init__(self, context: ssl.SSLContext, **settings: Any) -> None:
        """Set up an HTTP connection that will do its TLS handshake with this context."""
        super().__init__(**settings)
        self._tls_context = context
        self._early: bytes | None = b""  # What was decrypted before `start_tls` returned. None after that.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Register the connection, and start its TLS handshake in a task."""
        super().connection_made(transport)
        self._handshake = self.loop.create_task(self._start_tls())

    def data_received(self, data: bytes) -> None:
        """Parse the bytes, or buffer them if the handshake has not yet completed."""
        if self._early is None:
            super().data_received(data)
        else:
            self._early += data

    async def _start_tls(self) -> None:
        """Do the TLS handshake, then pass on any data that arrived during it."""
        encrypted = None
        if not self.transport.is_closing():
            try:
                encrypted = await self.loop.start_tls(
                    self.transport, self, self._tls_context, server_side=True
                )
            except OSError:
                _log.warning(
                    "a TLS handshake failed: a client used http://, or does not trust the certificate"
                )
        if encrypted is None or self.transport.is_closing():
            self._drop()
            return
        super().connection_made(encrypted)
        early, self._early = self._early, None
        if early:
            self.data_received(early)


class RareRepeats(logging.Filter):
    """A log filter that passes each distinct message once in ten minutes, as any client can cause them."""

    def __init__(self) -> None:
        """Start with no log messages remembered."""
        super().__init__()
        self._logged: dict[object, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        """Return False if the same message and exception type were logged in the last ten minutes."""
        now = time.monotonic()
        self._logged = {kind: then for kind, then in self._logged.items() if now - then < _REPEAT_SECONDS}
        kind = str(record.msg).partition("\n")[0], record.exc_info and record.exc_info[0]
        if kind in self._logged:
            return False
        self._logged[kind] = now
        return True
