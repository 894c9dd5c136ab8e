"""A script's forward pass and loss as one torch module that returns the loss, which `recommend` can train."""

import ast
import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from precadvisor.scripts.names import called_name, calls_in, loads, read_first, stores
from precadvisor.scripts.source import Region

_DATA = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)


class ScriptStep(torch.nn.Module):  # type: ignore[misc]
    """Runs the user's own statements on its own modules, and returns their loss."""

    def __init__(self, statements: Callable[..., Any], parts: list[Any]) -> None:
        super().__init__()
        self.statements, self.parts = statements, torch.nn.ModuleList(parts)

    def forward(self, *tensors: Any) -> Any:
        """Return the loss of one batch."""
        return self.statements(self.parts, tensors)


class _Extractor(ast.NodeTransformer):
    """Takes the modules and the batch's tensors out of statements, as in `self.net` and `x[rows].to(gpu)`."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self.assigned: set[str] = set()  # The variables that no longer have their captured values.
        self.parts: list[Any] = []
        self.tensors: list[Any] = []

    def visit(self, node: ast.AST) -> Any:
        """Rewrite an expression for a torch module or an input tensor into a read of `_parts` or `_tensors`.

        Those are the generated training function's arguments. Other nodes are visited recursively.
        """
        value = self._value_of(node)
        if isinstance(value, torch.nn.Module):
            self.parts += [] if value in self.parts else [value]
            return _expression(f"_parts[{self.parts.index(value)}]")
        source = self.source_of(value)
        return _expression(source) if source else self.generic_visit(node)

    def source_of(self, value: Any) -> str | None:
        """Collect a tensor, or a container of tensors, in `tensors`, and return source code that reads it.

        The code is such as "_tensors[0]". Return None for any other value.
        """
        if torch.is_tensor(value) and not isinstance(value, torch.nn.Parameter):
            self.tensors += [] if any(value is each for each in self.tensors) else [value]
            return f"_tensors[{next(i for i, each in enumerate(self.tensors) if each is value)}]"
        if isinstance(value, Mapping) and value and all(map(torch.is_tensor, value.values())):
            return "{" + ", ".join(f"{key!r}: {self.source_of(x)}" for key, x in value.items()) + "}"
        if type(value) in (tuple, list) and value and all(type(x) is torch.Tensor for x in value):
            return f"{type(value).__name__}([{', '.join(str(self.source_of(x)) for x in value)}])"
        return None

    def _value_of(self, node: ast.AST) -> Any:
        """Evaluate an expression such as `x[rows].to(gpu)` on the script's saved variables, or return None.

        It may call only tensors' methods, and read no variable that the training step has reassigned.
        """
        if not isinstance(node, _DATA) or isinstance(getattr(node, "ctx", None), ast.Store):
            return None
        if loads([node]) & self.assigned or not loads([node]) <= self._values.keys():
            return None
        if not all(
            torch.is_tensor(self._value_of(getattr(x.func, "value", x.func))) for x in calls_in([node])
        ):
            return None
        return eval(compile(ast.Expression(node), "<step>", "eval"), dict(self._values))


def _expression(text: str) -> ast.expr:
    """Return the syntax tree of an expression."""
    return ast.parse(text, mode="eval").body


def step_of(region: Region, values: dict[str, Any]) -> tuple[ScriptStep, tuple[Any, ...]]:
    """Wrap a script's forward pass as a torch module that returns the loss, and return it with its inputs.

    `region` holds the statements up to the loss, and `values` the variables that they started from.
    """
    extractor, body = _Extractor(values), []
    for name in sorted(stores(region.nodes) & read_first(region.nodes)[0] & values.keys()):
        # It becomes a local variable, such as a recurrent network's state.
        body += ast.parse(f"{name} = {extractor.source_of(values[name]) or f'globals()[{name!r}]'}").body
        extractor.assigned.add(name)
    for node in region.nodes:
        if not (isinstance(node, ast.Expr) and "zero_grad" in map(called_name, calls_in([node]))):
            is_simple = not hasattr(node, "body")
            extractor.assigned |= set() if is_simple else stores([node])
            body.append(extractor.visit(copy.deepcopy(node)))
            extractor.assigned |= stores([node])
    tree: Any = ast.parse(f"def statements(_parts, _tensors): return {region.loss}")
    tree.body[0].body[:0] = body
    scope: dict[str, Any] = {
        name: value for name, value in values.items() if name in loads([tree]) | stores(body)
    } | {"__name__": "__main__"}
    exec(compile(ast.fix_missing_locations(tree), "<step>", "exec"), scope)
    return ScriptStep(scope["statements"], extractor.parts), tuple(x.detach() for x in extractor.tensors)
