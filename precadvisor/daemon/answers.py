"""Answers requests without blocking the event loop: from memory, from the store, or by measuring."""

import asyncio
import json
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from precadvisor.core.errors import NeedsWorker
from precadvisor.core.plain import plain
from precadvisor.daemon.connections import most_connections
from precadvisor.daemon.jobs import JobQueue, Overloaded, QueuedJob

_T = TypeVar("_T")
_Present = Callable[[Any], object]  # From a job's result to what is sent.
_CACHE_SECONDS = 1.0  # Short, since any process may add to the store.
_GRACE_SECONDS = 3.0
_MOST_AT_ONCE = 256


def to_json(value: object) -> bytes:
    """Encode a value as compact JSON."""
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()


class Answers:
    """Runs the jobs behind requests. Equal requests share one job, and stored answers are cached briefly."""

    def __init__(self, jobs: JobQueue) -> None:
        """Create the thread that reads stored answers, and empty caches.

        At most half of the allowed connections may wait for an answer at once.
        """
        self._jobs = jobs
        self._reader = ThreadPoolExecutor(1, "reader")
        self._pending: dict[Hashable, asyncio.Task[bytes]] = {}
        self._cached: dict[Hashable, bytes] = {}
        self._waiting_clients = 0
        self._most_waiting_clients = most_connections() // 2  # So that a health check always finds room.

    async def get(
        self, request: Hashable, make_job: Callable[[], QueuedJob], present: _Present = plain
    ) -> bytes:
        """Return the JSON reply to a request, from the cache or by running the job that `make_job` builds.

        `request` is the raw text that was sent, so that a repeated one needs no parsing. `present` turns the
        job's result into JSON values. Raises `Overloaded` if too many are waiting.
        """
        if cached := self._cached.get(request):
            return cached
        if self._waiting_clients >= self._most_waiting_clients:
            raise Overloaded(f"{self._most_waiting_clients} clients are already waiting for answers")
        if request not in self._pending:
            if len(self._pending) >= _MOST_AT_ONCE:
                raise Overloaded(f"{_MOST_AT_ONCE} different questions are already being answered")
            task = self._pending[request] = asyncio.create_task(self._answer(request, make_job, present))
            task.add_done_callback(lambda _: self._pending.pop(request))
        self._waiting_clients += 1
        try:
            return await asyncio.shield(self._pending[request])
        finally:
            self._waiting_clients -= 1

    async def _answer(self, request: Hashable, make_job: Callable[[], QueuedJob], present: _Present) -> bytes:
        """Return a job's JSON reply, from stored measurements or else by queueing the job and waiting.

        If the wait times out, the reply uses what is stored so far. `request` is the reply's cache key.
        """
        job = await self._in_reader_thread(make_job)
        if not job.refresh:
            with suppress(NeedsWorker):
                stored = to_json(present(await self._in_reader_thread(self._jobs.from_store, job)))
                self._cached[request] = stored
                asyncio.get_running_loop().call_later(_CACHE_SECONDS, self._cached.pop, request, None)
                return stored
        measured = asyncio.wrap_future(self._jobs.submit(job))
        try:
            result = await asyncio.wait_for(measured, job.timeout + _GRACE_SECONDS)
        except asyncio.TimeoutError:
            reason = "The time ran out while other measurements went first"
            result = await self._in_reader_thread(self._jobs.from_store, job, reason)
        self._cached.clear()
        return to_json(present(result))

    async def _in_reader_thread(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Call a function in the thread that reads the store."""
        return await asyncio.get_running_loop().run_in_executor(self._reader, function, *arguments)
