"""Finds the updates that are too small for the value that they are added to.

A short sample hides their loss, and a long run is made of nothing else.
"""

import ast
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from precadvisor.tuning.functions.operations import Operation, Source

ADDITIONS = ("add", "sub", "iadd", "isub")
_FP64_NOISE = 1e-13  # A smaller update is only the rounding of a zero.


class Addition(NamedTuple):
    """What the reference showed of an addition or a subtraction."""

    share: float  # The largest value of its smaller operand, over the typical value of its larger one.
    size: float  # That typical value.
    place: int  # Of the larger operand.
    adds_a_constant: bool


def update_shares(
    source: Source, additions: Mapping[int, Addition], runs: Mapping[int, int]
) -> dict[int, float]:
    """Return, for each addition that updates a variable, the update's size over the variable's."""
    by_statement: dict[ast.stmt, list[int]] = defaultdict(list)
    for index in additions:
        by_statement[source.operations[index].statement].append(index)
    shares = {}
    for group in by_statement.values():
        for index in group:
            if _updates_a_variable(source, source.operations[index], additions[index], runs[index]):
                # In `u - a + b`, one small term does no harm.
                carriers = [
                    additions[each] for each in group if additions[each].size > additions[index].size / 2
                ]
                if (share := max((each.share for each in carriers), default=0)) > _FP64_NOISE:
                    shares[index] = share
    return shares


def _updates_a_variable(source: Source, operation: Operation, addition: Addition, runs: int) -> bool:
    """Return whether an addition gives the next value of its larger operand."""
    value, statement = operation.operands[addition.place], operation.statement
    if not isinstance(value, ast.Name | ast.Attribute | ast.Subscript):
        return False
    if addition.adds_a_constant and runs < 2:  # An epsilon.
        return False
    if operation.kind == "update":
        return addition.place == 0
    if ast.unparse(value) in map(ast.unparse, getattr(statement, "targets", ())):
        return True
    node = source.parents[operation.node]
    while isinstance(node, ast.Tuple) or isinstance(getattr(node, "op", None), ast.Add | ast.Sub):
        if node is statement:
            return False
        node = source.parents[node]
    goes_on = isinstance(statement, ast.Return) or runs > 1
    return node is statement and goes_on and not addition.adds_a_constant
