"""Writes the source that `tune` gave for a region, and for the helpers that it calls, as edits."""

import ast
import re
import textwrap
from collections.abc import Iterable, Mapping

from precadvisor.scripts.inlining import Inliner, definition_in, renamed
from precadvisor.scripts.names import imports, loads, stores
from precadvisor.scripts.patch import Edit, Unpatchable, check_syntax
from precadvisor.scripts.profile import Profile
from precadvisor.scripts.replay import Replay
from precadvisor.scripts.source import SourceFile, Span, Statement
from precadvisor.tuning.functions.editing import Editor
from precadvisor.tuning.functions.handover import TunedFunction
from precadvisor.tuning.functions.program import Definition


class FunctionPatch:
    """The edits for one tuned region. A helper that other code calls too stays, and gets a tuned copy."""

    def __init__(self, profile: Profile, replay: Replay, tuned: TunedFunction, precision: str) -> None:
        if tuned.globals.one_step:
            raise Unpatchable(tuned.globals.one_step)
        self._profile, self._replay, self._region = profile, replay, replay.region
        self._aliases, self._precision = tuned.globals.aliases, precision
        *self._helpers, self._target = tuned.globals.definitions
        self._texts, self._constants = _pieces(tuned.source)
        own = {each.name for each in tuned.globals.definitions}
        self._body = next(
            (name for name in self._texts if name.startswith(f"{self._target.name}_body")), None
        )
        self._added = [text for name, text in self._texts.items() if name not in (*own, self._body)]
        self._copies: dict[str, str] = {}  # The name of each helper's tuned copy.

    def edits(self) -> list[Edit]:
        """Return the source edits that put the tuned code region and its helpers into the user's files.

        Raise `Unpatchable` if they could change what other code does.
        """
        private = self._private_helpers()
        edits = [edit for each in self._helpers for edit in self._helper_edit(each, each.name in private)]
        edits.append(self._region_edit())
        check_syntax(edits)
        return edits

    def _statement_of(self, helper: Definition) -> Statement | None:
        """Return a helper's definition in the user's files, or None for a lambda."""
        file, line = self._profile.files.get(helper.file or ""), helper.first_line
        found = file.by_line.get(line + definition_in(helper.text).lineno - 1) if file else None
        return found if found and isinstance(found.node, ast.FunctionDef) else None

    def _private_helpers(self) -> set[str]:
        """Return the names of the helper functions that can be edited in place.

        Nothing refers to them but the tuned code region and other such helpers.
        """
        spans: list[Span] = [self._region.span]
        found = set()
        for helper in reversed(self._helpers):  # Callers come first.
            if (statement := self._statement_of(helper)) and not (name := _name(statement)).startswith("__"):
                own = statement.file.path, statement.first, statement.last
                if all(_is_within(use, [*spans, own]) for use in self._uses(name)):
                    spans.append(own)
                    found.add(helper.name)
        return found

    def _uses(self, name: str) -> Iterable[tuple[str, int]]:
        """Yield each line that may refer to a function of that name."""
        for path, file in self._profile.files.items():
            for node in ast.walk(file.tree):
                is_renamed = isinstance(node, ast.alias) and node.name == name and node.asname
                if is_renamed or name in (getattr(node, "id", None), getattr(node, "attr", None)):
                    yield path, getattr(node, "lineno", 0)

    def _helper_edit(self, helper: Definition, is_private: bool) -> list[Edit]:
        """Return the edit that applies a helper function's tuned source, or [] if it is unchanged.

        With `is_private`, no other code calls the helper, so it is changed in place. Otherwise a renamed copy
        is added after it.
        """
        text = self._texts[helper.name]
        if text.strip() == helper.text.strip() and not any(x.name in self._copies for x in helper.links):
            return []
        if not (statement := self._statement_of(helper)) or _name(statement).startswith("__"):
            raise Unpatchable(f"`{helper.name}` is not a plain function")
        if statement.file is not self._region.file and stores(self._constants) & loads([definition_in(text)]):
            raise Unpatchable(f"`{helper.name}` needs a cast of an array in another file")
        file, text = statement.file, self._unlinked(text, helper, statement.file)
        header_lines = definition_in(helper.text).body[0].lineno - 1
        while helper.text.splitlines()[header_lines - 1].strip()[:1] in ("#", ""):
            header_lines -= 1
        start = helper.first_line + header_lines
        if start <= statement.node.lineno:
            raise Unpatchable(f"`{helper.name}` is written on one line")
        body = textwrap.indent("".join(text.splitlines(keepends=True)[header_lines:]), statement.indent)
        if is_private:
            return [self._edit(file, start, statement.last, body)]
        name = self._copies[helper.name] = file.new_name(f"{_name(statement)}_{self._precision}")
        header = re.sub(
            rf"\bdef {_name(statement)}\b",
            f"def {name}",
            "".join(file.lines[statement.first - 1 : start - 1]),
        )
        gap = "\n" if statement.indent else "\n\n"
        return [self._edit(file, statement.last + 1, statement.last, gap + header + body)]

    def _region_edit(self) -> Edit:
        """Return the edit that replaces the user's tuned statements with their lower-precision version."""
        region, file = self._region, self._region.file
        outer = self._texts[self._target.name]
        if definition_in(outer).decorator_list:
            raise Unpatchable("it needs a type that its library has switched off")
        body = self._unlinked(self._texts[self._body] if self._body else outer, self._target, file)
        lines = Inliner(self._replay).statements(body, outer if self._body else None)
        if casts := stores(self._constants):
            sources = loads(self._constants) - set(self._aliases.values())
            is_shadowed = region.function and sources & region.local_names
            if casts & file.names or is_shadowed or not sources <= stores(file.tree.body):
                raise Unpatchable("a helper's arrays cannot be cast from here")
            file.names.update(casts)
            declared = [f"global {', '.join(sorted(casts))}"] if region.function else []
            start = [*declared, *map(ast.unparse, self._constants)]
            lines = "".join(f"{region.statements[0].indent}{line}\n" for line in start) + lines
        return self._edit(file, region.first, region.last, lines)

    def _edit(self, file: SourceFile, first: int, last: int, text: str) -> Edit:
        """Return an edit that replaces lines `first` to `last` with `text`.

        It also lists the imports and the generated functions that the text needs.
        """
        helpers = tuple(each for each in self._added if f"{definition_in(each).name}(" in text)
        needed = []
        for module, alias in self._aliases.items():
            statement = f"import {module}" + (f" as {alias}" if alias != module else "")
            is_used = re.search(rf"(?<![\w.]){alias}\.", "".join((text, *helpers)))
            if is_used and not imports(file.tree.body, module, alias):
                if file.means_something_else(alias, module):
                    raise Unpatchable(f"`{alias}` means something else in that file")
                needed.append(statement)
        return Edit(file, first, last, text, tuple(needed), helpers)

    def _unlinked(self, text: str, definition: Definition, file: SourceFile) -> str:
        """Undo the renaming that `tune` did in a function's source, so that it works in the user's file.

        Globals, helpers and methods get the user's names back. A helper with a tuned copy gets the copy's.
        """
        own_names: dict[str, str] = {}
        methods: dict[str, str] = {}
        for link in definition.links:
            own = link.own
            if copy := self._copies.get(link.name):
                home = next(self._statement_of(each) for each in self._helpers if each.name == link.name)
                is_reachable = link.is_method or "." in own or (home and home.file is file)
                if not (home and is_reachable and own.rpartition(".")[2] == _name(home)):
                    raise Unpatchable(f"other code calls `{own}` too")
                own = own.removesuffix(_name(home)) + copy
            if link.is_method or own != link.name:
                (methods if link.is_method else own_names)[link.name] = own
        return renamed(_with_methods(text, methods), own_names)


def _pieces(source: str) -> tuple[dict[str, str], list[ast.stmt]]:
    """Return the source of each function in a text by its name, and the other statements."""
    lines, texts, others = source.splitlines(keepends=True), {}, []
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            texts[node.name] = "".join(lines[first - 1 : node.end_lineno])
        else:
            others.append(node)
    return texts, others


def _with_methods(text: str, methods: Mapping[str, str]) -> str:
    """Turn each `Class_method(x, y)` back into `x.method(y)`."""
    editor = Editor(text)
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Call) and (method := methods.get(getattr(node.func, "id", ""))):
            editor.call_on_first_argument(node, "" if method == "__call__" else f".{method}")
    return str(editor)


def _name(definition: Statement) -> str:
    """Return the name that a `def` gives."""
    return str(getattr(definition.node, "name", ""))


def _is_within(line: tuple[str, int], spans: Iterable[Span]) -> bool:
    """Return whether a (path, line number) lies in one of the (path, first line, last line) ranges."""
    return any(path == line[0] and first <= line[1] <= last for path, first, last in spans)
