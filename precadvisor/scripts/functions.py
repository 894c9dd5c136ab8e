"""Asks `tune` about a region of ordinary array code."""

import math
import os
import re
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from precadvisor.advice.answer import Advice
from precadvisor.api.tuning import run_tuning
from precadvisor.core.effects import WRITES
from precadvisor.core.errors import BadInput, DeadlineError, NoAnswer, WorkerError
from precadvisor.core.results import setting_of
from precadvisor.core.units import format_seconds
from precadvisor.scripts import names
from precadvisor.scripts.confirming import Confirmation, confirm
from precadvisor.scripts.function_patch import FunctionPatch
from precadvisor.scripts.patch import Unpatchable
from precadvisor.scripts.profile import Profile, place_of
from precadvisor.scripts.record import FUNCTION
from precadvisor.scripts.replay import REPLAY_FILE, Replay, draws_random_numbers
from precadvisor.scripts.source import Region, Statement
from precadvisor.scripts.verdict import OUT_OF_TIME, CannotReplay, Verdict
from precadvisor.trials.machine import Machine
from precadvisor.trials.worker.pool import Progress
from precadvisor.tuning.functions.full_accuracy import REFINED, SPLIT
from precadvisor.tuning.functions.handover import TunedFunction
from precadvisor.tuning.packing import pickle_for_worker
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.samples import parse_call
from precadvisor.workloads.metric import Metric

_SHORT_REPLAY = 0.12  # Seconds. A longer loop is tuned on its first rounds.
_CALLS_IN_A_SEARCH = 20  # About the fewest with which `tune` finishes.
_STARTING_SECONDS, _CHEAP_SHARE = 3, 0.02
_LOGGING_SHARE, _QUICKER_SHARE = 0.1, 0.75
_DRIFT = 5  # A whole loop may have this many times the tolerance of one call.
_TIGHT = 1e-4  # A loop that waits for less than this may never end in FP32.
# They take differences of what the user's function gives, and so need all its digits.
_SOLVERS = re.compile(
    r"minimize\w*|least_?sq\w*|curve_fit|root\w*|fsolve|newton|solve_[ib]vp|odeint|\w*quad|fmin\w*"
)


class FunctionReplay:
    """One region, with its captures and the plan for replaying them."""

    def __init__(self, profile: Profile, region: Region) -> None:
        self._known = known = profile.record.regions[region.span, FUNCTION]
        self._profile, self._region = profile, (region := _without_cheap_end(profile, region))
        self._captures = known.largest_first
        self._helpers = profile.functions_under(region.nodes)

    def obstacle(self, seconds: float) -> str | None:
        """Return why this code region cannot be re-run and tuned within `seconds`, or None if it can."""
        region, known, record = self._region, self._known, self._profile.record
        helpers = [each.node for each in self._helpers]
        if names.effect_by_name(helpers) == WRITES:
            return f"it {WRITES}"
        if known.obstacle:
            return known.obstacle
        if len(known.signatures) > 1:
            return "it runs on values of several types"
        if region.function in self._helpers:
            return "it calls itself"
        is_shared = not region.function and names.stores(region.nodes) & names.loads(helpers)
        is_opaque = any(region.holds(*line) and name in region.outputs for line, name in record.opaque)
        if is_shared or (is_opaque and len(region.outputs | region.printed) > 1):
            return "its results cannot be told apart from the rest of the program"
        writes = region.writes_in_place or names.writes_in_place(helpers)
        if writes and any(each.overlapping for each in self._captures):
            return "it works on arrays that share memory"
        if self._logs_what_it_computes():
            return "it logs results that it does not keep"
        if needs_digits := self._caller_that_needs_digits():
            return needs_digits
        if (once := self.replay_seconds()) * _CALLS_IN_A_SEARCH > seconds:
            return f"one call takes {format_seconds(once)}, which needs --timeout {_rounded_up(once)}"
        return None

    def _logs_what_it_computes(self) -> bool:
        """Return whether many of the code region's results may only be logged, and so cannot be checked."""
        profile, stacks = self._profile, self._profile.stacks_in(self._region)
        if self._region.returns and names.logs_own_variables(self._region.nodes):
            return True
        helpers = [x for x in self._helpers if names.logs_own_variables(getattr(x.node, "body", []))]
        logging = {
            stack
            for stack in stacks
            for line in stack[self._region.depth_in(stack) :]
            if any(map(names.is_logging, profile.statement(line).calls))
            or profile.statement(line).function in helpers
        }
        return profile.seconds_of(logging) > _LOGGING_SHARE * profile.seconds_of(stacks)

    def _caller_that_needs_digits(self) -> str | None:
        """Return why a caller of this code region may need its full precision, or None if none does.

        Such a caller is a solver like `minimize`, or a loop that runs until a tight tolerance is met.
        """
        for stack in self._profile.stacks_in(self._region):
            callers = [self._profile.statement(line) for line in stack[: self._region.depth_in(stack)]]
            for statement in callers:
                if solver := next(filter(_SOLVERS.fullmatch, map(names.called_name, statement.calls)), None):
                    return f"`{solver}` calls it, and may need all its digits"
            for statement in (*callers, self._region.statements[0]):
                loop = statement.outer
                while loop and loop is not statement.function:
                    if (limit := self._threshold(loop)) < _TIGHT:
                        return f"the loop at {place_of((loop.file.path, loop.first))} runs until {limit:g}"
                    loop = loop.outer
        return None

    def _threshold(self, loop: Statement) -> float:
        """Return the smallest tolerance in a loop's exit conditions, or infinity if none was seen."""
        return self._profile.record.thresholds.get((loop.file.path, loop.first), math.inf)

    def _loop_seconds(self) -> dict[int, float]:
        """Return the seconds of each loop that is slow enough to cut short for tuning, by line number.

        The times are those of the recorded run with the largest inputs.
        """
        profile, capture = self._profile, self._captures[0]
        whole = profile.seconds_of(profile.stacks_in(self._region)) or math.inf
        found = {
            loop.first: capture.seconds * profile.seconds_of(profile.stacks_in(Region([loop]))) / whole
            for loop in self._region.loops
            if loop.first in capture.round_seconds
        }
        return {
            line: s for line, s in found.items() if s > max(_SHORT_REPLAY, 3 * capture.round_seconds[line])
        }

    def _rounds(self, seconds: float) -> dict[int, float]:
        """Return an iteration limit for each slow loop, by line, so that together they take `seconds`."""
        loops, each_round = self._loop_seconds(), self._captures[0].round_seconds
        share = seconds / (sum(loops.values()) or 1)
        return {line: max(int(share * own / each_round[line]), 2) for line, own in loops.items()}

    def replay_seconds(self) -> float:
        """Estimate the seconds that re-running the code region once takes, with its slow loops cut short."""
        capture, rounds = self._captures[0], self._rounds(_SHORT_REPLAY)
        rest = capture.seconds - sum(self._loop_seconds().values())
        return rest + sum(count * capture.round_seconds[line] for line, count in rounds.items())

    def can_stand_for(self, outer: "FunctionReplay") -> bool:
        """Return whether this region replays much sooner than one around it, and holds all its long loops.

        Only a replay of a whole loop shows whether its error grows.
        """
        is_quicker = self.replay_seconds() < _QUICKER_SHARE * outer.replay_seconds()
        return is_quicker and outer._loop_seconds().keys() <= self._loop_seconds().keys()

    def advise(self, folder: Path, tolerance: object, seconds: float, progress: Progress | None) -> Verdict:
        """Search for a faster precision for this code region within `seconds`, and return the verdict.

        The region is written to `folder` as a function for `tune`. Raise `CannotReplay` if tuning fails.
        """
        region, main, deadline = self._region, self._captures[0], time.monotonic() + seconds
        rounds = self._rounds(_SHORT_REPLAY)
        draws = draws_random_numbers([*region.nodes, *(each.node for each in self._helpers)])
        libraries = {each.adapter.module for each in self._profile.record.types.values()} if draws else set()
        replay = Replay(region, main, list(rounds), libraries)
        count = max(int(seconds / _CALLS_IN_A_SEARCH / 2 / self.replay_seconds()), 1)
        captures = [each for each in self._captures if each.parameters == main.parameters][:count]
        target, samples = replay.write(folder), [replay.sample(each, rounds) for each in captures]
        confirming = min(2 * main.seconds + _STARTING_SECONDS, seconds / 2) if rounds else 0
        try:
            given = {"tolerance": tolerance, "device": main.place, "timeout": seconds - confirming}
            advice = run_tuning(target, samples, progress, **given).advice
        except (BadInput, NoAnswer) as error:
            raise CannotReplay(self._in_own_lines(str(error), replay)) from None
        tuned, best = advice._handover, advice.best
        advice = self._restated(advice, replay)
        if not (best and isinstance(tuned, TunedFunction) and (best.speedup or 0) > 1) or tuned.is_original:
            if not advice.complete:  # That nothing was found then says nothing about the code.
                raise CannotReplay(OUT_OF_TIME)
            return Verdict(advice, advice.headline)
        try:
            edits = FunctionPatch(self._profile, replay, tuned, best.precision).edits()
        except Unpatchable as error:
            raise CannotReplay(f"{best.precision} gains, but cannot be written as a patch: {error}") from None
        reason = advice.headline.partition(". It is")[0] + "."
        is_mixed = any(
            step.partition("#")[0] != "for" for step in best.overrides
        )  # A loop's counter is no news.
        reason = reason if is_mixed else re.sub(", with `for.*", ".", reason)
        change = best.precision + (", mixed" if is_mixed else "")
        change += "".join(f", {each}" for each in (REFINED, SPLIT) if each in setting_of(best).options)
        verdict = Verdict(advice, reason, change, best.speedup, best.error, tuple(edits))
        return self._confirmed(verdict, replay, target, tuned, deadline) if rounds else verdict

    def _confirmed(
        self, verdict: Verdict, replay: Replay, target: str, tuned: TunedFunction, deadline: float
    ) -> Verdict:
        """Re-measure a change that was tuned on a loop's first iterations, over as many as time allows.

        Return the verdict with the new speed-up and error, or one that keeps the original code if the check
        fails. `target` names the generated function, and `deadline` is by `time.monotonic`.
        """
        advice, main, loops = verdict.advice, self._captures[0], self._loop_seconds()
        seconds = deadline - time.monotonic()
        room = (seconds - _STARTING_SECONDS) / 2.5
        share = min(max(room, _SHORT_REPLAY) / main.seconds, 1)
        rounds = dict.fromkeys(loops, math.inf) if share == 1 else self._rounds(share * sum(loops.values()))
        extent = "all its rounds" if share == 1 else f"the first {share:.0%} of its rounds"
        kept = f"Keep {replay.title} as it is: {verdict.change} gains on its first rounds, but"
        if share < 1 and any(self._threshold(loop) < _TIGHT for loop in self._region.loops):
            return Verdict(advice, f"{kept} there was no time to see whether the loop still ends.")
        samples = [replay.sample(main, each) for each in (dict.fromkeys(loops, 2), rounds)]
        try:
            found = _confirm_in_a_worker(advice, target, samples, tuned, min(seconds, 4 * main.seconds + 20))
        except WorkerError as error:
            ended = "did not end in time" if isinstance(error, DeadlineError) else f"failed ({error})"
            return Verdict(advice, f"{kept} the whole loop {ended}.")
        # Rounding errors add up about as a random walk does.
        if not found.error <= _DRIFT * advice.tolerance * math.sqrt(share):
            reason = f"{kept} its error grows to {found.error:.1e} over {extent}."
            if (enough := 2 * found.error / _DRIFT / math.sqrt(share)) < 1:
                reason += f" With --tolerance {enough:.0e} it would gain {found.speedup:.2f}×."
            return Verdict(advice, reason)
        reason = f"{verdict.reason} Its gain and error are over {extent}."
        return verdict._replace(reason=reason, speedup=found.speedup, error=found.error)

    def _restated(self, advice: Advice, replay: Replay) -> Advice:
        """Return the advice with references to the generated replay file changed to the user's own lines."""
        path = self._region.file.path
        steps = [
            replace(step, file=path, line=replay.own_line(step.line or 0))
            if os.path.basename(step.file or "") == REPLAY_FILE
            else step
            for step in advice.steps
        ]
        findings = [replace(x, message=self._in_own_lines(x.message, replay)) for x in advice.findings]
        headline = self._in_own_lines(advice.headline, replay)
        return replace(advice, headline=headline, steps=tuple(steps), findings=tuple(findings), snippet=None)

    def _in_own_lines(self, message: str, replay: Replay) -> str:
        """Return a message with references to the generated replay file changed to the user's own lines."""
        path = self._region.file.path
        message = re.sub(rf"(^|Run |Keep |run |, ){replay.name} ", rf"\1{replay.title} ", message)
        return re.sub(
            rf"\b{REPLAY_FILE}:(\d+)", lambda at: place_of((path, replay.own_line(int(at[1])))), message
        )


def _without_cheap_end(profile: Profile, region: Region) -> Region:
    """Return the region without its last statements, if they take next to no time and so need no change."""
    statements, whole = list(region.statements), profile.seconds_of(profile.stacks_in(region))
    while statements[1:] and not region.returns:
        if profile.seconds_of(profile.stacks_in(Region(statements[:-1]))) <= (1 - _CHEAP_SHARE) * whole:
            break
        statements.pop()
    return Region(statements)


def _confirm_in_a_worker(
    advice: Advice, target: str, samples: list[tuple[Any, ...]], tuned: TunedFunction, seconds: float
) -> Confirmation:
    """Have a worker compare the tuned source with the original. Raise `WorkerError` if it cannot."""
    calls = pickle_for_worker(list(map(parse_call, samples)), (), "a sample")
    request = TuningRequest(
        "name", target, calls, (), advice.tolerance, Metric(advice.metric), advice.device, True
    )
    with closing(Machine(seconds)) as machine:
        machine.workers.take_turn()
        arguments = confirm, request, tuned.source, dict(tuned.globals.aliases)
        [found] = machine.workers.start(advice.device.kind, "call", *arguments)
    return Confirmation(*found)


def _rounded_up(call_seconds: float) -> int:
    """Return a timeout, in whole minutes' seconds, in which calls that long can be tuned."""
    return 60 * math.ceil(call_seconds * _CALLS_IN_A_SEARCH * 1.5 / 60)
