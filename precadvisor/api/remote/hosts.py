"""Decides which hosts are this machine, and which may be sent the bearer token."""

import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import SplitResult

from precadvisor.core.errors import BadInput
from precadvisor.core.units import quote

_ENTRY = re.compile(
    r"(?:(?P<scheme>https?)://)?"
    r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>(?:\*\.)?[\w-]+(?:\.[\w-]+)*))"
    r"(?::(?P<port>\d{1,5}))?/?",
    re.ASCII,
)


class TokenHost(NamedTuple):
    """An entry of the config's `token_hosts`."""

    host: str  # A leading "*." stands for every name under that domain.
    port: int | None  # None allows any port.
    allows_http: bool

    def covers(self, url: SplitResult) -> bool:
        """Return whether this entry allows the token to be sent to the URL."""
        name = url.hostname or ""
        same_host = name.endswith(self.host[1:]) if self.host.startswith("*.") else name == self.host
        return same_host and self.port in (None, port_of(url)) and (self.allows_http or url.scheme == "https")


def parse_token_host(text: str) -> TokenHost:
    """Parse an entry of `token_hosts`, or raise `BadInput`."""
    if not (entry := _ENTRY.fullmatch(text.lower())):
        raise BadInput(f"a host is like gpu1, *.lab.example or http://gpu1:8471, not {quote(text)}")
    port = int(entry["port"]) if entry["port"] else None
    return TokenHost(entry["address"] or entry["name"], port, entry["scheme"] == "http")


def may_receive_token(url: SplitResult, token_hosts: Iterable[str]) -> bool:
    """Return whether the URL is loopback or listed in `token_hosts`.

    The URL is judged as it is written, since whoever controls a name can make it resolve anywhere.
    """
    return is_loopback(url.hostname or "") or any(parse_token_host(each).covers(url) for each in token_hosts)


def port_of(url: SplitResult) -> int:
    """Return the URL's port, or its scheme's default."""
    return url.port or (443 if url.scheme == "https" else 80)


def is_loopback(host: str) -> bool:
    """Return whether the host is "localhost" or a loopback address. No name is resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
