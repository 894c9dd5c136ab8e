"""The time that one search of `tune` may take."""

import time

_SEARCHING_SHARE, _WORKING_SHARE = 0.55, 0.85


class Budget:
    """The deadlines of a search that has `seconds` from `start`, by `time.monotonic`."""

    def __init__(self, start: float, seconds: float) -> None:
        self._search_deadline = start + seconds * _SEARCHING_SHARE
        self.deadline = start + seconds * _WORKING_SHARE
        self.was_enough = True  # Whatever skips work for lack of time clears this.

    @property
    def ends_search(self) -> bool:
        """Whether it is too late to look for more candidates. Those found are still checked and timed."""
        return time.monotonic() > self._search_deadline

    @property
    def ends_work(self) -> bool:
        """Whether it is too late for any work that the answer can do without."""
        return time.monotonic() > self.deadline
