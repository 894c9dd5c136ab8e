"""Charges a GPU's work to the line that launched it, with events in its stream and without waiting for it."""

from collections import deque
from typing import TYPE_CHECKING, Any

from precadvisor.scripts.record import Stack
from precadvisor.scripts.watching.run import Run

if TYPE_CHECKING:
    from precadvisor.arrays.events import Events

_MARKS_IN_FLIGHT = 3  # Even an idle GPU takes a moment to reach an event.


class GpuClock:
    """Compares the time between two lines' starts on the GPU with that on the host.

    The sampler charges the host's time. The difference moves a wait to the lines that it waited for.
    """

    def __init__(self, run: Run, events: "Events") -> None:
        self._run, self._events = run, events
        self._marks: deque[tuple[Any, float, Stack]] = deque()

    def mark(self, stack: Stack) -> bool:
        """Record a GPU event, so that work launched from now on is attributed to the call stack `stack`.

        An empty stack attributes it to nothing. Return whether the GPU is running behind the host.
        """
        if (event := self._events.record()) is None:
            return False
        self._marks.append((event, self._run.now(), stack))
        self._read()
        return len(self._marks) > _MARKS_IN_FLIGHT

    def wait(self) -> None:
        """Wait for the GPU work launched so far, and add its time to the source lines that launched it."""
        if (event := self._events.record()) is not None:
            event.synchronize()
            self._read()

    def _read(self) -> None:
        """Attribute the GPU time between completed events, less the host's, to the lines that launched it."""
        marks = self._marks
        while len(marks) > 1 and (seconds := self._events.between(marks[0][0], marks[1][0])) is not None:
            _, start, stack = marks.popleft()
            if stack:
                extra = seconds - (marks[0][1] - start)
                self._run.record.gpu_seconds[stack] += extra
                self._run.inclusive.update(dict.fromkeys(stack, extra))
