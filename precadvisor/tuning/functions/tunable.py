"""A Python function as the search sees it. Its parts are the operations that work on arrays."""

import copy
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from precadvisor.arrays.adapter import main_adapter
from precadvisor.arrays.values import cast, leaves, size_of, spec_of
from precadvisor.core.errors import BadInput, Error
from precadvisor.core.precisions import HALVES, PRECISIONS, unit_roundoff
from precadvisor.core.results import Finding
from precadvisor.core.setting import Setting
from precadvisor.core.units import describe_exception
from precadvisor.tuning.diagnosis import Symptoms
from precadvisor.tuning.functions.casting import Casting, supported
from precadvisor.tuning.functions.costs import Costs, DataFlow
from precadvisor.tuning.functions.examination import Examination
from precadvisor.tuning.functions.global_values import alias_of, capture_globals
from precadvisor.tuning.functions.operations import Source, compile_source
from precadvisor.tuning.functions.program import Program, as_one_step
from precadvisor.tuning.functions.rewriting import Rewriting
from precadvisor.tuning.functions.steps import Steps
from precadvisor.tuning.functions.tracer import Survey, follows, is_fixed, traced_function
from precadvisor.tuning.original import are_equal, check_repeatable, copy_outputs, run_original
from precadvisor.tuning.report import FunctionGlobals, StepDetail
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.samples import SampleCall
from precadvisor.tuning.tunable import WATCHED_SAMPLES, Outputs, PrecisionMix, Runnable, Tunable

# A wider type changes their meaning.
_TYPE_READERS = {"finfo", "nextafter", "spacing", "tobytes", "frombuffer"}
_SURVEYING_SECONDS = 3  # Tracing a long loop is slow. No more samples are followed after this.


def _result_types(result: object) -> list[object]:
    """Return the class of a result and the dtypes in it, which a tuned function must keep."""
    return [type(result).__name__, *(getattr(leaf, "dtype", type(leaf)) for leaf in leaves(result))]


class TunableFunction(Tunable):
    """A Python function. Its parts are the operations that take casts, and then those that only follow."""

    kind = "function"
    most_trials = 100  # They are quick, and a cancellation needs a whole chain of operations.

    def __init__(
        self,
        request: TuningRequest,
        program: Program,
        calls: Sequence[SampleCall],
        synchronize: Callable[[], None],
    ) -> None:
        super().__init__(request)
        self.calls, self._whole, self._synchronize = calls, program.whole, synchronize
        self.name = program.name if program.definitions else as_one_step(program.whole, "", 0, []).name
        self._definitions = program.definitions
        self._results: dict[int, tuple[Outputs, list[object]]] = {}
        self._references: dict[int, Outputs] = {}
        self._unsupported: set[tuple[int, str]] = set()
        again = copy_outputs(run_original(self.name, self._whole, calls[0], 0, self._definitions))
        check_repeatable(self.name, self._run_original(0)[0], again, request.tolerance)
        for sample in range(min(len(calls), WATCHED_SAMPLES)):
            self._run_original(sample)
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
        self.widest = self._widest_mix()
        self._examination = Examination(
            self._flow, lambda tracer, sample: self._trace_all(tracer, calls[sample])
        )
        for sample in range(self._watched):
            self._examination.watch_reference(self._casting(self.widest), sample)
        self.findings += self._steps.unreached()

    def _run_original(self, sample: int) -> tuple[Outputs, list[object]]:
        """Return the original's outputs for a sample, and their types. It runs once for each sample."""
        if sample not in self._results:
            result = run_original(self.name, self._whole, self.calls[sample], sample, self._definitions)
            self._results[sample] = copy_outputs(result), _result_types(result)
        return self._results[sample]

    def _survey(self, program: Program) -> None:
        """Trace the original on the first samples, to find its operations and what feeds each of them."""
        self._source = source = Source(program)
        run, survey = traced_function(source, range(len(source.operations))), Survey(source)
        end = time.monotonic() + _SURVEYING_SECONDS
        for number, call in enumerate(self.calls[:WATCHED_SAMPLES]):
            outputs, self._watched = copy_outputs(run(survey, call)), number + 1
            if not are_equal(self._run_original(number)[0], outputs, self.request.tolerance / 10):
                raise Error("it gives another result when traced")
            if number == 0:  # The costs are those of the call that is timed.
                self._timed_flow = DataFlow(copy.deepcopy(survey.seen), dict(survey.given))
            if time.monotonic() > end and max((each.runs for each in survey.seen.values()), default=0) > 1000:
                break
        self._unsupported |= {
            (i, p) for i in survey.pinned & survey.seen.keys() for p in PRECISIONS if p != survey.seen[i].own
        }
        self._seen, self._flow = survey.seen, DataFlow(survey.seen, survey.given)
        self._movable = [i for i, seen in self._seen.items() if not follows(source.operations[i], seen)]
        self._fixed = frozenset(index for index in self._seen if is_fixed(source.operations[index]))
        returns = [index for index in self._seen if source.operations[index].kind == "return"]
        self._trace_all = traced_function(source, self._seen)
        self._trace_movable = traced_function(source, {*self._movable, *returns})
        on_arrays = [i for i, seen in self._seen.items() if not all(spec.scalar for spec in seen.specs)]
        self._trace_arrays = traced_function(source, on_arrays)
        self._steps = Steps(source, self._seen, survey.reached)
        self.original = tuple(self._flow.own[index] for index in self._movable)
        libraries = {spec.library for seen in self._seen.values() for spec in seen.specs}
        self._adapter = main_adapter(libraries)
        self.library = self._adapter.module
        self._aliases = {name: alias_of(name, program.values, source.names) for name in libraries}
        self._values = {alias: sys.modules[name] for name, alias in self._aliases.items()} | program.values

    def _widest_mix(self) -> PrecisionMix:
        """Return FP64 throughout if the function means the same in it, and else the original mix."""
        wide = ("fp64",) * len(self.original)
        if wide != self.original and not _TYPE_READERS & self._source.names:
            with suppress(Exception):
                outputs = self.outputs(wide, 0)
                if [each.shape for each in outputs] == [each.shape for each in self._run_original(0)[0]]:
                    return self._supported(wide)
        return self.original

    def _supported(self, mix: PrecisionMix) -> PrecisionMix:
        """Return the mix with each precision that an operation has refused replaced by a wider one."""
        triples = zip(self._movable, mix, self.original, strict=True)
        return tuple(supported(index, precision, own, self._unsupported) for index, precision, own in triples)

    def _planned(self, mix: PrecisionMix) -> dict[int, str]:
        """Return the mix's supported precisions by the index of each operation."""
        return dict(zip(self._movable, self._supported(mix), strict=True))

    def _casting(self, mix: PrecisionMix, *, real: bool = False) -> Casting:
        """Return a tracer that runs the mix. Unless `real`, it emulates precisions that are not timed."""

        def imitated(precision: str) -> bool:
            return not (real or self.is_timed(precision) or precision in self.original)

        return Casting(self._source, self._seen, self._planned(mix), imitated, self._unsupported)

    def gains_from(self, precision: str) -> bool:
        """Return whether the precision may save time. Some libraries only store 16-bit types."""
        stores_only = precision in HALVES and not self._adapter.computes_in_half and self.request.is_local
        return not stores_only and super().gains_from(precision)

    def synchronize(self) -> None:
        self._synchronize()

    def reference(self, sample: int) -> Outputs:
        """Return a sample's outputs with every operation in its widest precision."""
        if sample not in self._references:
            original = self._run_original(sample)[0]
            self._references[sample] = (
                original if self.widest == self.original else self.outputs(self.widest, sample)
            )
        return self._references[sample]

    def outputs(self, mix: PrecisionMix, sample: int) -> Outputs:
        """Return a sample's outputs, traced with each operation in its precision in the mix."""
        if mix == self.original:
            return self._run_original(sample)[0]
        return copy_outputs(self._trace_movable(self._casting(mix), self.calls[sample]))

    def lowerable(self, precision: str) -> list[int]:
        """Return the parts that can run in the precision. Complex operations have no 16-bit form."""
        if precision not in self._adapter.tuned_precisions:
            return []
        return [
            part
            for part, index in enumerate(self._movable)
            if (index, precision) not in self._unsupported
            and not (precision in HALVES and any(spec.is_complex for spec in self._seen[index].specs))
        ]

    def _part(self, index: int) -> int:
        """Return the part for an operation's index."""
        return self._order.index(index)

    @cached_property
    def _order(self) -> list[int]:
        """Each part's operation. Those that only follow their operands come after those of a mix."""
        return [*self._movable, *(index for index in self._seen if index not in self._movable)]

    def symptoms(self, mix: PrecisionMix | None, sample: int = 0) -> Mapping[int, Symptoms]:
        """Return each operation's range, and its error under the mix, by part."""
        watched = sample if sample < self._watched else 0
        errors = self._examination.errors(self._casting(mix), watched) if mix else []
        floor = max(map(unit_roundoff, mix or self.original or ["fp64"]))
        return {
            self._part(index): self._examination.symptoms(index, operation.verb, errors, floor)
            for index in self._seen
            if (operation := self._source.operations[index]).kind != "return"
        }

    def suspicion(self, symptoms: Mapping[int, Symptoms], precision: str) -> Mapping[int, float]:
        """Score each part. An operation that enlarges errors also puts all that feeds it under suspicion."""
        scores = {part: math.inf if s.out_of_range(precision) else 0 for part, s in symptoms.items()}
        for part, each in symptoms.items():
            for index in self._flow.upstream[self._order[part]]:
                scores[self._part(index)] = max(scores.get(self._part(index), 0), min(each.growth, 1e30))
        return scores

    def blamed(self, needed: frozenset[int], symptoms: Mapping[int, Symptoms]) -> frozenset[int]:
        """Return the needed parts, and any follower such as `total += x` in which the error grows."""
        wide = {self._order[part] for part in needed}
        followers = [p for p in symptoms if p >= len(self._movable) and symptoms[p].amplifies]
        planned = {index: "fp64" if index in wide else "fp32" for index in self._movable}
        follow = self._flow.resolved(planned, self._fixed)
        return needed | {
            part
            for part in followers
            if follow[self._order[part]] == "fp64" and self._flow.upstream[self._order[part]] & wide
        }

    def with_fewer_casts(self, mix: PrecisionMix, wide: PrecisionMix) -> list[PrecisionMix]:
        """Time each operation in both mixes, and return the mixes between them that should be fastest."""
        if mix == wide:
            return []
        seconds: dict[tuple[int, str], float] = {}
        for each in (mix, wide) * 2:
            casting = self._casting(each)
            casting.synchronize = self.synchronize
            self._trace_arrays(casting, self.calls[0])
            for pair in self._flow.resolved(self._planned(each), self._fixed).items():
                seconds[pair] = min(seconds.get(pair, math.inf), casting.seconds[pair[0]])
        flow, per_value = self._timed_flow, self._cast_seconds_per_value()
        low, high = ({i: p for i, p in self._planned(each).items() if i in flow.seen} for each in (mix, wide))
        # The cost of a cast depends on the caches, so the clock decides among a few guesses at it.
        found = [
            Costs(flow, self._fixed, seconds, per_value * guess).cheapest(low, high) for guess in (0.5, 1, 2)
        ]
        return [tuple((self._planned(mix) | each).values()) for each in found]

    def _cast_seconds_per_value(self) -> float:
        """Measure how long a cast takes for each value, on the function's largest array."""
        given = [*leaves([self.calls[0].values, self._values]), *self._run_original(0)[0]]
        floats = [value for value in given if (spec := spec_of(value)) and spec.library == self.library]
        if not floats:
            return 1e-9
        array, times = max(floats, key=size_of), []
        spec = spec_of(array)
        assert spec
        for _ in range(3):
            start = time.perf_counter()
            cast(array, spec.at("fp64" if spec.precision == "fp32" else "fp32"))
            self.synchronize()
            times.append(time.perf_counter() - start)
        return min(min(times) / max(size_of(array), 1) / (1 + spec.is_complex), 3e-9)

    def build(self, mix: PrecisionMix) -> Runnable:
        """Write the mix's casts into the source and compile it. Raise if the results' types would change."""
        casting = self._casting(mix, real=True)
        for call in (
            self.calls[: self._watched if self._source.branches else 1] if mix != self.original else ()
        ):
            casting.runs.clear()
            casting.arguments = set(map(id, call.values))
            self._trace_movable(casting, call)
        text = Rewriting(self._source, self._seen, self._planned(mix), self._aliases).text(
            casting.source_casts()
        )
        scope: dict[str, Any] = dict(self._values)
        exec(compile_source(text, f"<tuned {self.name}>"), scope)
        function = scope[self.name]
        if (
            mix != self.original
            and _result_types(self.calls[0].pass_to(function)) != self._run_original(0)[1]
        ):
            raise Error("its results would not keep their types")
        return Runnable(lambda call: call.pass_to(function), text)

    def setting(self, mix: PrecisionMix) -> Setting:
        """Return the mix as a setting. Raise `BadInput` if the function does no floating-point work."""
        steps = [row.step for row in self.steps(mix, {})]
        if not steps:
            raise BadInput(f"{self.name} does no floating-point work on NumPy, CuPy or torch arrays")
        used = self._supported(mix) or [step.precision for step in steps]
        lowest = min(used, key=lambda precision: PRECISIONS[precision].bits)
        overrides = tuple((step.name, step.precision) for step in steps if step.precision != lowest)
        return Setting(self.library, lowest, (), overrides)

    def steps(self, mix: PrecisionMix, problems: Mapping[int, str]) -> tuple[StepDetail, ...]:
        """Return the statements in running order, each with its precision in the mix and its problem."""
        precisions = self._flow.resolved(self._planned(mix), self._fixed)
        by_index = {self._order[part]: problem for part, problem in problems.items()}
        return self._steps.details(precisions, set(self._movable), by_index, self._examination.ranges)

    def context(self) -> FunctionGlobals:
        """Return the imports, constants and global arrays that the rewritten source needs."""
        return capture_globals(self.name, self._values, self._source.program)
