"""The imports, constants and arrays that a rewritten function needs around it."""

import ast
import inspect
import io
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from precadvisor.arrays.adapter import imported_adapters
from precadvisor.arrays.values import adapter_for, spec_of, to_numpy
from precadvisor.core.units import join_words
from precadvisor.tuning.functions.program import Program
from precadvisor.tuning.report import FunctionGlobals, Verified
from precadvisor.workloads.pickling import _is_apps_own, pickled

_LONGEST_CONSTANT = 2000  # Characters.


def alias_of(library: str, values: Mapping[str, Any], taken: set[Any]) -> str:
    """Return the name, such as "np", that a library's module has among the globals in `values`.

    If it has none, return a conventional one that is not in `taken`.
    """
    if own := next((name for name, value in values.items() if value is sys.modules[library]), None):
        return own
    usual = [adapter.alias for adapter in imported_adapters() if adapter.module == library]
    plain = library.replace(".", "_")
    return next(name for name in (*usual, plain, f"{plain}_") if name not in taken)


def capture_globals(
    program: Program, aliases: Mapping[str, str], verified: Verified, comment: str, *, whole: bool
) -> FunctionGlobals:
    """Collect a function's globals as import lines, literal constants, saved arrays and other names.

    `comment` heads the snippet. With `whole`, the function is pickled too, for a caller who has only its
    name.
    """
    text = "\n".join(definition.text for definition in program.definitions)
    imports, constants, others, arrays, loaders = [], [], {}, {}, {}
    used = set(re.findall(r"\w+", text))
    for key, value in program.values.items():
        if key not in used:
            continue
        if line := _import_of(key, value):
            imports += [line, *_submodules(key, value, text)]
        elif constant := _constant(value):
            constants.append(f"{key} = {constant}")
        else:
            others[key] = value
            if loader := _loader(key, value):
                arrays[key], loaders[key] = to_numpy(value), loader
    archive = io.BytesIO()
    named: dict[str, Any] = {f"_{key}": values for key, values in arrays.items()}
    np.savez(archive, **named)
    objects = tuple(key for key in others if key not in loaders)
    note = [f"# It uses your own {join_words([*loaders, *objects])}."] if others else []
    return FunctionGlobals(
        name=program.name,
        one_step=program.opaque,
        imports=tuple(imports),
        aliases=aliases,
        constants=tuple(constants),
        comment="\n".join([comment, *note]),
        verified=verified,
        program=pickled(program.for_a_worker, program.homes) if whole else b"",
        archive=archive.getvalue(),
        loaders=loaders,
        modules=tuple(sorted({adapter_for(others[key]).module for key in loaders})),
        objects=objects,
        definitions=program.definitions,
    )


def header_of(captured: FunctionGlobals, source: str) -> str:
    """Return the top of a snippet: the sorted imports that `source` needs, and then its global constants."""
    modules = {alias: name for name, alias in captured.aliases.items() if re.search(rf"\b{alias}\.", source)}
    imports = [*captured.imports, *(f"import {_renamed(name, alias)}" for alias, name in modules.items())]
    single = [ast.unparse(node) for line in imports for node in _one_by_one(ast.parse(line).body[0])]
    ordered = sorted(set(single), key=lambda line: (line.startswith("from"), line))
    return "\n\n".join(filter(None, map("\n".join, (ordered, captured.constants))))


def _one_by_one(node: Any) -> list[ast.AST]:
    """Split an import statement into one for each name."""
    if isinstance(node, ast.Import):
        return [ast.Import([alias]) for alias in node.names]
    return [ast.ImportFrom(node.module, [alias], 0) for alias in node.names]


def _import_of(name: str, value: Any) -> str | None:
    """Return the import statement that binds a value to the name, or None if it cannot be imported."""
    if inspect.ismodule(value):
        home, _, last = value.__name__.rpartition(".")
        if home and last == name:
            return f"from {home} import {name}"
        return f"import {_renamed(value.__name__, name)}"
    own_name, home = getattr(value, "__name__", None), getattr(value, "__module__", None) or "scipy.special"
    if not (isinstance(own_name, str) and isinstance(home, str)) or home == "__main__":
        return None
    parts = home.split(".")
    for module in (sys.modules.get(".".join(parts[: count + 1])) for count in range(len(parts))):
        if module and vars(module).get(own_name) is value and not _is_apps_own(module):
            return f"from {module.__name__} import {_renamed(own_name, name)}"
    return None


def _submodules(name: str, module: Any, text: str) -> list[str]:
    """Return imports for the submodules that the text uses, as `import scipy` may not load them."""
    if not inspect.ismodule(module) or name != module.__name__:
        return []
    if any(adapter.module == name for adapter in imported_adapters()):  # These import their own.
        return []
    parts = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute))
    return [
        f"import {dotted}"
        for dotted in map(ast.unparse, parts)
        if dotted.startswith(f"{name}.") and dotted in sys.modules
    ]


def _constant(value: Any) -> str | None:
    """Return the source of a short literal value, or None if it has none."""
    if isinstance(value, int | float | complex | str | bytes | tuple | list | dict | None):
        with suppress(Exception):  # It holds something that cannot be written out.
            if len(text := repr(value)) < _LONGEST_CONSTANT and type(ast.literal_eval(text)) is type(value):
                return text
    return f"float({str(value)!r})" if type(value) is float else None


def _renamed(own_name: str, name: str) -> str:
    """Return the part of an import statement that binds `own_name` to `name`."""
    return name if name == own_name else f"{own_name} as {name}"


def _loader(name: str, value: object) -> str | None:
    """Return the expression that reads a global array from a saved folder, or None if it is no array."""
    return adapter_for(value).load_source(value, f'_arrays["_{name}"]') if spec_of(value) else None
