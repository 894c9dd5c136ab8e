"""Finds the few steps that must stay wide, in a number of trials that grows with the logarithm of all."""

from collections.abc import Callable, Sequence


class SearchStopped(Exception):
    """Raised in place of a trial once the search has used up its time or its trials."""


def fewest_wide(suspects: Sequence[int], passes: Callable[[frozenset[int]], bool]) -> frozenset[int]:
    """Return a minimal set of operations to keep in high precision, so that `passes` accepts it.

    The likeliest `suspects` must come first, and keeping all of them must pass. If `passes` raises
    `SearchStopped`, return the smallest set that has passed so far.
    """
    best, verdicts = frozenset(suspects), {frozenset(suspects): True}

    def holds(steps: Sequence[int]) -> bool:
        """Return whether keeping these operations in high precision passes. Track the smallest such set."""
        nonlocal best
        if (wide := frozenset(steps)) not in verdicts:
            verdicts[wide] = passes(wide)
        if verdicts[wide] and len(wide) < len(best):
            best = wide
        return verdicts[wide]

    def needed(kept: list[int], among: list[int]) -> list[int]:
        """Return the fewest of `among` that pass together with `kept`, by Junker's QuickXplain."""
        if holds(kept):
            return []
        if len(among) == 1:
            return among
        likely, unlikely = among[: len(among) // 2], among[len(among) // 2 :]
        late = needed(kept + likely, unlikely)
        return needed(kept + late, likely) + late

    try:
        count = 0
        while not holds(suspects[:count]):
            count = 2 * count or 1
        holds(needed([], list(suspects[:count])))
    except SearchStopped:
        pass
    return best
