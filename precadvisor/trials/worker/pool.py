"""The worker processes of one caller, and the lock that lets one process measure at a time."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from precadvisor.core.devices import Device
from precadvisor.core.errors import DeadlineError, NeedsWorker, Stopping, WorkerError
from precadvisor.trials.store import Store

if TYPE_CHECKING:
    from precadvisor.trials.worker.process import Worker

Progress = Callable[[str], None]


class Workers:
    """A caller's worker processes and their deadline. Nothing starts until a task needs it."""

    def __init__(
        self,
        store: Store,
        timeout: float,
        progress: Progress | None,
        on_failure: Callable[[str], None],
        store_only: bool,
    ) -> None:
        """Set the deadline `timeout` seconds from now. No process is started."""
        self.deadline = time.monotonic() + timeout
        self.activity = "starting"  # Past the deadline, what was cut short.
        self._store, self._store_only = store, store_only
        self._progress, self._on_failure = progress, on_failure
        self._workers: dict[str, Worker] = {}
        self._libraries: dict[str, str] = {}
        self._lock = ExitStack()
        self._has_turn = self._stopped = False

    @property
    def seconds_left(self) -> float:
        """The time until the deadline, which is negative once it has passed."""
        return self.deadline - time.monotonic()

    def report(self, activity: str) -> None:
        """Tell the progress callback what is being done. A timeout's message names the last activity."""
        if self.seconds_left > 0:
            self.activity = activity
            if self._progress:
                self._progress(activity)

    @contextmanager
    def limited_to(self, share: float) -> Iterator[None]:
        """Bring the deadline forward, within the block, to that share of the time left."""
        deadline = self.deadline
        self.deadline -= (1 - share) * max(self.seconds_left, 0)
        try:
            yield
        finally:
            self.deadline = deadline

    def take_turn(self) -> bool:
        """Wait for the measuring lock, and return whether it was acquired before the deadline.

        Read the store again afterwards, as another process may have measured the same thing.
        """
        if not self._has_turn:
            self.report("waiting for another measurement")
            self._has_turn = self._lock.enter_context(self._store.lock("measuring", self.seconds_left))
        self.report("preparing to measure")
        return self._has_turn

    def looking(self) -> AbstractContextManager[object]:
        """Return the lock for detecting devices and libraries. Read the store again once it is held.

        It is a lock of its own, so that an answer from stored trials never waits for a long measurement.
        """
        if self._store_only:
            raise NeedsWorker("the machine has not been looked at yet")
        self.report("waiting for another caller's look at the machine")
        return self._store.lock("looking", self.seconds_left)

    def start(self, kind: str, task: str, *arguments: object, device: Device | None = None) -> Iterator[Any]:
        """Run the function `task` of tasks.py in the worker for that kind of device, and iterate its results.

        The worker is started if needed. Failures are raised as the results are read.
        """
        from precadvisor.trials.worker.process import Worker

        self._check_running()
        try:
            if self.seconds_left <= 0:
                raise DeadlineError("the time ran out")
            if kind not in self._workers or not self._workers[kind].alive:
                self.dismiss(kind)
                self._workers[kind] = Worker(kind, device.id if device else None)
        except WorkerError as error:
            return self._watched(kind, _raising(error))
        return self._watched(kind, self._workers[kind].start(task, *arguments, deadline=self.deadline))

    def reserve(self, kind: str, library: str) -> None:
        """Dedicate the worker process for that kind of device to a library, ending it if it ran another."""
        if self._libraries.get(kind, library) != library:
            self.dismiss(kind)
        self._libraries[kind] = library

    def promote(self, name: str, kind: str, library: str) -> None:
        """Make the worker process `name`, if there is one, run `library` on that kind of device from now.

        The device's earlier worker is ended.
        """
        if worker := self._workers.pop(name, None):
            self.dismiss(kind)
            self._workers[kind], self._libraries[kind] = worker, library

    def dismiss(self, kind: str) -> None:
        """End the worker for that kind of device, if it is running."""
        if worker := self._workers.pop(kind, None):
            worker.close()

    def stop(self) -> None:
        """End all workers and refuse new tasks. Any thread may call this."""
        self._stopped = True
        for kind in list(self._workers):
            self.dismiss(kind)

    def close(self) -> None:
        """End all workers, trim the kept builds, and release the measuring lock."""
        with self._lock:
            self.stop()
            if self._has_turn:  # A worker that was killed could not do it.
                from precadvisor.runners.builds import trim_builds

                trim_builds()
            self._has_turn = False

    def _check_running(self) -> None:
        """Raise `Stopping` if the workers have been told to stop."""
        if self._stopped:
            raise Stopping("the daemon is stopping")

    def _watched(self, kind: str, results: Iterator[Any]) -> Iterator[Any]:
        """Yield a worker task's results. If the worker fails, call `on_failure`, and re-raise."""
        try:
            yield from results
        except WorkerError as error:
            self._check_running()
            late = isinstance(error, DeadlineError)
            outcome = "did not finish in time, and was ended" if late else f"failed: {error}"
            self._on_failure(f"A {kind.upper()} worker {outcome}.")
            raise


def _raising(error: Exception) -> Iterator[Any]:
    """Return an iterator that raises the error when it is read."""
    yield from ()
    raise error
