"""A Python function as the search sees it. Its parts are the operations that work on arrays."""

import copy
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from precadvisor.core.errors import BadInput, Error
from precadvisor.core.precisions import HALVES, PRECISIONS, unit_roundoff
from precadvisor.core.results import Finding
from precadvisor.core.setting import Setting
from precadvisor.core.units import describe_exception
from precadvisor.tuning import arrays
from precadvisor.tuning.diagnosis import Symptoms
from precadvisor.tuning.functions.casting import Casting, supported
from precadvisor.tuning.functions.costs import Costs, Flow
from precadvisor.tuning.functions.examination import Examination
from precadvisor.tuning.functions.operations import Source, compile_source
from precadvisor.tuning.functions.program import Program, as_one_step
from precadvisor.tuning.functions.rewriting import Rewriting
from precadvisor.tuning.functions.steps import Steps
from precadvisor.tuning.functions.surroundings import alias_of, surroundings_of
from precadvisor.tuning.functions.tracer import Survey, follows, is_fixed, traced_function
from precadvisor.tuning.job import FunctionGlobals, Job, Row
from precadvisor.tuning.original import are_equal, check_repeatable, checked_result, outputs_of
from precadvisor.tuning.samples import Call
from precadvisor.tuning.subject import WATCHED_CALLS, Built, Plan, Subject

# A wider type changes their meaning.
_TYPE_READERS = {"finfo", "nextafter", "spacing", "tobytes", "frombuffer"}
_SURVEYING_SECONDS = 3  # Tracing a long loop is slow. No more samples are followed after this.


def _types_of(result: Any) -> list[Any]:
    return [type(result).__name__, *(getattr(leaf, "dtype", type(leaf)) for leaf in arrays.leaves(result))]


class FunctionSubject(Subject):
    kind = "function"
    most_trials = 100  # They are quick, and a cancellation needs a whole chain of operations.

    def __init__(
        self, job: Job, program: Program, calls: Sequence[Call], synchronize: Callable[[], None]
    ) -> None:
        super().__init__(job)
        self.calls, self._whole, self._synchronize = calls, program.whole, synchronize
        self.name = program.name if program.definitions else as_one_step(program.whole, "", 0, []).name
        self._definitions = program.definitions
        self._results: dict[int, tuple[list[Any], list[Any]]] = {}
        self._references: dict[int, Sequence[Any]] = {}
        self._unsupported: set[tuple[int, str]] = set()
        again = outputs_of(checked_result(self.name, self._whole, calls[0], 0, self._definitions))
        check_repeatable(self.name, self._original(0)[0], again, job.tolerance)
        for call in range(min(len(calls), WATCHED_CALLS)):
            self._original(call)
        try:
            if program.opaque:
                raise Error(program.opaque)
            self._survey(program)
        except Exception as error:
            reason = program.opaque or f"its source cannot be followed ({describe_exception(error)})"
            self._survey(as_one_step(self._whole, reason, len(calls[0].args), list(calls[0].kwargs)))
            self.findings.append(
                Finding("one-step", "info", f"{self.name} is tuned as one step, as {reason}.")
            )
        self.widest = self._widest()
        self._examination = Examination(self._flow, lambda tracer, call: self._watching(tracer, calls[call]))
        for call in range(self._watched):
            self._examination.watch_reference(self._casting(self.widest), call)
        self.findings += self._steps.unreached()

    def _original(self, call: int) -> tuple[list[Any], list[Any]]:
        """Its outputs, and their types."""
        if call not in self._results:
            result = checked_result(self.name, self._whole, self.calls[call], call, self._definitions)
            self._results[call] = outputs_of(result), _types_of(result)
        return self._results[call]

    def _survey(self, program: Program) -> None:
        self._source = source = Source(program)
        run, survey = traced_function(source, range(len(source.operations))), Survey(source)
        end = time.monotonic() + _SURVEYING_SECONDS
        for number, call in enumerate(self.calls[:WATCHED_CALLS]):
            outputs, self._watched = outputs_of(run(survey, call)), number + 1
            if not are_equal(self._original(number)[0], outputs, self.job.tolerance / 10):
                raise Error("it gives another result when traced")
            if number == 0:  # The costs are those of the call that is timed.
                self._timed_flow = Flow(copy.deepcopy(survey.seen), dict(survey.given))
            if time.monotonic() > end and max((each.runs for each in survey.seen.values()), default=0) > 1000:
                break
        self._unsupported |= {
            (i, p) for i in survey.pinned & survey.seen.keys() for p in PRECISIONS if p != survey.seen[i].own
        }
        self._seen, self._flow = survey.seen, Flow(survey.seen, survey.given)
        self._movable = [i for i, seen in self._seen.items() if not follows(source.operations[i], seen)]
        self._fixed = frozenset(index for index in self._seen if is_fixed(source.operations[index]))
        returns = [index for index in self._seen if source.operations[index].kind == "return"]
        self._watching = traced_function(source, self._seen)
        self._trying = traced_function(source, {*self._movable, *returns})
        on_arrays = [i for i, seen in self._seen.items() if not all(form.scalar for form in seen.forms)]
        self._timing = traced_function(source, on_arrays)
        self._steps = Steps(source, self._seen, survey.reached)
        self.own = tuple(self._flow.own[index] for index in self._movable)
        libraries = {form.library for seen in self._seen.values() for form in seen.forms}
        self.library = next((name for name in ("torch", "cupy") if name in libraries), "numpy")
        self._aliases = {name: alias_of(name, program.values, source.names) for name in libraries}
        self._values = {alias: sys.modules[name] for name, alias in self._aliases.items()} | program.values

    def _widest(self) -> Plan:
        """FP64 throughout, if the function means the same in it."""
        wide = ("fp64",) * len(self.own)
        if wide != self.own and not _TYPE_READERS & self._source.names:
            with suppress(Exception):
                outputs = self.outputs(wide, 0)
                if [each.shape for each in outputs] == [each.shape for each in self._original(0)[0]]:
                    return self._supported(wide)
        return self.own

    def _supported(self, plan: Plan) -> Plan:
        triples = zip(self._movable, plan, self.own, strict=True)
        return tuple(supported(index, precision, own, self._unsupported) for index, precision, own in triples)

    def _planned(self, plan: Plan) -> dict[int, str]:
        return dict(zip(self._movable, self._supported(plan), strict=True))

    def _casting(self, plan: Plan, *, real: bool = False) -> Casting:
        def imitated(precision: str) -> bool:
            return not (real or self.is_timed(precision) or precision in self.own)

        return Casting(self._source, self._seen, self._planned(plan), imitated, self._unsupported)

    def gains_from(self, precision: str) -> bool:
        """NumPy only stores FP16."""
        stores_only = precision in HALVES and self.library == "numpy" and self.job.at_hand
        return not stores_only and super().gains_from(precision)

    def synchronize(self) -> None:
        self._synchronize()

    def reference(self, call: int) -> Sequence[Any]:
        if call not in self._references:
            original = self._original(call)[0]
            self._references[call] = original if self.widest == self.own else self.outputs(self.widest, call)
        return self._references[call]

    def outputs(self, plan: Plan, call: int) -> Sequence[Any]:
        if plan == self.own:
            return self._original(call)[0]
        return outputs_of(self._trying(self._casting(plan), self.calls[call]))

    def lowerable(self, precision: str) -> list[int]:
        if precision not in ("fp32", *HALVES) or (precision == "bf16" and self.library != "torch"):
            return []
        return [
            part
            for part, index in enumerate(self._movable)
            if (index, precision) not in self._unsupported
            and not (precision in HALVES and any(form.is_complex for form in self._seen[index].forms))
        ]

    def _part(self, index: int) -> int:
        """Operations that only follow are numbered after those of a plan."""
        return self._order.index(index)

    @cached_property
    def _order(self) -> list[int]:
        return [*self._movable, *(index for index in self._seen if index not in self._movable)]

    def symptoms(self, plan: Plan | None, call: int = 0) -> Mapping[int, Symptoms]:
        errors = self._examination.errors(self._casting(plan), call * (call < self._watched)) if plan else []
        floor = max(map(unit_roundoff, plan or self.own or ["fp64"]))
        return {
            self._part(index): self._examination.symptoms(index, operation.verb, errors, floor)
            for index in self._seen
            if (operation := self._source.operations[index]).kind != "return"
        }

    def suspicion(self, symptoms: Mapping[int, Symptoms], precision: str) -> Mapping[int, float]:
        """An operation that enlarges errors needs what leads to it to be exact as well."""
        scores = {part: math.inf if s.out_of_range(precision) else 0 for part, s in symptoms.items()}
        for part, each in symptoms.items():
            for index in self._flow.upstream[self._order[part]]:
                scores[self._part(index)] = max(scores.get(self._part(index), 0), min(each.growth, 1e30))
        return scores

    def blamed(self, needed: frozenset[int], symptoms: Mapping[int, Symptoms]) -> frozenset[int]:
        """Also what only follows them, such as `total += x`, if that is where the error grows."""
        wide = {self._order[part] for part in needed}
        followers = [p for p in symptoms if p >= len(self._movable) and symptoms[p].amplifies]
        planned = {index: "fp64" if index in wide else "fp32" for index in self._movable}
        follow = self._flow.resolved(planned, self._fixed)
        return needed | {
            part
            for part in followers
            if follow[self._order[part]] == "fp64" and self._flow.upstream[self._order[part]] & wide
        }

    def cheaper(self, plan: Plan, wide: Plan) -> list[Plan]:
        if plan == wide:
            return []
        seconds: dict[tuple[int, str], float] = {}
        for each in (plan, wide) * 2:
            casting = self._casting(each)
            casting.synchronize = self.synchronize
            self._timing(casting, self.calls[0])
            for pair in self._flow.resolved(self._planned(each), self._fixed).items():
                seconds[pair] = min(seconds.get(pair, math.inf), casting.seconds[pair[0]])
        flow, per_value = self._timed_flow, self._cast_seconds()
        low, high = (
            {i: p for i, p in self._planned(each).items() if i in flow.seen} for each in (plan, wide)
        )
        # The cost of a cast depends on the caches, so the clock decides among a few guesses at it.
        found = [
            Costs(flow, self._fixed, seconds, per_value * guess).cheapest(low, high) for guess in (0.5, 1, 2)
        ]
        return [tuple((self._planned(plan) | each).values()) for each in found]

    def _cast_seconds(self) -> float:
        """For each value."""
        given = [*arrays.leaves([self.calls[0].values, self._values]), *self._original(0)[0]]
        floats = [
            value for value in given if (form := arrays.form_of(value)) and form.library == self.library
        ]
        if not floats:
            return 1e-9
        array, times = max(floats, key=arrays.count_of), []
        form = arrays.form_of(array)
        assert form
        for _ in range(3):
            start = time.perf_counter()
            arrays.cast(array, form.at("fp64" if form.precision == "fp32" else "fp32"))
            self.synchronize()
            times.append(time.perf_counter() - start)
        return min(min(times) / max(arrays.count_of(array), 1) / (1 + form.is_complex), 3e-9)

    def build(self, plan: Plan) -> Built:
        casting = self._casting(plan, real=True)
        for call in self.calls[: self._watched if self._source.branches else 1] if plan != self.own else ():
            casting.runs.clear()
            casting.arguments = set(map(id, call.values))
            self._trying(casting, call)
        text = Rewriting(self._source, self._seen, self._planned(plan), self._aliases).text(casting.written())
        scope: dict[str, Any] = dict(self._values)
        exec(compile_source(text, f"<tuned {self.name}>"), scope)
        function = scope[self.name]
        if plan != self.own and _types_of(self.calls[0].to(function)) != self._original(0)[1]:
            raise Error("its results would not keep their types")
        return Built(lambda call: call.to(function), text)

    def setting(self, plan: Plan) -> Setting:
        steps = [row.step for row in self.rows(plan, {})]
        if not steps:
            raise BadInput(f"{self.name} does no floating-point work on NumPy, CuPy or torch arrays")
        used = self._supported(plan) or [step.precision for step in steps]
        lowest = min(used, key=lambda precision: PRECISIONS[precision].bits)
        overrides = tuple((step.name, step.precision) for step in steps if step.precision != lowest)
        return Setting(self.library, lowest, (), overrides)

    def rows(self, plan: Plan, problems: Mapping[int, str]) -> tuple[Row, ...]:
        precisions = self._flow.resolved(self._planned(plan), self._fixed)
        by_index = {self._order[part]: problem for part, problem in problems.items()}
        return self._steps.rows(precisions, set(self._movable), by_index, self._examination.spreads)

    def needs(self) -> FunctionGlobals:
        return surroundings_of(self.name, self._values, self._source.program)
