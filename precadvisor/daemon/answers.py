"""Gets each request its JSON without holding up the event loop: from memory, the store, or a measurement."""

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
_KEPT_SECONDS = 1.0  # Short, since any process may add to the store.
_GRACE_SECONDS = 3.0
_MOST_AT_ONCE = 256


def to_json(value: object) -> bytes:
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()


class Answers:
    def __init__(self, jobs: JobQueue) -> None:
        self._jobs = jobs
        self._reader = ThreadPoolExecutor(1, "reader")
        self._pending: dict[Hashable, asyncio.Task[bytes]] = {}
        self._kept: dict[Hashable, bytes] = {}
        self._askers = 0
        self._most_askers = most_connections() // 2  # So that a health check always finds room.

    async def get(
        self, request: Hashable, make_job: Callable[[], QueuedJob], present: _Present = plain
    ) -> bytes:
        """`request` is what was sent, so that a repeat of it costs no parsing."""
        if kept := self._kept.get(request):
            return kept
        if self._askers >= self._most_askers:
            raise Overloaded(f"{self._most_askers} clients are already waiting for answers")
        if request not in self._pending:
            if len(self._pending) >= _MOST_AT_ONCE:
                raise Overloaded(f"{_MOST_AT_ONCE} different questions are already being answered")
            task = self._pending[request] = asyncio.create_task(self._answer(request, make_job, present))
            task.add_done_callback(lambda _: self._pending.pop(request))
        self._askers += 1
        try:
            return await asyncio.shield(self._pending[request])
        finally:
            self._askers -= 1

    async def _answer(self, request: Hashable, make_job: Callable[[], QueuedJob], present: _Present) -> bytes:
        job = await self._read(make_job)
        if not job.refresh:
            with suppress(NeedsWorker):
                stored = to_json(present(await self._read(self._jobs.from_store, job)))
                self._kept[request] = stored
                asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._kept.pop, request, None)
                return stored
        measured = asyncio.wrap_future(self._jobs.submit(job))
        try:
            result = await asyncio.wait_for(measured, job.timeout + _GRACE_SECONDS)
        except asyncio.TimeoutError:
            excuse = "The time ran out while other measurements went first"
            result = await self._read(self._jobs.from_store, job, excuse)
        self._kept.clear()
        return to_json(present(result))

    async def _read(self, function: Callable[..., _T], *arguments: Any) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._reader, function, *arguments)
