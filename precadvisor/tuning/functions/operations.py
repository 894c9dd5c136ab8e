"""The operations in a program's source, and the same source compiled so that a tracer runs each."""

import ast
import copy
import operator
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from types import CodeType
from typing import Any

from precadvisor.tuning.functions.program import Definition, Program

# The tracer's methods, as the traced code names them.
RUN, ROOT, STORE = "_precadvisor_run", "_precadvisor_root", "_precadvisor_store"
LOOP = "_precadvisor_loop"
TRACED = "<traced>"  # The file of that code.
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
}
# They look at the frame that calls them.
_FRAME_READERS = ("super", "locals", "globals", "vars", "dir", "eval", "exec")
_VIEWS = ("T", "mT", "H", "real", "imag")
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While, ast.Try, ast.Match, ast.comprehension)
_LONG_STATEMENT = 3  # With this many calls or more, each is a step of its own.


@dataclass(eq=False)
class Operation:
    """One piece of arithmetic, call or returned value in the source."""

    kind: str  # "arithmetic", "update" (as by +=), "call", "method", "entry" or "return"
    node: ast.AST
    operands: list[ast.expr]  # A call's first is what is called, or what its method belongs to.
    verb: str  # The operator's or the function's name. For an entry, the path of the array that comes in.
    definition: Definition
    statement: ast.stmt
    call: "ast.Call | None" = None  # In a long statement, the inner call that it belongs to.
    keywords: Sequence[str] = ()  # The names of its last operands.

    @property
    def apply(self) -> Callable[..., Any]:
        """The function from Python's `operator` module for this arithmetic, such as `operator.add`."""
        return getattr(operator, self.verb)  # type: ignore[no-any-return]

    @property
    def is_a_step(self) -> bool:
        """Whether it is arithmetic or a call, and not just a marker for an input or a returned value."""
        return self.kind not in ("entry", "return")

    @property
    def writes(self) -> bool:
        """Whether it writes into an existing array, as `+=` and `out=` do."""
        return self.kind == "update" or "out" in self.keywords

    @property
    def line(self) -> int:
        """The line number of its statement, or of its call in a long one, in the user's file."""
        return self.definition.first_line + (self.call or self.statement).lineno - 1

    @property
    def step_name(self) -> str:
        """Its name in reports: the variable assigned, as in "y", or "y:exp" in a statement of many calls."""
        statement, inner = self.statement, _called_name(self.call.func) if self.call else ""
        target = next(iter(getattr(statement, "targets", ())), getattr(statement, "target", None))
        while isinstance(target, ast.Subscript):
            target = target.value
        if target is None or isinstance(statement, ast.For):
            return inner or (
                self.verb if isinstance(statement, ast.Expr) else type(statement).__name__.lower()
            )
        return f"{ast.unparse(target).strip('()')}:{inner}".removesuffix(":")


def root_of(node: ast.expr) -> ast.Name | None:
    """Return the variable that an expression is, or is a slice or view of. Otherwise return None."""
    while isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr in _VIEWS):
        node = node.value
    return node if isinstance(node, ast.Name) else None


def _called_name(function: ast.expr) -> str:
    """Return the name of the function or method that a call's expression refers to."""
    return getattr(function, "attr", None) or getattr(function, "id", "call")


def _returned(node: ast.expr) -> Iterator[ast.expr]:
    """Yield the expressions in a return value, looking inside tuple, list and dict literals."""
    if isinstance(node, ast.Tuple | ast.List | ast.Dict):
        for item in node.values if isinstance(node, ast.Dict) else node.elts:
            yield from _returned(item)
    elif not isinstance(node, ast.Starred | ast.Constant):
        yield node


class Source:
    """A parsed program, with its operations in the order of evaluation."""

    def __init__(
        self, program: Program, entries: Callable[[Collection[str]], list[str]] | None = None
    ) -> None:
        """Parse the user's function and its helpers, and list their operations in order of evaluation.

        `entries` maps the function's parameter names to the input arrays that may be cast as it starts.
        """
        self.program = program
        self.trees = {definition: ast.parse(definition.text) for definition in program.definitions}
        nodes = [node for tree in self.trees.values() for node in ast.walk(tree)]
        self.parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self.names = {getattr(n, field, None) for n in nodes for field in ("id", "arg", "attr", "name")}
        self.branches = any(isinstance(node, _BRANCHES) for node in nodes)
        self._own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        self.target = target = self.function(program.definitions[-1])
        args = target.args
        positional = [*args.posonlyargs, *args.args]
        defaults = [
            *zip(positional[::-1], args.defaults[::-1], strict=False),
            *zip(args.kwonlyargs, args.kw_defaults, strict=True),
        ]
        self.optional = {parameter.arg for parameter, default in defaults if default}
        self.operations: list[Operation] = []
        for path in entries([each.arg for each in (*positional, *args.kwonlyargs)]) if entries else ():
            node = ast.parse(path, mode="eval").body
            self.operations.append(Operation("entry", node, [node], path, program.definitions[-1], target))
        for definition, tree in self.trees.items():
            for statement in self.function(definition).body:
                self._visit(
                    statement, definition, statement, None, tree is self.trees[program.definitions[-1]]
                )

    def function(self, definition: Definition) -> ast.FunctionDef:
        """Return the parsed `def` of the tuned function or of one of its helpers."""
        return self.trees[definition].body[0]  # type: ignore[return-value]

    def _visit(
        self, node: ast.AST, definition: Definition, statement: ast.stmt, call: ast.Call | None, outer: bool
    ) -> None:
        """Append the arithmetic, calls and returned values in a syntax tree to `operations`, innermost first.

        `call` is the enclosing call that has its own row in reports, if any. `outer` is true directly inside
        the tuned function, whose returned values alone are listed.
        """
        if isinstance(node, ast.JoinedStr | ast.pattern | ast.arguments):
            return
        statement = node if isinstance(node, ast.stmt) else statement
        if isinstance(node, ast.Call) and self._is_a_step(node, statement):
            call = node
        for child in ast.iter_child_nodes(node):
            self._visit(child, definition, statement, call, outer and not isinstance(node, ast.FunctionDef))

        def add(
            kind: str, at: ast.AST, operands: list[ast.expr], verb: str, keys: Sequence[str] = ()
        ) -> None:
            self.operations.append(Operation(kind, at, operands, verb, definition, statement, call, keys))

        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            add("arithmetic", node, [node.left, node.right], _OPERATORS[type(node.op)])
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            add("arithmetic", node, [node.operand], "neg")
        elif isinstance(node, ast.AugAssign) and type(node.op) in _OPERATORS:
            # The traced code evaluates the target twice.
            if not any(isinstance(each, ast.Call | ast.NamedExpr) for each in ast.walk(node.target)):
                add("update", node, [node.target, node.value], f"i{_OPERATORS[type(node.op)]}")
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") not in (*self._own, *_FRAME_READERS):
            head = node.func.value if isinstance(node.func, ast.Attribute) else node.func
            keys = [keyword.arg or "" for keyword in node.keywords]
            given = list(takewhile(lambda each: not isinstance(each, ast.Starred), node.args))
            if all(keys) and len(given) == len(node.args):  # Or else their places are not known.
                given += [keyword.value for keyword in node.keywords]
            add(
                "call" if head is node.func else "method", node, [head, *given], _called_name(node.func), keys
            )
        elif isinstance(node, ast.Return) and node.value and outer:
            for value in _returned(node.value):
                add("return", value, [value], "return")

    def _is_a_step(self, call: ast.Call, statement: ast.stmt) -> bool:
        """Return whether a call gets its own row in the report: only in a statement of 3 calls or more.

        The outermost call of an assignment does not: it is reported as the statement itself.
        """
        value = getattr(statement, "value", None)
        if not isinstance(value, ast.expr) or (call is value and not isinstance(statement, ast.Return)):
            return False
        return sum(isinstance(node, ast.Call) for node in ast.walk(value)) >= _LONG_STATEMENT

    def traced(self, indices: Container[int], *, stores: bool = False) -> list[CodeType]:
        """Compile the user's functions with the operations at `indices` replaced by calls of a callback.

        With `stores`, another callback gets the array `x` of each assignment like `x[i] = y`.
        """
        entries: list[ast.stmt] = []
        at: dict[ast.AST, list[int]] = {}
        roots: dict[ast.AST, tuple[int, int]] = {}
        for index, operation in enumerate(self.operations):
            if index in indices and operation.kind == "entry":
                entries += ast.parse(f"{operation.verb} = {RUN}({index}, {operation.verb})").body
            elif index in indices:
                at.setdefault(operation.node, []).append(index)
                for place, operand in enumerate(operation.operands):
                    if (root := root_of(operand)) and root is not operand:
                        roots[root] = index, place

        def rebuilt(node: Any) -> Any:
            if isinstance(node, list):
                return list(map(rebuilt, node))
            if not isinstance(node, ast.AST):
                return node
            new: Any = copy.copy(node)
            for field, value in ast.iter_fields(node):
                setattr(new, field, rebuilt(value))
            if stores and isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
                new.value = _call(STORE, [new.value])
            if isinstance(node, ast.While):
                new.body = [ast.Expr(_call(LOOP, [])), *new.body]
            if node is self.target:
                new.body = [*entries, *new.body]
            if node in roots:
                new = ast.copy_location(_call(ROOT, [*map(ast.Constant, roots[node]), new]), node)
            for index in at.get(node, ()):
                new = ast.copy_location(_through_tracer(index, self.operations[index].kind, new), node)
            return new

        codes = []
        for tree in self.trees.values():
            new = ast.parse(ast.unparse(ast.fix_missing_locations(rebuilt(tree))))
            codes.append(compile_source(new, TRACED))
        return codes


def compile_source(source: str | ast.Module, file: str) -> CodeType:
    """Compile source without evaluating its annotations, which may name what only a type checker imports."""
    import __future__

    code: CodeType = compile(source, file, "exec", __future__.annotations.compiler_flag, dont_inherit=True)
    return code


def _call(name: str, arguments: list[Any], keywords: Sequence[ast.keyword] = ()) -> ast.Call:
    """Return the syntax tree for a call of the function with that name."""
    return ast.Call(ast.Name(name, ast.Load()), arguments, list(keywords))


def _through_tracer(index: int, kind: str, node: Any) -> ast.AST:
    """Rewrite an operation's syntax tree as a callback: `a + b` becomes `_precadvisor_run(index, a, b)`."""
    number = ast.Constant(index)
    if kind == "return":
        return _call(RUN, [number, node])
    if kind == "update":
        return ast.Assign([node.target], _call(RUN, [number, node.target, node.value]))
    if kind == "arithmetic":
        operands = [node.operand] if isinstance(node, ast.UnaryOp) else [node.left, node.right]
        return _call(RUN, [number, *operands])
    return _call(RUN, [number, node.func.value if kind == "method" else node.func, *node.args], node.keywords)
