"""The search in a worker: it lowers a target to each precision in turn, and proposes settings."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Generic, Protocol, TypeVar

import numpy as np

from precadvisor.arrays.values import leaves, size_of, spec_of
from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import HALVES, PRECISIONS, widest
from precadvisor.core.results import DISTURBED, Finding, Step
from precadvisor.core.trial import Trial, failed_trial
from precadvisor.tuning.diagnosis import Symptoms, cured_by, diagnose, diagnose_result, harmless_overflow
from precadvisor.tuning.original import copy_outputs
from precadvisor.tuning.report import Diagnosis, Proposal, TuningReport
from precadvisor.tuning.samples import SampleCall
from precadvisor.tuning.search import SearchStopped, fewest_wide
from precadvisor.tuning.tunable import Outputs, PrecisionMix, Runnable, Tunable

_SEARCHING_SHARE, _WORKING_SHARE = 0.55, 0.85  # Of the time.
_CLOSE_SHARE, _FINALISTS = 0.1, 2
_OVERFLOWS = "A step overflows, although the labels came out right."
_ABSORBS = "It absorbs an update, so its error grows with every step beyond the samples'."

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


def _is_lower(precision: str, other: str) -> bool:
    """Return whether a precision has fewer bits than the other. TF32 comes just under FP32."""
    return PRECISIONS[precision].bits < PRECISIONS[other].bits or (precision, other) == ("tf32", "fp32")


class Tuning(Generic[Score]):
    """One search over a target's precisions. `start` is when the request's time began to run."""

    def __init__(self, tunable: Tunable, examiner: Examiner[Score], start: float) -> None:
        self._tunable, self._request = tunable, tunable.request
        self._examiner, self._start = examiner, start
        self._deadline = start + self._request.seconds * _WORKING_SHARE
        self._scores: dict[tuple[PrecisionMix, int], Score] = {}  # By mix and sample.
        self._failures: dict[PrecisionMix, Trial] = {}
        self._search_samples = [0]  # The others only confirm a result, and join if they refute it.
        self._proposals: dict[PrecisionMix, Proposal] = {}
        self._runnables: dict[PrecisionMix, Runnable] = {}  # Those that are timed here.
        self._diagnoses: list[Diagnosis] = []
        self._problems: dict[str, dict[int, str]] = {}  # By precision and part.
        self._findings: list[Finding] = []
        self._objections: dict[PrecisionMix, str] = {}  # These are ruled out, whatever their error.
        self._on_fp32_arguments: tuple[Trial, Trial] | None = None
        self._complete, self._reference = True, widest(tunable.widest or ["fp64"])
        floats = [values.size for values in tunable.reference(0) if values.dtype.kind in "fc"]
        if floats and not any(np.isfinite(values).any() for values in tunable.reference(0)):
            raise BadInput(f"{tunable.name} gives no finite value even in {self._reference}")
        self._only_labels = not (floats or tunable.trains)
        # The error of a few values varies much from one input to the next, so those get more room.
        draws = math.inf if tunable.trains else min(floats, default=math.inf) * len(tunable.calls)
        self._limit = self._request.tolerance * min(1 / (1 + 3 / math.sqrt(draws or 1)), 0.95)

    def run(self) -> Iterator[TuningReport | str]:
        """Search each lower precision in turn, yielding progress messages and the results so far."""
        tunable, wide = self._tunable, self._tunable.widest
        if tunable.absorbs_in_a_loop():
            self._objections[tunable.original] = _ABSORBS
        self._propose(tunable.original)
        yield self._report(final=False)._replace(context=tunable.context())
        if not self._proposals[tunable.original].accurate:
            self._propose(wide)
            if self._blame_the_result_type():
                yield self._report(final=True)
                return
        self._propose_full_accuracy([tunable.original])  # It needs no search, which may use up the time.
        for precision in self._precisions_to_try():
            yield f"lowering {tunable.name} to {precision}"
            mix = self._lower(wide, precision)
            wide = mix if precision == "fp32" else wide
            if self._runnables:
                if tunable.trains:  # The diagnosis must not be lost to a type that the device is slow in.
                    yield self._report(final=False)
                yield f"timing {tunable.name}"
                self._time_newcomers()
            yield self._report(final=False)
        self._time_newcomers()
        self._propose_full_accuracy(self._fastest_accurate(_FINALISTS))
        self._time_newcomers()
        self._time_finalists()
        self._try_fp32_arguments()
        yield self._report(final=True)

    def _blame_the_result_type(self) -> bool:
        """Return whether rounding to the function's return dtype alone exceeds the tolerance.

        If so, record a diagnosis for the statement that computes the result.
        """
        tunable = self._tunable
        if not tunable.rounds_results or _meets(self._judge(tunable.widest, [0]), self._request.tolerance):
            return False
        if found := tunable.result_part():
            part, precision = found
            diagnosis = diagnose_result(self._step_of(part), tunable.symptoms(None)[part], precision)
            self._diagnoses.append(diagnosis)
            self._problems[precision] = {part: diagnosis.problem}
        return True

    def _fastest_accurate(self, count: int) -> list[PrecisionMix]:
        """Return the `count` fastest per-operation precision assignments that are timed and accurate."""
        timed = [mix for mix in self._runnables if self._proposals[mix].accurate and self._seconds(mix)]
        return sorted(timed, key=self._seconds)[:count]

    def _propose_full_accuracy(self, mixes: Sequence[PrecisionMix]) -> None:
        """Add candidates that speed up large solves and matrix products without losing accuracy.

        They are variants of the precision assignments in `mixes`, with iterative refinement from FP32 factors
        or with FP32 products split into FP16 ones. Assignments that cannot be timed here are skipped.
        """
        timed = [mix for mix in mixes if mix in self._runnables]
        for mix in [each for own in timed for each in self._tunable.at_full_accuracy(own)]:
            if mix not in self._proposals and self._is_late(_SEARCHING_SHARE):
                self._complete = False
            else:
                self._propose(mix)

    def _try_fp32_arguments(self) -> None:
        """Time the user's unchanged function on FP32 copies of its FP64 arguments.

        The result is kept for the report if it is accurate, and at most 10% slower than the best candidate.
        """
        original, request = self._tunable.original, self._request
        is_open = not request.precisions and "fp32" not in request.banned
        if not (is_open and original in self._runnables) or self._is_late(_SEARCHING_SHARE):
            return
        if (found := self._tunable.on_fp32_arguments()) is None:
            return
        runnable, samples = found
        if _meets(trial := self._judge(("fp32 arguments",), range(samples), runnable=runnable), self._limit):
            mixes = list(dict.fromkeys([original, *self._fastest_accurate(1)]))
            entries = [(self._proposals[mix], self._runnables[mix]) for mix in mixes]
            entries.append((entries[0][0]._replace(trial=trial), runnable))
            trials = dict(self._examiner.time(entries, "quick", self._deadline))
            *others, own = (trials[index] for index in range(len(entries)))
            if own.seconds and all(own.seconds < (each.seconds or 0) * (1 + _CLOSE_SHARE) for each in others):
                self._on_fp32_arguments = others[0], own

    def _precisions_to_try(self) -> list[str]:
        """Return the precisions to lower the target to, the widest first."""
        tunable, request = self._tunable, self._request
        lower = [p for p in ("fp32", "tf32", *HALVES, "int8") if _is_lower(p, self._reference)]
        if tunable.kind != "function":  # A model's TF32 is tried in the race of runtimes.
            lower = [p for p in lower if p != "tf32"]
        if request.precisions:  # FP32 is then still the type of the steps that cannot go as low as asked.
            lower = [p for p in lower if any(p == q or _is_lower(q, p) for q in request.precisions)]
            return [p for p in lower if p in (*request.precisions, "fp32") and tunable.lowerable(p)]
        usual = [p for p in lower if p in ("fp32", "fp16", *tunable.original) or tunable.gains_from(p)]
        return [p for p in usual if p not in request.banned and tunable.lowerable(p)]

    def _lower(self, wide: PrecisionMix, precision: str) -> PrecisionMix:
        """Move as many operations or layers as accuracy allows to `precision`, and return the assignment.

        `wide` has the precision that each starts from. The result and its variants become proposals.
        """
        tunable, asked = self._tunable, self._request.precisions

        def lowered(kept: frozenset[int]) -> PrecisionMix:
            parts = {p for p in tunable.lowerable(precision) if "fp32" in (wide[p], precision)} - kept
            return tuple(precision if part in parts else own for part, own in enumerate(wide))

        may_gain = tunable.gains_from(precision) or precision in (*asked, *tunable.original)
        if self._is_late(_SEARCHING_SHARE) or (not may_gain and "fp64" in tunable.original):
            if may_gain:
                self._complete = False
            self._diagnose_by_range(precision)
            return wide
        if (uniform := lowered(frozenset())) == wide:
            return wide
        symptoms = tunable.symptoms(uniform)
        suspicion = tunable.suspicion(symptoms, precision)
        suspects = [part for part, own in enumerate(wide) if uniform[part] != own]
        overflowing = [
            part
            for part, each in symptoms.items()
            if each.out_of_range(precision) == "overflow" and part in suspects
        ]
        absorbing = tunable.absorbing(symptoms, precision)
        suspects.sort(key=lambda part: -suspicion.get(part, 0))
        # A few labels or tokens can come out right in spite of an overflow, and the next ones wrong.
        if forced := frozenset(overflowing if self._only_labels else ()):
            self._objections[uniform] = _OVERFLOWS
        if absorbed := absorbing.intersection(suspects):
            forced |= absorbed
            self._objections[uniform] = _ABSORBS
        rest = [part for part in suspects if part not in forced]
        needed = forced | self._search(rest, lambda kept: lowered(kept | forced))
        if needed and self._search_samples[-1]:  # The sample that refuted an earlier result shows the cause.
            symptoms = tunable.symptoms(uniform, self._search_samples[-1])
        blamed = tunable.blamed(needed, symptoms)
        if absorbed:  # The parts that only hold the variable have no problem of their own.
            blamed = blamed - absorbing | {p for p, each in symptoms.items() if each.is_absorbed(precision)}
        self._diagnose([part for part in symptoms if part in blamed], symptoms, precision)
        if needed and tunable.trains:
            self._compare_with_the_other_half(precision)
        if overflowing and not needed and not tunable.trains:  # There, a lower loss scale may have cured it.
            first = overflowing[0]
            self._findings.append(harmless_overflow(self._step_of(first), symptoms[first], precision))
        best = lowered(needed)
        mixes = [uniform, best]
        must_go_low = asked and widest(tunable.original) not in asked
        if tunable.is_timed(precision) and not must_go_low:
            mixes += tunable.with_fewer_casts(best, wide)
            mixes += [] if forced else tunable.by_hand(best, precision)
        if needed and (overflowing or tunable.trains) and precision == "fp16" and not self._only_labels:
            mixes += tunable.with_more_range(best, needed)
        for mix in mixes:
            self._propose(mix, may_gain=may_gain)
        return best

    def _compare_with_the_other_half(self, precision: str) -> None:
        """Retry a training step that failed in FP16 in BF16, or the reverse. If it passes, say so.

        `precision` is the type that failed. The remark is added to the latest diagnosis.
        """
        other, diagnosis = "bf16" if precision == "fp16" else "fp16", self._diagnoses[-1]
        curable = ("overflow", "underflow") if other == "bf16" else ("rounding", "cancellation")
        if other in self._request.banned or diagnosis.problem not in curable:
            return
        if _meets(self._judge((other,) * len(self._tunable.widest), self._all_samples()), self._limit):
            self._diagnoses[-1] = cured_by(diagnosis, other)

    def _search(
        self, suspects: list[int], lowered: Callable[[frozenset[int]], PrecisionMix]
    ) -> frozenset[int]:
        """Return the fewest `suspects`, operations or layers, that must stay in high precision to pass.

        `lowered` takes such a set, and gives the per-operation precisions with all the others lowered.
        """
        while True:
            earlier_runs = len(self._scores) + len(self._failures)

            def passes(kept: frozenset[int], earlier_runs: int = earlier_runs) -> bool:
                if self._is_late(_SEARCHING_SHARE):
                    self._complete = False
                    raise SearchStopped
                if len(self._scores) + len(self._failures) - earlier_runs >= self._tunable.most_trials:
                    raise SearchStopped
                return _meets(self._judge(lowered(kept), self._search_samples), self._limit)

            needed = fewest_wide(suspects, passes)
            if len(needed) == len(suspects) or (sample := self._refuting_sample(lowered(needed))) is None:
                return needed
            self._search_samples.append(sample)

    def _refuting_sample(self, mix: PrecisionMix) -> int | None:
        """Return the index of a held-out sample on which the per-operation precisions in `mix` fail.

        Return None if they pass, or if the search has already used every sample.
        """
        unseen: list[int] = []

        def samples() -> Iterator[int]:
            for sample in self._all_samples():
                if sample not in self._search_samples:
                    unseen.append(sample)
                yield sample

        trial = self._judge(mix, samples())
        if _meets(trial, self._limit) or not unseen:
            return None
        if trial.error is None or not self._request.metric.pools_rows:  # It stopped at the first that failed.
            return unseen[-1]
        return max(unseen, key=lambda sample: self._judge(mix, [sample]).error or 0)

    def _all_samples(self) -> Iterator[int]:
        """Yield sample indices: those that the search used, and then the held-out ones while time remains."""
        yield from self._search_samples
        for sample in range(len(self._tunable.calls)):
            if sample > 1 and self._is_late(_WORKING_SHARE):
                self._complete = False
            elif sample not in self._search_samples:
                yield sample

    def _judge(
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
            is_over = not (self._request.metric.pools_rows or alone.meets(limit or self._limit))
            if is_over or not alone.finite:
                break
        return self._examiner.judge(scores)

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

    def _diagnose(self, parts: list[int], symptoms: Mapping[int, Symptoms], precision: str) -> None:
        """Record why each of these operations or layers fails in the precision, and explain the worst."""
        parts = sorted(parts, key=lambda part: symptoms[part].urgency(precision))
        self._problems[precision] = {part: symptoms[part].problem(precision) for part in parts}
        self._diagnoses += [diagnose(self._step_of(part), symptoms[part], precision) for part in parts[:1]]

    def _diagnose_by_range(self, precision: str) -> None:
        """Explain which step would overflow or underflow in the precision, from its recorded values alone."""
        ranges = self._tunable.symptoms(None)
        self._diagnose([p for p, each in ranges.items() if each.out_of_range(precision)], ranges, precision)
        del self._problems[precision]

    def _step_of(self, part: int) -> Step:
        """Return the source statement or the layer that holds the operation with this index."""
        details = self._tunable.steps(self._tunable.original, {part: "marked"})
        return next(detail.step for detail in details if detail.step.problem)

    def _propose(self, mix: PrecisionMix, *, may_gain: bool = True) -> None:
        """Measure the error of these per-operation precisions on all samples, and add them as a candidate.

        `may_gain` is false if the device cannot be faster in them. The candidate is then not built.
        """
        tunable, tolerance = self._tunable, self._request.tolerance
        if mix in self._proposals:
            return
        is_original = mix == tunable.original
        timed = is_original or all(map(tunable.is_timed, set(mix) - set(tunable.original)))
        samples = list(self._all_samples())
        judge = partial(self._judge, mix, limit=tolerance)
        is_reference = mix == tunable.widest and not tunable.rounds_results
        trial = Trial(error=0.0) if is_reference else judge(samples)
        runnable = None
        if is_original:
            runnable = tunable.build(mix)
        elif may_gain and not trial.failure and (timed or trial.meets(self._limit)):
            try:
                runnable = tunable.build(mix)
            except Exception as error:
                trial = failed_trial(error)
        source = runnable.source if runnable else None
        is_emulated_tf32 = "tf32" in mix and not timed  # In NumPy, its source is that of FP32.
        if source and not is_emulated_tf32 and any(source == p.source for p in self._proposals.values()):
            return
        if runnable and timed and not is_original and trial.meets(tolerance):
            trial = judge(samples, runnable=runnable)
        objection, is_widest = self._objections.get(mix), mix == tunable.widest
        accurate = _meets(trial, tolerance if is_original or is_widest else self._limit) and not objection
        self._proposals[mix] = Proposal(
            tunable.setting(mix), trial, accurate, may_gain, source, objection=objection, is_widest=is_widest
        )
        if runnable and timed and self._request.is_local and not trial.failure:
            self._runnables[mix] = runnable

    def _seconds(self, mix: PrecisionMix) -> float:
        """Return the measured time of the candidate with these precisions, or 0 if it has not been timed."""
        return self._proposals[mix].trial.seconds or 0

    def _time_newcomers(self) -> None:
        """Time the untimed candidates, together with earlier ones that are within 2× of the fastest."""
        if all(map(self._seconds, self._runnables)):
            return
        accurate = [self._seconds(mix) for mix in self._runnables if self._proposals[mix].accurate]
        fastest = min(filter(None, accurate), default=math.inf)
        self._time([mix for mix in self._runnables if self._seconds(mix) < 2 * fastest], "quick")

    def _time_finalists(self) -> None:
        """Time the two fastest candidates for longer if they are noisy, or close to the original's time."""
        original = self._tunable.original
        rivals = [mix for mix in self._runnables if self._proposals[mix].accurate and mix != original]
        rivals.sort(key=self._seconds)
        if not rivals or self._request.precisions or self._is_late(_SEARCHING_SHARE):
            return
        finalists = rivals[:_FINALISTS]
        close = abs(self._seconds(rivals[0]) / (self._seconds(original) or 1) - 1) < _CLOSE_SHARE
        noisy = any((self._proposals[mix].trial.spread or 0) > _CLOSE_SHARE for mix in (original, *finalists))
        if close or noisy:
            self._time(finalists, "thorough")
            if any(mix in self._runnables for mix in finalists):
                for mix in rivals[_FINALISTS:]:  # They have lost, and their times are from another round.
                    del self._proposals[mix], self._runnables[mix]

    def _time(self, mixes: list[PrecisionMix], effort: str) -> None:
        """Time these candidates and the original on the first sample. One that raises drops out as failed."""
        mixes = [mix for mix in dict.fromkeys([self._tunable.original, *mixes]) if mix in self._runnables]
        entries = [(self._proposals[mix], self._runnables[mix]) for mix in mixes]
        for index, trial in self._examiner.time(entries, effort, self._deadline):
            mix, proposal = mixes[index], entries[index][0]
            accurate = proposal.accurate and not trial.failure
            self._proposals[mix] = proposal._replace(trial=trial, accurate=accurate)
            if trial.failure:
                del self._runnables[mix]

    def _is_late(self, share: float) -> bool:
        """Return whether the fraction `share` of the search's time budget has been used."""
        return time.monotonic() > self._start + share * self._request.seconds

    def _report(self, *, final: bool) -> TuningReport:
        """Return a report of the candidates, diagnoses and warnings that the search has found so far.

        It is marked complete only if `final` is set and nothing was skipped for lack of time.
        """
        tunable = self._tunable
        proposals = [
            proposal._replace(steps=tunable.steps(mix, self._problems_of(mix)))
            for mix, proposal in self._proposals.items()
        ]
        arrays = [value for value in leaves(tunable.calls[0].values) if spec_of(value)]
        return TuningReport(
            name=tunable.name,
            kind=tunable.kind,
            shape=tuple(getattr(max(arrays, key=size_of), "shape", ())) if arrays else (),
            proposals=tuple(proposals),
            diagnoses=tuple(self._diagnoses),
            findings=(*tunable.findings, *self._findings, *self._too_few_samples(), *self._disturbance()),
            reference=self._reference,
            complete=final and self._complete,
            context=None,
            tolerance=self._request.tolerance,
            metric=self._request.metric,
            on_fp32_arguments=self._on_fp32_arguments,
        )

    def _problems_of(self, mix: PrecisionMix) -> dict[int, str]:
        """Return why operations could not go lower than in `mix`, such as "overflow", by their index."""
        lowest = self._tunable.setting(mix).precision
        if own := self._problems.get("fp32", {}) | self._problems.get(lowest, {}):
            return own
        narrower = (
            found
            for precision, found in self._problems.items()
            if precision not in mix and not _is_lower(lowest, precision)
        )
        problems = next(narrower, {})
        unchanged = mix in (self._tunable.original, self._tunable.widest)
        return {part: p for part, p in problems.items() if unchanged or p in ("overflow", "underflow")}

    def _too_few_samples(self) -> list[Finding]:
        """Return a warning if the search used every sample, so that none was left to validate its result."""
        if len(self._search_samples) < len(self._tunable.calls) or not self._tunable.calls[0].values:
            return []
        what = "one sample" if len(self._tunable.calls) == 1 else "every sample"
        message = f"The search used {what}, so there were too few to confirm the result on unseen data."
        return [Finding("too-few-samples", "warning", message, "Give three or more, as varied as your data.")]

    def _disturbance(self) -> list[Finding]:
        """Return a warning if an accurate candidate's timing was disturbed, as by another process."""
        causes = [each.trial.disturbance for each in self._proposals.values() if each.accurate]
        if not (cause := next(filter(None, causes), None)):
            return []
        message = f"While it was timed, {cause}."
        return [Finding(DISTURBED, "warning", message, "Tune again when the device is idle.")]


def _meets(trial: Trial, limit: float) -> bool:
    """Return whether a trial ran, and its error is within the limit."""
    return not trial.failure and trial.meets(limit)
