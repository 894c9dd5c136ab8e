"""Sends calls straight to the plain routine while a faster one keeps having to redo their work plainly."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from precadvisor.arrays.adapter import ArrayAdapter
from precadvisor.binding.calls import Call
from precadvisor.core.errors import BadInput, NoAnswer

_GROWTH, _LONGEST_INTERVAL = 4, 128  # Of the interval between tries, in calls.


class Backoff:
    """Calls `fast`, or after two fallbacks in a row the plain call, trying `fast` again now and then.

    Both are accurate, so unlike the checked wrapper it compares nothing, and never gives up for good.
    """

    def __init__(
        self,
        fast: Call,
        bind_plain: Callable[[], Call],
        fell_back: Callable[[], bool],
        adapter: ArrayAdapter,
        *,
        asking_waits: bool,
    ) -> None:
        """Wrap `fast`, an implementation that sometimes has to redo its work by the library's ordinary call.

        `fell_back` says whether its last call did so, and `bind_plain` builds the ordinary call.
        `asking_waits` means that `fell_back` synchronises with the GPU, so it is called only now and then.
        """
        self._fast, self._bind_plain, self._fell_back = fast, bind_plain, fell_back
        self._adapter, self._asking_waits = adapter, asking_waits
        self._plain: Call | None = None
        self._missed: bool | None = None  # The outcome of the last try.
        self._interval, self._calls_before_try = 1, 0

    def __call__(self, *arrays: Any) -> Any:
        if self._calls_before_try > 0 or self._adapter.is_capturing(arrays[0]):
            self._calls_before_try -= 1
            return (self._plain if self._missed and self._plain else self._fast)(*arrays)
        result = self._fast(*arrays)
        self._record(missed=self._fell_back())
        return result

    def _record(self, *, missed: bool) -> None:
        """Record whether the fast implementation fell back (`missed`), and schedule when to test it again.

        The interval, in calls, grows while the outcome stays the same, and is reset when it changes.
        """
        self._interval = min(_GROWTH * self._interval, _LONGEST_INTERVAL) if missed == self._missed else 1
        self._missed = missed
        self._calls_before_try = self._interval - 1 if missed or self._asking_waits else 0
        if missed and self._interval > 1 and self._plain is None:
            with suppress(BadInput, NoAnswer):  # No other library may be installed.
                self._plain = self._bind_plain()
