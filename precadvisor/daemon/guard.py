"""Checks each request's host, origin, token and size before any route runs."""

import hmac
import ipaddress
import json
import socket
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from http import HTTPStatus
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from precadvisor.api.remote.hosts import is_loopback
from precadvisor.core.units import quote

LARGEST_BODY = 64 * 1024
BODY_TOO_LARGE = f"a body may have at most {LARGEST_BODY // 1024} KiB"
PROBLEM_TYPE = "application/problem+json"
_OPEN_PATHS = ("/", "/livez", "/readyz")  # They tell nothing about the machine, and start no work.


class Access(NamedTuple):
    """The token that clients must send, and the host names that they may use."""

    token: str | None = None
    hosts: tuple[str, ...] = ("localhost",)  # Patterns for the names that the daemon goes by.
    any_address: bool = False


def access_for(host: str, token: str | None, names: Sequence[str]) -> Access:
    """Return the access rules for a daemon that listens on `host` and also goes by `names`."""
    own = () if is_loopback(host) else (host, socket.gethostname())
    return Access(token, tuple(name.lower() for name in ("localhost", *own, *names)), bool(own))


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """Return an error response as an RFC 9457 problem document."""
    document = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    return Response(json.dumps(document), status, headers, PROBLEM_TYPE)


class Guard:
    """ASGI middleware that refuses unauthorised requests, and counts responses by route and status.

    It is plain ASGI, since Starlette's own middleware would take longer than a stored answer does.
    """

    def __init__(
        self, app: ASGIApp, access: Access, routes: Collection[str], counts: Counter[tuple[str, int]]
    ):
        """Wrap an ASGI app with the access rules. `counts` will tally responses by route and status."""
        self.app, self._access, self._routes, self._counts = app, access, routes, counts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass an HTTP request to the app, or refuse it if it is not allowed, and count the response."""
        route = scope["path"] if scope["path"] in self._routes else "other"

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._counts[route, message["status"]] += 1
            await send(message)

        await (self._refusal(route, dict(scope["headers"])) or self.app)(scope, receive, counting)

    def _refusal(self, route: str, headers: Mapping[bytes, bytes]) -> Response | None:
        """Return the error response for a request that is not allowed, or None if it is."""
        host = headers.get(b"host", b"")
        if not is_own_host(host, self._access):
            name = quote(host.decode("latin-1"))
            return problem(403, f"the Host {name} is not this daemon's; `serve --allow-host` adds a name")
        if route not in _OPEN_PATHS:
            if _is_cross_site(headers, host):
                return problem(403, "requests from other sites' pages are refused")
            if self._access.token and not _has_token(headers.get(b"authorization", b""), self._access.token):
                detail = "the daemon's bearer token is needed; precadvisor sends PRECADVISOR_TOKEN"
                return problem(401, detail, {"WWW-Authenticate": "Bearer"})
        if int(headers.get(b"content-length", 0)) > LARGEST_BODY:
            return problem(413, BODY_TOO_LARGE)
        return None


@lru_cache(maxsize=64)
def is_own_host(host: bytes, access: Access) -> bool:
    """Return whether a Host header names this daemon.

    A web page can rebind a foreign name to this machine, but it cannot do that with an IP address.
    """
    text = host.decode("latin-1").lower()
    name = text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0].removesuffix(".")
    try:
        if ipaddress.ip_address(name).is_loopback or access.any_address:
            return True
    except ValueError:
        pass
    return any(fnmatchcase(name, pattern) for pattern in access.hosts)


def _is_cross_site(headers: Mapping[bytes, bytes], host: bytes) -> bool:
    """Return whether a browser sent the request from another site's page."""
    if site := headers.get(b"sec-fetch-site"):
        return site not in (b"same-origin", b"none")
    source = headers.get(b"origin") or headers.get(b"referer")
    return bool(source and source.lower().split(b"/")[2:3] != [host.lower()])


def _has_token(authorization: bytes, token: str) -> bool:
    """Return whether an Authorization header holds the bearer token."""
    scheme, _, given = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), token.encode())
