"""Timing events in the CUDA stream that an array library is working in."""

from typing import Any, Protocol

from precadvisor.arrays.adapter import ArrayAdapter
from precadvisor.arrays.cupy import CupyAdapter
from precadvisor.arrays.torch import TorchAdapter


class Events(Protocol):
    """Records events on one GPU, and reads the time between them. An event has `synchronize`."""

    def record(self) -> Any:
        """Record and return a CUDA timing event in the current stream, or None during CUDA graph capture."""

    def between(self, start: Any, end: Any) -> float | None:
        """Return the seconds between two events, or None if the GPU has not reached both."""


class _TorchEvents:
    """Events in torch's current stream."""

    def __init__(self, torch: Any, ordinal: int) -> None:
        self._cuda, self._ordinal = torch.cuda, ordinal

    def record(self) -> Any:
        """Record and return a CUDA timing event in the current stream, or None during CUDA graph capture."""
        if self._cuda.is_current_stream_capturing():
            return None
        event = self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self._ordinal))
        return event

    def between(self, start: Any, end: Any) -> float | None:
        """Return the seconds between two events, or None if the GPU has not reached both."""
        return start.elapsed_time(end) / 1e3 if start.query() and end.query() else None


class _CupyEvents:
    """Events in CuPy's current stream."""

    def __init__(self, cupy: Any, ordinal: int) -> None:
        self._cuda, self._ordinal = cupy.cuda, ordinal

    def record(self) -> Any:
        """Record a CUDA timing event in CuPy's current stream, and return it.

        Return None during CUDA graph capture, or if another GPU is the current device.
        """
        stream = self._cuda.get_current_stream()
        if self._cuda.runtime.getDevice() != self._ordinal or stream.is_capturing():
            return None
        event = self._cuda.Event()
        event.record(stream)
        return event

    def between(self, start: Any, end: Any) -> float | None:
        """Return the seconds between two events, or None if the GPU has not reached both."""
        return self._cuda.get_elapsed_time(start, end) / 1e3 if start.done and end.done else None


def events_of(adapter: ArrayAdapter, place: str) -> Events | None:
    """Return a recorder of CUDA timing events for an array library on the device `place`.

    Return None unless the library is torch or CuPy and the device is a CUDA GPU.
    """
    kinds: dict[str, Any] = {TorchAdapter.module: _TorchEvents, CupyAdapter.module: _CupyEvents}
    family, _, ordinal = place.partition(":")
    has_events = family == "cuda" and adapter.module in kinds
    return kinds[adapter.module](adapter.xp, int(ordinal)) if has_events else None
