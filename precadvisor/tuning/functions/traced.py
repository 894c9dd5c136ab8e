"""Traces the original function on its samples, to learn its operations and what each of them may do."""

import copy
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from precadvisor.arrays.adapter import imported_adapters, main_adapter
from precadvisor.arrays.values import adapter_for, leaves, owner_of, precision_named, spec_of
from precadvisor.core.errors import BadInput, Error
from precadvisor.core.precisions import COMPLEX_TYPES, HALVES, PRECISIONS, widest
from precadvisor.core.units import describe_exception, printable
from precadvisor.tuning.functions.casting import Casting
from precadvisor.tuning.functions.costs import DataFlow
from precadvisor.tuning.functions.edges import entry_paths
from precadvisor.tuning.functions.global_values import alias_of
from precadvisor.tuning.functions.operations import Source
from precadvisor.tuning.functions.program import Program, as_one_step
from precadvisor.tuning.functions.runs import Outcome, Runs, with_precision
from precadvisor.tuning.functions.state import RESULT
from precadvisor.tuning.functions.tracer import Survey, follows, is_fixed, traced_function
from precadvisor.tuning.original import are_equal, check_repeatable
from precadvisor.tuning.report import Verified
from precadvisor.tuning.samples import SampleCall
from precadvisor.tuning.tunable import WATCHED_SAMPLES, Outputs

_SURVEYING_SECONDS = 3  # Tracing a long loop is slow. No more samples are followed after this.
_NARROW = ("fp32", *HALVES)


class Traced:
    """A function's operations and their data flow, with the means to run it through a tracer.

    An original that raises on FP32 or FP16 arrays is traced on FP64 copies of them.
    """

    def __init__(self, program: Program, calls: Sequence[SampleCall], tolerance: float) -> None:
        """Run and trace the user's function on its samples, to find which of its operations can be cast.

        A function whose source cannot be traced is treated as a single call.
        """
        self.program, self._tolerance = program, tolerance
        self.runs = self._surveyed = Runs(program, calls)
        self.narrow: str | None = None  # The precision of the arrays on which the original raises.
        self._run_original()
        try:
            if program.opaque:
                raise Error(program.opaque)
            self._survey()
        except Exception as error:
            reason = program.opaque or f"its source cannot be followed ({describe_exception(error)})"
            self.program = as_one_step(program, reason, self.runs.calls)
            self._survey()
        if not any(output.size for output in self.expected(0).outputs):
            gave = printable(" of ".join(self.expected(0).types[RESULT][:2]))
            raise BadInput(f"{program.name} returns no arrays or numbers (it gave {gave}), and changes none")
        self._choose_parts()

    def _run_original(self) -> None:
        """Run the original on the first samples. Raise `BadInput` if it fails even in FP64, or is random."""
        calls = self.runs.calls
        samples = range(min(len(calls), WATCHED_SAMPLES))
        try:
            for sample in samples:
                self.runs.original(sample)
        except BadInput as error:
            if (wide_calls := with_precision(calls, _NARROW, "fp64")) is None:
                raise
            self._surveyed = Runs(self.program, wide_calls)
            try:
                for sample in samples:
                    self._surveyed.original(sample)
            except BadInput:
                raise error from None
            specs = filter(None, map(spec_of, leaves(calls[0].values)))
            self.narrow = widest(spec.precision for spec in specs if spec.precision in _NARROW)
            self.runs.learn_from(self._surveyed)
        first, again = self._surveyed.original(0), self._surveyed.original(0, again=True)
        check_repeatable(self.program.name, first.outputs, again.outputs, self._tolerance)

    def _survey(self) -> None:
        """Trace the original on the first samples, to find its operations and what feeds each of them."""
        runs = self._surveyed
        self.source = source = Source(self.program, partial(entry_paths, runs.state(0)))
        self.survey = survey = Survey(source)
        run = traced_function(source, range(len(source.operations)), stores=True)
        end = time.monotonic() + _SURVEYING_SECONDS
        for sample in range(min(len(runs.calls), WATCHED_SAMPLES)):
            arrays = {path: x for path, x in runs.state(sample).items() if (s := spec_of(x)) and not s.scalar}
            survey.watch_for_writes(arrays.values())
            with eagerly():
                outcome, self.watched = runs.run(partial(run, survey), sample), sample + 1
            if not self._gives_the_same(runs.original(sample).outputs, outcome.outputs):
                raise Error("it gives another result when traced")
            # A write may leave the sample's values as they were, and not those of a later call.
            quiet = [path for path, x in arrays.items() if survey.was_written(x) and path not in runs.written]
            for each in {runs, self.runs}:
                each.add_rewritten(quiet)
            if sample == 0:  # The costs are those of the call that is timed.
                self.timed_flow = DataFlow(copy.deepcopy(survey.seen), dict(survey.given))
            if time.monotonic() > end and max((each.runs for each in survey.seen.values()), default=0) > 1000:
                break

    def _gives_the_same(self, own: Outputs, traced: Outputs) -> bool:
        """Return whether the instrumented function's outputs match the original's.

        Only shapes are compared if it is a single opaque call, or if its library compiles, as JAX does.
        """
        libraries = {spec.library for seen in self.survey.seen.values() for spec in seen.specs}
        if self.program.opaque or main_adapter(libraries).compiles:
            return [x.shape for x in own] == [x.shape for x in traced]
        return are_equal(own, traced, self._tolerance / 10)

    def _choose_parts(self) -> None:
        """Decide which operations can be cast, and compile instrumented versions of the function."""
        source, self.seen = self.source, self.survey.seen
        operations = source.operations
        for index, seen in self.seen.items():
            if self.narrow and not operations[index].is_a_step and seen.own == "fp64":
                seen.given_as = self.narrow
        self.flow = DataFlow(self.seen, self.survey.given)
        self.fixed = frozenset(index for index in self.seen if is_fixed(operations[index]))
        readers = {i: {j for j in self.seen if i in self.flow.sources[j] and j != i} for i in self.seen}
        self.movable = [
            index
            for index, seen in self.seen.items()
            if not follows(operations[index], seen)
            if operations[index].kind != "entry" or self._may_cast(operations[index].verb, readers[index])
        ]
        entries = [index for index in self.movable if operations[index].kind == "entry"]
        # The operations that read each argument that is not changed.
        self.readers = {
            index: readers[index] for index in entries if not self.is_changed(operations[index].verb)
        }
        returns = [index for index in self.seen if operations[index].kind == "return"]
        on_arrays = [i for i, seen in self.seen.items() if not all(spec.scalar for spec in seen.specs)]
        scopes = {"all": {*self.seen}, "movable": {*self.movable, *returns}, "arrays": {*on_arrays, *entries}}
        self._forms = {name: traced_function(source, indices) for name, indices in scopes.items()}
        libraries = {spec.library for seen in self.seen.values() for spec in seen.specs}
        self.adapter = main_adapter(libraries)
        modules = {"numpy", *libraries, *self.adapter.helper_modules, *self.survey.replaceable.values()}
        self.aliases = {name: alias_of(name, self.program.values, source.names) for name in sorted(modules)}

    @property
    def with_aliases(self) -> Program:
        """The program with the modules that the added casts need, such as `np`, added to its globals."""
        modules = {alias: sys.modules[name] for name, alias in self.aliases.items()}
        return self.program._replace(values=modules | self.program.values)

    @property
    def verified(self) -> Verified:
        """The samples' array types, side effects and loop counts, which later calls are checked against."""
        return self.runs.verified(self.survey.rounds)

    def is_changed(self, path: str) -> bool:
        """Return whether the function modifies or rebinds the array that `path` names, such as "self.u"."""
        return path in self.runs.written or path in self.runs.replaced

    def _may_cast(self, path: str, readers: set[int]) -> bool:
        """Return whether the input array that `path` names can safely be replaced by a cast copy.

        `readers` are the indices of the operations that use it.
        """
        states = [self.runs.state(sample) for sample in range(self.watched)]
        if len({spec_of(state.get(path)) for state in states}) > 1:
            return False
        if not path.isidentifier():  # An object that the call does not change is left alone.
            root = re.split(r"[.\[]", path)[0]
            if not any(
                each.startswith((f"{root}.", f"{root}[")) for each in self.runs.written | self.runs.replaced
            ):
                return False
        if not self.is_changed(path):
            steps = [self.source.operations[index].is_a_step for index in readers]
            return bool(steps) and all(steps) and path not in self.runs.returned.values()
        value = states[0][path]
        shared = [x for x in states[0].values() if spec_of(x) and owner_of(x) is owner_of(value)]
        return not (adapter_for(value).is_container or len(shared) > 1 or path in self.source.optional)

    def expected(self, sample: int) -> Outcome:
        """Return the outputs and types of the user's unchanged function on a sample.

        If it only runs on FP64 copies of the sample, they come from that run, cast to the sample's precision.
        """
        outcome = self._surveyed.original(sample)
        if not self.narrow:
            return outcome
        self.runs.learn_from(self._surveyed)
        names = {"float64": PRECISIONS[self.narrow].type_name, "complex128": COMPLEX_TYPES["fp32"]}
        dtypes = {"float64": np.float16 if self.narrow == "fp16" else np.float32, "complex128": np.complex64}
        outputs = [x.astype(dtypes.get(x.dtype.name, x.dtype)) for x in outcome.outputs]
        return Outcome(
            outputs, {path: tuple(names.get(n, n) for n in each) for path, each in outcome.types.items()}
        )

    def original_outputs(self, sample: int) -> Outputs:
        """Return the outputs of the user's unchanged function on a sample, or raise what it raises."""
        if self.narrow:
            return self.runs.run(lambda call: call.pass_to(self.program.whole), sample).outputs
        return self.runs.original(sample).outputs

    @property
    def result_precisions(self) -> set[str]:
        """The precisions of the arrays that the original returns or changes."""
        names = (name for each in self.expected(0).types.values() for name in each[1:])
        return set(filter(None, map(precision_named, names)))

    @property
    def gives_floats(self) -> bool:
        """Whether any output of the user's function is floating-point or complex."""
        return any(output.dtype.kind in "fc" for output in self.expected(0).outputs)

    @property
    def gives_fp64(self) -> bool:
        """Whether the user's function has an FP64 output. Python floats count only if it computes in FP64."""
        computed = set(self.flow.own.values()) or {"fp64"}
        return self.gives_floats and "fp64" in (self.result_precisions or computed)

    def run(
        self,
        casting: Casting,
        sample: int,
        *,
        scope: str = "movable",
        look: Callable[[Any], None] | None = None,
    ) -> Outcome:
        """Run a sample with the casts that `casting` plans, and return its outputs and their types.

        `scope` selects the operations to intercept: "all", the "movable" ones that can be cast, or those on
        "arrays". `look` is called with the result before side effects are undone.
        """
        self.expected(sample)
        casting.start(self.runs.written, self.survey.rounds)
        with eagerly() as stack:
            if casting.uses_fp64:
                stack.enter_context(self.adapter.with_fp64())
            return self.runs.run(partial(self._forms[scope], casting), sample, casting.copies, look)


def eagerly() -> ExitStack:
    """Return a context manager that turns off JIT compilation, such as `jax.jit`, in the array libraries."""
    stack = ExitStack()
    for adapter in imported_adapters():
        stack.enter_context(adapter.eager())
    return stack
