"""Looks at the values before and after a statement: its real type, and what has crept into it."""

import ast
import inspect
import re
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

from precadvisor.arrays.adapter import HOST
from precadvisor.arrays.events import Events, events_of
from precadvisor.arrays.values import ArraySpec, adapter_for, is_array, size_of, spec_of
from precadvisor.core.precisions import widest
from precadvisor.scripts.names import called_name, chains
from precadvisor.scripts.record import PROMOTION, TF32, Line, Types
from precadvisor.scripts.source import Statement
from precadvisor.scripts.watching.modules import autocast_precision, is_module, layer_names
from precadvisor.scripts.watching.run import Run
from precadvisor.scripts.watching.variables import read_chains
from precadvisor.tuning.functions.drop_ins import computes_in_fp64
from precadvisor.tuning.functions.state import is_record, is_users_module

_RETURNED = "the result"
_MOST_ITEMS = 8  # A longer list is not searched for arrays.
_WORTH_A_NOTE = 256  # Values. Promoting fewer costs nothing.
_MEANS_FP64 = re.compile(r"float64|complex128|double|astype\((float|complex)\)")


class Operand(NamedTuple):
    """An array that a statement takes or gives, without its values."""

    spec: ArraySpec
    size: int
    place: str


class Look(NamedTuple):
    """What was known of a statement as it started."""

    statement: Statement
    operands: Mapping[str, Operand]
    verbs: frozenset[str]  # The operations that it may run, as in "matmul".
    calls_own_code: bool
    real_precision: str | None  # If it does not compute in the type of its arrays.


def arrays_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the numeric arrays among named values, also those in short tuples, lists and dicts."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        if type(value) in (tuple, list, dict) and len(value) <= _MOST_ITEMS:
            items = value.items() if type(value) is dict else enumerate(value)
            found |= arrays_in({f"{name}[{key!r}]": item for key, item in items if item is not value})
        elif spec_of(value) and not adapter_for(value).is_capturing(value):
            found[name] = value
    return found


def results_of(statement: Statement, frame: FrameType, returned: Any) -> dict[str, Any]:
    """Return what a statement that has ended has assigned or returned, by name."""
    is_return = isinstance(statement.node, ast.Return)
    return {_RETURNED: returned} if is_return else read_chains(frame, statement.writes)


class Looker:
    """Fills the record's types and notes."""

    def __init__(self, run: Run) -> None:
        self._record = run.record
        self.events: Events | None = None

    def before(self, statement: Statement, frame: FrameType) -> Look:
        """Return the dtypes, sizes and devices of the arrays that a statement is about to read.

        The result also names the operations that it may run, and holds no reference to any array.
        """
        if statement.exit_tests:
            self._note_threshold(statement, frame)
        values = read_chains(frame, statement.reads)
        verbs = {called_name(call) for call in statement.calls}
        if any(isinstance(node, ast.MatMult) for part in statement.parts for node in ast.walk(part)):
            verbs.add("matmul")
        verbs.update(*(layer_names(value) for value in values.values() if is_module(value)))
        own = any(inspect.isfunction(x) and is_users_module(x.__module__) for x in values.values())
        real = "fp64" if any(map(computes_in_fp64, values.values())) else autocast_precision()
        return Look(statement, _operands(values), frozenset(verbs), own, real)

    def _note_threshold(self, loop: Statement, frame: FrameType) -> None:
        """Record a loop's convergence tolerance: the smallest float below 1 in its exit conditions."""
        constants = [getattr(node, "value", 0) for test in loop.exit_tests for node in ast.walk(test)]
        numbers = [*constants, *read_chains(frame, chains(loop.exit_tests)).values()]
        if small := [abs(x) for x in numbers if isinstance(x, float) and 0 < abs(x) < 1]:
            self._record.thresholds.setdefault((loop.file.path, loop.first), min(small))

    def after(self, look: Look, frame: FrameType, returned: Any) -> None:
        """Inspect a finished statement's results, and record its precision, device and any FP64 promotion.

        `look` is what `before` returned for the statement, and `returned` the value of a `return`.
        """
        statement = look.statement
        line, results = (statement.file.path, statement.first), results_of(statement, frame, returned)
        given = _operands(results)
        self._note_types(line, look, given)
        self._note_promotion(line, look, given)
        self._record.float_arrays.update((line, name) for name, x in given.items() if x.spec.precision)
        self._record.opaque.update((line, name) for name, x in results.items() if _is_opaque(x))

    def _note_types(self, line: Line, look: Look, results: Mapping[str, Operand]) -> None:
        """Record a statement's precision and device, and whether it has run in TF32."""
        floats = [each for each in (*look.operands.values(), *results.values()) if each.spec.precision]
        if not floats:
            return
        main = max(floats, key=lambda each: (each.place != HOST, each.size))
        precision = widest(str(each.spec.precision) for each in floats if each.size * 16 >= main.size)
        adapter = main.spec.adapter
        if look.real_precision and precision == "fp32":
            precision = look.real_precision
        if main.place != HOST:
            self.events = self.events or events_of(adapter, main.place)
            verbs = sorted(filter(adapter.uses_tf32, look.verbs))
            if verbs and precision == "fp32":
                precision = "tf32"
                self._record.notes.setdefault((TF32, line), (verbs[0],))
        self._record.types[line] = Types(precision, type(adapter), main.place)

    def _note_promotion(self, line: Line, look: Look, results: Mapping[str, Operand]) -> None:
        """Record it if a statement implicitly promoted arrays to FP64, with the operand that caused that."""
        operands, parts = look.operands, look.statement.parts
        narrow = {n: x for n, x in operands.items() if x.spec.precision not in ("fp64", None)}
        narrow = {name: x for name, x in narrow.items() if x.size >= _WORTH_A_NOTE}
        wide = {
            name
            for name, x in operands.items()
            if x.spec.precision == "fp64" or x.spec.promotes
            if x.size > 1 or x.spec.adapter.promotes_like_numpy
        }
        pairs = [pair for node in (look.statement.node, *parts) for pair in _arithmetic_in(node, parts)]
        for first, second in (*pairs, *(pair[::-1] for pair in pairs)):
            victims = [name for name in _values_in(first) if name in narrow]
            causes = [name for name in _values_in(second) if name in wide]
            if victims and causes and not _MEANS_FP64.search(ast.unparse(first)):
                self._record.notes.setdefault((PROMOTION, line), (victims[0], causes[0]))
        widened = {x.spec.precision for x in results.values() if x.size >= _WORTH_A_NOTE} == {"fp64"}
        if narrow and widened and not look.calls_own_code:
            # An FP64 value that is made on the spot, such as `np.sqrt(2)` or `np.hanning(n)`.
            sides = [(a, b) for pair in pairs for a, b in (pair, pair[::-1]) if narrow.keys() & _values_in(a)]
            made = [b for _, b in sides if isinstance(b, ast.Call) and not narrow.keys() & _values_in(b)]
            cause = ast.unparse(made[0]) if made else min(wide - results.keys(), default="")
            is_asked_for = not made and _MEANS_FP64.search(look.statement.source)
            if not (is_asked_for or isinstance(parts[0], ast.Subscript)):  # A slice keeps its array's type.
                self._record.notes.setdefault((PROMOTION, line), (next(iter(narrow)), cause))


def _operands(values: Mapping[str, Any]) -> dict[str, Operand]:
    """Describe the arrays among named values."""
    arrays = arrays_in(values).items()
    return {name: Operand(s, size_of(x), adapter_for(x).place(x)) for name, x in arrays if (s := spec_of(x))}


def _arithmetic_in(node: ast.AST, parts: Iterable[ast.AST]) -> list[tuple[ast.expr, ast.expr]]:
    """Return the (left, right) operands of an augmented assignment, or of each binary operator in `node`.

    Operators are searched for only if `node` is among `parts`, the statement's own expressions.
    """
    if isinstance(node, ast.AugAssign):
        return [(node.target, node.value)]
    inner = ast.walk(node) if node in parts else ()
    return [(each.left, each.right) for each in inner if isinstance(each, ast.BinOp)]


def _values_in(node: ast.AST) -> list[str]:
    """Return the variables that determine an expression's dtype, leaving out indices and what is cast."""
    if isinstance(node, ast.Name | ast.Attribute):
        text = ast.unparse(node)
        return [text.removesuffix(".T")]
    if isinstance(node, ast.Subscript):
        return _values_in(node.value)
    if isinstance(node, ast.BinOp):
        return [*_values_in(node.left), *_values_in(node.right)]
    if isinstance(node, ast.Call) and not re.search("float|int|len|complex|type|half|to$", called_name(node)):
        return [name for argument in node.args[:1] for name in _values_in(argument)]
    return _values_in(node.operand) if isinstance(node, ast.UnaryOp) else []


def _is_opaque(value: object) -> bool:
    """Return whether a value is a library's object that may hold arrays, as a fitted model does."""
    is_data = is_array(value) or is_record(value) or isinstance(value, tuple | dict | list)
    return not (is_data or callable(value)) and hasattr(value, "__dict__")
