"""A function's source, that of the user's own helpers, and the global values that they use."""

import ast
import builtins
import inspect
import keyword
import sys
import textwrap
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from precadvisor.workloads.pickling import _is_apps_own


class Definition(NamedTuple):
    """The source of one function."""

    name: str
    text: str
    file: str | None
    first_line: int  # The number of the text's first line in that file.


class Program(NamedTuple):
    """A target function with the user's helpers that it calls."""

    definitions: tuple[Definition, ...]  # The target's is the last.
    values: dict[str, Any]  # The globals that they use.
    whole: Any  # The target itself.
    opaque: str | None = None  # Why its source cannot be traced, if so.

    @property
    def name(self) -> str:
        """The target's name."""
        return self.definitions[-1].name

    @property
    def homes(self) -> set[str]:
        """The modules that its values come from."""
        values = [self.whole, getattr(self.whole, "func", None), *self.values.values()]
        owners = [v.__name__ if inspect.ismodule(v) else getattr(v, "__module__", None) for v in values]
        return {owner for owner in owners if isinstance(owner, str)}


class _NoSource(Exception):
    """Raised with the reason that a function's source cannot be used."""

    pass


def program_of(function: Any) -> Program:
    """Collect a function's source, helpers and globals, without running any of the user's code."""
    collector = _Collector()
    try:
        collector.add(_identifier(getattr(function, "__name__", "")), function)
    except _NoSource as reason:
        return Program((), {}, function, str(reason))
    return Program(tuple(collector.definitions), collector.values, function)


def as_one_step(function: Any, reason: str, positional: int, keywords: list[str]) -> Program:
    """Wrap a callable as a program of one call, so that only its arguments and its result are cast."""
    name = _identifier(getattr(getattr(function, "func", function), "__name__", type(function).__name__))
    names = [f"x{place}" for place in range(positional)]
    with suppress(TypeError, ValueError):
        own = [p.name for p in inspect.signature(function).parameters.values() if p.kind < p.VAR_POSITIONAL]
        names = [*own[:positional], *names[len(own) :]]
    given = ", ".join([*names, *(f"{key}={key}" for key in keywords)])
    text = f"def {name}({', '.join([*names, *keywords])}):\n    return original_{name}({given})\n"
    return Program((Definition(name, text, None, 1),), {f"original_{name}": function}, function, reason)


def _identifier(name: str) -> str:
    """Return the name if a function can be defined with it, and else "anonymous"."""
    return name if name.isidentifier() and not keyword.iskeyword(name) else "anonymous"


def _is_users_function(value: Any) -> bool:
    """Return whether a value is a Python function from the user's own code, and not from a library."""
    if not inspect.isfunction(value):
        return False
    home = sys.modules.get(value.__module__ or "")
    return not getattr(home, "__file__", None) or _is_apps_own(home)


class _Collector:
    """Collects functions into one namespace. A helper whose names would clash stays a single step."""

    def __init__(self) -> None:
        self.definitions: list[Definition] = []
        self.values: dict[str, Any] = {}
        self._meanings: dict[str, Any] = {}

    def add(self, name: str, function: Any) -> None:
        """Add a function under that name, after its helpers. Raise `_NoSource` if it cannot be traced."""
        inner = inspect.unwrap(function)
        if not inspect.isfunction(function) or not inspect.isfunction(inner):
            raise _NoSource("it is not a plain Python function")
        definition, node = _definition(name, inner)
        if inner is not function and not node.decorator_list:
            raise _NoSource("it is wrapped in another function")
        used = _used_values(inner, node)
        if any(self._meanings.get(key, value) is not value for key, value in used.items()):
            raise _NoSource("its names clash")
        if used.get(name, function) is not function:
            raise _NoSource("it uses another thing of its own name")
        self._meanings[name] = function
        new = {key: value for key, value in used.items() if key not in self._meanings}
        self._meanings |= new
        for key, value in new.items():
            try:
                if not _is_users_function(value):
                    raise _NoSource
                self.add(key, value)
            except _NoSource:
                self.values[key] = value
        self.definitions.append(definition)


def _definition(name: str, function: types.FunctionType) -> tuple[Definition, ast.FunctionDef]:
    """Return a function's source under that name, and its syntax tree. Raise `_NoSource` if it has none."""
    code = function.__code__
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise _NoSource("it is a generator or a coroutine")
    try:
        if code.co_name == "<lambda>":
            text, line = _lambda_as_def(name, function), code.co_firstlineno - 1
        else:
            lines, line = inspect.getsourcelines(code)
            text = textwrap.dedent("".join(lines)).replace(f"def {code.co_name}(", f"def {name}(", 1)
        [node] = ast.parse(text).body
    except (OSError, SyntaxError, ValueError):
        raise _NoSource("its source cannot be found") from None
    if not (isinstance(node, ast.FunctionDef) and node.name == name):
        raise _NoSource("its source has changed since it was loaded")
    if any(isinstance(inner, ast.Global | ast.Nonlocal) for inner in ast.walk(node)):
        raise _NoSource("it assigns to outer variables")
    return Definition(name, text.rstrip() + "\n", code.co_filename, line), node


def _lambda_as_def(name: str, function: types.FunctionType) -> str:
    """Return a lambda's source as a `def` with that name."""
    code, source = function.__code__, "".join(inspect.findsource(function)[0])
    lambdas = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Lambda)]
    [node] = [found for found in lambdas if found.lineno == code.co_firstlineno]
    body = ast.get_source_segment(source, node.body) if node.end_lineno == node.lineno else None
    return f"def {name}({ast.unparse(node.args)}):\n    return {body or ast.unparse(node.body)}"


def _global_names(code: types.CodeType) -> Iterator[str]:
    """Yield the global and attribute names that a code object and those nested in it use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _used_values(function: types.FunctionType, node: ast.FunctionDef) -> dict[str, Any]:
    """Return the globals and closure variables that a function uses, by name."""

    def names(*nodes: ast.AST | None) -> list[str]:
        return [n.id for each in nodes if each for n in ast.walk(each) if isinstance(n, ast.Name)]

    code, scope = function.__code__, dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            scope[name] = cell.cell_contents
    outer = {*_global_names(code), *code.co_freevars} - {*code.co_varnames, *code.co_cellvars}
    defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
    given = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    scope |= {d.id: value for d, value in zip(defaults, given, strict=False) if isinstance(d, ast.Name)}
    used = [*names(node.args, node.returns, *node.decorator_list), *(n for n in names(node) if n in outer)]
    return {n: scope[n] for n in used if n in scope and scope[n] is not getattr(builtins, n, scope)}
