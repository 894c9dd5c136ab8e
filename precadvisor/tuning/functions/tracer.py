"""Runs a program with each of its operations passing through a tracer."""

import ast
import inspect
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from precadvisor.arrays.adapter import imported_adapters
from precadvisor.arrays.values import ArraySpec, adapter_for, leaves, owner_of, size_of, spec_of
from precadvisor.core.precisions import widest
from precadvisor.tuning.functions.drop_ins import drop_in_for
from precadvisor.tuning.functions.full_accuracy import Helper, helper_for
from precadvisor.tuning.functions.operations import LOOP, ROOT, RUN, STORE, TRACED, Operation, Source
from precadvisor.tuning.functions.program import is_users_function
from precadvisor.tuning.functions.state import is_users_module
from precadvisor.tuning.samples import SampleCall

# They take a `dtype`, and without one would promote everything that they meet.
_MAKERS = ("zeros", "ones", "empty", "full", "eye", "identity")
_CASTS = (
    "float",
    "double",
    "half",
    "bfloat16",
    "cfloat",
    "cdouble",
    "float64",
    "float32",
    "float16",
    "type_as",
)
_LONG_LOOP = 1000  # After this many runs, arithmetic on single numbers is only counted.
_LONG_LIST = 100
CONSTANT = -1  # Where a read-only global array comes from. An argument's origin is below it.


class Tracer:
    """The object that traced code calls. `index` numbers an operation, and `place` an operand."""

    def __init__(self, source: Source) -> None:
        self.operations = source.operations
        self.rounds = 0  # Of all `while` loops.
        self._roots: dict[tuple[int, int], Any] = {}

    def loop(self) -> None:
        """Count one iteration of a `while` loop in the traced function."""
        self.rounds += 1

    def root(self, index: int, place: int, value: Any) -> Any:
        """Record that operand `place` of operation `index` is a slice of `value`, and return `value`."""
        self._roots[index, place] = value
        return value

    def store(self, value: Any) -> Any:
        """Return `value` unchanged. Traced code calls this with the `x` of each assignment `x[i] = y`."""
        return value

    def run(self, index: int, /, *values: Any, **keywords: Any) -> Any:
        """Run an operation on its operands. Traced code calls this in place of the operation."""
        try:
            return self.handle(index, [*values, *keywords.values()], list(keywords))
        finally:
            if self._roots:  # They would keep large arrays alive.
                self._roots = {site: root for site, root in self._roots.items() if site[0] != index}

    def root_at(self, index: int, place: int, value: Any) -> Any:
        """Return the whole variable that an operand was sliced from, or else the operand."""
        return self._roots.get((index, place), value)

    def handle(self, index: int, values: list[Any], keys: list[str]) -> Any:
        """Run an operation and return its result. `keys` are the keyword names of the last `values`."""
        raise NotImplementedError


def most_rounds(usual: int) -> int:
    """Return the iteration count at which a loop counts as endless, given its `usual` count."""
    return 20 * usual + 200


def callee_of(operation: Operation, values: Sequence[Any]) -> Any:
    """Return what an operation calls, or None if it is no call."""
    if operation.kind == "method":
        return getattr(values[0], operation.verb)
    return values[0] if operation.kind == "call" else None


def execute(operation: Operation, values: Sequence[Any], keys: Sequence[str]) -> Any:
    """Run an operation as the original source would. `keys` are the keyword names of the last `values`."""
    if not operation.is_a_step:
        return values[0]
    if operation.kind in ("arithmetic", "update"):
        return operation.apply(*values)
    function, first_key = callee_of(operation, values), len(values) - len(keys)
    return function(*values[1:first_key], **dict(zip(keys, values[first_key:], strict=True)))


def traced_function(
    source: Source, indices: Container[int], *, stores: bool = False
) -> Callable[[Tracer, SampleCall], Any]:
    """Return `run(tracer, call)`, which runs the user's function with some operations passed to the tracer.

    `indices` selects them. With `stores`, the tracer also gets the `x` of each assignment `x[i] = y`.
    """
    codes = source.traced(indices, stores=stores)

    def run(tracer: Tracer, call: SampleCall) -> Any:
        scope = {
            **source.program.values,
            RUN: tracer.run,
            ROOT: tracer.root,
            STORE: tracer.store,
            LOOP: tracer.loop,
        }
        for code in codes:
            exec(code, scope)
        return scope[source.program.name](*source.program.bound, *call.args, **call.kwargs)

    return run


@dataclass
class Observation:
    """What one operation took and gave while the original ran."""

    runs: int = 0
    operands: dict[int, set[ArraySpec | None]] = field(default_factory=lambda: defaultdict(set))
    results: set[ArraySpec] = field(default_factory=set)
    # By place, how many values come from each earlier operation.
    origins: dict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    values: int = 0  # In its results.
    shapes: Sequence[tuple[int, ...]] = ()  # Of its array operands, in its first run.
    type_place: int | None = None  # Of an operand that names its result's type.
    takes_type: bool = False
    shares_memory: bool = False
    helper: Helper | None = None  # What may do its work faster at full accuracy.
    given_as: str | None = None  # The caller's precision at an edge, if the original was traced in FP64.

    @property
    def specs(self) -> list[ArraySpec]:
        """The array types (library and dtype) of the operation's results and floating-point operands.

        The operands are left out if the operation takes a `dtype` argument.
        """
        floats = [spec for specs in self.operands.values() for spec in specs if spec and spec.precision]
        return [*self.results] if self.takes_type else [*self.results, *floats]

    @property
    def own(self) -> str:
        """The precision that the operation runs in, in the user's unchanged function."""
        arrays = [spec for spec in self.specs if not spec.scalar or spec in self.results]
        return self.given_as or widest(sorted(spec.precision or "" for spec in arrays))


def is_fixed(operation: Operation) -> bool:
    """Return whether an operation's result has the same dtype whatever it is given."""
    return operation.kind == "return" or operation.verb in _CASTS


def follows(operation: Operation, seen: Observation) -> bool:
    """Return whether an operation's operands must not be cast, so that it inherits their precision.

    That holds for in-place writes, explicit casts, views, scalar arithmetic, and operands of varying types.
    """
    if operation.kind == "entry":
        return False
    if operation.writes or is_fixed(operation):
        return True
    for specs in seen.operands.values():  # One written cast must suit every run.
        kinds = {(spec.library, spec.is_complex, bool(spec.precision)) for spec in specs if spec}
        if len(kinds) > 1 or (None in specs and any(spec and not spec.scalar for spec in specs)):
            return True
    if len({spec.is_complex for spec in seen.results}) > 1 and seen.takes_type:
        return True
    return (seen.shares_memory and not seen.takes_type) or all(spec.scalar for spec in seen.specs)


def castable_parts(value: Any) -> list[Any]:
    """Return the items of a plain tuple, list or dict if one cast suits them all, and else none."""
    parts = (
        list(value.values() if type(value) is dict else value) if type(value) in (tuple, list, dict) else []
    )
    specs = {spec_of(part) for part in parts}
    return parts if len(specs) == 1 and (spec := specs.pop()) and spec.precision else []


def _is_for_effect(operation: Operation) -> bool:
    """Return whether a call that is a whole statement may write to its first array, as `x.sort()` does."""
    reads_only = ("print", "append", "extend", "info", "debug", "warning")
    return isinstance(operation.statement, ast.Expr) and operation.verb not in reads_only


def _is_dtype(value: object) -> bool:
    """Return whether a value is a dtype in any array library."""
    return any(adapter.is_dtype(value) for adapter in imported_adapters())


def _is_array_scalar(value: object) -> bool:
    """Return whether a value is a library's own scalar, such as `np.float32(1)`."""
    spec = spec_of(value)
    return spec is not None and spec.scalar


class Survey(Tracer):
    """A tracer that finds the operations on floating-point arrays, and where their operands come from."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.seen: dict[int, Observation] = {}  # In running order.
        self.reached: set[int] = set()
        self.not_entered: set[str] = set()  # The user's own functions that were called as one step.
        self.compiled: set[str] = set()  # Those that numba compiles.
        self.replaceable: dict[int, str] = {}  # By operation: the module that has a drop-in for it.
        self._written: dict[int, bool] = {}  # By the id of each array that is watched for writes.
        self.given: dict[int, tuple[str | None, int]] = {}  # By origin: its precision and its size.
        self._makers: dict[int, tuple[Callable[[], Any], int]] = {}
        self._scalars: dict[int, Any] = {}
        for value in leaves(list(source.program.values.values())):
            if adapter_for(value).is_read_only(value):
                self._note(value, CONSTANT)

    def watch_for_writes(self, arrays: Iterable[Any]) -> None:
        """Start to note which of these arrays are written to. They must stay alive."""
        self._written = {id(owner_of(array)): False for array in arrays}

    def was_written(self, array: Any) -> bool:
        """Return whether one of the watched arrays has been written to."""
        return self._written[id(owner_of(array))] and not adapter_for(array).is_read_only(array)

    def store(self, value: Any) -> Any:
        """Mark the array `value` as written to, if it is one of those being watched, and return it."""
        if spec_of(value) and id(owner_of(value)) in self._written:
            self._written[id(owner_of(value))] = True
        return value

    def _note_call(self, index: int, values: list[Any], keys: list[str]) -> None:
        """Record the array that a call writes to, and whether SciPy has an FP32 replacement for it.

        A call of a numba function, or of the user's own code that is not traced, is listed for the report.
        """
        operation = self.operations[index]
        callee = callee_of(operation, values)
        if "out" in keys:
            self.store(values[keys.index("out") - len(keys)])
        elif getattr(operation.statement, "value", None) is operation.node and _is_for_effect(operation):
            self.store(next(filter(spec_of, values), None))
        if index in self.reached or not any(map(spec_of, values)):
            return
        if drop_in := drop_in_for(callee, len(values) - len(keys) - 1, keys):
            self.replaceable[index] = drop_in.function and drop_in.module
        function = getattr(callee, "__func__", callee)
        if type(callee).__module__.startswith("numba"):
            self.compiled.add(operation.verb)
        elif is_users_function(function) or is_users_module(type(callee).__module__):
            code = getattr(inspect.unwrap(function), "__code__", None)
            if getattr(code, "co_filename", None) != TRACED:
                self.not_entered.add(operation.verb)

    def _note(self, value: Any, origin: int) -> None:
        """Record an array's producer: `origin` is an operation's index, or a negative id for an input."""
        if _is_array_scalar(value):  # It cannot be weakly referred to, so each origin's last is kept.
            self._makers.pop(id(self._scalars.get(origin)), None)
            self._scalars[origin], self._makers[id(value)] = value, (lambda: value, origin)
        elif spec_of(value):
            self._makers[id(owner_of(value))] = weakref.ref(owner_of(value)), origin

    def _origin(self, value: Any, spec: ArraySpec) -> int:
        """Return the index of the operation that produced an array, or a negative id if it is an input.

        An array that was not seen before is registered as a new input. Constants share the id `CONSTANT`.
        """
        owner = owner_of(value)
        if (known := self._makers.get(id(owner))) and known[0]() is owner:
            return known[1]
        if spec.scalar:
            return CONSTANT
        origin = CONSTANT - 1 - len(self.given)
        self.given[origin] = spec.precision, size_of(owner)
        self._note(value, origin)
        return origin

    def handle(self, index: int, values: list[Any], keys: list[str]) -> Any:
        """Run an operation unchanged, and record the types and origins of its operands and results."""
        operation = self.operations[index]
        if operation.kind in ("call", "method"):
            self._note_call(index, values, keys)
        elif operation.kind == "update":
            self.store(values[0])
        result = execute(operation, values, keys)
        self.reached.add(index)
        if getattr(getattr(values[0], "__code__", None), "co_filename", None) == TRACED:
            return result  # The function's own operations are the steps.
        if operation.kind == "return" and not (spec_of(result) or castable_parts(result)):
            return result
        if _is_array_scalar(result) and index in self.seen and self.seen[index].runs > _LONG_LOOP:
            self.seen[index].runs += 1
            return result
        several = isinstance(result, tuple) or (
            operation.kind == "return" and isinstance(result, list | dict)
        )
        results = [r for r in (leaves(result) if several else [result]) if (f := spec_of(r)) and f.precision]
        if not results:
            return result
        seen = self.seen.setdefault(index, Observation())
        if not seen.runs:
            seen.shapes = [tuple(getattr(value, "shape", ())) for value in values if spec_of(value)]
            seen.helper = helper_for(operation, callee_of(operation, values), values)
        seen.runs += 1
        seen.results.update(filter(None, map(spec_of, results)))
        seen.values += sum(map(size_of, results))
        for place, value in enumerate(values[: len(operation.operands)]):
            seen.operands[place].add(spec := spec_of(value))
            if spec:
                root = self.root_at(index, place, value)
                seen.origins[place][self._origin(root if spec_of(root) else value, spec)] += size_of(value)
                if any(owner_of(each) is owner_of(value) for each in results):
                    seen.shares_memory = True
            elif place and operation.kind != "arithmetic" and not several:
                named = place >= len(values) - len(keys) and keys[place - len(values)] == "dtype"
                if named or _is_dtype(value) or (operation.verb, place) == ("astype", 1):
                    seen.type_place, seen.takes_type = place, True
        for place, value in enumerate(values):  # Arrays in a list, or after `*args`, cannot be cast here.
            if place >= len(operation.operands) or (type(value) in (tuple, list) and len(value) < _LONG_LIST):
                for each in leaves(value):
                    if (spec := spec_of(each)) and operation.is_a_step:
                        seen.origins[place][self._origin(each, spec)] += size_of(each)
        if operation.verb.removesuffix("_like") in _MAKERS and len(operation.operands) > 1:
            home = getattr(values[0], "__name__" if operation.kind == "method" else "__module__", "")
            if any(adapter.module == home for adapter in imported_adapters()):
                seen.takes_type = True
        if operation.kind in ("update", "entry") or not seen.shares_memory:
            for each in results:
                self._note(each, index)
        return result
