"""The exceptions that precadvisor raises."""


class Error(Exception):
    """Base of everything that precadvisor raises on purpose."""


class BadInput(Error, ValueError):
    """The question cannot be answered as asked. The message says what is accepted."""


class WrongWorkload(BadInput):
    """The model is sound, but belongs to another workload than the one that was asked about."""


class UnknownArchitecture(BadInput):
    """A model's config does not tell its layers."""


class NoAnswer(Error):
    """No candidate meets the request."""


class WorkerError(Error):
    """A worker process could not start, raised, or died. It reaches callers as a finding."""


class DeadlineError(WorkerError):
    """A worker did not finish before its deadline."""


class CannotStartError(WorkerError):
    """The task did not begin, so no library is to blame."""


class KilledError(WorkerError):
    """Something outside killed the worker, as the system does when memory runs out."""


class NeedsWorker(Error):
    """The answer needs a measurement, but the caller allows only stored results."""


class Stopping(Error):
    """The daemon is shutting down.

    It is not a `WorkerError`, so the trial that it interrupts is not stored as a failure.
    """
