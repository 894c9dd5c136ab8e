"""The search in a worker: it lowers a target to each precision in turn, and proposes settings."""

from collections.abc import Callable, Iterator, Mapping
from typing import Generic

from precadvisor.arrays.values import leaves, size_of, spec_of
from precadvisor.core.precisions import HALVES, PRECISIONS, widest
from precadvisor.core.results import DISTURBED, Finding, Step
from precadvisor.tuning.budget import Budget
from precadvisor.tuning.candidates import FINALISTS, Candidates
from precadvisor.tuning.diagnosis import Symptoms, cured_by, diagnose, diagnose_result, harmless_overflow
from precadvisor.tuning.judging import Examiner, Judge, Score, is_within
from precadvisor.tuning.report import Diagnosis, TuningReport
from precadvisor.tuning.search import SearchStopped, fewest_wide
from precadvisor.tuning.tunable import PrecisionMix, Tunable

_OVERFLOWS = "A step overflows, although the labels came out right."
_ABSORBS = "It absorbs an update, so its error grows with every step beyond the samples'."


def _is_lower(precision: str, other: str) -> bool:
    """Return whether a precision has fewer bits than the other. TF32 comes just under FP32."""
    return PRECISIONS[precision].bits < PRECISIONS[other].bits or (precision, other) == ("tf32", "fp32")


class Tuning(Generic[Score]):
    """One search over a target's precisions. `start` is when the request's time began to run."""

    def __init__(self, tunable: Tunable, examiner: Examiner[Score], start: float) -> None:
        self._tunable, self._request = tunable, tunable.request
        self._budget = Budget(start, self._request.seconds)
        self._judge = Judge(tunable, examiner, self._budget)
        self._candidates = Candidates(tunable, examiner, self._judge, self._budget)
        self._diagnoses: list[Diagnosis] = []
        self._problems: dict[str, dict[int, str]] = {}  # By precision and part.
        self._findings: list[Finding] = []

    def run(self) -> Iterator[TuningReport | str]:
        """Search each lower precision in turn, yielding progress messages and the results so far."""
        tunable, candidates, wide = self._tunable, self._candidates, self._tunable.widest
        if tunable.absorbs_in_a_loop():
            candidates.objections[tunable.original] = _ABSORBS
        candidates.propose(tunable.original)
        yield self._report(final=False)._replace(context=tunable.context())
        if not candidates.proposals[tunable.original].accurate:
            candidates.propose(wide)
            if self._blame_the_result_type():
                yield self._report(final=True)
                return
        candidates.propose_full_accuracy([tunable.original])  # It needs no search, which may use up the time.
        for precision in self._precisions_to_try():
            yield f"lowering {tunable.name} to {precision}"
            mix = self._lower(wide, precision)
            wide = mix if precision == "fp32" else wide
            if candidates.can_be_timed:
                if tunable.trains:  # The diagnosis must not be lost to a type that the device is slow in.
                    yield self._report(final=False)
                yield f"timing {tunable.name}"
                candidates.time_newcomers()
            yield self._report(final=False)
        candidates.time_newcomers()
        candidates.propose_full_accuracy(candidates.fastest_accurate(FINALISTS))
        candidates.time_newcomers()
        candidates.time_finalists()
        candidates.try_fp32_arguments()
        yield self._report(final=True)

    def _blame_the_result_type(self) -> bool:
        """Return whether rounding to the function's return dtype alone exceeds the tolerance.

        If so, record a diagnosis for the statement that computes the result.
        """
        tunable, tolerance = self._tunable, self._request.tolerance
        if not tunable.rounds_results or is_within(self._judge.trial(tunable.widest, [0]), tolerance):
            return False
        if found := tunable.result_part():
            part, precision = found
            diagnosis = diagnose_result(self._step_of(part), tunable.symptoms(None)[part], precision)
            self._diagnoses.append(diagnosis)
            self._problems[precision] = {part: diagnosis.problem}
        return True

    def _precisions_to_try(self) -> list[str]:
        """Return the precisions to lower the target to, the widest first."""
        tunable, request, reference = self._tunable, self._request, self._judge.reference_precision
        lower = [p for p in ("fp32", "tf32", *HALVES, "int8") if _is_lower(p, reference)]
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
        if self._budget.ends_search or (not may_gain and "fp64" in tunable.original):
            if may_gain:
                self._budget.was_enough = False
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
        if forced := frozenset(overflowing if self._judge.has_only_labels else ()):
            self._candidates.objections[uniform] = _OVERFLOWS
        if absorbed := absorbing.intersection(suspects):
            forced |= absorbed
            self._candidates.objections[uniform] = _ABSORBS
        rest = [part for part in suspects if part not in forced]
        needed = forced | self._search(rest, lambda kept: lowered(kept | forced))
        if needed and (refuting := self._judge.search_samples[-1]):  # That sample shows the cause.
            symptoms = tunable.symptoms(uniform, refuting)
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
        lacks_range = precision == "fp16" and (overflowing or tunable.trains)
        if needed and lacks_range and not self._judge.has_only_labels:
            mixes += tunable.with_more_range(best, needed)
        for mix in mixes:
            self._candidates.propose(mix, may_gain=may_gain)
        return best

    def _compare_with_the_other_half(self, precision: str) -> None:
        """Retry a training step that failed in FP16 in BF16, or the reverse. If it passes, say so.

        `precision` is the type that failed. The remark is added to the latest diagnosis.
        """
        other, diagnosis = "bf16" if precision == "fp16" else "fp16", self._diagnoses[-1]
        curable = ("overflow", "underflow") if other == "bf16" else ("rounding", "cancellation")
        if other in self._request.banned or diagnosis.problem not in curable:
            return
        if self._judge.passes((other,) * len(self._tunable.widest), self._judge.all_samples()):
            self._diagnoses[-1] = cured_by(diagnosis, other)

    def _search(
        self, suspects: list[int], lowered: Callable[[frozenset[int]], PrecisionMix]
    ) -> frozenset[int]:
        """Return the fewest `suspects`, operations or layers, that must stay in high precision to pass.

        `lowered` takes such a set, and gives the per-operation precisions with all the others lowered.
        """
        while True:
            earlier_runs = self._judge.runs

            def passes(kept: frozenset[int], earlier_runs: int = earlier_runs) -> bool:
                if self._budget.ends_search:
                    self._budget.was_enough = False
                    raise SearchStopped
                if self._judge.runs - earlier_runs >= self._tunable.most_trials:
                    raise SearchStopped
                return self._judge.passes(lowered(kept), self._judge.search_samples)

            needed = fewest_wide(suspects, passes)
            if (
                len(needed) == len(suspects)
                or (sample := self._judge.refuting_sample(lowered(needed))) is None
            ):
                return needed
            self._judge.search_samples.append(sample)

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

    def _report(self, *, final: bool) -> TuningReport:
        """Return a report of the candidates, diagnoses and warnings that the search has found so far.

        It is marked complete only if `final` is set and nothing was skipped for lack of time.
        """
        tunable = self._tunable
        proposals = [
            proposal._replace(steps=tunable.steps(mix, self._problems_of(mix)))
            for mix, proposal in self._candidates.proposals.items()
        ]
        arrays = [value for value in leaves(tunable.calls[0].values) if spec_of(value)]
        return TuningReport(
            name=tunable.name,
            kind=tunable.kind,
            shape=tuple(getattr(max(arrays, key=size_of), "shape", ())) if arrays else (),
            proposals=tuple(proposals),
            diagnoses=tuple(self._diagnoses),
            findings=(*tunable.findings, *self._findings, *self._too_few_samples(), *self._disturbance()),
            reference=self._judge.reference_precision,
            complete=final and self._budget.was_enough,
            context=None,
            tolerance=self._request.tolerance,
            metric=self._request.metric,
            on_fp32_arguments=self._candidates.on_fp32_arguments,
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
        if len(self._judge.search_samples) < len(self._tunable.calls) or not self._tunable.calls[0].values:
            return []
        what = "one sample" if len(self._tunable.calls) == 1 else "every sample"
        message = f"The search used {what}, so there were too few to confirm the result on unseen data."
        return [Finding("too-few-samples", "warning", message, "Give three or more, as varied as your data.")]

    def _disturbance(self) -> list[Finding]:
        """Return a warning if an accurate candidate's timing was disturbed, as by another process."""
        causes = [each.trial.disturbance for each in self._candidates.proposals.values() if each.accurate]
        if not (cause := next(filter(None, causes), None)):
            return []
        message = f"While it was timed, {cause}."
        return [Finding(DISTURBED, "warning", message, "Tune again when the device is idle.")]
