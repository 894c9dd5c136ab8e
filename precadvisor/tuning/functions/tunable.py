"""A Python function as the search sees it. Its parts are the operations that work on arrays."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from precadvisor.arrays.adapter import PRODUCTS
from precadvisor.arrays.values import cast, leaves, size_of, spec_of
from precadvisor.core.errors import BadInput, Error
from precadvisor.core.precisions import HALVES, accuracy_rank, unit_roundoff, widest
from precadvisor.core.setting import Setting
from precadvisor.tuning.diagnosis import Symptoms
from precadvisor.tuning.functions.building import Builder
from precadvisor.tuning.functions.casting import (
    AS_GIVEN,
    DROP_IN,
    IMPLEMENTATIONS,
    Casting,
    arithmetic_of,
    supported,
)
from precadvisor.tuning.functions.checking import CheckedFunction
from precadvisor.tuning.functions.costs import Costs
from precadvisor.tuning.functions.draws import draws_depend_on_type
from precadvisor.tuning.functions.examination import Examination
from precadvisor.tuning.functions.full_accuracy import REFINED, SPLIT
from precadvisor.tuning.functions.global_values import capture_globals
from precadvisor.tuning.functions.notes import notes_on
from precadvisor.tuning.functions.program import Program
from precadvisor.tuning.functions.runs import Runs, Version, wait_for, with_precision
from precadvisor.tuning.functions.steps import Steps, describe_samples
from precadvisor.tuning.functions.traced import Traced
from precadvisor.tuning.original import are_equal
from precadvisor.tuning.report import FunctionGlobals, StepDetail
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.samples import SampleCall
from precadvisor.tuning.tunable import Outputs, PrecisionMix, Runnable, Tunable

# A wider type changes their meaning.
_TYPE_READERS = {"finfo", "nextafter", "spacing", "tobytes", "frombuffer"}
_FAILURE_SUSPICION = 1e6
_NARROW_SAMPLES = 3
_FP32_ROUNDING = 1e-5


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
        """Trace the function on its samples, and record each operation's values in the highest precision."""
        self.name, self._synchronize = program.name, synchronize
        self._traced = traced = Traced(program, calls, request.tolerance)
        self.calls = traced.runs.calls
        self._operations, self._flow, self._movable = traced.source.operations, traced.flow, traced.movable
        # Those that only follow their operands come after the parts of a mix.
        self._order = [*self._movable, *(index for index in traced.seen if index not in self._movable)]
        self.library = traced.adapter.module.removesuffix(".numpy")
        self.original = tuple(traced.narrow or self._flow.own[index] for index in self._movable)
        super().__init__(request.for_function(in_fp64=traced.gives_fp64))
        self._unsupported: set[tuple[int, str]] = set()
        self._references: dict[int, Outputs] = {}
        self._built: dict[PrecisionMix, Casting] = {}
        self._steps = Steps(traced.source, traced.seen, traced.survey.reached)
        self.widest = self._widest_mix()
        self.rounds_results = self.widest != self.original
        self._examination = Examination(traced.source, self._flow, partial(traced.run, scope="all"))
        for sample in range(traced.watched):
            self._examination.watch_reference(self._casting(self.widest), sample)
        self.findings += [*notes_on(traced, self.gains_from("tf32")), *self._steps.unreached()]

    def _widest_mix(self) -> PrecisionMix:
        """Return the reference's precision for each operation: FP64 if the function allows, else its own."""
        wide = ("fp64",) * len(self.original)
        if self._traced.narrow:
            return wide
        if wide != self.original and not _TYPE_READERS & self._traced.source.names:
            with suppress(Exception):
                if self._is_the_same_function(self.outputs(wide, 0)):
                    return self._supported(wide)
        return self.original

    def _is_the_same_function(self, wide: Outputs) -> bool:
        """Return whether `wide`, the first sample's outputs in FP64, can be the reference for the function.

        They cannot if their shapes differ from the original's, or if FP64 changes the random numbers drawn.
        """
        own = self._traced.expected(0).outputs
        if [each.shape for each in wide] != [each.shape for each in own]:
            return False
        # An infinity that both have, as from a mask, is meant.
        pairs = [(x, exact) for x, exact in zip(own, wide, strict=True) if x.dtype.kind in "fc"]
        is_broken = any((np.isfinite(exact) & ~np.isfinite(x)).any() for x, exact in pairs)
        return is_broken or are_equal(wide, own, _FP32_ROUNDING) or not draws_depend_on_type(self._traced)

    def _supported(self, mix: PrecisionMix) -> PrecisionMix:
        """Return the per-operation precisions, with a wider one wherever an operation lacks that dtype."""
        triples = zip(self._movable, mix, self.original, strict=True)
        return tuple(supported(index, precision, own, self._unsupported) for index, precision, own in triples)

    def _planned(self, mix: PrecisionMix) -> dict[int, str]:
        """Return the precision to cast each operation to, by its index, given the search's choices in `mix`.

        Unsupported dtypes are widened, and an input is not narrowed if a wider operation reads it.
        """
        planned = {i: p for i, p in zip(self._movable, self._supported(mix), strict=True) if p != AS_GIVEN}
        for entry, readers in self._traced.readers.items():  # What a wide step reads is not rounded first.
            needs = [arithmetic_of(planned[reader]) for reader in readers if reader in planned]
            enough = max(widest(needs or [planned[entry]]), self._flow.own[entry], key=accuracy_rank)
            planned[entry] = min(planned[entry], enough, key=accuracy_rank)
        return planned

    def _precisions(self, mix: PrecisionMix) -> dict[int, str]:
        """Return each operation's precision under `mix`: as observed if it was built, or else inferred."""
        planned = {index: IMPLEMENTATIONS.get(p, p) for index, p in self._planned(mix).items()}
        ran = self._built[mix].ran if mix in self._built else {}
        return self._flow.resolved(planned | ran, self._traced.fixed)

    def _casting(self, mix: PrecisionMix, *, real: bool = False) -> Casting:
        """Return an object that runs the function with each operation cast to its precision in `mix`.

        Unless `real`, a precision that is not worth timing on this device is emulated by rounding.
        """
        traced, narrow = self._traced, (*HALVES, "tf32")
        imitated = {p for p in narrow if not (real or self.is_timed(p) or p in self.original)}
        casting = Casting(traced.source, traced.seen, self._planned(mix), imitated, self._unsupported)
        casting.uses_scipy = self.request.allows_library("scipy")
        if self.gains_from("tf32"):
            casting.product_modes = traced.adapter.product_modes
        return casting

    def gains_from(self, precision: str) -> bool:
        """Return whether the precision may save time. Some libraries only store 16-bit types."""
        if precision in (AS_GIVEN, *IMPLEMENTATIONS):
            return True
        if precision == "tf32":
            return "tf32" in self.request.device.tensor_precisions
        stores_only = not self._traced.adapter.computes_in_half and self.request.is_local
        return not (precision in HALVES and stores_only) and super().gains_from(precision)

    def synchronize(self) -> None:
        """Wait for the work that the function launched on its device."""
        self._synchronize()

    def reference(self, sample: int) -> Outputs:
        """Return a sample's outputs with every operation in its widest precision, and no cast after them."""
        if not self.rounds_results:
            return self._traced.expected(sample).outputs
        if sample not in self._references:
            casting = self._casting(self.widest)
            casting.restores_types = False
            self._references[sample] = self._traced.run(casting, sample).outputs
        return self._references[sample]

    def outputs(self, mix: PrecisionMix, sample: int) -> Outputs:
        """Run a sample with the per-operation precisions in `mix`. Return outputs in the original dtypes."""
        if mix == self.original:
            return self._traced.original_outputs(sample)
        found, own = (
            self._traced.run(self._casting(mix), sample).outputs,
            self._traced.expected(sample).outputs,
        )
        if [x.dtype.kind for x in found] != [x.dtype.kind for x in own]:
            return found
        return [x.astype(like.dtype, copy=False) for x, like in zip(found, own, strict=True)]

    def lowerable(self, precision: str) -> list[int]:
        """Return the positions, in the per-operation list of precisions, that can take this precision."""
        return [part for part, index in enumerate(self._movable) if self._can_run_in(index, precision)]

    def _can_run_in(self, index: int, precision: str) -> bool:
        """Return whether an operation can run in the precision. Complex ones cannot go below FP32."""
        adapter, operation = self._traced.adapter, self._operations[index]
        if precision == "fp32":
            return (index, precision) not in self._unsupported
        if (index, precision) in self._unsupported or any(
            s.is_complex for s in self._traced.seen[index].specs
        ):
            return False
        if precision == "tf32":
            has_it = self._flow.own[index] == "fp32" and adapter.uses_tf32(operation.verb)
            can_ask = "tf32" in adapter.product_modes or not self.request.is_local
            return self.gains_from(precision) and operation.verb in PRODUCTS and can_ask and not has_it
        # Emulation rounds each operation's operands, and keeps them in FP32.
        is_real = self.is_timed(precision) or precision in self.original
        return precision in adapter.tuned_precisions and (is_real or operation.kind != "entry")

    def _part(self, index: int) -> int:
        """Map an operation's index in the source to its index in the search, with castable ones first."""
        return self._order.index(index)

    def symptoms(self, mix: PrecisionMix | None, sample: int = 0) -> Mapping[int, Symptoms]:
        """Return each operation's range of values, and its error when a sample runs in `mix`, if given."""
        watched = sample if sample < self._traced.watched else 0
        errors = self._examination.errors(self._casting(mix), watched) if mix else None
        floor = max(map(unit_roundoff, mix or self.original or ["fp64"]))
        return {
            self._part(index): self._examination.symptoms(index, errors, floor)
            for index in self._traced.seen
            if self._operations[index].is_a_step
        }

    def suspicion(self, symptoms: Mapping[int, Symptoms], precision: str) -> Mapping[int, float]:
        """Score how likely each operation is to need more than `precision`, which orders the search.

        One that is out of range scores infinity. One that enlarges errors shares its score with all that feed
        it.
        """
        scores = {part: math.inf if s.out_of_range(precision) else 0 for part, s in symptoms.items()}
        for part, each in symptoms.items():
            score = _FAILURE_SUSPICION if each.failure else min(each.growth, 1e30)
            for index in self._flow.upstream[self._order[part]]:
                scores[self._part(index)] = max(scores.get(self._part(index), 0), score)
        return scores

    def absorbing(self, symptoms: Mapping[int, Symptoms], precision: str) -> frozenset[int]:
        """Return the operations that must stay wider, or else a small `x += dx` would be lost to rounding.

        They are the update itself, and those before and after it that hold the values of x.
        """
        ranges, upstream = self._examination.ranges, self._flow.upstream
        updates = [self._order[part] for part, each in symptoms.items() if each.is_absorbed(precision)]
        return frozenset(
            self._part(index)
            for update in updates
            for index in self._traced.seen
            if index in upstream[update] or update in upstream[index]
            if math.isclose(ranges[index].largest, ranges[update].largest, rel_tol=0.05) or index == update
        )

    def absorbs_in_a_loop(self) -> bool:
        """Return whether the unchanged function loses a small `x += dx` in a loop, which FP64 would keep."""
        seen, own = self._traced.seen, self._precisions(self.original)
        symptoms = self.symptoms(None).items() if self.rounds_results else ()
        updates = [(self._order[part], each) for part, each in symptoms]
        return any(each.is_absorbed(own[i]) and seen[i].runs > self._traced.watched for i, each in updates)

    def blamed(self, needed: frozenset[int], symptoms: Mapping[int, Symptoms]) -> frozenset[int]:
        """Return the operations to report as the cause, given those that `needed` to stay in high precision.

        It adds any that raised, and later ones without casts, such as `a += x`, where the error grows.
        """
        wide = {self._order[part] for part in needed}
        planned = {index: "fp64" if index in wide else "fp32" for index in self._movable}
        follow = self._flow.resolved(planned, self._traced.fixed)
        followers = [
            part
            for part in symptoms
            if part >= len(self._movable) and follow[self._order[part]] == "fp64"
            if self._flow.upstream[self._order[part]] & wide
        ]
        found = {part for part in followers if symptoms[part].amplifies} | (needed & symptoms.keys())
        if not found:  # Only an array that is updated in place must stay wide.
            found = set(sorted(followers, key=lambda part: -symptoms[part].growth)[:1])
        return frozenset(found | {part for part, each in symptoms.items() if each.failure and needed})

    def result_part(self) -> tuple[int, str] | None:
        """Return the position of the operation that computes the result, and the result's precision.

        That is taken to be the last operation whose values are about as large as the result's.
        """
        ranges, seen = self._examination.ranges, self._traced.seen
        largest = max(float(abs(x[x == x]).max(initial=0)) for x in self.reference(0))
        steps = [i for i in seen if self._operations[i].is_a_step and not seen[i].takes_type]
        steps = [i for i in steps if ranges[i].largest >= largest / 2] or steps
        steps = [i for i in steps if i in self._movable or self._operations[i].kind == "update"] or steps
        narrowest = max(self._traced.result_precisions, key=accuracy_rank, default=None)
        return (self._part(steps[-1]), narrowest) if steps and narrowest else None

    def with_fewer_casts(self, mix: PrecisionMix, wide: PrecisionMix) -> list[PrecisionMix]:
        """Return compromises between the lowered `mix` and `wide` that should be fastest once casts count.

        They are chosen from each operation's measured time in both precisions.
        """
        if mix == wide:
            return []
        seconds: dict[tuple[int, str], float] = {}
        for each in (mix, wide) * 2:
            casting = self._casting(each)
            casting.synchronize = self.synchronize
            self._traced.run(casting, 0, scope="arrays")
            for pair in self._flow.resolved(self._planned(each), self._traced.fixed).items():
                seconds[pair] = min(seconds.get(pair, math.inf), casting.seconds[pair[0]])
        flow, per_value = self._traced.timed_flow, self._cast_seconds_per_value()
        low, high = ({i: p for i, p in self._planned(each).items() if i in flow.seen} for each in (mix, wide))
        # The cost of a cast depends on the caches, so the clock decides among a few guesses at it.
        models = [Costs(flow, self._traced.fixed, seconds, per_value * guess) for guess in (0.5, 1, 2)]
        return [tuple((self._planned(mix) | each.cheapest(low, high)).values()) for each in models]

    def _cast_seconds_per_value(self) -> float:
        """Measure how long a cast takes for each value, on the function's largest array."""
        given = [*leaves(list(self._traced.runs.state(0).values())), *self._traced.expected(0).outputs]
        module = self._traced.adapter.module
        floats = [value for value in given if (spec := spec_of(value)) and spec.library == module]
        if not floats:
            return 1e-9
        array, times = max(floats, key=size_of), []
        spec = spec_of(array)
        assert spec
        for _ in range(3):
            start = time.perf_counter()
            wait_for(cast(array, spec.at("fp64" if spec.precision == "fp32" else "fp32")))
            self.synchronize()
            times.append(time.perf_counter() - start)
        return min(min(times) / max(size_of(array), 1) / (1 + spec.is_complex), 3e-9)

    def by_hand(self, mix: PrecisionMix, precision: str) -> list[PrecisionMix]:
        """Return the FP32 precision assignments that a person would try, as extra candidates to time.

        One casts only the arguments, and one is `mix` with SciPy's functions in place of NumPy's. The list is
        empty unless `precision` is "fp32".
        """
        kinds = [self._operations[index].kind for index in self._movable]
        mixes = []
        if precision == "fp32" and widest(self.original) == "fp64" and "entry" in kinds:
            mixes.append(tuple("fp32" if kind == "entry" else AS_GIVEN for kind in kinds))
        if precision == "fp32" and self.request.allows_library("scipy"):
            parts = zip(self._movable, mix, self.original, strict=True)
            replaceable = self._traced.survey.replaceable
            mixes.append(
                tuple(DROP_IN if i in replaceable and p == own == "fp32" else p for i, p, own in parts)
            )
        return mixes

    def at_full_accuracy(self, mix: PrecisionMix) -> list[PrecisionMix]:
        """Return variants of the per-operation precisions `mix` that should be faster and about as accurate.

        One does large FP64 solves by iterative refinement from FP32. The other splits each large FP32 matrix
        product into three FP16 ones.
        """
        ran, mixes = self._precisions(mix), []
        for method in (REFINED, SPLIT) if self.gains_from("tf32") else (REFINED,):
            replaced = {
                index
                for index in self._movable
                if (helper := self._traced.seen[index].helper) and helper.method == method
                if helper.precision == ran[index] and self.request.allows_library(helper.library)
            }
            if replaced:
                mixes.append(
                    tuple(method if i in replaced else p for i, p in zip(self._movable, mix, strict=True))
                )
        return mixes

    def build(self, mix: PrecisionMix) -> Runnable:
        """Add the casts for these precisions to the source, and compile it with its run-time checks."""
        traced = self._traced
        if mix == self.original:
            return self._runnable(traced.runs, _caller_of(traced.program.whole), Builder(traced).as_it_is())
        casting = self._casting(mix, real=True)
        text, self._built[mix] = Builder(traced).source(casting), casting
        checked = CheckedFunction(traced.with_aliases, traced.verified, text, 0, error=None)
        if traced.runs.run(_caller_of(checked), 0).types != traced.expected(0).types:
            raise Error("its results would not keep their types")
        return self._runnable(traced.runs, _caller_of(checked), text)

    def on_fp32_arguments(self) -> tuple[Runnable, int] | None:
        """Return the unchanged function set up on FP32 copies of a few FP64 samples, and how many there are.

        Return None if there are no FP64 arrays, or if FP32 makes it fail or lose a small update.
        """
        calls = with_precision(self.calls[:_NARROW_SAMPLES], ["fp64"], "fp32")
        if calls is None or self.absorbing(self.symptoms(None), "fp32"):
            return None
        try:  # Only a tracer can stop a loop that waits for more digits than FP32 has.
            if self._traced.survey.rounds:
                self.outputs(("fp32",) * len(self.original), 0)
        except Exception:
            return None
        runs, program = Runs(self._traced.program, calls, self._traced.runs.rewritten), self._traced.program
        try:
            for sample in range(len(calls)):
                runs.original(sample)
        except BadInput:
            return None
        return self._runnable(runs, _caller_of(program.whole)), len(calls)

    def _runnable(self, runs: Runs, version: Version, source: str | None = None) -> Runnable:
        """Bundle a variant of the function with callbacks that run it on the samples and undo its effects."""
        waits = self._traced.adapter.waits_by_result
        run: Version = (lambda call: wait_for(version(call))) if waits else version
        reset = partial(runs.put_back, 0) if runs.needs_reset else None
        return Runnable(
            run, source, lambda sample: runs.run(run, sample).outputs, partial(runs.fresh, 0), reset
        )

    def setting(self, mix: PrecisionMix) -> Setting:
        """Summarise per-operation precisions as a `Setting`: the lowest, with wider statements as overrides.

        Raise `BadInput` if the function does no floating-point work.
        """
        steps = [row.step for row in self.steps(mix, {})]
        if not (steps or self._traced.gives_floats):
            raise BadInput(f"{self.name} does no floating-point work, so it has no precision to lower")
        used = [self._precisions(mix)[index] for index in self._movable] + [step.precision for step in steps]
        lowest = max(used, key=accuracy_rank, default="fp64")
        overrides = tuple((step.name, step.precision) for step in steps if step.precision != lowest)
        options = sorted(self._built[mix].options) if mix in self._built else []
        return Setting(self.library, lowest, tuple(options), overrides)

    def steps(self, mix: PrecisionMix, problems: Mapping[int, str]) -> tuple[StepDetail, ...]:
        """Return a report row for each statement, in order, with its precision in `mix` and its problem.

        `problems` has diagnoses such as "overflow", by the operation's position in the search.
        """
        by_index = {self._order[part]: problem for part, problem in problems.items()}
        return self._steps.details(
            self._precisions(mix), set(self._movable), by_index, self._examination.ranges
        )

    def context(self) -> FunctionGlobals:
        """Return the imports and globals that the rewritten source needs, and a summary of the samples."""
        traced = self._traced
        states = [traced.runs.state(sample) for sample in range(min(len(self.calls), traced.watched))]
        comment = describe_samples(states, self.request, is_method=bool(traced.program.bound))
        by_name = self.request.kind == "name"
        return capture_globals(traced.program, traced.aliases, traced.verified, comment, whole=by_name)


def _caller_of(function: Callable[..., object]) -> Version:
    """Return a callable that takes a `SampleCall`, and calls the function with its arguments."""
    return lambda call: call.pass_to(function)
