"""Finds where a variable can be cast once, instead of at each use."""

import ast
import math
from collections.abc import Iterator, Mapping

_SHAPES = ("shape", "ndim", "size", "device")  # They are the same in any precision.
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp)
_DEFERRED = (ast.Lambda, ast.FunctionDef, ast.GeneratorExp)

Position = tuple[float, float]


def _start(node: ast.AST) -> Position:
    """Return the line and column at which a node starts."""
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _end(node: ast.AST) -> Position:
    """Return the line and column at which a node ends."""
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


class Scope:
    """The variables of one function: where they are assigned and where they are read."""

    def __init__(self, function: ast.FunctionDef, parents: Mapping[ast.AST, ast.AST]) -> None:
        """Collect the function's syntax nodes and the names of its parameters."""
        self.function, self._parents = function, parents
        self._nodes = [node for statement in function.body for node in ast.walk(statement)]
        self.parameters = [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]

    def stores(self, name: str) -> list[ast.AST]:
        """Return the nodes that assign to or delete the variable."""
        return [
            node
            for node in self._nodes
            if (isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Load))
            or (isinstance(node, ast.arg) and node.arg == name)
        ]

    def uses(self, name: str) -> list[ast.Name]:
        """Return the nodes that read the variable's values, and not only its shape."""
        loads = [
            n for n in self._nodes if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Load)
        ]
        return [load for load in loads if not self._reads_the_shape(self._parents[load])]

    def _reads_the_shape(self, parent: ast.AST) -> bool:
        """Return whether a node only takes the shape, size, length or device of its child."""
        called = getattr(getattr(parent, "func", None), "id", None)
        return getattr(parent, "attr", None) in _SHAPES or called == "len"

    def is_steady(self, name: str) -> bool:
        """Return whether a cast copy could stand in for the variable, as it is never modified in place.

        Passing it to a call whose result is unused, or testing it with `is`, also rules that out.
        """
        for use in self.uses(name):
            node: ast.AST = use
            while (
                isinstance(parent := self._parents[node], ast.Subscript | ast.Attribute)
                and parent.value is node
            ):
                node = parent
            written = (
                not isinstance(getattr(node, "ctx", None), ast.Load) or getattr(parent, "arg", "") == "out"
            )
            for_its_effect = isinstance(parent, ast.Call) and isinstance(self._parents[parent], ast.Expr)
            tested = any(isinstance(op, ast.Is | ast.IsNot) for op in getattr(parent, "ops", ()))
            if written or for_its_effect or tested:
                return False
        return not any(isinstance(self._parents[store], ast.AugAssign) for store in self.stores(name))

    def binding(self, use: ast.Name) -> ast.stmt | None:
        """Return the assignment that a read of a variable gets its value from, or None if it is ambiguous.

        For a parameter that has not been reassigned, return the function's `def`.
        """
        stores = [(self._statement(store), store) for store in self.stores(use.id)]
        before = [statement for statement, _ in stores if _end(statement) <= _start(use)]
        found = max(before, key=_start, default=self.function if use.id in self.parameters else None)
        around = list(self._ancestors(use))
        if found is None or not (found is self.function or self._leads(found, around)):
            return None
        block = found if found is self.function else self._parents[found]
        inner, end = around[: around.index(block)], _start(use)
        for node in inner:
            end = (math.inf, 0) if isinstance(node, _DEFERRED) else end
            end = max(end, _end(node)) if isinstance(node, _LOOPS) else end
        since = _start(found) if found is self.function else _end(found)
        own = self._statement(use) if end == _start(use) else None  # It assigns only after it has read.
        later = [
            store for statement, store in stores if statement is not own or not isinstance(own, ast.Assign)
        ]
        return None if any(since <= _start(store) <= end for store in later) else found

    def _leads(self, statement: ast.stmt, around: list[ast.AST]) -> bool:
        """Return whether a statement is an assignment in the same block as one of the nodes in `around`."""
        blocks = (getattr(self._parents[statement], name, ()) for name in ("body", "orelse", "finalbody"))
        block = next((each for each in blocks if statement in each), ())
        return isinstance(statement, ast.Assign) and any(node in block for node in around)

    def _ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that enclose a node, from the innermost to the function."""
        while node is not self.function:
            yield (node := self._parents[node])

    def _statement(self, node: ast.AST) -> ast.stmt:
        """Return the innermost statement that holds a node."""
        return next(each for each in self._ancestors(node) if isinstance(each, ast.stmt))
