"""Finds the updates that are too small for the value that they are added to.

A short sample hides their loss, and a long run is made of nothing else.
"""

import ast
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from precadvisor.tuning.functions.operations import Operation, Source

ADDITIONS = ("add", "sub", "iadd", "isub")
_FP64_NOISE = 1e-13  # A smaller update is only the rounding of a zero.


class Addition(NamedTuple):
    """What the reference showed of an addition or a subtraction."""

    share: float  # The largest value of its smaller operand, over the typical value of its larger one.
    place: int  # Of the larger operand.
    adds_a_constant: bool


def update_shares(
    source: Source, additions: Mapping[int, Addition], runs: Mapping[int, int]
) -> dict[int, float]:
    """Return the size of dx over that of x for each update like `x += dx`, by the operation's index.

    `runs` has how often each operation ran, which tells an update from an added epsilon.
    """
    by_node = {source.operations[index].node: addition for index, addition in additions.items()}
    shares = {}
    for index, addition in additions.items():
        operation = source.operations[index]
        if _updates_a_variable(source, operation, addition, runs[index]):
            # In `u - a + b`, one small term does no harm.
            terms = [
                by_node[node].share for node in _enclosing_sums(source, operation.node) if node in by_node
            ]
            if (share := max([addition.share, *terms])) > _FP64_NOISE:
                shares[index] = share
    return shares


def _enclosing_sums(source: Source, node: ast.AST) -> Iterator[ast.AST]:
    """Yield the additions and subtractions that a node is a term of, from the inside out."""
    while isinstance(node := source.parents[node], ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        yield node


def _updates_a_variable(source: Source, operation: Operation, addition: Addition, runs: int) -> bool:
    """Return whether an addition advances a variable, as `x += dx`, `x = x + dx` and `return x + dx` do."""
    value, statement = operation.operands[addition.place], operation.statement
    if not isinstance(value, ast.Name | ast.Attribute | ast.Subscript):
        return False
    if addition.adds_a_constant and runs < 2:  # An epsilon.
        return False
    if operation.kind == "update":
        return addition.place == 0
    if ast.unparse(value) in map(ast.unparse, getattr(statement, "targets", ())):
        return True
    *_, whole = operation.node, *_enclosing_sums(source, operation.node)
    holder = source.parents[whole]
    is_the_value = statement is (source.parents[holder] if isinstance(holder, ast.Tuple) else holder)
    goes_on = isinstance(statement, ast.Return) or runs > 1
    return (
        is_the_value and not isinstance(statement, ast.AugAssign) and goes_on and not addition.adds_a_constant
    )
