"""Turns the function that `tune` wrote for a region back into statements that can stand in its place."""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

from precadvisor.scripts.names import stores, walk_scope
from precadvisor.scripts.patch import Unpatchable
from precadvisor.scripts.replay import OURS, ROUNDS, Replay
from precadvisor.tuning.functions.editing import Editor


def definition_in(text: str) -> ast.FunctionDef:
    """Return the syntax tree of the one function in a text."""
    return ast.parse(text).body[0]  # type: ignore[return-value]


def renamed(text: str, new_names: Mapping[str, str], kept: Sequence[ast.AST] = ()) -> str:
    """Return a function's source with the variables in its body renamed by `new_names`.

    Names inside the syntax nodes in `kept` are left as they are.
    """
    editor, lines = Editor(text), text.encode().split(b"\n")
    spared = {(x.lineno, x.col_offset) for node in kept for x in ast.walk(node) if isinstance(x, ast.Name)}
    for node in (inner for statement in definition_in(text).body for inner in ast.walk(statement)):
        if isinstance(node, ast.arg) and node.arg in new_names:
            raise Unpatchable(f"`{node.arg}` names two variables")
        if (
            isinstance(node, ast.Name)
            and node.id in new_names
            and (node.lineno, node.col_offset) not in spared
        ):
            if lines[node.lineno - 1][node.col_offset : node.end_col_offset] != node.id.encode():
                raise Unpatchable(f"`{node.id}` cannot be renamed inside a string")  # Before Python 3.12.
            editor.replace(node, new_names[node.id])
    return str(editor)


class Inliner:
    """Writes one region's tuned function as statements, whose new variables clash with none in the file."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._region, self._new_name = replay, replay.region, replay.region.file.new_name
        self._last_lines: list[str] = []  # The function's last `return`, and what that returns.
        self._last_value: ast.expr | None = None
        self._assigned = stores(definition_in(replay.text).body)

    def statements(self, body: str, outer: str | None) -> str:
        """Turn a tuned function's source, `body`, into lines that can replace the user's statements.

        `outer` is the source of a wrapper that calls `body` on cast copies of its arrays, or None.
        """
        if outer is None:
            lines, value = self._split(self._with_own_names(body, {}))
            return "".join([*lines, *self._ending(value)])
        outer = self._with_own_names(outer, {})
        inner = definition_in(body)
        call = next(x for x in ast.walk(definition_in(outer)) if f" = {inner.name}(" in _assignment_text(x))
        assert isinstance(call, ast.Assign)
        given = [ast.unparse(each) for each in getattr(call.value, "args", ())]
        copies = {own.arg: new for own, new in zip(inner.args.args, given, strict=True) if own.arg != new}
        lines = [self._reindented(line) for line in outer.splitlines(keepends=True)]
        before, call_line, after = lines[1 : call.lineno - 1], lines[call.lineno - 1], lines[call.lineno : -1]
        result, deeper = ast.unparse(call.targets[0]), " " * (call.col_offset - 4)
        if not self._can_inline(inner, copies):
            call_line = re.sub(rf"(, )?{ROUNDS}\b", "", call_line)
            last = (
                f"return {result}"
                if self._region.returns
                else f"{', '.join(self._replay.results)} = {result}"
            )
            ending = [self._line(last)] if self._region.returns or self._replay.results else []
            return "".join([*self._as_nested_function(body), *before, call_line, *after, *ending])
        inside, value = self._split(self._with_own_names(body, copies))
        if self._region.returns and value and not isinstance(value, ast.Name):
            inside.append(self._line(f"{result} = {ast.unparse(value)}"))
            value = ast.Name(result)
        after, value = self._with_value(after, result, value)
        inside = [deeper + line if line.strip() else line for line in inside]
        return "".join([*before, *inside, *after, *self._ending(value)])

    def _can_inline(self, inner: ast.FunctionDef, copies: Mapping[str, str]) -> bool:
        """Return whether a function's body can be pasted in place of its call.

        It must return only at its end, and not rebind a parameter in `copies`, which maps parameters to the
        variables holding their cast copies.
        """
        nodes = list(walk_scope(inner.body))
        updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
        replaced = stores(node for node in nodes if isinstance(node, ast.Name) and node not in updated)
        returns_early = any(isinstance(node, ast.Return) and node is not inner.body[-1] for node in nodes)
        return not (returns_early or replaced & copies.keys())

    def _with_value(
        self, lines: list[str], result: str, value: ast.expr | None
    ) -> tuple[list[str], ast.expr | None]:
        """Substitute the expression `value` for the variable `result` in lines that cast results back.

        Lines that reassign `result` are folded into the expression. Return the other lines and the final
        expression.
        """

        def substituted(text: str) -> str:
            items = getattr(value, "elts", None)
            if items:
                text = re.sub(rf"\b{result}\[(\d+)\]", lambda found: ast.unparse(items[int(found[1])]), text)
            return re.sub(rf"(?<![\w.]){result}\b", lambda _: ast.unparse(value) if value else "None", text)

        kept = []
        for line in lines:
            if line.lstrip().startswith(f"{result} = "):
                value = ast.parse(substituted(line.partition(" = ")[2]), mode="eval").body
            else:
                kept.append(substituted(line))
        return kept, value

    def _with_own_names(self, text: str, copies: Mapping[str, str]) -> str:
        """Rename the variables that tuning added to a function, so that they overwrite none of the user's.

        `copies` maps parameters to the variables holding their cast copies, and is applied too.
        """
        function, region = definition_in(text), self._region
        parameters = {each.arg for each in function.args.args}
        new_names, kept = dict(copies), []
        for name in sorted(stores(function.body) - self._assigned - copies.keys()):
            if name not in parameters:
                new_names[name] = self._new_name(name)
            elif name in region.needed_later or name not in region.local_names:
                cast = next(node for node in function.body if name in stores([node]))
                if not isinstance(cast, ast.Assign):
                    raise Unpatchable(f"`{name}` would change its type for later code")
                bits = "16" if re.search(r"float16|\.half\(", ast.unparse(cast.value)) else "32"
                new_names[name] = self._new_name(name + "_" * name[-1].isdigit() + bits)
                kept.append(cast.value)
        return renamed(text, new_names, kept)

    def _split(self, text: str) -> tuple[list[str], ast.expr | None]:
        """Split a function's source into the user's own body lines and its final `return` expression."""
        last, lines = definition_in(text).body[-1], text.splitlines(keepends=True)
        value = last.value if isinstance(last, ast.Return) else None
        self._last_lines = lines[last.lineno - 1 :] if isinstance(last, ast.Return) else []
        self._last_value = value
        own = lines[1 : len(lines) - len(self._last_lines)]
        return [self._dedented(line) for line in own if not line.rstrip().endswith(OURS)], value

    def _ending(self, value: ast.expr | None) -> list[str]:
        """Return the inlined code's last lines, which return `value` or assign it to the user's variables."""
        if self._region.returns:
            if value is self._last_value:
                return list(map(self._dedented, self._last_lines))
            return [self._line(f"return {ast.unparse(value)}")] if value else []
        results = self._replay.results
        items: list[Any] = getattr(value, "elts", []) if len(results) > 1 else [value] * len(results)
        return [
            self._line(f"{name} = {text}")
            for name, text in zip(results, map(ast.unparse, items), strict=True)
            if text != name and name in self._region.outputs
        ]

    def _as_nested_function(self, text: str) -> list[str]:
        """Return a tuned function's source as the lines of a nested `def`, indented for the user's file."""
        header, *lines = re.sub(rf"(, )?{ROUNDS}\):", "):", text, count=1).splitlines(keepends=True)
        own = [x.replace(OURS, "") for x in lines if OURS not in x or x.endswith(f" = None{OURS}\n")]
        return [
            self._line(header.strip()),
            *("    " * bool(x.strip()) + self._dedented(x) for x in own),
            "\n",
        ]

    def _dedented(self, line: str) -> str:
        """Remove the indent that was added to a user's line when it was wrapped in a generated function."""
        return line.removeprefix(self._replay.extra_indent)

    def _reindented(self, line: str) -> str:
        """Re-indent a line of a generated function to match the user's statements that it replaces."""
        return self._region.statements[0].indent + line.removeprefix("    ")

    def _line(self, text: str) -> str:
        """Return a statement as a source line, indented like the user's statements that are replaced."""
        return f"{self._region.statements[0].indent}{text}\n"


def _assignment_text(node: ast.AST) -> str:
    """Return the source of an assignment, and an empty string for any other node."""
    return ast.unparse(node) if isinstance(node, ast.Assign) else ""
