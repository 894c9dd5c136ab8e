"""How a target is tuned, in a worker: each lower precision in turn is examined, searched and confirmed."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from precadvisor.backends import backend_of
from precadvisor.backends.sampler import TimedCall, sample, wall_clock_burst
from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import HALVES, PRECISIONS, widest
from precadvisor.core.results import DISTURBED, Finding, Step
from precadvisor.core.units import describe_exception
from precadvisor.tuning.arrays import count_of, form_of, leaves, on_host
from precadvisor.tuning.diagnosis import Symptoms, fault_of, harmless_overflow
from precadvisor.tuning.job import Fault, Report, Tried
from precadvisor.tuning.samples import Call
from precadvisor.tuning.search import Enough, fewest_wide
from precadvisor.tuning.subject import Built, Plan, Subject

# The error of some outputs against the reference's, given the call. It is infinite if they are not finite.
Judge = Callable[[Sequence[Any], Sequence[Any], Call], float]

_SEARCHING_SHARE, _WORKING_SHARE = 0.55, 0.85  # Of the time.
_SECONDS_PER_RIVAL, _LEAST_TIMINGS = 0.5, 7
_DOUBTFUL_SHARE, _FINALISTS = 0.1, 2


def _is_lower(precision: str, other: str) -> bool:
    return PRECISIONS[precision].bits < PRECISIONS[other].bits


class Tuning:
    def __init__(self, subject: Subject, judge: Judge, start: float) -> None:
        self._subject, self._job, self._judge, self._start = subject, subject.job, judge, start
        self._errors: dict[tuple[Plan, int], float] = {}
        self._failures: dict[Plan, str] = {}
        self._searched_with = [0]  # The other samples only confirm, unless one refutes a result.
        self._tried: dict[Plan, Tried] = {}
        self._built: dict[Plan, Built] = {}
        self._faults: list[Fault] = []
        self._problems: dict[str, dict[int, str]] = {}
        self._findings: list[Finding] = []
        self._refuted: set[Plan] = set()  # By their ranges, whatever their error.
        self._disturbance: list[Finding] = []
        self._complete = True
        # The error of a few values varies much from one input to the next, so those get more room.
        floats = [values.size for values in subject.reference(0) if values.dtype.kind in "fc"]
        if floats and not any(np.isfinite(values).any() for values in subject.reference(0)):
            raise BadInput(f"{subject.name} gives no finite value even in {widest(subject.widest)}")
        self._only_labels = not floats
        draws = min(floats, default=math.inf) * len(subject.calls)
        self._limit = self._job.tolerance * min(1 / (1 + 3 / math.sqrt(draws or 1)), 0.95)

    def run(self) -> Iterator[Report | str]:
        """Yields what it is about to do, and a report whenever it knows more."""
        subject, wide = self._subject, self._subject.widest
        self._enter(subject.own, original=True)
        yield self._report(final=False)._replace(needs=subject.needs())
        if not self._tried[subject.own].accurate:
            self._enter(wide)
        for precision in self._ladder():
            yield f"lowering {subject.name} to {precision}"
            plan = self._lower(wide, precision)
            wide = plan if precision == "fp32" else wide
            yield f"timing {subject.name}"
            self._time_newcomers()
            yield self._report(final=False)
        self._time_newcomers()
        self._time_finalists()
        yield self._report(final=True)

    def _ladder(self) -> list[str]:
        subject, job = self._subject, self._job
        lower = [p for p in ("fp32", *HALVES, "int8") if _is_lower(p, widest(subject.widest))]
        if job.precisions:  # FP32 is then still the type of the steps that cannot go as low as asked.
            lower = [p for p in lower if any(p == q or _is_lower(q, p) for q in job.precisions)]
            return [p for p in lower if p in (*job.precisions, "fp32") and subject.lowerable(p)]
        usual = [p for p in lower if p in ("fp32", "fp16", *subject.own) or subject.gains_from(p)]
        return [p for p in usual if p not in job.banned and subject.lowerable(p)]

    def _lower(self, wide: Plan, precision: str) -> Plan:
        """The plan with as much in the precision as can be."""
        subject = self._subject

        def lowered(kept: frozenset[int]) -> Plan:
            ready = (p for p in subject.lowerable(precision) if "fp32" in (wide[p], precision))
            parts = set(ready) - kept
            return tuple(precision if part in parts else own for part, own in enumerate(wide))

        useless = not (subject.gains_from(precision) or precision in (*self._job.precisions, *subject.own))
        if self._is_late(_SEARCHING_SHARE) or (useless and "fp64" in subject.own):
            self._complete &= useless
            ranges = subject.symptoms(None)
            self._blame([p for p, s in ranges.items() if s.out_of_range(precision)], ranges, precision)
            self._problems.pop(precision, None)
            return wide
        if lowered(frozenset()) == wide:
            return wide
        symptoms = subject.symptoms(lowered(frozenset()))
        suspicion, uniform = subject.suspicion(symptoms, precision), lowered(frozenset())
        suspects = [part for part, own in enumerate(wide) if uniform[part] != own]
        suspects.sort(key=lambda part: -suspicion.get(part, 0))
        overflowing = [
            p
            for p in symptoms
            if uniform[p : p + 1] != wide[p : p + 1] and symptoms[p].out_of_range(precision) == "overflow"
        ]
        # A few labels or tokens can come out right in spite of an overflow, and the next ones wrong.
        forced = frozenset(overflowing if self._only_labels else ())
        self._refuted |= {uniform} if forced else set()
        rest = [part for part in suspects if part not in forced]
        needed = forced | self._search(rest, lambda kept: lowered(kept | forced))
        if needed and self._searched_with[-1]:  # The sample that refuted an earlier result shows the cause.
            symptoms = subject.symptoms(uniform, self._searched_with[-1])
        blamed = subject.blamed(needed, symptoms)
        self._blame([part for part in symptoms if part in blamed], symptoms, precision)
        if overflowing and not needed:
            self._findings.append(
                harmless_overflow(self._step_of(overflowing[0]), symptoms[overflowing[0]], precision)
            )
        plans = [uniform, lowered(needed)]
        must_go_low = self._job.precisions and widest(subject.own) not in self._job.precisions
        if subject.is_timed(precision) and not must_go_low:
            plans += subject.cheaper(lowered(needed), wide)
        if needed and overflowing and precision == "fp16" and not self._only_labels:
            plans += subject.with_more_range(lowered(needed), needed)
        for plan in plans:
            self._enter(plan, useless=useless)
        return lowered(needed)

    def _search(self, suspects: list[int], lowered: Callable[[frozenset[int]], Plan]) -> frozenset[int]:
        while True:
            trials = len(self._errors)

            def passes(kept: frozenset[int], trials: int = trials) -> bool:
                late = self._is_late(_SEARCHING_SHARE)
                if late or len(self._errors) - trials >= self._subject.most_trials:
                    self._complete &= not late
                    raise Enough
                return all(self._error(lowered(kept), call) <= self._limit for call in self._searched_with)

            needed = fewest_wide(suspects, passes)
            refuting = (c for c in self._unseen() if self._error(lowered(needed), c) > self._limit)
            if len(needed) == len(suspects) or (call := next(refuting, None)) is None:
                return needed
            self._searched_with.append(call)

    def _unseen(self) -> Iterator[int]:
        """As many as there is time for."""
        for call in range(len(self._subject.calls)):
            if call > 1 and self._is_late(_WORKING_SHARE):
                self._complete = False
            elif call not in self._searched_with:
                yield call

    def _error(self, plan: Plan, call: int) -> float:
        if (plan, call) not in self._errors:
            self._errors[plan, call] = self._judged(plan, call, partial(self._subject.outputs, plan, call))
        return self._errors[plan, call]

    def _judged(self, plan: Plan, call: int, run: Callable[[], Sequence[Any]]) -> float:
        reference = self._subject.reference(call)
        try:
            outputs = run()
        except BadInput:
            raise
        except Exception as error:  # Such as a matrix that rounding has made singular.
            self._failures[plan] = describe_exception(error)
            return math.inf
        return self._judge(reference, outputs, self._subject.calls[call])

    def _blame(self, parts: list[int], symptoms: Mapping[int, Symptoms], precision: str) -> None:
        parts = sorted(parts, key=lambda part: symptoms[part].urgency(precision))
        self._problems[precision] = {part: symptoms[part].problem(precision) for part in parts}
        self._faults += [fault_of(self._step_of(part), symptoms[part], precision) for part in parts[:1]]

    def _step_of(self, part: int) -> Step:
        rows = self._subject.rows(self._subject.own, {part: "marked"})
        return next(row.step for row in rows if row.step.problem)

    def _enter(self, plan: Plan, *, original: bool = False, useless: bool = False) -> None:
        """Makes it a candidate. Its error is that of what would be handed over, on every sample."""
        subject = self._subject
        if plan in self._tried:
            return
        calls, error, built = [*self._searched_with, *self._unseen()], 0.0, None
        timed = original or all(map(subject.is_timed, set(plan) - set(subject.own)))
        build_suffices = timed and subject.runs_as_planned and not original
        for call in () if plan == subject.widest else self._searched_with if build_suffices else calls:
            if (error := max(error, self._error(plan, call))) > self._job.tolerance:
                break
        try:
            if original or ((timed or error <= self._limit) and not useless and plan not in self._failures):
                built = subject.build(plan)
        except Exception as problem:
            if original:
                raise
            self._failures[plan] = describe_exception(problem)
        if built and built.source and any(built.source == t.source for t in self._tried.values()):
            return
        if built and timed and not original and error <= self._job.tolerance:
            for call in calls:
                error = max(error, self._judged(plan, call, partial(self._outputs_of, built, call)))
        accurate = error <= (self._job.tolerance if original else self._limit)
        accurate &= plan not in self._failures and plan not in self._refuted
        tried = Tried(
            subject.setting(plan),
            error if error < math.inf else None,
            accurate,
            original=original,
            pays=not useless,
        )
        self._tried[plan] = tried._replace(failure=self._failures.get(plan), source=built and built.source)
        if built and timed and self._job.at_hand and plan not in self._failures:
            self._built[plan] = built

    def _outputs_of(self, built: Built, call: int) -> list[Any]:
        return [on_host(leaf) for leaf in leaves(built.call(self._subject.calls[call]))]

    def _time_newcomers(self) -> None:
        """With the others, so that drift hits all alike. Clear losers of earlier rounds are left out."""
        best = min((t.seconds for t in self._tried.values() if t.seconds and t.accurate), default=math.inf)
        if not all(self._tried[plan].seconds for plan in self._built):
            self._time([plan for plan in self._built if (self._tried[plan].seconds or 0) < 2 * best])

    def _time_finalists(self) -> None:
        """In a close race or on a noisy device, the fastest of several is often only the luckiest."""
        own = self._tried[self._subject.own]
        rivals = [plan for plan in self._built if self._tried[plan].accurate and plan != self._subject.own]
        rivals = sorted(rivals, key=lambda plan: self._tried[plan].seconds or 0)
        finalists = [self._tried[plan] for plan in rivals[:_FINALISTS]]
        close = any(abs((t.seconds or 0) / (own.seconds or 1) - 1) < _DOUBTFUL_SHARE for t in finalists[:1])
        noisy = any(max(t.spread or 0, own.spread or 0) > _DOUBTFUL_SHARE for t in finalists)
        if (close or noisy) and not (self._job.precisions or self._is_late(_SEARCHING_SHARE)):
            self._time(rivals[:_FINALISTS], effort=2)
            for plan in rivals[_FINALISTS:]:  # They have lost, and their times are from another round.
                del self._tried[plan], self._built[plan]

    def _time(self, plans: list[Plan], effort: int = 1) -> None:
        plans = list(dict.fromkeys([self._subject.own, *plans]))
        left = max(self._start + self._job.seconds * _WORKING_SHARE - time.monotonic(), 0) / len(plans)
        watch = backend_of(self._job.device).open_watch(self._job.device)
        rivals = []
        for plan in plans:
            call = partial(self._built[plan].call, self._subject.calls[0])
            burst = wall_clock_burst(call, self._subject.synchronize)
            matters = self._tried[plan].accurate or self._tried[plan].original
            least = max(min(effort * _LEAST_TIMINGS if matters else 2, int(left / 2 / burst(1))), 1)
            budget = min(effort * _SECONDS_PER_RIVAL, left / 4) * matters
            rivals.append(TimedCall(burst, budget, least, 2 * budget))
        for plan, timing in zip(plans, sample(rivals), strict=True):
            self._tried[plan] = self._tried[plan]._replace(seconds=timing.seconds, spread=timing.spread)
        if disturbance := watch.disturbance():
            message = f"While it was timed, {disturbance}."
            self._disturbance = [
                Finding(DISTURBED, "warning", message, "Tune again when the device is idle.")
            ]

    def _is_late(self, share: float) -> bool:
        return time.monotonic() > self._start + share * self._job.seconds

    def _report(self, *, final: bool) -> Report:
        subject = self._subject
        tried = [t._replace(rows=subject.rows(p, self._problems_of(p))) for p, t in self._tried.items()]
        arrays = [value for value in leaves(subject.calls[0].values) if form_of(value)]
        return Report(
            subject.name,
            subject.kind,
            tuple(max(arrays, key=count_of).shape) if arrays else (),
            tuple(tried),
            tuple(self._faults),
            (*subject.findings, *self._findings, *self._too_few(), *self._disturbance),
            widest(subject.widest),
            final and self._complete,
            None,
        )

    def _problems_of(self, plan: Plan) -> dict[int, str]:
        """Why parts are wider than the rest of the plan, or why the plan as a whole goes no lower."""
        lowest = self._subject.setting(plan).precision
        if own := {
            part: p for level in ("fp32", lowest) for part, p in self._problems.get(level, {}).items()
        }:
            return own
        narrower = (
            found
            for level, found in self._problems.items()
            if level not in plan and not _is_lower(lowest, level)
        )
        problems = next(narrower, {})
        unchanged = plan in (self._subject.own, self._subject.widest)
        return {part: p for part, p in problems.items() if unchanged or p in ("overflow", "underflow")}

    def _too_few(self) -> list[Finding]:
        if len(self._searched_with) < len(self._subject.calls):
            return []
        what = "one sample" if len(self._subject.calls) == 1 else "every sample"
        message = f"The search used {what}, so there were too few to confirm the result on unseen data."
        return [Finding("too-few-samples", "warning", message, "Give three or more, as varied as your data.")]
