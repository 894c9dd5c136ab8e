"""Edits a function's source in place, so that its comments and its layout stay."""

import ast
import re
from collections.abc import Mapping
from typing import NamedTuple

_ATOMS = (ast.Name, ast.Call, ast.Subscript, ast.Attribute)
_MATMUL = re.compile(rb"(?:[\s)\\]|#.*\n)*?( *@)")  # After any brackets and comments.


class _Edit(NamedTuple):
    """A replacement of the bytes from `start` to `end` by `text`."""

    start: int
    order: tuple[int, ...]  # Among those at one place: what closes goes first, and from the inside out.
    end: int
    text: str


class Editor:
    """Collects edits to one function's source. It works in bytes, as Python counts columns in them."""

    def __init__(self, text: str, parents: Mapping[ast.AST, ast.AST] | None = None) -> None:
        self._bytes, self._parents = text.encode(), parents or {}
        self._lines = [0, *(found.end() for found in re.finditer(b"\n", self._bytes))]
        self._edits: list[_Edit] = []

    def _span(self, node: ast.expr | ast.stmt) -> tuple[int, int]:
        """Return the offsets at which a node starts and ends."""
        end = self._lines[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)
        return self._lines[node.lineno - 1] + node.col_offset, end

    def replace(self, node: ast.expr, text: str) -> None:
        """Replace an expression with the text."""
        start, end = self._span(node)
        self._edits.append(_Edit(start, (3,), end, text))

    def wrap(self, node: ast.expr, before: str, after: str) -> None:
        """Put text around an expression. With no `before`, `after` is a method call on all of it."""
        start, end = self._span(node)
        if not (before or isinstance(node, _ATOMS)):
            opening, closing = (
                re.search(rb"\(\s*$", self._bytes[:start]),
                re.match(rb"\s*\)", self._bytes[end:]),
            )
            if opening and closing and not isinstance(self._parents[node], ast.Call):
                end += closing.end()
            else:
                before, after = "(", f"){after}"
        size, count = end - start, len(self._edits)
        self._edits += [
            _Edit(start, (2, -size, -count), start, before),
            _Edit(end, (0, size, count), end, after),
        ]

    def pass_as_first_argument(self, call: ast.Call, holder: ast.expr, function: str) -> None:
        """Turn `holder.method(x)` or `holder(x)` into `function(holder, x)`."""
        (start, end), opening = self._span(holder), self._bytes.index(b"(", self._span(call.func)[1])
        self._edits += [
            _Edit(start, (2,), start, f"{function}("),
            _Edit(end, (0,), opening + 1, ", " if call.args or call.keywords else ""),
        ]

    def call_in_place_of_matmul(self, product: ast.BinOp, function: str) -> None:
        """Turn `a @ b` into `function(a, b)`."""
        operator = _MATMUL.match(self._bytes, self._span(product.left)[1])
        assert operator
        self._edits.append(_Edit(operator.start(1), (1,), operator.end(), ","))
        self.wrap(product, f"{function}(", ")")

    def call_on_first_argument(self, call: ast.Call, method: str) -> None:
        """Undo `pass_as_first_argument`. `method` is such as ".step", or empty to call the holder itself."""
        start, end = self._span(call.args[0])
        comma = len(b", ") if self._bytes.startswith(b", ", end) else 0
        self._edits += [
            _Edit(self._span(call)[0], (2,), start, ""),
            _Edit(end, (0,), end + comma, f"{method}("),
        ]

    def add_keyword(self, call: ast.Call, text: str) -> None:
        """Add a keyword argument at the end of a call."""
        end = self._span(call)[1] - 1
        bare = re.sub(rb"#[^\n]*\n\s*$", b"", self._bytes[:end]).rstrip()
        comma = "" if bare.endswith(b"(") else " " if bare.endswith(b",") else ", "
        if any(edit.start == len(bare) and edit.order[:1] == (1,) for edit in self._edits):
            comma = ", "  # It follows another new keyword.
        self._edits.append(_Edit(len(bare), (1, len(self._edits)), len(bare), comma + text))

    def line_beside(self, binding: ast.stmt) -> tuple[int, str] | None:
        """Return where to insert a line, as (offset, indent): after an assignment, or at the top of a `def`.

        Return None if the statement shares its line with another.
        """
        statement, line = binding, binding.end_lineno or 0
        if isinstance(binding, ast.FunctionDef):
            statement = binding.body[ast.get_docstring(binding) is not None]
            line = statement.lineno - 1
            while self._bytes[self._lines[line - 1] :].lstrip(b" \t").startswith(b"#"):
                line -= 1
        start, end = self._span(statement)
        indent = self._bytes[self._lines[statement.lineno - 1] : start]
        shares_its_line = binding is statement and self._bytes[end:].lstrip(b" \t").startswith(b";")
        return None if indent.strip() or shares_its_line else (self._lines[line], indent.decode())

    def add_line(self, place: tuple[int, str], text: str) -> None:
        """Insert a line of code at an (offset, indent) that `line_beside` returned."""
        self._edits.append(_Edit(place[0], (1, len(self._edits)), place[0], f"{place[1]}{text}\n"))

    def __str__(self) -> str:
        """Return the source with all the edits made."""
        pieces, done = [], 0
        for edit in sorted(self._edits):
            pieces += [self._bytes[done : edit.start], edit.text.encode()]
            done = max(done, edit.end)
        return b"".join([*pieces, self._bytes[done:]]).decode()
