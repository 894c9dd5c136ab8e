"""Makes generated code independent of precadvisor, by copying in the definitions that it imports from it.

So a snippet and a saved folder hold the very functions that the trials ran. Those functions may also run
on an older Python than ours, such as a Jetson's, so their type annotations are left out.
"""

import ast
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_PACKAGE = "precadvisor."
_ROOT = Path(__file__).parents[2]
_LINTER_COMMENT = re.compile(r"  # (type: ignore|noqa).*")
_SPLIT_SIGNATURE = re.compile(r"(def \w+\()\n([^()]*)\):")
_PARAMETER, _RESULT, _VARIABLE = b": ", b" -> ", b":"  # What comes before each kind of annotation.


def inline_imports(program: str) -> str:
    """Return the program with its imports from precadvisor replaced by the source of what they name.

    The program's imports must be together at its top. Whatever the definitions use is copied in too.
    """
    if not re.search(rf"^from {_PACKAGE}", program, re.MULTILINE):
        return program
    lines, statements = program.splitlines(keepends=True), ast.parse(program).body
    imports = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
    assert statements[statements.index(imports[0]) :][: len(imports)] == imports, "imports must be together"
    bundle = _Bundle()
    for statement in imports:
        for alias in statement.names:
            bundle.add_import(statement, alias)
    before, after = "".join(lines[: imports[0].lineno - 1]), "".join(lines[imports[-1].end_lineno :])
    return f"{before}{bundle.source()}\n\n\n{after.lstrip()}"


class _Bundle:
    """The imports and definitions that a program needs. Each definition comes after those that it uses."""

    def __init__(self) -> None:
        self._plain_imports: set[str] = set()
        self._names_by_module: dict[str, set[str]] = {}
        self._module_by_name: dict[str, str] = {}
        self._constants: list[str] = []
        self._definitions: list[str] = []

    def add_import(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> None:
        """Add one imported name: its source if it is ours, and otherwise the import itself."""
        if isinstance(statement, ast.Import):
            self._plain_imports.add(ast.unparse(alias))
        elif (module := statement.module or "").startswith(_PACKAGE):
            self._add_name(module, alias.name)
        else:
            self._names_by_module.setdefault(module, set()).add(ast.unparse(alias))

    def _add_name(self, module: str, name: str) -> None:
        """Add the import or definition of `name` in a precadvisor module to the generated code, if any."""
        text, statements = _parse_module(module)
        for statement in statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for alias in statement.names:
                    if name == (alias.asname or alias.name.partition(".")[0]):
                        self.add_import(statement, alias)
            elif name in _defined_names(statement):
                self._add_definition(module, name, text, statement)

    def _add_definition(self, module: str, name: str, text: str, statement: ast.stmt) -> None:
        """Add a function, class or constant, after everything that it uses."""
        if name in self._module_by_name:
            assert self._module_by_name[name] == module, f"two modules define {name}"
            return
        self._module_by_name |= dict.fromkeys(_defined_names(statement), module)
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                self._add_name(module, node.id)
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        source = "\n".join(text.splitlines()[first - 1 : statement.end_lineno])
        (self._constants if isinstance(statement, ast.Assign) else self._definitions).append(source)

    def source(self) -> str:
        """Return the code: the standard library's imports, the other imports, constants and definitions."""
        imports = [f"import {name}" for name in sorted(self._plain_imports)]
        for module, names in sorted(self._names_by_module.items()):
            imports.append(f"from {module} import {', '.join(sorted(names))}")
        standard = [line for line in imports if re.split(r"[ .]", line)[1] in sys.stdlib_module_names]
        groups = standard, [line for line in imports if line not in standard], self._constants
        header = "\n\n".join("\n".join(group) for group in groups if group)
        return "\n\n\n".join([header, *self._definitions])


def _defined_names(statement: ast.stmt) -> list[str]:
    """Return the names that a function, class or assignment statement defines."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    targets = statement.targets if isinstance(statement, ast.Assign) else ()
    return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]


@cache
def _parse_module(module: str) -> tuple[str, list[ast.stmt]]:
    """Return the source of one of our modules without annotations, and its statements. It is not imported."""
    text = _without_annotations(_ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8"))
    text = _SPLIT_SIGNATURE.sub(_on_one_line, _LINTER_COMMENT.sub("", text))
    return text, ast.parse(text).body


def _on_one_line(signature: re.Match[str]) -> str:
    """Join the lines of a signature, which is short once its annotations are gone."""
    return f"{signature[1]}{' '.join(signature[2].split()).rstrip(',')}):"


def _without_annotations(text: str) -> str:
    """Remove the annotations of parameters, results and variables, and keep the comments and layout."""
    source, starts = text.encode(), [0]  # ast counts columns in bytes.
    for line in source.splitlines(keepends=True):
        starts.append(starts[-1] + len(line))
    for mark, node in sorted(_annotations(ast.parse(text)), key=_position, reverse=True):
        start = source.rindex(mark, 0, starts[node.lineno - 1] + node.col_offset)
        rest = source[starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0) :]
        if mark == _PARAMETER and rest.startswith(b" = "):
            rest = b"=" + rest[3:]
        source = source[:start] + rest
    return source.decode()


def _annotations(tree: ast.AST) -> Iterator[tuple[bytes, ast.expr]]:
    """Yield each removable type annotation, with the text before it, such as b" -> ".

    The annotations of a class's fields are left out, as they define the fields.
    """
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    fields = [statement for node in classes for statement in node.body]
    for node in ast.walk(tree):
        if isinstance(node, ast.arg) and node.annotation:
            yield _PARAMETER, node.annotation
        elif isinstance(node, ast.FunctionDef) and node.returns:
            yield _RESULT, node.returns
        elif isinstance(node, ast.AnnAssign) and node not in fields:
            yield _VARIABLE, node.annotation


def _position(annotation: tuple[bytes, ast.expr]) -> tuple[int, int]:
    """Return the line and column at which an annotation starts, as a sort key."""
    return annotation[1].lineno, annotation[1].col_offset
