"""Connects to a daemon. The HTTP client is imported only when there is one to ask."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from precadvisor.advice.answer import Advice
from precadvisor.api.remote import DaemonUnavailable, can_travel
from precadvisor.core.results import Finding, Profile
from precadvisor.workloads.question import Question

if TYPE_CHECKING:
    from precadvisor.api.remote.client import DaemonClient

_T = TypeVar("_T")


def connect(url: str) -> DaemonClient:
    """Return a client for the daemon at a URL. Nothing is sent yet."""
    from precadvisor.api.remote.client import DaemonClient

    return DaemonClient(url)


class OwnDaemon:
    """The daemon that PRECADVISOR_URL names, if any.

    Its methods return None when the caller must do the work itself, and `findings` may then say why.
    """

    def __init__(self) -> None:
        """Read the URL from the environment, without connecting."""
        self._url = os.environ.get("PRECADVISOR_URL", "").strip()
        self.findings: tuple[Finding, ...] = ()

    def advise(self, question: Question) -> Advice | None:
        """Return the daemon's advice, or None if it cannot be asked."""
        return self._try(lambda daemon: daemon.advise(question, own=True)) if can_travel(question) else None

    def probe(self, device: str | None) -> Profile | None:
        """Return a new profile from the daemon, or None if it cannot be asked."""
        return self._try(lambda daemon: daemon.probe(device))

    def _try(self, ask: Callable[[DaemonClient], _T]) -> _T | None:
        """Call `ask` with the daemon. If that is unavailable, record a finding and return None."""
        if not self._url or self.findings:  # One that has failed is not waited for again.
            return None
        try:
            return ask(connect(self._url))
        except DaemonUnavailable as error:
            message = f"{error}, so this was worked out locally."
            self.findings = (Finding("daemon-unavailable", "warning", message, "Check PRECADVISOR_URL."),)
            return None
