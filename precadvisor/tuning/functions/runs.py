"""Runs versions of a function on its samples, and puts back whatever they change."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from precadvisor.arrays.values import adapter_for, cast, is_array, leaves, spec_of, to_numpy
from precadvisor.tuning.functions.checking import gate_types
from precadvisor.tuning.functions.printing import collecting_prints, printed_outputs
from precadvisor.tuning.functions.program import Program, Roots
from precadvisor.tuning.functions.state import NUMBERS, RESULT, Snapshot, State, numbers_in, type_of, walk
from precadvisor.tuning.original import user_error
from precadvisor.tuning.report import Verified
from precadvisor.tuning.samples import SampleCall
from precadvisor.tuning.tunable import Outputs

Version = Callable[[SampleCall], Any]
Types = Mapping[str, tuple[str, ...]]


class Outcome(NamedTuple):
    """What one run gave: the numbers that it returned and changed, and the types of all that it left."""

    outputs: Outputs
    types: Types  # By path.


def wait_for(result: Any) -> Any:
    """Block until the arrays in a result have been computed, as JAX's may not be yet, and return it."""
    for value in walk({RESULT: result}).values():
        if is_array(value):
            adapter_for(value).wait_for(value)
    return result


def with_precision(calls: Sequence[SampleCall], old: Collection[str], new: str) -> list[SampleCall] | None:
    """Return the calls with their arrays of the `old` precisions cast, or None if they have none."""

    def recast(x: Any) -> Any:
        return cast(x, spec.at(new)) if (spec := spec_of(x)) and spec.precision in old else x

    specs = [spec for leaf in leaves(calls[0].values) if (spec := spec_of(leaf)) and not spec.scalar]
    if not any(spec.precision in old for spec in specs):
        return None
    return [call.with_arrays(recast) for call in calls]


class Runs:
    """A function's samples, with what the original returns and changes on each."""

    def __init__(self, program: Program, calls: Sequence[SampleCall], rewritten: Sequence[str] = ()) -> None:
        """Hold a function's sample calls, none of which has run yet.

        `rewritten` names arrays that the function writes to, even if their values stay the same.
        """
        self.rewritten = list(rewritten)
        self.calls, self._program, self._roots = list(calls), program, Roots(program)
        self._spares: dict[int, SampleCall] = {}  # For the arrays that a call may consume.
        self.written: set[str] = set()  # The paths of the arrays and containers that are changed in place.
        self.partly_written: set[str] = set()  # Those arrays that keep some of their values.
        self.replaced: set[str] = set()  # The paths that are given another value.
        self.returned: dict[str, str] = {}  # For a result that is one of the caller's arrays, its path.
        self.has_effects = self._consumes = False
        self._originals: dict[int, Outcome] = {}
        self._changed: dict[int, list[str]] = {}
        self._snapshots: dict[int, Snapshot] = {}
        self._gates: list[frozenset[tuple[str, ...]]] = []

    def roots(self, sample: int) -> dict[str, Any]:
        """Return the `self`, arguments and globals of the sample call with this index, by name."""
        return self._roots(self.calls[sample], self._program.values)

    def state(self, sample: int) -> State:
        """Return every value reachable from a sample's arguments and the globals, keyed as in "self.u"."""
        return walk(self.roots(sample))

    def original(self, sample: int, *, again: bool = False) -> Outcome:
        """Return the outputs of the user's unchanged function on a sample, from a cache unless `again`.

        Raise `BadInput` if the function raises.
        """
        if again or sample not in self._originals:
            self._originals[sample] = self._run_original(sample)
        return self._originals[sample]

    def _run_original(self, sample: int) -> Outcome:
        """Run the user's function on a sample, record and undo its side effects, and return its outputs."""
        name, before = self._program.name, Snapshot(self.state(sample))
        call = self.calls[sample]
        self._spares.setdefault(sample, call.with_arrays(_spare))
        self._gates.append(gate_types(before.state))
        try:
            with collecting_prints(self._program.whole) as printed:
                result = wait_for(call.pass_to(self._program.whole))
        except (Exception, SystemExit) as error:
            before.restore()
            raise user_error(f"on sample {sample + 1}, {name}", error, self._program.definitions) from None
        if any(is_array(x) and adapter_for(x).is_consumed(x) for x in before.state.values()):
            self._consumes = True
        now = self.state(sample)
        self._gates.append(gate_types(now))
        changed = before.changes(now)
        self._changed[sample] = list(dict.fromkeys([*self.rewritten, *changed]))
        self._note_changes(before, now, changed)
        given = {
            id(x): path for path, x in before.state.items() if is_array(x) and not isinstance(x, NUMBERS)
        }
        self.returned |= {path: given[id(x)] for path, x in walk({RESULT: result}).items() if id(x) in given}
        outcome = self._outcome(sample, result, now, printed)
        before.restore(changed)
        self._replace_consumed(sample)
        return outcome

    def _note_changes(self, before: Snapshot, now: State, changed: Sequence[str]) -> None:
        """Sort the `changed` variables into those modified in place and those bound to a new object."""
        self.has_effects = self.has_effects or bool(changed) or before.has_generator
        for path in changed:
            if before.state.get(path) is not now[path]:
                self.replaced.add(path)
            else:
                self.add_written([path], partly=not _is_overwritten(before.saved(path), now[path]))

    def add_written(self, paths: Collection[str], *, partly: bool) -> None:
        """Record that the function writes in place to the named arrays: to only some elements if `partly`."""
        if not self.written.issuperset(paths):
            self._snapshots.clear()
        self.written.update(paths)
        self.partly_written.update(paths if partly else ())
        self.has_effects = self.has_effects or bool(paths)

    def add_rewritten(self, paths: Sequence[str]) -> None:
        """Treat the named arrays as outputs, as they are written to, although their values did not change."""
        if paths:
            self.rewritten += paths
            self.add_written(paths, partly=True)
            self._originals.clear()

    def learn_from(self, other: "Runs") -> None:
        """Copy the outputs and side effects that `other` recorded on FP64 copies of the samples.

        This is for a function that raises on the samples in their own precision.
        """
        self._originals |= other._originals
        self._changed |= other._changed
        self.replaced, self.returned = other.replaced, other.returned
        self.has_effects = other.has_effects
        self.add_written(other.written, partly=True)

    def _outcome(self, sample: int, result: Any, now: State, printed: list[Any]) -> Outcome:
        """Gather the numbers and dtypes of a run's result, and of the variables in `now` that it changes."""
        values = walk({RESULT: result}) | {path: now.get(path) for path in self._changed[sample]}
        outputs = [*numbers_in(values.values()), *printed_outputs(printed)]
        return Outcome(outputs, {path: type_of(x) for path, x in values.items()})

    def run(
        self,
        version: Version,
        sample: int,
        copies: Mapping[str, Any] | None = None,
        look: Callable[[Any], None] | None = None,
    ) -> Outcome:
        """Run a variant of the function on a sample, return its outputs, and undo its side effects.

        `copies` are the arrays that it wrote to in place of its arguments. `look` is called with the result,
        before anything is undone.
        """
        self.original(sample)
        try:
            with collecting_prints(self._program.whole) as printed:
                result = version(self.fresh(sample))
            if look:
                look(result)
            return self._outcome(sample, result, self.state(sample) | dict(copies or {}), printed)
        finally:
            self.put_back(sample)

    def fresh(self, sample: int) -> SampleCall:
        """Return a sample's arguments, first taking a snapshot for `put_back` if calls change them."""
        if self.has_effects and sample not in self._snapshots:
            self._snapshots[sample] = Snapshot(self.state(sample), self.written)
        return self.calls[sample]

    def put_back(self, sample: int) -> None:
        """Restore the arguments and globals of the sample with this index, after a run has modified them."""
        if sample in self._snapshots:
            self._snapshots[sample].restore()
        self._replace_consumed(sample)

    def _replace_consumed(self, sample: int) -> None:
        """Give a sample fresh copies of its arrays if a call invalidates them, as JAX's donation does."""
        if self._consumes and sample in self._spares:
            self.calls[sample] = self._spares[sample].with_arrays(_spare)
            self._snapshots.pop(sample, None)

    @property
    def needs_reset(self) -> bool:
        """Whether a call changes or invalidates its inputs, so that they must be restored before the next."""
        return self.has_effects or self._consumes

    def verified(self, rounds: int) -> Verified:
        """Summarise the samples' array types and side effects, which later calls are checked against.

        `rounds` is the number of `while` iterations that the samples took.
        """
        always = frozenset.intersection(*self._gates)
        return Verified(
            frozenset().union(*self._gates), always, frozenset(self.written), self.has_effects, rounds
        )


def _spare(x: Any) -> Any:
    """Return a copy of an array that a call could invalidate, as by JAX's donation, or else the array."""
    adapter = adapter_for(x)
    return adapter.copy(x) if adapter.may_be_consumed else x


def _is_overwritten(before: Any, after: Any) -> bool:
    """Return whether every element of a dense array differs from what it was before."""
    if not spec_of(after) or adapter_for(after).is_container:
        return False
    return not np.any(to_numpy(before) == to_numpy(after))
