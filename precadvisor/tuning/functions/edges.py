"""The code around a function's body: casts of what it is given, and the way back to the caller's types."""

import ast
import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from precadvisor.arrays.values import ArraySpec, adapter_for, is_array, spec_of
from precadvisor.tuning.functions.program import GLOBAL
from precadvisor.tuning.functions.runs import Runs, Types
from precadvisor.tuning.functions.state import NUMBERS, RESULT, State, attributes, parts_of, type_of

_MOST_ENTRIES = 48
_LAST_PART = re.compile(r"(\.\w+|\[[^\[\]]*\])$")


def is_frozen(value: object) -> bool:
    """Return whether a value is a tuple or a frozen dataclass, whose fields cannot be assigned to."""
    options = getattr(type(value), "__dataclass_params__", None)
    return isinstance(value, tuple) or bool(options and options.frozen)


def entry_paths(state: State, parameters: Collection[str]) -> list[str]:
    """Return the names, such as "x" or "self.u", of the float input arrays that can be cast on entry."""
    found = []
    for path, value in state.items():
        if not ((spec := spec_of(value)) and spec.precision) or re.split(r"[.\[]", path)[0] not in parameters:
            continue
        holder = state.get(_LAST_PART.sub("", path))
        can_assign = isinstance(holder, dict) or (attributes(holder) and not is_frozen(holder))
        if path in parameters or (can_assign and not spec.scalar and "<" not in path):
            found.append(path)
    return found[:_MOST_ENTRIES]


class Edges:
    """Writes a function that calls the body on copies in another precision, and restores the types."""

    def __init__(
        self,
        runs: Runs,
        casts: Mapping[str, tuple[ArraySpec, ArraySpec]],
        aliases: Mapping[str, str],
        new_name: Callable[[str], str],
    ) -> None:
        """Choose the variable names for a wrapper that casts a function's inputs, and casts its results back.

        `casts` has the caller's type and the new one for each array that is copied, by expression.
        """
        self._runs, self._casts, self._aliases = runs, casts, aliases
        self.paths, self._result = set(casts), new_name("result")
        # The name of a parameter's copy, or of the variable that keeps an attribute's own array.
        self._names = {
            path: new_name(
                path + str(spec.precision).removeprefix("fp")
                if path.isidentifier()
                else "given_" + re.findall(r"\w+", path)[-1]
            )
            for path, (_, spec) in casts.items()
        }

    def repairs(self, result: Any, roots: Mapping[str, Any], types: Types) -> list[str]:
        """Return the lines of code that cast a result and any changed arguments back to their `types`.

        `types` are the original function's. `roots` are the call's arguments and globals, by name.
        """
        statements: list[str] = []
        if repaired := self._repaired(self._result, RESULT, result, types, statements):
            statements.append(f"{self._result} = {repaired}")
        for path, root in roots.items():
            if any(each.startswith(path) for each in types):
                self._repaired(path.removeprefix(GLOBAL), path, root, types, statements)
        return statements

    def _repaired(self, code: str, path: str, value: Any, types: Types, statements: list[str]) -> str | None:
        """Return an expression that gives the nested value `code` its original dtypes, or None if needless.

        `path` is its key in `types`. Mutable containers are fixed by lines appended to `statements` instead.
        """
        if (given := self._runs.returned.get(path)) in self._casts:
            return given
        if path in self._casts or path.count(".") + path.count("[") > 6:
            return None
        wanted = types.get(path, type_of(value))
        if is_array(value):
            return self._recast(code, value, wanted, statements) if wanted != type_of(value) else None
        if isinstance(value, list) and value and isinstance(value[-1], NUMBERS):
            if wanted != type_of(value) and (item := self._recast("item", value[-1], wanted[1:], statements)):
                statements.append(f"{code}[:] = [{item} for item in {code}]")
            return None
        parts = parts_of(value, any_class="." not in path and "[" not in path)
        found = {key: self._repaired(code + key, path + key, x, types, statements) for key, x in parts}
        changes = {key: new for key, new in found.items() if new}
        if changes and hasattr(value, "_replace"):
            return f"{code}._replace({', '.join(f'{key[1:]}={new}' for key, new in changes.items())})"
        if changes and isinstance(value, tuple):
            return f"({', '.join(new or code + key for key, new in found.items())},)"
        for key, new in changes.items():
            frozen = dataclasses.is_dataclass(value) and is_frozen(value)
            statements.append(
                f"object.__setattr__({code}, {key[1:]!r}, {new})" if frozen else f"{code}{key} = {new}"
            )
        return None

    def _recast(self, code: str, value: Any, wanted: tuple[str, ...], statements: list[str]) -> str | None:
        """Return an expression that casts the value `code` to the `wanted` (class, dtype), or None.

        A table's columns are cast by lines appended to `statements` instead.
        """
        if len(wanted) < 2:
            return f"{wanted[0]}({code})" if wanted in (("float",), ("complex",)) else None
        if (columns := adapter_for(value).columns(value)) is not None:
            for (key, _), own, name in zip(columns, type_of(value)[1:], wanted[1:], strict=False):
                if own != name:
                    statements.append(f"{code}[{key!r}] = {code}[{key!r}].astype({name!r})")
            return None
        spec = spec_of(value)
        return self._cast(code, spec, wanted[1]) if spec else None

    def _cast(self, code: str, spec: ArraySpec, type_name: str | None = None) -> str:
        """Return code like "x.astype(np.float32)", which casts `code` to `type_name` or the spec's dtype."""
        alias, type_name = self._aliases[spec.library], type_name or spec.type_name
        if spec.scalar:
            return f"{alias}.{type_name}({code})"
        return code + spec.adapter.cast_source(alias, type_name, may_match=False)

    def function(self, own: ast.FunctionDef, body: str, repairs: list[str]) -> str:
        """Return the source of a wrapper that casts the inputs, calls the function `body` and writes back.

        It has the name and signature of `own`, and runs the lines in `repairs` before it returns.
        """
        before, after, last = [], [], []
        for path, (given, spec) in self._casts.items():
            name = self._names[path]
            if path.isidentifier():
                before.append(f"{name} = {self._cast(path, spec)}")
                if path in self._runs.written:
                    after.append(self._write_back(path, path, name, spec))
                continue
            before += [f"{name} = {path}", f"{path} = {self._cast(name, spec)}"]
            last.append(f"{path} = {name}")
            if path in self._runs.written:
                after.append(self._write_back(path, name, path, spec))
            elif path in self._runs.replaced:
                after.append(f"{name} = {self._cast(path, given)}")
        lines = [f"{self._result} = {body}({self._forwarded(own.args)})", *after]
        if last:
            lines = ["try:", *(f"    {x}" for x in lines), "finally:", *(f"    {x}" for x in last)]
        lines = [*before, *lines, *repairs, f"return {self._result}"]
        return "\n    ".join([f"def {own.name}({ast.unparse(own.args)}):", *lines]) + "\n"

    def _write_back(self, path: str, target: str, copy: str, spec: ArraySpec) -> str:
        """Return the statement that writes the array named `copy` back into the caller's array `target`.

        If the function changes only part of the input `path`, only the changed elements are written.
        """
        if path not in self._runs.partly_written:
            return f"{target}[...] = {copy}"
        changed = f"{copy} != {self._cast(target, spec)}"
        statement = spec.adapter.copy_where_source(self._aliases[spec.library], target, copy, changed)
        return f"{statement}  # The other values keep their digits."

    def _forwarded(self, args: ast.arguments) -> str:
        """Return an argument list like "x32, n, *args", which passes on each parameter or its cast copy."""
        names = self._names
        given = [names.get(each.arg, each.arg) for each in (*args.posonlyargs, *args.args)]
        given += [f"*{args.vararg.arg}"] if args.vararg else []
        given += [f"{each.arg}={names.get(each.arg, each.arg)}" for each in args.kwonlyargs]
        given += [f"**{args.kwarg.arg}"] if args.kwarg else []
        return ", ".join(given)
