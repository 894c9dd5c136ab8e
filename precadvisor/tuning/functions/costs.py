"""Estimates where lowering pays. A cast is a pass over its array, and may cost more than it saves."""

import time
from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from precadvisor.core.precisions import accuracy_rank, stored_as
from precadvisor.tuning.functions.tracer import CONSTANT, Observation

_CALL_SECONDS = 1e-6
_SECONDS_PER_DESCENT = 0.5  # Only a function of a hundred operations takes so long.
_CLUTTER = 0.002  # Of the whole time. A cast must save this much to be worth reading.


class DataFlow:
    """Which operation feeds which. `given` has the precision and size of each array from outside."""

    def __init__(self, seen: Mapping[int, Observation], given: Mapping[int, tuple[str | None, int]]) -> None:
        """Work out which of the observed operations feed each one."""
        self.seen, self.given = seen, given
        self.own = {index: each.own for index, each in seen.items()}
        self.sources = {
            index: {origin for origins in each.origins.values() for origin in origins if origin in seen}
            for index, each in seen.items()
        }

    @cached_property
    def upstream(self) -> dict[int, set[int]]:
        """For each operation, all the operations that its result depends on, itself included."""
        found = {}
        for index in self.seen:
            reached, frontier = {index}, {index}
            while frontier := {source for each in frontier for source in self.sources[each]} - reached:
                reached |= frontier
            found[index] = reached
        return found

    def resolved(self, planned: Mapping[int, str], fixed: frozenset[int]) -> dict[int, str]:
        """Return each operation's precision: as in `planned`, or else the widest of what feeds it.

        An unplanned operation in `fixed`, such as `x.float()`, keeps its original precision.
        """
        precisions = dict(planned)
        for index, seen in self.seen.items():
            if index not in precisions:
                places = [0] if seen.shares_memory and 0 in seen.origins else seen.origins
                origins = [origin for place in places for origin in seen.origins[place]]
                known = [precisions[origin] for origin in origins if origin in precisions]
                known += [p for origin in origins if origin in self.given and (p := self.given[origin][0])]
                keeps = index in fixed or not known
                precisions[index] = self.own[index] if keeps else stored_as(min(known, key=accuracy_rank))
        return precisions


class Costs:
    """A model of a function's time under any choice of precisions."""

    def __init__(
        self,
        flow: DataFlow,
        fixed: frozenset[int],
        seconds: Mapping[tuple[int, str], float],
        per_value: float,
    ) -> None:
        """Set up a model of the function's time from measured times of its operations and of a cast.

        `seconds` is by (operation, precision), and `per_value` is the time to cast one value. The `fixed`
        operations always give the same dtype.
        """
        self._flow, self._fixed, self._seconds, self._per_value = flow, fixed, seconds, per_value
        self._clutter = _CLUTTER * sum(seconds.values()) / 2

    def estimate(self, planned: Mapping[int, str]) -> float:
        """Return the estimated seconds of a call with these precisions, casts included."""
        flow, precisions = self._flow, self._flow.resolved(planned, self._fixed)
        total = sum(self._seconds.get(pair, 0) for pair in precisions.items())
        casts: Counter[tuple[int, str]] = Counter()
        for index, seen in flow.seen.items():
            wanted = stored_as(precisions[index])
            for origins in () if seen.takes_type else seen.origins.values():
                for origin, values in origins.items():
                    comes_in = precisions.get(origin) or flow.given.get(origin, (None, 0))[0]
                    if origin != CONSTANT and stored_as(comes_in or flow.own[index]) != wanted:
                        casts[origin, wanted] += values
        for (origin, _), values in casts.items():
            made = flow.seen.get(origin)
            whole, runs = (made.values, made.runs) if made else (flow.given[origin][1], 1)
            total += min(values, whole) * self._per_value + runs * _CALL_SECONDS + self._clutter
        return total

    def cheapest(self, low: Mapping[int, str], wide: Mapping[int, str]) -> dict[int, str]:
        """Choose each operation's precision from `low` or `wide`, to minimise the estimated time with casts.

        A greedy search starts from each of the two. It switches one operation at a time, alone or with all
        those upstream or downstream of it.
        """
        free, upstream = {index for index in low if low[index] != wide[index]}, self._flow.upstream
        groups = [{index} for index in free] + [upstream[index] & free for index in free]
        groups += [{other for other in free if index in upstream[other]} for index in free]
        ends = []
        for start in (low, wide):
            best, least, improved = dict(start), self.estimate(start), True
            end = time.monotonic() + _SECONDS_PER_DESCENT
            while improved:
                improved = False
                for group in dict.fromkeys(map(frozenset, groups)):
                    for side in (low, wide) if time.monotonic() < end else ():
                        mix = best | {index: side[index] for index in group}
                        if mix != best and (cost := self.estimate(mix)) < least:
                            best, least, improved = mix, cost, True
            ends.append(best)
        return min(ends, key=self.estimate)
