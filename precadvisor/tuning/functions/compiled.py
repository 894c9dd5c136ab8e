"""Compiles a function's rewritten source, with hooks through which the checked wrapper follows a call."""

import ast
import linecache
from collections.abc import Mapping
from typing import Any

from precadvisor.arrays.values import adapter_for
from precadvisor.core.digest import digest
from precadvisor.tuning.functions.operations import LOOP, compile_source
from precadvisor.tuning.functions.program import Program

# The hooks' names, beside `LOOP`: for a branch, and for the moment before copies are written back.
BRANCH, BEFORE_WRITING = "_precadvisor_branch", "_precadvisor_before_writing"


def _hook_before_writing(target: ast.FunctionDef, body: str, copied: set[str]) -> None:
    """Insert a callback in the generated wrapper `target`, just after it calls the function named `body`.

    The names of the caller's arrays that the wrapper casts to copies are added to `copied`.
    """
    block = next((each.body for each in target.body if isinstance(each, ast.Try)), target.body)
    statement = next(each for each in block if f" = {body}(" in ast.unparse(each))
    copies = []
    for line in target.body:
        if isinstance(line, ast.Try) or line is statement or not isinstance(line, ast.Assign):
            break
        if isinstance(line.value, ast.Call):  # `x32 = x.astype(...)`, or `self.u = given_u.astype(...)`.
            copies.append(copy := ast.unparse(line.targets[0]))
            copied.add(ast.unparse(line.value).partition(".")[0] if copy.isidentifier() else copy)
    result = ast.unparse(statement).partition(" = ")[0]
    block.insert(
        block.index(statement) + 1, ast.parse(f"{BEFORE_WRITING}({', '.join([result, *copies])})").body[0]
    )


class _BranchMarker(ast.NodeTransformer):
    """Adds a call at the start of each branch and each `while` loop's body, which tells the wrapper."""

    def __init__(self) -> None:
        self._count = 0

    def _mark(self, place: ast.AST) -> ast.Call:
        """Return the syntax tree of a call that reports a newly numbered branch, located at `place`."""
        self._count += 1
        call = ast.Call(ast.Name(BRANCH, ast.Load()), [ast.Constant(self._count)], [])
        return ast.copy_location(call, place)

    def generic_visit(self, node: Any) -> ast.AST:
        """Insert a reporting call in each arm of an `if`, `except` or `case`, and in each `while` body."""
        super().generic_visit(node)
        if isinstance(node, ast.IfExp):
            node.body, node.orelse = (
                ast.BoolOp(ast.Or(), [self._mark(arm), arm]) for arm in (node.body, node.orelse)
            )
        elif isinstance(node, ast.While):
            node.body.insert(0, ast.Expr(ast.Call(ast.Name(LOOP, ast.Load()), [], [])))
        elif isinstance(node, ast.If | ast.ExceptHandler | ast.match_case):
            for block in (node.body, node.orelse) if isinstance(node, ast.If) else (node.body,):
                block.insert(0, ast.Expr(self._mark(node)))
        return node  # type: ignore[no-any-return]


class CompiledSource:
    """Rewritten source as a callable that sees the globals' current values."""

    def __init__(self, text: str, program: Program, hooks: Mapping[str, Any] | None = None) -> None:
        """Compile a tuned function's source text.

        With `hooks`, callbacks by name, the code reports its branches, loop iterations and write-backs to
        them.
        """
        name = program.name
        file, tree = f"<tuned {name} {digest(text)[:8]}>", ast.parse(text)
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # For tracebacks.
        self.copied: set[str] = set()  # The caller's arrays at these paths are untouched until the last hook.
        if hooks:
            functions = [each for each in tree.body if isinstance(each, ast.FunctionDef)]
            added = {each.name for each in functions} - {each.name for each in program.definitions}
            if body := next((each for each in added if each.startswith(f"{name}_body")), None):
                _hook_before_writing(functions[-1], body, self.copied)
            tree = ast.fix_missing_locations(_BranchMarker().visit(tree))
        self._name, self._code = name, compile_source(tree, file)
        # The statements that cast global arrays, each with the name that it reads.
        self._casts = [
            (ast.unparse(each.value).partition(".")[0], compile_source(ast.Module([each], []), file))
            for each in tree.body
            if isinstance(each, ast.Assign)
        ]
        self._scope: dict[str, Any] = dict(hooks or {})
        self._values: Mapping[str, Any] | None = None

    def given(self, values: Mapping[str, Any]) -> Any:
        """Return the compiled tuned function, with `values` as its globals.

        Its lower-precision copies of writable global arrays are remade, as the arrays may have changed.
        """
        known = self._values
        if known is None or any(known[name] is not value for name, value in values.items()):
            self._scope.update(values)
            exec(self._code, self._scope)
            self._values = values
        else:
            for name, code in self._casts:
                if not adapter_for(values[name]).is_read_only(values[name]):
                    exec(code, self._scope)
        return self._scope[self._name]
