"""A file of the user's, divided into statements and into the regions that could be replayed by themselves."""

import ast
import io
import tokenize
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from precadvisor.scripts import names
from precadvisor.scripts.names import LOOPS, SCOPES, calls_in, loads, stores, walk_scope

Span = tuple[str, int, int]  # A file, and the first and the last of some lines.
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_FIXED_IN_PLACE = (
    *(ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal, ast.Delete, ast.ClassDef, ast.AsyncFunctionDef),
    *(ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith),
)


class Statement:
    """One statement. Of a compound one, only its first lines count as its own."""

    def __init__(self, node: ast.stmt, file: "SourceFile", block: list[ast.stmt], outer: "Statement | None"):
        """Wrap a statement's syntax node, and note its first and last lines.

        `block` is the list of statements that contains it, and `outer` the enclosing statement, if any.
        """
        self.node, self.file, self.block, self.outer = node, file, block, outer
        self.first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        self.last = node.end_lineno or self.first
        self.is_compound = hasattr(node, "body") or isinstance(node, ast.Match)

    @cached_property
    def function(self) -> "Statement | None":
        """The `def` or `class` statement that encloses this statement, or None at the top level."""
        return self.outer if not self.outer or isinstance(self.outer.node, SCOPES) else self.outer.function

    @property
    def qualified_name(self) -> str:
        """The dotted name of the function or class that this statement defines, such as "Net.forward"."""
        own = getattr(self.node, "name", "")
        return f"{self.function.qualified_name}.{own}" if self.function else own

    @cached_property
    def parts(self) -> list[ast.AST]:
        """The statement's expressions, without any nested block: of a `for`, its target and iterable."""
        fields = [value for field, value in ast.iter_fields(self.node) if field not in _BLOCKS]
        values = [each for value in fields for each in (value if isinstance(value, list) else [value])]
        return [each for each in values if isinstance(each, ast.AST)]

    @cached_property
    def reads(self) -> list[str]:
        """The variables and attributes that it computes with."""
        return names.chains([self.node.value] if isinstance(self.node, ast.Assign) else self.parts)

    @cached_property
    def writes(self) -> list[str]:
        """The variables and attributes that it assigns or writes into."""
        targets = getattr(self.node, "targets", None) or [getattr(self.node, "target", None)]
        targets += [key.value for call in calls_in(self.parts) for key in call.keywords if key.arg == "out"]
        return [chain for target in targets if target for chain in names.assigned_chains(target)]

    @cached_property
    def calls(self) -> list[ast.Call]:
        """The calls in the statement, outermost first, without those in any nested block."""
        return calls_in(self.parts)

    @cached_property
    def counts_references(self) -> bool:
        """Whether it may be NumPy's `x.resize(...)`, which fails if anything else refers to `x`."""
        return isinstance(self.node, ast.Expr) and "resize" in map(names.called_name, self.calls)

    @cached_property
    def source(self) -> str:
        """The source code of the statement's expressions, without any nested block."""
        return " ".join(map(ast.unparse, self.parts))

    @property
    def indent(self) -> str:
        """The white space before it."""
        line = self.file.lines[self.first - 1]
        return line[: len(line) - len(line.lstrip())]

    @property
    def text(self) -> str:
        """The first source line of the statement, without its indent."""
        return self.file.lines[self.node.lineno - 1].strip()

    @cached_property
    def exit_tests(self) -> list[ast.expr]:
        """The conditions that end this loop: a `while` test, and each `if` that breaks or returns."""
        inner = [node for node in walk_scope([self.node]) if isinstance(node, ast.If)]
        ending = [each for each in inner if any(isinstance(x, ast.Break | ast.Return) for x in each.body)]
        own = [self.node.test] if isinstance(self.node, ast.While) else []
        return [*own, *(each.test for each in ending)] if isinstance(self.node, LOOPS) else []

    @cached_property
    def stands_alone(self) -> bool:
        """Whether it shares none of its lines with another statement."""
        lines = self.file.lines
        before = lines[self.node.lineno - 1].encode()[: self.node.col_offset]
        after = lines[self.last - 1].encode()[self.node.end_col_offset :].strip()
        is_elif = self.text.startswith("elif")
        return not (before.strip() or is_elif or after.startswith(b";"))

    @cached_property
    def obstacle(self) -> str | None:
        """Why this statement cannot be moved into a function and re-run, such as "plots", or None."""
        if effect := names.effect_by_name([self.node]):
            return effect
        nodes = list(walk_scope([self.node]))
        if isinstance(self.node, SCOPES) or any(isinstance(node, _FIXED_IN_PLACE) for node in nodes):
            return "cannot be moved into a function"
        if any(names.called_name(call) == "backward" for call in calls_in([self.node])):
            return "computes gradients"
        return None if self.stands_alone and not _jumps_out(self.node) else "cannot be moved into a function"

    @property
    def only_prints(self) -> bool:
        """Whether it is a call of `print`, or a docstring."""
        value = self.node.value if isinstance(self.node, ast.Expr) else None
        return isinstance(value, ast.Constant) or names.is_print(value)

    @cached_property
    def regions(self) -> list["Region"]:
        """The sequences of statements that start with this one and can be re-run alone, the longest first."""
        if self.function and not isinstance(self.function.node, ast.FunctionDef):
            return []
        if self.obstacle or self.only_prints:
            return []
        run = next(each for each in self.file.runs(self.block) if self in each)
        spans = [run, [self]] if run[0] is self and len(run) > 1 else [[self]]
        return [region for region in map(Region, spans) if region.is_self_contained]

    @cached_property
    def step(self) -> "Region | None":
        """The forward pass of a training step that starts at this statement, or None if there is none.

        It runs to the assignment of the loss on which a later statement in the block calls `backward`.
        """
        later = [self.file.by_node[node] for node in self.block[self.block.index(self.node) :]]
        for place, statement in enumerate(later):
            backward = [call for call in statement.calls if names.called_name(call) == "backward"]
            if backward and not statement.is_compound and isinstance(backward[0].func, ast.Attribute):
                loss = backward[0].func.value
                ends = [i for i in range(place) if loads([loss]) & stores([later[i].node])]
                forward = later[: ends[-1] + 1] if ends else []
                if forward and not any(each.obstacle for each in forward):
                    return Region(forward, ast.unparse(loss), later[len(forward) :])
        return None


class Region:
    """Consecutive statements of one block."""

    def __init__(self, statements: list[Statement], loss: str = "", rest: Sequence[Statement] = ()) -> None:
        """Group consecutive statements, and note their line range, loops and any `return`.

        For a training step's forward pass, `loss` is the loss's expression and `rest` the later statements of
        the block.
        """
        self.statements, self.loss = statements, loss
        self.nodes, self.file = [each.node for each in statements], statements[0].file
        self.function = statements[0].function
        self.first, self.last = statements[0].first, statements[-1].last
        self.span: Span = self.file.path, self.first, self.last
        self.returns = any(isinstance(node, ast.Return) for node in walk_scope(self.nodes))
        self.updates = [
            x for x in rest if {"backward", "step"} & set(map(names.called_name, calls_in([x.node])))
        ]
        self.loops = [each for each in statements if isinstance(each.node, LOOPS)]

    @property
    def is_self_contained(self) -> bool:
        """Whether these statements keep their control flow if moved into a function of their own.

        If they contain a `return`, they must end their function, which must have no `global` or `nonlocal`.
        """
        if not (self.returns and self.function):
            return True
        body = self._scope_body
        ends_the_function = isinstance(self.nodes[-1], ast.Return) or self.nodes[-1] is body[-1]
        return ends_the_function and not names.shared_names(body)

    @property
    def is_whole_function(self) -> bool:
        """Whether it holds every statement of a function but its docstring."""
        left_out = [self.file.by_node[node] for node in self._scope_body if node not in self.nodes]
        return self.function is not None and all(each.only_prints for each in left_out)

    @property
    def _scope_body(self) -> list[ast.stmt]:
        """The statements of the function or the module that it is in."""
        scope: Any = self.function.node if self.function else self.file.tree
        return list(scope.body)

    @cached_property
    def inputs(self) -> list[str]:
        """The variables whose values from before these statements may be needed to re-run them."""
        read, always = names.read_first(self.nodes)
        loss = loads([ast.parse(self.loss)]) - always
        return sorted(read | loss | (self.outputs - always))

    @cached_property
    def outputs(self) -> set[str]:
        """The variables that it assigns and that later code may read."""
        return stores(self.nodes) & self.needed_later

    @cached_property
    def needed_later(self) -> set[str]:
        """The variables that code after these statements may read."""
        body = self._scope_body
        if self.returns:
            return set()
        if not self.function and not self.file.is_main:  # Any other module may import them.
            return stores(body)
        needed = names.shared_names(body) | loads(
            node for node in walk_scope(body) if isinstance(node, SCOPES)
        )
        statement: Statement | None = self.statements[-1]
        later: list[ast.stmt] = []
        while statement and statement is not self.function:
            later += statement.block[statement.block.index(statement.node) + 1 :]
            if (statement := statement.outer) and isinstance(statement.node, ast.Try):
                needed |= loads([statement.node])
            elif statement and isinstance(statement.node, LOOPS):  # Its next round reads them too.
                needed |= names.read_first([statement.node])[0]
                needed |= names.read_first(later)[0]
                later = []
        return needed | names.read_first(later)[0]

    @cached_property
    def printed(self) -> set[str]:
        """The variables that it assigns, and prints or logs."""
        shown = [call for call in calls_in(self.nodes) if names.is_print(call) or names.is_logging(call)]
        return stores(self.nodes) & loads(shown)

    @cached_property
    def local_names(self) -> set[str]:
        """The variables of the function or the module that it is in."""
        parameters = ast.walk(self.function.node.args) if self.function else ()  # type: ignore[attr-defined]
        own = stores(self._scope_body) - names.shared_names(self._scope_body)
        return own | {each.arg for each in parameters if isinstance(each, ast.arg)}

    @cached_property
    def writes_in_place(self) -> bool:
        """Whether its own statements may write into an array that exists."""
        return names.writes_in_place(self.nodes)

    def depth_in(self, stack: Sequence[tuple[str, int]], *, with_rest: bool = True) -> int | None:
        """Return the index of the first frame of a call stack that is in these statements, or None.

        With `with_rest`, a training step's backward pass and optimiser update count as among them.
        """
        updates = self.updates if with_rest else ()
        rest = {(self.file.path, line) for each in updates for line in range(each.first, each.last + 1)}
        return next((depth for depth, line in enumerate(stack) if self.holds(*line) or line in rest), None)

    def holds(self, file: str, line: int) -> bool:
        """Return whether a file's line lies within this region's statements."""
        return file == self.file.path and self.first <= line <= self.last


class SourceFile:
    """A parsed file, with the statement that each line belongs to."""

    def __init__(self, path: str, data: bytes, *, is_main: bool) -> None:
        self.path, self.data, self.is_main = path, data, is_main
        self.encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        self.lines = io.StringIO(data.decode(self.encoding), newline=None).readlines()
        self.tree = ast.parse("".join(self.lines))
        self.by_line: dict[int, Statement] = {}
        self.by_node: dict[ast.AST, Statement] = {}
        self._runs: dict[int, list[list[Statement]]] = {}
        self._add(self.tree.body, None)

    def _add(self, block: list[ast.stmt], outer: Statement | None) -> None:
        """Index a block's statements, and those nested in them, in `by_node` and `by_line`.

        A line with several statements is indexed under the first.
        """
        for node in block:
            statement = self.by_node[node] = Statement(node, self, block, outer)
            shares_a_line = self.by_line.get(node.lineno) not in (None, outer) or (
                outer and outer.node.lineno == node.lineno
            )
            if not shares_a_line:
                self.by_line |= dict.fromkeys(range(statement.first, statement.last + 1), statement)
            for inner in _blocks_of(node):
                self._add(inner, statement)

    @cached_property
    def names(self) -> set[str]:
        """All the identifiers in this file: its variables, parameters, functions, classes and imports."""
        fields = ("id", "arg", "name", "asname")
        return {str(getattr(node, field, "")) for node in ast.walk(self.tree) for field in fields}

    def new_name(self, name: str) -> str:
        """Reserve and return an identifier unused in this file: `name`, with underscores added if needed."""
        while name in self.names:
            name += "_"
        self.names.add(name)
        return name

    def means_something_else(self, alias: str, module: str) -> bool:
        """Return whether this file uses the name `alias` for something other than an import of `module`."""
        return alias in self.names and not names.imports(ast.walk(self.tree), module, alias)

    def runs(self, block: list[ast.stmt]) -> list[list[Statement]]:
        """Split a block into runs of consecutive statements that only compute, with no I/O or printing."""
        if id(block) not in self._runs:
            statements = [self.by_node[node] for node in block]
            groups = groupby(statements, lambda each: not (each.obstacle or each.only_prints))
            self._runs[id(block)] = [list(group) for computes, group in groups if computes]
        return self._runs[id(block)]


def _blocks_of(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """Yield the lists of statements directly inside a statement."""
    for field in _BLOCKS:
        block = getattr(node, field, [])
        yield from [each.body for each in block] if field in ("handlers", "cases") else [block]


def _jumps_out(node: ast.AST) -> bool:
    """Return whether a statement holds a `break` or `continue` that belongs to a loop around it."""
    if isinstance(node, ast.For | ast.While):
        return any(map(_jumps_out, node.orelse))
    return isinstance(node, ast.Break | ast.Continue) or any(map(_jumps_out, ast.iter_child_nodes(node)))
