"""Collects changes to the user's files, and writes them as a patch. No file is edited."""

import ast
import difflib
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from precadvisor.scripts.source import SourceFile, Statement


class Unpatchable(Exception):
    """Raised with the reason that a change cannot be written into the user's files."""


class Edit(NamedTuple):
    """New text for some lines of a file. It inserts before `first` if `last` is the line before."""

    file: SourceFile
    first: int
    last: int
    text: str
    imports: tuple[str, ...] = ()  # The statements and the functions that the text needs in its file.
    helpers: tuple[str, ...] = ()


def patch_root(edits: Iterable[Edit], folder: str) -> str:
    """Return the folder to apply a patch in: the given one, unless a file lies outside it."""
    return os.path.commonpath([folder, *(os.path.dirname(edit.file.path) for edit in edits)])


def as_patch(edits: Sequence[Edit], root: str) -> bytes:
    """Return the edits as a unified diff for `patch -p1` in the root, in each file's own encoding."""
    found = []
    for file in dict.fromkeys(edit.file for edit in edits):
        old = file.data.splitlines(keepends=True)
        new = _edited(file, old, [edit for edit in edits if edit.file is file])
        path = os.fsencode(os.path.relpath(file.path, root).replace(os.sep, "/"))
        end = b"\t" if b" " in path else b""  # Or `patch` would take the name to end at the space.
        for line in difflib.diff_bytes(
            difflib.unified_diff, old, new, b"a/" + path + end, b"b/" + path + end
        ):
            found.append(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n")
    return b"".join(found)


def check_syntax(edits: Sequence[Edit]) -> None:
    """Raise `Unpatchable` unless every edited file compiles."""
    for file in {edit.file for edit in edits}:
        lines = _edited(file, file.data.splitlines(keepends=True), [e for e in edits if e.file is file])
        try:
            compile(b"".join(lines), file.path, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise Unpatchable(f"the result would not compile ({error})") from None


def _edited(file: SourceFile, old: list[bytes], edits: list[Edit]) -> list[bytes]:
    """Return a file's lines with the edits made, and with the imports and functions that they need."""
    ending = "\r\n" if old[0].endswith(b"\r\n") else "\n"
    lines = list(old)
    for edit in sorted([*edits, *_preamble(file, edits)], key=lambda each: each[1:3], reverse=True):
        encoding = file.encoding if edit.first == 1 else file.encoding.removesuffix("-sig")
        new = edit.text.replace("\n", ending).encode(encoding).splitlines(keepends=True)
        if edit.first > len(old) and not old[-1].endswith(b"\n"):
            lines[len(old) - 1] += ending.encode()
        lines[edit.first - 1 : edit.last] = new
    return lines


def _preamble(file: SourceFile, edits: list[Edit]) -> list[Edit]:
    """Return the edit that inserts the imports and helper functions that `edits` need, or [] if none.

    They go after the file's last import that precedes the edits.
    """
    earlier = [node for node in file.tree.body if (node.end_lineno or 0) < min(edit.first for edit in edits)]
    imports = [node for node in earlier if isinstance(node, ast.Import | ast.ImportFrom)]
    present = {
        f"import {ast.unparse(name)}"
        for node in imports
        if isinstance(node, ast.Import)
        for name in node.names
    }
    text = "".join(
        f"{line}\n" for line in sorted({line for edit in edits for line in edit.imports} - present)
    )
    helpers = dict.fromkeys(helper for edit in edits for helper in edit.helpers)
    text += "".join(f"\n\n{helper.strip()}\n" for helper in helpers) + "\n" * bool(helpers)
    following: Statement = file.by_node[file.tree.body[len(earlier)]]
    line = (imports[-1].end_lineno or 0) + 1 if imports else following.first
    return [Edit(file, line, line - 1, text)] if text else []
