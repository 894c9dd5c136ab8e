"""A function's source, that of the user's own helpers and methods, and the global values that they use."""

import ast
import builtins
import inspect
import keyword
import sys
import textwrap
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from precadvisor.arrays.adapter import imported_adapters
from precadvisor.arrays.values import is_array
from precadvisor.tuning.functions.editing import Editor
from precadvisor.tuning.functions.state import attributes, is_users_module
from precadvisor.tuning.samples import SampleCall
from precadvisor.workloads.pickling import _is_apps_own

GLOBAL = "global "  # Before a global's name in a path, to tell it from a parameter.
_UNKNOWN: Any = object()


class Link(NamedTuple):
    """A name that a program has for something outside one of its functions."""

    name: str
    own: str  # What the function's own source has in its place: an expression, or a method's name.
    is_method: bool = False


class Definition(NamedTuple):
    """The source of one function."""

    name: str
    text: str
    file: str | None
    first_line: int  # The number of the text's first line in that file.
    links: tuple[Link, ...] = ()


class Program(NamedTuple):
    """A target function with the user's helpers that it calls."""

    definitions: tuple[Definition, ...]  # The target's is the last.
    values: dict[str, Any]  # The globals that they use.
    whole: Any  # The target itself.
    opaque: str | None = None  # Why its source cannot be traced, if so.
    # Only the caller's process has these: what reads each value as it is now, and each helper, beside the
    # function that it gave at first.
    readers: Mapping[str, Callable[[], Any]] = {}
    helpers: Sequence[tuple[Callable[[], Any], Any]] = ()

    @property
    def name(self) -> str:
        """The name of the function that is tuned."""
        return self.definitions[-1].name if self.definitions else name_of(self.whole)

    @property
    def owner(self) -> tuple[Any, ...]:
        """A tuple with the `self` of a bound method or callable object, or an empty one for a function."""
        if inspect.ismethod(self.whole):
            return (self.whole.__self__,)
        return (self.whole,) if _users_method(self.whole, "__call__") else ()

    @property
    def bound(self) -> tuple[Any, ...]:
        """The arguments to put before the caller's when the collected source is called: `(self,)` or `()`."""
        return () if self.opaque else self.owner

    def current_values(self) -> dict[str, Any]:
        """Return the current value of each global and closure variable that the function uses, by name."""
        return self.values | {name: read() for name, read in self.readers.items()}

    @property
    def for_a_worker(self) -> "Program":
        """A copy to send to a worker process, without the callbacks that read this process's globals."""
        return self._replace(readers={}, helpers=())

    @property
    def homes(self) -> set[str]:
        """The names of the modules that define the function and its globals, which pickling it needs."""
        values = [self.whole, *self.owner, getattr(self.whole, "func", None), *self.values.values()]
        owners = [v.__name__ if inspect.ismodule(v) else getattr(v, "__module__", None) for v in values]
        return {owner for owner in owners if isinstance(owner, str)}


class Roots:
    """Names all that a call of a program starts from: `self`, the arguments and the globals."""

    def __init__(self, program: Program) -> None:
        """Note the function's parameter names and its `self`, for naming the arguments of each call."""
        self._names = [each.name for each in parameters_of(program.whole) if each.kind < each.VAR_POSITIONAL]
        method = getattr(program.whole, "__func__", None) or _users_method(program.whole, "__call__")
        self._owner = {
            each.name: own for each, own in zip(parameters_of(method), program.owner, strict=False)
        }

    def __call__(self, call: SampleCall, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's `self`, arguments and globals in one dict, by name. `values` are the globals."""
        names = [*self._names, *(f"x{place}" for place in range(len(self._names), len(call.args)))]
        arguments = dict(zip(names, call.args, strict=False)) | call.kwargs
        return self._owner | arguments | {GLOBAL + name: value for name, value in values.items()}


class _NoSource(Exception):
    """Raised with the reason that a function's source cannot be used."""


def parameters_of(function: Any) -> list[inspect.Parameter]:
    """Return a callable's parameters, or none if it does not tell them."""
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def needs_arguments(function: Any) -> bool:
    """Return whether a callable cannot be called with no arguments, or does not tell."""
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return True
    return False


def program_of(function: Any, call: SampleCall | None = None) -> Program:
    """Collect a function's source, helpers and globals, without running any of the user's code.

    The arguments of `call` show which methods it calls.
    """
    collector, program = _Collector(), Program((), {}, function)
    plain = getattr(function, "__func__", None) or _users_method(function, "__call__") or function
    args, kwargs = (call.args, call.kwargs) if call else ((), {})
    try:
        collector.add(name_of(function), plain, (*program.owner, *args), kwargs)
    except _NoSource as reason:
        return program._replace(opaque=str(reason))
    definitions = tuple(collector.definitions)
    return Program(definitions, collector.values, function, None, collector.readers, collector.helpers)


def as_one_step(program: Program, reason: str, calls: Sequence[SampleCall]) -> Program:
    """Wrap an untraceable callable in a one-line function, so that only its arguments and result are cast.

    `reason` says why it cannot be traced. The parameters up to the last array in `calls` are named, and any
    others are passed on as they come.
    """
    function, name, kinds = program.whole, program.name, inspect.Parameter
    own = [each for each in parameters_of(function) if each.kind < kinds.VAR_POSITIONAL]
    count = max((place + 1 for call in calls for place, x in enumerate(call.args) if is_array(x)), default=0)
    keys = [key for call in calls for key, x in call.kwargs.items() if is_array(x)]
    count = max([count, *(place + 1 for place, each in enumerate(own) if each.name in keys)])
    named = [*own, *(kinds(f"x{place}", kinds.POSITIONAL_ONLY) for place in range(len(own), count))][:count]
    later = [key for key in dict.fromkeys(keys) if key not in [each.name for each in named]]
    defaults = {each.name: each.default for each in parameters_of(function) if each.default is not each.empty}
    values = program.values | {f"original_{name}": function}  # Its globals are still watched.

    def declared(key: str) -> str:
        if key not in defaults:
            return key
        if isinstance(defaults[key], int | str | None):
            return f"{key}={defaults[key]!r}"
        values[f"default_{key}"] = defaults[key]
        return f"{key}=default_{key}"

    taken = [*(declared(each.name) for each in named), "*args", *map(declared, later), "**kwargs"]
    given = [*(each.name for each in named), "*args", *(f"{key}={key}" for key in later), "**kwargs"]
    text = f"def {name}({', '.join(taken)}):\n    return original_{name}({', '.join(given)})\n"
    return Program((Definition(name, text, None, 1),), values, function, reason, program.readers)


def name_of(function: Any) -> str:
    """Return a callable's name if a function can be defined with it, and else "anonymous"."""
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return name if name.isidentifier() and not keyword.iskeyword(name) else "anonymous"


def is_users_function(value: Any) -> bool:
    """Return whether a value is a Python function from the user's own code, and not from a library."""
    value = _uncompiled(value)[0]
    return inspect.isfunction(value) and is_users_module(value.__module__ or "__main__")


def _users_method(value: Any, name: str) -> Any:
    """Return the function behind the method `value.name` if the user wrote it, and None if a library did.

    It is also None if there is no such method, or if `value` is a class or a module.
    """
    if inspect.isclass(value) or inspect.ismodule(value) or name in attributes(value):
        return None
    method = inspect.getattr_static(type(value), name, None)
    return method if is_users_function(method) else None


def _uncompiled(function: Any) -> tuple[Any, str | None]:
    """Return the function under an array library's `jit`, with the decorator that compiles it again."""
    found = (adapter.uncompiled(function) for adapter in imported_adapters())
    return next(filter(None, found), (function, None))


class _Collector:
    """Collects functions from any module or class into one namespace, renaming what would clash."""

    def __init__(self) -> None:
        self.definitions: list[Definition] = []
        self.values: dict[str, Any] = {}
        self.readers: dict[str, Callable[[], Any]] = {}
        self.helpers: list[tuple[Callable[[], Any], Any]] = []
        self._names: dict[Hashable, str] = {}
        self._taken: set[str] = set()
        self._target = ""

    def add(self, name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """Collect the source of a function and of the user's helpers that it calls. Return its new name.

        `args` and `kwargs` are what it is called with, as far as that is known. Raise `_NoSource` if it has
        no usable source.
        """
        if id(function) in self._names:
            return self._names[id(function)]
        name = self._free(name)
        definition, inner = _definition(name, function)
        self._names[id(function)] = name
        self._target = self._target or name
        self._taken.add(name)
        known = dict(zip(inner.__code__.co_varnames[: inner.__code__.co_argcount], args, strict=False))
        linker = _Linker(self, definition.text, inner, known | dict(kwargs))
        self.definitions.append(definition._replace(text=linker.linked(), links=tuple(linker.links)))
        return name

    def link(
        self,
        name: str,
        place: Hashable,
        read: Callable[[], Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Register a global that a function uses, and return its unique name in the collected source.

        `read` gets its value, and `place` identifies the variable. If it is one of the user's functions,
        which is called with `args` and `kwargs`, its source is collected too.
        """
        value = read()
        if is_users_function(value):
            with suppress(_NoSource):
                name = self.add(name, value, args, kwargs or {})
                if name != self._target:  # The user may put the tuned function in its place.
                    self.helpers.append((read, value))
                return name
        if inspect.ismodule(value) or callable(value):  # Modules that import the same thing share it.
            place = name, id(value)
        if place not in self._names:
            self._names[place] = name = self._free(name)
            self._taken.add(name)
            self.values[name], self.readers[name] = value, read
        return self._names[place]

    def _free(self, name: str) -> str:
        """Return a name that no collected function or global has yet: `name`, or else `name_2` and so on."""
        numbered = (f"{name}_{number}" for number in range(2, len(self._taken) + 3))
        return next(each for each in (name, *numbered) if each not in self._taken)


class _Linker:
    """Rewrites one function so that it reaches its globals, helpers and methods by the program's names."""

    def __init__(
        self, collector: _Collector, text: str, function: types.FunctionType, known: Mapping[str, Any]
    ) -> None:
        """Parse a function's source `text`. `known` has the values of those arguments that are known."""
        self._collector, self._function, self._text = collector, function, text
        self._tree: Any = ast.parse(text).body[0]
        self._editor = Editor(text)
        code, names = function.__code__, [n for n in ast.walk(self._tree) if isinstance(n, ast.Name)]
        self._outer = {*_global_names(code), *code.co_freevars} - {*code.co_varnames, *code.co_cellvars}
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        assigned = {node.id for node in names if not isinstance(node.ctx, ast.Load)}
        self._known = {name: value for name, value in known.items() if name not in assigned}
        self._in_body = False
        self.links: list[Link] = []

    def linked(self) -> str:
        """Register the function's globals and helpers, and return its source with their unique names."""
        tree, function = self._tree, self._function
        nodes = [*tree.args.defaults, *filter(None, tree.args.kw_defaults)]
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for node, value in zip(nodes, defaults, strict=False):
            if isinstance(node, ast.Name) and self._resolve(node) is not value:  # It has changed or gone.
                self._rename(node, node.id, (id(function), node.id), lambda value=value: value)
            else:
                self._visit(node)
        annotations = [node.annotation for node in ast.walk(tree.args) if isinstance(node, ast.arg)]
        for node in filter(None, (*tree.decorator_list, *annotations, tree.returns)):
            self._visit(node)
        self._in_body = True
        for statement in tree.body:
            self._visit(statement)
        return str(self._editor)

    def _reader(self, name: str) -> Callable[[], Any] | None:
        """Return a getter for the global or closure variable `name`, or None if it is local or built in."""
        if self._in_body and name not in self._outer:
            return None
        read: Callable[[], Any] = partial(self._function.__globals__.__getitem__, name)
        if name in self._cells:
            read = partial(getattr, self._cells[name], "cell_contents")
        elif name == "jax" and not self._in_body:  # In the decorator that we wrote.
            read = partial(sys.modules.__getitem__, name)
        try:
            return None if read() is getattr(builtins, name, _UNKNOWN) else read
        except (KeyError, ValueError):
            return None

    def _resolve(self, node: ast.AST) -> Any:
        """Return the value of a name or of a chain of attributes, if it is known without running code."""
        if isinstance(node, ast.Name):
            read = self._reader(node.id)
            return read() if read else self._known.get(node.id, _UNKNOWN)
        if isinstance(node, ast.Attribute) and (holder := self._resolve(node.value)) is not _UNKNOWN:
            return attributes(holder).get(node.attr, _UNKNOWN)
        return _UNKNOWN

    def _rename(self, node: ast.expr, *link: Any) -> None:
        """Register a global with the collector, and replace `node` in the source with the name that it gets.

        `link` are the arguments of `_Collector.link`.
        """
        if (name := self._collector.link(*link)) != getattr(node, "id", None):
            self._editor.replace(node, name)
        self.links.append(Link(name, ast.unparse(node)))

    def _visit(self, node: ast.AST, *given: Any) -> None:
        """Register and rename each global, helper and user's method that a syntax tree refers to.

        If the node is being called, `given` holds that call's args and kwargs.
        """
        if isinstance(node, ast.Call):
            args = [self._resolve(each) for each in node.args]
            kwargs = {each.arg: self._resolve(each.value) for each in node.keywords if each.arg}
            if not self._link_method(node, args, kwargs):
                self._visit(node.func, args, kwargs)
            for each in (*node.args, *node.keywords):
                self._visit(each)
        elif isinstance(node, ast.Name):
            if read := self._reader(node.id):
                holder = self._cells.get(node.id, self._function.__globals__)
                self._rename(node, node.id, (id(holder), node.id), read, *given)
        elif not self._link_member(node, given):
            for child in ast.iter_child_nodes(node):
                self._visit(child)

    def _link_member(self, node: ast.AST, given: Sequence[Any]) -> bool:
        """Rewrite `module.name` as a global `module_name` if the module is the user's. Return True if so."""
        if not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)):
            return False
        module, member = self._resolve(node.value), self._resolve(node)
        if not (inspect.ismodule(module) and _is_apps_own(module)) or member is _UNKNOWN:
            return False
        if any(adapter.module == module.__name__ for adapter in imported_adapters()):
            return False
        name = f"{module.__name__.rpartition('.')[2]}_{node.attr}"
        read = partial(vars(module).__getitem__, node.attr)
        self._rename(node, name, (id(vars(module)), node.attr), read, *given)
        return True

    def _link_method(self, call: ast.Call, args: list[Any], kwargs: dict[str, Any]) -> bool:
        """Rewrite `x.method(y)` as `Class_method(x, y)` if the user wrote the method. Return True if so."""
        holder, name = call.func, "__call__"
        if isinstance(holder, ast.Attribute) and self._resolve(holder) is _UNKNOWN:
            name, holder = holder.attr, holder.value
        value = self._resolve(holder)
        if value is _UNKNOWN or not _users_method(value, name):
            return False
        read = partial(getattr, type(value), name)
        title = f"{type(value).__name__}_{name.strip('_')}"
        linked = self._collector.link(title, (id(type(value)), name), read, [value, *args], kwargs)
        self._editor.pass_as_first_argument(call, holder, linked)
        self.links.append(Link(linked, name, is_method=True))
        self._visit(holder)
        return True


def _definition(name: str, function: Any) -> tuple[Definition, types.FunctionType]:
    """Return a function's source, renamed to `name`, and the plain function under its decorators.

    Raise `_NoSource` if the source is missing, or would not behave the same when run by itself.
    """
    function, decorator = _uncompiled(function)
    if type(function).__module__.startswith("numba"):
        raise _NoSource("numba compiles it")
    inner = inspect.unwrap(function)
    if not inspect.isfunction(function) or not inspect.isfunction(inner):
        raise _NoSource("it is not a plain Python function")
    text, line, node = _source(name, inner)
    if inner is function:  # Any decorators have left it as it is, or are outside what we were given.
        lines = [*filter(None, [decorator]), *text.splitlines()[node.lineno - 1 :]]
        text, line = "\n".join(lines), line + len(text.splitlines()) - len(lines)
    elif decorator or not (node.decorator_list and is_users_function(inner)):
        raise _NoSource("it is wrapped in another function")
    return Definition(name, text.rstrip() + "\n", inner.__code__.co_filename, line), inner


def _source(name: str, function: types.FunctionType) -> tuple[str, int, ast.FunctionDef]:
    """Return a function's text under that name, the number of its first line, and its syntax tree."""
    code = function.__code__
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise _NoSource("it is a generator or a coroutine")
    if "__class__" in code.co_freevars:
        raise _NoSource("it calls super()")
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
    for inner in ast.walk(node):
        shares = isinstance(inner, ast.Nonlocal) and set(inner.names) & set(code.co_freevars)
        if shares or isinstance(inner, ast.Global):
            raise _NoSource("it assigns to outer variables")
    return text, line, node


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
