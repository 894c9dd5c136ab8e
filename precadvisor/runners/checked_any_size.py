"""The checked wrapper for a model whose calls nearly all differ in size, as batches of texts do."""

from typing import Any

from precadvisor.runners.checked import Arrays, Checked, _arrays_in

_FIRST_INTERVAL = 128  # Calls. A comparison costs several fast calls, and the trials have judged many.


class CheckedAnySize(Checked):
    """A `Checked` for which calls of all sizes are alike. Comparing each new size would lose all the gain."""

    def _history_of(self, arguments: object) -> tuple[Any, Arrays]:
        """Return the one record of past accuracy checks that all shapes share, and the call's arrays."""
        history, _ = super()._history_of(())
        if history.passed:
            history.next_check = max(history.next_check, _FIRST_INTERVAL)
        return history, _arrays_in(arguments)

    def _record_miss(self, history: Any, point: Any, problem: str) -> None:
        """Record an inaccurate result, and warn. An exception only warns, as other input sizes may work."""
        refused = problem.startswith("failed")
        super()._record_miss(type(history)() if refused else history, point, problem)
