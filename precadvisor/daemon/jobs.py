"""Runs one measurement at a time, from a bounded queue in which equal jobs are merged."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from precadvisor.core.errors import Error, Stopping
from precadvisor.daemon.policy import object_always, object_if_busy, object_unless_idle
from precadvisor.trials.machine import Machine, Policy
from precadvisor.trials.store import Entry
from precadvisor.trials.worker.pool import Workers

MOST_WAITING = 8
_log = logging.getLogger("precadvisor")


class Overloaded(Error):
    """Too many measurements or clients are already waiting."""


class QueuedJob(NamedTuple):
    """A piece of work that may need to measure, such as answering a question."""

    key: str  # Jobs with the same key give the same result.
    title: str
    run: Callable[[Machine], Any]
    timeout: float
    refresh: bool = False
    asked: Mapping[str, Any] | None = None  # The parameters of the question that it answers.
    requested: bool = True  # Whether a client asked for the measuring.

    def unrequested(self) -> "QueuedJob":
        """Return a copy of this job marked as background work, which no client is waiting for.

        The copy has another key, so it is not merged with a client's job, which is allowed to measure more.
        """
        return self._replace(key=f"unrequested {self.key}", requested=False)


class Failure(NamedTuple):
    """A worker's crash or timeout, and when it happened."""

    message: str
    time: float


class JobQueue:
    """A queue of jobs, and the thread that runs them one at a time."""

    def __init__(self, after_job: Callable[[], None]) -> None:
        """Start the thread that runs the jobs. It calls `after_job` after each that succeeds."""
        self.recent: dict[tuple[str, str, str], Entry] = {}
        self.current: QueuedJob | None = None
        self.failures = 0
        self.last_failure: Failure | None = None
        self._after_job = after_job
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[tuple[QueuedJob, Future[Any]]] = queue.SimpleQueue()
        self._unfinished: dict[str, Future[Any]] = {}
        self._workers: Workers | None = None
        self._stopped = False
        # Not an executor's thread: Python would wait for it at exit, while it waits for another process.
        threading.Thread(target=self._work, name="jobs", daemon=True).start()

    @property
    def waiting(self) -> int:
        """The number of jobs that have not started."""
        return self._queue.qsize()

    def from_store(self, job: QueuedJob, excuse: str | None = None) -> Any:
        """Run a job on stored results alone, in the calling thread, so that it waits for no measurement.

        If results are missing it raises `NeedsWorker`, unless `excuse` gives a reason to estimate them
        instead.
        """
        policy = Policy(partial(object_always, excuse), store_only=True, recent=self.recent)
        with closing(Machine(job.timeout, policy=policy)) as machine:
            return job.run(machine)

    def submit(self, job: QueuedJob, *, bounded: bool = True) -> Future[Any]:
        """Queue a job, or join an equal one, and return its future.

        If `bounded`, a full queue raises `Overloaded`.
        """
        with self._lock:
            if self._stopped:
                raise Stopping("the daemon is stopping")
            if job.key not in self._unfinished:
                if bounded and self.waiting >= MOST_WAITING:
                    raise Overloaded(f"{MOST_WAITING} measurements are already waiting")
                future = self._unfinished[job.key] = Future()
                future.set_running_or_notify_cancel()  # A client that leaves must not cancel it for others.
                self._queue.put((job, future))
            return self._unfinished[job.key]

    def stop(self) -> None:
        """Fail all unfinished jobs with `Stopping`, and end the workers."""
        with self._lock:
            self._stopped = True
            for future in self._unfinished.values():
                future.set_exception(Stopping("the daemon is stopping"))
            self._unfinished.clear()
        if workers := self._workers:
            workers.stop()

    def _work(self) -> None:
        """Run the queued jobs until the queue is stopped."""
        while not self._stopped:
            self.current, future = self._queue.get()
            result, error = None, None
            try:
                result = self._run(self.current)
                self._after_job()
            except Exception as raised:
                error = raised
            with self._lock, suppress(KeyError):  # `stop` has already failed the job.
                key, self.current = self.current.key, None
                del self._unfinished[key]
                if error:
                    future.set_exception(error)
                else:
                    future.set_result(result)

    def _run(self, job: QueuedJob) -> Any:
        """Run one job, which may measure only on devices that are not busy."""
        objection = object_if_busy if job.requested else object_unless_idle
        policy = Policy(objection, self._note_failure, recent=self.recent)
        with closing(Machine(job.timeout, refresh=job.refresh, policy=policy)) as machine:
            self._workers = machine.workers
            if self._stopped:
                raise Stopping("the daemon is stopping")
            return job.run(machine)

    def _note_failure(self, message: str) -> None:
        """Count and log a worker's failure, and keep it for the status."""
        title = self.current.title if self.current else "nothing"
        self.failures += 1
        self.last_failure = Failure(f"{message} It was working on {title}.", time.time())
        _log.warning("%s", self.last_failure.message)
