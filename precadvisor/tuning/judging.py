"""Runs a target's samples in a mix of precisions, and judges their error against the reference."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np

from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import widest
from precadvisor.core.trial import Trial, failed_trial
from precadvisor.tuning.budget import Budget
from precadvisor.tuning.original import copy_outputs
from precadvisor.tuning.report import Proposal
from precadvisor.tuning.samples import SampleCall
from precadvisor.tuning.tunable import Outputs, PrecisionMix, Runnable, Tunable

Score = TypeVar("Score")


class Examiner(Protocol[Score]):
    """The judge and the timer that the search borrows from the common trials."""

    def score(self, references: Outputs, outputs: Outputs, call: SampleCall) -> Score:
        """Compare one sample's outputs with the reference's."""

    def judge(self, scores: Sequence[Score]) -> Trial:
        """Combine the errors of several samples into a `Trial` that has an accuracy but no time."""

    def time(
        self, entries: Sequence[tuple[Proposal, Runnable]], effort: str, deadline: float
    ) -> Iterator[tuple[int, Trial]]:
        """Time the proposals' calls against each other, and yield each one's index with its trial."""


def is_within(trial: Trial, limit: float) -> bool:
    """Return whether a trial ran, and its error is within the limit."""
    return not trial.failure and trial.meets(limit)


class Judge(Generic[Score]):
    """The errors of one target's mixes. It remembers each sample's score, and each mix that raised."""

    def __init__(self, tunable: Tunable, examiner: Examiner[Score], budget: Budget) -> None:
        """Set the error that a candidate may have. Raise `BadInput` if the reference has no finite value."""
        self._tunable, self._request = tunable, tunable.request
        self._examiner, self._budget = examiner, budget
        self._scores: dict[tuple[PrecisionMix, int], Score] = {}  # By mix and sample.
        self._failures: dict[PrecisionMix, Trial] = {}
        self.search_samples = [0]  # The others only confirm a result, and join if they refute it.
        self.reference_precision = widest(tunable.widest or ["fp64"])
        floats = [values.size for values in tunable.reference(0) if values.dtype.kind in "fc"]
        if floats and not any(np.isfinite(values).any() for values in tunable.reference(0)):
            raise BadInput(f"{tunable.name} gives no finite value even in {self.reference_precision}")
        self.has_only_labels = not (floats or tunable.trains)
        # The error of a few values varies much from one input to the next, so those get more room.
        draws = math.inf if tunable.trains else min(floats, default=math.inf) * len(tunable.calls)
        self.limit = self._request.tolerance * min(1 / (1 + 3 / math.sqrt(draws or 1)), 0.95)

    @property
    def runs(self) -> int:
        """How many traced or emulated runs have been judged, those that raised included."""
        return len(self._scores) + len(self._failures)

    def trial(
        self,
        mix: PrecisionMix,
        samples: Iterable[int],
        *,
        limit: float | None = None,
        runnable: Runnable | None = None,
    ) -> Trial:
        """Run the samples with the per-operation precisions in `mix`, and return their error as a trial.

        With `runnable`, that built version runs in place of the traced or emulated one. It stops at a sample
        whose error is over `limit`, unless the metric pools the samples.
        """
        scores = []
        for sample in samples:
            if mix in self._failures or (score := self._score(mix, sample, runnable)) is None:
                return self._failures[mix]
            scores.append(score)
            alone = self._examiner.judge([score])
            is_over = not (self._request.metric.pools_rows or alone.meets(limit or self.limit))
            if is_over or not alone.finite:
                break
        return self._examiner.judge(scores)

    def passes(self, mix: PrecisionMix, samples: Iterable[int]) -> bool:
        """Return whether the mix runs on these samples, with an error within the limit."""
        return is_within(self.trial(mix, samples), self.limit)

    def _score(self, mix: PrecisionMix, sample: int, runnable: Runnable | None) -> Score | None:
        """Return the error of `mix`, or of its built `runnable`, on one sample. None means that it raised."""
        if not runnable and (mix, sample) in self._scores:
            return self._scores[mix, sample]
        reference, call = self._tunable.reference(sample), self._tunable.calls[sample]
        try:
            if runnable is None:
                outputs = self._tunable.outputs(mix, sample)
            else:
                outputs = runnable.outputs(sample) if runnable.outputs else copy_outputs(runnable.run(call))
        except BadInput:
            raise
        except Exception as error:  # Such as a matrix that rounding has made singular.
            self._failures[mix] = failed_trial(error)
            return None
        score = self._examiner.score(reference, outputs, call)
        if not runnable:
            self._scores[mix, sample] = score
        return score

    def all_samples(self) -> Iterator[int]:
        """Yield sample indices: those that the search used, and then the held-out ones while time remains."""
        yield from self.search_samples
        for sample in range(len(self._tunable.calls)):
            if sample > 1 and self._budget.ends_work:
                self._budget.was_enough = False
            elif sample not in self.search_samples:
                yield sample

    def refuting_sample(self, mix: PrecisionMix) -> int | None:
        """Return the index of a held-out sample on which the per-operation precisions in `mix` fail.

        Return None if they pass, or if the search has already used every sample.
        """
        unseen: list[int] = []

        def samples() -> Iterator[int]:
            for sample in self.all_samples():
                if sample not in self.search_samples:
                    unseen.append(sample)
                yield sample

        trial = self.trial(mix, samples())
        if is_within(trial, self.limit) or not unseen:
            return None
        if trial.error is None or not self._request.metric.pools_rows:  # It stopped at the first that failed.
            return unseen[-1]
        return max(unseen, key=lambda sample: self.trial(mix, [sample]).error or 0)
