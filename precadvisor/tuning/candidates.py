"""The mixes that a search proposes: each is built, judged on all samples, and timed against the others."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Generic

from precadvisor.core.trial import Trial, failed_trial
from precadvisor.tuning.budget import Budget
from precadvisor.tuning.judging import Examiner, Judge, Score, is_within
from precadvisor.tuning.report import Proposal
from precadvisor.tuning.tunable import PrecisionMix, Runnable, Tunable

FINALISTS, _CLOSE_SHARE = 2, 0.1


class Candidates(Generic[Score]):
    """One search's proposals, with their errors and times."""

    def __init__(
        self, tunable: Tunable, examiner: Examiner[Score], judge: Judge[Score], budget: Budget
    ) -> None:
        self._tunable, self._request = tunable, tunable.request
        self._examiner, self._judge, self._budget = examiner, judge, budget
        self._runnables: dict[PrecisionMix, Runnable] = {}  # Those that are timed here.
        self.proposals: dict[PrecisionMix, Proposal] = {}
        self.objections: dict[PrecisionMix, str] = {}  # These are ruled out, whatever their error.
        self.on_fp32_arguments: tuple[Trial, Trial] | None = None

    @property
    def can_be_timed(self) -> bool:
        """Whether any candidate runs for real on this machine."""
        return bool(self._runnables)

    def propose(self, mix: PrecisionMix, *, may_gain: bool = True) -> None:
        """Measure the error of these per-operation precisions on all samples, and add them as a candidate.

        `may_gain` is false if the device cannot be faster in them. The candidate is then not built.
        """
        tunable, tolerance = self._tunable, self._request.tolerance
        if mix in self.proposals:
            return
        is_original = mix == tunable.original
        timed = is_original or all(map(tunable.is_timed, set(mix) - set(tunable.original)))
        samples = list(self._judge.all_samples())
        judge = partial(self._judge.trial, mix, limit=tolerance)
        is_reference = mix == tunable.widest and not tunable.rounds_results
        trial = Trial(error=0.0) if is_reference else judge(samples)
        runnable = None
        if is_original:
            runnable = tunable.build(mix)
        elif may_gain and not trial.failure and (timed or trial.meets(self._judge.limit)):
            try:
                runnable = tunable.build(mix)
            except Exception as error:
                trial = failed_trial(error)
        source = runnable.source if runnable else None
        is_emulated_tf32 = "tf32" in mix and not timed  # In NumPy, its source is that of FP32.
        if source and not is_emulated_tf32 and any(source == p.source for p in self.proposals.values()):
            return
        if runnable and timed and not is_original and trial.meets(tolerance):
            trial = judge(samples, runnable=runnable)
        objection, is_widest = self.objections.get(mix), mix == tunable.widest
        limit = tolerance if is_original or is_widest else self._judge.limit
        accurate = is_within(trial, limit) and not objection
        self.proposals[mix] = Proposal(
            tunable.setting(mix), trial, accurate, may_gain, source, objection=objection, is_widest=is_widest
        )
        if runnable and timed and self._request.is_local and not trial.failure:
            self._runnables[mix] = runnable

    def propose_full_accuracy(self, mixes: Sequence[PrecisionMix]) -> None:
        """Add candidates that speed up large solves and matrix products at about the same accuracy.

        They are variants of the precision assignments in `mixes`, with iterative refinement from FP32 factors
        or with FP32 products split into FP16 ones. Assignments that cannot be timed here are skipped.
        """
        timed = [mix for mix in mixes if mix in self._runnables]
        for mix in [each for own in timed for each in self._tunable.at_full_accuracy(own)]:
            if mix not in self.proposals and self._budget.ends_search:
                self._budget.was_enough = False
            else:
                self.propose(mix)

    def fastest_accurate(self, count: int) -> list[PrecisionMix]:
        """Return the `count` fastest per-operation precision assignments that are timed and accurate."""
        timed = [mix for mix in self._runnables if self.proposals[mix].accurate and self._seconds(mix)]
        return sorted(timed, key=self._seconds)[:count]

    def time_newcomers(self) -> None:
        """Time the untimed candidates, together with earlier ones that are within 2× of the fastest."""
        if all(map(self._seconds, self._runnables)):
            return
        accurate = [self._seconds(mix) for mix in self._runnables if self.proposals[mix].accurate]
        fastest = min(filter(None, accurate), default=math.inf)
        self._time([mix for mix in self._runnables if self._seconds(mix) < 2 * fastest], "quick")

    def time_finalists(self) -> None:
        """Time the two fastest candidates for longer if they are noisy, or close to the original's time."""
        original = self._tunable.original
        rivals = [mix for mix in self._runnables if self.proposals[mix].accurate and mix != original]
        rivals.sort(key=self._seconds)
        if not rivals or self._request.precisions or self._budget.ends_search:
            return
        finalists = rivals[:FINALISTS]
        close = abs(self._seconds(rivals[0]) / (self._seconds(original) or 1) - 1) < _CLOSE_SHARE
        noisy = any((self.proposals[mix].trial.spread or 0) > _CLOSE_SHARE for mix in (original, *finalists))
        if close or noisy:
            self._time(finalists, "thorough")
            if any(mix in self._runnables for mix in finalists):
                for mix in rivals[FINALISTS:]:  # They have lost, and their times are from another round.
                    del self.proposals[mix], self._runnables[mix]

    def try_fp32_arguments(self) -> None:
        """Time the user's unchanged function on FP32 copies of its FP64 arguments.

        The result is kept for the report if it is accurate, and at most 10% slower than the best candidate.
        """
        original, request = self._tunable.original, self._request
        is_open = not request.precisions and "fp32" not in request.banned
        if not (is_open and original in self._runnables) or self._budget.ends_search:
            return
        if (found := self._tunable.on_fp32_arguments()) is None:
            return
        runnable, samples = found
        trial = self._judge.trial(("fp32 arguments",), range(samples), runnable=runnable)
        if is_within(trial, self._judge.limit):
            mixes = list(dict.fromkeys([original, *self.fastest_accurate(1)]))
            entries = [(self.proposals[mix], self._runnables[mix]) for mix in mixes]
            entries.append((entries[0][0]._replace(trial=trial), runnable))
            trials = dict(self._examiner.time(entries, "quick", self._budget.deadline))
            *others, own = (trials[index] for index in range(len(entries)))
            if own.seconds and all(own.seconds < (each.seconds or 0) * (1 + _CLOSE_SHARE) for each in others):
                self.on_fp32_arguments = others[0], own

    def _seconds(self, mix: PrecisionMix) -> float:
        """Return the measured time of the candidate with these precisions, or 0 if it has not been timed."""
        return self.proposals[mix].trial.seconds or 0

    def _time(self, mixes: list[PrecisionMix], effort: str) -> None:
        """Time these candidates and the original on the first sample. One that raises drops out as failed."""
        mixes = [mix for mix in dict.fromkeys([self._tunable.original, *mixes]) if mix in self._runnables]
        entries = [(self.proposals[mix], self._runnables[mix]) for mix in mixes]
        for index, trial in self._examiner.time(entries, effort, self._budget.deadline):
            mix, proposal = mixes[index], entries[index][0]
            accurate = proposal.accurate and not trial.failure
            self.proposals[mix] = proposal._replace(trial=trial, accurate=accurate)
            if trial.failure:
                del self._runnables[mix]
