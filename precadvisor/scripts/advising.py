"""Chooses the regions to ask about: the outermost that can be replayed, where the most time went."""

import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from precadvisor.core.units import describe_exception
from precadvisor.scripts.functions import FunctionReplay
from precadvisor.scripts.networks import NetworkReplay
from precadvisor.scripts.profile import Profile, place_of
from precadvisor.scripts.record import FUNCTION, Stack
from precadvisor.scripts.source import Region, Span
from precadvisor.scripts.verdict import OUT_OF_TIME, CannotReplay, Verdict
from precadvisor.trials.worker.pool import Progress

WORTH_ASKING = 0.03  # Of the time outside imports.
_NEARLY_ALL, _MOST = 0.93, 0.75
_CALLS_IN_A_WHOLE_SEARCH = 60
_LEAST_SPEEDUP, _LEAST_SAVING = 1.1, 0.01
_LEAST_SECONDS = 5  # For one question.
_Key = tuple[Span, str]


class Advised(NamedTuple):
    """A region's verdict, with the stacks that it is about."""

    region: Region
    verdict: Verdict
    stacks: set[Stack]
    steady_seconds: float  # Their time, less what only their first run took.


class Adviser:
    """Asks about one region after another, until all hot stacks have an answer or the time is up."""

    def __init__(self, profile: Profile, folder: Path, tolerance: object, progress: Progress | None) -> None:
        self._profile, self._folder, self._tolerance, self._progress = profile, folder, tolerance, progress
        self.advised: list[Advised] = []
        self.reasons: dict[Stack, str] = {}  # Why the innermost region around each was not replayed.
        self.complete = False
        self._waiting = {key: profile.stacks_in(region) for key, region in profile.regions.items()}

    def advise(self, seconds: float) -> None:
        """Replay the script's slow code regions in lower precisions, for at most about `seconds`.

        Each result is added to `advised`. Where a region could not be replayed, `reasons` says why.
        """
        profile, deadline = self._profile, time.monotonic() + seconds
        least = WORTH_ASKING * profile.seconds_after_imports
        self._waiting = {key: own for key, own in self._waiting.items() if profile.seconds_of(own) >= least}
        self._waiting = {key: own for key, own in self._waiting.items() if not self._has_one_hot_part(key)}
        networks = [own for (_, kind), own in self._waiting.items() if kind != FUNCTION]
        self._waiting = {  # Code around a model's call is left to the advice on that call.
            key: own
            for key, own in self._waiting.items()
            if key[1] != FUNCTION or not any(x <= own for x in networks)
        }
        is_complete = True
        while outermost := self._outermost():
            [(key, own_seconds)] = outermost.most_common(1)
            region, stacks = profile.regions[key], self._waiting.pop(key)
            left = deadline - time.monotonic()
            try:
                replay = self._replay_of(key, seconds)
                if left < min(_LEAST_SECONDS, seconds / 2):
                    raise CannotReplay(OUT_OF_TIME)
                allowed = max(left * own_seconds / outermost.total(), left / 2, min(left, 3 * _LEAST_SECONDS))
                if self._has_quicker_part(replay, stacks, allowed):
                    continue
                verdict = replay.advise(self._folder, self._tolerance, allowed, self._progress)
            except Exception as error:  # The run may have taken hours, so no fault may cost its report.
                reason = (
                    str(error)
                    if isinstance(error, CannotReplay)
                    else f"that failed ({describe_exception(error)})"
                )
                self.reasons |= dict.fromkeys(stacks, reason)
                is_complete = is_complete and reason != OUT_OF_TIME
                continue
            is_complete = is_complete and verdict.advice.complete
            steady = max(profile.seconds_of(stacks) - self._warming_seconds(key), 0)
            if verdict.edits and not _is_worth_it(verdict, steady / profile.seconds_after_imports):
                reason = f"Keep it as it is: {verdict.speedup:.2f}× in {verdict.change} saves too little."
                verdict = Verdict(verdict.advice, reason)
            self.advised.append(Advised(region, verdict, stacks, steady))
            self._waiting = {other: own for other, own in self._waiting.items() if not own & stacks}
        self.complete = is_complete

    def _has_one_hot_part(self, key: _Key) -> bool:
        """Return whether one statement takes nearly all of a code region's time, and can be tuned alone."""
        profile, region = self._profile, self._profile.regions[key]
        parts = [(Region([each]).span, FUNCTION) for each in region.statements] if key[1] == FUNCTION else []
        captured = [
            x for x in parts if x != key and x in self._waiting and profile.record.regions[x].captures
        ]
        whole = profile.seconds_of(self._waiting[key])
        return any(profile.seconds_of(self._waiting[part]) > _NEARLY_ALL * whole for part in captured)

    def _has_quicker_part(
        self, replay: FunctionReplay | NetworkReplay, stacks: set[Stack], seconds: float
    ) -> bool:
        """Return whether to tune a smaller code region inside `replay` instead of the whole.

        That is so if the whole is too slow to tune in `seconds`, and a smaller region that replays faster
        accounts for most of the time of `stacks`, the whole region's sampled call stacks.
        """
        if (
            not isinstance(replay, FunctionReplay)
            or replay.replay_seconds() * _CALLS_IN_A_WHOLE_SEARCH < seconds
        ):
            return False
        least = _MOST * self._profile.seconds_of(stacks)
        for key, own in self._waiting.items():
            if own <= stacks and self._profile.seconds_of(own) > least:
                with suppress(CannotReplay):
                    part = self._replay_of(key, seconds)
                    if isinstance(part, FunctionReplay) and part.can_stand_for(replay):
                        return True
        return False

    def _outermost(self) -> Counter[_Key]:
        """Return the outermost of the code regions not yet advised on, each with the seconds spent in it."""
        regions, found = self._profile.regions, Counter[_Key]()
        for stack, seconds in self._profile.computing.items():
            if around := [key for key, stacks in self._waiting.items() if stack in stacks]:
                found[min(around, key=lambda key: _nesting(regions[key], key[1], stack))] += seconds
        return found

    def _replay_of(self, key: _Key, seconds: float) -> FunctionReplay | NetworkReplay:
        """Return the object that re-runs and tunes the code region with this key.

        Raise `CannotReplay` if the region has a side effect such as writing a file, a source file has
        changed, or the region cannot be tuned, as when that would take more than `seconds`.
        """
        profile, region = self._profile, self._profile.regions[key]
        for stack, effect in profile.record.effects.items():
            if region.depth_in(stack, with_rest=False) is not None:
                raise CannotReplay(f"it {effect} at {place_of(stack[-1])}")
        if changed := [path for path, data in profile.record.sources.items() if _read(path) != data]:
            raise CannotReplay(f"{Path(changed[0]).name} has changed since it was run")
        replay = (
            FunctionReplay(profile, region) if key[1] == FUNCTION else NetworkReplay(profile, region, key[1])
        )
        if obstacle := replay.obstacle(seconds):
            raise CannotReplay(obstacle)
        return replay

    def _warming_seconds(self, key: _Key) -> float:
        """Return a code region's warm-up time: how much slower its first run was than later ones.

        Only later runs on about as much data are compared.
        """
        first, *later = self._profile.record.regions[key].captures
        alike = [each.seconds for each in later if abs(each.size - first.size) < first.size / 10]
        return max(first.seconds - max(alike), 0) if alike and first.run == 1 else 0


def _is_worth_it(verdict: Verdict, share: float) -> bool:
    """Return whether a verdict's speed-up is more than timing noise, and so worth suggesting.

    `share` is the fraction of the script's time that the changed code takes.
    """
    speedup = verdict.speedup or 1
    return speedup >= _LEAST_SPEEDUP and share * (1 - 1 / speedup) >= _LEAST_SAVING


def _nesting(region: Region, kind: str, stack: Stack) -> tuple[object, ...]:
    """Return a sort key that orders the code regions containing a call stack from outermost to innermost."""
    return region.depth_in(stack), region.first, -region.last, kind == FUNCTION


def _read(path: str) -> bytes | None:
    """Return a file's bytes, or None if it has gone."""
    try:
        return Path(path).read_bytes()
    except OSError:
        return None
